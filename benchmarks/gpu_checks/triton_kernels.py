"""Each Triton kernel beside torch. The timed sizes are those of models from 135M to 8B parameters."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import curate_train
from curate_train.fused import head as fused
from curate_train.losses.logprobs import Head
from curate_train.precision import nf4
from gpu_checks.measuring import case_name, error, formats, needs_memory, timings, using
from gpu_checks.worker import Row


def _head_case(device: str, dtype: torch.dtype, sizes: tuple[int, int, int], trains: bool, timed: bool) -> Row:
    """Those that are not timed have a bias, a scale, a cap and entropies too."""
    rows, width, vocabulary = sizes
    torch.manual_seed(0)
    hidden = torch.randn(rows, width, device=device).to(dtype)
    weight = (torch.randn(vocabulary, width, device=device) * 3 / width**0.5).to(dtype)
    targets, upstream = torch.randint(vocabulary, (rows,), device=device), torch.randn(rows, device=device)
    targets[:2] = torch.tensor([0, vocabulary - 1])
    parts = [weight] if timed else [weight, torch.randn(vocabulary, device=device).to(dtype)]
    # As in a run, what trains is held in FP32.
    parts = [part.float() for part in parts] if trains else parts

    def run(hidden: Tensor, *parts: Tensor) -> list[Tensor]:
        inputs = [each.detach().requires_grad_() for each in (hidden, *parts[: 2 * trains])]
        weight, *bias = inputs[1:] or parts
        if timed:
            outputs = [fused.token_logprobs(inputs[0], Head(weight), targets)]
        else:
            outputs = [*fused.token_logprobs_and_entropies(inputs[0], Head(weight, bias[0], 0.8, 9.0), targets)]
        gradients = torch.autograd.grad(outputs[0], inputs, upstream.to(outputs[0].dtype))
        return [*(each.detach() for each in outputs), *gradients]

    exact = run(hidden.double(), *(part.double() for part in parts))
    theirs = error(run(hidden, *parts), exact)
    with using("head"):
        ours = error(run(hidden, *parts), exact)
    del exact
    case = f"head, {'trained' if trains else 'frozen'}, {case_name(dtype, *sizes)}"
    # The kernel's gradient is rounded up to three times, as with whole logits, and that of torch's tiles once.
    row = {"case": case, "right": ours <= max(3 * theirs, 1e-5), "torch error": theirs, "triton error": ours}
    return row | timings(device, "head", partial(run, hidden, *parts)) if timed else row


def head_values(device: str) -> Iterator[Row]:
    sizes = (3, 8, 37) if device == "cpu" else (6001, 200, 50_257)
    for dtype, trains in product(formats(device), (False, True)):
        yield _head_case(device, dtype, sizes, trains, timed=False)


def head_speed(device: str) -> Iterator[Row]:
    sizes = [(512, 576, 49_152), (16_384, 576, 49_152), (8192, 2048, 128_256), (4096, 4096, 128_256)]
    needs_memory(device, 40)
    for each, trains in product([(3, 8, 32)] if device == "cpu" else sizes, (False, True)):
        yield _head_case(device, formats(device)[0], each, trains, timed=True)


def head_offsets(device: str) -> Iterator[Row]:
    needs_memory(device, 20)
    sizes = (2, 8, 48) if device == "cpu" else (16_384, 64, 140_000)
    with patch.object(fused, "TILE_LOGITS", 1 << 33):
        for trains in (False, True):
            yield _head_case(device, formats(device)[0], sizes, trains, timed=False)


def _nf4_case(device: str, dtype: torch.dtype, shape: tuple[int, int], double_quant: bool, timed: bool) -> Row:
    torch.manual_seed(0)
    weight = torch.randn(shape, dtype=dtype, device=device)
    packed = nf4.quantize(weight.mul_(torch.logspace(-6, 2, shape[0], device=device)[:, None]), double_quant)
    del weight
    with using("nf4"):
        ours = nf4.dequantize(packed, dtype)
    # Computed second, so that memory which the kernel left unwritten cannot hold the answer.
    same = torch.equal(*(each.view(torch.uint8) for each in (ours, nf4.plain_dequantize(packed, dtype))))
    case = f"nf4, {'double' if double_quant else 'single'}, {case_name(dtype, *shape)}"
    row: Row = {"case": case, "right": same, "torch error": None, "triton error": "same bits" if same else "other bits"}
    return row | timings(device, "nf4", partial(nf4.dequantize, packed, dtype)) if timed else row


def nf4_values(device: str) -> Iterator[Row]:
    for dtype, double_quant in product(formats(device), (False, True)):
        yield _nf4_case(device, dtype, (67, 67) if device == "cpu" else (4099, 1021), double_quant, timed=False)


def nf4_speed(device: str) -> Iterator[Row]:
    shapes = [(8, 64)] if device == "cpu" else [(1536, 576), (4096, 4096), (14_336, 4096)]
    for shape, double_quant in product(shapes, (False, True)):
        yield _nf4_case(device, formats(device)[0], shape, double_quant, timed=True)


def nf4_offsets(device: str) -> Iterator[Row]:
    needs_memory(device, 40)
    yield _nf4_case(device, formats(device)[0], (3, 5) if device == "cpu" else (65_536, 32_800), True, timed=False)


def _adam_case(device: str, shapes: list[tuple[int, int]], paged: bool) -> Row:
    """The errors are those of five steps' movement, against AdamW's. Eight bits explain a few percent."""

    def moved(kind: Any, **options: bool) -> tuple[list[Tensor], torch.optim.Optimizer]:
        torch.manual_seed(0)
        weights = [torch.randn(shape, device=device).requires_grad_() for shape in shapes]
        starts = [weight.detach().clone() for weight in weights]
        optimizer = kind(weights, lr=0.01, weight_decay=0.1, **options)
        for _ in range(5):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            optimizer.step()
        return [weight.detach() - start for weight, start in zip(weights, starts, strict=True)], optimizer

    exact = moved(torch.optim.AdamW)[0]
    theirs, plain = moved(curate_train.Adam8bit, paged=paged)
    with using("adam"):
        ours, fast = moved(curate_train.Adam8bit, paged=paged)
    errors = {"torch error": error(theirs, exact), "triton error": error(ours, exact)}
    case = f"adam, {'paged, ' * paged}{len(shapes)} of {case_name(torch.float32, *shapes[0])}"
    is_right = error(ours, theirs) < 2e-3 and errors["triton error"] < 0.05
    return {"case": case, "right": is_right, **errors} | timings(device, "adam", fast.step, plain.step)


def adam_speed(device: str) -> Iterator[Row]:
    many = [[(67, 67)]] if device == "cpu" else [[(16, 2048)] * 200, [(1531, 577)] * 50, [(14_336, 4096)] * 4]
    for shapes in many:
        yield _adam_case(device, shapes, paged=False)
    yield _adam_case(device, many[-1], paged=True)
