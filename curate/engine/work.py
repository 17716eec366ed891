"""The work folder: one subfolder for each finished task, named by its key.

A task writes into the run's scratch folder and commits with one rename, so a task's folder is whole or absent.
"""

import errno
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from curate.errors import CurateError

_RECORD = "task.json"
MEMO = "curate-memo"
_OURS = re.compile(r"(task|scratch)-[0-9a-f]{32}")


@dataclass(frozen=True)
class Done:
    """A finished task. `token` is new each time it runs, so that redoing a task redoes whatever used its output."""

    folder: Path
    token: str
    result: dict[str, Any]
    seconds: float = 0


class Cancelled(Exception):
    """The run that started this task has ended."""


def _stamps(folder: Path) -> dict[str, list[int]]:
    stats = {file.name: file.stat() for file in folder.iterdir() if file.name != _RECORD}
    return {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}


class WorkFolder:
    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self._run = os.urandom(16).hex()
        self.scratch = self.root / f"scratch-{self._run}"

    def __enter__(self) -> Self:
        self.clear("scratch")  # Left by a kill.
        self.scratch.mkdir(parents=True)
        return self

    def __exit__(self, *error: object) -> None:
        # Renamed first: tasks that are still running see it gone and stop, and cannot add to it.
        ended = self.scratch
        with suppress(OSError):  # A full disk may refuse even that.
            ended = self.scratch.rename(self.root / f"scratch-{os.urandom(16).hex()}")
        shutil.rmtree(ended, ignore_errors=True)

    def find(self, key: str) -> Done | None:
        """The task's result, unless a file of it was since changed or removed."""
        folder = self.root / f"task-{key}"
        try:
            record = json.loads((folder / _RECORD).read_bytes())
            if record["files"] == _stamps(folder):
                return Done(folder, record["token"], record["result"], record["seconds"])
        except (OSError, ValueError):
            pass
        return None

    def begin(self) -> Path:
        self.check_running()
        folder = self.scratch / os.urandom(16).hex()
        folder.mkdir()
        return folder

    def check_running(self) -> None:
        if not self.scratch.is_dir():
            raise Cancelled

    def commit(self, key: str, draft: Path, result: dict[str, Any], seconds: float = 0) -> Done:
        """If a cluster runs a task twice, the first result stands: other tasks may be reading it."""
        token = self._run + os.urandom(8).hex()
        record = {"token": token, "files": _stamps(draft), "result": result, "seconds": seconds}
        (draft / _RECORD).write_text(json.dumps(record))
        folder = self.root / f"task-{key}"
        if (done := self.find(key)) and done.token.startswith(self._run):
            shutil.rmtree(draft)
            return done
        self.discard(folder)
        draft.rename(folder)
        return Done(folder, token, result, seconds)

    def discard(self, folder: Path) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(folder.rename(self.scratch / os.urandom(16).hex()), ignore_errors=True)

    def keep_only(self, folders: set[Path]) -> None:
        for folder in set(self._own("task")) - folders:
            self.discard(folder)

    def clear(self, *kinds: str) -> None:
        for kind in kinds:
            for folder in self._own(kind):
                shutil.rmtree(folder, ignore_errors=True)

    def _own(self, kind: str) -> list[Path]:
        return [entry for entry in self.root.glob(f"{kind}-*") if _OURS.fullmatch(entry.name)]


def remove_memo(root: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(root / MEMO)


def remove_work(root: Path, heir: Path) -> None:
    """All that runs wrote there, and the folder if nothing else is in it. The memo was paid for, so it moves."""
    if (root / MEMO).is_dir():
        shutil.copytree(root / MEMO, heir / MEMO, dirs_exist_ok=True)
        remove_memo(root)
    WorkFolder(root).clear("scratch", "task")
    with suppress(OSError):
        root.rmdir()


def link_or_copy(file: Path, target: Path) -> None:
    try:
        os.link(file, target)
    except OSError:
        shutil.copyfile(file, target)


@contextmanager
def full_disk_explained(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise CurateError(
            f"Cannot write {error.filename or f'under {root}'}: {os.strerror(error.errno)}. Make room and run the same "
            "command, which continues from here, or put work_dir on a larger disk."
        ) from error


@contextmanager
def temporary_work(parent: Path | None = None) -> Iterator[WorkFolder]:
    with full_disk_explained(parent or Path(tempfile.gettempdir())):
        folder = tempfile.TemporaryDirectory(prefix="curate-", dir=parent, ignore_cleanup_errors=True)
        with folder as root, WorkFolder(Path(root)) as work:
            yield work
