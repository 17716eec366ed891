"""One step of Adam8bit in place, over the blocks [first, last). Lengths and block sizes are multiples of `LANES`.

A block's codes need its new scales. So a second pass, from the cache, works out its moments again and stores them.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from curate_kernels.cpu.adam_format import BY_INDEX, LEAST_SCALE, M_RANGE, M_TOP, PERIOD, V_LEAST, V_RANGE, V_TOP
from curate_kernels.cpu.compiled import F32, U8, Floats, Out, inline, kernel
from curate_kernels.cpu.lanes import (
    _FLOATS,
    _I32,
    _LANES,
    _WORDS,
    LANES,
    _call,
    _lane_wise,
    _words,
    fma,
    if_less,
    load,
    splat,
    store,
)

_BYTES = ir.VectorType(ir.IntType(8), LANES)


def _unary(name: str) -> Any:
    def typed(typing: Any, lanes: Any) -> Any:
        return _lane_wise(lambda builder, lanes: _call(builder, name, _FLOATS, lanes), lanes)

    return intrinsic(typed)


_sqrt, _floor, _abs = _unary("llvm.sqrt"), _unary("llvm.floor"), _unary("llvm.fabs")


def _bytes_at(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), _BYTES.as_pointer())


def _loader(widen: str) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        codes = builder.load(_bytes_at(context, builder, signature, args), align=1)
        return builder.sitofp(getattr(builder, widen)(codes, _WORDS), _FLOATS)

    return intrinsic(lambda typing, codes, index: (_LANES(codes, types.int64), build))


_load_signed, _load_unsigned = _loader("sext"), _loader("zext")


@intrinsic  # type: ignore[untyped-decorator]
def _store_low_bytes(typing: Any, codes: Any, index: Any, lanes: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        low = builder.trunc(builder.fptosi(args[2], _WORDS), _BYTES)
        builder.store(low, _bytes_at(context, builder, signature, args), align=1)
        return context.get_dummy_value()

    return types.none(codes, types.int64, _LANES), build


@intrinsic  # type: ignore[untyped-decorator]
def _dither(typing: Any, phase: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(_words(0), builder.trunc(args[0], _I32), _I32(0))
        ahead = ir.Constant(_WORDS, [lane * BY_INDEX for lane in range(LANES)])
        phases = builder.and_(builder.add(builder.shuffle_vector(first, first, _words(0)), ahead), _words(PERIOD - 1))
        return builder.fmul(builder.sitofp(phases, _FLOATS), ir.Constant(_FLOATS, [1 / PERIOD] * LANES))

    return _LANES(types.int64), build


@intrinsic  # type: ignore[untyped-decorator]
def _largest(typing: Any, lanes: Any) -> Any:
    def emit(builder: Any, lanes: Any) -> Any:
        return _call(builder, "llvm.vector.reduce.fmax", ir.FloatType(), lanes)

    return _lane_wise(emit, lanes, result=types.float32)


@inline
def _moments(m_codes: Any, v_codes: Any, gradient: Any, at: int, factors: Any) -> Any:
    m_unit, gain1, v_unit, gain2 = factors
    m, v, g = _load_signed(m_codes, at), _load_unsigned(v_codes, at), load(gradient, at)
    square = v * v
    return fma(m * _abs(m), m_unit, g * gain1), fma(square * square, v_unit, g * gain2 * g)


@inline
def _m_code(scaled: Any, dither: Any) -> Any:
    size = _abs(scaled)
    low = _floor(_sqrt(size))
    code = if_less(fma(dither, fma(low, 2.0, 1.0), low * low), size, low + 1.0, low)
    code = if_less(code, M_TOP, code, M_TOP)
    return if_less(scaled, 0.0, 0.0 - code, code)


@inline
def _v_code(scaled: Any, dither: Any) -> Any:
    low = _floor(_sqrt(_sqrt(scaled)))
    high = low + 1.0
    below, above = (low * low) * (low * low), (high * high) * (high * high)
    code = if_less(fma(dither, above - below, below), scaled, high, low)
    code = if_less(code, V_TOP, code, V_TOP)
    return if_less(0.0, scaled, if_less(V_LEAST, code, code, V_LEAST), 0.0)


@kernel
def update(
    gradient: Floats,
    weight: Out[Floats],
    m_codes: Out[U8],
    v_codes: Out[U8],
    scales: Out[F32],
    block_size: int,
    phase: int,
    beta1: float,
    gain1: float,
    beta2: float,
    gain2: float,
    decay: float,
    rate: float,
    eps: float,
    first: int,
    last: int,
) -> None:
    """`m_codes` are the bits of signed bytes. `scales` has each block's for m, and then its own for v."""
    for block in range(first, last):
        start, stop = block * block_size, min((block + 1) * block_size, len(weight))
        m_unit, v_unit = scales[2 * block] * beta1 / M_RANGE, scales[2 * block + 1] * beta2 / V_RANGE
        factors = (splat(m_unit), splat(gain1), splat(v_unit), splat(gain2))
        m_most = v_most = splat(LEAST_SCALE)
        for at in range(start, stop, LANES):
            m, v = _moments(m_codes, v_codes, gradient, at, factors)
            store(weight, at, fma(load(weight, at), decay, m * -rate / (_sqrt(v) + eps)))
            m_most, v_most = if_less(m_most, _abs(m), _abs(m), m_most), if_less(v_most, v, v, v_most)
        scales[2 * block], scales[2 * block + 1] = _largest(m_most), _largest(v_most)
        m_inverse, v_inverse = splat(M_RANGE / scales[2 * block]), splat(V_RANGE / scales[2 * block + 1])
        for at in range(start, stop, LANES):
            m, v = _moments(m_codes, v_codes, gradient, at, factors)
            dither = _dither(phase + at * BY_INDEX)
            _store_low_bytes(m_codes, at, _m_code(m * m_inverse, dither))
            _store_low_bytes(v_codes, at, _v_code(v * v_inverse, dither))
