"""The losses of reinforcement learning, one term for each generated token."""

from typing import NamedTuple

import torch
from torch import Tensor


class Clipped(NamedTuple):
    """`is_clipped` is true where the clip took the gradient away."""

    loss: Tensor
    is_clipped: Tensor


def clipped_policy_loss(log_ratios: Tensor, advantages: Tensor, low: float, high: float) -> Clipped:
    """PPO (Schulman et al., 2017): −min(ρ A, clip(ρ, 1 − low, 1 + high) A), where ρ = π / the policy that sampled."""
    ratios = log_ratios.exp()
    plain, clipped = -ratios * advantages, -ratios.clamp(1 - low, 1 + high) * advantages
    return Clipped(torch.where(clipped > plain, clipped, plain), clipped > plain)


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """exp(d) − d − 1, with d = log reference − log π. It is never negative, and its mean under π is KL(π ‖ ref)."""
    difference = reference - logprobs
    return torch.expm1(difference) - difference


def clipped_value_loss(values: Tensor, old: Tensor, returns: Tensor, reach: float) -> Clipped:
    """½ max((V − R)², (clip(V, old − reach, old + reach) − R)²)."""
    plain, clipped = (values - returns).square(), (values.clamp(old - reach, old + reach) - returns).square()
    return Clipped(torch.where(clipped > plain, clipped, plain) / 2, clipped > plain)
