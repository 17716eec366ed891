"""A model that gives a whole sequence one number or several: any sequence classifier of transformers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from curate.errors import InputError, SettingError
from curate_train.forward.packed import PackedModel
from curate_train.models.parts import is_classifier, transformer_of


def head_outputs(head: nn.Module, states: Tensor) -> Tensor:
    """In the head's own format, whatever the autocast: in BF16, a score near 1 would have steps of 0.004."""
    weight = max(head.parameters(), key=lambda each: each.requires_grad)
    with torch.autocast(states.device.type, enabled=False):
        outputs: Tensor = head(states.to(weight.dtype))
    return outputs.float()


class Scorer:
    """Use it within `active()`. A causal model runs on packs, and an encoder on padded rows."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.transformer = model, transformer_of(model)
        if not is_classifier(model):
            raise SettingError(
                f"{type(self.transformer).__name__} has no head that scores a sequence. RewardModelTrainer "
                "trains one, and load_reward_model(name) loads one."
            )
        self.config = self.transformer.config.get_text_config()
        self.outputs: int = self.transformer.config.num_labels
        self._packed = PackedModel(model, needs_logits=False) if hasattr(self.transformer, "score") else None

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def max_positions(self) -> int | None:
        if self._packed is not None:
            return self._packed.max_positions
        # RoBERTa's positions begin after its padding id.
        skipped = getattr(getattr(self.transformer.base_model, "embeddings", None), "padding_idx", -1) + 1
        limit: int | None = getattr(self.config, "max_position_embeddings", None)
        return limit and limit - skipped

    def active(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._packed is None else self._packed.active()

    def scores(self, input_ids: Tensor, lengths: Sequence[int], origins: Sequence[str]) -> Tensor:
        """[sequences, outputs], as the model's own forward pass gives them for each sequence alone."""
        if self._packed is None:
            return self._padded_scores(input_ids, lengths, origins)
        self._packed.check_ids(input_ids, lengths, origins)
        return head_outputs(
            self.transformer.score, self._packed.states(input_ids, lengths, self._ends(input_ids, lengths))
        )

    def _ends(self, input_ids: Tensor, lengths: Sequence[int]) -> Tensor:
        """transformers reads the last token that is not the padding token, even where that also ends a turn."""
        sizes, padding = torch.tensor(lengths), self.config.pad_token_id
        if padding is None:
            return sizes.cumsum(0) - 1
        places = torch.arange(len(input_ids)) * (input_ids != padding)
        return (sizes.cumsum(0) - sizes).scatter_reduce(0, torch.repeat_interleave(sizes), places, "amax")

    def _padded_scores(self, input_ids: Tensor, lengths: Sequence[int], origins: Sequence[str]) -> Tensor:
        if (limit := self.max_positions) and (longest := max(lengths)) > limit:
            raise InputError(
                f"{origins[lengths.index(longest)]}: {longest:,} tokens, and the model has only {limit:,} positions. "
                f"Use Tokenize(max_length={limit})."
            )
        rows = pad_sequence(list(input_ids.split(list(lengths))), True, self.config.pad_token_id or 0)
        real = torch.arange(rows.shape[1]) < torch.tensor(lengths)[:, None]
        logits: Tensor = self.model(input_ids=rows.to(self.device), attention_mask=real.to(self.device).long()).logits
        return logits.float()
