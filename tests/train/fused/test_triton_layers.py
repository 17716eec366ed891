"""The norm, the gate and the rotary positions in Triton, against transformers' own layers in FP64."""

from functools import partial

import pytest
import torch
from torch.nn.functional import rms_norm as plain_norm
from torch.nn.functional import silu
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from curate_kernels.gpu import layers
from curate_train.fused import switch
from curate_train.fused.gate import swiglu
from curate_train.fused.norm import rms_norm
from curate_train.fused.rotary import rotate_pair
from without_gpu import compiled_for_sm90, interpreted

EACH_FORMAT = pytest.mark.parametrize("dtype", [torch.float32, torch.float16])


def outcome(function, inputs):
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    # These upstream gradients are not contiguous.
    upstreams = [torch.linspace(-1, 2, each.shape[-1]).half().to(each).expand_as(each) for each in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [each for each in inputs if each.requires_grad], upstreams)]


def launches_if_equal(ours, plain, *inputs):
    with interpreted() as launched:
        found = outcome(ours, inputs)
    assert found[0].dtype == inputs[0].dtype
    exact = outcome(plain, [each.detach().double().requires_grad_(each.requires_grad) for each in inputs])
    tolerance = 1e-5 if inputs[0].dtype == torch.float32 else 2e-3
    assert_close(found, exact, rtol=tolerance, atol=tolerance, check_dtype=False)
    return launched


def new(*shape, dtype=torch.float32, trains=True):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype).requires_grad_(trains)


@EACH_FORMAT
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (35, 1100), (2, 37, 3, 24)])
def test_the_norm(shape, trains, dtype):
    x, weight = new(*shape, dtype=dtype).transpose(0, -2), new(shape[-1], trains=trains)
    launched = launches_if_equal(partial(rms_norm, epsilon=0.1), lambda x, w: plain_norm(x, w.shape, w, 0.1), x, weight)
    assert launched == ["_norm", "_norm_backward"]


def test_a_norm_that_is_too_wide_stays_with_torch():
    x, weight = new(2, layers.WIDEST_NORM + 1), new(layers.WIDEST_NORM + 1)
    assert not launches_if_equal(partial(rms_norm, epsilon=0.1), lambda x, w: plain_norm(x, w.shape, w, 0.1), x, weight)


@EACH_FORMAT
def test_the_gate_on_halves_of_one_tensor_and_far_from_zero(dtype):
    both = new(31, 200, dtype=dtype, trains=False)
    both[0, :2] = torch.tensor([-200, 200])
    launched = launches_if_equal(swiglu, lambda gate, up: silu(gate) * up, *both.requires_grad_().chunk(2, -1))
    assert launched == ["_gate", "_gate_backward"]


@EACH_FORMAT
@pytest.mark.parametrize(("queries", "keys", "width"), [(9, 3, 20), (2, 10, 2)])
def test_rotary_positions(queries, keys, width, dtype):
    query, key = new(2, 3, queries, width, dtype=dtype).transpose(1, 2), new(2, keys, 3, width, dtype=dtype)
    factors = new(2, 2, 3, width, trains=False)
    ours = partial(rotate_pair, apply_rotary_pos_emb)
    assert launches_if_equal(ours, apply_rotary_pos_emb, query, key, *factors) == ["_rotate"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [128, 576, layers.WIDEST_NORM])
def test_they_compile_for_an_h100_once_for_any_number_of_tokens(width, dtype):
    empty = partial(torch.empty, dtype=dtype, device="meta", requires_grad=True)
    with compiled_for_sm90() as kernels:
        for tokens in (1, 16, 37):
            x, heads = empty(tokens, width), empty(1, 9, tokens, 128)
            (rms_norm(x, empty(width), 0.1) + swiglu(x, x)).sum().backward()
            factor = empty(1, tokens, 128).detach()
            sum(rotate_pair(None, heads, heads, factor, factor)).sum().backward()
    assert len(kernels) == 6
    assert all("ld.global.v4" in kernel.asm["ptx"] for kernel in kernels)


def test_a_gpu_where_triton_cannot_run_gets_torch_and_a_warning(monkeypatch, caplog):
    def broken(*_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch, "ones", lambda *_, **__: ())
    monkeypatch.setattr(layers, "swiglu", broken)
    assert not switch._is_default.__wrapped__(torch.device("cuda", 0))
    assert "Failed to find C compiler" in caplog.text
    monkeypatch.setattr(layers, "swiglu", lambda: None)
    assert switch._is_default.__wrapped__(torch.device("cuda", 0))
