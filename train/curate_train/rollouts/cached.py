"""Sampling in the training process, with a KV cache."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from curate.models.attention import varying_lengths
from curate.settings import check_number
from curate_train.rollouts.decoder import Decoder
from curate_train.rollouts.interface import Completion, RolloutPrompt, Sampling
from curate_train.rollouts.replaying import CannotReplay, ReplayingDecoder, suits

_unrecordable: WeakSet[nn.Module] = WeakSet()


@dataclass(frozen=True)
class CachedRollouts:
    """The trainers' own `Rollouts`: sampling in the training process, with a KV cache.

    A prompt is computed once for its group, and a row leaves the batch when it stops.

    Args:
        batch_size: The most completions that are sampled at once, unless one group has more.
        cuda_graphs: On a GPU, record a token's step once and replay it, where the model allows that.
    """

    batch_size: int = 256
    cuda_graphs: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        check_number(self, "batch_size", low=1, whole=True)

    def generate(
        self, model: nn.Module, prompts: Sequence[RolloutPrompt], sampling: Sampling
    ) -> list[list[Completion]]:
        """A group of completions for each prompt, drawn from that prompt's seed."""
        count = max(1, self.batch_size // sampling.group_size)
        batches = (prompts[first : first + count] for first in range(0, len(prompts), count))
        return [group for batch in batches for group in self._sample(model, batch, sampling)]

    def _sample(self, model: nn.Module, prompts: Sequence[RolloutPrompt], sampling: Sampling) -> list[list[Completion]]:
        if self.cuda_graphs and model not in _unrecordable:
            try:
                return _decode(model, prompts, sampling, replays=True)
            except CannotReplay as cause:
                _unrecordable.add(model)
                logging.getLogger("curate").warning(
                    f"This model's step cannot be recorded as a CUDA graph ({cause!s:.200}), so it samples more "
                    "slowly. rollouts=CachedRollouts(cuda_graphs=False) silences this."
                )
        return _decode(model, prompts, sampling, replays=False)


@torch.no_grad()
@varying_lengths()
def _decode(
    model: nn.Module, prompts: Sequence[RolloutPrompt], sampling: Sampling, replays: bool
) -> list[list[Completion]]:
    device, size, limit = next(model.parameters()).device, sampling.group_size, sampling.max_new_tokens
    plain = Decoder(model, [torch.tensor(prompt.ids, device=device) for prompt in prompts])
    decoder = ReplayingDecoder(plain, limit - 1) if replays and suits(plain, limit - 1) else plain
    draws = np.concatenate([np.random.default_rng(prompt.seed).random((size, limit)) for prompt in prompts])
    chances, stops = torch.tensor(draws, device=device), torch.tensor(sampling.stop_ids, device=device)
    written = torch.full((len(draws), limit), -1, device=device)
    live = torch.arange(len(draws), device=device)
    logits = plain.logits[live // size]
    for place in range(limit):
        written[live, place] = tokens = _draw(logits, chances[live, place], sampling)
        going = (~torch.isin(tokens, stops)).nonzero()[:, 0]
        if not len(going) or place == limit - 1:
            break
        rows = going // size if not place else going if len(going) < len(live) else None
        live, logits = live[going], decoder.advance(tokens[going], rows)
    kept = [[token for token in row if token >= 0] for row in written.tolist()]
    done = [Completion(row, row[-1] not in sampling.stop_ids) for row in kept]
    return [done[first : first + size] for first in range(0, len(done), size)]


def _draw(logits: Tensor, chances: Tensor, sampling: Sampling) -> Tensor:
    """By each row's own number in [0, 1), so that its token does not depend on the other rows."""
    odds = (logits.float() / sampling.temperature).softmax(-1)
    if sampling.top_p < 1:
        ranked, order = odds.sort(descending=True)
        odds = odds.scatter(1, order, ranked * (ranked.cumsum(1) - ranked < sampling.top_p))
    bounds = odds.cumsum(1, dtype=torch.float64)
    return torch.searchsorted(bounds, chances[:, None] * bounds[:, -1:], right=True)[:, 0]
