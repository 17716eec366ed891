"""The equal budget, the search for held-out rows in training data, and the noise."""

import random
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from curate import Pipeline, SequencePacker
from curate_train.comparison.budget import Budget, BudgetedSteps, Sample
from curate_train.comparison.folders import HeldOut
from curate_train.comparison.noise import margins, student
from curate_train.comparison.overlap import NGRAM, ngrams, rows_seen
from curate_train.data.sequences import Sequences


@pytest.mark.parametrize("stages", [[], [SequencePacker(max_length=100)]], ids=["rows", "packs"])
def test_steps_hold_exactly_the_budget_and_a_pass_holds_each_row_once(tmp_path, stages):
    documents = [[number] * (2 + number * 7 % 60) for number in range(90)]
    Pipeline([{"input_ids": ids} for ids in documents], stages).run(tmp_path, workers=1)
    total = sum(map(len, documents))

    def steps(seed):
        source = BudgetedSteps(str(tmp_path), Budget(2 * total + 333, 70), seed)
        return [step.micro_batches[0]["input_ids"].to_pylist() for step in source.steps()]

    taken = steps(0)
    reached = np.cumsum([sum(map(len, step)) for step in taken])
    ahead = reached - (2 * total + 333) * np.arange(1, 71) // 70
    assert ahead[-1] == 0 and ahead.min() >= 0 and ahead.max() < 61
    sequences = [ids for step in taken for ids in step]
    assert sorted(sequences[:90]) == sorted(sequences[90:180]) == documents != sequences[:90]
    assert all(ids in documents for ids in sequences[:-1])
    assert taken == steps(0) != steps(1)


def test_hashes_are_equal_exactly_where_the_ngrams_are():
    chance = random.Random(0)
    sequences = [chance.choices([0, 1], [15, 1], k=chance.randint(1, 60)) for _ in range(200)]
    plain = [tuple(ids[at : at + NGRAM]) for ids in sequences for at in range(max(1, len(ids) - NGRAM + 1))]
    hashes, _, _ = ngrams(np.concatenate(sequences), np.array(list(map(len, sequences))))
    pairs = set(zip(plain, hashes.tolist(), strict=True))
    assert len(pairs) == len(set(plain)) == len(set(hashes.tolist())) < len(plain) / 2


def seen(held_out, training):
    """Each held-out row is a prompt and its targets."""
    samples = [
        Sample(np.array(prompt + reply), np.arange(len(prompt + reply)) >= max(1, len(prompt)), f"file:{line}")
        for line, (prompt, reply) in enumerate(held_out)
    ]
    batches = (Sequences(np.array(ids), np.ones(len(ids), bool), np.array([len(ids)]), ("",)) for ids in training)
    return rows_seen([HeldOut("set", "", "", False, samples, True)], batches)[0].tolist()


def test_copies_are_found_when_edited_embedded_cut_or_short():
    chance = random.Random(0)
    texts = [chance.choices(range(999), k=length) for length in (200, 200, 200, 200, 5, 200, 200, 5)]
    exact, edited, embedded, cut, short, quoted, _, other_short = texts
    training = [exact, [*edited[:70], 0, *edited[71:140], 0, *edited[141:]], [1] * 300 + embedded + [2] * 300]
    training += [cut[:90], cut[90:], short, quoted[:40], other_short[:4]]
    assert seen([([], ids) for ids in texts], training) == [True] * 5 + [False] * 3


def test_a_shared_system_prompt_is_no_leak_and_a_page_with_many_near_copies_is():
    chance = random.Random(0)
    system, page = (chance.choices(range(999), k=300) for _ in range(2))
    chats = [(system + chance.choices(range(999), k=12), chance.choices(range(999), k=3)) for _ in range(60)]
    assert seen(chats[:30], [prompt + reply for prompt, reply in chats[29:]]) == [False] * 29 + [True]
    copies = [([], [*page[:150], 1000 + number, *page[151:]]) for number in range(30)]
    assert all(seen(copies, [page]))


@pytest.mark.parametrize("freedom", [1, 2, 4, 29, 5000])
def test_the_quantile_is_scipys(freedom):
    assert student(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=1e-4)


def test_margins_are_those_of_paired_t_tests():
    differences = np.random.RandomState(0).normal(1, 1, (4, 30))
    intervals = (stats.ttest_1samp(differences.mean(axis) / 7, 0).confidence_interval() for axis in (1, 0))
    expected = [(high - low) / 2 for low, high in intervals]
    assert margins(differences, np.full(30, 7.0)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("of_seeds", "of_rows"), [(1, 0), (0, 5), (1, 5)])
def test_about_one_in_twenty_of_no_real_differences_or_fewer_pass_the_margin(of_seeds, of_rows):
    chance, verdicts = np.random.RandomState(0), Counter()
    for _ in range(400):
        targets = chance.randint(5, 200, 40).astype(float)
        sums = (chance.normal(0, of_seeds, (3, 1)) + chance.normal(0, of_rows, 40)) * targets
        verdicts[bool(abs(sums.mean(0).sum() / targets.sum()) > np.hypot(*margins(sums, targets)))] += 1
    assert verdicts[True] / 400 < 0.08
