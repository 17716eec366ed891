import pytest

from curate import ColumnDifficultyScorer, CurateError, LengthDifficultyScorer


def scores(stage, rows):
    return [row[stage.column] for row in stage(rows)]


def test_lengths_of_every_kind_of_row():
    turns = [{"role": role, "content": "one two"} for role in ("system", "user", "assistant")]
    rows = [{"text": "déjà vu, again"}, {"text": ""}, {"text": None}, {"messages": turns}]
    assert scores(LengthDifficultyScorer(), rows) == [3, 0, None, 4]
    assert scores(LengthDifficultyScorer(unit="characters", column="size"), rows) == [14, 0, None, 16]
    assert scores(LengthDifficultyScorer(columns="a"), [{"a": "x y", "text": "z"}]) == [2]
    tokenised = [{"input_ids": [1, 2, 3]}, {"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [3, 4]}]
    assert scores(LengthDifficultyScorer(unit="tokens"), tokenised) == [3, 4]


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([3, None, -1], {}, [3, None, -1]),
        ([0.25, float("nan")], {"higher_is_easier": True}, [-0.25, None]),
        (["3.10", " +4 ", "", "1e2", ".5"], {}, [3.1, 4, None, 100, 0.5]),
        ([1, "2", True, None], {}, [1, 2, 1, None]),
        (["hard", None, "easy", 3], {"levels": ["easy", 3, "hard"]}, [2, None, 0, 1]),
    ],
)
def test_a_column(values, options, expected):
    assert scores(ColumnDifficultyScorer("level", **options), [{"level": value} for value in values]) == expected


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ColumnDifficultyScorer("level"), "line 2: .* needs a number in 'level', not 'hard'"),
        (lambda: ColumnDifficultyScorer("level", levels=["1"]), "line 2: 'level' is 'hard', which is not in"),
        (lambda: ColumnDifficultyScorer("level", levels=["a", "a"]), "different labels"),
        (lambda: LengthDifficultyScorer(column="text"), "would replace"),
        (lambda: ColumnDifficultyScorer("nope"), "needs a column 'nope'"),
        (lambda: LengthDifficultyScorer(unit="tokens"), "put Tokenize before it"),
        (lambda: LengthDifficultyScorer(unit="tokens", columns="text"), "columns must be None"),
        (lambda: LengthDifficultyScorer(column="_split"), "not reserved"),
    ],
)
def test_mistakes(build, message):
    with pytest.raises(CurateError, match=message):
        build()([{"level": "1", "text": "a"}, {"level": "hard", "text": "b"}])
