"""Runs the stages one by one on a few rows: to check them before any work, and for `preview`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from curate.engine.corpus import Purpose
from curate.engine.plan import Step
from curate.engine.run import Run
from curate.engine.schedule import Scheduler
from curate.engine.work import temporary_work
from curate.executors.local import LocalExecutor
from curate.io.memory import MemoryShard
from curate.io.parts import read_dropped
from curate.io.source import Source
from curate.values import concat

# The larger sample is tried when a filter leaves nothing of the smaller one for the stages after it.
SAMPLE_SIZES = (64, 1024)
# A costly stage gets only this many, since the run may not want them: a sampler before it decides anew on all rows.
COSTLY_SAMPLE = 4


@dataclass(frozen=True)
class Trial:
    """What one stage did to the sample."""

    name: str
    before: pa.RecordBatch
    after: pa.RecordBatch
    dropped: pa.Table


def first_rows(rows: Iterable[pa.RecordBatch], count: int) -> pa.RecordBatch | None:
    batches: list[pa.RecordBatch] = []
    for batch in rows:
        batches.append(batch[:count])
        count -= len(batches[-1])
        if not count:
            break
    return concat(batches) if batches else None


def trials(steps: Sequence[Step], sample: pa.RecordBatch, purpose: Purpose) -> Iterator[Trial]:
    """Stops early if no row is left."""
    with temporary_work() as work:
        for step in steps:
            if not len(sample):
                return
            if purpose == "check" and step.stage.is_costly:
                sample = sample[:COSTLY_SAMPLE]
            scheduler = Scheduler(LocalExecutor(1), work)
            run = Run([replace(step, checked=False)], [MemoryShard(sample)], scheduler, purpose=purpose)
            after = concat(list(run.batches()) or [sample[:0]])
            yield Trial(step.name, sample, after, read_dropped(run.files("dropped")))
            sample = after


def checked(
    steps: Sequence[Step], source: Source, exclude: str | None = None
) -> tuple[list[Step], pa.RecordBatch | None]:
    """Check the steps on a sample, and give what is left of it, if anything.

    This also loads their kernels and models, once, before workers start.
    """
    done: list[Trial] = []
    left = None
    for size in SAMPLE_SIZES:
        left = sample = first_rows(source.head(exclude), size)
        if sample is None:
            break
        done = list(trials(steps, sample, "check"))
        left = done[-1].after if done else sample
        if len(done) == len(steps) or len(sample) < size:
            break
    return [replace(step, checked=index < len(done)) for index, step in enumerate(steps)], left or None
