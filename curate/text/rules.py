"""Filters that measure each row's text and compare the measures with limits."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from curate.buffers import to_arrow
from curate.ledger import Ledger
from curate.settings import check_columns, check_flags
from curate.stage import Stage
from curate.text.verdicts import annotated
from curate.text.view import NO_TEXT, Columns, check_text, lacks_text, pieces_of, row_texts
from curate_kernels.cpu.compiled import F64, Bools
from curate_kernels.cpu.text import Text

# A value for each row. NaN means that the measure does not apply to the row, which then passes.
Measures = dict[str, Any]


class Rule(NamedTuple):
    """A row fails if the measure is below `low` or above `high`. With neither, the rule is off."""

    reason: str
    measure: str
    low: float | None = None
    high: float | None = None


def share(part: Any, whole: Any) -> F64:
    """0 where the whole is."""
    return np.asarray(part / np.where(whole > 0, whole, np.inf))


def joined(parts: Iterable[Measures]) -> Measures:
    parts = list(parts)
    return {name: np.concatenate([part[name] for part in parts], dtype=np.float64) for name in parts[0]}


@dataclass(frozen=True, kw_only=True)
class RuleFilter(Stage):
    """Drops a row under the first rule that it fails. With `annotate` it keeps all, and adds columns instead."""

    _prefix: ClassVar[str]

    columns: Columns = None
    annotate: bool = False

    def __post_init__(self) -> None:
        check_columns(self, "columns")
        check_flags(self, "annotate")

    @abstractmethod
    def _rules(self) -> list[Rule]: ...

    @abstractmethod
    def _measure(self, text: Text) -> Measures: ...

    @property
    def runs_python(self) -> bool:
        return False

    def check(self, schema: pa.Schema) -> None:
        check_text(self, schema, self.columns)

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        return self._judge(batch, self._measure_all(self._texts(batch)), ledger)[0]

    def _texts(self, batch: pa.RecordBatch) -> pa.Array:
        """The replies of a pair often share most of their lines, and the rejected one is meant to be bad."""
        return row_texts(batch, self.columns, rejected=False)

    def _measure_all(self, texts: pa.Array) -> Measures:
        return joined(map(self._measure, pieces_of(texts)))

    def _judge(self, batch: pa.RecordBatch, measures: Measures, ledger: Ledger) -> tuple[pa.RecordBatch, Bools]:
        """The rows that go on, and which of the batch passed."""
        rules = self._rules()
        passed = ~lacks_text(batch, self.columns)
        verdicts = np.zeros(len(batch), np.int64)
        if not self.annotate:
            ledger.record(batch, np.flatnonzero(~passed), NO_TEXT)
        for name in dict.fromkeys(rule.measure for rule in rules if (rule.low, rule.high) != (None, None)):
            own = [rule for rule in rules if rule.measure == name]
            low, high = (
                next((x for x in limits if x is not None), None) for limits in zip(*(r[2:] for r in own), strict=True)
            )
            ledger.measure(name, measures[name][passed], low=low, high=high, reason=own[0].reason)
        for number, rule in enumerate(rules, 1):
            values = measures[rule.measure]
            for limit, beyond in ((rule.low, np.less), (rule.high, np.greater)):
                if limit is None or not len(rows := np.flatnonzero(passed & beyond(values, limit))):
                    continue
                passed[rows], verdicts[rows] = False, number
                if not self.annotate:
                    ledger.record(batch, rows, rule.reason, **{rule.measure: values[rows], "limit": limit})
        if not self.annotate:
            return (batch if passed.all() else batch.filter(to_arrow(passed))), passed
        ledger.count("flagged", int((~passed).sum()))
        reasons = to_arrow([NO_TEXT, *(rule.reason for rule in rules)]).take(_with_nulls(verdicts, passed))
        columns = {f"{self._prefix}_{name}": _with_nulls(values, np.isnan(values)) for name, values in measures.items()}
        return annotated(self, batch, **{f"{self._prefix}_reason": reasons}, **columns), passed


def _with_nulls(values: Any, missing: Bools) -> pa.Array:
    array = to_arrow(values)
    return pa.Array.from_buffers(array.type, len(array), [to_arrow(~missing).buffers()[1], array.buffers()[1]])
