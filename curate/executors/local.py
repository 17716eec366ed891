"""Runs tasks on this machine's cores.

Compiled stages release the interpreter lock, so they run on threads, which start at once. Python stages run in
processes, through loky: it takes lambdas, and does not import the user's script again.
"""

import gc
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from functools import partial
from importlib import import_module
from typing import Any, Self, TypeVar

from curate.errors import CurateError
from curate.settings import check_number

T = TypeVar("T")
R = TypeVar("R")

# Past this many, threads would queue for the lock that even compiled stages hold between kernels.
MAX_THREADS = 8


def _core_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if cores <= MAX_THREADS:
        return cores
    import loky

    return int(loky.cpu_count())  # Also heeds a container's quota, but is slow to import.


class LocalExecutor:
    """Runs tasks on `workers` cores: all of them by default. With one, everything runs in the calling thread."""

    def __init__(self, workers: int | None = None) -> None:
        self.workers = _core_count() if workers is None else workers
        check_number(self, "workers", low=1, whole=True)
        self._threads: ThreadPoolExecutor | None = None
        self._processes: Any = None

    @property
    def workers_per_machine(self) -> int:
        """All of them, as they share this machine's memory."""
        return self.workers

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._threads is not None:
            self._threads.shutdown(cancel_futures=True)
        if self._processes is not None:
            self._processes.shutdown(kill_workers=error[0] is not None)
        self._threads = self._processes = None

    def start_processes(self, modules: Sequence[str]) -> None:
        """Ahead of the first tasks, so that the workers import these while the caller does something else."""
        if self.workers > 1:
            self._process_pool(self.workers, modules).submit(int)

    def map(
        self,
        function: Callable[[T], R],
        tasks: Sequence[T],
        *,
        runs_python: bool,
        wants_gpu: bool = False,
        ahead: int | None = None,
    ) -> Iterator[R]:
        """Yield the results in the tasks' order, with at most `ahead` started and not yet taken.

        A function that `runs_python` holds the interpreter lock, so it gets processes and not threads.
        """
        if self.workers == 1 or len(tasks) <= 1:
            yield from map(function, tasks)
            return
        submit: Callable[[T], Future[R]]
        # Once there are processes they take all tasks: threads would add their memory to that of the idle ones.
        if runs_python or self.workers > MAX_THREADS or self._processes is not None:
            from curate.executors.sending import call, pickled

            payload = pickled(function)
            submit = partial(self._process_pool(len(tasks)).submit, call, payload)
        else:
            threads = self._threads = self._threads or ThreadPoolExecutor(self.workers, "curate")
            submit = lambda task: threads.submit(function, task)  # noqa: E731
        started: deque[Future[R]] = deque()
        try:
            for task in tasks:
                started.append(submit(task))
                if len(started) == ahead:
                    yield started.popleft().result()
            while started:
                yield started.popleft().result()
        except BrokenExecutor as error:
            raise CurateError(
                "A worker process died, or could not load its task. If it ran out of memory, use fewer workers. "
                f"Finished tasks are kept, so the same command continues from here. ({str(error).splitlines()[0]})"
            ) from error

    def _process_pool(self, tasks: int, modules: Sequence[str] = ()) -> Any:
        import loky

        wanted = min(self.workers, tasks)
        if self._processes is not None and self._process_count < wanted:
            self._processes.shutdown()
            self._processes = None
        if self._processes is None:
            share = str(max(1, _core_count() // wanted))
            pools = ("RAYON_NUM_THREADS", "POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
            env = {name: os.environ.get(name, share) for name in pools}
            given = (os.getpid(), modules)
            self._processes = loky.ProcessPoolExecutor(wanted, initializer=_start, initargs=given, env=env)
            self._process_count: int = wanted
        return self._processes


def _start(parent: int, modules: Sequence[str]) -> None:
    _watch(parent)
    for name in modules:
        import_module(name)
    gc.freeze()  # Or each full collection, and those at the exit, would walk through all that was imported.


def _watch(parent: int) -> None:
    """End this worker if the run is killed outright. After Ctrl-C, the run ends it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def wait() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
