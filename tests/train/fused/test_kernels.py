import random

import numpy as np
import pytest
import torch
from torch.nn.functional import rms_norm as torch_rms_norm
from torch.nn.functional import scaled_dot_product_attention, silu
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from curate_kernels.cpu.reference import layers as plain
from curate_train.forward.layout import Layout
from curate_train.fused import threads
from curate_train.fused.gate import swiglu
from curate_train.fused.norm import rms_norm
from curate_train.fused.projections import Projection, project
from curate_train.fused.rotary import rotate_pair
from curate_train.fused.runs import Schedule, attend_runs
from curate_train.fused.swap import fused_layers
from tiny_llms import counting, gradients, llm, plain_loss

FORMATS = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    """Of the kernels' own: torch's would crawl beside other test workers."""
    monkeypatch.setattr(threads, "threads_for", lambda _: 2)
    monkeypatch.setattr("curate_train.fused.runs.threads_for", lambda _: 2)
    torch.manual_seed(0)


def assert_like(ours, theirs, numpy, *inputs):
    """`theirs` and `numpy` run in FP64 on the same values."""
    inputs = [each.requires_grad_() for each in inputs]
    wide = [each.detach().double().requires_grad_() for each in inputs]
    output, expected = ours(*inputs), theirs(*wide)
    np.testing.assert_allclose(numpy(*(each.detach().numpy() for each in wide)), expected.detach(), atol=1e-9)
    upstream = torch.randn_like(output)
    found = (output, *torch.autograd.grad(output, inputs, upstream))
    wanted = (expected, *torch.autograd.grad(expected, wide, upstream.double()))
    for a, b in zip(found, wanted, strict=True):
        tolerance = 2e-5 if output.dtype == torch.float32 else 2e-2
        torch.testing.assert_close(a.double(), b, rtol=0, atol=tolerance * max(1, b.abs().max().item()))


@FORMATS
@pytest.mark.parametrize("width", [48, 20])
def test_norm_and_gate(dtype, width):
    x, up = torch.randn(2, 1, 7, width, dtype=dtype) * torch.logspace(-3, 2, 7, dtype=dtype)[:, None]
    norms = (lambda x, w: rms_norm(x, w, 1e-5), lambda x, w: torch_rms_norm(x, [width], w, 1e-5))
    assert_like(*norms, lambda x, w: plain.rms_norm(x, w, 1e-5), x.clone(), torch.randn(width, dtype=dtype))
    assert_like(swiglu, lambda gate, up: silu(gate) * up, plain.swiglu, x.clone(), up.clone())


def test_bf16_is_rounded_as_torch_rounds_it_and_nan_stays_nan():
    gate, up = torch.full((64, 16), 64, dtype=torch.bfloat16), torch.randn(64, 16).bfloat16()
    gate[:, ::2], gate[0, 0], up[1, 1] = 99, torch.nan, torch.inf
    torch.testing.assert_close(swiglu(gate, up), gate * up, rtol=0, atol=0, equal_nan=True)


@FORMATS
def test_rotary_positions(dtype):
    cos, sin = torch.randn(2, 2, 5, 32, dtype=dtype)
    assert_like(
        lambda x: rotate_pair(None, x, x, cos, sin)[0],
        lambda x: apply_rotary_pos_emb(x, x, cos.double(), sin.double())[0],
        lambda x: plain.rotate(x, cos.double().numpy()[:, None], sin.double().numpy()[:, None]),
        torch.randn(2, 3, 5, 32, dtype=dtype),
    )


@pytest.mark.parametrize(("kind", "is_swapped"), [("llama", True), ("qwen3", True), ("cohere", False)])
def test_only_the_usual_rotation_is_swapped(kind, is_swapped):
    model, rows = llm(kind, head_dim=32), counting(3)
    attention, expected = model.model.layers[0].self_attn, gradients(model, plain_loss(model, rows))
    with fused_layers(model):
        assert (model.model.layers[0].self_attn is not attention) == is_swapped
        torch.testing.assert_close(gradients(model, plain_loss(model, rows)), expected, rtol=1e-3, atol=1e-5)
    assert model.model.layers[0].self_attn is attention
    assert "forward" not in vars(attention)


@FORMATS
@pytest.mark.parametrize("seed", range(8))
def test_attention_over_any_tree_of_runs(dtype, seed):
    rng = random.Random(seed)
    lengths = [rng.choice([1, 2, 11, 31, 32, 64, 65, 150]) for _ in range(rng.randint(1, 5))]
    parents = [rng.choice([None, *range(run)]) for run in range(len(lengths))]
    key_heads, group, width = rng.choice([1, 2, 3]), rng.choice([1, 3, 4]), rng.choice([8, 32, 80])
    window = rng.choice([None, None, 1, 7, 70])
    schedule = Schedule.of(Layout(tuple(lengths), tuple(parents)), group, window)
    mask = plain.visible(lengths, parents, window)

    def theirs(*parts):
        heads_first = (part.transpose(0, 1) for part in parts)
        return scaled_dot_product_attention(*heads_first, torch.tensor(mask), scale=0.3, enable_gqa=True).transpose(
            0, 1
        )

    inputs = (
        torch.randn(sum(lengths), heads, width, dtype=dtype) for heads in (key_heads * group, key_heads, key_heads)
    )
    assert_like(lambda *x: attend_runs(*x, schedule, 0.3), theirs, lambda *x: plain.attend(*x, mask, 0.3), *inputs)


def test_a_remade_input_is_not_kept_unless_it_was_changed():
    gate, up, down, lift = (torch.randn(shape, requires_grad=True) for shape in ((5, 16), (5, 16), (2, 16), (3, 2)))
    weight = torch.randn(3, 16)
    for factor in (1, 2):
        x, saved = swiglu(gate, up), []
        x = x.mul_(factor) if factor > 1 else x
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t) or t, lambda t: t):
            output = project(x, [Projection(lambda: weight, None, down, lift, 0.5)])[0]
        assert any(each.data_ptr() == x.data_ptr() for each in saved) == (factor > 1)
        expected = (factor * silu(gate) * up) @ (weight + 0.5 * lift @ down).T
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (gate, down)) for y in (output, expected)))


def test_an_error_in_a_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        threads.in_parallel(lambda unit: 1 / (unit - 1), 2, 2)
