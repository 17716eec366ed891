"""Runs in processes of their own: killed, or as two ranks."""

import json
import os
import runpy
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from tiny_llms import assert_identical, weights

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).with_name("one_process.py")


@contextmanager
def started(folder, role, **variables):
    paths = os.pathsep.join(filter(None, [str(SCRIPT.parents[2]), os.environ.get("PYTHONPATH")]))
    variables |= {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen([sys.executable, SCRIPT, folder, role], env=os.environ | variables) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def script():
    """Its functions, to be run here with as many threads as there, since that decides the rounding."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield runpy.run_path(str(SCRIPT))
    torch.set_num_threads(threads)


def logged(folder):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in record.items() if "second" not in name} for record in records]


def test_after_two_kills_the_same_command_gives_the_weights_of_an_unbroken_run(tmp_path, script):
    # In the second pass of step 3, and then between the weights and the optimizer's state of step 8.
    for moment, left in (("backward:6", ["step-00000002"]), ("save:5", ["step-00000004", "step-00000006"])):
        with started(tmp_path, "killed", KILL_AT=moment) as process:
            assert process.wait(120) == -signal.SIGKILL
        assert sorted(path.name for path in tmp_path.glob("run/step-*")) == left
    assert (tmp_path / "run/.partial-step-00000008/model.safetensors").is_file()
    with started(tmp_path, "killed", KILL_AT="") as process:
        assert process.wait(120) == 0
    unbroken = script["with_dropout"](tmp_path / "unbroken", script["dropping_model"]())
    assert (tmp_path / "killed.txt").read_text().endswith("step-00000006")
    assert_identical(load_file(tmp_path / "killed.safetensors"), weights(unbroken.model))
    assert logged(tmp_path / "run") == logged(tmp_path / "unbroken")
    assert not list(tmp_path.glob("run/.partial*"))


def test_two_ranks_with_uneven_shards_give_the_weights_of_one_process(tmp_path, script):
    with started(tmp_path, "0") as first, started(tmp_path, "1") as second:
        assert (first.wait(120), second.wait(120)) == (0, 0)
    alone = script["uneven"](tmp_path / "alone", batch_size=4)
    ranks = [load_file(tmp_path / f"{rank}.safetensors") for rank in (0, 1)]
    assert_identical(*ranks)
    assert_close(ranks[0], weights(alone.model), atol=1e-4, rtol=0)
    assert logged(tmp_path / "run") == [pytest.approx(record, rel=1e-4) for record in logged(tmp_path / "alone")]
    # One process can take up what two have left.
    assert_identical(weights(script["uneven"](tmp_path / "run", batch_size=4).model), ranks[0])
    ranks = [load_file(tmp_path / f"aligned{rank}.safetensors") for rank in (0, 1)]
    assert_identical(*ranks)
    assert_close(ranks[0], script["aligned"](batch_size=4), atol=1e-4, rtol=0)
