"""One step on one weight, by a kernel where one serves and else by torch, a chunk at a time."""

import torch
from torch import Tensor

from curate_kernels.cpu.adam_format import BY_INDEX, PERIOD, Factors, phase_of
from curate_train.fused.switch import uses_triton
from curate_train.optim.blocks import count_blocks, decode, encode
from curate_train.optim.moments import Moments, chunks


def update(gradient: Tensor, weight: Tensor, moments: Moments, block_size: int, step: int, factors: Factors) -> None:
    """The gradient and the weight are flat and contiguous."""
    if moments.scales.device != weight.device:
        streamed(gradient, weight, moments, block_size, step, factors)
    else:
        _in_place(gradient, weight, moments, block_size, phase_of(step, 0), factors)


def streamed(gradient: Tensor, weight: Tensor, moments: Moments, block_size: int, step: int, factors: Factors) -> None:
    """For moments on the host. They are current once the device's stream has been waited for."""
    for span in chunks(len(weight), block_size, weight.device):
        kept = moments.part(span, block_size)
        near = Moments(*(each.to(weight.device, non_blocking=weight.is_cuda, copy=True) for each in kept))
        _in_place(gradient[span], weight[span], near, block_size, phase_of(step, span.start), factors)
        for home, new in zip(kept, near, strict=True):
            home.copy_(new, non_blocking=weight.is_cuda)


def _in_place(gradient: Tensor, weight: Tensor, moments: Moments, size: int, phase: int, factors: Factors) -> None:
    if uses_triton("adam", weight, gradient):
        from curate_kernels.gpu import adam

        if size <= adam.LARGEST_BLOCK:
            adam.update(gradient, weight, *moments, size, phase, factors)
            return
    done = _by_numba(gradient, weight, moments, size, phase, factors) if weight.is_cpu else 0
    for span in chunks(len(weight), size, weight.device, done):
        by_torch(gradient[span], weight[span], moments.part(span, size), size, phase + phase_of(0, span.start), factors)


def _by_numba(gradient: Tensor, weight: Tensor, moments: Moments, size: int, phase: int, factors: Factors) -> int:
    """Gives how many elements it did. It leaves a last block that ends within a register."""
    from curate_train.fused.threads import flat, in_parallel, suits_kernels, threads_for

    if not suits_kernels(size, weight, gradient):
        return 0
    from curate_kernels.cpu import adam

    elements = len(weight)
    if not suits_kernels(elements, weight):
        elements -= elements % size
    codes = moments.m_codes.numpy().view("uint8"), moments.v_codes.numpy()
    arguments = (flat(gradient), flat(weight), *codes, moments.scales.numpy().reshape(-1), size, phase, *factors)
    blocks, threads = count_blocks(elements, size), threads_for(elements)

    def share(unit: int) -> None:
        adam.update(*arguments, blocks * unit // threads, blocks * (unit + 1) // threads)

    in_parallel(share, threads, threads)
    return elements


def by_torch(gradient: Tensor, weight: Tensor, moments: Moments, block_size: int, phase: int, factors: Factors) -> None:
    gradient = gradient.float()
    m = decode(moments.m_codes, moments.scales[:, 0] * factors.beta1, block_size).add_(gradient, alpha=factors.gain1)
    v = decode(moments.v_codes, moments.scales[:, 1] * factors.beta2, block_size)
    v.addcmul_(gradient, gradient, value=factors.gain2)
    # A narrow weight is rounded once.
    wide = weight if weight.element_size() >= 4 else weight.float()
    weight.copy_(wide.mul_(factors.decay).addcdiv_(m, v.sqrt().add_(factors.eps), value=-factors.rate))
    indices = torch.arange(len(weight), device=weight.device)
    dither = indices.mul_(BY_INDEX).add_(phase).bitwise_and_(PERIOD - 1).float().div_(PERIOD)
    del indices
    for column, values in enumerate((m, v)):
        codes, scales = encode(values, block_size, values is m, dither)
        moments[column].copy_(codes)
        moments.scales[:, column] = scales
