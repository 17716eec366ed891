import gzip
import json
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from curate.errors import SettingError
from curate_train import CompositeRewardFunction, RuleBasedRewardFunction
from curate_train.rewards.answers import final_number
from curate_train.rewards.functions import as_reward


def test_the_answer_check_agrees_with_the_flags_of_gsm8ks_model_solutions(data):
    solutions = gzip.decompress((data / "benchmarks/gsm8k_model_solutions.jsonl.gz").read_bytes())
    reward, agreed = RuleBasedRewardFunction().require_answer("ground_truth"), []
    for row in map(json.loads, solutions.splitlines()):
        for tried in (each for each in row.values() if isinstance(each, dict)):
            agreed.append(reward(tried["solution"], ground_truth=row["ground_truth"]) == tried["is_correct"])
    assert len(agreed) == 5276 and sum(agreed) / len(agreed) > 0.995


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7, so she has 1,234.50 dollars.", Fraction("1234.5")),
        ("The answer is 12 apples, in 3 bags.", 12),
        ("The answer is 5. No: the answer is -$6", -6),
        ("so 9 #### 72\nThe answer is clear", 72),
        (r"$\boxed{\frac{3}{4}}$ of 8", Fraction(3, 4)),
        (r"**Answer**: 1{,}000 in 2 days", 1000),
        ("10-3", 3),
        ("rooms 1,2,3", 3),
        ("x = −2", -2),
        ("about .5", Fraction(1, 2)),
        ("It ends.5", 5),
        ("1/0", None),
        ("none", None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == number


@given(st.text("0123456789.,-/ #A:\n", max_size=30), st.integers(-(10**12), 10**12))
def test_a_marked_answer_is_found_after_any_text(before, number):
    assert final_number(f"{before}\n#### {number:,}") == number
    assert final_number(before + "9" * 5000) != 0.5


def test_rules_add_up():
    rules = RuleBasedRewardFunction().penalize_length(12, 0.25, unit="characters").require_json_format(0.5)
    rules.require_pattern(r'"n"', 2).require_answer("n", 4)
    cases = {'{"n": 7}': 6.5, '{"n":        8}': 2.25, "7": 4, '{"n": NaN}': 2, "[" * 100_000: -0.25}
    assert {text: rules(text, n=7.0) for text in cases} == cases
    assert rules("0.0000001", n=1e-7) == 4
    assert rules("7", n=None) is None and rules("7", n="seven") is None


def test_a_sum_logs_each_part_and_fails_with_any():
    def inverse(n):
        return 1 / n

    reward = CompositeRewardFunction([(inverse, 3), inverse]).add(RuleBasedRewardFunction().penalize_length(1), 0.5)
    good, bad = reward._scores([{"n": n, "completion_ids": [5, 6]} for n in (2, 0)])
    assert good.value == 1.5 and good.parts == {"inverse": 0.5, "inverse_2": 0.5, "rules": -1, "rules/length": -1}
    assert bad.value is None and "inverse raised ZeroDivisionError" in bad.failure


def test_a_reward_written_for_trl_gets_lists_and_loses_only_the_rows_that_fail():
    def theirs(prompts, completions, n, **_):
        return [
            len(prompt) + len(reply[0]["content"]) / each
            for prompt, reply, each in zip(prompts, completions, n, strict=True)
        ]

    samples = [{"prompt": [{"role": "user", "content": "?"}], "completion": "abcd", "n": n} for n in (1, 0, 2)]
    assert [score.value for score in as_reward(theirs)._scores(samples)] == [5, None, 3]


@pytest.mark.parametrize("value", [None, float("nan"), float("inf"), "1", [1, 2]])
def test_what_is_no_finite_number_is_a_failure(value):
    assert as_reward(lambda: value)() is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RuleBasedRewardFunction()("a"), "has no rules"),
        (lambda: CompositeRewardFunction()("a"), "has no parts"),
        (lambda: RuleBasedRewardFunction().require_pattern("("), "no regular expression"),
        (lambda: RuleBasedRewardFunction().penalize_length(5, -1), "neither below 0"),
        (lambda: RuleBasedRewardFunction().require_answer()("a", solution=1), "needs 'answer', and there are only"),
        (lambda: CompositeRewardFunction().add(len), "must take its arguments by name"),
        (lambda: CompositeRewardFunction().add("answer"), "not a str"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(SettingError, match=message):
        make()
