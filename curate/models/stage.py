"""What the model stages share: their settings, and the model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from curate.buffers import to_arrow
from curate.models.embed import HEAD, MINILM, Embedder
from curate.models.loading import Model, ModelName, check_model_settings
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


@dataclass(frozen=True, kw_only=True)
class EmbeddingStage(ModelStage):
    """Each subclass has a field `threshold`, a cosine."""

    model: ModelName = MINILM
    window: int | None = None
    prompt: str | None = None
    annotate: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "threshold", high=1)
        if not vars(self)["threshold"]:
            refuse(self, "threshold", "above 0")
        check_number(self, "window", low=8, whole=True, optional=True)
        if not isinstance(self.prompt, str | None):
            refuse(self, "prompt", "a string, or None")
        check_flags(self, "annotate")

    @cached_property
    def _model(self) -> Model:
        return self._open(self.model, HEAD)

    @cached_property
    def _embedder(self) -> Embedder:
        return Embedder(self._model, self.window, self.prompt)

    def facts(self) -> dict[str, Any]:
        return self._model.facts()


def check_new_column(owner: object, name: str) -> None:
    value = getattr(owner, name)
    if not isinstance(value, str) or not value or value.startswith("_"):
        refuse(owner, name, "a name that does not start with an underscore")


def only(values: Any, where: NDArray[np.bool_]) -> pa.Array:
    """Null elsewhere."""
    return to_arrow(values).take(pa.array(np.arange(len(where)), mask=~where))
