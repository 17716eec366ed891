"""Runs tasks on a Ray cluster whose nodes share the input and the work folder. Only paths and counts are sent."""

import importlib
import logging
import os
import socket
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from curate.engine.fingerprint import library_fingerprint
from curate.errors import CurateError, SettingError, install_hint
from curate.executors.sending import call, pickled
from curate.own_code import own_modules
from curate.settings import check_number

T = TypeVar("T")
R = TypeVar("R")

# How often Ray starts a task again whose worker or node died.
RETRIES = 4
_GPU_PARTS = 10_000  # Ray counts a resource in these.


class _Driver(NamedTuple):
    run: bytes
    library: str
    folder: str
    module_folders: list[str]


class RayExecutor:
    """Runs each task on one CPU of the Ray cluster at `address`, such as "10.0.0.1:6379" or "auto".

    With no address it does as `ray.init()` does: joins a running cluster, or starts one on this machine. A connection
    that the program already has is used, and left open. If the cluster has GPUs, each task that runs a model also
    takes a share of one, so that at most `tasks_per_gpu` run on it at once.
    """

    def __init__(self, address: str | None = None, *, tasks_per_gpu: int = 2) -> None:
        if not (address is None or (isinstance(address, str) and address)):
            raise SettingError(f"RayExecutor: address must be like '10.0.0.1:6379' or 'auto', not {address!r}.")
        self.address, self.tasks_per_gpu = address, tasks_per_gpu
        check_number(self, "tasks_per_gpu", low=1, high=_GPU_PARTS, whole=True)
        self.workers = self.workers_per_machine = 1  # Until the cluster is asked.
        self._connected_here = False

    def __enter__(self) -> Self:
        try:
            import ray
        except ImportError as error:
            raise CurateError(f"RayExecutor needs Ray. {install_hint('ray')}") from error
        if not ray.is_initialized():
            _check_reachable(self.address)
            try:
                ray.init(self.address, logging_level=logging.WARNING)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise CurateError(f"Cannot join the Ray cluster at {self.address}: {error}") from error
            self._connected_here = True
        elif self.address not in (None, "auto", joined := ray.get_runtime_context().gcs_address):
            raise SettingError(f"This program has joined Ray at {joined}, not {self.address}. Leave the address out.")
        self._run = os.urandom(16)
        cpus = [int(node.get("CPU", 0)) for node in _nodes()]
        self.workers, self.workers_per_machine = max(1, sum(cpus)), max(1, *cpus)
        if not any(cpus):
            logging.getLogger("curate").warning("The Ray cluster has no CPUs yet. Waiting for a node to join.")
        return self

    def __exit__(self, *error: object) -> None:
        import ray

        if self._connected_here:
            ray.shutdown()
        self._connected_here = False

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

        With `wants_gpu`, each task also takes a share of a GPU, if the cluster has any.
        """
        import ray

        gpus = self._gpu_share() if wants_gpu and tasks else 0
        # Without max_calls=0, Ray ends a worker after each GPU task, and the next loads the model again.
        options = {"num_cpus": 1, "num_gpus": gpus, "max_calls": 0, "max_retries": RETRIES}
        remote = ray.remote(**options, scheduling_strategy="SPREAD")(_run)
        payload = ray.put(pickled(function))
        driver = _Driver(self._run, library_fingerprint(), str(Path.cwd()), [*filter(_is_users, sys.path)])
        started: deque[Any] = deque()
        try:
            for task in tasks:
                started.append(remote.remote(driver, payload, task))
                if len(started) == ahead:
                    yield _result(started.popleft())
            while started:
                yield _result(started.popleft())
        finally:
            for waiting in started if ray.is_initialized() else ():
                ray.cancel(waiting)

    def _gpu_share(self) -> float:
        """Zero unless a node could run such a task, which would otherwise wait for ever."""
        share = _GPU_PARTS // self.tasks_per_gpu / _GPU_PARTS
        return share if any(node.get("GPU", 0) >= share and node.get("CPU", 0) >= 1 for node in _nodes()) else 0


def _nodes() -> list[dict[str, float]]:
    """The resources of each live node."""
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _check_reachable(address: str | None) -> None:
    """Ray itself would try for minutes."""
    host, _, port = (address or "").rpartition("://")[2].rpartition(":")
    if not port.isdigit():
        return
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, OverflowError) as error:
        raise CurateError(f"No Ray cluster answers at {address}: {error}. Start one with `ray start --head`.") from None


def _is_users(path: str) -> bool:
    return not path.startswith((sys.prefix, sys.base_prefix))


def _run(driver: _Driver, function: bytes, task: object) -> Any:
    if library_fingerprint() != driver.library:
        raise CurateError(
            f"The node {socket.gethostname()} has another version of curate, pyarrow or Python than the machine that "
            "started the run. Install the same on all."
        )
    for pool in ("RAYON_NUM_THREADS", "POLARS_MAX_THREADS"):
        os.environ.setdefault(pool, "1")
    with suppress(OSError):  # The user's own relative paths and modules, where the node shares them.
        os.chdir(driver.folder)
    sys.path += [path for path in driver.module_folders if path not in sys.path]
    _forget_own_modules(driver.run)
    return call(function, task)


@lru_cache(maxsize=1)
def _forget_own_modules(run: bytes) -> None:
    """Once for each run, since a worker outlives it, and the user may have edited them."""
    for name in own_modules():
        del sys.modules[name]
    importlib.invalidate_caches()


def _result(started: Any) -> Any:
    import ray

    try:
        return ray.get(started)
    except ray.exceptions.RayTaskError as error:
        if not isinstance(error.cause, CurateError):
            error.cause.add_note(f"On a Ray worker:\n{error.traceback_str}")
        raise error.cause from None
    except ray.exceptions.RayError as error:
        raise CurateError(
            f"Ray could not finish a task in {RETRIES + 1} tries. If its workers ran out of memory, give the nodes "
            "fewer CPUs. Finished tasks are kept, so the same command continues from here. "
            f"({type(error).__name__}: {str(error).splitlines()[0]})"
        ) from error
