"""Real gloo processes on loopback, beside one process."""

import json
import os
import runpy
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tiny_llms import assert_identical

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_reports")]
SCRIPT = Path(__file__).with_name("scenarios.py")
scenarios = runpy.run_path(str(SCRIPT))
ALONE = {"batch_size": 4}
# Narrow formats round differently when sums are cut differently.
ROUNDED = {"bf16": {"rel": 0.03, "atol": 8e-3}, "overflow": {"atol": 1e-3}}
# 8-bit moments are rounded in other blocks once a weight is cut. The weights move by up to 0.034.
RECUT = {"rel": 3e-3, "atol": 3e-3}


def launch(folder, processes):
    paths = os.pathsep.join(filter(None, [str(SCRIPT.parents[2]), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        started = []
        for process in range(processes):
            command = [sys.executable, SCRIPT, folder, str(process), str(processes)]
            started.append(stack.enter_context(subprocess.Popen(command, env=variables)))
            stack.callback(started[-1].kill)
        assert [each.wait(400) for each in started] == [0] * processes
    return [torch.load(folder / f"{process}-of-{processes}.pt") for process in range(processes)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("processes")


@pytest.fixture(scope="module")
def results(folder, no_reports):
    for optimizer in scenarios["RESUMED"]:
        scenarios["resumed"](folder / optimizer, ALONE, optimizer, stop=1)
    return {processes: launch(folder, processes) for processes in (2, 4)}


@cache
def alone(name):
    return scenarios["SCENARIOS"][name][1](ALONE)


def assert_near(ours, theirs, rel=1e-3, atol=1e-4):
    assert ours["figures"] == pytest.approx(theirs["figures"], rel=rel, abs=1e-5)
    assert_close(ours["weights"], theirs["weights"], atol=atol, rtol=0)


@pytest.mark.parametrize(("processes", "name", "mode"), [(n, *job) for n in (2, 4) for job in scenarios["jobs"](n)])
def test_the_losses_and_weights_are_those_of_one_process(results, processes, name, mode):
    first, *others = (found[name, mode] for found in results[processes])
    for other in others:
        assert_identical(other["weights"], first["weights"])
    is_recut = name == "adam8bit" and mode != "ddp"
    assert_near(first, alone(name), **RECUT if is_recut else ROUNDED.get(name, {}))


@pytest.mark.parametrize("optimizer", scenarios["RESUMED"])
def test_a_run_goes_on_under_any_other_layout(results, folder, optimizer):
    """A step each: one process, FSDP on two, tensor parallel on two, both on four, tensor and data on four, and one."""
    last = json.loads((folder / optimizer / "step-00000005/checkpoint.json").read_text())
    assert last["format_version"] == 2 and "shard-00001.safetensors" in last["files"]
    assert "shard-00002.safetensors" not in last["files"]  # A copy of the first.
    ours, theirs = (scenarios["resumed"](place, ALONE, optimizer) for place in (folder / optimizer, None))
    assert_near(ours, theirs, **RECUT if optimizer == "adam8bit" else {})


@pytest.mark.parametrize("optimizer", scenarios["RESUMED"])
@pytest.mark.parametrize("processes", [2, 4])
def test_under_the_same_layout_a_resume_is_exact(results, processes, optimizer):
    ours, theirs = (results[processes][0][run, optimizer] for run in ("broken", "unbroken"))
    assert_identical(ours["weights"], theirs["weights"])
