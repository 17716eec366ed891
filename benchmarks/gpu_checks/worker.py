"""Checks run in a second process. It is replaced when one hangs, crashes, or spoils the GPU's context."""

import gc
import multiprocessing
import sys
import time
import traceback
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Self

Row = dict[str, Any]
_MOST_SECONDS_FOR_ONE = 150


class Unavailable(Exception):
    """This machine lacks what the check needs."""


@dataclass
class Result:
    """`status` is passed, failed, skipped or not run."""

    name: str
    status: str
    reason: str = ""
    rows: list[Row] = field(default_factory=list)
    seconds: float = 0.0


def _attempt(name: str, check: Any) -> Result:
    try:
        rows = list(check())
    except Unavailable as error:
        return Result(name, "skipped", str(error))
    except Exception as error:
        traceback.print_exc()
        return Result(name, "failed", f"{type(error).__name__}: {' '.join(str(error).split()):.200}")
    wrong = [row["case"] for row in rows if not row["right"]]
    return Result(name, "failed" if wrong else "passed", f"wrong: {'; '.join(wrong)}" if wrong else "", rows)


def _serve(catalog: str, device: str, pipe: Any) -> None:
    module = import_module(catalog)
    machine, checks = module.describe(device), module.checks(device)
    pipe.send((machine, list(checks)))
    while name := pipe.recv():
        result = _attempt(name, checks[name])
        gc.collect()
        pipe.send((result, module.is_usable(device)))


class Worker:
    """`catalog` names a module with the functions `describe`, `checks` and `is_usable`, each of the device."""

    def __init__(self, catalog: str, device: str, seconds: float) -> None:
        self._arguments, self._deadline = (catalog, device), time.monotonic() + seconds
        self._process: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process is not None and self._process.is_alive():
            self._pipe.send(None)
            self._process.join(5)
        self._stop()

    def start(self) -> tuple[str, list[str]]:
        """Gives the machine's description, and the names of the checks."""
        try:
            return self._spawn()
        except (EOFError, TimeoutError):
            self._stop()
            sys.exit("The checks could not start.")

    def run(self, name: str) -> Result:
        if (began := time.monotonic()) >= self._deadline:
            return Result(name, "not run", "the time was up")
        result: Result
        try:
            if self._process is None:
                self._spawn()
            self._pipe.send(name)
            result, is_usable = self._receive()
        except TimeoutError:
            result, is_usable = Result(name, "failed", "it took too long"), False
        except (EOFError, ConnectionError):
            self._process.join(5)
            result, is_usable = Result(name, "failed", f"the process ended with code {self._process.exitcode}"), False
        if not is_usable:
            self._stop()
        result.seconds = time.monotonic() - began
        return result

    def _spawn(self) -> tuple[str, list[str]]:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(*self._arguments, theirs))
        self._process.start()
        theirs.close()
        machine, names = self._receive()
        return machine, names

    def _receive(self) -> Any:
        if not self._pipe.poll(max(0, min(_MOST_SECONDS_FOR_ONE, self._deadline - time.monotonic()))):
            raise TimeoutError
        return self._pipe.recv()

    def _stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join(10)
            self._process = None
