"""Evaluation, stopping, callbacks and settings."""

import dataclasses
from functools import cache

import pytest
import torch

from curate.errors import SettingError
from curate_train import Callback, SFTConfig, SFTTrainingPipeline
from tiny_llms import assert_identical, counting, llm, plain_loss, sft, weights, with_lora

pytestmark = pytest.mark.usefixtures("no_reports")
ROWS, HELD_OUT = counting(8), counting(5, seed=1)


def small(**settings):
    return llm(num_hidden_layers=1, **settings)


class Scripted(Callback):
    """Gives each step's evaluation a score from a list, and keeps the weights that it was for."""

    def __init__(self, scores):
        self.scores, self.weights = scores, {}

    def on_evaluate(self, run, figures):
        figures["eval_score"], self.weights[run.step] = self.scores[run.step], weights(run.model)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({}, [0, 2, 4, 5]), ({"eval_every_n_steps": 3}, [0, 3, 5]), ({"eval_at_start": False}, [2, 4, 5])],
)
def test_evaluations_are_the_plain_loss_and_do_not_disturb_training(settings, steps):
    model, unwatched = small(attention_dropout=0.3), small(attention_dropout=0.3)
    run = sft(model, batch_size=4, max_steps=5, **settings).train(ROWS, HELD_OUT)
    sft(unwatched, batch_size=4, max_steps=5).train(ROWS)
    assert [figures["step"] for figures in run.evaluations] == steps
    assert run.history[-1]["eval_loss"] == pytest.approx(plain_loss(model.eval(), HELD_OUT).item())
    assert_identical(weights(model), weights(unwatched))


def test_max_eval_batches_takes_the_first_rows():
    model = small()
    figures = sft(model, batch_size=2, max_eval_batches=2).evaluate(HELD_OUT)
    assert figures["eval_loss"] == pytest.approx(plain_loss(model, HELD_OUT[:4]).item())


SCORES = [9, 5, 6, 4.9, 7, 7, 1, 1]
SCORED = {"best_metric": "eval_score", "lower_is_better": True, "eval_every_n_steps": 1, "max_steps": 7}


@pytest.mark.parametrize(
    ("settings", "last", "best"),
    [
        ({}, 5, 3),
        ({"early_stopping_min_delta": 0.5}, 3, 3),
        ({"lower_is_better": False, "eval_at_start": False}, 6, 4),
    ],
)
def test_early_stopping_and_the_best_weights(tmp_path, settings, last, best):
    settings = {**SCORED, **settings, "early_stopping_patience": 2, "restore_best": True, "keep_last": 1}
    script = Scripted(SCORES)
    for _ in range(2):  # The same command again trains no further, and ends with the same weights.
        run = sft(small(), [script], checkpoint_dir=tmp_path, **settings).train(ROWS, HELD_OUT)
        assert (run.step, run.stopped, run.best_checkpoint.name) == (last, "early", f"step-{best:08d}")
        assert_identical(weights(run.model), script.weights[best])
        assert set(tmp_path.glob("step-*")) == {run.best_checkpoint, run.last_checkpoint}


def test_restore_best_says_when_the_start_was_better_than_any_checkpoint(tmp_path, caplog):
    settings = {**SCORED, "max_steps": 2, "restore_best": True}
    sft(small(), [Scripted([1, 3, 2])], checkpoint_dir=tmp_path, **settings).train(ROWS, HELD_OUT)
    assert "eval_score was 1 before training, and is 2" in caplog.text


class Diary(Callback):
    def __init__(self, at_step=lambda run: None):
        self.seen, self.at_step = [], at_step

    def on_train_begin(self, run):
        self.seen.append(f"begin {run.step}")

    def on_evaluate(self, run, figures):
        self.seen.append(f"evaluate {figures['step']}")

    def on_step_end(self, run, record):
        self.seen.append(f"step {record['step']}")
        self.at_step(run)

    def on_train_end(self, run):
        self.seen.append("end")


def test_callbacks_are_called_in_order_and_can_stop_the_run():
    diary = Diary(lambda run: run.step == 3 and run.stop())
    run = sft(small(), [diary], batch_size=4, max_steps=9).train(ROWS, HELD_OUT)
    assert diary.seen == ["begin 0", "evaluate 0", "step 1", "evaluate 2", "step 2", "step 3", "end"]
    assert (run.stopped, run.total_steps) == ("requested", 9)


def test_an_interrupted_run_gives_the_model_back_whole():
    def interrupt(run):
        raise KeyboardInterrupt

    model, diary = with_lora(small()).eval(), Diary(interrupt)
    modules = list(model.modules())
    with pytest.raises(KeyboardInterrupt):
        sft(model, [diary], precision="bf16").train(ROWS)
    assert diary.seen[-1] == "end" and list(model.modules()) == modules
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert not any(module.training for module in modules) and model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.float32, "fp32"), (torch.float32, "bf16"), (torch.bfloat16, "bf16")]
)
def test_generate_in_a_callback_gives_what_it_gives_after_training(dtype, precision):
    def generate(run):
        prompts = {"input_ids": torch.tensor([[0, 0, 5, 6], [1, 2, 3, 4]]), "pad_token_id": 0, "max_new_tokens": 3}
        wanted = {"output_logits": True, "return_dict_in_generate": True, "sequence_bias": [[[7], 100.0]]}
        output = run.model.generate(**prompts, **wanted, attention_mask=prompts["input_ids"].sign())
        outputs.append(torch.stack(output.logits))

    outputs, model = [], with_lora(small().to(dtype), lora_dropout=0.5).eval()
    generate(sft(model, [Diary(generate)], precision=precision).train(ROWS))
    torch.testing.assert_close(*outputs, atol=0.1 if precision == "bf16" else 1e-5, rtol=0)


CHANGE_THE_WEIGHTS = {
    "batch_size": 3,
    "gradient_accumulation_steps": 2,
    "num_epochs": 2,
    "max_steps": 3,
    "learning_rate": 0.02,
    "warmup_steps": 1,
    "lr_schedule": "linear",
    "weight_decay": 0.1,
    "adam_beta1": 0.5,
    "adam_beta2": 0.5,
    "adam_epsilon": 0.01,
    "max_grad_norm": None,
    "seed": 1,
    "shuffle": False,
    "precision": "bf16",
}
HAVE_TESTS_OF_THEIR_OWN = {
    *("gradient_checkpointing", "gradient_checkpointing_interval", "offload_activations", "compile"),
    *("optimizer", "optimizer_block_size", "fp8", "quantization_aware", "distribution", "tensor_parallel"),
    *("initial_loss_scale", "loss_scale_window", "loss_scale_factor"),
    *("device", "fuse_layers", "pass_tokens", "max_skipped_steps", "max_seq_length", "eval_every_n_steps"),
    *("eval_at_start", "max_eval_batches", "best_metric", "lower_is_better", "early_stopping_patience"),
    *("early_stopping_min_delta", "restore_best", "checkpoint_dir", "save_every_n_steps", "keep_last"),
    *("log_dir", "tensorboard", "progress"),
}


@cache
def head_after(**settings):
    return sft(small(), **{"batch_size": 2} | settings).train(ROWS).model.lm_head.weight.detach()


@pytest.mark.parametrize(
    "name", sorted({each.name for each in dataclasses.fields(SFTConfig)} - HAVE_TESTS_OF_THEIR_OWN)
)
def test_every_setting_has_an_effect(name):
    assert (head_after(**{name: CHANGE_THE_WEIGHTS[name]}) - head_after()).abs().max() > 1e-4


def test_the_seed_alone_decides_dropout():
    def losses(seed, outside):
        model = small(attention_dropout=0.5)
        torch.manual_seed(outside)
        run = sft(model, seed=seed, shuffle=False, learning_rate=0, max_steps=2).train(ROWS)
        return [record["loss"] for record in run.history]

    first = losses(0, outside=0)
    assert first == losses(0, outside=1) and len({*first, *losses(1, outside=0)}) == 4


@pytest.mark.parametrize("fused", [True, False])
def test_fuse_layers(fused):
    model, seen = small(), []
    own = model.model.norm
    sft(model, [Diary(lambda run: seen.append(model.model.norm is not own))], fuse_layers=fused).train(ROWS)
    assert seen == [fused]


@pytest.mark.parametrize(
    ("settings", "eval_data", "message"),
    [
        ({"batch_size": 0}, None, "batch_size"),
        ({"learning_rate": float("nan")}, None, "learning_rate"),
        ({"max_grad_norm": 0}, None, "None for no clipping"),
        ({"lr_schedule": "step"}, None, "cosine"),
        ({"device": "cuda:99"}, None, "needs GPU 99"),
        ({"restore_best": True}, HELD_OUT, "needs checkpoint_dir"),
        ({"early_stopping_patience": 1}, None, "needs data to evaluate on"),
        ({"best_metric": "eval_accuracy"}, HELD_OUT, "an evaluation gives eval_loss"),
        ({"max_seq_length": 4, "shuffle": False}, None, r"<memory>:1: .* the limit is 4"),
        ({"optimizer": torch.optim.SGD, "adam_beta1": 0.5}, None, "for the default optimizer"),
        ({"callbacks": [print]}, None, "Callback objects"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, eval_data, message):
    with pytest.raises(SettingError, match=message):
        sft(small(), **settings).train(ROWS, eval_data)


def test_a_name_is_no_model():
    with pytest.raises(SettingError, match="load_model"):
        SFTTrainingPipeline("gpt2")
