"""Hands our messages to a template in the form that it expects."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from curate.chat.drops import Fatal
from curate.chat.messages import Message, Unusable
from curate.tokens.sandbox import compile_template

Tools = Sequence[Mapping[str, Any]] | None


class _Dialect(NamedTuple):
    arguments_as_text: bool
    no_content: str | None


def example_call(name: str, value: str) -> Message:
    function = {"name": name, "arguments": json.dumps({"query": value})}
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call00001", "type": "function", "function": function}],
    }


def example_result(content: str) -> Message:
    return {"role": "tool", "content": content, "tool_call_id": "call00001"}


class Renderer:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self._render = compile_template(source)
        self.source, self.variables = source, {"documents": None, **variables}

    def __call__(self, messages: Sequence[Message], tools: Tools = None, prompt: bool = False) -> str:
        """With `prompt`, the text ends with the cue for the assistant's next turn."""
        return self._run([self._adapted(message) for message in messages], tools, prompt)

    def ignores(self, tools: Tools, messages: Sequence[Message], text: str, prompt: bool = False) -> bool:
        """Whether there are tools, and `text` would be the same without them. It can depend on the messages."""
        try:
            return bool(tools) and self(messages, None, prompt) == text
        except Unusable:
            return False

    def _run(self, messages: list[Message], tools: Tools, prompt: bool) -> str:
        try:
            return self._render(
                {**self.variables, "messages": messages, "tools": tools, "add_generation_prompt": prompt}
            )
        except Fatal:
            raise
        except Exception as error:  # A template can raise anything that Python can.
            raise Unusable("template_refused", f"{type(error).__name__}: {error!s:.300}") from error

    def _adapted(self, message: Message) -> Message:
        if "reasoning_content" in message:
            message = {"thinking": message["reasoning_content"], **message}
        if not message.get("tool_calls"):
            return message
        if self._dialect is None:
            raise Unusable("template_refused", "the template leaves tool calls out, so the turn would be empty")
        return _in_dialect(message, self._dialect)

    @cached_property
    def _dialect(self) -> _Dialect | None:
        """Most templates take arguments as an object and empty content as "". DeepSeek's need text and None."""
        for dialect in map(_Dialect._make, product((False, True), ("", None))):
            call = _in_dialect(example_call("look_up", "zebras"), dialect)
            try:
                if "zebras" in self._run([{"role": "user", "content": "Hello"}, call], None, False):
                    return dialect
            except Unusable:
                continue
        return None


def _in_dialect(message: Message, dialect: _Dialect) -> Message:
    calls = message["tool_calls"]
    if not dialect.arguments_as_text:
        functions = [call["function"] | {"arguments": json.loads(call["function"]["arguments"])} for call in calls]
        calls = [call | {"function": function} for call, function in zip(calls, functions, strict=True)]
    return message | {"content": message["content"] or dialect.no_content, "tool_calls": calls}
