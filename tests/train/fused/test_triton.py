import re
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from curate import CurateError
from curate_kernels.gpu import head as head_kernels
from curate_kernels.gpu import nf4 as nf4_kernels
from curate_train import PeftModel, QLoraConfig
from curate_train.fused import head as fused
from curate_train.fused import switch
from curate_train.losses import logprobs as plain
from curate_train.losses.logprobs import Head
from curate_train.precision import nf4
from tiny_llms import counting, llm, sft
from without_gpu import compiled_for_sm90, interpreted, interpreter


@pytest.fixture(scope="module", autouse=True)
def small_tiles():
    """So that a few rows and columns cross every kind of edge."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "TILE_LOGITS", 16 * 48)
        patch.setattr(fused, "_BACKWARD_ROWS", 16)
        yield


@pytest.fixture
def small_steps(monkeypatch):
    monkeypatch.setattr(head_kernels, "_RUNS", 4)
    monkeypatch.setattr(head_kernels, "_COLUMNS", 32)


def problem(rows, vocab, dtype=torch.float32, width=12):
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(shape).to(dtype) for shape in ((rows, width), (vocab, width), (vocab,)))
    return hidden, weight, bias, torch.tensor([vocab - 1, 0, 31, 32, *torch.randint(vocab, (rows,))])[:rows] % vocab


def whole(hidden, head, targets):
    logits = (hidden.double() @ head.weight.double().T + (0 if head.bias is None else head.bias)) * head.scale
    logprobs = (head.softcap * torch.tanh(logits / head.softcap) if head.softcap else logits).log_softmax(1)
    return logprobs.gather(1, targets[:, None])[:, 0], torch.special.entr(logprobs.exp()).sum(1).detach()


def outcome(function, hidden, head, targets):
    """Log-probabilities, entropies and every gradient."""
    logprobs, entropies = function(hidden, head, targets)
    inputs = [each for each in (hidden, head.weight, head.bias) if each is not None and each.requires_grad]
    upstream = torch.linspace(-1, 2, 2 * len(hidden), dtype=logprobs.dtype)[::2]
    gradients = torch.autograd.grad(logprobs, inputs, upstream) if inputs else ()
    return [each.detach().float() for each in (logprobs, entropies, *gradients)]


def assert_kernels_give(reference, *arguments, tolerance=2e-5):
    with interpreted() as launched:
        ours = outcome(fused.token_logprobs_and_entropies, *arguments)
    assert "_scan" in launched
    assert_close(ours, outcome(reference, *arguments), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("trained", ["", "hidden", "hidden weight bias", "weight", "hidden bias"])
@pytest.mark.parametrize(("dtype", "scale", "softcap"), [(torch.float32, 0.7, 3), (torch.float16, 1, None)])
def test_the_head_gives_what_torch_gives(small_steps, trained, dtype, scale, softcap):
    hidden, weight, bias, targets = problem(18 if "weight bias" in trained else 4, 70, dtype)
    for name in trained.split():
        {"hidden": hidden, "weight": weight, "bias": bias}[name].requires_grad_()
    head = Head(weight, None if trained == "weight" else bias, scale, softcap)
    tolerance = 2e-5 if dtype == torch.float32 else 5e-3
    assert_kernels_give(plain.token_logprobs_and_entropies, hidden, head, targets, tolerance=tolerance)


@settings(max_examples=12)
@given(st.integers(1, 100), st.sampled_from([0.2, 1, 2]), st.sampled_from([None, 2.5]), st.booleans())
def test_any_vocabulary_gives_what_whole_logits_give(vocab, scale, softcap, trains):
    hidden, weight, bias, targets = problem(2, vocab)
    assert_kernels_give(
        whole, hidden.requires_grad_(), Head(weight.requires_grad_(trains), bias, scale, softcap), targets
    )


@pytest.mark.parametrize("trains", [False, True])
def test_huge_logits_and_tokens_that_are_ruled_out(small_steps, trains):
    hidden, weight, bias, targets = problem(3, 50)
    bias[1:30] = -torch.inf
    head = Head(weight.requires_grad_(trains), bias, 500)
    assert_kernels_give(whole, hidden.requires_grad_(), head, targets, tolerance=1e-4)


@pytest.mark.parametrize("nearly_certain", [False, True])
def test_fp16_keeps_the_gradient_of_a_large_vocabulary_and_of_a_sure_target(nearly_certain):
    _, weight, _, targets = problem(2, 150_001, torch.float16, width=32)
    # Unscaled, the sum of these rows is beyond FP16.
    weight += 0 if nearly_certain else 1
    hidden = (weight[targets] * (1.2 if nearly_certain else 0.001)).requires_grad_()
    with interpreted():
        ours = torch.autograd.grad(fused.token_logprobs(hidden, Head(weight), targets).sum() * 4096, hidden)[0]
    theirs = torch.autograd.grad(whole(hidden, Head(weight), targets)[0].sum() * 4096, hidden)[0]
    assert (
        (ours - theirs).float().norm(dim=1) < (0.03 if nearly_certain else 0.002) * theirs.float().norm(dim=1)
    ).all()


@pytest.mark.parametrize(("column", "value"), [(0, torch.nan), (5, torch.nan), (0, torch.inf), (5, torch.inf)])
def test_an_overflow_is_not_hidden(column, value):
    hidden, weight, bias, _ = problem(1, 20)
    bias[column] = value
    with interpreted():
        logprobs, _, gradient = outcome(
            fused.token_logprobs_and_entropies, hidden.requires_grad_(), Head(weight, bias), torch.tensor([0])
        )
    assert logprobs.isnan().all() and gradient.isnan().all()


def test_no_rows_and_targets_outside_the_vocabulary():
    hidden, weight, _, _ = problem(3, 20)
    with interpreted():
        fused.token_logprobs(hidden[:0], Head(weight.requires_grad_()), torch.zeros(0).long()).sum().backward()
        assert fused.token_logprobs(hidden, Head(weight), torch.tensor([-100, 20, 1 << 32])).isnan().all()
    assert not weight.grad.any()


def test_the_head_reaches_beyond_32_bit_offsets():
    """Only the pages that are touched take memory."""
    tile = torch.empty((1 << 31) + 64, dtype=torch.float16).as_strided((3, 16), ((1 << 30) + 16, 1))
    logits, targets, results = torch.randn(3, 16).half(), torch.tensor([1, 2, 3]), torch.empty(3, 3)
    tile.copy_(logits)
    with interpreted():
        head_kernels.scan(tile, 16, targets, 1, None, results, None, False)
        head_kernels.differentiate(tile, 0, 16, targets, 1, None, results, torch.ones(3))
    assert_close(results[1], logits.float().logsumexp(1))
    assert_close(tile, (torch.eye(16)[targets] - logits.float().softmax(1)).half())


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("double_quant", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (128, 128), (257, 67)])
def test_nf4_is_unpacked_bit_for_bit(shape, double_quant, dtype):
    torch.manual_seed(0)
    packed = nf4.quantize((torch.randn(shape) * torch.logspace(-7, 3, shape[0])[:, None]).half(), double_quant)
    # As in a file of weights, the codes may start at any byte.
    packed = packed._replace(codes=torch.cat([packed.codes[:1], packed.codes])[1:])
    with interpreted() as launched:
        ours = nf4.dequantize(packed, dtype)
    assert launched == ["_decode"] and ours.shape == shape
    assert torch.equal(bits(ours), bits(nf4.plain_dequantize(packed, dtype)))


def test_nf4_reaches_beyond_32_bit_offsets(monkeypatch):
    """Only the last program runs."""
    tail, count, cpu = nf4.quantize(torch.randn(3, 64).half(), False), (1 << 25) + 3, torch.device("cpu")
    codes, scales, out = (
        torch.empty(count * 32, dtype=torch.uint8),
        torch.empty(count),
        torch.empty(count, 64, dtype=torch.float16),
    )
    codes[-96:], scales[-3:] = tail.codes, tail.scales
    builder, last = interpreter.interpreter_builder, count // nf4_kernels._BLOCKS
    monkeypatch.setattr(nf4_kernels.triton, "cdiv", lambda *_: 1)
    monkeypatch.setattr(builder, "set_grid_idx", lambda *_: setattr(builder, "grid_idx", (last, 0, 0)))
    with interpreted():
        nf4_kernels.decode(codes, scales, None, nf4.levels(cpu), nf4.scale_levels(cpu), nf4.GROUP, out)
    assert torch.equal(out[-3:], nf4.plain_dequantize(tail, torch.float16))


@pytest.mark.slow
def test_qlora_learns_the_same_through_the_kernels():
    def losses():
        model = PeftModel(llm("gemma2"), QLoraConfig(target_modules="all-linear"))
        return [record["loss"] for record in sft(model, batch_size=2, max_steps=3).train(counting(2)).history]

    with interpreted() as launched:
        ours = losses()
    assert set(launched) >= {"_scan", "_decode", "_norm", "_rotate"} and ours[-1] < ours[0]
    assert ours == pytest.approx(losses(), abs=1e-4)


_SLOW = pytest.mark.slow
FORMATS = [torch.bfloat16, pytest.param(torch.float16, marks=_SLOW), pytest.param(torch.float32, marks=_SLOW)]


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize(("trains", "vocab", "softcap"), [(False, 50_257, 30), (True, 128_256, None)])
def test_the_head_compiles_for_an_h100(dtype, trains, vocab, softcap, monkeypatch):
    monkeypatch.setattr(fused, "TILE_LOGITS", 1 << 28)
    hidden = torch.empty(5, 64, dtype=dtype, device="meta", requires_grad=True)
    head = Head(torch.empty(vocab, 64, device="meta", requires_grad=trains), softcap=softcap)
    targets = torch.empty(5, dtype=torch.int64, device="meta")
    with compiled_for_sm90() as kernels:
        logprobs = (
            fused.token_logprobs(hidden, head, targets)
            if trains
            else fused.token_logprobs_and_entropies(hidden, head, targets)[0]
        )
        logprobs.sum().backward()
    assert [kernel.name for kernel in kernels] == ["_scan", "_differentiate"][: 1 + trains]
    assert all("ld.global.v4" in kernel.asm["ptx"] for kernel in kernels)
    assert "st.global.v4" in kernels[-1].asm["ptx"]


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("double_quant", [False, True])
def test_nf4_compiles_for_an_h100(dtype, double_quant):
    packed = nf4.quantize(torch.empty(1 << 16, 1 << 16, device="meta"), double_quant)
    with compiled_for_sm90() as kernels:
        nf4.dequantize(packed, dtype)
    assert "st.global.v4" in kernels[0].asm["ptx"]
    assert "FMUL" in kernels[0].asm["sass"] and not re.search(r"\bFFMA|\.FTZ", kernels[0].asm["sass"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [("", []), ("none", []), ("all", [*switch.KERNELS]), ("nf4, head", ["head", "nf4"])],
)
def test_only_what_is_asked_for_is_used(text, expected, monkeypatch):
    monkeypatch.setenv("CURATE_TRITON", text)
    assert not switch.uses_triton("head", torch.ones(1))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert [name for name in switch.KERNELS if switch.uses_triton(name, torch.ones(1))] == expected
    for other in (
        torch.ones(1).double(),
        torch.ones(1, device="meta"),
        torch.ones(1).as_subclass(type("Sub", (torch.Tensor,), {})),
    ):
        assert not switch.uses_triton("head", torch.ones(1), other)


@pytest.mark.parametrize(("text", "message"), [("1", "some of adam,head"), ("nf4,adam", "pip install triton")])
def test_a_request_that_cannot_be_met_is_refused(text, message, monkeypatch):
    monkeypatch.setenv("CURATE_TRITON", text)
    monkeypatch.setitem(sys.modules, "triton", None)
    switch._parse.cache_clear()
    with pytest.raises(CurateError, match=message):
        switch.uses_triton("nf4", torch.ones(1))
