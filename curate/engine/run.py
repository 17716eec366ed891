"""Drives the phases of one run: finds the tasks that are already done, and hands the others to the executor."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from curate.engine.accounts import StageCounts
from curate.engine.corpus import Purpose
from curate.engine.decide import Decision, decide
from curate.engine.plan import READ, Input, Phase, Step, Unpacked, phases_of
from curate.engine.schedule import Scheduler, Task
from curate.engine.shuffle import Shuffled
from curate.engine.spill import read_batches
from curate.engine.summary import Summary, count_lost
from curate.engine.tasks import close_books, run_task, unpack
from curate.engine.work import Done
from curate.executors.local import LocalExecutor
from curate.io.source import Shard
from curate.stage import CorpusStage

# A shard that could not be cut, such as a compressed file, is unpacked first if it would keep other workers waiting:
# if it is over both the bytes and the share of the input in one of these pairs.
LARGE_SHARDS = ((8 << 20, 1 / 6), (64 << 20, 1 / 32))

# Each input with what identifies it in its task's key.
Inputs = list[tuple[object, Input]]


class Run:
    def __init__(
        self,
        steps: Sequence[Step],
        shards: Sequence[Shard],
        scheduler: Scheduler,
        batch_size: int | None = None,
        purpose: Purpose = "run",
        reported: bool = False,
    ) -> None:
        self.steps, self.scheduler = steps, scheduler
        self.done: list[Done] = []
        self._shards, self._purpose = shards, purpose
        self.redactors = tuple(step.stage for step in steps if step.redacts)
        self.decisions: dict[str, Decision] = {}
        self._phases = phases_of(steps, batch_size, self.redactors, reported)
        self._redaction = [step.fingerprint for step in steps if step.redacts]  # It shapes the drops of all phases.

    def to_parquet(self) -> None:
        """Run everything. The rows are then in `entries("parts")`."""
        self._finish(self._phases[-1], self._last_tasks(lazily=False), as_parquet=True)
        self._conclude()

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Run everything, the last phase only as fast as its rows are taken."""
        phase, tasks, scheduler = self._phases[-1], self._last_tasks(lazily=len(self._phases) == 1), self.scheduler
        workers = scheduler.executor.workers
        if isinstance(scheduler.executor, LocalExecutor) and (workers == 1 or len(tasks) == 1):
            for task in tasks:
                accounts = phase.accounts()
                yield from filter(len, phase.flow(task.item, accounts))
                draft = scheduler.work.begin()
                self.done.append(scheduler.commit(task.key, draft, close_books(phase, draft, accounts)))
        else:
            job = partial(run_task, phase, scheduler.work, False)
            in_python = _in_python(phase, tasks)
            for done in scheduler.each(job, tasks, runs_python=in_python, wants_gpu=phase.wants_gpu, ahead=2 * workers):
                self.done.append(done)
                for chunk in done.result["chunks"]:
                    yield from read_batches(done.folder / chunk["file"])
                    (done.folder / chunk["file"]).unlink()
        self._conclude()

    def entries(self, kind: str) -> list[dict[str, Any]]:
        """What the finished tasks list as "parts", "dropped" or "added", in order, each with its `path`."""
        return [{**e, "path": done.folder / e["file"]} for done in self.done for e in done.result.get(kind, ())]

    def files(self, kind: str) -> list[Path]:
        return [entry["path"] for entry in self.entries(kind)]

    def summary(self, splits: dict[str, int]) -> Summary:
        stages = {name: StageCounts(name) for name in (READ, *(step.name for step in self.steps))}
        for done in self.done:
            for counts in done.result.get("stages", ()):
                stages[counts["name"]].add(StageCounts(**counts))
        rows_in = sum(done.result.get("origins_in", {}).get(READ, 0) for done in self.done)
        reading = stages.pop(READ)
        lost = count_lost(self.files("dropped"), self.files("added"))
        tasks = (self.scheduler.tasks_run, self.scheduler.tasks_reused)
        return Summary(rows_in, rows_in - lost, lost, splits, list(stages.values()), reading, *tasks)

    def _last_tasks(self, lazily: bool) -> list[Task]:
        inputs: Inputs = [(json.dumps(s.identity()) if self.scheduler.keyed else None, s) for s in self._shards]
        if not lazily:
            inputs = self._unpacked(inputs)
        for phase in self._phases[:-1]:
            assert phase.closing is not None
            upstream = self._finish(phase, self._tasks(phase, inputs), as_parquet=False)
            decision = decide(phase.steps[-1].name, phase.closing, upstream, self.scheduler, self._purpose)
            self.decisions[phase.steps[-1].name] = decision
            inputs = [((decision.token, index), rows) for index, rows in enumerate(decision.tasks)]
        return self._tasks(self._phases[-1], inputs)

    def _unpacked(self, shards: Inputs) -> Inputs:
        total = sum(shard.size for _, shard in shards)
        limit = min(max(size, share * total) for size, share in LARGE_SHARDS)
        large = [
            Task(self.scheduler.key("unpack", name, self._redaction), s, s.size) for name, s in shards if s.size > limit
        ]
        in_python = any(task.item.runs_python for task in large)
        phase = replace(self._phases[0], steps=())
        job = partial(unpack, phase, self.scheduler.work)
        results = self.scheduler.run(READ, job, large, runs_python=in_python, wants_gpu=phase.wants_gpu)
        self.done += results
        inputs: Inputs = []
        for identity, shard in shards:
            if shard.size <= limit:
                inputs.append((identity, shard))
                continue
            done = results.pop(0)
            for entry in done.result["unpacked"]:
                rows = Unpacked(Shuffled((done.folder / entry["file"],)), entry["bytes"])
                inputs.append(((done.token, entry["file"]), rows))
        return inputs

    def _tasks(self, phase: Phase, inputs: Inputs) -> list[Task]:
        code = [(step.name, step.fingerprint) for step in phase.all_steps]
        return [
            Task(self.scheduler.key("phase", code, identity, self._redaction), rows, rows.size)
            for identity, rows in inputs
        ]

    def _finish(self, phase: Phase, tasks: Sequence[Task], as_parquet: bool) -> list[Done]:
        title = ", ".join([step.name for step in phase.steps] + ["write"] * as_parquet)
        job = partial(run_task, phase, self.scheduler.work, as_parquet)
        finished = self.scheduler.run(
            title, job, tasks, runs_python=_in_python(phase, tasks), wants_gpu=phase.wants_gpu
        )
        self.done += finished
        return finished

    def _conclude(self) -> None:
        for step in self.steps if self._purpose == "run" else ():
            if isinstance(step.stage, CorpusStage):
                step.stage.conclude(self.decisions[step.name])


def _in_python(phase: Phase, tasks: Sequence[Task]) -> bool:
    return any(step.stage.runs_python for step in phase.all_steps) or any(task.item.runs_python for task in tasks)
