"""A round's completions as one table, which every rank holds whole, and each rank's share of it."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from curate.buffers import list_parts, lists, offsets_of, take, to_numpy
from curate.schema import LINE, SOURCE
from curate_train.data.replies import COMPLETION, PROMPT
from curate_train.loop import ranks
from curate_train.rollouts.explorer import Group

GROUP, REWARD, TEMPERATURE, TRUNCATED = "group", "reward", "temperature", "truncated"
# Only in a round that has any.
IMAGES = "images"
# These have a number for each token of the completion.
ADVANTAGES, OLD_LOGPROBS, REFERENCE_LOGPROBS = "advantages", "old_logprobs", "reference_logprobs"
OLD_VALUES, RETURNS = "old_values", "returns"
_IDS = pa.list_(pa.int32())
_SCHEMA = pa.schema(
    {GROUP: pa.int64(), PROMPT: _IDS, COMPLETION: _IDS, REWARD: pa.float64(), TEMPERATURE: pa.float64()}
    | {TRUNCATED: pa.bool_(), SOURCE: pa.string(), LINE: pa.int64()}
)


def tabulate(groups: Sequence[Group]) -> pa.RecordBatch:
    """A completion whose reward failed is left out."""
    rows = []
    for number, group in enumerate(groups):
        source, _, line = group.origin.rpartition(":")
        shared = {
            GROUP: number,
            PROMPT: group.prompt.ids,
            TEMPERATURE: group.temperature,
            SOURCE: source,
            LINE: int(line),
        }
        rows += [
            shared | {COMPLETION: completion.ids, REWARD: score.value, TRUNCATED: completion.truncated}
            for completion, score in zip(group.completions, group.scores, strict=True)
            if score.value is not None
        ]
    table = pa.RecordBatch.from_pylist(rows, _SCHEMA)
    if not any(group.prompt.images for group in groups):
        return table
    # A group's files are held once. With them a checkpoint finishes its round on the pictures that it sampled on.
    files = pa.array([group.prompt.images for group in groups], pa.list_(pa.large_binary()))
    return table.append_column(IMAGES, pa.DictionaryArray.from_arrays(table.column(GROUP), files))


def completion_lengths(rows: pa.RecordBatch) -> NDArray[np.int64]:
    return np.diff(list_parts(rows.column(COMPLETION))[1])


def per_token(rows: pa.RecordBatch, name: str) -> Tensor:
    return torch.tensor(to_numpy(rows.column(name).flatten()))


def with_per_token(rows: pa.RecordBatch, **columns: NDArray[np.float64]) -> pa.RecordBatch:
    offsets = offsets_of(completion_lengths(rows))
    for name, values in columns.items():
        rows = rows.append_column(name, lists(values.astype(np.float32), offsets))
    return rows


def share(rows: pa.RecordBatch, batch_size: int, groups: NDArray[np.int64] | None = None) -> list[pa.RecordBatch]:
    """This rank's micro-batches of those groups, or of all. Joined in the order of the ranks, they are in order."""
    numbers = to_numpy(rows.column(GROUP))
    own = np.array_split(np.unique(numbers) if groups is None else np.sort(groups), ranks.world_size())[ranks.rank()]
    batches = (own[first : first + batch_size] for first in range(0, len(own), batch_size))
    return [take(rows, np.flatnonzero(np.isin(numbers, batch))) for batch in batches]


def to_tensor(rows: pa.RecordBatch) -> Tensor:
    """For a checkpoint."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_batch(rows)
    return torch.frombuffer(bytearray(sink.getvalue()), dtype=torch.uint8)


def from_tensor(data: Tensor) -> pa.RecordBatch:
    return pa.ipc.open_stream(data.numpy().tobytes()).read_next_batch()
