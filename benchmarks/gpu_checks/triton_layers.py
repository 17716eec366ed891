"""The Triton kernels of the norm, the gate and the rotary positions beside torch, forward and backward."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from curate_train.fused.gate import swiglu
from curate_train.fused.norm import rms_norm
from curate_train.fused.rotary import rotate_pair
from gpu_checks.measuring import case_name, error, formats, needs_memory, timings, using
from gpu_checks.worker import Row

_LAYERS = ("norm", "trained norm", "gate", "rotary")


def _exact_norm(x: Tensor, weight: Tensor) -> list[Tensor]:
    return [weight * x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()]


def _problem(layer: str, new: Callable[..., Tensor], tokens: int, heads: int, width: int) -> tuple[Any, ...]:
    """Our function, a formula for it, their inputs, and how many of those get a gradient."""
    if layer == "gate":
        inputs = [new(tokens, 4 * heads * width) for _ in range(2)]
        return lambda *both: [swiglu(*both)], lambda gate, up: [gate * gate.sigmoid() * up], inputs, 2
    if layer == "rotary":
        inputs = [new(1, tokens, count, width).transpose(1, 2) for count in (heads, max(1, heads // 4))]
        inputs += [new(1, tokens, width), new(1, tokens, width)]
        return partial(rotate_pair, apply_rotary_pos_emb), apply_rotary_pos_emb, inputs, 2
    inputs = [new(tokens, heads * width), new(heads * width)]
    return lambda x, weight: [rms_norm(x, weight, 1e-5)], _exact_norm, inputs, 1 + (layer == "trained norm")


def _case(device: str, layer: str, dtype: torch.dtype, sizes: tuple[int, int, int], timed: bool) -> Row:
    torch.manual_seed(0)
    ours, formula, inputs, trained = _problem(layer, partial(torch.randn, dtype=dtype, device=device), *sizes)
    upstreams = [torch.randn_like(each) for each in inputs[: 2 if layer == "rotary" else 1]]

    def run(function: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
        leaves = [each.detach().requires_grad_() for each in inputs[:trained]]
        outputs = function(*leaves, *inputs[trained:])
        gradients = torch.autograd.grad(outputs, leaves, [each.to(outputs[0].dtype) for each in upstreams])
        return [*(each.detach() for each in outputs), *gradients]

    exact = run(formula, [each.double() for each in inputs])
    theirs = error(run(ours, inputs), exact)
    with using("layers"):
        own = error(run(ours, inputs), exact)
    case = f"{layer}, {case_name(dtype, *sizes)}"
    row = {"case": case, "right": own <= max(1.1 * theirs, 1e-6), "torch error": theirs, "triton error": own}
    return row | timings(device, "layers", partial(run, ours, inputs)) if timed else row


def values(device: str) -> Iterator[Row]:
    for layer, dtype in product(_LAYERS, formats(device)):
        yield _case(device, layer, dtype, (5, 3, 20) if device == "cpu" else (3001, 9, 40), timed=False)


def speed(device: str) -> Iterator[Row]:
    for layer, sizes in product(_LAYERS, [(3, 2, 16)] if device == "cpu" else [(16_384, 9, 64), (8192, 32, 128)]):
        yield _case(device, layer, formats(device)[0], sizes, timed=True)


def offsets(device: str) -> Iterator[Row]:
    """The last tokens of a huge input must get what they get alone."""
    needs_memory(device, 40)
    new = partial(torch.randn, dtype=formats(device)[0], device=device)
    for layer in ("norm", "gate", "rotary"):
        tokens = 20 if device == "cpu" else (1 << 31) // (4096 if layer == "gate" else 1024) + 20
        ours, _, inputs, trained = _problem(layer, new, tokens, 8, 128)
        tails = [each if each.ndim == 1 else each[..., -16:, :] for each in inputs]
        found = []
        for own in (inputs, tails):
            leaves = [each.detach().requires_grad_() for each in own[:trained]]
            with using("layers"):
                outputs = ours(*leaves, *own[trained:])
                gradients = torch.autograd.grad(outputs, leaves, outputs)
            found.append([each.detach()[..., -16:, :].clone() for each in (*outputs, *gradients)])
            del outputs, gradients, leaves
        del inputs, tails, own
        same = all(map(torch.equal, *found))
        yield {"case": f"{layer}, {tokens:,} tokens", "right": same, "torch error": None, "triton error": None}
