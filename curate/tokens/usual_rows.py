"""The token columns of usual conversations, preferences and prompts. `chat_rows.py` takes the rest, one by one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from curate.buffers import lists, offsets_of, to_arrow, to_numpy
from curate.chat.names import MESSAGE_COLUMNS
from curate.chat.plain import ASSISTANT, Mask, Turns
from curate.ledger import Ledger
from curate.schema import is_text
from curate.tokens.chat_rows import KINDS
from curate.tokens.encoder import Ids

if TYPE_CHECKING:
    from curate.tokens.chat_columns import ChatColumns

Numbers = NDArray[np.int64]


def usual_kinds(batch: pa.RecordBatch) -> Iterator[tuple[tuple[str, ...], Mask, list[Turns]]]:
    """For each kind, the rows that have its columns and no others that would matter."""
    names = [name for name in (*MESSAGE_COLUMNS, "tools") if name in batch.schema.names]
    # Many sets have the first request again, as text, beside the messages.
    names = [name for name in names if name != "prompt" or not is_text(batch.schema.field(name).type)]
    valid = {name: to_numpy(batch.column(name).is_valid()) for name in names}
    for kind in KINDS:
        if set(kind) <= set(valid) and (rows := np.all([v == (n in kind) for n, v in valid.items()], axis=0)).any():
            parts = [turns for name in kind if (turns := Turns.of(batch.column(name))) is not None]
            if len(parts) == len(kind):
                yield kind, rows, parts


@dataclass(frozen=True)
class UsualRows:
    encoder: "ChatColumns"
    max_length: int | None
    truncate: bool
    ledger: Ledger

    def tokenize(
        self, batch: pa.RecordBatch, kind: tuple[str, ...], rows: Mask, parts: list[Turns]
    ) -> tuple[Mask, Mask, dict[str, pa.Array]]:
        """The rows that are dealt with, those of them that are kept, and their columns."""
        if kind == ("messages",):
            return self._conversations(batch, rows, *parts)
        if kind != ("prompt",):
            return self._replies(batch, rows, kind[1:], *parts)
        done, ids, _, _ = self.encoder.encode(parts[0], rows, prompt=True)
        lengths = np.diff(ids.offsets)
        kept = done & ~self._dropped(batch, done, lengths, can_be_cut=False)  # Its end is the cue to reply.
        return done, kept, {"prompt_ids": _column(ids, kept, ids.offsets[:-1], lengths)}

    def _cut(self, lengths: Numbers) -> Numbers:
        return lengths if self.max_length is None else np.minimum(lengths, self.max_length)

    def _dropped(self, batch: pa.RecordBatch, rows: Mask, lengths: Numbers, can_be_cut: bool = True) -> Mask:
        long = rows & (self._cut(lengths) < lengths)
        if self.truncate and can_be_cut:
            self.ledger.count("truncated", long.sum())
            return np.zeros_like(long)
        if long.any():
            self.ledger.measure("token_count", lengths[long], high=self.max_length, reason="too_long")
            self.ledger.record(
                batch, np.flatnonzero(long), "too_long", tokens=lengths[long], max_length=self.max_length
            )
        return long

    def _conversations(self, batch: pa.RecordBatch, rows: Mask, turns: Turns) -> tuple[Mask, Mask, dict[str, pa.Array]]:
        done, ids, spans, span_offsets = self.encoder.encode(turns, rows)
        starts, lengths = ids.offsets[:-1], np.diff(ids.offsets)
        # A token that straddles two turns is in both.
        bounds = np.maximum.accumulate(np.concatenate([[0], spans.ravel(), [len(ids.values)]]))
        mask = np.repeat(np.arange(len(bounds) - 1) % 2 == 1, np.diff(bounds))
        parents = np.repeat(np.arange(len(rows)), np.diff(span_offsets))
        ends = np.minimum(spans[:, 1], (starts + self._cut(lengths))[parents])
        done &= np.bincount(parents[ends > np.maximum(spans[:, 0], starts[parents] + 1)], minlength=len(rows)) > 0
        kept = done & ~self._dropped(batch, done, lengths)
        masks = _column(ids._replace(values=mask.view(np.uint8)), kept, starts, self._cut(lengths))
        columns = {"input_ids": _column(ids, kept, starts, self._cut(lengths))}
        return done, kept, columns | {"loss_mask": lists(to_numpy(masks.values).view(bool), to_numpy(masks.offsets))}

    def _replies(
        self, batch: pa.RecordBatch, rows: Mask, names: tuple[str, ...], opening: Turns, *replies: Turns
    ) -> tuple[Mask, Mask, dict[str, pa.Array]]:
        from curate_kernels.cpu.spelling import shared_lengths  # Late, as `curate_train` imports without Numba.

        rows = rows & (opening.lengths > 0)
        for reply in replies:
            rows &= (reply.lengths > 0) & (np.append(reply.roles, 0)[reply.offsets[:-1]] == ASSISTANT)
        encoded = [self.encoder.encode(opening.followed_by(reply), rows) for reply in replies]
        done = np.all([each.done for each in encoded], axis=0)
        first, last = encoded[0].ids, encoded[-1].ids
        # Cutting the ids of the whole keeps a token that spans the seam as the model will meet it.
        shared = shared_lengths(*first, *last)
        start, earlier = shared.copy(), opening.in_each_row(opening.roles == ASSISTANT)
        for _, ids, spans, span_offsets in encoded:
            start[done] = np.minimum(
                start[done], spans[(span_offsets[:-1] + earlier)[done], 0] - ids.offsets[:-1][done]
            )
        lengths = np.array([np.diff(each.ids.offsets) for each in encoded])
        done &= self._cut(lengths.min(axis=0)) > start
        if len(replies) == 2:
            done &= self._cut(lengths.max(axis=0)) > shared
        kept = done & ~self._dropped(batch, done, lengths.max(axis=0))
        columns = {"prompt_ids": _column(first, kept, first.offsets[:-1], start)}
        for name, each, length in zip(names, encoded, lengths, strict=True):
            columns[f"{name}_ids"] = _column(each.ids, kept, each.ids.offsets[:-1] + start, self._cut(length) - start)
        return done, kept, columns


def _column(ids: Ids, rows: Mask, starts: Numbers, lengths: Numbers) -> pa.Array:
    if lengths[rows].sum() == len(ids.values):
        return lists(to_arrow(ids.values), offsets_of(lengths[rows]))
    return lists(*ids.cut(starts[rows], lengths[rows]))
