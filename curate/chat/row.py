"""One row's values, as the shapes ask for them."""

import re
from typing import Any

from curate.chat.messages import Message, Unusable, is_transcript, keyed, parsed, read_messages, text_of
from curate.chat.names import LABEL, MESSAGE_COLUMNS, clean
from curate.redaction import quoted

# Also run by Arrow, so in the syntax that RE2 shares.
MESSAGES_AS_TEXT = (
    r"""(?is)^[ \t\r\n]*(?:\[[ \t\r\n]*)?\{.*?["'] *(?:role|from) *["'] *: *["'] *(?:user|human|assistant|gpt|system)"""
)
_VERDICTS = dict.fromkeys(("true", "1", "1.0", "good", "desirable"), True)
_VERDICTS |= dict.fromkeys(("false", "0", "0.0", "bad", "undesirable"), False)
_NOT_A_CLASS = re.compile(r"[-+.\d]*|nan|none|null")


def _is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else isinstance(value, list) and not value


class Row:
    """A row's values, and which of them have been used."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = {name: value for name, value in values.items() if value is not None}
        self.nulls = values.keys() - self.values.keys()
        self.used: set[str] = set()
        self.images: list[str] = []

    def name_among(self, *names: str) -> str | None:
        """The first that is not used yet. A blank value hides no other."""
        free = [name for name in names if name in self.values and name not in self.used]
        return min(free, key=lambda name: _is_blank(self.values[name]), default=None)

    def take(self, *names: str) -> Any:
        if (name := self.name_among(*names)) is None:
            return None
        self.used.add(name)
        self.used.update(other for other in names if _is_blank(self.values.get(other)))
        return self.values[name]

    def take_turns(self, *names: str) -> Any:
        """Like `take`, with JSON text parsed where a column may hold messages. An `output` may be about them."""
        name, value = self.name_among(*names), self.take(*names)
        may_hold = name is not None and name.removesuffix("_response") in MESSAGE_COLUMNS
        if may_hold and isinstance(value, str) and re.match(MESSAGES_AS_TEXT, value):
            found = parsed(value, f"the conversation in {name!r}")
            return found if holds_messages(found) else value
        return value

    def turns(self, value: Any, role: str) -> list[Message]:
        """Messages as they are; plain text as one message."""
        if holds_messages(value):
            return read_messages(value, self.images)
        return [{"role": role, "content": text_of(value, self.images)}]

    def verdict(self, expected: bool) -> bool | None:
        """Whether the reply is a good one, or None if the row does not say. If `expected`, it must."""
        name = self.name_among(*LABEL) or next((name for name in LABEL if expected and name in self.nulls), None)
        if name is None:
            return None
        value = self.values.get(name)
        if (word := clean(str(value))) in _VERDICTS:
            self.used.add(name)
            return _VERDICTS[word]
        if name == "label" and (isinstance(value, list | dict) or not _NOT_A_CLASS.fullmatch(word)):
            return None
        shown = "null" if value is None else quoted(value)
        raise Unusable(
            "bad_label",
            f"{name} is {shown}, neither true nor false. If it is no verdict, pass columns={{{name!r}: None}}",
        )


def holds_messages(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, dict) and not {"role", "from"}.isdisjoint(keyed(item)) for item in items)


def has_assistant_cue(value: Any) -> bool:
    """A Human/Assistant transcript that awaits its reply. Other text that opens with "Human:" is only text."""
    return is_transcript(value) and value.rstrip().endswith("\n\nAssistant:")
