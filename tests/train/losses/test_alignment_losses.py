"""Against values that were worked by hand, and plain loops."""

from math import e, exp, log

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from curate_train.losses.logprobs import Head, token_logprobs_and_entropies
from curate_train.losses.policy import clipped_policy_loss, clipped_value_loss, kl_estimate
from curate_train.losses.preference import bradley_terry_loss, log_odds
from curate_train.rollouts.advantages import generalised_advantages, group_relative


def test_label_smoothing():
    # σ(log 3) is 3/4.
    assert bradley_terry_loss(tensor([[log(3), 0]]), 0.1).item() == pytest.approx(0.9 * log(4 / 3) + 0.1 * log(4))


def test_the_odds_of_a_certain_reply_are_finite():
    logprobs = tensor([log(0.2), 0.0], requires_grad=True)
    odds = log_odds(logprobs)
    assert odds[0].item() == pytest.approx(log(1 / 4))
    assert odds.isfinite().all() and torch.autograd.grad(odds.sum(), logprobs)[0].isfinite().all()


def test_the_clip_only_ever_takes_a_gain_away():
    ratios = tensor([1.5, 1.5, 0.5, 0.5, 1.25]).log().requires_grad_()
    loss, is_clipped = clipped_policy_loss(ratios, tensor([2.0, -2, 2, -2, 2]), low=0.2, high=0.28)
    assert loss.tolist() == pytest.approx([-2.56, 3, -1, 1.6, -2.5])
    assert is_clipped.tolist() == [True, False, False, True, False]
    assert torch.autograd.grad(loss.sum(), ratios)[0].tolist() == pytest.approx([0, 3, -1, 0, -2.5])


def test_the_value_clip():
    loss, is_clipped = clipped_value_loss(tensor([0.9, -0.5, 0.1]), torch.zeros(3), torch.ones(3), 0.2)
    assert loss.tolist() == pytest.approx([0.32, 1.125, 0.405]) and is_clipped.tolist() == [True, False, False]


def test_the_kl_estimate_has_the_true_kl_as_its_mean():
    assert kl_estimate(tensor([-2.0, -1]), tensor([-1.0, -2])).tolist() == pytest.approx([e - 2, exp(-1)])
    policy, reference = tensor([0.7, 0.2, 0.1]), tensor([0.3, 0.3, 0.4])
    assert_close(policy @ kl_estimate(policy.log(), reference.log()), policy @ (policy / reference).log())


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_entropies_over_several_tiles(softcap):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = torch.randn(7, 8, generator=generator), torch.randn(2500, 8, generator=generator)
    head = Head(weight, None, 1.3, softcap)
    entropies = token_logprobs_and_entropies(hidden, head, torch.arange(7) * 400)[1]
    assert_close(entropies, torch.distributions.Categorical(logits=head.logits(hidden)).entropy(), atol=1e-4, rtol=0)


def test_advantages_within_groups_of_equal_rewards_or_of_one_are_zero():
    rewards, groups = np.array([1.0, 3, 0.1, 0.1, 0.1, 7]), np.array([0, 0, 2, 2, 2, 5])
    assert group_relative(rewards, groups, by_std=False).tolist() == [-1, 1, 0, 0, 0, 0]
    scaled = 1 / (2**0.5 + 1e-4)
    assert group_relative(rewards, groups, by_std=True).tolist() == [
        pytest.approx(-scaled),
        pytest.approx(scaled),
        0,
        0,
        0,
        0,
    ]


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_discounted_sum_of_each_sequences_own_errors(lengths, gamma, lam):
    rewards, values = np.random.default_rng(sum(lengths)).normal(size=(2, sum(lengths)))
    expected = []
    for r, v in zip(*(np.split(each, np.cumsum(lengths)[:-1]) for each in (rewards, values)), strict=True):
        errors = [r[t] + gamma * [*v, 0][t + 1] - v[t] for t in range(len(r))]
        expected += [sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(r))]
    assert generalised_advantages(rewards, values, np.array(lengths), gamma, lam) == pytest.approx(expected)
