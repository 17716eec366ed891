"""Finds what the assistant writes in a rendered conversation, for any template.

The conversation is rendered a second time with a mark at the end of each message. If removing the marks gives the
true text, they show where each message ends, whatever the template trimmed, moved or left out. A turn then runs from
the end of the generation prompt through the text that closes it. Both are learnt from tiny made-up conversations.
"""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from curate.chat.messages import Message, Unusable
from curate.tokens.align import Span
from curate.tokens.quoting import NONCE
from curate.tokens.renderer import Renderer, Tools, example_call, example_result

# Only digits, which survive a change of case and any quoting.
_STEM = str(int(NONCE[2:], 16))
_MARK = re.compile(_STEM + r"([0-9]{6})")
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_ATOM = re.compile(_TAG + "|.", re.DOTALL)


def _mark(number: int) -> str:
    return f"{_STEM}{number:06}"


_ASK, _ANSWER, _ASK_AGAIN = (
    {"role": role, "content": _mark(number)} for number, role in enumerate(("user", "assistant", "user"))
)
_CALL, _RESULT = example_call("look_up", _mark(1)), example_result(_mark(2))


class _Opening(NamedTuple):
    """What follows the message before a turn: always, and when the model is prompted, which may add `<think>`."""

    certain: str
    prompted: str
    cue: str  # The generation prompt alone.


class _Closing(NamedTuple):
    """The text that ends a turn, and the white space after it that belongs to the turn too."""

    text: str
    space: str


def _shared(expected: str, text: str, start: int = 0) -> str:
    """As much of `expected` as stands at `start`, but no half of a tag."""
    if text.startswith(expected, start):
        return expected
    return expected[: next(a.start() for a in _ATOM.finditer(expected) if not text.startswith(a[0], start + a.start()))]


def _after(text: str, number: int) -> str:
    """From a mark to the next one."""
    if _mark(number) not in text:
        raise Unusable("no_mask", "the template does not print messages as they are")
    return text.partition(_mark(number))[2].partition(_STEM)[0]


def _past_closing(text: str) -> str:
    return re.sub(rf"\A\s*(?:{_TAG})?\s*", "", text)


def _marked(messages: Sequence[Message], numbers: Collection[int]) -> list[Message]:
    """Mark 2n ends the content of message n, and mark 2n + 1 the name in its last call."""
    result = []
    for place, message in enumerate(messages):
        if 2 * place in numbers:
            content = message["content"]
            end = len(content.rstrip())
            message = {**message, "content": content[:end] + _mark(2 * place) + content[end:]}
        if 2 * place + 1 in numbers:
            *calls, last = message["tool_calls"]
            function = last["function"] | {"name": last["function"]["name"] + _mark(2 * place + 1)}
            message = {**message, "tool_calls": [*calls, last | {"function": function}]}
        result.append(message)
    return result


def _unmarked(text: str) -> tuple[str, dict[int, int]]:
    pieces = _MARK.split(text)
    places: dict[int, int] = {}
    length = 0
    for before, number in zip(pieces[::2], pieces[1::2], strict=False):
        length += len(before)
        places.setdefault(int(number), length)
    return "".join(pieces[::2]), places


class TurnFinder:
    own_words = frozenset({_STEM})

    def __init__(self, render: Renderer) -> None:
        self._render = render
        self._openings: dict[str, _Opening | None] = {}
        self._closings: dict[tuple[bool, str], _Closing | None] = {}

    def find(self, messages: Sequence[Message], tools: Tools) -> tuple[str, dict[int, Span]]:
        """The text, and the span in it of each of the assistant's messages, by the message's place."""
        text = self._render(messages, tools)
        marks = self._locate(messages, tools, text)
        spans: dict[int, Span] = {}
        floor = 0
        for place, message in enumerate(messages):
            own = [marks[number] for number in (2 * place, 2 * place + 1) if number in marks]
            if message["role"] != "assistant":
                floor = max([floor, *own])
                continue
            if place - 1 in spans and (opening := self._opening("user")):
                start = spans[place - 1][1] + len(_shared(opening.cue, text, spans[place - 1][1]))
            else:
                start = self._start(messages, place, tools, text, floor, min(own, default=len(text)), marks)
            if text.endswith("<think>\n", 0, start) and text.startswith("\n", start):
                start += 1  # An empty reasoning block. Its two line breaks are one token, which the prompt began.
            following = messages[place + 1]["role"] if place + 1 < len(messages) else None
            # A template may print the turn's words only after the results of its calls.
            limit = min((at for number, at in marks.items() if number > 2 * place + 1), default=len(text))
            floor = max([start, *(at for at in own if at <= limit)])
            end = self._end(text, floor, limit, "tool_calls" in message, following)
            spans[place] = start, end
        return text, spans

    @cached_property
    def ambiguous_openings(self) -> set[str]:
        """A reply that starts with one of these may repeat the end of the generation prompt, which moves its start."""
        opening = self._opening("user")
        return set(opening.prompted[len(opening.certain) :].lstrip()[:1] if opening else "")

    def _locate(self, messages: Sequence[Message], tools: Tools, text: str) -> dict[int, int]:
        numbers = {2 * n for n, message in enumerate(messages) if message["content"] or message["role"] == "tool"}
        numbers |= {2 * n + 1 for n, message in enumerate(messages) if "tool_calls" in message}
        marks = self._try(messages, tools, text, numbers)
        if marks is None:  # Some mark changed what the template does. Do without those.
            wanted, numbers, marks = sorted(numbers), set(), {}
            for number in wanted:
                if (found := self._try(messages, tools, text, numbers | {number})) is not None:
                    numbers, marks = numbers | {number}, found
        for number in sorted(numbers - marks.keys()):
            message = messages[number // 2]
            # Many templates have no place for a system prompt, or for words beside a call. That spoils no target.
            if message["role"] != "system" and (number % 2 or "tool_calls" not in message):
                problem = f"the template leaves out the end of message {number // 2 + 1}, the {message['role']}'s"
                raise Unusable("template_refused", problem)
        return marks

    def _try(self, messages: Sequence[Message], tools: Tools, text: str, numbers: set[int]) -> dict[int, int] | None:
        try:
            plain, marks = _unmarked(self._render(_marked(messages, numbers), tools))
        except Unusable:
            return None
        return marks if plain == text else None

    def _start(
        self,
        messages: Sequence[Message],
        place: int,
        tools: Tools,
        text: str,
        floor: int,
        limit: int,
        marks: dict[int, int],
    ) -> int:
        if all(message["role"] == "system" for message in messages[:place]):
            if (first := self._first_start(messages[:place], tools, text)) is not None and floor <= first <= limit:
                return first
            if not place:
                raise Unusable("no_mask", "cannot tell where the template starts message 1")
        opening = self._opening(messages[place - 1]["role"])
        if opening and 2 * place - 2 in marks and (at := text.find(opening.certain, floor, limit)) >= 0:
            return at + len(_shared(opening.prompted, text, at))
        # The made-up conversation does not fit this one, so ask how the model would be prompted here.
        prompt, known = _unmarked(self._render(_marked(messages[:place], marks), tools, True))
        anchor = max(known.keys() & marks.keys(), key=known.__getitem__, default=None)
        at, expected = (0, prompt) if anchor is None else (marks[anchor], prompt[known[anchor] :])
        start = at + len(_shared(expected, text, at))
        unplaced = messages[place - 1]["content"].strip() if place and 2 * place - 2 not in marks else ""
        if not floor <= start <= limit or (unplaced and unplaced[-20:] in expected[start - at :]):
            raise Unusable("no_mask", f"cannot tell where the template starts message {place + 1}")
        return start

    def _first_start(self, before: Sequence[Message], tools: Tools, text: str) -> int | None:
        """Where an assistant that speaks first starts. A default system prompt may come before its header."""
        try:
            lead, found, _ = self._render([*before, _ANSWER, _ASK_AGAIN], tools).partition(_mark(1))
        except Unusable:
            return None
        if not found or (opening := self._opening("user")) is None:
            return None
        header = opening.cue.removesuffix(opening.prompted[len(opening.certain) :])
        if not header or (at := lead.rfind(header)) < 0:
            return len(lead.rstrip(" ")) if text.startswith(lead.rstrip(" ")) else None
        return at + len(_shared(opening.cue, text, at)) if text.startswith(lead[:at] + header) else None

    def _opening(self, previous: str) -> _Opening | None:
        if previous not in self._openings:
            self._openings[previous] = self._learn_opening(previous)
        return self._openings[previous]

    def _learn_opening(self, previous: str) -> _Opening | None:
        if previous not in ("user", "tool"):
            return None
        before, number = ([_ASK], 0) if previous == "user" else ([_ASK, _CALL, _RESULT], 2)
        answer = {"role": "assistant", "content": _mark(3)}
        try:
            bare, prompted = (_after(self._probe(before, flag), number) for flag in (False, True))
            written = _after(self._probe([*before, answer, _ASK_AGAIN | {"content": _mark(4)}]), number)
        except Unusable:
            return None
        certain = _shared(prompted, written)
        if bare.startswith(certain):  # The generation prompt is missing, or is not how turns are written.
            return _Opening(written.rstrip(" "), written.rstrip(" "), _past_closing(written).rstrip(" "))
        return _Opening(certain, prompted, prompted[len(_shared(bare, prompted)) :])

    def _end(self, text: str, floor: int, limit: int, calls: bool, following: str | None) -> int:
        if following is None and not self._always_prompts:
            return len(text)
        key = calls, "tool" if following == "tool" else "user"
        if key not in self._closings:
            self._closings[key] = self._learn_closing(*key)
        closing = self._closings[key]
        if closing and (at := text.find(closing.text, floor, limit)) >= 0:
            return at + len(closing.text) + len(_shared(closing.space, text, at + len(closing.text)))
        if following == "assistant" and not calls:  # The template joins the two.
            return floor
        raise Unusable("no_mask", "cannot tell where the template ends one of the assistant's turns")

    @cached_property
    def _always_prompts(self) -> bool:
        """Some templates end with the generation prompt whether asked to or not."""
        opening = self._opening("user")
        cue = _past_closing(opening.prompted) if opening else ""
        return bool(cue) and self._final_closing.endswith(cue)

    def _learn_closing(self, calls: bool, following: str) -> _Closing | None:
        turn = _CALL if calls else _ANSWER
        try:
            last = _after(self._probe([_ASK, turn]), 1)
            inner = _after(self._probe([_ASK, turn, _RESULT if following == "tool" else _ASK_AGAIN]), 1)
        except Unusable:
            return None
        own = _shared(last, inner)
        if self._always_prompts and (tag := re.search(rf"(?:{_TAG})\s*", own)):
            own = own[: tag.end()]
        if tag := re.compile(rf"\s*({_TAG})(\s*)").match(inner, len(own)):
            if not self._final_closing.strip():  # As in GLM's: the model stops with the token that opens the next turn.
                return _Closing(tag[1], "")
            if not own.strip():  # As in gpt-oss's: the last turn ends with another token than the others.
                return _Closing(tag[1], tag[2])
        text = own.rstrip()
        if calls and (tags := re.findall(_TAG, text)):  # What comes before depends on the arguments.
            return _Closing(text[text.rindex(tags[-1]) :], own[len(text) :])
        return _Closing(text.lstrip(), own[len(text) :])

    @cached_property
    def _final_closing(self) -> str:
        return _after(self._probe([_ASK, _ANSWER]), 1)

    def _probe(self, messages: list[Message], prompt: bool = False) -> str:
        try:
            return self._render(messages, None, prompt)
        except Unusable:  # It may insist on a system prompt.
            return self._render([{"role": "system", "content": "Help."}, *messages], None, prompt)
