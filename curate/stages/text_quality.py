"""A general quality filter, for documents and conversations."""

from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from curate.ledger import Ledger
from curate.settings import check_choice, check_flags, check_number, check_order, refuse
from curate.text.editing import EMPTIED, IDENTICAL, check_editable, edit_text, made_identical
from curate.text.html import remove_html
from curate.text.measures import ellipses, is_english
from curate.text.rules import Measures, Rule, RuleFilter, share
from curate_kernels.cpu.lines import split_lines
from curate_kernels.cpu.repetition import repeated_lines
from curate_kernels.cpu.text import Text, count
from curate_kernels.cpu.word_counts import count_words
from curate_kernels.cpu.words import split_words

if TYPE_CHECKING:
    from curate.tokens import Tokenizer


@dataclass(frozen=True, kw_only=True)
class TextQualityFilter(RuleFilter):
    """Drop text that is too short, too long, full of symbols, repetitive, or not made of words.

    Tokens are words, unless `tokenizer` names a model or its folder. Symbols are `#` and ellipses. `remove_html`
    strips markup first, and the stripped text goes on. The rule on word length is for English: `english` says whether
    the text is, and None decides for each row. A limit of None turns its rule off.
    """

    _prefix: ClassVar[str] = "quality"

    min_tokens: int | None = 50
    max_tokens: int | None = 8192
    max_symbol_to_word_ratio: float | None = 0.1
    max_line_repetition_fraction: float | None = 0.3
    min_mean_word_length: float | None = 3.0
    remove_html: bool = False
    tokenizer: str | PathLike[str] | None = None
    english: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "min_tokens", "max_tokens", whole=True, optional=True)
        check_order(self, "min_tokens", "max_tokens")
        check_number(self, "max_symbol_to_word_ratio", "min_mean_word_length", optional=True)
        check_number(self, "max_line_repetition_fraction", high=1, optional=True)
        check_flags(self, "remove_html")
        check_choice(self, "english", (True, False, None))
        if not isinstance(self.tokenizer, str | PathLike | None):
            refuse(self, "tokenizer", "a model's name or folder, or None")

    @property
    def runs_python(self) -> bool:
        return self.remove_html or self.tokenizer is not None

    @cached_property
    def _tokenizer(self) -> "Tokenizer | None":
        if self.tokenizer is None:
            return None
        from curate.tokens import load_tokenizer

        return load_tokenizer(self.tokenizer)

    def facts(self) -> dict[str, Any]:
        return {} if self._tokenizer is None else dict(self._tokenizer.facts())

    def check(self, schema: pa.Schema) -> None:
        super().check(schema)
        if self.remove_html:
            check_editable(self, schema, self.columns)

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        if not self.remove_html:
            return super().process(batch, ledger)
        edited, emptied = edit_text(batch, self.columns, remove_html)
        measures = self._measure_all(self._texts(edited))
        measures["has_emptied_message"] = emptied.astype(float)
        measures["has_identical_replies"] = made_identical(batch, edited).astype(float)
        return self._judge(edited, measures, ledger)[0]

    def _rules(self) -> list[Rule]:
        after_editing = [Rule(EMPTIED, "has_emptied_message", high=0), Rule(IDENTICAL, "has_identical_replies", high=0)]
        return [
            *(after_editing if self.remove_html else []),
            Rule("too_short", "tokens", low=self.min_tokens),
            Rule("too_long", "tokens", high=self.max_tokens),
            Rule("too_many_symbols", "symbol_to_word_ratio", high=self.max_symbol_to_word_ratio),
            Rule("repeated_lines", "line_repetition_fraction", high=self.max_line_repetition_fraction),
            Rule("short_words", "mean_word_length", low=self.min_mean_word_length),
        ]

    def _measure_all(self, texts: pa.Array) -> Measures:
        measures = super()._measure_all(texts)
        if self._tokenizer is not None:
            measures["tokens"] = self._tokenizer.count(texts).astype(float)
        return measures

    def _measure(self, text: Text) -> Measures:
        words = split_words(text)
        counts, lines = count_words(words), repeated_lines(split_lines(text))
        english = is_english(self.english, words, counts)
        # Numbers are left out where there is anything else, or sums would pass for short words.
        length = np.where(
            counts.with_letter > 0,
            share(counts.characters_with_letter, counts.with_letter),
            share(counts.characters, counts.words),
        )
        return {
            "tokens": counts.words,
            "symbol_to_word_ratio": (count(text, "#") + ellipses(text)) / np.maximum(counts.words, 1),
            "line_repetition_fraction": share(lines.repeated_items, lines.items),
            "mean_word_length": np.where(english, length, np.nan),
        }
