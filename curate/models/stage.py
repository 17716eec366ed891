"""What the model stages share: settings, and the columns that they add."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from curate.buffers import to_arrow
from curate.models.loading import Model, ModelName, check_model_settings
from curate.schema import RESERVED, with_column
from curate.settings import check_columns, check_flags, check_number, refuse
from curate.stage import Stage
from curate.text.view import Columns, check_text


@dataclass(frozen=True, kw_only=True)
class ModelStage(Stage):
    """Each subclass has a field `model`."""

    columns: Columns = None
    device: str = "auto"
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    batch_tokens: int | None = None

    def __post_init__(self) -> None:
        check_columns(self, "columns")
        check_model_settings(self)

    def _open(self, name: ModelName, head: str) -> Model:
        return Model(name, head, self.device, self.dtype, self.batch_tokens)

    @property
    def runs_python(self) -> bool:
        """Torch lets go of the lock, and threads share one copy of the model."""
        return False

    @property
    def wants_gpu(self) -> bool:
        return self.device != "cpu"

    def check(self, schema: pa.Schema) -> None:
        check_text(self, schema, self.columns)


def check_embedding_settings(owner: Any) -> None:
    check_number(owner, "threshold", high=1)
    if not owner.threshold:
        refuse(owner, "threshold", "above 0")
    check_number(owner, "window", low=8, whole=True, optional=True)
    if not isinstance(owner.prompt, str | None):
        refuse(owner, "prompt", "a string, or None")
    check_flags(owner, "annotate")


def check_new_column(owner: object, name: str) -> None:
    value = getattr(owner, name)
    if not isinstance(value, str) or not value or value.startswith("_"):
        refuse(owner, name, "a name that does not start with an underscore")


def only(values: Any, where: NDArray[np.bool_]) -> pa.Array:
    """Null elsewhere."""
    return to_arrow(values).take(pa.array(np.arange(len(where)), mask=~where))


def reasons(**masks: NDArray[np.bool_]) -> pa.Array:
    """For each row, the name of the first mask that holds it, or null."""
    stacked = np.stack(list(masks.values()))
    return only(to_arrow(list(masks)).take(to_arrow(stacked.argmax(0))), np.asarray(stacked.any(0)))


def annotated(batch: pa.RecordBatch, prefix: str, **columns: pa.Array) -> pa.RecordBatch:
    for name, values in columns.items():
        batch = with_column(batch, f"{prefix}_{name}", values)
    return batch.select(sorted(batch.schema.names, key=RESERVED.__contains__))
