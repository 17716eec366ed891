"""Between floats and 4-bit codes, over the blocks [first, last). Of two codes in a byte, the first is the high half."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from curate_kernels import NF4_BLOCK
from curate_kernels.cpu.compiled import F32, U8, Floats, Out, kernel
from curate_kernels.cpu.lanes import _FLOATS, _I32, _LANES, _WORDS, LANES, _words, if_less, load, splat, store

BLOCK = NF4_BLOCK
_LEVELS = 16
_BYTES = ir.VectorType(ir.IntType(8), LANES // 2)


def _pointer(context: Any, builder: Any, kind: Any, array: Any, index: Any, to: Any) -> Any:
    return builder.bitcast(
        builder.gep(context.make_array(kind)(context, builder, array).data, [index]), to.as_pointer()
    )


def _pick(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))


@intrinsic  # type: ignore[untyped-decorator]
def _load_levels(typing: Any, codes: Any, index: Any, levels: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        packed = builder.load(_pointer(context, builder, codes, args[0], args[1], _BYTES), align=1)
        twice = builder.zext(_pick(builder, packed, [lane // 2 for lane in range(LANES)]), _WORDS)
        chosen = builder.and_(builder.lshr(twice, ir.Constant(_WORDS, [4, 0] * (LANES // 2))), _words(_LEVELS - 1))
        whole = ir.VectorType(ir.FloatType(), _LEVELS)
        table = builder.load(_pointer(context, builder, levels, args[2], _I32(0), whole), align=4)
        # LLVM makes one permutation of this, where the processor has it.
        result = ir.Constant(_FLOATS, ir.Undefined)
        for lane in map(_I32, range(LANES)):
            level = builder.extract_element(table, builder.extract_element(chosen, lane))
            result = builder.insert_element(result, level, lane)
        return result

    return _LANES(codes, types.int64, levels), build


@intrinsic  # type: ignore[untyped-decorator]
def _store_codes(typing: Any, codes: Any, index: Any, lanes: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        whole = builder.fptosi(args[2], _WORDS)
        high, low = (builder.trunc(_pick(builder, whole, list(range(at, LANES, 2))), _BYTES) for at in (0, 1))
        packed = builder.or_(builder.shl(high, ir.Constant(_BYTES, [4] * (LANES // 2))), low)
        builder.store(packed, _pointer(context, builder, codes, args[0], args[1], _BYTES), align=1)
        return context.get_dummy_value()

    return types.none(codes, types.int64, _LANES), build


@kernel
def encode(values: Floats, inverses: F32, bounds: F32, codes: Out[U8], first: int, last: int) -> None:
    """A code is the number of bounds below the value times its block's inverse scale."""
    for block in range(first, last):
        for at in range(block * BLOCK, (block + 1) * BLOCK, LANES):
            scaled, code = load(values, at) * inverses[block], splat(0.0)
            for below in range(_LEVELS - 1):
                code = if_less(bounds[below], scaled, below + 1, code)
            _store_codes(codes, at >> 1, code)


@kernel
def decode(like: Floats, codes: U8, scales: F32, levels: F32, values: Out[Floats], first: int, last: int) -> None:
    """`like` only tells the kind of `values`."""
    for block in range(first, last):
        scale = splat(scales[block])
        for offset in range(0, BLOCK, LANES):
            at = block * BLOCK + offset
            store(values, at, _load_levels(codes, at >> 1, levels) * scale)


@kernel
def decode_scales(codes: U8, levels: F32, statistics: F32, group: int, scales: Out[F32]) -> None:
    """Scales that were quantised to a byte each. `statistics` has each group's range, and then an offset."""
    offset = statistics[len(statistics) - 1]
    for number in range(len(statistics) - 1):
        for at in range(number * group, min((number + 1) * group, len(codes))):
            scales[at] = levels[codes[at]] * statistics[number] + offset
