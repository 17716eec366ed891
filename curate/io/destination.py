"""Where a run writes, and in what format."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

import pyarrow as pa

from curate.errors import SettingError
from curate.export import format_named
from curate.io.output import claimed, locked
from curate.io.parts import split_names
from curate.io.stores import is_url

if TYPE_CHECKING:
    from curate.io.lease import Lease


def location_of(out: str) -> str:
    """A URL without its last slash, or an absolute path."""
    if out.startswith("file:///"):
        out = unquote(out.removeprefix("file://"))
    if not is_url(out):
        return str(Path(out).expanduser().absolute())
    if re.match(r"[^/]+//[^/@]*:[^@]*@", out):
        raise SettingError("A URL to write to holds a password. Put credentials in the environment instead.")
    if not re.fullmatch(r"[^/]+//[^/?]+(/[^/?]+)*/*", out):
        raise SettingError(f"A URL to write to must be like s3://bucket/folder, not {out!r}.")
    return out.rstrip("/")


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "curate"


class Destination:
    """A local folder, or one in an object store. Building one checks the settings, and touches nothing."""

    def __init__(self, out: str, format: str = "parquet") -> None:
        self.format = format_named(format)
        out = location_of(out)
        self.folder = None if is_url(out) else Path(out)
        self.location = out if self.folder is None else str(self.folder.resolve())  # The URL, or the real path.
        self._lease: Lease | None = None

    @property
    def default_work_dir(self) -> Path:
        """For a URL it is in the user's cache, which outlasts a restart and does not depend on the current folder."""
        return self.cached_work_dir if self.folder is None else self.folder / ".work"

    @property
    def cached_work_dir(self) -> Path:
        return user_cache() / "work" / hashlib.sha256(self.location.encode()).hexdigest()[:32]

    def check(self, sample: pa.RecordBatch) -> None:
        """Refuse rows like these, from the last stage, if the format cannot hold them."""
        if len(sample):
            split_names(sample)
            self.format.check(sample)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other runs. Raises if a file that we did not write is in the way."""
        if self.folder is not None:
            with claimed(self.folder):
                yield
            return
        from curate.io.bucket import Bucket
        from curate.io.lease import Lease

        bucket = Bucket(self.location)
        with locked(self.default_work_dir, self.location), Lease(bucket, self.default_work_dir) as self._lease:
            bucket.ours(bucket.files())
            yield

    def check_claim(self) -> None:
        """A lock holds as long as its process lives, but a lease can be lost."""
        if self._lease is not None:
            self._lease.check()
