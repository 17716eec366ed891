"""A transformer's element-wise layers, forward and backward, each in one pass over rows [first, last), in FP32.

Widths are multiples of `LANES`.
"""

import numpy as np

from curate_kernels.cpu.compiled import F32, Floats, Out, kernel
from curate_kernels.cpu.lanes import LANES, exp, fma, load, splat, store, total


@kernel
def rms_norm(x: Floats, weight: F32, epsilon: float, y: Out[Floats], inverses: Out[F32], first: int, last: int) -> None:
    width = len(weight)
    for row in range(first, last):
        start, squares = row * width, splat(0.0)
        for at in range(start, start + width, LANES):
            squares = fma(load(x, at), load(x, at), squares)
        inverses[row] = inverse = np.float32(1 / np.sqrt(total(squares) / width + epsilon))
        for column in range(0, width, LANES):
            store(y, start + column, load(x, start + column) * inverse * load(weight, column))


@kernel
def rms_norm_backward(
    x: Floats, weight: F32, inverses: F32, of_y: Floats, of_x: Out[Floats], first: int, last: int
) -> None:
    width = len(weight)
    for row in range(first, last):
        start, products, inverse = row * width, splat(0.0), inverses[row]
        for column in range(0, width, LANES):
            products = fma(load(of_y, start + column) * load(weight, column), load(x, start + column), products)
        along = np.float32(total(products) * inverse * inverse / width)
        for column in range(0, width, LANES):
            at = start + column
            store(of_x, at, (load(of_y, at) * load(weight, column) - load(x, at) * along) * inverse)


@kernel
def swiglu(gate: Floats, up: Floats, width: int, y: Out[Floats], first: int, last: int) -> None:
    for at in range(first * width, last * width, LANES):
        g = load(gate, at)
        store(y, at, g * load(up, at) / (exp(0.0 - g) + 1.0))


@kernel
def swiglu_backward(
    gate: Floats, up: Floats, of_y: Floats, width: int, of_gate: Out[Floats], of_up: Out[Floats], first: int, last: int
) -> None:
    for at in range(first * width, last * width, LANES):
        g = load(gate, at)
        sigmoid = 1.0 / (exp(0.0 - g) + 1.0)
        through = load(of_y, at) * sigmoid
        store(of_up, at, through * g)
        store(of_gate, at, through * load(up, at) * fma(g, 1.0 - sigmoid, 1.0))


@kernel
def mix_halves(x: Floats, own: F32, other: F32, heads: int, half: int, y: Out[Floats], first: int, last: int) -> None:
    """For each head of a row, x · own + (second half, first half) · other. The factors are [rows, 2 · half]."""
    for row in range(first, last):
        for start in range(row * heads * 2 * half, (row + 1) * heads * 2 * half, 2 * half):
            for column in range(0, half, LANES):
                a, b, at = load(x, start + column), load(x, start + half + column), row * 2 * half + column
                store(y, start + column, fma(a, load(own, at), b * load(other, at)))
                store(y, start + half + column, fma(b, load(own, at + half), a * load(other, at + half)))
