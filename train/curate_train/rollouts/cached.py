"""Sampling in the training process, with a KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from curate.errors import SettingError
from curate.models.attention import varying_lengths
from curate.settings import check_number
from curate_train.rollouts.interface import Completion, RolloutPrompt, Sampling


@dataclass(frozen=True)
class CachedRollouts:
    """The trainers' own `Rollouts`: sampling in the training process, with a KV cache.

    A prompt is computed once for its group, and a row leaves the batch when it stops.

    Args:
        batch_size: The most completions that are sampled at once, unless one group has more.
    """

    batch_size: int = 256

    def __post_init__(self) -> None:
        check_number(self, "batch_size", low=1, whole=True)

    def generate(
        self, model: nn.Module, prompts: Sequence[RolloutPrompt], sampling: Sampling
    ) -> list[list[Completion]]:
        """A group of completions for each prompt, drawn from that prompt's seed."""
        count = max(1, self.batch_size // sampling.group_size)
        batches = (prompts[first : first + count] for first in range(0, len(prompts), count))
        return [group for batch in batches for group in self._sample(model, batch, sampling)]

    @torch.no_grad()
    @varying_lengths()
    def _sample(self, model: nn.Module, prompts: Sequence[RolloutPrompt], sampling: Sampling) -> list[list[Completion]]:
        device, size, limit = next(model.parameters()).device, sampling.group_size, sampling.max_new_tokens
        rows = [torch.tensor(prompt.ids, device=device) for prompt in prompts]
        ids, mask = (pad_sequence(each, True, padding_side="left") for each in (rows, [*map(torch.ones_like, rows)]))
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        output = model(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=True, logits_to_keep=1)
        # transformers has renamed it.
        cache_name = next((name for name in ("cache", "past_key_values") if name in output), None)
        if cache_name is None:
            raise SettingError("This model keeps no KV cache. Give the trainer rollouts= of your own.")
        draws = np.concatenate([np.random.default_rng(prompt.seed).random((size, limit)) for prompt in prompts])
        chances, stops = torch.tensor(draws, device=device), torch.tensor(sampling.stop_ids, device=device)
        written = torch.full((len(draws), limit), -1, device=device)
        live = torch.arange(len(draws), device=device)
        sources, logits = live // size, output.logits[live // size, -1]
        for place in range(limit):
            written[live, place] = tokens = _draw(logits, chances[live, place], sampling)
            going = ~torch.isin(tokens, stops)
            live, sources = live[going], sources[going]
            if not len(live) or place == limit - 1:
                break
            if not place or len(live) < len(going):
                output[cache_name].reorder_cache(sources)
            mask = nn.functional.pad(mask[sources], (0, 1), value=1)
            output = model(
                input_ids=tokens[going, None],
                attention_mask=mask,
                position_ids=mask.sum(1, keepdim=True) - 1,
                use_cache=True,
                **{cache_name: output[cache_name]},
            )
            sources, logits = torch.arange(len(live), device=device), output.logits[:, -1]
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
