"""precision="fp8" in the trainers."""

import math
import os
import runpy
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import curate_train
import tiny_alignment
from curate.errors import CurateError, SettingError
from curate_train import Callback, FP8TrainingConfig, PeftModel, TransferLearning
from curate_train.cli.commands import TRAINERS
from curate_train.cli.options import parse_options
from tiny_classifiers import settings, text_classifier, topics
from tiny_llms import StopAt, assert_identical, counting, llm, sft, weights
from tiny_teaching import distil, teacher_of

pytestmark = pytest.mark.usefixtures("no_reports")
SCRIPT = Path(__file__).with_name("float8_ranks.py")
outcome, Scales = map(runpy.run_path(str(SCRIPT)).get, ("outcome", "Scales"))
slow = pytest.mark.slow


def check_learning(device):
    def losses(precision):
        trainer = sft(llm(), precision=precision, device=device, batch_size=32, max_steps=25)
        return [each["eval_loss"] for each in trainer.train(counting(800), counting(64, seed=1)).evaluations]

    (start, end), (_, plain) = losses("fp8"), losses("fp32")
    assert end != plain and end < start / 4 and end - plain < 0.03 * start


@slow
def test_it_learns_as_fp32_does():
    check_learning("cpu")


@pytest.mark.gpu
def test_it_learns_on_a_gpu():
    check_learning("cuda")


@pytest.mark.parametrize("adapted", [False, pytest.param(True, marks=slow)])
def test_eight_micro_batches_equal_one(adapted):
    whole = outcome(adapted)
    assert (whole["scales"][3:, :, :3] > 0).all() and not whole["scales"][..., 3:].any()
    assert_close(outcome(adapted, batch_size=1, gradient_accumulation_steps=8), whole, rtol=1e-5, atol=1e-6)


class Meddling(Callback):
    def on_step_end(self, run, record):
        loss = 1000 * run.model(torch.arange(64)[None]).logits.sum()
        torch.autograd.grad(loss, list(run.model.parameters()))


def test_evaluation_callbacks_and_recomputation_change_nothing():
    busy = {"eval_data": counting(4, seed=1), "eval_every_n_steps": 1, "gradient_checkpointing": True}
    assert_identical(outcome(callbacks=[Meddling()], **busy), outcome())


def test_a_run_resumes_exactly_and_only_in_fp8(tmp_path):
    outcome(callbacks=[StopAt(2)], checkpoint_dir=tmp_path / "fp8")
    with pytest.raises(SettingError, match="margin"):
        outcome(checkpoint_dir=tmp_path / "fp8", fp8=FP8TrainingConfig(margin=0))
    assert_identical(outcome(checkpoint_dir=tmp_path / "fp8"), outcome())
    sft(llm(), checkpoint_dir=tmp_path / "fp32").train(counting(1))
    sft(llm(), checkpoint_dir=tmp_path / "narrow", precision="fp8").train(counting(1))
    for folder, precision in (("fp32", "fp8"), ("narrow", "fp32")):
        with pytest.raises(CurateError, match=r"is of another .*fp8"):
            sft(llm(), checkpoint_dir=tmp_path / folder, precision=precision).train(counting(1))


def test_a_skipped_step_leaves_the_scales_alone():
    model, scales, rows = llm(), Scales(), counting(3)
    model.model.embed_tokens.weight.data[40], rows[1]["input_ids"][0] = math.inf, 40
    history = sft(model, [scales], precision="fp8", batch_size=1, shuffle=False).train(rows).history
    assert ["skipped" in record for record in history] == [False, True, False]
    assert_identical(scales.steps[1], scales.steps[0])
    assert scales.steps[2].isfinite().all() and torch.equal(scales.steps[2][..., 1], scales.steps[0][..., 0])


@pytest.mark.parametrize("name", ["DPO", "GRPO", *(pytest.param(n, marks=slow) for n in ("KTO", "PPO", "RewardModel"))])
def test_alignment_starts_at_its_reference_and_resumes(name, tmp_path):
    def run(*callbacks, **more):
        keywords = {"callbacks": [scales := Scales(), *callbacks]}
        trainer = tiny_alignment.trainer(name, llm(), keywords, precision="fp8", batch_size=4, max_steps=2, **more)
        found = trainer.train(tiny_alignment.rows_for(name, 8))
        return found.history[0], (weights(found.model), scales.steps[-1])

    first, whole = run()
    assert first["loss"] == pytest.approx(math.log(2)) if name == "DPO" else abs(first.get("kl", 0)) < 1e-6
    # A reward model's head starts at zero, so its first step has no gradient in the blocks.
    assert whole[1][..., : 1 if name == "RewardModel" else 2].all() and not whole[1][..., 2:].any()
    run(StopAt(1), checkpoint_dir=tmp_path)
    assert_identical(run(checkpoint_dir=tmp_path)[1], whole)


@slow
@pytest.mark.parametrize("method", ["QLoraConfig", "DoraConfig", "IA3Config", "PrefixTuningConfig"])
def test_adapters_learn(method):
    torch.manual_seed(0)
    model, scales = PeftModel(llm(), getattr(curate_train, method)()), Scales()
    history = sft(model, [scales], precision="fp8", max_steps=8, learning_rate=0.05).train(counting(8)).history
    assert history[-1]["loss"] < 0.97 * history[0]["loss"] and scales.steps[-1][-1, :, :8].all()


@slow
def test_distillation_and_transfer_learn():
    inner = {"feature_loss_weight": 1, "attention_loss_weight": 1, "precision": "fp8", "max_steps": 8}
    taught = distil(llm(), teacher_of(), [scales := Scales()], **inner).train(counting(8)).history
    assert taught[-1]["loss"] < 0.8 * taught[0]["loss"] and scales.steps[-1][-1, :, :8].all()
    tuned = TransferLearning(text_classifier(), settings(precision="fp8", max_steps=30, batch_size=16))
    assert tuned.train(topics(480), topics(32, seed=1)).evaluations[-1]["eval_accuracy"] > 0.9


def test_the_settings_are_flags():
    flags = "--model m --data d --precision fp8 --fp8.backward-format e4m3 --fp8.backward-max-value 448 --fp8.margin 3"
    config = parse_options("sft", TRAINERS["sft"], [*flags.split(), "--fp8.exclude-modules", "[mlp]"]).config
    other = {"backward_format": "e4m3", "backward_max_value": 448, "margin": 3, "exclude_modules": ["mlp"]}
    assert config.fp8 == FP8TrainingConfig(**other)


@slow
def test_two_ranks_agree_with_each_other_and_with_one(tmp_path):
    paths = os.pathsep.join([str(SCRIPT.parents[2]), *sys.path])
    variables = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        started = [subprocess.Popen([sys.executable, SCRIPT, tmp_path, place], env=variables) for place in "01"]
        for process in started:
            stack.callback(stack.enter_context(process).kill)
        assert [process.wait(300) for process in started] == [0, 0]
    first, second = (torch.load(tmp_path / f"{place}.pt") for place in "01")
    assert_identical(first, second)
    for (adapted, _), found in first.items():
        assert_close(found, outcome(adapted), rtol=1e-5, atol=1e-6)
