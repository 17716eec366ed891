"""Cuts a list of stages into phases, at each corpus stage."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from curate.engine.accounts import Account, flat_origins
from curate.engine.decide import Decided
from curate.engine.shuffle import Shuffled
from curate.io.source import Shard
from curate.ledger import Ledger
from curate.memo import Memo
from curate.stage import CorpusStage, Stage
from curate.values import concat

BATCH_BYTES = 4 << 20
READ = "read"  # The name under which unreadable lines are dropped.
WRITE = "write"  # And that under which the report has the time to write rows.


@dataclass(frozen=True)
class Step:
    """A stage within one run. `checked` is false when no row of the sample got this far."""

    name: str
    stage: Stage
    fingerprint: str = ""
    checked: bool = False
    memo: Memo | None = None

    @property
    def redacts(self) -> bool:
        return self.stage.scrubber() is not None


def steps_of(stages: Sequence[Stage]) -> list[Step]:
    """Each run works on copies, so that nothing a stage loaded in an earlier run can be stale."""
    seen: Counter[str] = Counter()
    steps = []
    for stage in stages:
        name = type(stage).__name__
        seen[name] += 1
        steps.append(Step(name if seen[name] == 1 else f"{name}_{seen[name]}", copy.copy(stage)))
    return steps


def with_memo(steps: Sequence[Step], memo: Memo) -> list[Step]:
    return [replace(step, memo=memo) if step.stage.is_costly else step for step in steps]


@dataclass(frozen=True)
class Unpacked:
    """Part of a shard that was too large for one task, and has been read and counted."""

    file: Shuffled
    size: int
    runs_python = False


Input = Shard | Unpacked | Decided


@dataclass(frozen=True)
class Phase:
    """What each task does: apply the `opening` stage's verdicts, if there is one, then run the steps."""

    opening: Step | None
    steps: tuple[Step, ...]
    batch_size: int | None = None
    redactors: tuple[Stage, ...] = ()
    reported: bool = True

    @property
    def closing(self) -> CorpusStage | None:
        last = self.steps[-1].stage if self.steps else None
        return last if isinstance(last, CorpusStage) else None

    @property
    def all_steps(self) -> tuple[Step, ...]:
        return (self.opening, *self.steps) if self.opening else self.steps

    @property
    def wants_gpu(self) -> bool:
        """A redactor runs its model on the drops of every phase."""
        if self.opening is not None and getattr(self.opening.stage, "applies_on_gpu", False):
            return True
        return any(stage.wants_gpu for stage in (*(step.stage for step in self.steps), *self.redactors))

    def accounts(self) -> dict[str, Account]:
        names = [READ] * (self.opening is None) + [step.name for step in self.all_steps]
        accounts = {name: Account(name, self.redactors, self.reported) for name in names}
        for step in self.all_steps:
            accounts[step.name].ledger.memo = step.memo
        return accounts

    def flow(self, rows: Input, accounts: dict[str, Account]) -> Iterator[pa.RecordBatch]:
        """One batch out, perhaps empty, for each batch in. `batch_size` has no effect on these boundaries."""
        unchecked = {step.name for step in self.steps if not step.checked}
        for batch in self._opened(rows, accounts):
            yield self._through_steps(batch, accounts, unchecked)

    def _opened(self, rows: Input, accounts: dict[str, Account]) -> Iterator[pa.RecordBatch]:
        if isinstance(rows, Unpacked):
            yield from rows.file.batches(0)
            return
        if not isinstance(rows, Decided):
            account = accounts[READ]
            batches = rows.batches(account.ledger)
            while True:
                with account.timed():
                    batch = next(batches, None)
                if batch is None:
                    break
                account.passed(batch)
                account.origins_in += len(flat_origins(batch))
                yield batch
            account.rows_in = account.rows_out + account.ledger.reasons.total()
            account.origins_in += account.ledger.reasons.total()
            return
        assert self.opening is not None and isinstance(self.opening.stage, CorpusStage)
        account = accounts[self.opening.name]
        for batch, verdicts in rows.pieces():
            batch = account.run(partial(_apply, self.opening.stage, verdicts), batch)
            account.passed(batch)
            if self.reported:
                account.observed.count_classes(batch, self.opening.stage.class_columns)
            yield from _slices(batch, -(-len(batch) // max(1, batch.nbytes // BATCH_BYTES)))

    def _through_steps(
        self, batch: pa.RecordBatch, accounts: dict[str, Account], unchecked: set[str]
    ) -> pa.RecordBatch:
        for step in self.steps:
            if not len(batch):
                break
            if step.name in unchecked:
                step.stage.check(batch.schema)
                unchecked.remove(step.name)
            account = accounts[step.name]
            account.rows_in += len(batch)
            # Joined again after each step, so that the next sees the same columns and types for any batch size.
            pieces = _slices(batch, self.batch_size or len(batch))
            batch = concat([account.run(step.stage.process, piece) for piece in pieces])
            if not isinstance(step.stage, CorpusStage):
                account.passed(batch)
        return batch


def _apply(stage: CorpusStage, verdicts: pa.RecordBatch, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
    return stage.apply(batch, verdicts, ledger)


def _slices(batch: pa.RecordBatch, rows: int) -> Iterable[pa.RecordBatch]:
    return [batch.slice(start, rows) for start in range(0, len(batch), rows)] if len(batch) else [batch]


def phases_of(
    steps: Sequence[Step], batch_size: int | None, redactors: tuple[Stage, ...], reported: bool
) -> list[Phase]:
    phases = []
    opening, start = None, 0
    for index, step in enumerate(steps):
        if isinstance(step.stage, CorpusStage):
            phases.append(Phase(opening, tuple(steps[start : index + 1]), batch_size, redactors, reported))
            opening, start = step, index + 1
    return [*phases, Phase(opening, tuple(steps[start:]), batch_size, redactors, reported)]
