import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from jobs import wait_for

pytestmark = pytest.mark.slow
LAUNCHER = Path(__file__).with_name("loopback_torchrun.py")
STEPS = 40


@contextmanager
def torchrun(*arguments):
    command = [sys.executable, LAUNCHER, "--nproc-per-node=2", "-m", "curate_train", *map(str, arguments)]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with psutil.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as job:
        try:
            yield job
        finally:
            with suppress(psutil.Error):
                for process in [*job.children(recursive=True), job]:
                    process.kill()


def test_a_killed_rank_ends_the_job_which_then_resumes_in_another_layout(cli, base, packs):
    flags = ["sft", "--model", base, "--data", packs, "--method", "full", "--precision", "fp32", "--evaluate", "false"]
    flags += ["--max-steps", STEPS, "--save-every-n-steps", 2, "--learning-rate", 0.01, "--adam-epsilon", 1e-4]
    with torchrun(*flags, "--out", "run", "--batch-size", 1, "--distribution", "fsdp") as job:
        wait_for(lambda: any(Path("run/checkpoints").glob("step-*")) or job.poll() is not None)
        workers = job.children()
        sockets = [each for process in (job, *workers) for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        next(each for each in workers if each.environ().get("RANK") == "1").kill()
        # Gloo by itself would wait for half an hour.
        assert job.wait(90) != 0 and not any(map(psutil.Process.is_running, workers))
    assert not Path("run/model").exists()
    first = Path("run/metrics.jsonl").read_text().splitlines()[0]

    with torchrun(*flags, "--out", "run", "--batch-size", 2, "--tensor-parallel", 2) as job:
        assert job.communicate(timeout=300)[0].count(f"Trained for {STEPS} steps") == 1 and job.returncode == 0
    cli(*flags, "--out", "alone", "--batch-size", 2)
    ours, theirs = (Path(name, "metrics.jsonl").read_text().splitlines() for name in ("run", "alone"))
    assert json.loads(ours[0]) == json.loads(first)  # With its seconds, so it was not made again.
    assert [json.loads(line)["loss"] for line in ours] == pytest.approx([json.loads(x)["loss"] for x in theirs], 1e-3)
    assert_close(*(load_file(f"{name}/model/model.safetensors") for name in ("run", "alone")), atol=2e-3, rtol=0)
