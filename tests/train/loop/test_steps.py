"""What the loop does to the weights, against loops written with plain torch."""

import math
from contextlib import contextmanager

import pytest
import torch
import transformers
from torch.testing import assert_close

from curate.errors import CurateError, SettingError
from curate.models.attention import varying_lengths
from curate_train import Callback, GradientAccumulator, LoraConfig, PeftModel, SFTConfig
from tiny_llms import assert_identical, counting, gradients, llm, plain_loss, sft, trainable, weights, with_lora

ROWS = counting(16)
FULL_AND_LORA = pytest.mark.parametrize("prepare", [lambda model: model, with_lora], ids=["full", "lora"])


def column(run, name):
    return [record[name] for record in run.history]


@FULL_AND_LORA
def test_the_loop_equals_a_plain_adamw_loop(prepare):
    ours, plain, rows = prepare(llm("qwen2")), prepare(llm("qwen2")), ROWS[:10]
    adam = {"adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-4, "weight_decay": 0.3, "learning_rate": 0.02}
    steps = {"batch_size": 2, "gradient_accumulation_steps": 2, "num_epochs": 2, "warmup_steps": 2, "shuffle": False}
    run = sft(ours, **adam, **steps, max_grad_norm=0.5).train(rows)

    trained = trainable(plain).values()
    groups = [{"params": [weight], "weight_decay": 0.3 * (weight.ndim > 1)} for weight in trained]
    optimizer = torch.optim.AdamW(groups, lr=0.02, betas=(0.8, 0.9), eps=1e-4)
    schedule, losses, norms = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 6), [], []
    for start in [0, 4, 8] * 2:
        (loss := plain_loss(plain, rows[start : start + 4])).backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 0.5).item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    assert column(run, "loss") == pytest.approx(losses, rel=1e-4)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-3) and min(norms) > 0.5
    assert column(run, "epoch") == [0, 0, 0, 1, 1, 1]
    assert sum(column(run, "tokens")) == 2 * sum(len(row["input_ids"]) for row in rows)
    assert_close(weights(ours), weights(plain), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "passes"),
    [
        ({"batch_size": 8}, 1),
        ({"batch_size": 1, "gradient_accumulation_steps": 8}, 7),
        ({"batch_size": 3, "gradient_accumulation_steps": 4}, 3),
        ({"batch_size": 8, "pass_tokens": 1}, 7),
        ({"batch_size": 8, "pass_tokens": 45}, 2),
        ({"batch_size": 8, "fuse_layers": False}, 1),
    ],
)
def test_how_a_step_is_cut_changes_no_gradient(settings, passes):
    model, rows, calls = llm(), [*ROWS[:7], {"input_ids": [1, 2, 3], "loss_mask": [False] * 3}], []
    slopes = gradients(model, plain_loss(model, rows))
    expected = {name: weight - slopes[name] for name, weight in weights(model).items()}
    model.register_forward_pre_hook(lambda module, _: calls.append(module.training))
    sft(model, optimizer=torch.optim.SGD, learning_rate=1, max_grad_norm=None, shuffle=False, **settings).train(rows)
    assert_close(weights(model), expected)
    assert sum(calls) == passes


@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize(
    ("ours", "theirs"), [("cosine", "cosine"), ("linear", "linear"), ("constant", "constant_with_warmup")]
)
def test_schedules_are_those_of_transformers(ours, theirs, warmup):
    schedule = transformers.get_scheduler(theirs, torch.optim.SGD([torch.zeros(1)]), warmup, 11).lr_lambdas[0]
    config = SFTConfig(lr_schedule=ours, warmup_steps=warmup)
    assert [config._learning_rate_factor(n, 11) for n in range(11)] == pytest.approx(list(map(schedule, range(11))))


@pytest.mark.parametrize("limit", [0.25, 1000])
def test_clipping_sets_the_length_of_the_step(limit):
    model = llm()
    before = weights(model)
    run = sft(model, optimizer=torch.optim.SGD, learning_rate=1, max_grad_norm=limit, max_steps=1).train(ROWS)
    moved = math.hypot(*((weight - before[name]).norm() for name, weight in weights(model).items()))
    assert moved == pytest.approx(min(limit, run.history[0]["grad_norm"]), rel=1e-4)


@pytest.mark.parametrize(("lora", "precision"), [(False, "fp32"), (True, "bf16")])
def test_it_learns_what_holds_for_rows_that_it_has_not_seen(lora, precision):
    model, held_out = llm(num_hidden_layers=1), counting(20, seed=1)
    model = PeftModel(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")) if lora else model
    run = sft(model, precision=precision, batch_size=16, learning_rate=0.02).train(counting(480), held_out)
    first, last = (figures["eval_loss"] for figures in run.evaluations)
    # Knowing only which tokens occur would give log 31 = 3.4.
    assert first > 4 and last < (2 if lora else 1)
    assert plain_loss(model, held_out).item() == pytest.approx(last, abs=0.02)


def test_updates_too_small_for_bf16_add_up():
    model = llm(num_hidden_layers=1).bfloat16().requires_grad_(False)
    weight = model.model.norm.weight.fill_(1.5).requires_grad_()
    assert (weight + 0.002).equal(weight) and (weight - 0.002).equal(weight)
    sft(model, precision="bf16", learning_rate=0.002, lr_schedule="constant", max_steps=12).train(ROWS[:2])
    assert weight.dtype == torch.bfloat16 and (weight - 1.5).abs().median().item() == pytest.approx(0.024, abs=0.004)


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_frozen_weights_come_back_bit_for_bit(dtype, precision):
    model, formats = with_lora(llm(tie_word_embeddings=True).to(dtype)), set()
    before = weights(model)
    attention = model.model.layers[0].self_attn
    attention.register_forward_hook(lambda _, __, output: formats.add(output[0].dtype))
    sft(model, precision=precision).train(ROWS)
    assert formats == {torch.bfloat16 if precision == "bf16" else torch.float32}
    assert {name for name, weight in weights(model).items() if not weight.equal(before[name])} == set(trainable(model))
    assert [weight.dtype for weight in weights(model).values()] == [weight.dtype for weight in before.values()]
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(("dtype", "precision"), [(torch.bfloat16, "fp32"), (torch.float32, "bf16")])
def test_evaluating_leaves_the_model_as_it_was(dtype, precision):
    model = llm(attention_dropout=0.5).to(dtype)
    before, modules, random_state = weights(model), list(model.modules()), torch.get_rng_state()
    figures = sft(model, precision=precision, batch_size=3).evaluate(ROWS)
    assert_identical(weights(model), before)
    assert list(model.modules()) == modules and model.training and torch.get_rng_state().equal(random_state)
    assert figures["eval_loss"] == pytest.approx(plain_loss(model.eval(), ROWS).item(), abs=0.02)


class Snapshots(Callback):
    """The weights and the optimizer's state after each step."""

    def __init__(self):
        self.taken = []

    def adamw(self, groups):
        self.optimizer = torch.optim.AdamW(groups)
        return self.optimizer

    def on_step_end(self, run, record):
        states = [{name: value.clone() for name, value in state.items()} for state in self.optimizer.state.values()]
        self.taken.append((weights(run.model), states))


@contextmanager
def poisoned(model, token, backward=False):
    """Wherever the token stands, its embedding is NaN, or only its gradient."""

    def poison(_, inputs, output):
        here = (inputs[0] == token)[..., None]
        if not backward:
            return output.masked_fill(here, math.nan)
        if output.requires_grad:
            output.register_hook(lambda slope: slope.masked_fill(here, math.nan))
        return output

    with model.get_input_embeddings().register_forward_hook(poison):
        yield


BAD = {"input_ids": [1, 62, 2], "loss_mask": [False, True, True]}


@pytest.mark.parametrize(("backward", "lines"), [(False, [6, 8]), (True, [5, 6, 7, 8])], ids=["loss", "gradient"])
def test_a_step_that_is_not_finite_names_its_rows_and_changes_nothing(backward, lines, caplog):
    model, watch = llm(), Snapshots()
    rows = [*ROWS[:5], BAD, ROWS[5], BAD, *ROWS[6:10]]
    with poisoned(model, 62, backward):
        run = sft(model, [watch], watch.adamw, batch_size=2, gradient_accumulation_steps=2, shuffle=False).train(rows)
    origins = [f"<memory>:{line}" for line in lines]
    assert [record.get("origins") for record in run.history] == [None, origins, None]
    assert len(caplog.messages) == 1 and "Step 2 was not applied" in caplog.text and ", ".join(origins) in caplog.text
    assert_identical(watch.taken[1], watch.taken[0])
    assert all(weight.isfinite().all() for weight in weights(model).values())
    assert not weights(model)["lm_head.weight"].equal(watch.taken[1][0]["lm_head.weight"])


def test_too_many_skipped_steps_in_a_row_are_an_error():
    model, rows = llm(), [BAD, ROWS[0], BAD, BAD, ROWS[1]]
    with poisoned(model, 62):
        assert sft(model, batch_size=1, shuffle=False, max_skipped_steps=2).train(rows).step == 5
        with pytest.raises(CurateError, match=r"Step 4 .*<memory>:4.* max_skipped_steps=1"):
            sft(model, batch_size=1, shuffle=False, max_skipped_steps=1).train(rows)


def test_rows_without_targets_decay_no_weight_and_a_run_of_them_is_an_error():
    model = llm()
    before = weights(model)
    with pytest.raises(CurateError, match=r"Nothing was learnt.*no row has a target"):
        sft(model, weight_decay=0.5).train([{"input_ids": [1, 2], "loss_mask": [False, False]}])
    assert_identical(weights(model), before)
    with pytest.raises(SettingError, match="Nothing would train"):
        sft(model.requires_grad_(False)).train(ROWS)


def test_the_accumulator_in_a_loop_of_ones_own():
    torch.manual_seed(0)
    x, y, weight, unused = torch.randn(7, 3), torch.randn(7), torch.zeros(3), torch.ones(1)
    optimizer = torch.optim.SGD([weight.requires_grad_(), unused.requires_grad_()], lr=1, weight_decay=0.5)
    accumulator = GradientAccumulator([weight, unused])
    assert accumulator.apply_update(optimizer) is None
    for part in (slice(0, 1), slice(1, 7)):
        accumulator.accumulate((x[part] @ weight - y[part]).square().sum(), len(y[part]))
    step = 2 * x.T @ y / 7
    assert accumulator.apply_update(optimizer) == pytest.approx(step.norm().item())
    assert_close(weight.detach(), step)
    assert unused.item() == 1 and weight.grad is None and accumulator.count == 0


def test_the_accumulator_adds_bf16_gradients_in_fp32():
    weight = torch.zeros(1, dtype=torch.bfloat16, requires_grad=True)
    accumulator = GradientAccumulator([weight])
    for slope in (256, *[1] * 64):  # In BF16, 256 + 1 is 256.
        accumulator.accumulate(weight.sum() * slope, 1)
    assert accumulator.apply_update(torch.optim.SGD([weight], lr=1)) == pytest.approx(320 / 65)


@pytest.mark.gpu
@FULL_AND_LORA
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.05)])
def test_a_gpu_follows_the_curve_of_the_cpu(prepare, precision, tolerance):
    theirs = sft(prepare(llm()), num_epochs=3).train(ROWS)
    ours = sft(prepare(llm()), num_epochs=3, device="cuda", precision=precision).train(ROWS)
    assert column(ours, "loss") == pytest.approx(column(theirs, "loss"), abs=tolerance)
    assert next(ours.model.parameters()).is_cuda


def test_cudnn_attention_is_off_until_the_last_user_leaves():
    first, second = varying_lengths(), varying_lengths()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()
