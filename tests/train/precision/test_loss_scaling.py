import math

import pytest
import torch
from torch.testing import assert_close

from curate import CurateError
from curate_train import LossScaler, MixedPrecision
from tiny_llms import StopAt, assert_identical, counting, llm, plain_loss, sft, weights, with_lora

pytestmark = pytest.mark.usefixtures("no_reports")


def test_the_scale_takes_the_course_of_torchs_own():
    weight = torch.nn.Parameter(torch.ones(2))
    ours, theirs = LossScaler(1024, 3, 4), torch.amp.GradScaler("cpu", 1024, 4, 1 / 4, 3)
    for factor in [1, 1, math.inf, 1, 1, 1, 1, math.nan, math.inf, 1, 1, 1]:
        weight.grad = None
        ours.scale((weight * factor).sum()).backward()
        ours.update(valid := ours.unscale_and_check([weight]))
        assert valid == (factor == 1) and (not valid or weight.grad.tolist() == [1, 1])
        theirs.scale((weight * factor).sum()).backward()
        theirs.step(torch.optim.SGD([weight], lr=0))
        theirs.update()
        assert ours.current_scale == theirs.get_scale()


@pytest.mark.parametrize("sparse", [False, True])
def test_each_gradient_is_unscaled_once(sparse):
    table, other, scaler = torch.nn.Embedding(2, 1, sparse=sparse), torch.ones(1, requires_grad=True), LossScaler()
    scaler.scale((table(torch.tensor([1, 1])) * 3 + other).sum()).backward()
    assert scaler.unscale_and_check([table.weight, table.weight]) and scaler.unscale_and_check([other])
    with pytest.raises(CurateError, match="unscaled already"):
        scaler.unscale_and_check(table.parameters())
    assert table.weight.grad.to_dense().tolist() == [[0], [6]] and other.grad.tolist() == [2]


def test_the_scale_rises_after_a_resume_with_a_shorter_window():
    (scaler := LossScaler(scale_window=3)).load_state_dict({"scale": 4.0, "good_steps": 10})
    scaler.update(True)
    assert scaler.current_scale == 8


def test_mistakes_in_a_loop_of_ones_own_are_named():
    with pytest.raises(CurateError, match="not SGD"):
        LossScaler().unscale_and_check(torch.optim.SGD([torch.ones(1)]))
    with pytest.raises(CurateError, match="device must be"):
        MixedPrecision("bf16", "gpu")


def step_of(model, **settings):
    before = weights(model)
    run = sft(model, optimizer=torch.optim.SGD, learning_rate=1, max_grad_norm=None, **settings).train(counting(8))
    return run, torch.cat([(before[name] - each).flatten() for name, each in weights(model).items()])


@pytest.mark.parametrize("cut", [{}, {"batch_size": 1, "gradient_accumulation_steps": 8}])
def test_a_step_in_fp16_is_near_one_in_fp32(cut):
    (wide, theirs), (narrow, ours) = step_of(llm()), step_of(llm(), precision="fp16", initial_loss_scale=1024, **cut)
    assert (ours - theirs).norm() < 0.01 * theirs.norm()
    assert narrow.history[0]["grad_norm"] == pytest.approx(wide.history[0]["grad_norm"], rel=0.01)


def test_scaling_saves_gradients_that_fp16_would_lose():
    def faint(**settings):
        model = llm()
        model.model.norm.weight.data *= 1e-5
        return step_of(model, **settings)[1][: 64 * 32]  # The embeddings'.

    theirs = faint()
    scaled, unscaled = (faint(precision="fp16", initial_loss_scale=scale) for scale in (65536, 1))
    assert (scaled - theirs).norm() < 0.2 * (unscaled - theirs).norm()


def test_overflows_skip_steps_and_lower_the_scale_until_it_learns():
    settings = {
        "initial_loss_scale": 2.0**30,
        "loss_scale_factor": 4,
        "max_skipped_steps": 1,
        "lr_schedule": "constant",
    }
    history = sft(llm(), precision="fp16", max_steps=40, **settings).train(counting(64)).history
    skipped = [record for record in history if "skipped" in record]
    assert [record["loss_scale"] for record in history[:3]] == [2**30, 2**28, 2**26] and 3 < len(skipped) < 12
    assert "overflowed" in skipped[0]["skipped"] and history[-1]["loss"] < 0.7 * history[0]["loss"]


def test_the_scale_is_in_the_checkpoint(tmp_path):
    def run(folder, stop=None):
        settings = {"precision": "fp16", "initial_loss_scale": 2.0**22, "loss_scale_window": 2, "max_steps": 12}
        return sft(with_lora(llm()), [StopAt(stop)], checkpoint_dir=tmp_path / folder, **settings).train(counting(16))

    run("a", stop=7)
    ours, theirs = run("a"), run("b")
    assert [record["loss_scale"] for record in ours.history] == [record["loss_scale"] for record in theirs.history]
    assert_identical(weights(ours.model), weights(theirs.model))


def test_in_a_loop_of_ones_own():
    model, rows = llm().to(torch.bfloat16), counting(4)
    policy, scaler, start = MixedPrecision("fp16", "cpu"), LossScaler(256), plain_loss(model, rows).item()
    with policy.master_weights(model):
        assert {weight.dtype for weight in model.parameters()} == {torch.float32}
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        for _ in range(5):
            with policy.autocast():
                assert model.lm_head(torch.ones(32)).dtype == torch.float16
                loss = plain_loss(model, rows)
            scaler.scale(loss).backward()
            if valid := scaler.unscale_and_check(model.parameters()):
                optimizer.step()
            scaler.update(valid)
            optimizer.zero_grad()
    assert model.dtype == torch.bfloat16 and plain_loss(model, rows) < start / 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"initial_loss_scale": 8}, 'no effect without precision="fp16"'),
        ({"offload_activations": True}, "no effect without gradient_checkpointing"),
        ({"optimizer_block_size": 64}, "no effect without an 8-bit optimizer"),
        ({"precision": "fp8", "quantization_aware": "int4"}, "cannot go with quantization_aware: each rounds"),
        ({"distribution": "fsdp"}, "there is only one"),
        ({"tensor_parallel": 2}, "multiple of 2 processes, and there is one"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(settings, message):
    model = llm()
    before = weights(model)
    with pytest.raises(CurateError, match=message):
        sft(model, **settings).train(counting(4))
    assert_close(weights(model), before)


def test_running_out_of_memory_points_to_the_plan():
    model = llm()
    model.model.layers[0].register_forward_pre_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(torch.OutOfMemoryError, match="curate-train plan") as caught:
        sft(model).train(counting(4))
    assert isinstance(caught.value, CurateError)
