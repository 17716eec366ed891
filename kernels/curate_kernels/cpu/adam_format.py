"""How Adam's moments are held in 8 bits, and the numbers of one step. Every form of the update shares these.

A block has a scale for each moment, its largest magnitude. Then m = scale · ±(code / 127)² and
v = scale · (code / 255)⁴. With linear codes half of v rounds to zero, and training diverges.
"""

import math
from typing import NamedTuple

M_TOP, V_TOP = 127, 255
M_RANGE, V_RANGE = float(M_TOP**2), float(V_TOP**4)
# A positive v has at least this code, at which √v is as far below its block's largest as the least m is below its own.
V_LEAST = 2
# No scale is lower. The moments of an unused row would decay to subnormals, which are slow and have no inverse.
LEAST_SCALE = 2.0**-90

# A step changes most moments by less than half a code, so rounding to the nearest would freeze them. A value rounds
# up if it is further towards the next code than the dither ((phase + index · BY_INDEX) mod PERIOD) / PERIOD.
PERIOD = 1 << 24
BY_INDEX, BY_STEP = 6949351, 10368889  # √2 − 1 and the golden ratio, whose multiples spread evenly.


def phase_of(step: int, start: int) -> int:
    """For the part of a weight that begins at element `start`."""
    return (step * BY_STEP + start * BY_INDEX) % PERIOD


class Factors(NamedTuple):
    """m ← beta1 · m + gain1 · g;  v ← beta2 · v + gain2 · g²;  w ← decay · w − rate · m / (√v + eps)"""

    beta1: float
    gain1: float
    beta2: float
    gain2: float
    decay: float
    rate: float
    eps: float


def factors_of(step: int, lr: float, beta1: float, beta2: float, eps: float, weight_decay: float) -> Factors:
    """With both bias corrections folded in. The first step is 1."""
    root = math.sqrt(1 - beta2**step)
    return Factors(beta1, 1 - beta1, beta2, 1 - beta2, 1 - lr * weight_decay, lr * root / (1 - beta1**step), eps * root)
