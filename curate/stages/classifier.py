"""Filters on the score of a text classifier."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from curate.buffers import to_arrow, to_numpy
from curate.engine.corpus import Corpus, Verdicts
from curate.engine.shuffle import table_of
from curate.errors import SettingError
from curate.ledger import Ledger
from curate.models.classify import ACTIVATIONS, COMBINERS, HEAD, Classifier
from curate.models.loading import Model, ModelName
from curate.models.stage import ModelStage, check_new_column, only
from curate.models.top_share import SCORE, top_share
from curate.schema import with_column
from curate.settings import as_names, check_choice, check_flags, check_number, check_order, refuse
from curate.stage import CorpusStage
from curate.text.verdicts import annotated, flagged
from curate.text.view import NO_TEXT, row_texts

TOXIC_BERT = "unitary/toxic-bert"
_HELD = "_classifier_score"


@dataclass(frozen=True)
class _Classifying(ModelStage):
    model: ModelName
    _: KW_ONLY
    labels: str | Sequence[str] | None = None
    activation: Literal["auto", "softmax", "sigmoid", "none"] = "auto"
    window: int | None = None
    combine: Literal["mean", "max", "min"] = "mean"
    annotate: bool = False
    prefix: str = "classifier"

    def __post_init__(self) -> None:
        super().__post_init__()
        named = isinstance(self.labels, Sequence) and self.labels and all(isinstance(x, str) for x in self.labels)
        if self.labels is not None and not named:
            refuse(self, "labels", "the name of a label, or a list of them")
        check_choice(self, "activation", ACTIVATIONS)
        check_number(self, "window", low=8, whole=True, optional=True)
        check_choice(self, "combine", tuple(COMBINERS))
        check_flags(self, "annotate")
        check_new_column(self, "prefix")

    @cached_property
    def _model(self) -> Model:
        return self._open(self.model, HEAD)

    @cached_property
    def _classifier(self) -> Classifier:
        # Its labels are independent, whether or not its config says so.
        activation = "sigmoid" if (self.model, self.activation) == (TOXIC_BERT, "auto") else self.activation
        return Classifier(self._model, as_names(self.labels), activation, self.window, self.combine)

    def facts(self) -> dict[str, Any]:
        return self._model.facts()

    def _scores(self, batch: pa.RecordBatch, ledger: Ledger, *, system: bool = False) -> NDArray[np.float64]:
        """NaN for a row without text. A pair's rejected reply is meant to be bad, and is left out."""
        scores = self._classifier.score(row_texts(batch, self.columns, system=system, rejected=False))
        ledger.count("scored in windows", int((scores.windows > 1).sum()))
        ledger.count("with many unknown tokens", int(scores.unknown.sum()))
        return scores.values

    def _judge(
        self, batch: pa.RecordBatch, scores: Any, ledger: Ledger, **failing: tuple[NDArray[np.bool_], float | None]
    ) -> pa.RecordBatch:
        """`failing` gives, for each reason, the rows and the limit."""
        empty = np.isnan(scores)
        masks = {NO_TEXT: empty} | {reason: mask for reason, (mask, _) in failing.items()}
        failed = np.logical_or.reduce(list(masks.values()))
        if self.annotate:
            columns = {f"{self.prefix}_reason": flagged(masks, ledger), f"{self.prefix}_score": only(scores, ~empty)}
            return annotated(self, batch, **columns)
        ledger.record(batch, np.flatnonzero(empty), NO_TEXT)
        for reason, (mask, limit) in failing.items():
            ledger.record(batch, np.flatnonzero(mask & ~empty), reason, score=scores[mask & ~empty], limit=limit)
        return batch.filter(to_arrow(~failed))


@dataclass(frozen=True, kw_only=True)
class ClassifierFilter(_Classifying):
    """Keep the rows that a Hugging Face text classifier scores within limits, or the `top_share` of all rows.

    The score is the probability of `labels`, or the output of a regression. A text of more than `window` tokens is
    scored in overlapping windows, and `combine` joins their scores.
    """

    min_score: float | None = None
    max_score: float | None = None
    top_share: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "min_score", "max_score", low=-math.inf, optional=True)
        check_order(self, "min_score", "max_score")
        check_number(self, "top_share", high=1, optional=True)
        limited = (self.min_score, self.max_score) != (None, None)
        if self.top_share is not None and (limited or not self.top_share):
            refuse(self, "top_share", "above 0, and given without min_score and max_score")
        if self.top_share is None and not limited and not self.annotate:
            refuse(self, "min_score", "a number, unless there is a max_score, a top_share or annotate=True")
        # The planner knows a corpus stage by its class, and only a share needs the second pass.
        if type(self) in (ClassifierFilter, _TopShare):
            object.__setattr__(self, "__class__", ClassifierFilter if self.top_share is None else _TopShare)
        elif self.top_share is not None:
            refuse(self, "top_share", "None in a subclass")

    def check(self, schema: pa.Schema) -> None:
        super().check(schema)
        for name in ("min_score", "max_score"):
            if self._classifier.gives_probabilities and not 0 <= (getattr(self, name) or 0) <= 1:
                refuse(self, name, f"from 0 to 1, since {self._model.name} gives probabilities")

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        scores, low, high = self._scores(batch, ledger), self.min_score, self.max_score
        ledger.measure(SCORE, scores, low=low, high=high, reason="high_score" if low is None else "low_score")
        below = scores < (-math.inf if low is None else low)
        above = scores > (math.inf if high is None else high)
        return self._judge(batch, scores, ledger, low_score=(below, low), high_score=(above, high))


class _TopShare(ClassifierFilter, CorpusStage):
    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        return with_column(batch, _HELD, to_arrow(self._scores(batch, ledger).astype(np.float32)))

    def keys(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return table_of(**{SCORE: batch.column(_HELD)})

    def decide(self, corpus: Corpus) -> Verdicts:
        assert self.top_share is not None
        return top_share(corpus, self.top_share)

    def apply(self, batch: pa.RecordBatch, verdicts: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        scores = to_numpy(batch.column(_HELD)).astype(np.float64)
        limit = None if np.isnan(scores).all() else verdicts.column("limit")[0].as_py()
        ledger.measure(SCORE, scores, low=limit, reason="below_top_share")
        beaten = ~to_numpy(verdicts.column("kept"))
        return self._judge(batch.drop_columns([_HELD]), scores, ledger, below_top_share=(beaten, limit))


_TopShare.__name__ = ClassifierFilter.__name__  # Its name in ledgers and messages.


@dataclass(frozen=True)
class ToxicityFilter(_Classifying):
    """Drop each row for which the probability of `labels`, in any of its windows, reaches `threshold`."""

    model: ModelName = TOXIC_BERT
    _: KW_ONLY
    threshold: float = 0.5
    labels: str | Sequence[str] | None = "toxic"
    combine: Literal["mean", "max", "min"] = "max"
    prefix: str = "toxicity"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "threshold", high=1)

    def check(self, schema: pa.Schema) -> None:
        super().check(schema)
        if not self._classifier.gives_probabilities:
            raise SettingError(
                f"ToxicityFilter: the outputs of {self._model.name} are not probabilities. "
                'Pass activation="sigmoid" if they are logits, or use ClassifierFilter with max_score.'
            )

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        scores = self._scores(batch, ledger, system=True)
        ledger.measure(SCORE, scores, high=self.threshold, reason="toxic")
        return self._judge(batch, scores, ledger, toxic=(scores >= self.threshold, self.threshold))
