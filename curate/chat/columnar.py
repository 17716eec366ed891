"""Flat rows and plain messages, formatted without leaving Arrow. A row with anything unusual is left to `shapes.py`."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from curate.buffers import constant, lists, offsets_of, to_arrow, to_numpy
from curate.chat.messages import TRANSCRIPT_START
from curate.chat.names import CONTEXT, DIALOGUE, LABEL, REPLY, REQUEST, SOURCE_COLUMNS
from curate.chat.plain import ASSISTANT, ROLES, SYSTEM, USER, Mask, Turns, is_blank
from curate.chat.row import MESSAGES_AS_TEXT
from curate.schema import is_text

_NOT_PLAIN = f"{TRANSCRIPT_START}|{MESSAGES_AS_TEXT}"


def formatted(batch: pa.RecordBatch, system_prompt: str | None) -> Iterator[tuple[Mask, pa.Array]]:
    """Groups of rows, with their messages. In them, every source column is either used or null."""
    valid = {name: to_numpy(batch.column(name).is_valid()) for name in batch.schema.names if name in SOURCE_COLUMNS}
    if not valid.keys().isdisjoint(LABEL):  # Even a null label has a meaning.
        return
    texts = {name for name in valid if is_text(batch.schema.field(name).type)}
    filled = np.sum(list(valid.values()), axis=0)

    def with_exactly(*names: str) -> Mask:
        return np.array(np.all([filled == len(names), *(valid[name] for name in names)], axis=0))

    for name in DIALOGUE:
        if name in valid and (turns := Turns.of(batch.column(name))) is not None:
            yield _dialogues(turns, with_exactly(name), system_prompt)
    for request in texts.intersection(REQUEST):
        contexts = texts.intersection(CONTEXT) - {request}
        for reply in texts.intersection(REPLY):
            for names in [(request, reply), *((request, reply, context) for context in contexts)]:
                if (rows := with_exactly(*names)).any():
                    yield _flat(batch.select(names), rows, system_prompt)


def _flat(columns: pa.RecordBatch, rows: Mask, system_prompt: str | None) -> tuple[Mask, pa.Array]:
    request, reply, *context = (column.cast(pa.string()) for column in columns.filter(to_arrow(rows)).columns)
    unusual = is_blank(request)
    if context:
        joined = pc.binary_join_element_wise(request, context[0], constant("\n\n", len(request)))
        request = pc.if_else(to_arrow(is_blank(context[0])), request, joined)
    for texts in (request, reply):
        unusual |= is_blank(texts) | to_numpy(pc.match_substring_regex(texts, _NOT_PLAIN))
    good = np.flatnonzero(~unusual)
    rows[rows] = ~unusual
    contents = pa.concat_arrays([request, reply]).take(to_arrow(np.stack([good, good + len(request)], 1).ravel()))
    return rows, _messages(np.tile([USER, ASSISTANT], len(good)), contents, np.full(len(good), 2), system_prompt)


def _dialogues(turns: Turns, rows: Mask, system_prompt: str | None) -> tuple[Mask, pa.Array]:
    rows &= turns.are_usual() & (turns.in_each_row(turns.roles == ASSISTANT) > 0)
    kept = turns.where(rows)
    return rows, _messages(kept.roles, kept.contents, kept.lengths, system_prompt)


def _messages(
    roles: NDArray[np.int64], contents: pa.Array, lengths: NDArray[np.int64], system_prompt: str | None
) -> pa.Array:
    if system_prompt:
        starts = offsets_of(lengths)[:-1]
        lacking = roles[starts] != SYSTEM
        picks = np.insert(np.arange(len(contents)), starts[lacking], len(contents))
        contents = pa.concat_arrays([contents, to_arrow([system_prompt])]).take(to_arrow(picks))
        roles, lengths = np.insert(roles, starts[lacking], SYSTEM), lengths + lacking
    items = pa.StructArray.from_arrays([to_arrow(ROLES).take(to_arrow(roles)), contents], ["role", "content"])
    return lists(items, offsets_of(lengths))
