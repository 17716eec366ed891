"""Data whose rows can be told apart, and the checks that every loader must pass."""

import json
import random
from contextlib import closing
from itertools import islice

from curate import Map, Pipeline
from curate.io import memory


def rows(count, first=0, longest=20, seed=0):
    """A row's first token is its number."""
    rng = random.Random(seed)
    return [
        {"input_ids": [number, *[1] * rng.randint(1, longest - 1)], "difficulty": rng.random(), "number": number}
        for number in range(first, first + count)
    ]


def folder(path, data, monkeypatch, part_bytes=2000, stages=()):
    with monkeypatch.context() as patch:
        patch.setattr(memory, "SHARD_BYTES", part_bytes)
        Pipeline(data, stages).run(path, workers=1, progress=False, summary=False)
    return path


def in_splits(data):
    """Every fifth row is for validation."""
    return Pipeline(data, [Map(lambda row: {**row, "_split": "train" if row["number"] % 5 else "validation"})])


def numbers(batch):
    """Of the rows in a PaddingFreeBatch."""
    return [] if batch.origins == ("<filler>:0",) else batch.input_ids[0, batch.cu_seqlens[:-1]].tolist()


def epoch_of(loader):
    return [number for batch in loader for number in numbers(batch)]


def take(feeds, count):
    """The next steps of all ranks together: the epoch, whether it ends, and the numbers of the rows in order."""
    ranks = []
    for feed in feeds:
        with closing(feed.steps()) as steps:
            ranks.append(list(islice(steps, count)))
    taken = []
    for steps in zip(*ranks, strict=True):
        ((epoch, ends),) = {(step.epoch, step.ends_epoch) for step in steps}
        batches = [
            batch for together in zip(*(step.micro_batches for step in steps), strict=True) for batch in together
        ]
        taken.append((epoch, ends, [number for batch in batches for number in batch["number"].to_pylist()]))
    return taken


def assert_same_after_restore(builders, advance, stops, total):
    """A run that is rebuilt from its saved state at each stop gives what an unbroken one does, which is returned.

    Each builder gives a list of loaders or feeds, one for each rank; they take turns. `advance(ranks, count)` gives
    the next steps.
    """
    unbroken = advance(builders[0](), total)
    state, resumed = None, []
    for turn, stop in enumerate([*sorted(stops), total]):
        ranks = builders[turn % len(builders)]()
        for rank in ranks if state else ():
            rank.load_state_dict(json.loads(state))
        resumed += advance(ranks, stop - len(resumed))
        (state,) = {json.dumps(rank.state_dict()) for rank in ranks}
        assert len(state) < 200
    assert resumed == unbroken
    return unbroken
