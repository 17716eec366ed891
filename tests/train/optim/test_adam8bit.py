"""Adam8bit beside torch's AdamW, in a loop of one's own and in the trainers."""

import copy
import io
import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import AdamW

from curate import CurateError
from curate_train import Adam8bit
from tiny_llms import StopAt, assert_identical, counting, llm, sft, weights, with_lora

pytestmark = pytest.mark.usefixtures("no_reports")
SETTINGS = {"lr": 0.01, "betas": (0.8, 0.99), "eps": 1e-6, "weight_decay": 0.2}


def some_weights(dtype=torch.float32, device="cpu"):
    """Among them a transposed one, a strided one, an empty one and a scalar."""
    torch.manual_seed(0)
    large, turned, strided, empty, scalar = (
        torch.randn(shape).to(device, dtype) for shape in ((50, 96), (16, 5), (7, 6), (0, 4), ())
    )
    return [nn.Parameter(each) for each in (large, turned.T, strided[:, ::2], empty, scalar)]


def run(optimizer, steps):
    own = optimizer.param_groups[0]["params"]
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for weight in own:
            weight.grad = (0.3 + torch.randn(weight.shape, generator=generator)).to(weight)
        optimizer.step()
    return [weight.detach().clone() for weight in own]


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def distance(ours, theirs):
    return float(torch.cat([(a - b).detach().flatten() for a, b in zip(ours, theirs, strict=True)]).norm())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_the_first_step_is_adamws(dtype):
    exact = [nn.Parameter(weight.detach().double()) for weight in some_weights(dtype)]
    ours = run(optimizer := Adam8bit(some_weights(dtype), **SETTINGS), [1])
    for weight, own in zip(exact, optimizer.param_groups[0]["params"], strict=True):
        weight.grad = own.grad.double()
    AdamW(exact, **SETTINGS).step()
    rounding = max(torch.finfo(dtype).eps / 2, 1e-6)
    torch.testing.assert_close([each.double() for each in ours], exact, rtol=rounding, atol=1e-7)


def test_many_steps_stay_near_adamws():
    ours, theirs = (run(kind(some_weights(), lr=0.01, weight_decay=0.01), range(100)) for kind in (Adam8bit, AdamW))
    assert distance(ours, theirs) < 0.03 * distance(some_weights(), theirs)


def rare_rows(kind, size):
    """Of one block's rows, the first has a gradient at every step, the second at the first only, the third never."""
    torch.manual_seed(0)
    weight = nn.Parameter(torch.zeros(3, 256))
    optimizer, path = kind([weight], lr=1.0, weight_decay=0), [torch.zeros(3, 256)]
    for step in range(300):
        # A steady largest value gives the others no change of scale to shake them loose.
        weight.grad = torch.tensor([[1.0], [size * (step == 0)], [0.0]]) * (1 + torch.arange(256) / 256)
        optimizer.step()
        path.append(weight.detach().clone())
    return torch.stack(path)


@pytest.mark.parametrize("size", [30, 1, 1e-2, 1e-4, 1e-6])
def test_a_rare_row_neither_jumps_nor_drifts(size):
    ours, theirs = rare_rows(Adam8bit, size), rare_rows(AdamW, size)
    assert ours[:, 1].diff(dim=0).abs().max() < 1.5
    assert_identical(ours[200, 1], ours[-1, 1])
    assert not ours[:, 2].any()
    travelled = float(ours[-1, 1].mean() / theirs[-1, 1].mean())
    # Far below its neighbours, a row's v is rounded up and its steps are shorter.
    assert (0.95 if size >= 1 else 0.8 if size >= 1e-2 else 0) < travelled < 1.05


def test_v_decays_by_less_than_a_code_a_step():
    weight = nn.Parameter(torch.zeros(2048))
    optimizer = Adam8bit([weight])
    for step in range(700):
        weight.grad = torch.full((2048,), 10.0 * (step == 0))
        weight.grad[0] = 30.0 if step == 0 else 0.9**0.5  # This holds the block's scale still.
        optimizer.step()
    v = optimizer.unpack_state(optimizer.state[weight], weight.shape)["exp_avg_sq"][1:]
    torch.testing.assert_close(v, torch.full_like(v, 0.1 * 0.999**699), rtol=0.1, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_unused_block_decays_to_rest_and_wakes_again(dtype):
    ours, theirs = (nn.Parameter(torch.zeros(32, dtype=dtype)) for _ in range(2))
    for weight, kind in ((ours, Adam8bit), (theirs, AdamW)):
        optimizer = kind([weight], betas=(0.1, 0.2), weight_decay=0)
        for step in range(100):
            weight.grad = torch.full_like(weight, step in (0, 99))
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_shows_in_its_weight(bad):
    weight = nn.Parameter(torch.zeros(64))
    weight.grad = torch.ones(64).index_fill(0, torch.tensor(5), bad)
    Adam8bit([weight]).step()
    assert weight.isnan().nonzero().tolist() == [[5]]


@pytest.mark.parametrize("shape", [(576, 576), (576,), (8, 192), (192, 4)])
def test_the_state_is_3_9_times_smaller_on_small_matrices_too(shape):
    run(optimizer := Adam8bit([weight := nn.Parameter(torch.zeros(shape))]), [1])
    held = [each.untyped_storage().nbytes() for each in optimizer.state[weight].values() if torch.is_tensor(each)]
    assert 3.9 * sum(held) <= 8 * weight.numel()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("paged", [False, True])
def test_the_state_restores_exactly(dtype, paged):
    first = Adam8bit(some_weights(dtype), block_size=64, **SETTINGS)
    second = Adam8bit([nn.Parameter(each) for each in run(first, range(5))], paged=paged)
    second.load_state_dict(first.state_dict() if paged else stored(first.state_dict()))
    assert_identical(second.state_dict()["state"], first.state_dict()["state"])
    assert second.param_groups[0]["paged"] == paged
    assert_identical(run(second, range(5, 10)), run(first, range(5, 10)))


def test_format_1_still_loads():
    saved = json.loads((Path(__file__).parent / "adam8bit_state_1.json").read_text())
    for name, dtype in (("m_codes", torch.int8), ("v_codes", torch.uint8), ("scales", torch.float32)):
        saved[name] = torch.tensor(saved[name], dtype=dtype)
    optimizer = Adam8bit([weight := nn.Parameter(torch.zeros(3))], block_size=2)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: saved}})
    expected = {"step": 7.0, "exp_avg": [-2.0, 2 * (40 / 127) ** 2, 0.5], "exp_avg_sq": [81.0, 1.0, 0.25]}
    found = optimizer.unpack_state(optimizer.state[weight], (3,))
    torch.testing.assert_close(found, {name: torch.tensor(each) for name, each in expected.items()})


@pytest.mark.parametrize("to_8_bits", [True, False])
def test_a_run_moves_between_adamw_and_8_bits(to_8_bits):
    first = (AdamW if to_8_bits else Adam8bit)(some_weights(), **SETTINGS)
    middle, saved = run(first, range(20)), stored(first.state_dict())
    second = (Adam8bit if to_8_bits else AdamW)([nn.Parameter(each.clone()) for each in middle])
    if not to_8_bits:
        saved["state"] = {key: first.unpack_state(state, middle[key].shape) for key, state in saved["state"].items()}
    second.load_state_dict(saved)
    expected = run(first, range(20, 25))
    assert distance(run(second, range(20, 25)), expected) < 0.02 * distance(middle, expected)


def test_a_new_block_size_takes_effect():
    middle = run(steady := Adam8bit(some_weights(), **SETTINGS), range(5))
    changed = copy.deepcopy(steady)
    changed.param_groups[0]["block_size"] = 32
    expected = run(steady, [5])
    assert distance(run(changed, [5]), expected) < 0.02 * distance(middle, expected)
    assert changed.state_dict()["state"][0]["scales"].shape == (150, 2)


def test_it_serves_closures_schedulers_groups_and_hooks():
    moving, resting, unused = (nn.Parameter(torch.ones(16)) for _ in range(3))
    optimizer = Adam8bit([{"params": [moving, unused]}, {"params": [resting], "lr": 0}], lr=torch.tensor(0.5))
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5)
    stale, seen = moving.square().sum(), []
    assert optimizer.step(lambda: (moving + resting).sum().backward() or "the loss") == "the loss"
    assert [each.mean().item() for each in (moving, resting, unused)] == pytest.approx([0.75, 1, 1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda own: seen.append(len(own.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [2, 2]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("lr", -1), ("lr", "1e-3"), ("betas", (0.9, 1)), ("betas", 0.9), ("eps", 0), ("weight_decay", torch.nan)],
        *[("block_size", 2.0), ("paged", "yes"), ("amsgrad", True), ("maximize", True)],
    ],
)
def test_bad_settings_are_refused(name, value):
    with pytest.raises(CurateError, match=name):
        Adam8bit([{"params": some_weights(), name: value}])


def test_a_block_size_after_eps_is_not_taken_for_a_weight_decay():
    with pytest.raises(TypeError, match="positional"):
        Adam8bit(some_weights(), 2e-4, (0.9, 0.999), 1e-8, 2048)


@pytest.mark.parametrize(
    ("gradient", "message"), [(torch.eye(2).to_sparse(), "sparse"), (torch.eye(2, dtype=torch.cfloat), "complex")]
)
def test_a_refused_step_changes_nothing(gradient, message):
    good, bad = nn.Parameter(torch.zeros(2)), nn.Parameter(gradient.to_dense())
    good.grad, bad.grad = torch.ones(2), gradient
    with pytest.raises(CurateError, match=message):
        Adam8bit([good, bad]).step()
    assert not good.any()


@pytest.mark.parametrize(
    ("make", "change", "message"),
    [
        (lambda own: Adam8bit(own[::-1]), {}, "needs m_codes"),
        (lambda own: AdamW(own[::-1]), {}, "does not fit"),
        (lambda own: Adam8bit(own[:2]), {}, "groups of"),
        (lambda own: AdamW(own, amsgrad=True), {}, "amsgrad"),
        (lambda own: torch.optim.Adam(own, weight_decay=0.1), {}, "decoupled"),
        (lambda own: torch.optim.SGD(own, momentum=0.9), {}, "own state or AdamW's"),
        (torch.optim.NAdam, {}, "own state or AdamW's"),
        (Adam8bit, {"format_version": 2}, "Upgrade"),
        (Adam8bit, {"scales": torch.ones(3, 2).bfloat16()}, "needs scales"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_whole(make, change, message):
    run(other := make(some_weights()), [1])
    run(optimizer := Adam8bit(some_weights()), [2])
    saved, before = other.state_dict(), stored(optimizer.state_dict())
    saved["state"][0] |= change
    with pytest.raises(CurateError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(optimizer.state_dict()["state"], before["state"])


@pytest.mark.parametrize(
    ("name", "make"),
    [("adam8bit", llm), pytest.param("paged_adam8bit", lambda: with_lora(llm()), marks=pytest.mark.slow)],
)
def test_a_trainer_learns_as_with_adamw_and_resumes_exactly(name, make, tmp_path):
    rows, settings = counting(64), {"batch_size": 16, "max_steps": 12}
    ours = sft(whole := make(), optimizer=name, **settings).train(rows).history
    theirs = sft(make(), **settings).train(rows).history
    assert ours[-1]["loss"] < 0.9 * ours[0]["loss"]
    assert ours[-1]["loss"] == pytest.approx(theirs[-1]["loss"], rel=0.02)
    sft(make(), [StopAt(5)], name, checkpoint_dir=tmp_path, **settings).train(rows)
    sft(resumed := make(), optimizer=name, checkpoint_dir=tmp_path, **settings).train(rows)
    assert_identical(weights(resumed), weights(whole))


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["none", "adam"])
def test_paging_changes_only_where_the_state_is(kernels, monkeypatch):
    monkeypatch.setenv("CURATE_TRITON", kernels)
    monkeypatch.setattr("curate_train.optim.moments.DEVICE_CHUNK", 2048)
    near, paged = (Adam8bit(some_weights(device="cuda"), paged=paged) for paged in (False, True))
    torch.testing.assert_close(run(paged, range(5)), run(near, range(5)))
    paged.load_state_dict(near.state_dict())
    assert paged.state_dict()["state"][0]["m_codes"].is_pinned()
    assert near.state_dict()["state"][0]["m_codes"].is_cuda
    torch.testing.assert_close(run(paged, range(5, 8)), run(near, range(5, 8)))


def test_a_closure_and_a_group_that_is_added_work_as_in_adamw():
    def first_step(kind):
        one, other = some_weights()[:2]
        optimizer = kind([one], **SETTINGS)
        optimizer.add_param_group({"params": [other], "lr": 0.5})

        def closure():
            (loss := one.square().sum() + other.sum()).backward()
            return loss.detach()

        return optimizer.step(closure), one, other

    torch.testing.assert_close(first_step(Adam8bit), first_step(AdamW))
