"""Each threshold of the published filters has its paper's value by default, and is a setting that acts."""

from dataclasses import replace

import pytest

from curate import C4Filter, FineWebFilter, GopherQualityFilter, GopherRepetitionFilter, Pipeline

LINES = [f"The walker{n} and the guide{n} went to a{n} far lake{n} with care{n}." for n in range(10)]
PAGE = "\n".join(LINES)
TWICE = "\n\n".join([*LINES[:5], *LINES[:4]])


def page(pattern):
    return "\n".join(map(pattern.format, LINES))


def reasons(stage, text):
    return [row["reason"] for row in Pipeline([text], [stage]).collect(with_dropped=True)[1].to_pylist()]


@pytest.mark.parametrize(
    ("stage", "setting", "default", "looser", "text"),
    [
        (GopherQualityFilter(), "max_mean_word_length", 10, 30, page("{} " + "x" * 150)),
        (GopherQualityFilter(), "max_hash_ratio", 0.1, 0.5, page("{} #a #b")),
        (GopherQualityFilter(), "max_ellipsis_ratio", 0.1, 0.5, page("So... well... {}")),
        (GopherQualityFilter(), "max_bullet_lines", 0.9, 1, page("- {}")),
        (GopherQualityFilter(), "max_ellipsis_lines", 0.3, 1, page("{}..")),
        (GopherQualityFilter(), "min_words_with_letter", 0.8, 0.5, page("{} 100 200 300 400")),
        (GopherRepetitionFilter(), "max_duplicate_paragraphs", 0.3, 1, TWICE),
        (GopherRepetitionFilter(max_duplicate_paragraphs=1), "max_duplicate_paragraph_chars", 0.2, 1, TWICE),
        (GopherRepetitionFilter(), "max_duplicate_lines", 0.3, 1, TWICE.replace("\n\n", "\n")),
        (FineWebFilter(), "min_punctuated_lines", 0.12, 0, page("{} so")),
        (FineWebFilter(), "max_short_lines", 0.67, 1, "\n".join(f"We saw lake {n} by day." for n in range(9))),
        (FineWebFilter(), "short_line_length", 30, 10, "\n".join(f"We saw lake {n} by day." for n in range(9))),
        (FineWebFilter(), "max_duplicate_line_chars", 0.01, 0.5, f"{PAGE}\n{LINES[0]}"),
        (FineWebFilter(), "max_newlines_per_word", 0.3, 1, "\n".join(f"{'long' * 8}{n} day." for n in range(9))),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_rule_drops_by_default_and_not_when_it_is_loosened(stage, setting, default, looser, text):
    assert getattr(stage, setting) == default and reasons(stage, PAGE) == []
    (reason,) = reasons(stage, text)
    assert reason not in reasons(replace(stage, **{setting: looser}), text)


@pytest.mark.parametrize(
    ("setting", "default", "looser", "line", "left"),
    [
        ("remove_citations", True, False, "It is deep.[12] It is cold.", "\nIt is deep. It is cold."),
        ("min_words_per_line", 3, 2, "Go home.", ""),
        ("max_word_length", 1000, 2000, f"It is {'a' * 1001}.", ""),
    ],
    ids=range(3),
)
def test_c4s_line_rules(setting, default, looser, line, left):
    assert getattr(C4Filter(), setting) == default
    assert C4Filter()([f"{PAGE}\n{line}"]) == [PAGE + left]
    assert C4Filter(**{setting: looser})([f"{PAGE}\n{line}"]) == [f"{PAGE}\n{line}"]
