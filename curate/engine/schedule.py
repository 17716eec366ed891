"""Hands tasks to the executor, except those that an earlier run finished."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from curate.engine.fingerprint import fingerprint, library_fingerprint
from curate.engine.memory import task_bytes
from curate.engine.progress import Progress
from curate.engine.work import Cancelled, Done, WorkFolder
from curate.errors import CurateError
from curate.executors import Executor

# Takes a task's item and an empty folder for its files, and returns JSON data. Running it twice must be harmless.
Job = Callable[[Any, Path], dict[str, Any]]


class Task(NamedTuple):
    key: str
    item: Any
    size: int = 1  # Its share of the progress bar.


class Scheduler:
    """Keys come from their parts if `keyed`, else at random. With `reuse`, finished tasks are not run again."""

    def __init__(
        self,
        executor: Executor,
        work: WorkFolder,
        progress: Progress | None = None,
        *,
        keyed: bool = False,
        reuse: bool = False,
        memory_limit: int | None = None,
    ) -> None:
        self.task_bytes = task_bytes(memory_limit, executor.workers_per_machine)
        self.executor, self.work, self.keyed = executor, work, keyed
        self.progress = progress or Progress(False)
        self.folders: set[Path] = set()  # Of every task that this run needs.
        self.tasks_run = self.tasks_reused = 0
        self._reuse = reuse

    def key(self, *parts: object) -> str:
        return fingerprint(library_fingerprint(), *parts) if self.keyed else os.urandom(16).hex()

    def find(self, key: str) -> Done | None:
        done = self.work.find(key) if self._reuse else None
        if done is not None:
            self.tasks_reused += 1
            self.folders.add(done.folder)
        return done

    def commit(self, key: str, draft: Path, result: dict[str, Any]) -> Done:
        """For a task that was done in this process."""
        return self._counted(self.work.commit(key, draft, result))

    def run(
        self, title: str, job: Job, tasks: Sequence[Task], *, runs_python: bool = False, wants_gpu: bool = False
    ) -> list[Done]:
        if not tasks:
            return []
        found = [self.find(task.key) for task in tasks]
        missing = [task for task, done in zip(tasks, found, strict=True) if done is None]
        results = self.each(job, missing, runs_python=runs_python, wants_gpu=wants_gpu)
        finished = []
        with self.progress.bar(title, sum(task.size for task in tasks)) as advance:
            for task, done in zip(tasks, found, strict=True):
                finished.append(done or next(results))
                advance(task.size)
        return finished

    def step(self, title: str, job: Job, key: str, items: Sequence[Any]) -> list[Done]:
        """For tasks that `key` and their places tell apart."""
        return self.run(title, job, [Task(self.key(key, place), item) for place, item in enumerate(items)])

    def spread(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Map a function whose results are JSON data, and follow from the item alone."""
        tasks = [Task(self.key("spread", function, item), item) for item in items]
        return [done.result["value"] for done in self.run("cutting the input", partial(_value_of, function), tasks)]

    def discard(self, results: Sequence[Done]) -> None:
        for done in results:
            self.folders.discard(done.folder)
            self.work.discard(done.folder)

    def each(
        self, job: Job, tasks: Sequence[Task], *, runs_python: bool, wants_gpu: bool, ahead: int | None = None
    ) -> Iterator[Done]:
        """Run all of these, in order, with at most `ahead` not yet taken."""
        perform = partial(_perform, job, self.work)
        results = self.executor.map(perform, tasks, runs_python=runs_python, wants_gpu=wants_gpu, ahead=ahead)
        try:
            yield from map(self._counted, results)
        except Cancelled:
            raise CurateError(
                f"A worker cannot see {self.work.root}. Either it was removed during the run, or the cluster's nodes "
                "do not share it: put the output folder, or work_dir, on storage that all of them mount at that path."
            ) from None

    def _counted(self, done: Done) -> Done:
        self.tasks_run += 1
        self.folders.add(done.folder)
        return done


def _perform(job: Job, work: WorkFolder, task: Task) -> Done:
    draft, start = work.begin(), time.perf_counter()
    return work.commit(task.key, draft, job(task.item, draft), time.perf_counter() - start)


def _value_of(function: Callable[[Any], Any], item: Any, folder: Path) -> dict[str, Any]:
    return {"value": function(item)}
