"""What a worker does: run one phase on one input, and commit the result. Running a task twice is harmless."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa

from curate.buffers import string_parts
from curate.engine.accounts import Account
from curate.engine.plan import WRITE, Input, Phase
from curate.engine.shuffle import write_mail
from curate.engine.spill import write_batches
from curate.engine.work import WorkFolder
from curate.errors import CurateError
from curate.io.origins import grouped
from curate.io.parts import by_split, write_part
from curate.io.source import Shard
from curate.report.observed import FILE as OBSERVED
from curate.schema import LINE, SOURCE
from curate.values import to_table

# A task writes its rows whenever it holds this much. Keys can outweigh short rows, so they are also cut by count.
CHUNK_BYTES, KEYED_CHUNK_ROWS = 48 << 20, 1 << 16
UNPACKED_BYTES = 16 << 20
MAX_RECORD_BYTES = 32 << 20


def run_task(phase: Phase, work: WorkFolder, as_parquet: bool, rows: Input, folder: Path) -> dict[str, Any]:
    accounts = phase.accounts()
    sink = _Sink(phase, folder, as_parquet, accounts)
    for batch in phase.flow(rows, accounts):
        work.check_running()
        sink.add(batch)
    return sink.close()


def unpack(phase: Phase, work: WorkFolder, shard: Shard, folder: Path) -> dict[str, Any]:
    """Read a shard into files that each make a task. The phase has no steps, so its batches stay as they are."""
    accounts = phase.accounts()
    sink, files = _Sink(phase, folder, False, accounts), []
    limit = min(UNPACKED_BYTES, shard.size // 16)
    for number, batches in enumerate(grouped(phase.flow(shard, accounts), lambda batch: batch.nbytes, limit)):
        work.check_running()
        name = f"{number}.unpacked"
        files.append({"file": name, **write_mail(folder / name, ((0, batch) for batch in batches))})
        sink.limit_records()
    return {**sink.close(), "unpacked": files}


class _Sink:
    """Writes a task's files, and lists them in its result."""

    def __init__(self, phase: Phase, folder: Path, as_parquet: bool, accounts: dict[str, Account]) -> None:
        self.folder = folder
        self._closing, self._reported = phase.closing, phase.reported
        self._keying = accounts[phase.steps[-1].name] if phase.closing else None
        self._writing = Account(WRITE)
        self._as_parquet = as_parquet
        self._accounts = accounts
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = 0
        self._files = 0
        self._result: dict[str, list[Any]] = {"chunks": [], "parts": [], "dropped": [], "added": []}

    def add(self, batch: pa.RecordBatch) -> None:
        if len(batch):
            self._held.append(batch)
            self._held_bytes += batch.nbytes
        if self._held_bytes >= CHUNK_BYTES or (self._closing and sum(map(len, self._held)) >= KEYED_CHUNK_ROWS):
            self._write_rows()
        self.limit_records()

    def limit_records(self) -> None:
        records = [part for account in self._accounts.values() for part in account.ledger.records]
        # Counted so that the batch size, which cuts the records, cannot move the limit.
        if sum(64 * len(part) + len(string_parts(part.column("detail"))[0]) for part in records) > MAX_RECORD_BYTES:
            self._write_records()

    def close(self) -> dict[str, Any]:
        self._write_rows()
        self._write_records()
        if self._reported:
            accounts = {**self._accounts, WRITE: self._writing}
            notes = {name: account.observed.to_json(account.ledger) for name, account in accounts.items()}
            (self.folder / OBSERVED).write_text(json.dumps(notes))
        stages = [asdict(account.counts()) for account in self._accounts.values()]
        origins = {name: account.origins_in for name, account in self._accounts.items()}
        return {**self._result, "stages": stages, "origins_in": origins}

    def _new(self, suffix: str) -> Path:
        self._files += 1
        return self.folder / f"{self._files}.{suffix}"

    def _write_rows(self) -> None:
        if not self._held:
            return
        held, size = self._held, self._held_bytes
        self._held, self._held_bytes = [], 0
        table = to_table(held)
        if self._as_parquet:
            with self._writing.timed():
                for split, rows in by_split(table):
                    self._result["parts"].append({"split": split, **write_part(rows, self._new("parquet"))})
            return
        path = self._new("rows")
        with self._writing.timed():
            write_batches(path, table.to_batches())
        chunk = {"file": path.name, "rows": len(table), "bytes": size}
        if self._closing is not None and self._keying is not None:
            with self._keying.timed():
                keys = to_table([self._closing.keys(batch) for batch in held])
            if len(keys) != len(table):
                raise CurateError(f"{type(self._closing).__name__}.keys must return one row for each row it is given.")
            write_batches(path.with_suffix(".keys"), keys.to_batches())
            chunk["keys_bytes"] = keys.nbytes
        self._result["chunks"].append(chunk)

    def _write_records(self) -> None:
        dropped, added = [], []
        for account in self._accounts.values():
            if account.ledger.records:  # Sorted, so that the order does not show where batches ended.
                order = [(name, "ascending") for name in (SOURCE, LINE, "reason", "detail")]
                dropped.append(pa.Table.from_batches(account.ledger.records).sort_by(order))
            added += account.added
            account.ledger.records, account.added = [], []
        if dropped:
            self._result["dropped"].append(write_part(pa.concat_tables(dropped), self._new("parquet")))
        if added:
            self._result["added"].append(write_part(to_table(added), self._new("parquet")))


def close_books(phase: Phase, folder: Path, accounts: dict[str, Account]) -> dict[str, Any]:
    """Write only the drops and counts of a task whose rows went straight to the caller."""
    return _Sink(phase, folder, False, accounts).close()
