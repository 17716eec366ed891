"""Tokenised rows as tensors, with no padding."""

import os
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import pyarrow as pa
import torch
from torch import Tensor

from curate.errors import InputError
from curate.schema import LINE, SOURCE
from curate.values import concat
from curate_train.data.sequences import IGNORED, sequences_of
from curate_train.data.splits import slices_of


def _bounds(seq_lens: tuple[int, ...]) -> Tensor:
    return torch.tensor((0, *seq_lens)).cumsum(0)


def _as_batch(rows: Any) -> pa.RecordBatch:
    if isinstance(rows, pa.RecordBatch):
        return rows
    if isinstance(rows, list) and rows and all(isinstance(each, PackedSequence) for each in rows):
        return pa.RecordBatch.from_pylist([_as_row(each) for each in rows])
    if isinstance(rows, str | os.PathLike | Mapping) or not isinstance(rows, Sized):
        raise InputError(
            f"from_rows takes rows in memory, such as a list of dicts, and not a {type(rows).__name__}. For a folder "
            "or a Pipeline, use Loader(data)."
        )
    return concat([read() for read in slices_of(rows)]) if len(rows) else pa.RecordBatch.from_pylist([])


def _as_row(pack: "PackedSequence") -> dict[str, Any]:
    places = [origin.rpartition(":") for origin in pack.origins]
    tokens = {"input_ids": pack.input_ids.tolist(), "loss_mask": pack.loss_mask.tolist(), "seq_lens": pack.seq_lens}
    return tokens | {SOURCE: [source for source, _, _ in places], LINE: [int(line) for _, _, line in places]}


def _positions(seq_lens: tuple[int, ...], device: torch.device) -> Tensor:
    bounds = _bounds(seq_lens)
    return (torch.arange(int(bounds[-1])) - bounds[:-1].repeat_interleave(bounds.diff())).to(device)


@dataclass(frozen=True, eq=False)
class PackedSequence:
    """One pack, as a loader's `packs()` gives it. `PaddingFreeBatch.from_rows` makes a model's inputs of several.

    Args:
        input_ids: The sequences end to end, of the shape [T].
        loss_mask: True where that token is a target.
        seq_lens: The length of each sequence.
        origins: "file:line" for each sequence.
    """

    input_ids: Tensor
    loss_mask: Tensor
    seq_lens: tuple[int, ...]
    origins: tuple[str, ...]

    @property
    def position_ids(self) -> Tensor:
        """[T]. They start again from 0 at each sequence."""
        return _positions(self.seq_lens, self.input_ids.device)

    @classmethod
    def from_rows(cls, rows: Any) -> list[Self]:
        """One for each row of what `SequencePacker` returns: dicts, an Arrow table or batch, or a `datasets.Dataset`.

        A row that was not packed is a pack of one sequence. For an output folder, use `Loader(folder).packs()`.
        """
        rows = _as_batch(rows)
        batches = (PaddingFreeBatch.from_rows(rows.slice(row, 1)) for row in range(len(rows)))
        return [cls(batch.input_ids[0], batch.loss_mask[0], batch.seq_lens, batch.origins) for batch in batches]


@dataclass(frozen=True, eq=False)
class PaddingFreeBatch(Mapping[str, Any]):
    """Sequences end to end, as tensors of the shape [1, T]. A loop over a loader gives these.

    `model(**batch)` keeps the sequences apart in those of transformers' models that take position ids. Give the others,
    such as Bloom, MPT and Mamba, `padded()`.

    Args:
        input_ids: The tokens.
        loss_mask: True where that token is a target, which a sequence's first token never is.
        seq_lens: The length of each sequence.
        origins: "file:line" for each sequence.
    """

    input_ids: Tensor
    loss_mask: Tensor
    seq_lens: tuple[int, ...]
    origins: tuple[str, ...]

    # Mapping's own equality would ask tensors for a truth value.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @classmethod
    def from_rows(cls, rows: Any, max_length: int | None = None) -> Self:
        """From packs or tokenised rows: what `PackedSequence.from_rows` takes, or a list of what it gives.

        A sequence of more than `max_length` tokens is an error.
        """
        ids, targets, lengths, origins = sequences_of(_as_batch(rows), max_length)
        return cls(torch.from_numpy(ids)[None], torch.from_numpy(targets)[None], tuple(lengths.tolist()), origins)

    def _runnable(self) -> Self:
        """This batch, or if it is empty, two tokens with no target: models refuse an empty input."""
        if self.seq_lens:
            return self
        ids, mask = self.input_ids.new_zeros(1, 2), self.loss_mask.new_zeros(1, 2)
        return type(self)(ids, mask, (2,), ("<filler>:0",))

    @cached_property
    def position_ids(self) -> Tensor:
        """[1, T]. They start again from 0 at each sequence."""
        return _positions(self.seq_lens, self.input_ids.device)[None]

    @property
    def labels(self) -> Tensor:
        """The ids, with -100 where a token is no target. They are not shifted, as transformers wants them."""
        return self.input_ids.masked_fill(~self.loss_mask, IGNORED)

    @cached_property
    def cu_seqlens(self) -> Tensor:
        """Where each sequence starts, and then T; int32, as attention kernels want it."""
        return _bounds(self.seq_lens).to(self.input_ids.device, torch.int32)

    @cached_property
    def num_targets(self) -> int:
        """How many tokens the loss counts."""
        return int(self.loss_mask.sum())

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        """A copy with its tensors on `device`."""
        ids, mask = (tensor.to(device, non_blocking=non_blocking) for tensor in (self.input_ids, self.loss_mask))
        moved = replace(self, input_ids=ids, loss_mask=mask)
        vars(moved)["num_targets"] = self.num_targets  # Counting there would wait for the device.
        return moved

    def padded(self, pad_id: int = 0) -> dict[str, Any]:
        """`input_ids`, `attention_mask` and `labels` with a row for each sequence, padded on the right."""
        lengths = self.cu_seqlens.diff()
        real = torch.arange(max(self.seq_lens, default=0), device=lengths.device) < lengths[:, None]

        def spread(values: Tensor, fill: int) -> Tensor:
            return values.new_full(real.shape, fill).masked_scatter(real, values)

        ids, labels = spread(self.input_ids, pad_id), spread(self.labels, IGNORED)
        return {"input_ids": ids, "attention_mask": real.long(), "labels": labels, **self._divisor()}

    def _divisor(self) -> dict[str, int]:
        """transformers' mean over no targets is NaN. Given a count, it divides their sum, and the loss is 0."""
        return {} if self.num_targets else {"num_items_in_batch": 1}

    @cached_property
    def _inputs(self) -> dict[str, Any]:
        # transformers sees a pack only if positions restart and there is neither an attention mask nor a cache.
        tensors = {"input_ids": self.input_ids, "position_ids": self.position_ids, "labels": self.labels}
        return {**tensors, "use_cache": False, **self._divisor()}

    def __getitem__(self, name: str) -> Any:
        return self._inputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._inputs)

    def __len__(self) -> int:
        return len(self._inputs)
