"""What a task notes about each stage for the report. The notes of all tasks add up to the run's."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from curate.buffers import constant, string_parts, to_arrow, to_numpy
from curate.distribution import Distribution
from curate.io.parts import split_names
from curate.ledger import EXAMPLES, Example, Ledger
from curate.redaction import shortened
from curate.schema import LINE, SOURCE, TOKEN_COLUMNS, is_json, is_list, is_text, user_columns
from curate.values import dump_json, to_values

FILE = "observed.json"
_CONTENT = (("messages",), ("prompt", "chosen", "rejected", "completion"), ("text",))
_MAX_CHARACTERS, _SHOWN_ALONE = 20_000, 2500  # A row that is compared with another may differ from it late.
BETWEEN_LABELS = "\x1f"  # Of a class of several columns.
MAX_CLASSES = 3000


def _content_columns(names: list[str]) -> list[str]:
    """A chat's `text` is a rendering of its messages. Before formatting, any column may hold the content."""
    if "prompt" in names and not {"chosen", "completion"} & set(names):
        return names
    return next(filter(None, ([name for name in kind if name in names] for kind in _CONTENT)), names)


def _text_bytes(column: pa.Array) -> int:
    if is_json(column.type):
        column = column.storage
    if column.type in (pa.string(), pa.large_string()):
        return len(string_parts(column)[0])
    if is_list(column.type):
        return _text_bytes(column.flatten())
    if pa.types.is_struct(column.type):
        return sum(
            _text_bytes(part) for name, part in zip(column.type.names, column.flatten(), strict=True) if name != "role"
        )
    return column.nbytes if is_text(column.type) else 0


def as_text(row: pa.RecordBatch, limit: int = _MAX_CHARACTERS) -> str:
    """The content of a single row, for people."""
    present = [name for name in user_columns(row.schema) if name not in TOKEN_COLUMNS and not row[name].null_count]
    values = {name: to_values(row.column(name))[0] for name in _content_columns(present)}
    names = list(values)
    labelled = len(names) > 1
    text = "\n\n".join(f"{name}:\n" * labelled + _in_words(values[name]) for name in names if name != "loss_mask")
    return shortened(text, limit)


def _in_words(value: Any) -> str:
    if isinstance(value, list) and value and all(isinstance(turn, dict) and "role" in turn for turn in value):
        return "\n".join(
            f"[{turn['role']}] " + " ".join(_in_words(said) for key, said in turn.items() if key != "role" and said)
            for turn in value
        )
    return value if isinstance(value, str) else dump_json(value)


def _example(example: Example) -> dict[str, Any]:
    source, line, detail = (example.record.column(name)[0].as_py() for name in (SOURCE, LINE, "detail"))
    is_compared = '"twin_line":' in detail or '"benchmark":' in detail
    text = as_text(example.row, _MAX_CHARACTERS if is_compared else _SHOWN_ALONE)
    return {"draw": example.draw, "source": source, "line": line, "detail": detail, "text": text}


def _labels(column: pa.Array) -> pa.Array:
    if is_json(column.type):
        texts = pc.utf8_trim(column.storage.cast(pa.string()), '"')
    else:
        try:
            texts = column.cast(pa.string())
        except pa.ArrowException:
            texts = to_arrow(list(map(dump_json, to_values(column))))
    return pc.coalesce(texts, constant("null", len(texts)))


@dataclass
class Observed:
    """`seconds` is summed over workers. The sizes are of the rows that came out."""

    seconds: float = 0
    text_bytes: int = 0
    tokens: int = 0
    measures: dict[str, Distribution] = field(default_factory=dict)
    classes: Counter[tuple[str, str]] = field(default_factory=Counter)
    examples: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # By reason.

    def passed(self, batch: pa.RecordBatch) -> None:
        names = user_columns(batch.schema)
        self.text_bytes += sum(_text_bytes(batch.column(name)) for name in _content_columns(names))
        ids = [batch.column(name) for name in TOKEN_COLUMNS if name in names]
        self.tokens += sum(len(column.flatten()) for column in ids if is_list(column.type))

    def count_classes(self, batch: pa.RecordBatch, by: Sequence[str]) -> None:
        """Stops once there are too many."""
        if not by or not len(batch) or len(self.classes) > MAX_CLASSES:
            return
        parts = [
            _labels(batch.column(name)) if name in batch.schema.names else constant("null", len(batch)) for name in by
        ]
        labels = pc.binary_join_element_wise(*parts, constant(BETWEEN_LABELS, len(batch))).dictionary_encode()
        splits = split_names(batch).dictionary_encode()
        width = len(splits.dictionary)
        cells, counts = np.unique(
            to_numpy(labels.indices) * np.int64(width) + to_numpy(splits.indices), return_counts=True
        )
        for cell, count in zip(cells[: MAX_CLASSES + 1].tolist(), counts.tolist(), strict=False):
            self.classes[labels.dictionary[cell // width].as_py(), splits.dictionary[cell % width].as_py()] += count

    def to_json(self, ledger: Ledger) -> dict[str, Any]:
        examples = {reason: list(map(_example, drawn)) for reason, drawn in ledger.examples.items()}
        return {
            "sums": [self.seconds, self.text_bytes, self.tokens],
            "measures": {name: values.to_json() for name, values in ledger.measures.items()},
            "classes": [[*key, count] for key, count in self.classes.items()],
            "examples": examples,
        }

    def merge(self, other: dict[str, Any]) -> None:
        seconds, text_bytes, tokens = other["sums"]
        self.seconds += seconds
        self.text_bytes += text_bytes
        self.tokens += tokens
        for name, values in other["measures"].items():
            self.measures.setdefault(name, Distribution()).merge(values)
        if len(self.classes) <= MAX_CLASSES:
            self.classes.update({(label, split): count for label, split, count in other["classes"]})
        for reason, examples in other["examples"].items():
            both = [*self.examples.get(reason, ()), *examples]
            self.examples[reason] = heapq.nsmallest(
                EXAMPLES, both, lambda example: (example["draw"], example["source"])
            )
