"""Between floats and 8-bit codes with a scale for each block, as Adam8bit holds its moments."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from curate.errors import SettingError
from curate_kernels.cpu.adam_format import LEAST_SCALE, M_RANGE, M_TOP, V_LEAST, V_RANGE, V_TOP


def quantize_blocks(values: Tensor, block_size: int = 2048, *, signed: bool = True) -> tuple[Tensor, Tensor]:
    """The nearest codes, in the shape of `values`, and the largest magnitude of each block in row-major order.

    Signed codes are int8 and stand for scale · ±(code / 127)². Unsigned ones are uint8 and stand for
    scale · (code / 255)⁴, and only zero becomes zero.
    """
    check_block_size(block_size)
    if not values.is_floating_point():
        raise SettingError(f"quantize_blocks takes floating-point values, and was given {values.dtype}.")
    flat = values.detach().reshape(-1).float()
    if not flat.isfinite().all():
        raise SettingError("Values that are not finite in FP32 cannot be quantised.")
    if not signed and (flat < 0).any():
        raise SettingError("Negative values cannot be quantised with signed=False.")
    codes, scales = encode(flat, block_size, signed)
    return codes.view(values.shape), scales


def dequantize_blocks(codes: Tensor, scales: Tensor, block_size: int = 2048) -> Tensor:
    """In FP32 and the shape of `codes`, whose dtype tells whether they are signed."""
    check_block_size(block_size)
    if codes.dtype not in (torch.int8, torch.uint8):
        raise SettingError(f"dequantize_blocks takes int8 or uint8 codes, and was given {codes.dtype}.")
    if scales.shape != (blocks := count_blocks(codes.numel(), block_size),):
        raise SettingError(
            f"{codes.numel()} codes in blocks of {block_size} need {blocks} scales, and these have the shape "
            f"{list(scales.shape)}. Give the block_size that they were quantised with."
        )
    return decode(codes.reshape(-1), scales.float(), block_size).view(codes.shape)


def check_block_size(block_size: object) -> None:
    if isinstance(block_size, bool) or not isinstance(block_size, int) or block_size < 1:
        raise SettingError(f"block_size must be a whole number of at least 1, and is {block_size!r}.")


def count_blocks(elements: int, block_size: int) -> int:
    return -(-elements // block_size)


def _in_rows(flat: Tensor, block_size: int) -> Tensor:
    width = max(1, min(block_size, len(flat)))
    missing = -len(flat) % width
    return (pad(flat, (0, missing)) if missing else flat).view(-1, width)


def encode(flat: Tensor, block_size: int, signed: bool, dither: Tensor | float = 0.5) -> tuple[Tensor, Tensor]:
    """A value takes the code above it if it lies more than `dither` of the way there. Nothing is checked."""
    sizes = _in_rows(flat.abs(), block_size)
    scales = sizes.amax(1).clamp_(min=LEAST_SCALE)
    sizes = sizes.mul_((M_RANGE if signed else V_RANGE) / scales[:, None]).view(-1)[: len(flat)]
    codes = sizes.sqrt().floor_() if signed else sizes.sqrt().sqrt_().floor_()
    codes += sizes > _levels(codes, signed).lerp_(_levels(codes + 1, signed), dither)
    if signed:
        return codes.clamp_(max=M_TOP).copysign_(flat).to(torch.int8), scales
    return codes.clamp_(V_LEAST, V_TOP).mul_(flat > 0).to(torch.uint8), scales


def decode(codes: Tensor, scales: Tensor, block_size: int) -> Tensor:
    signed = codes.dtype == torch.int8
    levels = _levels(_in_rows(codes, block_size).float(), signed)
    return levels.mul_(scales[:, None] / (M_RANGE if signed else V_RANGE)).view(-1)[: len(codes)]


def _levels(codes: Tensor, signed: bool) -> Tensor:
    return codes.abs().mul_(codes) if signed else codes.square().square_()
