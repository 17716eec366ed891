"""Labelled rows that can be read by number, from tensors or from a torch dataset."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from curate.errors import InputError
from curate_train.transfer.calling import Inputs, call
from curate_train.transfer.store import Numbers

# A tensor, or the names of classes.
Labels = Tensor | list[str] | None
_SAMPLE_ROWS = 32


class Rows(ABC):
    """`lengths` are in tokens. A row that is not text counts as one."""

    lengths: Numbers
    is_ragged = False
    padding: Mapping[str, int] = {}

    def __len__(self) -> int:
        return len(self.lengths)

    @abstractmethod
    def read(self, numbers: Numbers) -> tuple[Inputs, Labels]: ...

    def run(self, model: nn.Module, numbers: Numbers) -> tuple[Any, Labels]:
        """The model's output on these rows, and their labels."""
        inputs, labels = self.read(numbers)
        return call(model, inputs), labels

    def origins(self, numbers: Numbers) -> list[str]:
        return [f"row {number}" for number in numbers.tolist()]

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Tells a checkpoint that it belongs to other rows."""

    def is_random(self) -> bool:
        return False


def digest_of(parts: Iterable[object]) -> str:
    """Of every byte of the tensors, and of the `repr` of anything else."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(f"{part.dtype}{list(part.shape)}".encode())
            digest.update(part.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        else:
            digest.update(f"{part!r}\n".encode())
    return digest.hexdigest()


def separate(item: Any, label_column: str, labelled: bool) -> tuple[dict[str, Any], Any]:
    """The inputs and the label of `(x, …, y)`, `({name: x}, y)` or `{name: x, label_column: y}`."""
    label = None
    if isinstance(item, tuple | list):
        if len(item) > 1:
            *item, label = item
        item = item[0] if len(item) == 1 else item
    if isinstance(item, Mapping):
        inputs = dict(item)
        label = inputs.pop(label_column, label)
    else:
        inputs = {str(place): x for place, x in enumerate(item if isinstance(item, tuple | list) else [item])}
    if labelled and label is None:
        raise InputError(
            f"The data has no labels. Give (inputs, labels), or a dict with the key {label_column!r}, or set "
            "label_column."
        )
    return inputs, label if labelled else None


def as_tensor(values: Any, what: str) -> Tensor:
    """Of a tensor, an array, or a list of these or of numbers."""
    try:
        if isinstance(values, list) and values and isinstance(values[0], Tensor):
            return torch.stack(values).detach()
        return values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.require(values, None, ("C", "W")))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} must be numbers, of one shape in every row ({error}).") from None


def as_labels(values: Any, what: str) -> Labels:
    if not isinstance(values, Tensor) and isinstance(values, Sequence | np.ndarray):
        if all(value is None for value in values):
            return None
        if all(isinstance(value, str) for value in values):
            return [str(value) for value in values]
    return None if values is None else as_tensor(values, what).cpu()


def pick(labels: Labels, numbers: Numbers) -> Labels:
    if isinstance(labels, list):
        return [labels[number] for number in numbers.tolist()]
    return None if labels is None else labels[torch.from_numpy(numbers)]


class TensorRows(Rows):
    def __init__(self, data: Any, label_column: str, labelled: bool) -> None:
        inputs, labels = separate(data, label_column, labelled)
        self._inputs = {name: as_tensor(x, f"The input {name}") for name, x in inputs.items()}
        self._labels = as_labels(labels, "The labels")
        columns = [*self._inputs.values(), *([] if labels is None else [self._labels])]
        counts = [len(each) if getattr(each, "ndim", 1) else 0 for each in ([] if x is None else x for x in columns)]
        if not self._inputs or len(set(counts)) > 1 or not counts[0]:
            raise InputError(
                f"The inputs and labels must have equally many rows, and at least one. They have {counts}."
            )
        self.lengths = np.ones(counts[0], np.int64)

    def read(self, numbers: Numbers) -> tuple[Inputs, Labels]:
        return {name: x[torch.from_numpy(numbers)] for name, x in self._inputs.items()}, pick(self._labels, numbers)

    @cached_property
    def fingerprint(self) -> str:
        return digest_of([list(self._inputs), *self._inputs.values(), self._labels])


class DatasetRows(Rows):
    """Read anew each time, so that random augmentation works."""

    def __init__(self, dataset: Any, label_column: str, labelled: bool) -> None:
        self._dataset, self._label_column, self._labelled = dataset, label_column, labelled
        self.lengths = np.ones(len(dataset), np.int64)
        self._sample = np.linspace(0, len(dataset) - 1, _SAMPLE_ROWS).astype(np.int64)

    def read(self, numbers: Numbers) -> tuple[Inputs, Labels]:
        items = [separate(self._dataset[number], self._label_column, self._labelled) for number in numbers.tolist()]
        where = f"of the dataset's rows {', '.join(map(str, numbers[:8]))}{', …' * (len(numbers) > 8)}"
        names = dict.fromkeys(name for inputs, _ in items for name in inputs)
        batch = {name: as_tensor([x.get(name) for x, _ in items], f"The input {name} {where}") for name in names}
        return batch, as_labels([label for _, label in items], f"The labels {where}")

    def _sampled(self) -> tuple[str, str]:
        # One by one: rows may differ in shape where a batch has one row.
        rows = [self.read(number) for number in self._sample[:, None]]
        return digest_of(x for inputs, _ in rows for x in inputs.values()), digest_of(labels for _, labels in rows)

    @cached_property
    def _steady(self) -> list[str | None]:
        """The sample's inputs and labels, each if two readings agree."""
        with torch.random.fork_rng([]):
            return [one if one == other else None for one, other in zip(self._sampled(), self._sampled(), strict=True)]

    def is_random(self) -> bool:
        return None in self._steady

    @property
    def fingerprint(self) -> str:
        return digest_of([len(self), *self._steady])
