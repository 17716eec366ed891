import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
# It hides all that the project or its tests install, beyond torch, triton, transformers, pyarrow and their needs.
BARE = """
from importlib.machinery import PathFinder

absent = '''accelerate bitsandbytes click cloudpickle datasets datasketch faiss ftfy hypothesis jsonargparse llvmlite
loky matplotlib numba pandas peft phonenumbers PIL polars psutil py3langid pytest ray rich scipy selectolax sklearn
tensorboard torchao trl warcio'''.split()
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *more, **named: None if name in absent else find(name, *more, **named)
"""

TROUBLE = """
import os, time
from gpu_checks.worker import Unavailable

spoilt = []
describe = lambda device: device
is_usable = lambda device: not spoilt

def lacks():
    raise Unavailable("needs more")

def checks(device):
    return {
        "raises": lambda: 1 / 0,
        "crashes": lambda: os._exit(7),
        "spoils": lambda: spoilt.append(1) or [{"case": "a", "right": False}],
        "lacks": lacks,
        "passes": lambda: [{"case": "b", "right": not spoilt}],
        "hangs": lambda: time.sleep(600),
    }
"""


@pytest.fixture
def part(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return lambda name: import_module(f"gpu_checks.{name}")


@pytest.mark.slow
def test_it_runs_from_a_bare_checkout(tmp_path):
    """All but torch.compile, which on a CPU builds C++ for a minute."""
    (tmp_path / "sitecustomize.py").write_text(BARE)
    command = [sys.executable, BENCHMARKS / "gpu.py", "--cpu", "--without", "compile", "--json", "all.json"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "HF_HOME": str(tmp_path / "empty")}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Numba cannot be imported" in done.stderr
    results = {each["name"]: each for each in json.loads((tmp_path / "all.json").read_text())["results"]}
    assert {
        "imports",
        "fp16",
        "fp8",
        "paged_adam8bit",
        "qlora",
        "distillation",
        "triton adam: training",
    } < results.keys()
    left = {name for name, result in results.items() if not result["rows"] and result["reason"] != "needs pytest"}
    assert left == {"qat", "checkpointing with offload"}
    for kernel in ("adam", "head", "nf4"):
        assert f"{kernel}: is not proven here, as it was not measured on a GPU" in done.stdout


@pytest.mark.slow
def test_it_goes_on_after_every_kind_of_failure(part, tmp_path, monkeypatch):
    (tmp_path / "trouble.py").write_text(TROUBLE)
    monkeypatch.syspath_prepend(tmp_path)
    with part("worker").Worker("trouble", "cpu", 600) as worker:
        *names, hangs = worker.start()[1]
        results = [worker.run(name) for name in names]
        with monkeypatch.context() as patch:
            patch.setattr(part("worker"), "_MOST_SECONDS_FOR_ONE", 0.01)
            results.append(worker.run(hangs))
        results.append(worker.run("passes"))
        worker._deadline = 0
        results.append(worker.run("passes"))
    assert [(result.status, result.reason) for result in results] == [
        ("failed", "ZeroDivisionError: division by zero"),
        ("failed", "the process ended with code 7"),
        ("failed", "wrong: a"),
        ("skipped", "needs more"),
        ("passed", ""),
        ("failed", "it took too long"),
        ("passed", ""),
        ("not run", "the time was up"),
    ]


@pytest.mark.parametrize(
    ("values", "gains", "expected"),
    [
        ("passed", [3.0, 1.2], "is right, at 1.20x to 3.00x"),
        ("passed", [3.0, 1.01], "is not proven here, as it has 1.01x"),
        ("passed", [], "is not proven here, as it was not timed"),
        ("failed", [3.0], "is not proven here, as this has not passed: triton a: values"),
        (None, [3.0], "is not proven here, as this has not passed: triton a: values"),
    ],
)
def test_a_kernel_is_proven_by_being_right_and_always_faster(part, values, gains, expected):
    result, names = part("worker").Result, ["triton a: speed", "triton a: values", "triton b: values"]
    results = [result(names[0], "passed", rows=[{"case": str(gain), "speed-up": gain} for gain in gains])]
    results += [result(names[1], values)] if values else []
    assert f"\na: {expected}" in "\n" + part("report").summary(results, names, on_gpu=True)


@pytest.mark.parametrize(
    "change", [{"skipped steps": 1}, {"first norm": 2.2}, {"last losses": 8.2}, {"last losses": float("nan")}]
)
def test_a_run_that_strays_is_noticed(part, change):
    plain = {"skipped steps": 0, "first loss": 10, "first norm": 2, "last losses": 8}
    assert part("runs").follows(plain | {"last losses": 8.05}, plain, 0.05)
    assert not part("runs").follows(plain | change, plain, 0.05)


def test_a_kernel_that_never_ran_does_not_pass(part):
    with pytest.raises(AssertionError, match="never launched"), part("measuring").using("head"):
        pass
