"""The quality and repetition rules of Gopher (Rae et al., 2021, appendix A.1). A limit of None turns its rule off."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import ClassVar

import numpy as np

from curate.settings import check_choice, check_flags, check_number, check_order, refuse
from curate.text.english import word_list
from curate.text.measures import ellipses, is_english
from curate.text.rules import Measures, Rule, RuleFilter, share
from curate_kernels.cpu.lines import ELLIPSIS, split_lines
from curate_kernels.cpu.repetition import repeated_lines, repeated_ngrams, repeated_paragraphs
from curate_kernels.cpu.text import Text, count, sums
from curate_kernels.cpu.word_counts import count_words
from curate_kernels.cpu.words import split_words

BULLETS = "•‣▪◦●・-*"
_LONGEST_NGRAM = 100


@dataclass(frozen=True, kw_only=True)
class GopherQualityFilter(RuleFilter):
    """Drop text that does not look like prose.

    The rules on word length and stop words are for English: `english` says whether the text is, and None decides
    for each row. `min_stop_words` counts different ones.
    """

    _prefix: ClassVar[str] = "gopher_quality"

    min_words: int | None = 50
    max_words: int | None = 100_000
    min_mean_word_length: float | None = 3
    max_mean_word_length: float | None = 10
    max_hash_ratio: float | None = 0.1
    max_ellipsis_ratio: float | None = 0.1
    max_bullet_lines: float | None = 0.9
    max_ellipsis_lines: float | None = 0.3
    min_words_with_letter: float | None = 0.8
    min_stop_words: int | None = 2
    stop_words: Sequence[str] = ("the", "be", "to", "of", "and", "that", "have", "with")
    english: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "min_words", "max_words", whole=True, optional=True)
        check_number(self, "min_mean_word_length", "max_mean_word_length", optional=True)
        check_number(self, "max_hash_ratio", "max_ellipsis_ratio", optional=True)
        check_number(self, "max_bullet_lines", "max_ellipsis_lines", "min_words_with_letter", high=1, optional=True)
        check_order(self, "min_words", "max_words")
        check_order(self, "min_mean_word_length", "max_mean_word_length")
        check_choice(self, "english", (True, False, None))
        listed = self.stop_words
        if not isinstance(listed, list | tuple) or not all(isinstance(w, str) and w.split() == [w] for w in listed):
            refuse(self, "stop_words", "a list of single words")
        check_number(self, "min_stop_words", high=len(listed), whole=True, optional=True)

    def _rules(self) -> list[Rule]:
        return [
            Rule("too_short", "words", low=self.min_words),
            Rule("too_long", "words", high=self.max_words),
            Rule("short_words", "mean_word_length", low=self.min_mean_word_length),
            Rule("long_words", "mean_word_length", high=self.max_mean_word_length),
            Rule("too_many_hashes", "hash_ratio", high=self.max_hash_ratio),
            Rule("too_many_ellipses", "ellipsis_ratio", high=self.max_ellipsis_ratio),
            Rule("bullet_lines", "bullet_lines", high=self.max_bullet_lines),
            Rule("ellipsis_lines", "ellipsis_lines", high=self.max_ellipsis_lines),
            Rule("few_words_with_letter", "words_with_letter", low=self.min_words_with_letter),
            Rule("few_stop_words", "stop_words", low=self.min_stop_words),
        ]

    def _measure(self, text: Text) -> Measures:
        words, lines = split_words(text), split_lines(text)
        counts, line_counts = count_words(words), np.diff(lines.offsets)
        english = is_english(self.english, words, counts)
        bullets = np.isin(lines.firsts, list(map(ord, BULLETS)), kind="sort")
        return {
            "words": counts.words,
            "mean_word_length": np.where(english, share(counts.characters, counts.words), np.nan),
            "hash_ratio": count(text, "#") / np.maximum(counts.words, 1),
            "ellipsis_ratio": ellipses(text) / np.maximum(counts.words, 1),
            "bullet_lines": share(sums(bullets, lines.offsets), line_counts),
            "ellipsis_lines": share(sums(lines.lasts == ELLIPSIS, lines.offsets), line_counts),
            "words_with_letter": share(counts.with_letter, counts.words),
            "stop_words": np.where(english, word_list(" ".join(self.stop_words)).count(words)[1], np.nan),
        }


@dataclass(frozen=True, kw_only=True)
class GopherRepetitionFilter(RuleFilter):
    """Drop text that repeats its own lines, paragraphs or word n-grams.

    The n-gram limits map n to a share of the characters in words. As in the paper, every occurrence of a repeated
    n-gram counts, and overlaps count once. `count_first=False` leaves out the first occurrence, as datatrove does.
    """

    _prefix: ClassVar[str] = "gopher_repetition"

    max_duplicate_paragraphs: float | None = 0.3
    max_duplicate_paragraph_chars: float | None = 0.2
    max_duplicate_lines: float | None = 0.3
    max_duplicate_line_chars: float | None = 0.2
    max_top_ngram_chars: Mapping[int, float] | None = field(default_factory=lambda: {2: 0.2, 3: 0.18, 4: 0.16})
    max_duplicate_ngram_chars: Mapping[int, float] | None = field(
        default_factory=lambda: {5: 0.15, 6: 0.14, 7: 0.13, 8: 0.12, 9: 0.11, 10: 0.1}
    )
    count_first: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "max_duplicate_paragraphs", "max_duplicate_paragraph_chars", high=1, optional=True)
        check_number(self, "max_duplicate_lines", "max_duplicate_line_chars", high=1, optional=True)
        check_flags(self, "count_first")
        for name in ("max_top_ngram_chars", "max_duplicate_ngram_chars"):
            limits = getattr(self, name)
            if limits is not None and not (isinstance(limits, Mapping) and all(map(_is_limit, limits.items()))):
                refuse(self, name, f"a dict from n (2 to {_LONGEST_NGRAM}) to a share from 0 to 1, or None")

    def _rules(self) -> list[Rule]:
        limits = {
            "duplicate_paragraphs": self.max_duplicate_paragraphs,
            "duplicate_paragraph_chars": self.max_duplicate_paragraph_chars,
            "duplicate_lines": self.max_duplicate_lines,
            "duplicate_line_chars": self.max_duplicate_line_chars,
            **{f"top_{n}gram_chars": most for n, most in sorted((self.max_top_ngram_chars or {}).items())},
            **{f"duplicate_{n}gram_chars": most for n, most in sorted((self.max_duplicate_ngram_chars or {}).items())},
        }
        return [Rule(name, name, high=most) for name, most in limits.items()]

    def _measure(self, text: Text) -> Measures:
        lines, measures = split_lines(text), {}
        for unit, repeats in (("paragraph", repeated_paragraphs(lines)), ("line", repeated_lines(lines))):
            measures[f"duplicate_{unit}s"] = share(repeats.repeated_items, repeats.items)
            measures[f"duplicate_{unit}_chars"] = share(repeats.repeated_characters, repeats.characters)
        tops, duplicates = sorted(self.max_top_ngram_chars or ()), sorted(self.max_duplicate_ngram_chars or ())
        if tops or duplicates:
            words = split_words(text)
            covered = repeated_ngrams(words, max(tops + duplicates), max(tops, default=0), self.count_first)
            top, repeated = share(np.stack(covered), count_words(words).characters)
            measures |= {f"top_{n}gram_chars": top[n] for n in tops}
            measures |= {f"duplicate_{n}gram_chars": repeated[n] for n in duplicates}
        return measures


def _is_limit(entry: tuple[object, object]) -> bool:
    n, most = entry
    return isinstance(n, int) and 2 <= n <= _LONGEST_NGRAM and isinstance(most, Real) and 0 <= float(most) <= 1
