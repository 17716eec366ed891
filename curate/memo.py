"""What a stage has paid for, kept row by row, so that it outlasts a task that never finishes.

Each key has a file of JSON lines, which only grows. It is locked while a worker adds to it, so no two pay for the same.
"""

import fcntl
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

from curate.errors import InputError, SettingError

FORMAT_VERSION = 1
_SLOTS, _FRESH = "slots", "fresh"


class Entry:
    """The records under one key."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        file.seek(0)
        whole = _whole_lines(file.read())
        if len(whole) < file.tell():
            file.truncate(len(whole))
        self.records = _records(whole, file.name)

    def add(self, record: dict[str, Any]) -> None:
        self._file.write(json.dumps({"format_version": FORMAT_VERSION, **record}).encode() + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())
        self.records.append(record)


@dataclass(frozen=True)
class Memo:
    """Records that `folder` lacks are taken over from `earlier`. `check_running` raises once the run has ended."""

    folder: Path
    check_running: Callable[[], None]
    earlier: Path | None = None

    @contextmanager
    def entry(self, key: str) -> Iterator[Entry]:
        """`key` is a hash in hexadecimal."""
        if not isinstance(key, str) or not re.fullmatch("[0-9a-f]{8,128}", key):  # It names a file.
            raise SettingError(f"A key of ledger.memo must be a hash, as hexdigest() gives it, not {key!r:.80}.")
        name = f"{key[:2]}/{key}.jsonl"
        with self.lock(name) as file:
            entry = Entry(file)
            if not entry.records and self.earlier is not None and self._may_take(path := self.earlier / name):
                for record in _records(_whole_lines(path.read_bytes()), path):
                    entry.add(record)
            yield entry

    def start_afresh(self) -> None:
        """Forget all records, with those now in `earlier`, also for the run that continues this one."""
        with suppress(FileNotFoundError):
            shutil.rmtree(self.folder)
        self.folder.mkdir(0o700, parents=True)
        (self.folder / _FRESH).touch()

    def _may_take(self, path: Path) -> bool:
        mark = self.folder / _FRESH
        return os.access(path, os.R_OK) and (not mark.exists() or path.stat().st_mtime > mark.stat().st_mtime)

    def slot(self, name: str) -> AbstractContextManager[object]:
        """A lock to hold from asking for something until it is stored."""
        return self.lock(f"{_SLOTS}/{name}")

    @contextmanager
    def lock(self, name: str) -> Iterator[IO[bytes]]:
        """Wait until no thread, process or node holds this name. The system frees the lock of a killed process."""
        self.check_running()
        path = self.folder / name
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        with path.open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError:
                _warn_unlocked(self.folder)
            try:
                yield file
            finally:
                with suppress(OSError):  # Closing is not enough if a process was forked meanwhile.
                    fcntl.flock(file, fcntl.LOCK_UN)


@contextmanager
def settled(folder: Path) -> Iterator[None]:
    """After an error or Ctrl-C, wait for the slots that are held, before the workers that hold them are killed."""
    try:
        yield
    except BaseException:
        for path in folder.glob(f"{_SLOTS}/*"):
            with suppress(OSError), path.open("a+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
        raise


def _whole_lines(data: bytes) -> bytes:
    """A kill can leave half a line."""
    return data[: data.rfind(b"\n") + 1]


def _records(data: bytes, path: object) -> list[dict[str, Any]]:
    records = []
    for number, line in enumerate(data.splitlines(), 1):
        try:
            record = json.loads(line)
            version = record.pop("format_version")
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path}, line {number}: is damaged. Delete the file, and its row is redone.") from None
        if version != FORMAT_VERSION:
            raise InputError(
                f"{path}, line {number}: has format version {version!r}, and this curate reads {FORMAT_VERSION}. "
                "Upgrade curate."
            )
        records.append(record)
    return records


@cache
def _warn_unlocked(folder: Path) -> None:
    logging.getLogger("curate").warning(
        "Files in %s cannot be locked, so a limit on concurrency holds for each worker, not for all together.", folder
    )
