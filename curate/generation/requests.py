"""What is asked of a teacher, local or remote, and what it gives back."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, NotRequired, Protocol, TypedDict

import pyarrow as pa

from curate.chat.drops import Fatal
from curate.chat.messages import Message, Unusable, check_turns, link_calls, read_messages, read_tools
from curate.chat.names import CONTEXT, SYSTEM
from curate.chat.row import Row
from curate.chat.shapes import Shaper
from curate.errors import SchemaError
from curate.memo import Memo
from curate.redaction import quoted
from curate.schema import is_json, is_list, is_text, require_columns, user_columns

# In order of precedence.
PROMPT_COLUMNS = ("messages", "prompt", "instruction", "text", "question")


class Prompt(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int


class Request(NamedTuple):
    """`key` hashes all that shapes the replies, and nothing else: not the row's place, nor how many are wanted."""

    key: str
    prompt: Prompt
    origin: str

    def seed(self, number: int) -> int:
        """For this prompt's reply of that number. It fits a signed 32-bit integer, as some servers need."""
        return int.from_bytes(hashlib.sha256(f"{self.key} {number}".encode()).digest()[:4]) >> 1


class Reply(TypedDict, total=False):
    """Either a message, or the reason that there is none."""

    message: Message
    truncated: bool
    reason: str
    problem: str


class Answer(TypedDict):
    """The outcome of one request, as the memo stores it. After a `final` one, the prompt is not asked again."""

    replies: list[Reply]
    prompt_tokens: NotRequired[int]
    completion_tokens: NotRequired[int]
    final: NotRequired[bool]


class Teacher(Protocol):
    @property
    def identity(self) -> Any:
        """JSON data on what shapes its replies."""

    def answer(self, requests: Sequence[Request], count: int, memo: Memo) -> list[list[Answer]]:
        """Enough answers to each request for `count` replies. Only those that the memo lacks are made."""


def key_of(teacher: Any, sampling: Sampling, prompt: Prompt) -> str:
    # Templates print tools as they stand, so the order of their keys counts.
    parts = [teacher, asdict(sampling), prompt.messages, json.dumps(prompt.tools, default=str)]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:40]


def refusal(reason: str, problem: str) -> Answer:
    return {"replies": [{"reason": reason, "problem": problem}], "prompt_tokens": 0, "final": True}


def missing(answers: Sequence[Any], count: int) -> range:
    """The numbers of the replies that are still to be made."""
    ended = any(answer.get("final") for answer in answers)
    return range(count if ended else sum(len(answer["replies"]) for answer in answers), count)


def first_answers(answers: Sequence[Answer], count: int) -> Iterator[Answer]:
    """The memo has more if an earlier run wanted more."""
    for answer in answers:
        if count > 0:
            yield {**answer, "replies": answer["replies"][:count]}
        count -= len(answer["replies"])


def check_prompts(owner: object, schema: pa.Schema, column: str | None) -> None:
    if column is not None:
        require_columns(owner, schema, [column])
    name = column or next((name for name in PROMPT_COLUMNS if name in schema.names), None)
    if name is None:
        raise SchemaError(
            f"Generate needs one of the columns {', '.join(PROMPT_COLUMNS)}. Those present are: "
            f"{', '.join(user_columns(schema))}. Put InstructionDataFormatter() before it, or pass column=."
        )
    kind = schema.field(name).type
    if not (is_text(kind) or is_list(kind) or is_json(kind) or pa.types.is_null(kind)):
        raise SchemaError(f"Generate needs text or messages in the column {name!r}, which holds {kind}.")


def _with_context(request: Any, row: dict[str, Any]) -> Any:
    """With the row's context and history, as the formatter joins them for a row that has a reply."""
    given = {name: row[name] for name in (*CONTEXT, "history") if row.get(name) and str(row[name]).strip()}
    if not given:
        return request
    parts = Row({"prompt": request, **given, "response": "None yet"})
    [shaped] = Shaper(None, alternate=False, all_paths=False, mapped=frozenset()).shape(parts)
    messages = shaped["messages"][:-1]
    for name, value in given.items():
        if name not in parts.used and not any(str(value).strip() in message["content"] for message in messages):
            raise Fatal(
                f"Generate would leave {name!r} out of the prompt, which is already messages. Take out any "
                'InstructionDataFormatter before it, or pass column="prompt" if that is what you want.'
            )
    if parts.images:
        raise Unusable("unsupported_content", "the teacher would not see the row's images")
    return messages


def prompt_of(row: dict[str, Any], column: str | None) -> tuple[Prompt, bool]:
    """The row's prompt, and whether a reply was taken off its end."""
    name = column or next((name for name in PROMPT_COLUMNS if row.get(name) is not None), "prompt")
    value, images = row.get(name), list(filter(None, [row.get("images")]))
    if not value or (isinstance(value, str) and not value.strip()):
        raise Unusable("no_prompt", f"{name} is empty")
    if column is None and name not in ("messages", "text"):
        value = _with_context(value, row)
    if isinstance(value, str) and name != "messages":
        value = [{"role": "user", "content": value}]
    messages = read_messages(value, images)
    if images:
        raise Unusable("unsupported_content", "the teacher would not see the row's images")
    length = len(messages)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if all(message["role"] == "system" for message in messages):
        raise Unusable("no_prompt", f"there is nothing to reply to in {quoted(value)}")
    replaced = len(messages) < length
    system = next((text for name in SYSTEM if isinstance(text := row.get(name), str) and text.strip()), None)
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    link_calls(messages)
    check_turns(messages, alternate=False)
    return Prompt(messages, read_tools(row.get("tools"))), replaced
