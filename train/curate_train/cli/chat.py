"""`curate-train chat`. Prompts are encoded as training data is, so that a quoted control token stays text."""

import re
import sys
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import click
import torch
from torch import Tensor
from transformers import TextStreamer

from curate.chat.messages import Unusable, read_messages
from curate.cli.terminal import printable
from curate.errors import InputError, SettingError
from curate.models.attention import varying_lengths
from curate.settings import check_number, refuse
from curate.tokens import load_tokenizer
from curate.tokens.chat_encoder import ChatEncoder
from curate.tokens.template import ChatTemplate
from curate_train.cli.output import model_in
from curate_train.cli.train import hide_bars_in_logs
from curate_train.models.loading import load_model
from curate_train.models.tokenizer import end_of_turn
from curate_train.steering.template import asking_for, attributes_in

# Layout, and the joiners that Persian, Indic scripts and emoji are spelt with.
_HARMLESS = "\n\t\u200c\u200d"


@dataclass(frozen=True, kw_only=True)
class ChatSettings:
    system: str | None
    attributes: tuple[str, ...]
    temperature: float
    max_new_tokens: int
    seed: int | None
    device: str

    def __post_init__(self) -> None:
        check_number(self, "temperature", high=100)
        check_number(self, "max_new_tokens", low=1, whole=True)
        check_number(self, "seed", high=2**64 - 1, whole=True, optional=True)
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            refuse(self, "device", '"auto", "cpu", "cuda" or "cuda:N"')


def _levels(flags: tuple[str, ...]) -> dict[str, float]:
    try:
        return {name: float(level) for name, _, level in (flag.partition("=") for flag in flags)}
    except ValueError:
        raise SettingError(f"--attribute takes NAME=LEVEL, such as quality=4, not {', '.join(flags)}.") from None


class _Printer(TextStreamer):
    """Prints a reply word by word, and keeps it."""

    def __init__(self, tokenizer: Any, stops: list[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self.text, self.ended, self._stops = "", False, stops

    def put(self, value: Tensor) -> None:
        self.ended = not self.next_tokens_are_prompt and int(value) in self._stops
        if not self.ended:
            super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        safe = (c if c in _HARMLESS or unicodedata.category(c) == "Zs" else printable(c) for c in text)
        click.echo("".join(safe), nl=stream_end)


class Conversation:
    def __init__(self, name: str, settings: ChatSettings) -> None:
        self._model, self._settings = load_model(model_in(name), device=settings.device).eval(), settings
        if (own := self._model.tokenizer) is None:
            raise InputError(f"{name} has no tokenizer. Save one into its folder.")
        tokenizer = load_tokenizer(own)
        if not tokenizer.chat_template:
            raise InputError(f"{name} has no chat template. A model gets one when it is tuned on conversations.")
        source, levels = tokenizer.chat_template, _levels(settings.attributes)
        variables = asking_for(levels, attributes_in(source, name)) if levels else {}
        self._encoder = ChatEncoder(tokenizer, ChatTemplate(source, tokens=tokenizer.tokens, variables=variables))
        stops = self._model.generation_config.eos_token_id
        stops = [*(stops if isinstance(stops, list) else [stops]), own.eos_token_id, end_of_turn(own)]
        self._stops = [number for number in dict.fromkeys(stops) if number is not None]
        self.reset()

    def reset(self) -> None:
        system = self._settings.system
        self._messages = [] if system is None else [{"role": "system", "content": system}]

    @varying_lengths()
    def answer(self, text: str) -> None:
        """Print the reply. A turn that fails or is broken off is not remembered."""
        messages, settings = [*self._messages, {"role": "user", "content": text}], self._settings
        ids = self._encode(messages)
        context = getattr(self._model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
        if (room := context - ids.shape[1]) < 1:
            raise InputError(f"The conversation has {ids.shape[1]:,} tokens, and the model's context {context:,}.")
        printer = _Printer(self._model.tokenizer, self._stops)
        self._model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            streamer=printer,
            max_new_tokens=min(settings.max_new_tokens, room),
            eos_token_id=self._stops,
            pad_token_id=next(iter(self._stops), None),
            num_beams=1,
            do_sample=settings.temperature > 0,
            **({"temperature": settings.temperature} if settings.temperature else {}),
        )
        if not printer.ended:
            limit = "the end of the model's context" if room < settings.max_new_tokens else "--max-new-tokens"
            click.echo(f"[cut off at {limit}]", err=True)
        self._messages = [*messages, {"role": "assistant", "content": printer.text}]

    def _encode(self, messages: list[dict[str, str]]) -> Tensor:
        try:
            rendered = self._encoder.render(read_messages(messages, []), None, prompt=True)
            ids = self._encoder.encode([rendered])[0].ids
        except (Unusable, UnicodeError) as error:
            raise InputError(f"This conversation cannot be put to the model: {error}") from error
        return torch.tensor(ids, dtype=torch.long, device=self._model.device)[None]


def run_chat(name: str, prompt: str | None, settings: ChatSettings) -> None:
    hide_bars_in_logs()
    conversation = Conversation(name, settings)
    if settings.seed is None:
        torch.seed()
    else:
        torch.manual_seed(settings.seed)
    if prompt is None:
        _converse(conversation)
    else:
        conversation.answer(prompt)


def _converse(conversation: Conversation) -> None:
    if typed := sys.stdin.isatty():
        with suppress(ImportError):
            import_module("readline")  # It gives `input` editing and a history.
        click.echo("/reset forgets the conversation, Ctrl-C breaks off a reply, and Ctrl-D ends.", err=True)
    while True:
        try:
            line = input("> " if typed else "")
        except EOFError:
            return
        try:
            if line.strip() == "/reset":
                conversation.reset()
            elif line.strip():
                conversation.answer(line)
        except (InputError, KeyboardInterrupt) as error:
            if not typed:
                raise
            note = f"{printable(str(error))} /reset starts afresh." if isinstance(error, InputError) else "[broken off]"
            click.echo(f"\n{note}", err=True)
