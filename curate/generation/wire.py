"""OpenAI's chat completions format, as servers really speak it."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from curate.chat.messages import Unusable, parsed, read_messages
from curate.generation.requests import Answer, Prompt, Reply, Sampling

_SENT_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id")
_CUT_OFF = ("length", "max_tokens", "model_length")
_BROKEN_OFF = ("error", "abort", "aborted", "cancelled", "insufficient_system_resource")
_ABOUT_THE_ROW = {
    "too_long": r"context[ _](length|size|window)|too long|too large|too many tokens|maximum .{0,20}length",
    "content_filter": r"content[ _](filter|policy|management)|moderation|flagged",
}


class Malformed(Exception):
    """The body is no chat completion."""


def body_of(model: str, prompt: Prompt, sampling: Sampling, seed: int) -> dict[str, Any]:
    messages = [{name: message[name] for name in _SENT_FIELDS if name in message} for message in prompt.messages]
    sampled = {"temperature": sampling.temperature, "top_p": sampling.top_p, "seed": seed}
    return {"model": model, "messages": messages, "tools": prompt.tools, **sampled}


def read_answer(data: bytes, max_new_tokens: int) -> Answer:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError):
        raise Malformed("it is not JSON") from None
    choices = body.get("choices") if isinstance(body, dict) else None
    if not isinstance(choices, list) or not choices or not all(isinstance(choice, dict) for choice in choices):
        raise Malformed("it has no choices")
    usage = body["usage"] if isinstance(body.get("usage"), dict) else {}
    prompt, written = usage.get("prompt_tokens"), usage.get("completion_tokens")
    is_counted = type(prompt) is int and type(written) is int
    is_full = is_counted and written >= max_new_tokens * len(choices)  # type: ignore[operator]
    answer: Answer = {"replies": [_reply(choice, is_full) for choice in choices]}
    if is_counted:
        answer["prompt_tokens"], answer["completion_tokens"] = usage["prompt_tokens"], usage["completion_tokens"]
    return answer


def _reply(choice: dict[str, Any], is_full: bool) -> Reply:
    given, finish = choice.get("message"), choice.get("finish_reason")
    if finish == "content_filter":
        return {"reason": "content_filter", "problem": "the server's filter ended the reply"}
    if finish in _BROKEN_OFF:
        raise Malformed("the server broke off the reply")
    if not isinstance(given, dict):
        raise Malformed("a choice has no message")
    if given.get("refusal"):
        return {"reason": "refused", "problem": "the model declined to reply"}
    truncated = finish in _CUT_OFF or (finish is None and is_full)
    try:
        [message] = read_messages([parsed(json.dumps({**given, "role": "assistant"}), "the reply")], [])
    except Unusable as error:
        return {"reason": "malformed_reply", "problem": f"{error}{', and it was cut off' * truncated}"}
    return {"message": message, "truncated": truncated}


def error_text(data: bytes) -> str:
    """On one line. Only the message and code where there are such: some servers quote the whole request after them."""
    found: Any = data.decode(errors="replace")
    with suppress(ValueError, RecursionError):
        found = json.loads(data)
    for name in ("error", "detail"):
        found = found.get(name) or found if isinstance(found, dict) else found
    if isinstance(found, dict) and found.get("message"):
        found = f"{found['message']} ({found['code']})" if isinstance(found.get("code"), str) else found["message"]
    return " ".join(str(found).encode(errors="replace").decode().split())


def reason_of(status: int, text: str) -> str:
    found = (reason for reason, words in _ABOUT_THE_ROW.items() if re.search(words, text, re.IGNORECASE))
    return "too_long" if status == 413 else next(found, "refused")


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that the server asks for. A date counts from the server's own, since the clocks may differ."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    if (until := _date(headers.get("retry-after"))) is None:
        return None
    return max(0, (until - (_date(headers.get("date")) or datetime.now(UTC))).total_seconds())


def _date(text: str | None) -> datetime | None:
    try:
        date = parsedate_to_datetime(text or "")
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)
