"""How much better than expected a completion, or a token, turned out."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
# As in TRL. It also keeps a group of equal rewards at zero.
_STD_FLOOR = 1e-4


def group_relative(rewards: Floats, groups: NDArray[np.int64], by_std: bool) -> Floats:
    """Each reward less its group's mean, and if asked divided by the group's sample deviation."""
    sizes = np.bincount(groups)[groups]
    # Measured from a member of the group, equal rewards give exactly 0.
    rewards = rewards - rewards[np.searchsorted(groups, groups)]
    centred: Floats = rewards - np.bincount(groups, rewards)[groups] / sizes
    if not by_std:
        return centred
    scaled: Floats = centred / (
        np.sqrt(np.bincount(groups, centred**2)[groups] / np.maximum(sizes - 1, 1)) + _STD_FLOOR
    )
    return scaled


def whitened(values: Floats) -> Floats:
    return (values - values.mean()) / (values.std(ddof=1) + _STD_FLOOR) if len(values) > 1 else values


def generalised_advantages(
    rewards: Floats, values: Floats, lengths: NDArray[np.int64], gamma: float, lam: float
) -> Floats:
    """GAE (Schulman et al., 2016) on sequences end to end: A_t = δ_t + γ λ A_t+1, with δ_t = r_t + γ V_t+1 − V_t.

    Nothing follows a sequence's last token.
    """
    ends = lengths.cumsum() - 1
    following = np.append(values[1:], 0.0)
    following[ends] = 0
    advantages: Floats = rewards + gamma * following - values
    for back in range(1, int(lengths.max())):
        places = ends[lengths > back] - back
        advantages[places] += gamma * lam * advantages[places + 1]
    return advantages
