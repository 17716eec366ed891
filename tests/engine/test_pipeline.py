import json
import os
import subprocess
import sys
import threading
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from curate import CurateError, Filter, Map, Pipeline, SequencePacker, Stage, StratifiedSplitter, read
from curate.executors.local import LocalExecutor
from curate.io import shards
from curate.stage import CorpusStage


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Four shards of 100 rows."""
    monkeypatch.setattr(shards, "MIN_SHARD_BYTES", 2000)
    for part in range(4):
        (tmp_path / f"{part}.jsonl").write_text("".join(f'{{"n": {100 * part + n}}}\n' for n in range(100)))
    return read(tmp_path / "*.jsonl")


@dataclass(frozen=True)
class Short(Stage):
    limit: int = 3

    def process(self, batch, ledger):
        length = pc.utf8_length(batch["text"])
        ledger.count("seen", len(batch))
        return ledger.drop(batch, pc.greater(length, self.limit), "too_long", length=length, text=batch["text"])


def test_a_stage_of_the_user_drops_with_details():
    kept, dropped = Pipeline(["abc", 'a "b"'], [Short()]).collect(with_dropped=True)
    [row] = dropped.to_pylist()
    assert kept == ["abc"]
    assert (row["stage"], row["_line"], json.loads(row["detail"])) == ("Short", 2, {"length": 5, "text": 'a "b"'})


def test_the_closing_table(tmp_path, capsys):
    pipeline = Pipeline(["a", "bb", "cccc", "ddddd"], [Short(), Short(1), Map(lambda row: [{}, {}])])
    pipeline.run(tmp_path, workers=1)
    table = capsys.readouterr().err
    assert table == (
        "Stage       In  Dropped  Out\n"
        "Short        4        2    2  seen 4\n"
        "  too_long            2\n"
        "Short_2      2        1    1  seen 2\n"
        "  too_long            1\n"
        "Map          1        0    2  added 1\n"
        "\n"
        "4 rows in, 1 kept, 3 dropped. Rows out: train 2.\n"
    )
    list(pipeline.stream(workers=1))
    assert capsys.readouterr().err == table
    pipeline.run(tmp_path, workers=1, summary=False)
    assert capsys.readouterr() == ("", "")


def test_progress_bars_show_on_a_terminal(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    Pipeline(["a"], [StratifiedSplitter()]).run(tmp_path, workers=1)
    assert "StratifiedSplitter: sorting" in capsys.readouterr().err


def test_preview_shows_drops_and_changes_in_the_first_rows(capsys):
    stages = [Short(), Map(lambda row: {"text": row["text"].upper()}), Filter(lambda row: False), SequencePacker()]
    preview = Pipeline(["ab", "long\n", "c", "beyond"], stages).preview(3)
    text = capsys.readouterr().out
    assert [len(trial.after) for trial in preview.stages] == [2, 2, 0]
    assert "Short: 3 in, 1 dropped, 2 out\n  dropped <memory>:2: too_long {'length': 5" in text
    assert "2 changed, such as\n  <memory>:1\n    text: 'AB'" in text
    assert "No row of the sample reached: SequencePacker" in text
    assert "beyond" not in text


def test_preview_runs_corpus_stages():
    text = str(Pipeline([{"input_ids": [1, 2], "n": 1}] * 3, [StratifiedSplitter(), SequencePacker()]).preview())
    assert "_split: 'train'" in text and "columns removed: n" in text and "a pack of" in text


def test_a_missing_column_is_found_before_any_work(source, tmp_path):
    seen = []
    stages = [Filter(lambda row: seen.append(row) or True), StratifiedSplitter(), SequencePacker()]
    with pytest.raises(CurateError, match="SequencePacker needs a column 'input_ids'"):
        Pipeline(source, stages).run(tmp_path / "out", workers=1)
    assert len(seen) <= 64
    assert not (tmp_path / "out").exists()


def test_a_stage_that_the_sample_never_reaches_is_checked_when_rows_do(tmp_path):
    stages = [Filter(lambda row: row["_line"] > 1500), StratifiedSplitter("label")]
    with pytest.raises(CurateError, match="needs a column 'label'"):
        Pipeline(["a"] * 2000, stages).run(tmp_path, workers=1)


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_late_check_does_not_depend_on_the_batch_size(tmp_path, batch_size):
    label = Map(lambda row: {"label": 1} if row["_line"] > 1600 else {})
    stages = [Filter(lambda row: row["_line"] > 1500), label, StratifiedSplitter("label")]
    assert Pipeline(["a"] * 2000, stages).run(tmp_path, workers=1, batch_size=batch_size).rows_kept == 500


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda out: Pipeline(["a"], [Short]), r"Write Short\(\)"),
        (lambda out: Pipeline(["a"], [len]), "Wrap functions in Map or Filter"),
        (lambda out: Pipeline(["a"]).run(out, workers=0), "workers must be"),
        (lambda out: Pipeline(["a"]).run(out, workers=1, executor=LocalExecutor(1)), "not both"),
        (lambda out: Pipeline(["a"]).run(out, batch_size=0), "batch_size must be"),
        (lambda out: Pipeline(["a"]).run("scheme://place"), "Cannot reach scheme:"),
        (lambda out: Pipeline(["a"]).preview(0), "n must be"),
        (lambda out: Pipeline([]).preview(), "no rows"),
    ],
)
def test_mistakes_are_named(tmp_path, act, message):
    with pytest.raises(CurateError, match=message):
        act(tmp_path)


@pytest.mark.parametrize("workers", [1, 2])
def test_an_error_in_a_function_names_the_file_and_line(source, tmp_path, workers):
    with pytest.raises(CurateError, match=r"2\.jsonl, line 51: Map\(<lambda>\) raised ZeroDivisionError"):
        Pipeline(source, [Map(lambda row: {"x": 1 / (row["n"] - 250)})]).run(tmp_path / "out", workers=workers)


def test_an_error_in_a_stage_keeps_its_type_and_says_where():
    with pytest.raises(KeyError) as caught:
        Short()([{"n": 1}])
    assert caught.value.__notes__ == ["In Short, on the 1 rows from <memory>, line 1."]


@pytest.mark.parametrize("python", [True, False])
def test_python_stages_get_processes_and_load_once_in_each(source, python):
    class Where(Stage):
        runs_python = python

        @cached_property
        def loaded(self):
            return threading.Lock(), f"{os.getpid()} {os.urandom(4).hex()}"

        def process(self, batch, ledger):
            return batch.append_column("where", pa.array([self.loaded[1]] * len(batch)))

    table = Pipeline(source, [Where()]).collect(workers=2)
    pids = [int(text.split()[0]) for text in table["where"].unique().to_pylist()]
    assert table["n"].to_pylist() == list(range(400))
    assert (os.getpid() not in pids and len(set(pids)) == len(pids)) if python else set(pids) == {os.getpid()}


SCRIPT = """
import functools
from curate import Map, Pipeline, read
from curate.io import shards

shards.MIN_SHARD_BYTES = 2000
print("started")

@functools.cache
def triangle(n):
    return n and n + triangle(n - 1)

print(Pipeline(read("*.jsonl"), [Map(lambda row: {"t": triangle(row["n"] % 10)})]).collect(workers=2)["t"][-1])
"""


def test_a_script_needs_no_main_guard_and_may_cache_its_functions(source, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    assert subprocess.check_output([sys.executable, "job.py"], cwd=tmp_path, text=True) == "started\n45\n"


def test_a_function_that_cannot_be_sent_to_workers_is_explained(source):
    lock = threading.Lock()
    with pytest.raises(CurateError, match=r"cannot be sent to worker processes.*workers=1"):
        Pipeline(source, [Filter(lambda row: not lock.locked())]).collect(workers=2)


def test_a_worker_that_dies_is_explained(source):
    parent = os.getpid()
    with pytest.raises(CurateError, match="A worker process died"):
        Pipeline(source, [Filter(lambda row: os.getpid() == parent or os._exit(1))]).collect(workers=2)


def test_an_error_that_cannot_be_pickled_still_arrives(source):
    class Picky(Exception):
        def __init__(self, one, two):
            super().__init__(f"{one} and {two}")

    class Failing(Stage):
        def process(self, batch, ledger):
            if batch["n"][0].as_py() == 200:
                raise Picky("this", "that")
            return batch

    with pytest.raises(CurateError, match=r"(?s)Picky: this and that.*2\.jsonl, line 1"):
        Pipeline(source, [Failing()]).collect(workers=2)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_stream_that_is_left_early_cleans_up(source, tmp_path, workers):
    stream = Pipeline(source, [Map(lambda row: {})]).stream(workers=workers, work_dir=tmp_path / "work")
    assert next(stream)["n"][0].as_py() == 0
    stream.close()
    assert not list((tmp_path / "work").iterdir())


def test_a_stream_reads_no_further_than_it_is_asked(source):
    seen = []
    next(Pipeline(source, [Filter(lambda row: seen.append(row["n"]) or True)]).stream(workers=1))
    assert max(seen) == 99


@dataclass(frozen=True)
class Chosen(CorpusStage):
    verdicts: dict

    def keys(self, batch):
        return batch.select(["n"])

    def decide(self, corpus):
        assert corpus.keys.read()["n"].to_pylist() == list(range(corpus.num_rows))
        columns = {name: pa.array(values, pa.uint64()) for name, values in self.verdicts.items()}
        verdicts = pa.record_batch(columns)
        return verdicts if corpus.num_rows == 400 else verdicts.select(["_row"])[:0]

    def apply(self, batch, verdicts, ledger):
        return ledger.drop(batch, np.isin(np.arange(len(batch)), verdicts["_row"]), "chosen")


@pytest.mark.parametrize("rows", [[], [0, 99, 100, 399]])
def test_verdicts_on_some_rows_reach_those_rows(source, rows):
    table = Pipeline(source, [Chosen({"_row": rows})]).collect()
    assert table["n"].to_pylist() == [n for n in range(400) if n not in rows]


@pytest.mark.parametrize("verdicts", [{"_row": [5, 2]}, {"_row": [400]}, {"_row": [1], "_group": [0]}])
def test_verdicts_that_would_lose_rows_are_refused(source, verdicts):
    with pytest.raises(CurateError, match=r"Chosen\.decide"):
        Pipeline(source, [Chosen(verdicts)]).collect()


def test_compiled_stages_load_no_slow_library(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"input_ids": [1, 2, 3], "c": "a"}\n{"input_ids": []}\n' * 20)
    code = (
        "import sys; from curate import Pipeline, read, StratifiedSplitter, LengthBucketer, SequencePacker\n"
        "Pipeline(read('in.jsonl'), [StratifiedSplitter('c'), LengthBucketer([2]), SequencePacker()]).run('out')\n"
        "print(sorted({'pandas', 'polars', 'rich'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "[]\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"work_dir": "s3://bucket/work"}, "local or shared disk"),
        ({"work_dir": "file/work"}, "Not a directory"),
        ({"work_dir": "out/data"}, "where the output goes"),
        ({"executor": "ray"}, "executor must be like"),
    ],
)
def test_wrong_places_to_work(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(CurateError, match=message):
        Pipeline(["a"]).run("out", **options)


def test_a_part_that_the_user_corrected_is_not_replaced(tmp_path):
    Pipeline(["a"]).run(tmp_path, format="jsonl")
    part = tmp_path / "data/train/part-00000000.jsonl"
    part.write_text('{"text": "corrected"}\n')
    with pytest.raises(CurateError, match="was changed"):
        Pipeline(["a"]).run(tmp_path, format="jsonl")
    part.unlink()
    assert Pipeline(["a"]).run(tmp_path, format="jsonl").rows_kept == 1 and '"a"' in part.read_text()
