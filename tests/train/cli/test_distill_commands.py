import json
import re
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tiny_teaching import teacher_of

pytestmark = pytest.mark.usefixtures("no_reports")
USUAL = ("--batch-size", 1, "--max-steps", 3, "--learning-rate", 0.02, "--precision", "fp32", "--temperature", 1)


@pytest.fixture
def teacher(base, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(base)
    teacher_of(vocab_size=len(tokenizer), num_hidden_layers=1).save_pretrained(folder := tmp_path / "teacher")
    tokenizer.save_pretrained(folder)
    return folder


def held_out_kl(result):
    return [float(value) for value in re.search(r"Held-out kl: (\S+) at step 0, (\S+) at", result.output).groups()]


def test_a_student_learns_from_a_live_teacher_with_layer_maps(cli, base, packs, teacher):
    layers = (
        "--feature-loss-weight",
        0.1,
        "--teacher-layers-for-feature",
        "[1]",
        "--student-layers-for-feature",
        "[1]",
    )
    result = cli("distill", "--model", base, "--teacher", teacher, "--data", packs, "--method", "full", *USUAL, *layers)
    before, after = held_out_kl(result)
    assert after < before and Path("runs/distill/model/model.safetensors").is_file()


def test_targets_are_stored_with_their_splits_and_serve_only_their_temperature(cli, base, packs, teacher):
    store = ("teacher-targets", "--teacher", teacher, "--data", packs, "--temperature", 1, "--out", "taught")
    cli(*store, "--top-k", 8, "--workers", 1)
    ours, theirs = (json.loads(Path(folder, "manifest.json").read_text()) for folder in ("taught", packs))
    assert ours["counts"]["splits"] == theirs["counts"]["splits"]
    before, after = held_out_kl(cli("distill", "--model", base, "--data", "taught", "--method", "full", *USUAL))
    assert after < before
    assert "stored at temperature 1" in cli("distill", "--model", base, "--data", "taught", "--out", "b", code=1).output
    assert "There is no teacher" in cli("distill", "--model", base, "--data", packs, "--out", "c", code=1).output
