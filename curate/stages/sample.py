"""Sampling to a budget, and balancing classes. Both fill quotas, in each of the chosen splits on its own."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from curate.buffers import offsets_of, take, to_arrow, to_numpy
from curate.deciders.quotas import COPIES, COPY, CUTOFF, QUOTA, RANK, TOTAL, WEIGHT, Classes, census, filled
from curate.deciders.shares import CLASS, PLACE
from curate.engine.corpus import Corpus, Verdicts
from curate.engine.shuffle import runs_of, table_of
from curate.errors import CurateError, SchemaError, SettingError
from curate.io.parts import DEFAULT_SPLIT, split_names, split_order
from curate.ledger import Ledger, origin_of
from curate.row_keys import check_tokenised, hash_columns, hash_labels, hash_origins, numbers_in, token_counts
from curate.schema import SPLIT, require_columns, reserved_last, with_column
from curate.settings import as_names, check_columns, check_flags, check_number, refuse
from curate.stage import CorpusStage
from curate.text.verdicts import annotated, flagged
from curate.values import to_rows
from curate_kernels.cpu.compiled import F64, I64, U64

_LARGEST = 2**53  # Totals are summed as floats.
_DEFAULT_COPIES = 20  # A batch grows by this factor at most.


@dataclass(frozen=True, kw_only=True)
class _QuotaStage(CorpusStage):
    _prefix: ClassVar[str]
    _reason: ClassVar[str]

    splits: str | Sequence[str] | None = DEFAULT_SPLIT
    seed: int = 42
    annotate: bool = False

    def __post_init__(self) -> None:
        names = [self.splits] if isinstance(self.splits, str) else self.splits
        if names is not None and not (isinstance(names, Sequence) and names and all(isinstance(n, str) for n in names)):
            refuse(self, "splits", "the name of a split, a list of them, or None for all")
        check_number(self, "seed", high=2**64 - 1, whole=True)
        check_flags(self, "annotate")

    @property
    def runs_python(self) -> bool:
        return False

    @abstractmethod
    def _quotas(self, corpus: Corpus, split: str, classes: Classes) -> I64: ...

    def _keys(self, batch: pa.RecordBatch, classes: U64, ranks: F64, weights: I64) -> pa.RecordBatch:
        own = {CLASS: classes, RANK: ranks, WEIGHT: weights}
        return table_of(**own, **{PLACE: hash_origins(batch), SPLIT: split_names(batch).dictionary_encode()})

    def _decide(self, corpus: Corpus, repeat: bool) -> Verdicts:
        found = census(corpus)
        names = sorted(found if self.splits is None else set(as_names(self.splits)), key=split_order)
        if corpus.purpose == "run" and (missing := [name for name in names if name not in found]):
            raise CurateError(
                f"{type(self).__name__} found no row in the split {missing[0]!r}. The splits present are: "
                f"{', '.join(sorted(found, key=split_order))}. Name yours with splits=, or pass None for all."
            )
        # The check keeps its few rows, for the later stages to be checked on.
        names = [name for name in names if name in found and corpus.purpose != "check"]
        quotas = {name: self._quotas(corpus, name, found[name]) for name in names}
        return filled(corpus, found, quotas, self.seed, repeat)

    def _carry_out(
        self, batch: pa.RecordBatch, verdicts: pa.RecordBatch, ledger: Ledger, **detail: Any
    ) -> pa.RecordBatch:
        unwanted = to_numpy(verdicts.column(COPIES)) == 0
        ledger.count("in_other_splits", int((to_numpy(verdicts.column(QUOTA)) < 0).sum()))
        if not self.annotate:
            return ledger.drop(batch, unwanted, self._reason, **detail)
        return annotated(self, batch, **{f"{self._prefix}_reason": flagged({self._reason: unwanted}, ledger)})


@dataclass(frozen=True, kw_only=True)
class Sampler(_QuotaStage):
    """Keep at most `rows` rows, at most `tokens` tokens, or a `share` of the rows, in their order.

    Rows are taken at random, or by the column that `keep_highest` or `keep_lowest` names, until the next would pass
    the budget. Each of `splits` has the whole budget, and the other splits pass untouched. `token_column` names a
    column of counts, for rows that are not tokenised.
    """

    _prefix: ClassVar[str] = "sample"
    _reason: ClassVar[str] = "not_sampled"

    rows: int | None = None
    tokens: int | None = None
    share: float | None = None
    keep_highest: str | None = None
    keep_lowest: str | None = None
    token_column: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "rows", "tokens", low=1, high=_LARGEST, whole=True, optional=True)
        check_number(self, "share", high=1, optional=True)
        if self.share == 0:
            refuse(self, "share", "above 0")
        if [self.rows, self.tokens, self.share].count(None) != 2:
            raise SettingError("Sampler: pass exactly one of rows=, tokens= and share=.")
        for name in ("keep_highest", "keep_lowest", "token_column"):
            if not isinstance(getattr(self, name), str | None):
                refuse(self, name, "a column name")
        if self.keep_highest is not None and self.keep_lowest is not None:
            refuse(self, "keep_lowest", "None when keep_highest is given")
        if self.token_column is not None and self.tokens is None:
            refuse(self, "token_column", "None unless the budget is tokens=")

    @property
    def _ranked_by(self) -> str | None:
        return self.keep_lowest if self.keep_highest is None else self.keep_highest

    def check(self, schema: pa.Schema) -> None:
        require_columns(self, schema, [*as_names(self._ranked_by), *as_names(self.token_column)])
        if self.tokens is not None and self.token_column is None:
            check_tokenised(self, schema, "name a column of counts with token_column=")

    def keys(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        ranks = np.zeros(len(batch)) if self._ranked_by is None else numbers_in(self, batch, self._ranked_by)
        ranks = ranks if self.keep_highest is None else -ranks
        return self._keys(batch, np.zeros(len(batch), np.uint64), ranks, self._weights(batch))

    def _weights(self, batch: pa.RecordBatch) -> I64:
        if self.tokens is None:
            return np.ones(len(batch), np.int64)
        if self.token_column is None:
            return token_counts(self, batch)
        counts = numbers_in(self, batch, self.token_column)
        if (wrong := ~((counts >= 0) & (counts < 2**40) & (counts == np.floor(counts)))).any():
            raise SchemaError(
                f"{origin_of(batch, int(wrong.argmax()))}: Sampler needs a count of tokens in {self.token_column!r}, "
                f"not {'null' if np.isnan(counts[wrong][0]) else counts[wrong][0]}."
            )
        return counts.astype(np.int64)

    def _quotas(self, corpus: Corpus, split: str, classes: Classes) -> I64:
        budget = self.rows or self.tokens or math.floor(_exact(self.share or 0) * int(classes.totals[0]))
        return np.array([budget], np.int64)

    def decide(self, corpus: Corpus) -> Verdicts:
        return self._decide(corpus, repeat=False)

    def apply(self, batch: pa.RecordBatch, verdicts: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        copies, quotas, cutoffs = (to_numpy(verdicts.column(name)) for name in (COPIES, QUOTA, CUTOFF))
        detail = {"available": verdicts.column(TOTAL), "budget": quotas}
        if self.tokens is not None:
            detail["tokens"] = self._weights(batch)
            ledger.count("tokens_kept", int(detail["tokens"][(copies > 0) & (quotas >= 0)].sum()))
        if self._ranked_by is not None:
            values = numbers_in(self, batch, self._ranked_by)
            cutoffs = cutoffs if self.keep_highest is None else 0.0 - cutoffs
            detail |= {"value": values, "limit": cutoffs}
            ledger.count("without_value", int((np.isnan(values) & (quotas >= 0)).sum()))
            splits = split_names(batch).dictionary_encode()
            for code, rows in runs_of(to_numpy(splits.indices)):
                if quotas[rows[0]] >= 0:
                    split, cutoff = splits.dictionary[code].as_py(), cutoffs[rows[0]]
                    name = self._ranked_by + f" in {split}" * (split != DEFAULT_SPLIT)
                    limit = {"high" if self.keep_highest is None else "low": cutoff if np.isfinite(cutoff) else None}
                    ledger.measure(name, values[rows], reason=self._reason, **limit)
        return self._carry_out(batch, verdicts, ledger, **detail)


@dataclass(frozen=True)
class ClassBalancer(_QuotaStage):
    """Cut the classes of the `by` columns at random: to the smallest, to at most `cap` rows, or to `shares`.

    `shares` maps each label, or tuple of labels, to its share. With `oversample`, small classes are repeated instead,
    no row more than `max_copies` times. Each of `splits` is balanced on its own, and the others pass untouched.
    """

    _prefix: ClassVar[str] = "balance"
    _reason: ClassVar[str] = "class_over_quota"

    by: str | Sequence[str]
    _: KW_ONLY
    cap: int | None = None
    shares: Mapping[Any, float] | None = None
    oversample: bool = False
    max_copies: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_columns(self, "by")
        if not as_names(self.by):
            refuse(self, "by", "a column name or a list of column names")
        check_number(self, "cap", "max_copies", low=1, high=_LARGEST, whole=True, optional=True)
        check_flags(self, "oversample")
        if self.max_copies is not None and not self.oversample:
            refuse(self, "max_copies", "None unless oversample=True")
        if self.shares is None:
            return
        values = list(self.shares.values()) if isinstance(self.shares, Mapping) else []
        if not all(isinstance(v, Real) and float(v) >= 0 for v in values) or not abs(sum(values) - 1) <= 1e-6:
            refuse(self, "shares", "a dict from labels to shares that sum to 1")
        width = len(as_names(self.by))
        if width > 1 and not all(isinstance(label, tuple) and len(label) == width for label in self.shares):
            refuse(self, "shares", f"keyed by tuples of {width} labels, one for each column of by")
        object.__setattr__(self, "shares", dict(self.shares))

    def check(self, schema: pa.Schema) -> None:
        require_columns(self, schema, as_names(self.by))

    def keys(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return self._keys(batch, hash_columns(batch, self.by), np.zeros(len(batch)), np.ones(len(batch), np.int64))

    def decide(self, corpus: Corpus) -> Verdicts:
        return self._decide(corpus, repeat=True)

    def _quotas(self, corpus: Corpus, split: str, classes: Classes) -> I64:
        sizes = classes.totals
        if self.shares is not None:
            quotas = self._by_shares(corpus, split, classes, self.shares)
        elif self.oversample:
            quotas = np.full(len(sizes), self.cap or sizes.max())
        else:
            quotas = sizes.clip(max=self.cap or sizes.min())
        needed, most = -(-quotas // sizes), self.max_copies or _DEFAULT_COPIES
        if needed[worst := int(needed.argmax())] > most and corpus.purpose == "run":
            raise CurateError(
                f"{self._described(corpus, classes.firsts[worst])} has {sizes[worst]:,} row(s) in {split}, so reaching "
                f"{quotas[worst]:,} takes {needed[worst]:,} copies of a row. Filter it out, pass a lower cap=, or "
                f"raise max_copies from {most}."
            )
        return np.where(needed > most, sizes * np.minimum(needed, most), quotas)

    def _by_shares(self, corpus: Corpus, split: str, classes: Classes, given: Mapping[Any, float]) -> I64:
        labels = [label if len(as_names(self.by)) > 1 else (label,) for label in given]
        known = dict(zip(hash_labels(labels).tolist(), given, strict=True))
        hashes, sizes = classes.hashes.tolist(), classes.totals.tolist()
        if corpus.purpose == "run":  # A preview's few rows need not hold every class.
            if unnamed := [row for key, row in zip(hashes, classes.firsts, strict=True) if key not in known]:
                raise CurateError(
                    f"{self._described(corpus, min(unnamed))} is not in shares. Give it one, or 0 to drop it."
                )
            if absent := [known[key] for key in sorted(known.keys() - hashes) if given[known[key]]]:
                raise CurateError(f"ClassBalancer: shares asks for the class {absent[0]!r}, but {split} has none.")
        shares = [_exact(given[known[key]]) if key in known else Fraction(0) for key in hashes]
        if not (totals := [size / share for size, share in zip(sizes, shares, strict=True) if share]):
            return np.zeros(len(sizes), np.int64)
        total = max(totals) if self.oversample else min(totals)
        if self.cap is not None:
            total = self.cap / max(shares) if self.oversample else min(total, self.cap / max(shares))
        return np.array([math.floor(total * share) for share in shares], np.int64)

    def _described(self, corpus: Corpus, row: int) -> str:
        section = next(section for section in reversed(corpus.sections) if section.start <= row)
        batch = section.rows.take(np.array([row - section.start]))
        label = tuple(to_rows(batch)[0].get(name) for name in as_names(self.by))
        return f"{origin_of(batch, 0)}: ClassBalancer's class {repr(label if len(label) > 1 else label[0])[:200]}"

    def apply(self, batch: pa.RecordBatch, verdicts: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        copies, quotas, sizes = (to_numpy(verdicts.column(name)) for name in (COPIES, QUOTA, TOTAL))
        ledger.measure("class_rows", sizes[quotas >= 0], high=self.cap, reason=self._reason)
        batch = self._carry_out(batch, verdicts, ledger, class_rows=sizes, quota=quotas)
        if not self.oversample:
            return batch
        if self.annotate:
            return annotated(self, batch, balance_copies=copies)
        copies = copies[copies > 0]
        rows = np.repeat(np.arange(len(batch)), copies)
        numbers = to_arrow(np.arange(len(rows)) - offsets_of(copies)[rows])
        return reserved_last(with_column(take(batch, rows), COPY, numbers))


def _exact(share: float) -> Fraction:
    """0.29 of 100 is 29, though the product of the floats is less."""
    return Fraction(float(share)).limit_denominator(10**12)
