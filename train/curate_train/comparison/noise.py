"""How far a difference of losses could move with other seeds, or with other held-out rows."""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
CONFIDENCE = 0.95


@cache
def student(freedom: int) -> float:
    """The two-sided quantile of Student's t. With t = √ν·tan θ, the density of θ is cos^(ν−1) θ."""
    edges = np.linspace(0, math.pi / 2, 200_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:]))


def margin_of_mean(values: Floats) -> float:
    return student(len(values) - 1) * float(values.std(ddof=1)) / math.sqrt(len(values))


def margins(differences: Floats, targets: Floats) -> tuple[float, float]:
    """From seeds, and from rows. `differences` has summed losses by seed and row, and `targets` each row's count.

    Seeds can agree on a difference that a few rows make. The mean over tokens is a ratio of two sums over rows, so its
    error is that of each row's excess over what the mean predicts for its length.
    """
    by_seed = differences.sum(1) / targets.sum()
    excess = differences.mean(0) - by_seed.mean() * targets
    return margin_of_mean(by_seed), margin_of_mean(excess / targets.mean())
