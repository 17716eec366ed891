"""What a trainer asks of whatever samples from its policy. An inference server can stand behind this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from curate.errors import SettingError
from curate_train.models.parts import evaluating


@dataclass(frozen=True)
class RolloutPrompt:
    """A prompt that a trainer wants completions of.

    Args:
        ids: Its tokens.
        seed: Decides its completions.
        row: The data's columns.
        images: The contents of image files, in the order in which `ids` has their tokens.
    """

    ids: Sequence[int]
    seed: int
    row: Mapping[str, Any] = field(default_factory=dict)
    images: tuple[bytes, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a trainer wants its completions drawn.

    Args:
        group_size: Completions of each prompt.
        max_new_tokens: The longest completion.
        temperature: Divides the logits.
        top_p: Only the likeliest tokens that have this much probability are drawn.
        stop_ids: The tokens that end a completion.
    """

    group_size: int = 1
    max_new_tokens: int = 256
    temperature: float = 1.0
    top_p: float = 1.0
    stop_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class Completion:
    """One sampled reply. `ids` end with the token that stopped them, unless they were `truncated` at the limit."""

    ids: Sequence[int]
    truncated: bool


@runtime_checkable
class Rollouts(Protocol):
    """What samples for a trainer, given as `rollouts=`: any object with this method, such as a server's client."""

    def generate(
        self, model: nn.Module, prompts: Sequence[RolloutPrompt], sampling: Sampling
    ) -> Sequence[Sequence[Completion]]:
        """A group for each prompt, from `model` as it is now: a server must take its new weights first.

        The model is in evaluation mode, under the run's autocast and with no gradients.
        """


def sample_groups(
    rollouts: Rollouts, model: nn.Module, prompts: Sequence[RolloutPrompt], sampling: Sampling
) -> Sequence[Sequence[Completion]]:
    with torch.no_grad(), evaluating(model):
        sampled = rollouts.generate(model, prompts, sampling)
    if len(sampled) != len(prompts) or any(_is_unfit(group, sampling) for group in sampled):
        raise SettingError(
            f"{type(rollouts).__name__} must give {sampling.group_size} completions for each prompt, each of 1 to "
            f"{sampling.max_new_tokens} tokens."
        )
    return sampled


def _is_unfit(group: Sequence[Completion], sampling: Sampling) -> bool:
    return len(group) != sampling.group_size or any(not 0 < len(each.ids) <= sampling.max_new_tokens for each in group)
