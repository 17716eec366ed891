"""Asking a tuned model for a reply with given attributes."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from curate.chat.messages import Unusable, link_calls, read_messages, read_tools
from curate.errors import InputError
from curate.models.attention import varying_lengths
from curate.settings import check_number, check_positive
from curate.tokens import load_tokenizer
from curate.tokens.chat_encoder import ChatEncoder
from curate.tokens.template import ChatTemplate
from curate_train.models.parts import evaluating, transformer_of
from curate_train.models.tokenizer import tokenizer_of
from curate_train.rollouts.stops import own_stops
from curate_train.steering.template import asking_for, attributes_in

Prompt = str | Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None


@dataclass(frozen=True)
class Reply:
    """`truncated` if it was cut off at `max_new_tokens` or at the end of the model's context."""

    text: str
    truncated: bool


@dataclass(frozen=True)
class Generation:
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int | None

    def __post_init__(self) -> None:
        check_number(self, "max_new_tokens", low=1, whole=True)
        check_number(self, "temperature", high=100)
        check_positive(self, "top_p")
        check_number(self, "top_p", high=1)
        check_number(self, "seed", high=2**64 - 1, whole=True, optional=True)


class SteerLM:
    """A model that was tuned on the output of SteerLMTokenize. `attributes` are read from its chat template."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self._transformer, self._own = model, transformer_of(model), tokenizer_of(model)
        if self._own is None:
            raise InputError("SteerLM: this model has no tokenizer. Set model.tokenizer, before it is tuned.")
        self._tokenizer = load_tokenizer(self._own)
        self.attributes = attributes_in(self._tokenizer.chat_template, "this model")

    def prompt_ids(
        self, prompt: Prompt, attributes: Mapping[str, float] | None = None, *, tools: Tools = None
    ) -> list[int]:
        """What the model gets for a user's text or a list of messages. A quoted control token stays text."""
        tokenizer, variables = self._tokenizer, asking_for({} if attributes is None else attributes, self.attributes)
        template = ChatTemplate(str(tokenizer.chat_template), tokens=tokenizer.tokens, variables=variables)
        encoder = ChatEncoder(tokenizer, template)
        try:
            messages = read_messages([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt, [])
            if not messages or messages[-1]["role"] not in ("user", "tool"):
                raise Unusable("role_order", "it must end with a message of the user or of a tool")
            link_calls(messages)
            rendered = encoder.render(messages, read_tools(tools), prompt=True)
            if rendered.lacks_tools:
                raise Unusable("template_refused", "the template leaves tool definitions out")
            ids: list[int] = encoder.encode([rendered])[0].ids.tolist()
        except (Unusable, UnicodeError) as error:
            raise InputError(f"This conversation cannot be put to the model: {error}") from error
        return ids

    @varying_lengths()
    def generate(
        self,
        prompt: Prompt,
        attributes: Mapping[str, float] | None = None,
        *,
        tools: Tools = None,
        max_new_tokens: int = 256,
        temperature: float = 0.7,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Reply:
        """A reply to a text or a list of messages, as a pair of its `text` and whether it was `truncated`.

        An attribute that is left out has its default. `temperature=0` always takes the likeliest token.
        """
        Generation(max_new_tokens, temperature, top_p, seed)
        device, stops = next(self.model.parameters()).device, list(own_stops(self.model))
        ids = torch.tensor([self.prompt_ids(prompt, attributes, tools=tools)], device=device)
        context = getattr(self._transformer.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
        if (room := context - ids.shape[1]) < 1:
            raise InputError(f"The conversation has {ids.shape[1]:,} tokens, and the model's context {context:,}.")
        model: Any = self.model
        with evaluating(model), torch.random.fork_rng([device] if device.type == "cuda" else [], seed is not None):
            if seed is not None:
                torch.manual_seed(seed)
            written = model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=min(max_new_tokens, room),
                eos_token_id=stops or None,
                pad_token_id=next(iter(stops), None),
                num_beams=1,
                do_sample=temperature > 0,
                **({"temperature": float(temperature), "top_p": float(top_p), "top_k": 0} if temperature else {}),
            )[0, ids.shape[1] :].tolist()
        ended = written[-1] in stops
        text = self._own.decode(written[: -1 if ended else None], True, clean_up_tokenization_spaces=False)
        return Reply(text, not ended)
