"""Keeps the rows in chosen languages."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from curate.buffers import to_arrow, to_numpy
from curate.errors import SettingError
from curate.ledger import Ledger
from curate.settings import as_names, check_columns, check_flags, check_number, refuse
from curate.stage import Stage
from curate.text.languages import Identifier, identifier
from curate.text.verdicts import annotated, flagged
from curate.text.view import NO_TEXT, Columns, check_text, lacks_text, row_texts

OTHER, UNSURE = "other_language", "low_language_score"


@dataclass(frozen=True)
class LanguageFilter(Stage):
    """Keep the rows whose likeliest language is one of `languages`, with a probability of at least `min_score`.

    Codes are those of ISO 639-1, or of 639-3 for a language that has none; "und" is text in no language. `annotate`
    keeps all rows and adds `language` and `language_score`, and `language_reason` if there is anything to fail.
    """

    languages: str | Sequence[str] | None = None
    _: KW_ONLY
    min_score: float | None = None
    columns: Columns = None
    annotate: bool = False

    def __post_init__(self) -> None:
        check_number(self, "min_score", high=1, optional=True)
        check_columns(self, "columns")
        check_flags(self, "annotate")
        if self.languages is None and self.annotate:
            return
        codes = [self.languages] if isinstance(self.languages, str) else self.languages
        is_list = isinstance(codes, list | tuple | set | frozenset) and all(isinstance(code, str) for code in codes)
        if not codes or not is_list:
            refuse(self, "languages", "a list of ISO 639-1 codes, such as ['en', 'de'] (or None, with annotate=True)")
        object.__setattr__(self, "languages", tuple(sorted(set(codes))))
        if unknown := [code for code in as_names(self.languages) if code not in self._identifier.codes]:
            raise SettingError(
                f"LanguageFilter: languages has {', '.join(map(repr, unknown))}, which no row would be found in. "
                f"The codes are: {', '.join(self._identifier.codes)}."
            )

    @property
    def runs_python(self) -> bool:
        return False

    @cached_property
    def _identifier(self) -> Identifier:
        return identifier()

    def facts(self) -> dict[str, Any]:
        return {"model": "py3langid", "sha256": self._identifier.sha256}

    def check(self, schema: pa.Schema) -> None:
        check_text(self, schema, self.columns)

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        texts = row_texts(batch, self.columns, rejected=False)
        found, scores = self._identifier.identify(texts, as_names(self.languages))
        empty = lacks_text(batch, self.columns)
        wanted = ~empty
        if self.languages is not None:
            wanted &= to_numpy(pc.is_in(found, to_arrow(list(self.languages))))
        ledger.measure("language_score", scores[wanted], low=self.min_score, reason=UNSURE)
        other, unsure = ~empty & ~wanted, wanted & (scores < (self.min_score or 0))
        if self.annotate:
            batch = annotated(self, batch, language=found, language_score=scores)
            if self.languages is None and self.min_score is None:
                return batch
            return annotated(
                self, batch, language_reason=flagged({NO_TEXT: empty, OTHER: other, UNSURE: unsure}, ledger)
            )
        ledger.record(batch, np.flatnonzero(empty), NO_TEXT)
        for reason, mask, limit in ((OTHER, other, {}), (UNSURE, unsure, {"limit": self.min_score})):
            rows = np.flatnonzero(mask)
            ledger.record(
                batch, rows, reason, language=found.take(to_arrow(rows)), language_score=scores[rows], **limit
            )
        return batch.filter(to_arrow(wanted & ~unsure))
