"""PPO: the policy loss with advantages from a critic, the critic's own loss, and a bonus for entropy."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from curate.buffers import to_numpy
from curate_train.forward.packed import PackedModel
from curate_train.forward.replies import states_at
from curate_train.forward.scores import head_outputs
from curate_train.losses.policy import clipped_value_loss
from curate_train.objectives.objective import Loss
from curate_train.objectives.policy_gradient import PolicyGradient, Trial
from curate_train.rollouts import experience
from curate_train.rollouts.advantages import generalised_advantages, whitened
from curate_train.rollouts.experience import ADVANTAGES, OLD_LOGPROBS, OLD_VALUES, REFERENCE_LOGPROBS, RETURNS, REWARD


@dataclass(frozen=True, kw_only=True)
class CriticSettings:
    kl_coeff: float
    gamma: float
    gae_lambda: float
    whiten_advantages: bool
    value_clip_epsilon: float
    value_coeff: float
    entropy_coeff: float


class Critic(nn.Module):
    """A value for each token: by a head on the states of `body`, or without one on those of the policy."""

    def __init__(self, head: nn.Module, body: nn.Module | None = None) -> None:
        super().__init__()
        self.head, self.body = head, body

    def forward(self, states: Tensor) -> Tensor:
        return head_outputs(self.head, states)[:, 0]


class ActorCritic(PolicyGradient):
    def __init__(self, model: nn.Module, critic: Critic, settings: CriticSettings, **others: Any) -> None:
        super().__init__(model, **others)
        self.model = nn.ModuleDict({"policy": model, "critic": critic})
        self._critic, self._settings = critic, settings
        self._body = None if critic.body is None else PackedModel(critic.body, needs_logits=False)

    @property
    def subject(self) -> nn.Module:
        return self.policy.model

    @contextmanager
    def active(self) -> Iterator[None]:
        with super().active(), ExitStack() as stack:
            if self._body is not None:
                stack.enter_context(self._body.active())
            yield

    def _judge(self, trial: Trial) -> tuple[Tensor, Tensor]:
        """The policy's states before each token, and the critic's value there."""
        places = trial.replies.targets - 1
        states = states_at(self.policy, trial.replies, places)
        return states, self._critic(states if self._body is None else states_at(self._body, trial.replies, places))

    def _old(self, trial: Trial) -> Tensor:
        states, values = self._judge(trial)
        targets = trial.replies.input_ids[trial.replies.targets]
        return torch.stack([self.policy.logprobs(states, targets, trial.temperature), values], 1)

    def prepare(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Each token pays for its distance from the reference, and the last one gets the completion's reward."""
        settings, lengths = self._settings, experience.completion_lengths(rows)
        logprobs, values = self.measured(rows, self._old).T
        columns, rewards = {OLD_LOGPROBS: logprobs, OLD_VALUES: values}, np.zeros(len(values))
        if self.reference is not None:
            columns[REFERENCE_LOGPROBS] = self.reference_logprobs(rows)
            rewards -= settings.kl_coeff * (logprobs - columns[REFERENCE_LOGPROBS])
        rewards[lengths.cumsum() - 1] += to_numpy(rows.column(REWARD))
        advantages = generalised_advantages(rewards, values, lengths, settings.gamma, settings.gae_lambda)
        columns[RETURNS] = advantages + values
        columns[ADVANTAGES] = whitened(advantages) if settings.whiten_advantages else advantages
        return experience.with_per_token(rows, **columns)

    def loss(self, data: Trial) -> Loss:
        (rows, replies, temperature), settings = data, self._settings
        states, values = self._judge(data)
        logprobs, entropies = self.policy.logprobs_and_entropies(
            states, replies.input_ids[replies.targets], temperature, entropy_trains=settings.entropy_coeff > 0
        )
        terms, metrics = self.policy_terms(data, logprobs, entropies)
        old, returns = (experience.per_token(rows, name).to(values) for name in (OLD_VALUES, RETURNS))
        errors, is_clipped = clipped_value_loss(values, old, returns, settings.value_clip_epsilon)
        parts = {"policy_loss": terms, "value_loss": errors, "value": values, "value_clip_share": is_clipped}
        metrics |= {name: (each.sum(), len(each)) for name, each in parts.items()}
        terms = terms + settings.value_coeff * errors - settings.entropy_coeff * entropies
        return Loss(self.by_completion(replies, terms), metrics)
