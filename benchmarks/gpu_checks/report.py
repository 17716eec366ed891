"""The tables, and which kernels are worth using on this GPU."""

from collections import Counter
from collections.abc import Sequence

from gpu_checks.worker import Result, Row

# A smaller gain may be noise.
_FASTER = 1.05


def summary(results: Sequence[Result], names: Sequence[str], on_gpu: bool) -> str:
    tables: dict[tuple[str, ...], list[Row]] = {}
    for row in (row for result in results for row in result.rows):
        tables.setdefault(tuple(row), []).append(row)
    kernels = dict.fromkeys(name.split()[1].rstrip(":") for name in names if name.startswith("triton "))
    verdicts = [f"{kernel}: {verdict(kernel, results, names, on_gpu)}" for kernel in kernels]
    problems = [f"{each.status}: {each.name}: {each.reason}" for each in results if each.status != "passed"]
    counts = ", ".join(f"{count} {status}" for status, count in Counter(each.status for each in results).items())
    return "\n\n".join([*map(_table, tables.values()), "\n".join(verdicts), "\n".join([*problems, counts])])


def verdict(kernel: str, results: Sequence[Result], names: Sequence[str], on_gpu: bool) -> str:
    """It takes all of the kernel's checks, and a gain in every case that was timed."""
    own = {name for name in names if name.startswith(f"triton {kernel}:")}
    passed = [result for result in results if result.name in own and result.status == "passed"]
    if lacking := own - {result.name for result in passed}:
        return f"is not proven here, as this has not passed: {min(lacking)}"
    if not on_gpu:
        return "is not proven here, as it was not measured on a GPU"
    gains = {row["case"]: row["speed-up"] for result in passed for row in result.rows if row.get("speed-up")}
    if not gains:
        return "is not proven here, as it was not timed"
    if gains[worst := min(gains, key=gains.__getitem__)] < _FASTER:
        return f"is not proven here, as it has {gains[worst]:.2f}x torch's speed in: {worst}"
    return f"is right, at {gains[worst]:.2f}x to {max(gains.values()):.2f}x torch's speed"


def _table(rows: Sequence[Row]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *([*map(_cell, row.values())] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "NO"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "" if value is None else str(value)
