"""Conversations from an Open Assistant message tree."""

import math
from collections.abc import Iterator
from typing import Any

from curate.chat.messages import Unusable, keyed
from curate.chat.names import clean
from curate.redaction import quoted


def is_tree(value: Any) -> bool:
    return isinstance(value, dict) and "replies" in map(clean, value)


def paths(root: dict[str, Any]) -> Iterator[list[dict[str, Any]]]:
    """Every path from the root to an assistant's last word, the best ranked first. Deleted messages end a branch."""
    root = keyed(root)
    if root.get("deleted"):
        return
    onward = (path for reply in _replies(root) for path in paths(reply))
    found = False
    for path in onward:
        found = True
        yield [root, *path]
    if not found and clean(str(root.get("role"))) == "assistant":
        yield [root]


def _replies(node: dict[str, Any]) -> list[dict[str, Any]]:
    replies = node.get("replies") or []
    if not isinstance(replies, list) or not all(isinstance(reply, dict) for reply in replies):
        raise Unusable("malformed", f"expected a list of replies, found {quoted(replies)}")
    replies = list(map(keyed, replies))
    return sorted(replies, key=lambda reply: rank if isinstance(rank := reply.get("rank"), int | float) else math.inf)
