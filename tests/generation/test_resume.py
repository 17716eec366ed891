"""Nothing is paid for twice."""

import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from chat_server import ChatServer, completion, echo
from curate import CurateError, Endpoint, Generate, PiiRedactor, Pipeline, Sampler, read
from curate.engine.work import MEMO
from curate.io import shards
from jobs import wait_for, write_jsonl

STORED = Path(__file__).with_name("memo_v1")


def pipeline(server, source, *after, model="teacher", endpoint=None, **settings):
    return Pipeline(source, [Generate(Endpoint(server.url, model, **endpoint or {}), **settings), *after])


def replies(out):
    return [row["messages"][-1]["content"] for row in pq.read_table(out / "data/train").to_pylist()]


@pytest.fixture
def prompts(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", [{"prompt": f"p{number}"} for number in range(40)])


def test_after_a_kill_only_the_requests_in_flight_are_repeated(server, prompts, tmp_path):
    killed = threading.Event()
    server.respond = lambda ask: echo(ask) if ask.number < 25 or killed.is_set() else killed.wait(120) and None
    script = "from curate import *\n"
    script += f"stage = Generate(Endpoint({server.url!r}, 'teacher', concurrency=3))\n"
    script += f"Pipeline(read({str(prompts)!r}), [stage]).run({str(tmp_path / 'out')!r})"
    with subprocess.Popen([sys.executable, "-c", script]) as child:
        try:
            wait_for(lambda: len(server.asks) == 28)
        finally:
            child.send_signal(signal.SIGKILL)
    killed.set()
    summary = pipeline(server, read(prompts)).run(tmp_path / "out", workers=2, batch_size=7)
    assert len(server.asks) == 43 and set(server.answered.values()) == {1}
    assert summary.stages[0].counts == {"prompt tokens": 400, "completion tokens": 120}
    pipeline(server, read(prompts)).run(tmp_path / "unbroken", workers=1)
    assert replies(tmp_path / "out") == replies(tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "scorer"), [(1, None), (2, None), (2, "lambda completion: 1")])
def test_ctrl_c_keeps_the_replies_in_flight_and_asks_no_more(server, tmp_path, workers, scorer):
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": f"p{n}", "pad": "x" * 20_000} for n in range(300)])
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); from curate import *\n"
    script += f"stage = Generate(Endpoint({server.url!r}, 'teacher', concurrency=2), scorer={scorer})\n"
    script += f"Pipeline(read({str(source)!r}), [stage]).run({str(tmp_path / 'out')!r}, workers={workers})"
    server.delay = 0.2
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as child:
        wait_for(lambda: len(server.asks) >= 10)
        child.send_signal(signal.SIGINT)
    assert len(server.asks) < 60
    server.delay = 0
    pipeline(server, read(source)).run(tmp_path / "out", workers=1)
    assert len(server.asks) == 300


@pytest.mark.parametrize("scorer", [None, pytest.param(lambda completion: 1, marks=pytest.mark.slow)])
def test_threads_and_processes_share_one_bound_and_one_reply_to_a_prompt(server, tmp_path, monkeypatch, scorer):
    monkeypatch.setattr(shards, "MIN_SHARD_BYTES", 1 << 10)
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": f"p{n % 60}", "pad": "x" * 200} for n in range(120)])
    server.delay, three = 0.01, threading.Barrier(3, timeout=30)
    server.respond = lambda ask: (three.wait() if ask.number < 3 else None, echo(ask))[1]
    summary = pipeline(server, read(source), endpoint={"concurrency": 3}, scorer=scorer).run(tmp_path / "o", workers=2)
    assert summary.tasks_run > 2 and summary.rows_kept == 120 and len(server.asks) == 60 and server.peak == 3


def test_what_asks_again_and_what_does_not(server, tmp_path, monkeypatch):
    def asks(rows=("a", "b"), fresh=False, **settings):
        before = len(server.asks)
        pipeline(server, list(rows), **settings).run(tmp_path / "out", workers=1, fresh=fresh)
        return [ask.body.get("n", 1) for ask in server.asks[before:]]

    monkeypatch.setenv("TEST_KEY", "another")
    assert asks() == [1, 1]
    assert asks(endpoint={"concurrency": 1, "timeout": 9, "retries": 0, "key_env": "TEST_KEY"}) == []
    assert asks(["new", "b", "a", "a"]) == [1]
    assert asks(n=4) == [3, 3]
    assert asks(n=2, keep="best", scorer=lambda completion: len(completion)) == []
    changes = [{"model": "other"}, {"temperature": 1}, {"top_p": 0.5}, {"seed": 1}, {"max_new_tokens": 9}]
    for change in (*changes, {"endpoint": {"extra": {"top_k": 1}}}, {"fresh": True}):
        assert asks(**change) == [1, 1]


def test_a_preview_a_stream_and_a_run_pay_once_between_them(server, prompts, tmp_path):
    job = pipeline(server, read(prompts))
    shown = job.preview(10).stages[0].after["messages"].to_pylist()
    assert len(server.asks) == 10
    assert job.collect()["messages"].to_pylist()[:10] == shown
    job.run(tmp_path / "out", workers=1)
    assert len(server.asks) == 40


def test_the_check_asks_for_few_rows_that_a_sampler_leaves_out(server, tmp_path):
    stages = [Sampler(rows=30), Generate(Endpoint(server.url, "teacher"))]
    assert Pipeline([f"p{number}" for number in range(3000)], stages).run(tmp_path / "out", workers=1).rows_kept == 30
    assert 30 <= len(server.asks) <= 34


def test_a_folder_that_cannot_be_written_costs_nothing(server, tmp_path):
    (tmp_path / "out/data").mkdir(parents=True)
    (tmp_path / "out/data/mine.txt").touch()
    with pytest.raises(CurateError):
        pipeline(server, ["a"]).run(tmp_path / "out")
    assert not server.asks


def test_a_redacting_run_takes_over_the_replies_and_keeps_none(server, tmp_path):
    def holders():
        return [path for path in tmp_path.rglob("*") if path.is_file() and b"ada@walker.org" in path.read_bytes()]

    rows = ["Write to ada@walker.org"]
    pipeline(server, rows).run(tmp_path / "out", workers=1)
    assert holders()
    pipeline(server, rows, PiiRedactor()).run(tmp_path / "out", workers=1)
    assert len(server.asks) == 1 and "ada@" not in replies(tmp_path / "out")[0]
    pipeline(server, rows, PiiRedactor()).preview()
    pipeline(server, rows, PiiRedactor()).collect()
    assert not holders()


def test_stored_replies_of_version_1_are_found_and_read(cache, monkeypatch):
    # With no key to send, this endpoint is never contacted.
    monkeypatch.delenv("TEST_KEY", raising=False)
    stage = Generate(Endpoint("http://127.0.0.1:1/v1", "teacher", key_env="TEST_KEY"))
    [file] = shutil.copytree(STORED, cache / "curate/curate-memo").rglob("*.jsonl")
    stored = file.read_text()
    file.write_text(stored + '{"format_version": 1, "repl')
    [row] = stage(["Hello"])
    assert row["messages"][1]["content"] == "Good day" and row["reply_truncated"] and file.read_text() == stored
    for text, message in (('{"format_version": 2}\n', "format version 2"), ("[\n", "is damaged")):
        file.write_text(text)
        with pytest.raises(CurateError, match=f"{file.name}, line 1: .*{message}"):
            stage(["Hello"])


def test_a_fresh_run_that_stops_is_continued_without_older_replies(server, tmp_path):
    job = pipeline(server, [*"abcdef"], endpoint={"concurrency": 1})
    server.respond = lambda ask: completion("Old")
    job.preview()
    job.run(tmp_path / "out", workers=1)
    server.respond = lambda ask: (402, "No credit") if ask.number == 8 else completion("New")
    with pytest.raises(CurateError, match="No credit"):
        job.run(tmp_path / "out", workers=1, fresh=True)
    job.run(tmp_path / "out", workers=1)
    assert replies(tmp_path / "out") == ["New"] * 6 and len(server.asks) == 13


def test_open_files_do_not_grow_with_the_workers(server, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MIN_SHARD_BYTES", 1 << 10)
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": f"p{n}", "pad": "x" * 200} for n in range(64)])
    counts, process = [], psutil.Process()
    server.delay = 0.01
    server.respond = lambda ask: counts.append(sum(MEMO in file.path for file in process.open_files())) or echo(ask)
    pipeline(server, read(source), endpoint={"concurrency": 2}).run(tmp_path / "out", workers=4)
    assert max(counts) <= 4


def test_a_slow_server_holds_up_no_run_that_uses_another(server):
    over = threading.Event()
    with ChatServer(lambda ask: (over.wait(10), echo(ask))[1]) as slow, ThreadPoolExecutor() as threads:
        waiting = threads.submit(pipeline(slow, ["a"]).collect)
        wait_for(lambda: slow.asks)
        pipeline(server, ["a"]).collect()
        assert not slow.answered
        over.set()
        assert waiting.result()


def test_a_loader_that_is_given_the_pipeline_pays_once_over_restarts(server):
    from curate_train.data.live import output_of

    for _ in range(2):
        assert len(replies(Path(output_of(held := pipeline(server, ["One?", "Two?"])).path))) == 2
    assert held and len(server.asks) == 2
