"""GRPO and its variants: presets of one policy loss, with advantages from a group of completions of each prompt."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pyarrow as pa

from curate.buffers import to_numpy
from curate.settings import check_flags, check_number, check_positive, refuse
from curate_train.data.feed import Feed, Position
from curate_train.objectives.policy_gradient import PolicyGradient, Surrogate
from curate_train.rollouts import experience
from curate_train.rollouts.advantages import Floats, group_relative, whitened
from curate_train.rollouts.rounds import Refills
from curate_train.trainers.online import OnlineConfig, OnlineTrainer


@dataclass(frozen=True, kw_only=True)
class GroupConfig(OnlineConfig):
    """Learning from groups of completions.

    Args:
        group_size: Completions of each prompt.
        num_iterations: Passes over each round's completions. The clip acts only if a round has several steps.
        mask_truncated: Whether completions that reach max_new_tokens count in their group's mean, but not in the loss.
    """

    group_size: int = 8
    num_iterations: int = 1
    mask_truncated: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "group_size", low=2, whole=True)
        check_number(self, "num_iterations", low=1, whole=True)
        check_flags(self, "mask_truncated")

    @abstractmethod
    def _surrogate(self) -> Surrogate: ...

    def _advantages(self, rewards: Floats, rows: pa.RecordBatch) -> Floats:
        return group_relative(rewards, to_numpy(rows.column(experience.GROUP)), by_std=True)


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(GroupConfig):
    """Group relative policy optimisation (Shao et al., 2024).

    Args:
        clip_epsilon: How far a token's ratio to the policy that sampled it may move from 1.
    """

    clip_epsilon: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self, "clip_epsilon")

    def _surrogate(self) -> Surrogate:
        return Surrogate(clip=(self.clip_epsilon, self.clip_epsilon), kl_coeff=self.kl_coeff)


@dataclass(frozen=True, kw_only=True)
class DrGRPOConfig(GroupConfig):
    """GRPO done right (Liu et al., 2025): no division by a group's deviation or by a completion's length.

    Args:
        clip_epsilon: How far a token's ratio to the policy that sampled it may move from 1.
        kl_coeff: The weight of the KL from the reference. At 0 there is no reference, and no KL is reported.
        whiten_advantages: Whether advantages are scaled to a deviation of 1 over the whole round.
    """

    clip_epsilon: float = 0.2
    kl_coeff: float = 0.0
    whiten_advantages: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self, "clip_epsilon")
        check_flags(self, "whiten_advantages")

    def _surrogate(self) -> Surrogate:
        clip = self.clip_epsilon, self.clip_epsilon
        return Surrogate(clip=clip, kl_coeff=self.kl_coeff, mean_over=self.max_new_tokens)

    def _advantages(self, rewards: Floats, rows: pa.RecordBatch) -> Floats:
        centred = group_relative(rewards, to_numpy(rows.column(experience.GROUP)), by_std=False)
        return whitened(centred) if self.whiten_advantages else centred


@dataclass(frozen=True, kw_only=True)
class DAPOConfig(GroupConfig):
    """Decoupled clip and dynamic sampling policy optimisation (Yu et al., 2025).

    Args:
        clip_epsilon_low: How far a token's ratio may fall below 1.
        clip_epsilon_high: How far it may rise above 1.
        kl_coeff: The weight of the KL from the reference. At 0 there is no reference, and no KL is reported.
        dynamic_sampling: Whether groups of equal rewards are dropped, and the round is refilled from other prompts.
        max_refills: The most extra draws in a round, each as large as the first. Then it goes on with what it has.
        dynamic_sampling_temp: The temperature of refills. By default, that of the first draw.
        overlong_share: Over this last share of max_new_tokens, a penalty on the length grows from 0.
        overlong_penalty: What it is at max_new_tokens.
    """

    clip_epsilon_low: float = 0.2
    clip_epsilon_high: float = 0.28
    kl_coeff: float = 0.0
    dynamic_sampling: bool = True
    max_refills: int = 3
    dynamic_sampling_temp: float | None = None
    overlong_share: float = 0.2
    overlong_penalty: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self, "clip_epsilon_low", "clip_epsilon_high", "overlong_share")
        check_number(self, "overlong_share", high=1)
        check_number(self, "overlong_penalty")
        check_number(self, "max_refills", whole=True)
        check_flags(self, "dynamic_sampling")
        if self.dynamic_sampling_temp is not None:
            check_positive(self, "dynamic_sampling_temp")
            if not (self.dynamic_sampling and self.max_refills):
                refuse(self, "dynamic_sampling_temp", "None when there are no refills")
        if not self.dynamic_sampling and self.max_refills not in (0, DAPOConfig.max_refills):
            refuse(self, "max_refills", "left out when dynamic_sampling is off")

    def _surrogate(self) -> Surrogate:
        clip = self.clip_epsilon_low, self.clip_epsilon_high
        return Surrogate(clip=clip, kl_coeff=self.kl_coeff, mean_over="tokens")

    def _advantages(self, rewards: Floats, rows: pa.RecordBatch) -> Floats:
        room = 1 - experience.completion_lengths(rows) / self.max_new_tokens
        return super()._advantages(
            rewards - self.overlong_penalty * np.maximum(0, 1 - room / self.overlong_share), rows
        )


@dataclass(frozen=True, kw_only=True)
class GSPOConfig(GroupConfig):
    """Group sequence policy optimisation (Zheng et al., 2025): one ratio for a whole completion.

    Args:
        clip_epsilon_low: How far a completion's ratio may fall below 1.
        clip_epsilon_high: How far it may rise above 1.
        kl_coeff: The weight of the KL from the reference. At 0 there is no reference, and no KL is reported.
        sampling_temperature: If given, it sets temperature.
    """

    clip_epsilon_low: float = 3e-4
    clip_epsilon_high: float = 4e-4
    kl_coeff: float = 0.0
    sampling_temperature: float | None = None

    def __post_init__(self) -> None:
        if self.sampling_temperature is not None:
            check_positive(self, "sampling_temperature")
            if self.temperature not in (GSPOConfig.temperature, self.sampling_temperature):
                refuse(self, "sampling_temperature", "left out when temperature is given")
            object.__setattr__(self, "temperature", self.sampling_temperature)
        super().__post_init__()
        check_positive(self, "clip_epsilon_low", "clip_epsilon_high")

    def _surrogate(self) -> Surrogate:
        clip = self.clip_epsilon_low, self.clip_epsilon_high
        return Surrogate(clip=clip, kl_coeff=self.kl_coeff, sequence_ratio=True)


Config = TypeVar("Config", bound=GroupConfig)


class GroupTrainer(OnlineTrainer[Config]):
    def _objective(self) -> PolicyGradient:
        return PolicyGradient(self.model, surrogate=self.config._surrogate(), **self._for_objective())

    def _round(self) -> tuple[int, int]:
        return self.config.group_size, self.config.num_iterations

    def _prepare(self, objective: PolicyGradient, rows: pa.RecordBatch, is_reused: bool) -> pa.RecordBatch:
        advantages = self.config._advantages(to_numpy(rows.column(experience.REWARD)), rows)
        rows = experience.with_per_token(rows, advantages=advantages.repeat(experience.completion_lengths(rows)))
        if self.config.mask_truncated:
            rows = rows.filter(pa.array(~to_numpy(rows.column(experience.TRUNCATED))))
        return objective.with_logprobs(rows, is_reused) if len(rows) else rows


class GRPOTrainer(GroupTrainer[GRPOConfig]):
    """Samples completions of each row's `prompt_ids`, and favours those that `reward` rates above their group.

    Every trainer that samples takes these keywords, and those of `SFTTrainingPipeline`.

    Args:
        reward: A function of `completion` and the data's columns, by name; one of our reward classes; or a list of
            these, which is their sum.
        reference: The model that the KL is measured from. By default, this one as it starts.
        rollouts: A `Rollouts` that samples in the place of this process.
    """

    config_type = GRPOConfig


class DrGRPOTrainer(GroupTrainer[DrGRPOConfig]):
    """GRPO without its biases towards long wrong completions, and towards very easy and very hard prompts."""

    config_type = DrGRPOConfig


class GSPOTrainer(GroupTrainer[GSPOConfig]):
    """GRPO that clips whole completions."""

    config_type = GSPOConfig


class DAPOTrainer(GroupTrainer[DAPOConfig]):
    """GRPO in which every token weighs the same, and prompts that teach nothing make way for others."""

    config_type = DAPOConfig

    def _refills(self, feed: Feed) -> Refills | None:
        if not (config := self.config).dynamic_sampling:
            return None
        spare = Feed(feed.order, feed.layout)
        spare.position = Position(epoch=1)  # The same prompts, shuffled in another way.
        return Refills(spare, config.max_refills, config.dynamic_sampling_temp or config.temperature)
