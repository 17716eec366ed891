"""A run's --out folder: claimed before training, and filled afterwards with results that appear whole or not at all."""

import fcntl
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from curate.errors import CurateError, SettingError

ADAPTER, MODEL = "adapter", "model"
# One marks a run's folder and is its lock. The other lists what we wrote into a result's folder.
_MARK, _LISTING = ".curate-train", ".curate-files.json"
# In a result's folder: which run made it.
_RUN = ".curate-run"
_FORMAT_VERSION = 1
_HASHED_BYTES = 1 << 20


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Refuse a folder in which anything but our own files could be lost, and keep other runs out."""
    try:
        if out.exists() and not (out / _MARK).exists() and (not out.is_dir() or any(out.iterdir())):
            raise SettingError(f"{out} exists, and curate-train did not make it. Give --out a new or an empty folder.")
        for folder in results(out):
            _check_untouched(folder)
        out.mkdir(parents=True, exist_ok=True)
        mark = (out / _MARK).open("w")
    except OSError as error:
        raise CurateError(f"{out} cannot be written to ({error}). Choose another --out.") from error
    with mark:
        try:
            fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CurateError(f"Another run is writing to {out}. Wait for it, or choose another --out.") from None
        yield


def results(out: Path) -> list[Path]:
    return [out / name for name in (ADAPTER, MODEL) if (out / name).exists() or (out / name).is_symlink()]


def is_run(folder: Path) -> bool:
    return (folder / _MARK).is_file()


def model_in(name: str) -> str:
    """The result within a run's folder. A folder becomes absolute, so that an adapter finds its base from anywhere."""
    folder = Path(name).expanduser()
    if is_run(folder):
        if not (found := results(folder)):
            raise SettingError(f"The run in {name} has no result yet. Its command continues it.")
        folder = found[0]
    return str(folder.resolve()) if name and folder.is_dir() else name


def is_of_run(result: Path, mark: str) -> bool:
    return bool(mark) and (result / _RUN).is_file() and (result / _RUN).read_text() == mark


def publish(folder: Path, write: Callable[[Path], None], mark: str = "") -> None:
    """`write` fills a new folder, which then takes the place of an earlier result."""
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        write(partial)
        (partial / _RUN).write_text(mark)
        (partial / _LISTING).write_text(json.dumps({"format_version": _FORMAT_VERSION, "files": _contents(partial)}))
        _withdraw(folder)
        partial.rename(folder)
    except (OSError, SafetensorError) as error:
        raise CurateError(f"{folder} could not be written ({error}). Any checkpoints are whole.") from error


def _withdraw(folder: Path) -> None:
    if folder.exists():
        _check_untouched(folder)
        shutil.rmtree(aside := folder.with_name(f".{folder.name}.old"), ignore_errors=True)
        shutil.rmtree(folder.rename(aside))


def _contents(folder: Path) -> dict[str, int | str]:
    """Small files by their hash, and weights by their size."""
    files = (path for path in folder.rglob("*") if not path.is_dir() and path.name != _LISTING)
    return {str(path.relative_to(folder)): _signature(path) for path in sorted(files)}


def _signature(path: Path) -> int | str:
    size = path.lstat().st_size
    return size if size > _HASHED_BYTES or path.is_symlink() else hashlib.sha256(path.read_bytes()).hexdigest()


def _check_untouched(folder: Path) -> None:
    ours = {}
    with suppress(OSError, ValueError, LookupError, TypeError):
        listing = json.loads((folder / _LISTING).read_text())
        if listing["format_version"] > _FORMAT_VERSION:
            raise CurateError(f"A later release of curate wrote {folder}. Upgrade curate, or choose another --out.")
        ours = dict(listing["files"])
    if folder.is_symlink() or not folder.is_dir():
        foreign = [folder]
    else:
        foreign = [folder / name for name, signature in _contents(folder).items() if ours.get(name) != signature]
    if foreign:
        raise SettingError(
            f"{foreign[0]} is not as curate-train wrote it, and the result would replace it. Move it away, or choose "
            "another --out."
        )
