"""The column of a teacher's stored targets: writing it, and reading it for a loss.

It has an item for each token, which is the teacher's prediction of that token. That of a token that is no target has
no ids. `rest` is the log-probability of all the tokens that are not among the ids.
"""

from bisect import bisect_right
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from curate.buffers import list_parts, lists, offsets_of, to_arrow, to_numpy
from curate.errors import SchemaError, SettingError
from curate.schema import TEACHER_TARGETS, is_list
from curate_train.data.batches import PaddingFreeBatch
from curate_train.data.sequences import IDS, wrong_row
from curate_train.losses.distillation import LOG_ZERO

_FIELDS = ("ids", "logprobs", "rest", "temperature")
_ITEM = pa.struct(zip(_FIELDS, (pa.list_(pa.int32()), pa.list_(pa.float16()), pa.float16(), pa.float32()), strict=True))
_AGAIN = "Run TeacherTargets after whatever changes the tokens or their mask."


class TopTargets(NamedTuple):
    """For each target, K `ids` and K + 1 `logprobs`: theirs, and that of the rest."""

    ids: Tensor
    logprobs: Tensor


def top_targets(logits: Tensor, top_k: int, temperature: float, known: int | None) -> TopTargets:
    """Ids from `known` on stand for no token, and a student may lack them, so they count among the rest."""
    logprobs = (logits / temperature).log_softmax(-1)
    top, ids = logprobs[:, :known].topk(top_k)
    rest = logprobs.scatter_(1, ids, -torch.inf).logsumexp(1, keepdim=True)
    return TopTargets(ids.int(), torch.cat([top, rest], 1).clamp(min=LOG_ZERO).half())


def to_column(top: TopTargets, is_target: NDArray[np.bool_], offsets: NDArray[Any], temperature: float) -> pa.Array:
    ids, logprobs = top.ids.numpy(), top.logprobs.numpy()
    bounds, rest = offsets_of(is_target * ids.shape[1]), np.zeros(len(is_target), np.float16)
    rest[is_target] = logprobs[:, -1]
    parts = [lists(ids.ravel(), bounds), lists(logprobs[:, :-1].ravel(), bounds), to_arrow(rest)]
    temperatures = to_arrow(np.full(len(rest), temperature, np.float32))
    return lists(pa.StructArray.from_arrays([*parts, temperatures], _FIELDS), offsets)


def from_rows(rows: pa.RecordBatch, batch: PaddingFreeBatch, temperature: float, vocabulary: int) -> TopTargets:
    """Those of the targets of `batch`, which was made from the rows."""
    is_target = batch.loss_mask[0].numpy()
    places = np.flatnonzero(is_target)

    def origin(wrong: Any) -> str:
        return batch.origins[bisect_right(list(accumulate(batch.seq_lens)), int(places[wrong.argmax()]))]

    items = _items(rows, len(is_target)).filter(to_arrow(is_target))
    (ids, offsets), (logprobs, their_offsets) = (list_parts(items.field(name)) for name in _FIELDS[:2])
    sizes = np.diff(offsets)
    if (lacking := (sizes == 0) | (sizes != np.diff(their_offsets))).any():
        raise SchemaError(f"{origin(lacking)}: a target has no prediction in {TEACHER_TARGETS}. {_AGAIN}")
    stored = to_numpy(items.field("temperature"))
    if (other := stored != np.float32(temperature)).any():
        raise SettingError(
            f"{origin(other)}: the teacher's targets were stored at temperature {stored[other.argmax()]:g}, and this "
            f"run has temperature={temperature:g}. The rest's mass cannot be converted: use that temperature, or store "
            "them again."
        )
    if (uneven := sizes != sizes[0]).any():
        raise SchemaError(
            f"{origin(uneven)}: has the teacher's top {sizes[uneven.argmax()]}, and other rows its top {sizes[0]}. "
            "Store all with one top_k."
        )
    table = to_numpy(ids).reshape(len(items), -1).astype(np.int64)
    if (outside := ((table < 0) | (table >= vocabulary)).any(1)).any():
        raise SettingError(
            f"{origin(outside)}: the teacher's targets have ids outside the student's vocabulary of {vocabulary:,}. "
            "Teacher and student need the same vocabulary."
        )
    values = np.column_stack([to_numpy(logprobs).reshape(table.shape), to_numpy(items.field("rest"))])
    return TopTargets(torch.from_numpy(table), torch.from_numpy(values).float())


def _items(rows: pa.RecordBatch, tokens: int) -> pa.Array:
    column = rows.column(TEACHER_TARGETS)
    if column.null_count:
        raise wrong_row(rows, to_numpy(column.is_null()), f"this row has no {TEACHER_TARGETS}. Store them for all.")
    kind = column.type.value_type if is_list(column.type) else None
    if kind is None or not pa.types.is_struct(kind) or sorted(kind.names) != sorted(_FIELDS):
        raise wrong_row(rows, np.ones(1, bool), f"{TEACHER_TARGETS} is not what TeacherTargets writes: {column.type}.")
    items, offsets = list_parts(column)
    uneven = np.diff(offsets) != np.diff(list_parts(rows.column(IDS))[1])
    if uneven.any() or len(items) != tokens:
        raise wrong_row(rows, uneven, f"{TEACHER_TARGETS} needs an item for each token, and no padding. {_AGAIN}")
    if items.type == _ITEM:
        return items
    # A trip through JSON or Python widens the numbers.
    return pa.StructArray.from_arrays([items.field(each.name).cast(each.type) for each in _ITEM], _FIELDS)
