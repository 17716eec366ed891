"""All checks, in the order in which they run. Those that may take long come last."""

import io
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
import triton

import curate_train
from gpu_checks import runs, triton_kernels, triton_layers
from gpu_checks.worker import Row, Unavailable

_TESTS = Path(__file__).resolve().parents[2] / "tests"


def describe(device: str) -> str:
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. Add --cpu to rehearse without one.")
    name = torch.cuda.get_device_name() if device == "cuda" else "A rehearsal on the CPU, whose times mean nothing"
    return ", ".join([name, *(f"{each.__name__} {each.__version__}" for each in (torch, triton, transformers))])


def checks(device: str) -> dict[str, Callable[[], Iterator[Row]]]:
    found: dict[str, Callable[[str], Iterator[Row]]] = {
        "imports": _imports,
        "triton head: values": triton_kernels.head_values,
        "triton head: offsets beyond 2^31": triton_kernels.head_offsets,
        "triton head: speed": triton_kernels.head_speed,
        "triton layers: values": triton_layers.values,
        "triton layers: offsets beyond 2^31": triton_layers.offsets,
        "triton layers: speed": triton_layers.speed,
        "triton nf4: values": triton_kernels.nf4_values,
        "triton nf4: offsets beyond 2^31": triton_kernels.nf4_offsets,
        "triton nf4: speed": triton_kernels.nf4_speed,
        "triton adam: values and speed": triton_kernels.adam_speed,
        "varlen attention": runs.varlen_attention,
    }
    found |= {name: partial(runs.training, name=name) for name in runs.RUNS}
    for file in sorted(_TESTS.rglob("test_*.py")):
        if re.search(r"mark\.gpu\b", file.read_text()):
            found[f"pytest {file.relative_to(_TESTS).as_posix()}"] = partial(_marked_tests, file=file)
    return {name: partial(check, device) for name, check in found.items()}


def is_usable(device: str) -> bool:
    """After a bad access, every call to CUDA in the process fails."""
    try:
        torch.get_device_module(device).synchronize()
        torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True


def _imports(device: str) -> Iterator[Row]:
    """Each public name loads its module on first use."""
    for name in dir(curate_train):
        getattr(curate_train, name)
    yield {"case": f"{len(dir(curate_train))} public names import", "right": True}


def _marked_tests(device: str, file: Path) -> Iterator[Row]:
    """Where what they import happens to be installed. A rehearsal only collects them."""
    if lacking := [name for name in ("pytest", "hypothesis") if find_spec(name) is None]:
        raise Unavailable(f"needs {lacking[0]}")
    import pytest

    arguments = [str(file), "-m", "gpu", "-q", "--tb=short", "--capture=sys", "-p", "no:cacheprovider"]
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
        code = pytest.main([*arguments, *["--collect-only"] * (device == "cpu")])
    text = output.getvalue().strip()
    could_not_start = code in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.USAGE_ERROR)
    if could_not_start and (missing := re.search(r"No module named '(?!curate)(\w+)", text)):
        raise Unavailable(f"needs {missing[1]}")
    if code:
        print(text, flush=True)
    yield {"case": file.name, "right": not code, "pytest says": text.splitlines()[-1]}
