"""A register of FP32 lanes as a Numba type, for kernels over tensors. It has + − × ÷, and loads BF16 as well.

Nothing here checks bounds.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, overload, register_model

from curate_kernels.cpu.compiled import inline

LANES = 16 if "+avx512f" in (config.CPU_FEATURES or codegen.get_host_cpu_features()) else 8

_I32 = ir.IntType(32)
_FLOATS, _WORDS, _HALVES = (ir.VectorType(item, LANES) for item in (ir.FloatType(), _I32, ir.IntType(16)))


class _Lanes(types.Type):  # type: ignore[misc]
    pass


_LANES = _Lanes("lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _words(value: int) -> Any:
    return ir.Constant(_WORDS, [value] * LANES)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"{name}.v{LANES}f32"), arguments)


def _spread(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """Lanes as they are, and a number in every lane."""
    if kind == _LANES:
        return value
    empty = ir.Constant(_FLOATS, ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, kind, types.float32), _I32(0))
    return builder.shuffle_vector(first, empty, _words(0))


def _lane_wise(emit: Callable[..., Any], *kinds: Any, result: Any = _LANES) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, *(_spread(context, builder, *pair) for pair in zip(args, signature.args, strict=True)))

    return result(*kinds), build


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(
        builder.gep(data, [index]), (_FLOATS if kind.dtype == types.float32 else _HALVES).as_pointer()
    )


@intrinsic  # type: ignore[untyped-decorator]
def load(typing: Any, array: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        loaded = builder.load(_address(context, builder, array, *args), align=2)
        if array.dtype == types.float32:
            return loaded
        return builder.bitcast(builder.shl(builder.zext(loaded, _WORDS), _words(16)), _FLOATS)

    return _LANES(array, types.int64), build


@intrinsic  # type: ignore[untyped-decorator]
def store(typing: Any, array: Any, index: Any, lanes: Any) -> Any:
    """BF16 is rounded to the nearest, ties to even, as torch does it."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[2]
        if array.dtype != types.float32:
            bits = builder.bitcast(value, _WORDS)
            half = builder.add(builder.and_(builder.lshr(bits, _words(16)), _words(1)), _words(0x7FFF))
            rounded = builder.lshr(builder.add(bits, half), _words(16))
            is_nan = builder.fcmp_unordered("uno", value, value)
            value = builder.trunc(builder.select(is_nan, _words(0x7FC0), rounded), _HALVES)
        builder.store(value, _address(context, builder, array, *args[:2]), align=2)
        return context.get_dummy_value()

    return types.none(array, types.int64, _LANES), build


@intrinsic  # type: ignore[untyped-decorator]
def splat(typing: Any, value: Any) -> Any:
    return _lane_wise(lambda builder, lanes: lanes, value)


@intrinsic  # type: ignore[untyped-decorator]
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a · b + c"""
    return _lane_wise(lambda builder, *lanes: _call(builder, "llvm.fmuladd", _FLOATS, *lanes), a, b, c)


@intrinsic  # type: ignore[untyped-decorator]
def if_less(typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """A NaN is not less, and nothing is less than it."""

    def emit(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return _lane_wise(emit, a, b, then, otherwise)


@intrinsic  # type: ignore[untyped-decorator]
def total(typing: Any, lanes: Any) -> Any:
    def emit(builder: Any, lanes: Any) -> Any:
        for shift in range(LANES.bit_length() - 1):
            partners = ir.Constant(_WORDS, [lane ^ (1 << shift) for lane in range(LANES)])
            lanes = builder.fadd(lanes, builder.shuffle_vector(lanes, lanes, partners))
        return builder.extract_element(lanes, _I32(0))

    return _lane_wise(emit, lanes, result=types.float32)


@intrinsic  # type: ignore[untyped-decorator]
def _low_bits_as_exponent(typing: Any, lanes: Any) -> Any:
    def emit(builder: Any, lanes: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(lanes, _WORDS), _words(23)), _FLOATS)

    return _lane_wise(emit, lanes)


def _define(symbol: Any, instruction: str) -> None:
    @intrinsic  # type: ignore[untyped-decorator]
    def apply(typing: Any, a: Any, b: Any) -> Any:
        return _lane_wise(lambda builder, a, b: getattr(builder, instruction)(a, b), a, b)

    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if _LANES in (a, b) else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")

# Added to a small number, it leaves the nearest integer in the lowest bits, with FP32's exponent bias.
_ROUNDER = 1.5 * 2**23 + 127
_LOG2_E = math.log2(math.e)
# In two parts, of which the first times a small integer is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH


@inline
def exp(x: Any) -> Any:
    """To a few units in the last place. Below e⁻⁶⁰ it is 0, as subnormal products are slow; it stops rising at e⁸⁸."""
    bounded = if_less(88.0, x, 88.0, x)
    shifted = fma(bounded, _LOG2_E, _ROUNDER)
    whole = shifted - _ROUNDER
    rest = fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, bounded))
    series = fma(fma(fma(fma(rest, 1 / 720, 1 / 120), rest, 1 / 24), rest, 1 / 6), rest, 1 / 2)
    return if_less(x, -60.0, 0.0, fma(fma(series, rest, 1.0), rest, 1.0) * _low_bits_as_exponent(shifted))
