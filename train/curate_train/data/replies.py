"""Replies to prompts as tensors: the rows of preference data, and of rollouts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from curate.buffers import offsets_of
from curate.errors import SettingError
from curate.schema import user_columns
from curate_train.data.sequences import Lists, lists_of, origins_of, wrong_row

PROMPT, COMPLETION = "prompt_ids", "completion_ids"
PAIR = ("chosen_ids", "rejected_ids")


def token_lists(rows: pa.RecordBatch, name: str) -> Lists:
    """A column in which every row has at least one id."""
    found = lists_of(rows, name)
    if found is None or not found.present.all():
        raise wrong_row(
            rows,
            np.ones(1, bool) if found is None else ~found.present,
            f"this row has no {name}. The columns are: {', '.join(user_columns(rows.schema)) or 'none'}. Tokenize "
            f"makes it from `{name.removesuffix('_ids')}`, which InstructionDataFormatter gives rows of that kind.",
        )
    if not found.lengths.all():
        raise wrong_row(rows, found.lengths == 0, f"{name} is empty.")
    return found


def row_origins(rows: pa.RecordBatch) -> list[str]:
    origins: list[str] = origins_of(rows, np.ones(len(rows), np.int64)).to_pylist()
    return origins


def spans(starts: Tensor, lengths: Tensor) -> Tensor:
    """The indices of each span, end to end."""
    return torch.arange(int(lengths.sum())) + (starts - lengths.cumsum(0) + lengths).repeat_interleave(lengths)


@dataclass(frozen=True, eq=False)
class Replies:
    """Each reply after a copy of its prompt, end to end. The forward pass finds the copies, and computes one."""

    input_ids: Tensor
    prompt_lengths: Tensor
    reply_lengths: Tensor
    origins: Sequence[str]

    @classmethod
    def from_rows(cls, rows: pa.RecordBatch, columns: Sequence[str], max_length: int | None = None) -> Self:
        """A row's replies stand together, in the order of `columns`."""
        parts = [token_lists(rows, name) for name in (PROMPT, *columns)]
        pool = torch.from_numpy(np.concatenate([part.values.astype(np.int64) for part in parts]))
        lengths = np.stack([part.lengths for part in parts]).astype(np.int64)
        starts = offsets_of(lengths.ravel())[:-1].reshape(lengths.shape)
        order = [each for reply in range(1, len(parts)) for each in (0, reply)]
        begins, sizes = (torch.tensor(each[order].T).reshape(-1, 2) for each in (starts, lengths))
        origins = [origin for origin in row_origins(rows) for _ in columns]
        replies = cls(pool[spans(begins.flatten(), sizes.flatten())], sizes[:, 0], sizes[:, 1], origins)
        if max_length is not None and (longest := max(replies.lengths)) > max_length:
            raise SettingError(
                f"{origins[replies.lengths.index(longest)]}: this prompt and its reply have {longest:,} tokens, and "
                f"the limit is {max_length:,}. Curate with Tokenize(max_length={max_length}), or raise max_seq_length."
            )
        return replies

    def __len__(self) -> int:
        return len(self.origins)

    @cached_property
    def lengths(self) -> list[int]:
        return (self.prompt_lengths + self.reply_lengths).tolist()

    @cached_property
    def starts(self) -> Tensor:
        return torch.tensor([0, *self.lengths]).cumsum(0)[:-1]

    @cached_property
    def targets(self) -> Tensor:
        """Where the replies' tokens are."""
        return spans(self.starts + self.prompt_lengths, self.reply_lengths)

    @cached_property
    def owners(self) -> Tensor:
        """For each of the targets, the number of its reply."""
        return torch.repeat_interleave(self.reply_lengths)

    def totals(self, per_token: Tensor) -> Tensor:
        """One sum for each reply."""
        return per_token.new_zeros(len(self)).index_add(0, self.owners.to(per_token.device), per_token)

    def sequences(self) -> tuple[Tensor, ...]:
        return tuple(self.input_ids.split(self.lengths))
