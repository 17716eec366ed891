"""The columns that a stage adds with `annotate`, in place of dropping rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from curate.buffers import to_arrow
from curate.errors import SchemaError
from curate.ledger import Ledger
from curate.schema import reserved_last
from curate_kernels.cpu.compiled import I64, Bools


def picked(values: pa.Array, places: I64) -> pa.Array:
    """The values at these places, and null for -1."""
    indices = pc.if_else(to_arrow(places >= 0), to_arrow(places), pa.nulls(len(places), pa.int64()))
    return values.take(indices)


def flagged(failures: Mapping[str, Bools], ledger: Ledger) -> pa.Array:
    """For each row, the first reason whose mask is true, or null. Counts the rows that have one."""
    masks = np.array(list(failures.values()))
    ledger.count("flagged", masks.any(axis=0).sum())
    return picked(to_arrow(list(failures)), np.where(masks.any(axis=0), masks.argmax(axis=0), -1))


def annotated(stage: object, batch: pa.RecordBatch, /, **columns: Any) -> pa.RecordBatch:
    """Replacing a column would lose the user's values, or the flags of an earlier stage of the same kind."""
    for name, values in columns.items():
        if name in batch.schema.names:
            setting = next((setting for setting in ("prefix", "column") if _sets(stage, setting, name)), None)
            advice = f"Pass another name as {setting}=." if setting else "Rename or remove it first, with Map."
            raise SchemaError(f"{type(stage).__name__} would replace the column {name!r}. {advice}")
        batch = batch.append_column(name, to_arrow(values))
    return reserved_last(batch)


def _sets(stage: object, setting: str, name: str) -> bool:
    """Whether the name comes from this setting of the instance."""
    value = vars(stage).get(setting)
    return isinstance(value, str) and name.startswith(value)
