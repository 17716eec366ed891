"""The client against `transformers serve`, and both against each other on a real model."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from curate import CurateError, Endpoint, Generate, Pipeline

pytestmark = pytest.mark.slow
PROMPTS = ["What is the capital of France? Answer in one sentence.", "Write a long story about a lighthouse."]


@pytest.fixture(scope="module")
def served(hub_model, tmp_path_factory):
    model, log = hub_model(), tmp_path_factory.mktemp("serve") / "log"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", model, "--device", "cpu", "--dtype", "float32"]
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "OTEL_SDK_DISABLED": "true"}
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as file, subprocess.Popen(command, env=os.environ | quiet, stdout=file, stderr=file) as child:
        try:
            deadline = time.monotonic() + 600
            while not listens(port):
                assert child.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1", model
        finally:
            child.terminate()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_the_server_and_the_local_teacher_give_the_same_replies_and_counts(served, tmp_path):
    stages = [Generate(model, temperature=0, max_new_tokens=16) for model in (Endpoint(*served), served[1])]
    remote, local = (stage(PROMPTS) for stage in stages)
    assert remote == local and "Paris" in remote[0]["messages"][1]["content"]
    assert [row["reply_truncated"] for row in remote] == [False, True]
    counts = [Pipeline(PROMPTS, [stage]).run(tmp_path / "out", workers=1).stages[0].counts for stage in stages]
    assert counts[0] == counts[1] and counts[0]["completion tokens"] > 16


def test_best_of_n_from_a_server_that_gives_one_choice(served):
    settings = {"n": 3, "keep": "pair", "max_new_tokens": 6, "temperature": 1}
    sampling = Endpoint(*served, extra={"generation_config": '{"do_sample": true}'})
    [row] = Generate(sampling, scorer=lambda completion: len(completion), **settings)(PROMPTS[1:])
    assert row["chosen_score"] == len(row["chosen"][0]["content"]) > len(row["rejected"][0]["content"])


def test_a_wrong_model_or_path_stops_the_run(served):
    url, model = served
    for endpoint, message in ((Endpoint(url, "other"), "'other'"), (Endpoint(url.removesuffix("/v1"), model), "404")):
        with pytest.raises(CurateError, match=message):
            Generate(endpoint)(PROMPTS)
