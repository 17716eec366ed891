"""Tokenises rows all at once where that is possible, and then one by one, which must come to the same."""

import random
from unittest import mock

import numpy as np

from curate import Ledger
from curate.tokens.chat_rows import ChatRows
from curate.values import to_batch, to_rows

WORDS = ["Say", "it", "é中", "12", ".", " ", " ", "\n", "\n\n", "\u2003", "<", "A"]
RARE = ["<think>", "</think>", "<|im_end|>", "<tool_response>", "</tool_response>", "/no_think", "\U000f0001", "magic"]


def chats(count, seed=0):
    """Rows of every kind. Most are usual, and some have margins, tags, blanks or roles out of turn."""
    draw = random.Random(seed)

    def message(role):
        words = [draw.choice(RARE if draw.random() < 0.02 else WORDS) for _ in range(draw.randrange(5))]
        content = "".join(words) if draw.random() < 0.2 else f"Say {''.join(words)}."
        return {"role": "user" if draw.random() < 0.02 else role, "content": content}

    def row():
        roles = ["system"] * draw.randrange(2) + ["user", "assistant"] * draw.randrange(2) + ["user"]
        prompt, reply, other = list(map(message, roles)), [message("assistant")], [message("assistant")]
        pair = {"prompt": prompt, "chosen": reply, "rejected": draw.choice([reply, other, other, other])}
        conversations = [{"messages": prompt + reply}] * 4 + [{"messages": prompt}]
        return draw.choice([*conversations, pair, pair, {"prompt": prompt, "completion": reply}, {"prompt": prompt}])

    return [row() for _ in range(count)]


def _outcome(stage, batch):
    ledger = Ledger("test")
    rows = to_rows(stage.process(batch, ledger))
    dropped = sorted(tuple(row.values()) for records in ledger.records for row in records.to_pylist())
    measured = {name: sorted(np.concatenate(each._waiting).tolist()) for name, each in ledger.measures.items()}
    return rows, dropped, ledger.counts, measured


def share_at_once(stage, rows):
    batch = to_batch([{**row, "_source": "rows", "_line": line} for line, row in enumerate(rows)])
    with mock.patch.object(ChatRows, "tokenize", autospec=True, side_effect=ChatRows.tokenize) as by_row:
        found = _outcome(stage, batch)
    with mock.patch("curate.stages.tokenize.usual_kinds", return_value=[]):
        expected = _outcome(stage, batch)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours == theirs
    return 1 - sum(len(call.args[1]) for call in by_row.call_args_list) / len(rows)
