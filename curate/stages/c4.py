"""The line and page rules of C4 (Raffel et al., 2020, section 2.2)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa

from curate.buffers import strings
from curate.ledger import Ledger
from curate.schema import is_text
from curate.settings import check_flags, check_number, refuse
from curate.text.editing import EMPTIED, IDENTICAL, check_editable, edit_text, made_identical
from curate.text.measures import lacks_stops
from curate.text.rules import Measures, Rule, RuleFilter, joined
from curate.text.view import content_columns, pieces_of
from curate_kernels.cpu.characters import QUOTE, TERMINAL, fold
from curate_kernels.cpu.cleaning import count_sentences, join_lines, without_citations
from curate_kernels.cpu.lines import containing, last_is, split_lines
from curate_kernels.cpu.text import LONGEST_NEEDLE, Text, count, find, sums
from curate_kernels.cpu.word_counts import count_words
from curate_kernels.cpu.words import split_words

_POLICY = ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies")


@dataclass(frozen=True, kw_only=True)
class C4Filter(RuleFilter):
    """Keep only the lines that read like sentences, and drop pages with code, filler, or too little left.

    A line goes if it holds one of the `boilerplate` phrases, in any case. With `annotate`, the text stays as it is.
    A limit of None turns its rule off.
    """

    _prefix: ClassVar[str] = "c4"

    remove_citations: bool = True
    require_terminal_punctuation: bool = True
    min_words_per_line: int | None = 3
    max_word_length: int | None = 1000
    boilerplate: Sequence[str] = ("javascript", *_POLICY)
    drop_lorem_ipsum: bool = True
    drop_curly_brackets: bool = True
    min_sentences: int | None = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flags(self, "remove_citations", "require_terminal_punctuation", "drop_lorem_ipsum", "drop_curly_brackets")
        check_number(self, "min_words_per_line", "max_word_length", "min_sentences", whole=True, optional=True)
        if not isinstance(self.boilerplate, list | tuple) or not all(map(_is_phrase, self.boilerplate)):
            refuse(self, "boilerplate", f"a list of one-line phrases of 1 to {LONGEST_NEEDLE} bytes, without padding")

    def check(self, schema: pa.Schema) -> None:
        super().check(schema)
        if not self.annotate:
            check_editable(self, schema, self.columns)

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        cleaned, measures = self._clean_all(self._texts(batch))
        used = content_columns(batch, self.columns)
        is_plain = len(used) == 1 and all(is_text(batch.column(name).type) and used[name].all() for name in used)
        edited, emptied = edit_text(batch, self.columns, lambda old: cleaned if is_plain else self._clean_all(old)[0])
        measures["has_emptied_message"] = emptied.astype(float)
        measures["has_identical_replies"] = made_identical(batch, edited).astype(float)
        result, passed = self._judge(batch if self.annotate else edited, measures, ledger)
        if not self.annotate:
            ledger.count("lines_removed", measures["lines_removed"][passed].sum())
        return result

    def _rules(self) -> list[Rule]:
        return [
            Rule("lorem_ipsum", "lorem_ipsum", high=0 if self.drop_lorem_ipsum else None),
            Rule("curly_bracket", "curly_brackets", high=0 if self.drop_curly_brackets else None),
            Rule("few_sentences", "sentences", low=self.min_sentences),
            Rule(EMPTIED, "has_emptied_message", high=0),
            Rule(IDENTICAL, "has_identical_replies", high=0),
        ]

    def _measure(self, text: Text) -> Measures:
        return self._clean(text)[1]

    def _clean_all(self, texts: pa.Array) -> tuple[pa.Array, Measures]:
        cleaned, measures = zip(*map(self._clean, pieces_of(texts)), strict=True)
        return pa.concat_arrays([strings(*text) for text in cleaned]), joined(measures)

    def _clean(self, text: Text) -> tuple[Text, Measures]:
        text = without_citations(text) if self.remove_citations else text
        words, lines = split_words(text), split_lines(text)
        bounds = np.append(np.searchsorted(words.starts, lines.starts.astype(np.int32)), len(words.starts))
        counts = count_words(words, bounds)
        kept = counts.words >= (self.min_words_per_line or 0)
        if self.max_word_length is not None:
            kept &= counts.longest <= self.max_word_length
        if self.require_terminal_punctuation:
            kept &= last_is(lines, TERMINAL | QUOTE) | lacks_stops(counts)
        for phrase in self.boilerplate:
            kept[containing(lines, find(words.folded, "".join(map(fold, phrase))))] = False
        sentences = np.zeros(len(kept), np.int64)
        sentences[kept] = count_sentences(words, bounds[:-1][kept], bounds[1:][kept])
        return join_lines(text, lines, kept), {
            "lorem_ipsum": count(words.folded, "lorem ipsum"),
            "curly_brackets": count(text, "{"),
            "sentences": sums(sentences, lines.offsets),
            "lines_removed": sums(~kept, lines.offsets),
        }


def _is_phrase(phrase: object) -> bool:
    is_line = isinstance(phrase, str) and phrase == phrase.strip() and "\n" not in phrase
    return is_line and 1 <= len(str(phrase).encode()) <= LONGEST_NEEDLE
