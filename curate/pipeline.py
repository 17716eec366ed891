"""A source and a list of stages, and the ways to run them."""

import os
import sys
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from curate.dedup_index import check_folders_apart
from curate.engine.fingerprint import fingerprint
from curate.engine.finish import write_output
from curate.engine.memory import affordable_workers, limit_in_bytes
from curate.engine.plan import Step, phases_of, steps_of, with_memo
from curate.engine.progress import Progress
from curate.engine.run import Run
from curate.engine.schedule import Scheduler
from curate.engine.summary import Summary
from curate.engine.trial import checked, first_rows, trials
from curate.engine.work import MEMO, WorkFolder, full_disk_explained, remove_memo, remove_work, temporary_work
from curate.errors import InputError, SettingError
from curate.executors import Executor
from curate.executors.local import LocalExecutor
from curate.io.destination import Destination, user_cache
from curate.io.manifest import REPLACED
from curate.io.memory import MemorySource
from curate.io.parts import read_dropped, split_order, split_sizes
from curate.io.source import Source
from curate.io.stores import is_url
from curate.memo import Memo, settled
from curate.preview import Preview
from curate.stage import Stage
from curate.values import to_table

StrPath = str | os.PathLike[str]
_BYTES_WORTH_A_PROCESS = 8 << 20


class Pipeline:
    """Rows from `source` through `stages`, in order.

    `source` is `read(...)`, or data in memory: a list of strings or dicts, an Arrow table, a polars or pandas frame,
    or a `datasets.Dataset`. The rows that come out do not depend on `workers` or `batch_size`.
    """

    def __init__(self, source: Any, stages: Iterable[Stage] = ()) -> None:
        self.source: Source = source if isinstance(source, Source) else MemorySource(source)
        self.stages = (stages,) if isinstance(stages, Stage) else tuple(stages)
        for place, stage in enumerate(self.stages, 1):
            if not isinstance(stage, Stage):
                advice = f"Write {stage.__name__}()." if isinstance(stage, type) else "Wrap functions in Map or Filter."
                raise SettingError(f"Item {place} of the pipeline is not a stage: {stage!r}. {advice}")
        check_folders_apart(self.stages)

    def run(
        self,
        out: StrPath,
        *,
        format: str = "parquet",
        workers: int | None = None,
        executor: Executor | None = None,
        memory_limit: int | str | None = None,
        work_dir: StrPath | None = None,
        batch_size: int | None = None,
        fresh: bool = False,
        progress: bool = True,
        summary: bool = True,
    ) -> Summary:
        """Write the output folder `out`, on all cores unless `workers` or `executor` says otherwise.

        Tasks that an earlier run on this folder finished are reused, unless `fresh`. They are kept in `out/.work`, or
        under `work_dir`. `batch_size` caps the rows that a stage gets at once. `progress` shows bars on a terminal,
        and `summary` prints the closing table; both go to standard error. `memory_limit`, such as "2GB", is for each
        machine; past it, keys are decided part by part.
        """
        limit = limit_in_bytes(memory_limit)
        executor = _executor(workers, executor, limit)
        _check_count("batch_size", batch_size)
        destination = Destination(os.fspath(out), format)
        exclude = destination.location
        parent = _work_parent(work_dir, destination.folder)
        redacts, is_costly = self._redacts(), self._is_costly()
        root = _work_root(destination, parent, redacts)
        source = self.source.as_it_is_now(exclude)
        inputs = source.describe(exclude)
        with ExitStack() as stack:
            if isinstance(executor, LocalExecutor) and _needs_all_processes(self.stages, inputs, executor.workers):
                stack.enter_context(executor).start_processes(_own_modules(self.stages))
            # Fingerprints come before the check, which calls users' functions and so may change their state.
            steps = [replace(s, fingerprint=fingerprint(s.stage, s.stage.facts())) for s in steps_of(self.stages)]
            if not is_costly:
                steps = _checked_for(destination, steps, source)
            for held in (full_disk_explained(root), destination.claimed(), executor, settled(root / MEMO)):
                stack.enter_context(held)
            work = stack.enter_context(WorkFolder(root))
            if redacts:
                root.chmod(0o700)
                if destination.folder is not None:  # An earlier run's, which may not have redacted.
                    remove_work(destination.default_work_dir, root)
            if is_costly:  # Its check costs too, so that waits until the folder is ours and can keep the results.
                memo = Memo(work.root / MEMO, work.check_running, user_cache() / MEMO)
                if fresh:  # The tasks go too, or a run that continues this one would mix old results with new.
                    work.clear("task")
                    memo.start_afresh()
                steps = _checked_for(destination, with_memo(steps, memo), source)
            scheduler = Scheduler(executor, work, Progress(progress), keyed=True, reuse=not fresh, memory_limit=limit)
            run = Run(steps, source.shards(exclude, scheduler.spread), scheduler, batch_size, reported=True)
            result = write_output(run, inputs, destination)
            work.keep_only(scheduler.folders)
            if redacts:
                work.clear("task")
                remove_memo(root)
        if summary:
            print(result, file=sys.stderr)
        return result

    def stream(
        self,
        *,
        workers: int | None = None,
        executor: Executor | None = None,
        memory_limit: int | str | None = None,
        work_dir: StrPath | None = None,
        batch_size: int | None = None,
        progress: bool = True,
        summary: bool = True,
    ) -> Generator[pa.RecordBatch, None, None]:
        """Yield the rows in order, with their origins, and with `_split` after a splitter.

        Batches may differ in schema when the input's rows do. Corpus stages spill to a temporary folder, under
        `work_dir` if given. The other arguments are as for `run`.
        """
        limit = limit_in_bytes(memory_limit)
        with self._temporary_run(_executor(workers, executor, limit), work_dir, batch_size, progress, limit) as run:
            sizes: Counter[str] = Counter()
            for batch in run.batches():
                sizes.update(split_sizes(batch))
                step = batch_size or len(batch)
                yield from (batch.slice(start, step) for start in range(0, len(batch), step))
            if summary:
                print(run.summary({name: sizes[name] for name in sorted(sizes, key=split_order)}), file=sys.stderr)

    def collect(self, *, workers: int = 1, with_dropped: bool = False) -> Any:
        """All rows in memory: in the form that the data came in, or as an Arrow table if it came from files.

        With `with_dropped`, a pair: the rows, and an Arrow table that says why each other row was dropped.
        """
        with self._temporary_run(LocalExecutor(workers), None, None, progress=False) as run:
            batches = list(run.batches())
            dropped = read_dropped(run.files("dropped"))
        table = to_table(batches) if batches else None
        if isinstance(self.source, MemorySource):
            rows = self.source.same_form(table)
        else:
            rows = pa.table({}) if table is None else table
        return (rows, dropped) if with_dropped else rows

    def preview(self, n: int = 10) -> Preview:
        """Print what each stage does to the first `n` rows, and return it. Corpus stages see only those rows."""
        _check_count("n", n)
        sample = first_rows(self.source.head(), n)
        if sample is None:
            raise InputError("The input has no rows.")
        with temporary_work() as work:
            steps = self._steps_without_output(work, None)
            done = list(trials(steps, sample, "preview"))
        preview = Preview(sample, done, [step.name for step in steps[len(done) :]])
        print(preview)
        return preview

    @contextmanager
    def _temporary_run(
        self,
        executor: Executor,
        work_dir: StrPath | None,
        batch_size: int | None,
        progress: bool,
        memory_limit: int | None = None,
    ) -> Iterator[Run]:
        _check_count("batch_size", batch_size)
        source, parent = self.source.as_it_is_now(), _work_parent(work_dir)
        with executor, temporary_work(parent) as work:
            steps = self._steps_without_output(work, parent)
            if not isinstance(source, MemorySource) or len(source.shards()) > 1:  # Else it is its own sample.
                steps, _ = checked(steps, source)
            scheduler = Scheduler(executor, work, Progress(progress), memory_limit=memory_limit)
            yield Run(steps, source.shards(None, scheduler.spread), scheduler, batch_size)

    def _steps_without_output(self, work: WorkFolder, parent: Path | None) -> list[Step]:
        """What costly stages make outlasts the temporary work, unless it may hold what a stage redacts."""
        steps = steps_of(self.stages)
        if not self._is_costly():
            return steps
        home = work.root if self._redacts() else parent or user_cache()
        return with_memo(steps, Memo(home / MEMO, work.check_running, user_cache() / MEMO))

    def _redacts(self) -> bool:
        return any(stage.scrubber() is not None for stage in self.stages)

    def _is_costly(self) -> bool:
        return any(stage.is_costly for stage in self.stages)


def _checked_for(destination: Destination, steps: list[Step], source: Source) -> list[Step]:
    steps, sample = checked(steps, source, destination.location)
    if sample is not None:
        destination.check(sample)
    return steps


def _needs_all_processes(stages: Sequence[Stage], inputs: list[dict[str, Any]], workers: int) -> bool:
    """From the start: threads, which share a model, serve until a phase runs Python."""
    first_phase = phases_of(steps_of(stages), None, (), False)[0].all_steps
    size = sum(each.get("bytes", 0) for each in inputs)
    return size >= workers * _BYTES_WORTH_A_PROCESS and any(step.stage.runs_python for step in first_phase)


def _own_modules(stages: Iterable[Stage]) -> list[str]:
    """A user's modules are not imported, but sent with the tasks."""
    names = ("curate.engine.run", *(type(stage).__module__ for stage in stages))
    return [name for name in names if name.startswith("curate.")]


def _executor(workers: int | None, executor: Executor | None, memory_limit: int | None) -> Executor:
    if executor is not None:
        if isinstance(executor, type) or not hasattr(executor, "workers_per_machine"):
            raise SettingError(f"executor must be like RayExecutor(address), not {executor!r}. Or pass workers.")
        if workers is not None:
            raise SettingError("Pass workers or executor, not both.")
        return executor
    if workers is None and memory_limit is not None:
        workers = max(1, min(LocalExecutor().workers, affordable_workers(memory_limit)))
    return LocalExecutor(workers)


def _work_parent(work_dir: StrPath | None, out: Path | None = None) -> Path | None:
    if work_dir is None:
        return None
    if is_url(os.fspath(work_dir)):
        raise SettingError(f"work_dir must be a folder on a local or shared disk, not {work_dir}.")
    folder = Path(work_dir).expanduser().resolve()
    if out is not None and any(folder.is_relative_to(out.resolve() / name) for name in REPLACED):
        raise SettingError(f"work_dir cannot be {work_dir}, which is where the output goes.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingError(f"Cannot use {work_dir} as work_dir: {error.strerror}.") from None
    return folder


def _work_root(destination: Destination, parent: Path | None, redacts: bool) -> Path:
    """Work holds rows from before redaction, and a kill would leave it behind, so that is kept out of the output."""
    if parent is None:
        return destination.cached_work_dir if redacts else destination.default_work_dir
    if redacts and destination.folder is not None and parent.is_relative_to(destination.location):
        raise SettingError("work_dir holds rows from before redaction, so it cannot be inside the output folder.")
    return parent / fingerprint(destination.location)


def _check_count(name: str, value: int | None) -> None:
    if value is not None and (not isinstance(value, int) or value < 1):
        raise SettingError(f"{name} must be a whole number of at least 1, not {value!r}.")
