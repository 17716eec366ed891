"""Prompt tuning (Lester et al., 2021): trained embeddings stand before those of every sequence."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from curate.errors import SettingError
from curate.settings import check_enum, refuse
from curate_train.adapters.config import PeftType
from curate_train.adapters.layer import Adapter
from curate_train.adapters.leading import Leader
from curate_train.adapters.virtual import KEY, VirtualTokenConfig
from curate_train.forward.layout import Layout
from curate_train.forward.virtual import Slots
from curate_train.models.parts import transformer_of
from curate_train.models.tokenizer import load_tokenizer, tokenizer_of

_SAMPLED_TOKENS = 256


class PromptTuningInit(StrEnum):
    """How a soft prompt starts: as noise, or as the embeddings of a text."""

    RANDOM = "random"
    TEXT = "text"


@dataclass(frozen=True, kw_only=True)
class PromptTuningConfig(VirtualTokenConfig):
    """A soft prompt.

    Args:
        num_virtual_tokens: Its length.
        prompt_tuning_init: How it starts: as noise of the size of the model's embeddings, or as those of a text.
        prompt_tuning_init_text: That text. It is repeated or cut to the length.
        tokenizer_name_or_path: The tokenizer for it. By default, the model's.
    """

    peft_type = PeftType.PROMPT_TUNING

    prompt_tuning_init: PromptTuningInit | str = PromptTuningInit.RANDOM
    prompt_tuning_init_text: str | None = None
    tokenizer_name_or_path: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_enum(self, "prompt_tuning_init", PromptTuningInit)
        if self.prompt_tuning_init == PromptTuningInit.RANDOM:
            for name in ("prompt_tuning_init_text", "tokenizer_name_or_path"):
                if getattr(self, name) is not None:
                    refuse(self, name, 'None unless prompt_tuning_init is "text"')
        elif not isinstance(self.prompt_tuning_init_text, str) or not self.prompt_tuning_init_text.strip():
            refuse(self, "prompt_tuning_init_text", "the text that the prompt starts as")

    @staticmethod
    def _sizes_in(model: nn.Module) -> dict[str, int]:
        return {"token_dim": transformer_of(model).get_input_embeddings().weight.shape[1]}

    @torch.no_grad()
    def _companion_for(self, model: nn.Module, adapters: Mapping[str, Adapter]) -> "SoftPrompt":
        # Through the module and not from its weight, as some scale what they look up.
        embed, generator = transformer_of(model).get_input_embeddings(), self._generator_for(KEY)
        (vocabulary, width), device = embed.weight.shape, embed.weight.device
        if self.prompt_tuning_init == PromptTuningInit.TEXT:
            return SoftPrompt(embed(torch.tensor(self._text_ids(model, vocabulary), device=device)).float())
        sample = embed(torch.randint(vocabulary, (_SAMPLED_TOKENS,), generator=generator).to(device))
        noise = torch.randn(self.num_virtual_tokens, width, generator=generator)
        return SoftPrompt(noise.to(device) * sample.float().std())

    def _text_ids(self, model: nn.Module, vocabulary: int) -> list[int]:
        source, count = self.tokenizer_name_or_path, self.num_virtual_tokens
        if (tokenizer := tokenizer_of(model) if source is None else load_tokenizer(str(source))) is None:
            raise SettingError(
                f"PromptTuningConfig: {source or 'the model'} has no tokenizer for prompt_tuning_init_text. "
                "Set tokenizer_name_or_path to the name or the folder of one."
            )
        ids: list[int] = tokenizer(self.prompt_tuning_init_text)["input_ids"]
        if not ids or max(ids) >= vocabulary:
            refuse(self, "prompt_tuning_init_text", f"text whose token ids are below the model's {vocabulary:,}")
        if len(ids) > count:
            logging.getLogger("curate").warning(
                f"prompt_tuning_init_text has {len(ids)} tokens, and only the first {count} are used. "
                "Raise num_virtual_tokens to use them all."
            )
        return [ids[place % len(ids)] for place in range(count)]


class SoftPrompt(Leader):
    predicts = True

    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self.embeddings, self.count = nn.Parameter(start), len(start)

    def _stored(self) -> dict[str, Tensor]:
        return {KEY: self.embeddings}

    def lead(self, ids: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
        return pad(ids, (self.count, 0)), layout.behind_run(self.count)

    def run_packed(self, model: Any, inputs: dict[str, Any]) -> Any:
        ids = inputs["input_ids"]
        return self.run_padded(model, inputs, Slots.after(ids.new_zeros(1), self.count, ids.shape[1] - self.count))

    def run_padded(self, model: Any, inputs: dict[str, Any], slots: Slots) -> Any:
        if "inputs_embeds" in inputs:
            return model(**inputs | {"inputs_embeds": slots.write(self.embeddings, inputs["inputs_embeds"])})
        # The model keeps its ids, by which a classifier finds the last token. Only the first look-up is of them.
        waiting = {get_ident()}

        def fill(_: nn.Module, __: Any, looked_up: Tensor) -> Tensor:
            if get_ident() not in waiting:
                return looked_up
            waiting.clear()
            return slots.write(self.embeddings, looked_up)

        with model.get_input_embeddings().register_forward_hook(fill):
            output = model(**inputs)
        if waiting:
            raise SettingError(f"{type(model).__name__} does not call its input embeddings, so it takes no prompt.")
        return output

    def extra_repr(self) -> str:
        return f"tokens={self.count}"
