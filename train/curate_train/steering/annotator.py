"""The stage that labels rows with an attribute predictor."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from curate.buffers import list_parts, to_arrow, to_numpy
from curate.chat.columns import take
from curate.errors import CurateError, InputError, SchemaError
from curate.ledger import Ledger, origin_of
from curate.models import loading
from curate.models.attention import varying_lengths
from curate.models.loading import ModelName, check_model_settings
from curate.schema import reserved_last, user_columns, with_column
from curate.settings import check_number
from curate.stage import Stage
from curate.stages.tokenize import Tokenize
from curate.values import to_values
from curate_train.data.replies import row_origins
from curate_train.forward.scores import Scorer
from curate_train.models.facts import model_facts
from curate_train.objectives.objective import CPU_PASS_TOKENS, spans_within
from curate_train.steering.attributes import values_of
from curate_train.steering.predictor import Ranges, load_attribute_predictor, ranges_of

MARK = "model_labelled"
_PLACE = "_annotated_row"


class _Predictor(NamedTuple):
    scorer: Scorer
    tokenize: Tokenize
    ranges: Ranges


@dataclass(frozen=True)
class AttributeAnnotator(Stage):
    """Fill in each attribute that a row lacks with the prediction of `model`, and name it in `model_labelled`.

    `model` is what AttributePredictorTrainer made, as a folder or a hub name. A row that needs a prediction and has
    more than `max_length` tokens, or than the model has positions, is dropped.
    """

    model: ModelName
    _: KW_ONLY
    max_length: int | None = 2048
    device: str = "auto"
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    batch_tokens: int | None = None

    def __post_init__(self) -> None:
        check_model_settings(self)
        check_number(self, "max_length", low=2, whole=True, optional=True)

    @property
    def runs_python(self) -> bool:
        """Torch lets go of the lock, and threads share one copy of the model."""
        return False

    @property
    def wants_gpu(self) -> bool:
        return self.device != "cpu"

    def facts(self) -> dict[str, Any]:
        return model_facts(self.model)

    @cached_property
    def _predictor(self) -> _Predictor:
        from transformers.utils import logging

        with loading._quiet(logging):
            model = load_attribute_predictor(self.model, dtype=getattr(torch, self.dtype), device=self.device)
        if model.tokenizer is None:
            raise InputError(f"AttributeAnnotator: {self.model} has no tokenizer. Save one into its folder.")
        scorer = Scorer(model)
        limit = min(filter(None, (self.max_length, scorer.max_positions)), default=None)
        return _Predictor(scorer, Tokenize(model.tokenizer, max_length=limit), ranges_of(model, str(self.model)) or {})

    def check(self, schema: pa.Schema) -> None:
        if {"messages", "text"}.isdisjoint(schema.names):
            raise SchemaError(
                "AttributeAnnotator needs `messages` or `text`. The columns present are: "
                f"{', '.join(user_columns(schema))}. Put InstructionDataFormatter() before it."
            )

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        with loading._busy:
            predictor = self._predictor
        names, marks = list(predictor.ranges), _marks(batch)
        values = values_of(batch, names)
        lacking = np.isnan(values)
        if len(wanted := np.flatnonzero(lacking.any(1))):
            places, predicted = self._predict(take(batch, wanted).append_column(_PLACE, to_arrow(wanted)), ledger)
            values[places] = np.where(lacking[places], predicted, values[places])
        marks = [
            own + [name for name, is_new in zip(names, row, strict=True) if is_new and name not in own]
            for own, row in zip(marks, lacking.tolist(), strict=True)
        ]
        kept = ~np.isnan(values).any(1)
        for place, name in enumerate(names):
            ledger.count(f"model-labelled for {name}", lacking[kept, place].sum())
            ledger.measure(name, values[kept & lacking[:, place], place])
            batch = with_column(batch, name, to_arrow(values[:, place]))
        return reserved_last(with_column(batch, MARK, pa.array(marks, pa.list_(pa.string())))).filter(to_arrow(kept))

    def _predict(self, rows: pa.RecordBatch, ledger: Ledger) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The rows that the model can read, and their values. The others are dropped as Tokenize drops them."""
        scorer, tokenize, ranges = self._predictor
        rows = tokenize.process(rows, ledger)
        if "prompt_ids" in rows.schema.names:
            is_prompt = to_numpy(rows.column("prompt_ids").is_valid())
            ledger.record(rows, np.flatnonzero(is_prompt), "not_a_conversation")
            rows = rows.filter(to_arrow(~is_prompt))
        scores = np.empty((len(rows), len(ranges)))
        if len(rows):
            tokens, starts = list_parts(rows.column("input_ids"))
            ids, lengths, origins = torch.tensor(to_numpy(tokens)).long(), np.diff(starts).tolist(), row_origins(rows)
            usual = CPU_PASS_TOKENS if scorer.device.type == "cpu" else loading.GPU_BATCH_TOKENS
            with loading._busy, torch.no_grad(), varying_lengths(), scorer.active():
                for span in spans_within(lengths, self.batch_tokens or usual):
                    own = ids[starts[span.start] : starts[span.stop]]
                    scores[span] = scorer.scores(own, lengths[span], origins[span]).cpu().numpy()
            if (wrong := ~np.isfinite(scores).all(1)).any():
                where = origin_of(rows, int(wrong.argmax()))
                raise CurateError(f"{where}: {self.model} gave numbers that are not finite, in {self.dtype}.")
        low, high = np.array(list(ranges.values())).T
        return to_numpy(rows.column(_PLACE)), scores.clip(low, high)


def _marks(batch: pa.RecordBatch) -> list[list[str]]:
    """Those of an earlier annotator."""
    marks = to_values(batch.column(MARK)) if MARK in batch.schema.names else [None] * len(batch)
    for row, own in enumerate(marks):
        if own is not None and not (isinstance(own, list) and all(isinstance(name, str) for name in own)):
            raise SchemaError(
                f"{origin_of(batch, row)}: AttributeAnnotator adds to {MARK}, which must hold lists of names, not "
                f"{own!r:.60}. Rename that column first, with Map."
            )
    return [own or [] for own in marks]
