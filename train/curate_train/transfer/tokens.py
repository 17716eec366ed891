"""Rows of text or tokens. They are checked and tokenised once, into a temporary store, and padded batch by batch."""

import inspect
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn

from curate.buffers import list_parts, to_numpy
from curate.errors import InputError, SchemaError, SettingError
from curate.schema import LINE, SOURCE, is_list
from curate.settings import as_names
from curate_train.models.parts import find_transformer
from curate_train.models.tokenizer import tokenizer_of
from curate_train.transfer.calling import Inputs
from curate_train.transfer.config import FineTuneConfiguration
from curate_train.transfer.rows import Labels, Rows, as_labels, digest_of, pick
from curate_train.transfer.store import Chunk, Numbers, Store, write_store

IDS, MASK = "input_ids", "attention_mask"
TOKEN_COLUMNS = (IDS, MASK, "token_type_ids")
CHUNK_ROWS = 1024


class TokenRows(Rows):
    is_ragged = True

    def __init__(
        self,
        batches: Iterable[pa.RecordBatch],
        model: nn.Module,
        config: FineTuneConfiguration,
        tokenizer: Any,
        labelled: bool,
    ) -> None:
        self._config, self._transformer = config, find_transformer(model)
        self._tokenizer = tokenizer_of(model) if tokenizer is None else tokenizer
        self._limit = config.max_seq_length or self._positions()
        self._names = _argument_names(model)
        self.padding = {self._names[IDS]: self._pad_id()}
        kept: list[pa.RecordBatch] = []

        def chunks() -> Iterator[Chunk]:
            done = 0
            for rows in (batch.slice(at, CHUNK_ROWS) for batch in batches for at in range(0, len(batch), CHUNK_ROWS)):
                lengths, columns = self._tokens(rows)
                label = [_whole_column(rows, config.label_column, "label_column")] if labelled else []
                small = [rows[SOURCE].dictionary_encode(), rows[LINE], *label]
                # A copy, as a slice would keep all the text in memory.
                kept.append(pa.record_batch(small, [SOURCE, LINE, "label"][: len(small)]).take(np.arange(len(rows))))
                yield done + np.arange(len(rows)), lengths, columns
                done += len(rows)

        with tempfile.TemporaryDirectory(prefix="curate-tokens-") as folder:
            write_store(Path(folder), chunks(), list(self._names.values()))
            self._store = Store(Path(folder))
        self.lengths = self._store.lengths
        table = pa.concat_tables([pa.table(each) for each in kept], promote_options="permissive")
        self._origins = table.select([SOURCE, LINE]).combine_chunks()
        self._labels = (
            as_labels(table["label"].to_pylist(), f"The column {config.label_column!r}") if labelled else None
        )
        self._fingerprint = digest_of([self._store.digest, self._labels])

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    def read(self, numbers: Numbers) -> tuple[Inputs, Labels]:
        return self._store.read(numbers, self.padding), pick(self._labels, numbers)

    def origins(self, numbers: Numbers) -> list[str]:
        return _origins(self._origins.take(numbers))

    def _positions(self) -> int | None:
        config = getattr(self._transformer, "config", None)
        limits = getattr(config, "max_position_embeddings", None), getattr(self._tokenizer, "model_max_length", None)
        # A tokenizer with no limit has a huge one.
        return min((limit for limit in limits if isinstance(limit, int) and 0 < limit < 2**31), default=None)

    def _pad_id(self) -> int:
        own = getattr(getattr(self._transformer, "config", None), "pad_token_id", None)
        if own is None and hasattr(self._transformer, "score"):
            raise SettingError(
                "This classifier finds the end of a row by its padding, and has no token for that. Set "
                "model.config.pad_token_id, for example to the tokenizer's eos_token_id."
            )
        return int(own if own is not None else getattr(self._tokenizer, "pad_token_id", None) or 0)

    def _tokens(self, rows: pa.RecordBatch) -> tuple[Numbers, dict[str, Tensor]]:
        if "seq_lens" in rows.schema.names:
            raise SchemaError("Packed rows have no labels of their own. Leave SequencePacker out of the pipeline.")
        is_given = IDS in rows.schema.names
        tokens = rows if is_given else self._tokenised(rows)
        columns, lengths = {}, None
        for name in (name for name in TOKEN_COLUMNS if name in tokens.schema.names):
            column = _whole_column(rows, name) if is_given else tokens[name]
            if pa.types.is_fixed_size_list(column.type):
                column = column.cast(pa.list_(column.type.value_type))
            if (
                not is_list(column.type)
                or not pa.types.is_integer(column.type.value_type)
                or column.flatten().null_count
            ):
                raise SchemaError(f"The column {name!r} must hold lists of whole numbers, and has {column.type}.")
            values, offsets = list_parts(column)
            if lengths is not None:
                _refuse_first(rows, np.diff(offsets) != lengths, f"{name} and {IDS} differ in length.")
            columns[name], lengths = torch.from_numpy(to_numpy(values).astype(np.int64)), np.diff(offsets)
        assert lengths is not None
        self._check(rows, columns[IDS], lengths, "Shorten its input_ids" if is_given else "Set truncate=True to cut it")
        columns.setdefault(MASK, torch.ones_like(columns[IDS]))
        return lengths, {self._names[name]: values for name, values in columns.items() if name in self._names}

    def _check(self, rows: pa.RecordBatch, ids: Tensor, lengths: Numbers, advice: str) -> None:
        _refuse_first(rows, lengths == 0, "it has no tokens. Filter such rows out.")
        if self._limit is not None:
            _refuse_first(rows, lengths > self._limit, f"it has more than {self._limit} tokens. {advice}.")
        if self._transformer is not None:
            size = self._transformer.get_input_embeddings().num_embeddings
            outside = np.logical_or.reduceat(((ids < 0) | (ids >= size)).numpy(), np.cumsum(lengths) - lengths)
            _refuse_first(
                rows, outside, f"it has an id outside the model's {size:,} tokens. Use the model's tokenizer."
            )

    def _tokenised(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        texts = []
        for name in as_names(self._config.text_column):
            texts.append(_whole_column(rows, name, "text_column").to_pylist())
            if not isinstance(texts[-1][0], str):
                raise SchemaError(f"The column {name!r} must hold text, and has {rows[name].type}. Set text_column.")
        if self._tokenizer is None:
            raise SettingError("The rows are text, and the model has no tokenizer. Pass tokenizer=, or give input_ids.")
        cut = {"truncation": True, "max_length": self._limit} if self._config.truncate else {}
        encoded = self._tokenizer(*texts, **cut, verbose=False)
        kind = pa.list_(pa.int64())
        return pa.record_batch({name: pa.array(encoded[name], kind) for name in TOKEN_COLUMNS if name in encoded})


def _argument_names(model: nn.Module) -> dict[str, str]:
    """The token columns that the model takes. One that does not name `input_ids` gets them as its first argument."""
    taken = inspect.signature(model.forward).parameters
    passes_on = any(each.kind is each.VAR_KEYWORD for each in taken.values()) and IDS not in taken
    if passes_on and (transformer := find_transformer(model)) is not None:
        taken = inspect.signature(transformer.forward).parameters
    return {IDS: "0"} | {name: name for name in TOKEN_COLUMNS if name in taken}


def _whole_column(rows: pa.RecordBatch, name: str, setting: str = "") -> pa.Array:
    if name not in rows.schema.names:
        others = ", ".join(each for each in rows.schema.names if not each.startswith("_"))
        raise SchemaError(f"The rows have no column {name!r}. Set {setting} to one of: {others}.")
    _refuse_first(rows, pc.is_null(rows[name]).to_numpy(False), f"its {name} is missing. Filter such rows out.")
    return rows[name]


def _refuse_first(rows: pa.RecordBatch, wrong: Any, problem: str) -> None:
    if wrong.any():
        raise InputError(f"{_origins(rows.slice(int(wrong.argmax()), 1))[0]}: {problem}")


def _origins(rows: Any) -> list[str]:
    return [f"{source}:{line}" for source, line in zip(rows[SOURCE].to_pylist(), rows[LINE].to_pylist(), strict=True)]
