"""From whatever a user calls data to rows."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from curate.errors import InputError
from curate.io.parts import DEFAULT_SPLIT
from curate.schema import LINE, SOURCE
from curate_train.data.plan import Arrangement
from curate_train.data.splits import open_split, split_names
from curate_train.models.tokenizer import check_vocabulary
from curate_train.transfer.config import FineTuneConfiguration
from curate_train.transfer.rows import DatasetRows, Rows, TensorRows, separate
from curate_train.transfer.tokens import CHUNK_ROWS, IDS, TOKEN_COLUMNS, TokenRows

VALIDATION = "validation"


def _is_tensors(data: Any) -> bool:
    if isinstance(data, Mapping):
        return type(data).__name__ != "DatasetDict"
    return isinstance(data, Tensor | np.ndarray | tuple)


def _is_batch(data: Any, labelled: bool) -> bool:
    """A DataLoader gives `[inputs, labels]`. A list of rows is told from that by having no labels, and like shapes."""
    if not isinstance(data, list) or len(data) < 2 or not all(isinstance(each, Tensor) for each in data):
        return False
    return len({each.shape[:1] for each in data}) == 1 and (
        len({each.ndim for each in data}) > 1 or (labelled and len(data) == 2)
    )


def _is_dataset(data: Any) -> bool:
    """A list is one too, unless it holds plain dicts, which are curate's rows."""
    if not isinstance(data, list):
        return isinstance(data, Dataset) and not hasattr(data, "column_names")
    if not data or not isinstance(data[0], Mapping):
        return True
    return any(isinstance(value, Tensor | np.ndarray) for value in data[0].values())


def has_validation(data: Any) -> bool:
    is_other = isinstance(data, Rows | Arrangement | DataLoader) or _is_tensors(data) or _is_dataset(data)
    return not is_other and VALIDATION in split_names(data)


def open_rows(
    data: Any, split: str, model: nn.Module, config: FineTuneConfiguration, tokenizer: Any, labelled: bool = True
) -> Rows:
    if isinstance(data, Arrangement | DataLoader | IterableDataset):
        raise InputError(
            f"Transfer learning reads rows by number, which a {type(data).__name__} does not allow. Pass the data "
            "itself: tensors, a torch Dataset with a length, an output folder, a Pipeline or a list of dicts."
        )
    if (_is_tensors(data) or _is_dataset(data)) and split != DEFAULT_SPLIT:
        raise InputError(f"A {type(data).__name__} has no splits, and so none named {split!r}.")
    if _is_tensors(data) or _is_batch(data, labelled):
        return TensorRows(data, config.label_column, labelled)
    if not _is_dataset(data):
        found = open_split(data, split)
        if found.token_facts is not None:
            check_vocabulary(model, found.name, found.token_facts)
        return TokenRows((block.read(None) for block in found.blocks), model, config, tokenizer, labelled)
    if not hasattr(data, "__len__") or not len(data):
        raise InputError(f"The {type(data).__name__} has no rows, or no length.")
    first, _ = separate(data[0], config.label_column, labelled)
    if isinstance(first.get("0"), str) or (IDS in first and first.keys() <= set(TOKEN_COLUMNS)):
        return TokenRows(_as_arrow(data, config, labelled), model, config, tokenizer, labelled)
    return DatasetRows(data, config.label_column, labelled)


def _as_arrow(dataset: Any, config: FineTuneConfiguration, labelled: bool) -> Iterator[pa.RecordBatch]:
    """A dataset of `(text, label)` or of tokens, whose rows differ in length."""
    text_columns = [config.text_column] if isinstance(config.text_column, str) else config.text_column
    names = {str(place): name for place, name in enumerate(text_columns)}
    for start in range(0, len(dataset), CHUNK_ROWS):
        rows = []
        for number in range(start, min(start + CHUNK_ROWS, len(dataset))):
            inputs, label = separate(dataset[number], config.label_column, labelled)
            if extra := [name for name in inputs if name.isdigit() and name not in names]:
                raise InputError(
                    f"The dataset's row {number} has {int(extra[-1]) + 1} texts. Name each in text_column."
                )
            row = {names.get(name, name): x for name, x in inputs.items()} | {config.label_column: label}
            plain = {name: x.tolist() if hasattr(x, "tolist") else x for name, x in row.items()}
            rows.append(plain | {SOURCE: "dataset", LINE: number})
        try:
            yield pa.RecordBatch.from_pylist(rows)
        except pa.ArrowException as error:
            raise InputError(f"The dataset's rows from {start} on differ in their types ({error}).") from None
