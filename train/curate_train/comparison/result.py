"""From the runs' records to the result: the JSON that is stored, and the table that is shown."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from curate import __version__
from curate.errors import CurateError
from curate_train.comparison.folders import HeldOut
from curate_train.comparison.noise import CONFIDENCE, Floats, margins
from curate_train.comparison.plan import Plan
from curate_train.loop.callbacks import Record

FORMAT_VERSION = 1
Records = Mapping[str, Sequence[Record]]


def result_of(plan: Plan, settings: Mapping[str, Any], untrained: Record, runs: Records) -> dict[str, Any]:
    """`runs` has each side's records, in the order of the seeds."""
    for seed, a, b in zip(plan.seeds, runs["a"], runs["b"], strict=True):
        if a["start"] != b["start"]:
            raise CurateError(f"With seed {seed}, A and B started from different weights. Choose a new --out.")
    sets, sides, notes = [_set(each, untrained, runs) for each in plan.sets], {}, list(plan.notes)
    for name, side in plan.sides.items():
        own = [{key: value for key, value in run.items() if key != "losses"} for run in runs[name]]
        sizes = {"tokens": side.tokens, "targets": side.targets, "passes": plan.budget.tokens / side.tokens}
        sides[name] = {"folder": side.folder, "sha256": side.digest, **sizes, "runs": own}
        if skipped := sum(run["skipped_steps"] for run in own):
            notes.append(f"{skipped:,} steps of {name.upper()}'s runs were skipped. Each run's metrics.jsonl says why.")
    for each in sets:
        if not each["benchmark"] and min(each["loss"][side]["mean"] for side in "ab") >= each["loss"]["untrained"]:
            notes.append(f"{each['name']}: neither side lowered the loss, so this compares harm, and not gain.")
    return {
        "format_version": FORMAT_VERSION,
        "curate_version": __version__,
        "settings": settings,
        "budget": asdict(plan.budget),
        "seeds": list(plan.seeds),
        "confidence": CONFIDENCE,
        **sides,
        "sets": sets,
        "notes": notes,
    }


def _set(held_out: HeldOut, untrained: Record, runs: Records) -> dict[str, Any]:
    def figures(rows: NDArray[np.bool_]) -> dict[str, Any]:
        targets = held_out.targets[rows]
        before, a, b = (
            np.array([record["losses"][held_out.digest] for record in records])[:, rows]
            for records in ([untrained], runs["a"], runs["b"])
        )
        of_seeds, of_rows = margins(b - a, targets)
        difference, margin = _over_seeds(b - a, targets), math.hypot(of_seeds, of_rows)
        return {
            "rows": int(rows.sum()),
            "targets": int(targets.sum()),
            "untrained": float(before.sum() / targets.sum()),
            "a": _over_seeds(a, targets),
            "b": _over_seeds(b, targets),
            "difference": difference | {"margin": margin, "margin_of_seeds": of_seeds, "margin_of_rows": of_rows},
            "better": None if abs(difference["mean"]) <= margin else "a" if difference["mean"] > 0 else "b",
        }

    unseen = ~held_out.seen_by_either
    is_partly_leaked = held_out.is_benchmark and 2 <= unseen.sum() < len(unseen)
    return {
        "name": held_out.name,
        "folder": held_out.folder,
        "split": held_out.split,
        "benchmark": held_out.is_benchmark,
        "rows": len(unseen),
        **{f"rows_in_{side}": int(seen.sum()) for side, seen in held_out.seen.items()},
        "loss": figures(unseen | held_out.is_benchmark),
        "loss_without_leaks": figures(unseen) if is_partly_leaked else None,
    }


def _over_seeds(sums: Floats, targets: Floats) -> dict[str, Any]:
    losses = sums.sum(1) / targets.sum()
    return {"by_seed": losses.tolist(), "mean": float(losses.mean()), "std": float(losses.std(ddof=1))}


def describe_plan(plan: Plan) -> Iterator[str]:
    budget = plan.budget
    yield f"Each side gets {len(plan.seeds)} runs of {budget.tokens:,} tokens, in {budget.steps:,} steps."
    for name, side in plan.sides.items():
        sizes = f"{side.tokens:,} tokens, {side.targets / side.tokens:.0%} of them targets"
        yield f"{name.upper()} is {side.folder}: {sizes}. Each run reads {budget.tokens / side.tokens:.3g}x that."


def describe_result(result: Mapping[str, Any]) -> Iterator[str]:
    for each in result["sets"]:
        for key, suffix in (("loss", ""), ("loss_without_leaks", ", without its leaked rows")):
            if each[key]:
                yield from _table(each["name"] + suffix, each[key], result)
    if result["notes"]:
        yield from ["", *(f"Note: {note}" for note in result["notes"])]


def _table(name: str, loss: Mapping[str, Any], result: Mapping[str, Any]) -> Iterator[str]:
    yield ""
    yield f"{name}: {loss['rows']:,} rows, {loss['targets']:,} targets, loss {loss['untrained']:.4f} before training"
    yield " " * 7 + "".join(f"{title:>10}" for title in [*(f"seed {seed}" for seed in result["seeds"]), "mean", "std"])
    for title, key, sign in (("A", "a", ""), ("B", "b", ""), ("B - A", "difference", "+")):
        cells = "".join(f"{value:>{sign}10.4f}" for value in [*loss[key]["by_seed"], loss[key]["mean"]])
        yield f"  {title:<5}{cells}{loss[key]['std']:>10.4f}"
    verdict = f"{loss['better'].upper()} is better" if loss["better"] else "The difference is within the noise"
    mean, margin = loss["difference"]["mean"], loss["difference"]["margin"]
    yield f"  {verdict}: {mean:+.4f} +/- {margin:.4f}, at {result['confidence']:.0%} confidence."
