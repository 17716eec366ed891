"""Where tasks run. An executor maps a function over tasks, and knows nothing else."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Executor(Protocol):
    """Entered once for each run. Leaving it ends whatever it started."""

    @property
    def workers(self) -> int: ...

    @property
    def workers_per_machine(self) -> int:
        """The most that share one machine's memory."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *error: object) -> None: ...

    def map(
        self,
        function: Callable[[T], R],
        tasks: Sequence[T],
        *,
        runs_python: bool,
        wants_gpu: bool = False,
        ahead: int | None = None,
    ) -> Iterator[R]:
        """Results in the tasks' order, with at most `ahead` tasks started and not yet taken.

        `runs_python` says that the function holds the interpreter lock most of the time. `wants_gpu` says that it
        should run where it has a GPU, if there is such a place.
        """
