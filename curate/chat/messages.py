"""One conversation, from any spelling of messages to ours."""

import json
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from curate.chat.names import clean
from curate.redaction import quoted

Message = dict[str, Any]

IMAGE = "<image>"
TRANSCRIPT_START = r"^[ \r\n]*Human:"
_SPEAKER = re.compile(r"(?:\A[ \r\n]*|\n\n)(Human|Assistant): ?")
_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model", "ai", "function_call"),
    "tool": ("tool", "function", "observation", "function_response", "ipython"),
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_PART_KEYS = frozenset({"type", "text", "refusal", "annotations", "cache_control", "image_url", "image", "url", "path"})
SPEAKERS = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}


class Unusable(Exception):
    """A row must be dropped. The ledger gets the reason, and either a sentence or measurements."""

    def __init__(self, reason: str, problem: str = "", **measured: int) -> None:
        super().__init__(problem)
        self.reason = reason
        self.detail: dict[str, str | int] = {**measured} or {"problem": problem.encode(errors="replace").decode()}


def keyed(fields: Mapping[Any, Any]) -> dict[str, Any]:
    """Without nulls, and without spaces or capitals in the keys. Of two spellings the clean one wins."""
    found = {clean(str(key)): value for key, value in fields.items() if value is not None}
    return found | {key: fields[key] for key in found if fields.get(key) is not None}


def first(fields: Mapping[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def parsed(value: Any, what: str) -> Any:
    """CSV files, and many others, hold nested values as JSON text."""
    try:
        if isinstance(value, str):
            value, escapes = json.loads(value), "\\ud" in value.lower()
            if escapes:  # Half of a surrogate pair parses, but cannot be stored.
                json.dumps(value, ensure_ascii=False).encode()
        return value
    except (ValueError, RecursionError) as error:
        raise Unusable("malformed", f"{what} is not valid JSON: {error}") from None


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and re.match(TRANSCRIPT_START, value) is not None


def text_of(content: Any, images: list[str]) -> str:
    """Content as one string. Each image leaves a placeholder in it, and its address in `images`."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, int | float) and not isinstance(content, bool):
        return str(content)
    if not isinstance(content, list):
        raise Unusable("malformed", f"expected text or a list of content parts, found {quoted(content)}")
    if any(isinstance(a, str) and isinstance(b, str) for a, b in pairwise(content)):
        raise Unusable("unsupported_content", f"several strings may be lines or alternatives: {quoted(content)}")
    return "".join(_part(part, images) for part in content)


def _part(part: Any, images: list[str]) -> str:
    if isinstance(part, str):
        return part
    part = keyed(part) if isinstance(part, dict) else part
    kind = clean(str(part.get("type") or "text")) if isinstance(part, dict) else None
    if kind in _TEXT_PARTS and isinstance(first(part, "text", "refusal"), str):
        return str(first(part, "text", "refusal"))
    if kind in _IMAGE_PARTS:
        address = first(part, "image_url", "image", "url", "path")
        address = keyed(address).get("url") if isinstance(address, dict) else address
        if isinstance(address, str):  # Otherwise the picture is in the row's own `images`.
            images.append(address)
        return IMAGE
    raise Unusable("unsupported_content", f"a content part is neither text nor an image: {quoted(part)}")


def read_messages(value: Any, images: list[str]) -> list[Message]:
    """From a list of messages, one message, their JSON text, or a Human/Assistant transcript."""
    if is_transcript(value):
        pieces = _SPEAKER.split(value)
        turns = zip(pieces[1::2], pieces[2::2], strict=True)
        return [{"role": SPEAKERS[speaker.lower()], "content": text} for speaker, text in turns]
    value = parsed(value, "the conversation")
    return [_message(item, images) for item in (value if isinstance(value, list) else [value])]


def _message(item: Any, images: list[str]) -> Message:
    plain = isinstance(item, dict) and len(item) == 2 and isinstance(item.get("content"), str)
    if plain and item.get("role") in ("user", "assistant", "system"):
        return dict(item)
    item = keyed(item) if isinstance(item, dict) else item
    speaker = first(item, "role", "from") if isinstance(item, dict) else None
    if not isinstance(speaker, str):
        raise Unusable("malformed", f"expected a message with a role, found {quoted(item)}")
    role = SPEAKERS.get(clean(speaker))
    if role is None:
        raise Unusable("unknown_role", f"{quoted(speaker)} is not a system, user, assistant or tool role")
    content, calls = first(item, "content", "value", "text", "refusal"), item.get("tool_calls") or None
    if clean(speaker) == "function_call":
        content, calls = None, content
    if role == "tool" and not isinstance(content, str | None) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {"role": role, "content": text_of(content, images)}
    optional = {name: item.get(name) for name in ("name", "tool_call_id")}
    optional["reasoning_content"] = first(item, "reasoning_content", "thinking", "reasoning")
    message |= {name: text_of(value, images) for name, value in optional.items() if value is not None}
    if calls := parsed(calls or item.get("function_call") or None, "a tool call"):
        if role != "assistant":
            raise Unusable("role_order", f"a {role} message calls a tool")
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if role == "assistant" and item.get("weight") == 0:
        message["weight"] = 0
    return message


def _is_parts(content: Any) -> bool:
    """A tool's own records, such as search results, may have a `text` too."""
    if not isinstance(content, list) or not content or not all(isinstance(part, dict) for part in content):
        return False
    return all(
        clean(str(part.get("type"))) in _TEXT_PARTS + _IMAGE_PARTS and part.keys() <= _PART_KEYS
        for part in map(keyed, content)
    )


def _call(call: Any) -> dict[str, Any]:
    call = keyed(call) if isinstance(call, dict) else call
    function = call.get("function") or call if isinstance(call, dict) else None
    function = keyed(function) if isinstance(function, dict) else function
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise Unusable("malformed", f"a tool call has no name: {quoted(call)}")
    given = first(function, "arguments", "parameters") or {}
    if not isinstance(parsed(given, f"the arguments of {function['name']}"), dict):
        raise Unusable("malformed", f"the arguments of {function['name']} are not a JSON object")
    arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    number = None if call.get("id") is None else str(call["id"])
    return {"id": number, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def link_calls(messages: list[Message]) -> None:
    """Give every call an id, and every result the id of its call. Templates look them up."""
    waiting: list[str] = []
    count = 0
    for message in messages:
        if calls := message.get("tool_calls"):
            for call in calls:
                count += 1
                call["id"] = call["id"] or f"call{count:05}"  # Mistral's templates insist on nine letters or digits.
            waiting = [call["id"] for call in calls]
        elif message["role"] == "tool" and waiting and message.setdefault("tool_call_id", waiting[0]) in waiting:
            waiting.remove(message["tool_call_id"])


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Tool definitions, each in OpenAI's wrapping."""
    tools = parsed(value or None, "the list of tools")
    if not tools:
        return None
    tools = tools if isinstance(tools, list) else [tools]
    tools = [parsed(tool, "a tool") for tool in tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise Unusable("malformed", f"expected tool definitions, found {quoted(value)}")
    return [
        tool if "function" in tool or "name" not in tool else {"type": "function", "function": tool} for tool in tools
    ]


def check_turns(messages: list[Message], alternate: bool) -> None:
    previous: Message = {"role": "system"}
    for number, message in enumerate(messages, 1):
        role, calls = message["role"], "tool_calls" in message
        if role in ("user", "assistant") and not calls and not message["content"].strip():
            raise Unusable("empty_message", f"message {number}, the {role}'s, is empty")
        if role == "tool" and previous["role"] != "tool" and "tool_calls" not in previous:
            raise Unusable("role_order", f"message {number} is a tool's result, but follows no call")
        if role == "system":
            continue
        # An assistant may say what it is about to do, and then call a tool.
        if alternate and role == previous["role"] != "tool" and not calls:
            raise Unusable("role_order", f"message {number} is the {role}'s second in a row")
        if alternate and role == "assistant" and previous["role"] == "system":
            raise Unusable("role_order", f"message {number} is the assistant's, before any of the user's")
        previous = message
