"""The line rules of FineWeb (Penedo et al., 2024)."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from curate.settings import check_number
from curate.text.measures import lacks_stops
from curate.text.rules import Measures, Rule, RuleFilter, share
from curate_kernels.cpu.characters import TERMINAL
from curate_kernels.cpu.lines import ELLIPSIS, last_is, split_lines
from curate_kernels.cpu.repetition import repeated_lines
from curate_kernels.cpu.text import Text, count, sums
from curate_kernels.cpu.word_counts import count_words
from curate_kernels.cpu.words import split_words


@dataclass(frozen=True, kw_only=True)
class FineWebFilter(RuleFilter):
    """Drop pages that are mostly menus, lists or repeated lines. A limit of None turns its rule off."""

    _prefix: ClassVar[str] = "fineweb"

    min_punctuated_lines: float | None = 0.12
    max_short_lines: float | None = 0.67
    short_line_length: int = 30
    max_duplicate_line_chars: float | None = 0.01
    max_newlines_per_word: float | None = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "min_punctuated_lines", "max_short_lines", "max_duplicate_line_chars", high=1, optional=True)
        check_number(self, "max_newlines_per_word", optional=True)
        check_number(self, "short_line_length", whole=True)

    def _rules(self) -> list[Rule]:
        return [
            Rule("few_punctuated_lines", "punctuated_lines", low=self.min_punctuated_lines),
            Rule("short_lines", "short_lines", high=self.max_short_lines),
            Rule("duplicate_line_chars", "duplicate_line_chars", high=self.max_duplicate_line_chars),
            Rule("list_like", "newlines_per_word", high=self.max_newlines_per_word),
        ]

    def _measure(self, text: Text) -> Measures:
        lines, counts = split_lines(text), count_words(split_words(text))
        repeats = repeated_lines(lines)
        punctuated = sums(last_is(lines, TERMINAL) | (lines.lasts == ELLIPSIS), lines.offsets)
        return {
            "punctuated_lines": np.where(lacks_stops(counts), np.nan, share(punctuated, repeats.items)),
            "short_lines": share(sums(lines.widths <= self.short_line_length, lines.offsets), repeats.items),
            "duplicate_line_chars": share(repeats.repeated_characters, repeats.characters),
            "newlines_per_word": count(text, "\n") / np.maximum(counts.words, 1),
        }
