"""Worker processes that start while the stages are still being checked."""

import json
import os

import psutil
import pytest

from curate import CurateError, ExactDeduplicator, Map, Pipeline, read
from curate.executors.local import LocalExecutor


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr("curate.pipeline._BYTES_WORTH_A_PROCESS", 1)
    monkeypatch.setattr("curate.io.shards.MIN_SHARD_BYTES", 200)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": f"row {n}"}) + "\n" for n in range(99)))
    return read(tmp_path / "rows.jsonl")


@pytest.fixture
def started(monkeypatch):
    ids, start = [], LocalExecutor.start_processes

    def noted(self, modules):
        start(self, modules)
        ids.extend(self._processes._processes)

    monkeypatch.setattr(LocalExecutor, "start_processes", noted)
    return ids


def test_they_do_the_work_and_end_with_it(source, started, tmp_path):
    Pipeline(source, [Map(lambda row: row | {"worker": os.getpid()})]).run(tmp_path / "out", workers=2)
    rows = Pipeline(read(tmp_path / "out")).collect()
    assert rows["text"].to_pylist() == [f"row {n}" for n in range(99)]
    assert set(rows["worker"].to_pylist()) <= set(started) and not any(map(psutil.pid_exists, started))


def test_they_end_when_the_check_fails(source, started, tmp_path):
    with pytest.raises(CurateError, match="absent"):
        Pipeline(source, [Map(lambda row: row), ExactDeduplicator(columns="absent")]).run(tmp_path / "out", workers=2)
    assert len(started) == 2 and not any(map(psutil.pid_exists, started))


def test_none_starts_while_threads_serve(source, started, tmp_path):
    summary = Pipeline(source, [ExactDeduplicator(), Map(lambda row: row)]).run(tmp_path / "out", workers=2)
    assert summary.rows_kept == 99 and not started
