import math
import random
from collections import Counter
from itertools import chain, islice, repeat

import numpy as np
import pytest

from curate import ColumnDifficultyScorer, CurateError, Filter, Pipeline, SequencePacker
from curate_train.data import orders
from curate_train.data.feed import has_split, open_feed
from curate_train.data.loaders import CurriculumIterator, LengthBucketingIterator, Loader, WeightedDataMixer
from loaded import assert_same_after_restore, epoch_of, in_splits, numbers, rows, take


def composed(rng):
    """A random nest of loaders, and the numbers of its rows if each must come once in an epoch."""
    made, whole = [], True

    def build(depth):
        nonlocal whole
        kind = rng.choice(["rows", "mix", "mix", "curriculum"]) if depth else "rows"
        if kind == "rows":
            data = rows(rng.randint(12, 70), first=len(made), seed=rng.random())
            made.extend(row["number"] for row in data)
            return Loader(data, shuffle=rng.choice([None, None, False]))
        if kind == "curriculum":
            schedule = rng.choice(["linear", "exponential", "step"])
            return CurriculumIterator(
                build(depth - 1), rng.choice(["difficulty", "length"]), schedule, rng.randint(1, 40)
            )
        policy = rng.choice(["repeat", "stop", "drain"])
        whole &= policy == "drain"
        sources = {name: (build(depth - 1), rng.uniform(1, 3)) for name in "ab"}
        return WeightedDataMixer(sources, by=rng.choice(["rows", "tokens"]), when_exhausted=policy)

    loader = build(rng.randint(0, 3))
    return LengthBucketingIterator(loader, [5, 12]) if rng.random() < 0.3 else loader, made if whole else None


@pytest.mark.parametrize("seed", [*range(1, 11), *(pytest.param(n, marks=pytest.mark.slow) for n in range(11, 30))])
def test_any_nest_resumes_exactly_on_any_ranks(seed, small_windows, monkeypatch):
    rng = random.Random(seed)
    loader, made = composed(rng)
    layouts = [(2, 6, 1), (2, 2, 3), (2, 3, 2)]
    if not isinstance(loader, LengthBucketingIterator):
        layouts += [(12, 1, 1), (1, 4, 3), (3, 2, 2)]

    def builder(batch_size, accumulation, world_size):
        settings = {"batch_size": batch_size, "accumulation": accumulation, "world_size": world_size, "seed": seed}
        return lambda: [open_feed(loader, rank=rank, **settings) for rank in range(world_size)]

    builders = [builder(*layout) for layout in rng.sample(layouts, 3)]
    feed = builders[0]()[0]
    total = feed.total_steps(2)
    stops = [feed.steps_per_epoch, rng.randint(0, total), rng.randint(0, total)]
    steps = assert_same_after_restore(builders, take, stops, total + 1)
    assert [place + 1 for place, step in enumerate(steps[:-1]) if step[1]] == [feed.steps_per_epoch, total]
    assert steps[-1][0] == 2
    for epoch in (0, 1) if made else ():
        assert sorted(number for step in steps if step[0] == epoch for number in step[2]) == made
    monkeypatch.setattr(orders, "CHUNK", 1000)
    assert take(builders[0](), total + 1) == steps


def test_a_users_loop_resumes_and_gives_each_rank_as_many_batches():
    def builder(world_size):
        settings = {"batch_size": 4 // world_size, "world_size": world_size, "seed": 1}
        return lambda: [CurriculumIterator(rows(13), num_warmup_steps=6, rank=n, **settings) for n in range(world_size)]

    def advance(loaders, count):
        ranks = [list(islice(chain.from_iterable(repeat(loader)), count)) for loader in loaders]
        return [[number for batch in batches for number in numbers(batch)] for batches in zip(*ranks, strict=True)]

    steps = assert_same_after_restore([builder(1), builder(4), builder(2)], advance, [0, 2, 4, 5, 7], 9)
    assert sorted(chain(*steps[:4])) == sorted(chain(*steps[4:8])) == list(range(13))
    assert steps[:4] != steps[4:8]
    last = builder(4)()[3]
    assert len(last) == 4 and [batch.num_targets > 0 for batch in last] == [True, True, True, False]
    assert last.epoch == 1


def test_set_epoch_keeps_a_position_within_that_epoch():
    loader = Loader(rows(9))
    first, second = epoch_of(loader), epoch_of(loader)
    loader.set_epoch(1)
    batches = iter(loader)
    head = numbers(next(batches))
    loader.set_epoch(1)
    assert head + epoch_of(loader) == second != first
    with pytest.raises(CurateError, match="moved during"):
        next(batches)


def mixer(**settings):
    return WeightedDataMixer({"small": (rows(10), 1), "large": (rows(90, first=10), 3)}, batch_size=8, **settings)


@pytest.mark.parametrize(("policy", "small", "large"), [("repeat", 30, 90), ("stop", 10, 30), ("drain", 10, 90)])
def test_what_happens_when_a_source_runs_out(policy, small, large):
    loader = mixer(when_exhausted=policy)
    epochs = [epoch_of(loader) for _ in range(3)]
    for epoch in epochs:
        assert Counter(number < 10 for number in epoch) == {True: small, False: large}
        assert np.abs(np.cumsum(np.array(epoch[:40]) < 10) - np.arange(1, 41) / 4).max() <= 1
    for source in (range(10), range(10, 100)):
        passes = np.reshape([number for number in chain(*epochs) if number in source], (-1, len(source)))
        assert (np.sort(passes) == source).all()
        assert len(set(map(tuple, passes))) == len(passes)


def test_a_mix_by_tokens_of_packs_plain_rows_and_another_mix():
    packs = Pipeline(rows(100), [SequencePacker(max_length=64)])
    inner = WeightedDataMixer({"a": (rows(50, 100, 4), 1), "b": (rows(50, 200, 30), 3)}, by="tokens")
    tokens = Counter()
    for batch in WeightedDataMixer({"packs": (packs, 0.2), "inner": (inner, 0.8)}, by="tokens", batch_size=4):
        for number, length, origin in zip(numbers(batch), batch.seq_lens, batch.origins, strict=True):
            tokens[number // 100] += length
            assert origin == f"<memory>:{number % 100 + 1}"
        assert batch.num_targets == sum(batch.seq_lens) - len(batch.seq_lens)
        for source, share in enumerate((0.2, 0.2, 0.6)):
            assert abs(tokens[source] - share * tokens.total()) <= 64


def test_held_out_rows_come_once_whatever_the_weights():
    sources = {"a": (in_splits(rows(10)), 9), "b": (in_splits(rows(20, 10)), 0), "c": (rows(5, 30), 1)}
    loader = CurriculumIterator(WeightedDataMixer(sources), batch_size=9)
    assert has_split(loader, "validation") and not has_split(loader, "test")
    feed = open_feed(loader, split="validation", batch_size=9, shuffle=False)
    assert take([feed], 1) == [(0, True, [0, 5, 10, 15, 20, 25])]
    assert set(epoch_of(loader)) == {1, 2, 3, 4, 6, 7, 8, 9, *range(30, 35)}


def test_buckets_equal_a_plain_loop(small_windows):
    data, waiting, expected = rows(203), {}, []
    for number in epoch_of(Loader(data, batch_size=50)):
        bucket = sum(len(data[number]["input_ids"]) > limit for limit in (4, 9, 15))
        waiting.setdefault(bucket, []).append(number)
        if len(waiting[bucket]) == 6:
            expected.append(waiting.pop(bucket))
    loader = LengthBucketingIterator(data, [4, 9, 15], 6)
    assert len(loader) == len(expected) + len(waiting)
    assert list(map(numbers, loader)) == expected + [waiting[bucket] for bucket in sorted(waiting)]


def test_pairs_are_bucketed_by_the_longer_reply():
    pairs = [
        {"number": n, "prompt_ids": [1], "chosen_ids": [1] * 3, "rejected_ids": [1] * (3 + n % 2)} for n in range(4)
    ]
    feed = open_feed(LengthBucketingIterator(pairs, [4], shuffle=False), batch_size=2)
    assert [step[2] for step in take([feed], 2)] == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    ("schedule", "share"),
    [
        ("linear", lambda done: 0.2 + 0.8 * done),
        ("exponential", lambda done: 0.2 ** (1 - done)),
        ("step", lambda done: 0.2 + 0.8 * math.floor(done * 3) / 3),
    ],
)
def test_the_hardest_row_follows_the_schedule(schedule, share):
    data = [{"input_ids": [number, 1], "difficulty": number**2} for number in range(3000)]
    steps = list(map(numbers, CurriculumIterator(data, "difficulty", schedule, 12, start_share=0.2, batch_size=100)))
    for done, step in enumerate(steps[:13]):
        assert share(done / 12) - 0.06 < max(step) / 3000 <= share(done / 12) + 1e-9
    assert sorted(chain(*steps)) == list(range(3000))


def test_a_warm_up_that_outlasts_an_epoch_goes_on_in_the_next():
    data = [{"input_ids": [number, 1], "difficulty": number} for number in range(200)]
    loader, plain = CurriculumIterator(data, num_warmup_steps=30, batch_size=20), Loader(data, batch_size=20)
    epochs = [epoch_of(loader) for _ in range(4)]
    assert 40 < max(epochs[1][:20]) < 80 < max(epochs[2][:20]) < 140 and max(epochs[0][:20]) == 19
    plain.set_epoch(3)
    assert epochs[3] == epoch_of(plain)


def test_difficulty_from_a_scorer_or_from_length_with_nulls_last():
    levels = ["hard", None, "easy"]
    data = [{"input_ids": [n] + [1] * (1 + n % 3), "level": levels[n % 3], "difficulty": 0} for n in range(30)]
    for difficulty, order in (
        (ColumnDifficultyScorer("level", levels=["easy", "hard"]), [2, 0, 1]),
        ("length", [0, 1, 2]),
    ):
        assert [n % 3 for n in epoch_of(CurriculumIterator(data, difficulty))] == np.repeat(order, 10).tolist()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: WeightedDataMixer({"a": "out"}), "names with data and weights"),
        (lambda: WeightedDataMixer({"a": (rows(2), math.nan)}), "'a' needs a weight"),
        (lambda: WeightedDataMixer({"a": (rows(2), 0)}), "every weight is 0"),
        (lambda: WeightedDataMixer({"a": (["text"], 1)}, by="tokens"), "Put Tokenize"),
        (lambda: mixer(when_exhausted="wait"), "when_exhausted"),
        (lambda: Loader(mixer(), batch_size=2), r"differ in batch_size: \[2, 8\]"),
        (lambda: Loader(rows(2), rank=0), "both rank and world_size"),
        (lambda: LengthBucketingIterator(rows(2), [8, 4]), "LengthBucketingIterator: boundaries"),
        (lambda: LengthBucketingIterator(rows(2), [8], 0), "batch_size"),
        (lambda: CurriculumIterator(Loader(LengthBucketingIterator(rows(2)))), "buckets on the outside"),
        (lambda: CurriculumIterator(rows(2), num_jumps=2), "num_jumps"),
        (lambda: CurriculumIterator(rows(2), "grade"), "needs a column 'grade'"),
        (lambda: CurriculumIterator([{"difficulty": None}]), "every row's difficulty is null"),
        (lambda: CurriculumIterator([{"difficulty": "easy"}]), "line 1.*levels="),
        (lambda: CurriculumIterator(rows(2), Filter(bool)), "add the column 'difficulty'"),
    ],
)
def test_settings_that_will_not_do(build, message):
    with pytest.raises(CurateError, match=message):
        list(build())
