"""The scripts in pipelines/training, as their headers say to run them, on a tiny model."""

import itertools
import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

from curate import sample
from curate_train import load_model, load_reward_model

pytestmark = pytest.mark.usefixtures("no_reports")
SCRIPTS = Path(__file__).parents[3] / "pipelines/training"


@pytest.fixture
def script(tmp_path, base, monkeypatch, capsys):
    def run(name, *arguments):
        flags = ["--out", tmp_path / "out", "--model", base, "--max_steps", 2]
        monkeypatch.setattr(sys, "argv", [name, *map(str, [*arguments, *flags])])
        runpy.run_path(str(SCRIPTS / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def logits(model):
    with torch.no_grad():
        return model(torch.arange(3, 20)[None]).logits


def test_every_script_is_run_here():
    assert {f"test_{path.stem}" for path in SCRIPTS.glob("*.py")} <= globals().keys()


def test_pairs_to_dpo(script, tmp_path, base):
    assert "Held-out accuracy" in script("pairs_to_dpo", sample.PREFERENCE, "--max_length", 512)
    assert not torch.equal(logits(load_model(tmp_path / "out/adapter")), logits(load_model(base)))


def test_gsm8k_to_grpo(script, tmp_path, data):
    lines = (data / "benchmarks/gsm8k_test.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "problems.jsonl").write_text("".join(itertools.islice(lines, 200)))
    (tmp_path / "benchmark.jsonl").write_text(lines[0])
    said = script("gsm8k_to_grpo", tmp_path / "problems.jsonl", tmp_path / "benchmark.jsonl", "--max_new_tokens", 16)
    assert "Held-out answers that are right" in said
    counts = json.loads((tmp_path / "out/data/manifest.json").read_text())["counts"]
    assert 190 < sum(counts["splits"].values()) < 200
    assert load_model(tmp_path / "out/adapter").peft_config


def test_sft_reward_ppo(script, tmp_path):
    arguments = ("sft_reward_ppo", sample.INSTRUCT, sample.PREFERENCE, "--max_length", 512, "--max_new_tokens", 8)
    said, first = script(*arguments), logits(load_model(tmp_path / "out/adapter"))
    assert "Held-out reward" in said and logits(load_reward_model(tmp_path / "out/reward-adapter")).shape == (1, 1)
    # Again, each of the three is taken from its checkpoint.
    assert script(*arguments).splitlines()[-2:] == said.splitlines()[-2:]
    assert torch.equal(logits(load_model(tmp_path / "out/adapter")), first)


def test_domain_pretraining(script, tmp_path, base):
    said = script("domain_pretraining", sample.FORUM, sample.WEB, "--max_length", 64)
    assert "Held-out domain loss" in said and "Held-out general loss" in said
    assert not torch.equal(logits(load_model(tmp_path / "out/adapter")), logits(load_model(base)))


def test_distill(script, tmp_path, base):
    said = script("distill", sample.INSTRUCT, "--teacher", base, "--max_length", 512)
    assert "Held-out KL: 0.000 before" in said and load_model(tmp_path / "out/adapter").peft_config
