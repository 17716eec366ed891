"""A step of Adam8bit in plain NumPy and FP64, a block at a time, with tables of the codes' values."""

from typing import Any

import numpy as np

from curate_kernels.cpu.adam_format import BY_INDEX, LEAST_SCALE, M_TOP, PERIOD, V_LEAST, V_TOP, Factors

_M_LEVELS, _V_LEVELS = np.linspace(0, 1, M_TOP + 1) ** 2, np.linspace(0, 1, V_TOP + 1) ** 4


def _encode(sizes: Any, levels: Any, dither: Any) -> tuple[Any, float]:
    scale = max(sizes.max(), LEAST_SCALE)
    return np.ceil(np.interp(sizes / scale, levels, np.arange(len(levels))) - dither), scale


def update(
    gradient: Any, weight: Any, m_codes: Any, v_codes: Any, scales: Any, block_size: int, phase: int, factors: Factors
) -> tuple[Any, Any, Any, Any]:
    """The new weight, codes and scales. `scales` is [blocks, 2], and the rest are flat."""
    weight, m_codes, v_codes, scales = weight.astype(np.float64), m_codes.copy(), v_codes.copy(), scales.copy()
    for block, (m_scale, v_scale) in enumerate(scales):
        at = np.arange(block * block_size, min((block + 1) * block_size, len(weight)))
        g = gradient[at].astype(np.float64)
        m = factors.beta1 * np.sign(m_codes[at]) * _M_LEVELS[abs(m_codes[at])] * m_scale + factors.gain1 * g
        v = factors.beta2 * _V_LEVELS[v_codes[at]] * v_scale + factors.gain2 * g * g
        weight[at] = factors.decay * weight[at] - factors.rate * m / (np.sqrt(v) + factors.eps)
        dither = (phase + at * BY_INDEX) % PERIOD / PERIOD
        codes, scales[block, 0] = _encode(abs(m), _M_LEVELS, dither)
        m_codes[at] = np.sign(m) * codes
        codes, scales[block, 1] = _encode(v, _V_LEVELS, dither)
        v_codes[at] = np.where(v > 0, np.maximum(codes, V_LEAST), 0)
    return weight, m_codes, v_codes, scales
