"""A batch of prompts in a model's KV cache, which goes on by one token a row."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from curate.errors import SettingError


class Decoder:
    """`logits` are each row's, for its next token."""

    def __init__(self, model: nn.Module, prompts: Sequence[Tensor]) -> None:
        self.model = model
        ones = [torch.ones_like(prompt) for prompt in prompts]
        ids, self.mask = (pad_sequence(list(each), True, padding_side="left") for each in (prompts, ones))
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)
        output = model(
            input_ids=ids, attention_mask=self.mask, position_ids=positions, use_cache=True, logits_to_keep=1
        )
        # transformers has renamed it.
        name = next((name for name in ("cache", "past_key_values") if name in output), None)
        if name is None:
            raise SettingError("This model keeps no KV cache. Give the trainer rollouts= of your own.")
        self._cache_name, self.cache = name, output[name]
        self.logits: Tensor = output.logits[:, -1]

    def advance(self, tokens: Tensor, rows: Tensor | None) -> Tensor:
        """The logits after `tokens`. `rows` says which of the last rows each one follows, unless each has its own."""
        if rows is not None:
            self.cache.reorder_cache(rows)
            self.mask = self.mask[rows]
        self.mask = nn.functional.pad(self.mask, (0, 1), value=1)
        self.logits = self.call(tokens[:, None], self.mask, self.mask.sum(1, keepdim=True) - 1)
        return self.logits

    def call(self, ids: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
        cache = {self._cache_name: self.cache}
        output = self.model(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=True, **cache)
        self.cache = output[self._cache_name]
        logits: Tensor = output.logits[:, -1]
        return logits
