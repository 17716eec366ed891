"""Conversations to ids, with the place of each of the assistant's turns in them."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from curate.chat.messages import Message, Unusable
from curate.errors import SettingError
from curate.tokens.align import Span, token_spans
from curate.tokens.quoting import NONCE, any_of
from curate.tokens.renderer import Tools
from curate.tokens.template import ChatTemplate
from curate.tokens.tokenizer import Tokenizer
from curate.tokens.turns import TurnFinder

if TYPE_CHECKING:
    from curate.tokens.chat_columns import ChatColumns

# The assistant writes these itself, and templates look for them in its messages.
_REASONING_TAGS = frozenset({"<think>", "</think>", "[THINK]", "[/THINK]"})
_QUOTE = re.compile(NONCE + r"q(\d+)x")


class Rendered(NamedTuple):
    text: str
    turns: dict[int, Span]
    quotes: bool  # If so, the text is for the tokenizer's twin.
    lacks_tools: bool  # It has tool definitions that the template left out.


class Encoded(NamedTuple):
    ids: NDArray[np.int32]
    turns: dict[int, Span]


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer, self._template, self._renderer = tokenizer, template, template._renderer
        self._finder = TurnFinder(self._renderer)
        self._controls = sorted(tokenizer.special | self._delimiters())
        self._numbers = {token: number for number, token in enumerate(self._controls)}
        self._control = re.compile(any_of(self._controls))

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatEncoder, (self._tokenizer, self._template)

    @cached_property
    def columns(self) -> "ChatColumns":
        from curate.tokens.chat_columns import ChatColumns  # It needs Numba, and training does not.

        return ChatColumns(self._tokenizer.encoder, self._renderer, self._controls)

    def _delimiters(self) -> set[str]:
        """Added tokens that mark turns. Some tokenizers, such as DeepSeek's, do not call them special."""
        turns = [{"role": role, "content": "."} for role in ("system", "user", "assistant", "user", "assistant")]
        for messages in (turns, turns[1:], turns[:3], turns[1:3]):
            try:
                text, _ = self._finder.find(messages, None)
            except Unusable as error:
                problem = error
                continue
            found = re.findall(any_of(self._tokenizer.added), text)
            return {token for token in found if token.startswith(("<", "["))} - _REASONING_TAGS
        raise SettingError(
            f"With {self._tokenizer.name}, the chat template fails on one question and its answer: {problem}"
        )

    def render(self, messages: list[Message], tools: Tools, prompt: bool = False) -> Rendered:
        """A whole conversation, or with `prompt` one that awaits the assistant's next turn."""
        quotes = self._quotes(messages) or self._quotes(tools)
        if quotes:
            messages = [self._hidden(message, message["role"] == "assistant") for message in messages]
            tools = self._hidden(tools, False)
        text, turns = (self._renderer(messages, tools, True), {}) if prompt else self._finder.find(messages, tools)
        lacks_tools = self._renderer.ignores(tools, messages, text, prompt)
        if not quotes:
            return Rendered(text, turns, False, lacks_tools)
        twin = self._tokenizer.twin(frozenset(self._controls))

        def final(part: str) -> str:
            return _QUOTE.sub(lambda match: self._controls[int(match[1])], twin.with_aliases(part))

        turns = {place: (len(final(text[:start])), len(final(text[:end]))) for place, (start, end) in turns.items()}
        return Rendered(final(text), turns, True, lacks_tools)

    def _quotes(self, value: Any) -> bool:
        if isinstance(value, str):
            return self._control.search(value) is not None
        if isinstance(value, dict):
            return any(map(self._quotes, value.values())) or any(map(self._control.search, value))
        return isinstance(value, list) and any(map(self._quotes, value))

    def _hidden(self, value: Any, reasons: bool) -> Any:
        """With a stand-in for each control token, so that those in the rendered text are all the template's."""

        def stand_in(match: re.Match[str]) -> str:
            return match[0] if reasons and match[0] in _REASONING_TAGS else f"{NONCE}q{self._numbers[match[0]]}x"

        if isinstance(value, str):
            return self._control.sub(stand_in, value)
        if isinstance(value, dict):
            return {self._hidden(key, reasons): self._hidden(item, reasons) for key, item in value.items()}
        return [self._hidden(item, reasons) for item in value] if isinstance(value, list) else value

    def encode(self, conversations: Sequence[Rendered]) -> list[Encoded]:
        results: dict[int, Encoded] = {}
        for quotes in {conversation.quotes for conversation in conversations}:
            group = {place: item for place, item in enumerate(conversations) if item.quotes == quotes}
            twin = self._tokenizer.twin(frozenset(self._controls)) if quotes else None
            encoder = (twin or self._tokenizer).encoder
            texts = [item.text for item in group.values()]
            ids = encoder.encode(texts)
            spans = token_spans(encoder, texts, ids, [list(item.turns.values()) for item in group.values()])
            ids = twin.original(ids) if twin else ids
            for row, (place, item) in enumerate(group.items()):
                results[place] = Encoded(ids.row(row), dict(zip(item.turns, spans[row], strict=True)))
        return [results[place] for place in range(len(conversations))]
