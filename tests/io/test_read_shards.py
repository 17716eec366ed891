import gzip
import json
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from curate.errors import InputError, SettingError
from curate.io import lines, shards
from curate.io.read import read
from curate.values import to_table


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text('{"n": 1}\n')


def table_of(source, exclude=None):
    return to_table([batch for shard in source.shards(exclude) for batch in shard.batches()])


def sources(paths, exclude=None):
    return table_of(read(paths), exclude)["_source"].to_pylist()


def test_paths_globs_folders_and_lists(tmp_path, monkeypatch):
    everything = ["raw/a/z.ndjson", "raw/a.jsonl", "raw/b.JSONL"]
    make(*everything, "raw/.hidden.jsonl", "raw/.cache/c.jsonl")
    assert sources("raw") == sources(Path("./raw/")) == sources("raw/**") == sources("raw/*") == everything
    assert sources("raw/**/*.ndjson") == ["raw/a/z.ndjson"]
    assert sources(["raw/b.JSONL", tmp_path / "raw/b.JSONL", "raw"]) == ["raw/b.JSONL", *everything[:2]]
    assert sources(Path("raw").glob("a.*")) == ["raw/a.jsonl"]
    monkeypatch.setenv("HOME", str(tmp_path))
    assert sources("~/raw/*.jsonl") == [str(tmp_path / "raw/a.jsonl")]


def test_brackets_in_a_name_that_exists_are_literal():
    make("a1.jsonl", "a[1].jsonl", "v [2]/b.jsonl")
    assert sources("a[1].jsonl") == ["a[1].jsonl"]
    assert sources("a[12].jsonl") == ["a1.jsonl"]
    assert sources("v [2]") == sources("v [2]/*.jsonl") == ["v [2]/b.jsonl"]


def test_links_are_followed_once():
    make("raw/a.jsonl", "elsewhere/blob")
    Path("raw/loop").symlink_to(".")
    Path("raw/b.jsonl").symlink_to("../elsewhere/blob")
    Path("raw/c.jsonl").symlink_to("a.jsonl")
    assert sources("raw") == ["raw/a.jsonl", "raw/b.jsonl"]
    Path("elsewhere/blob").unlink()
    with pytest.raises(InputError, match=r"raw/b\.jsonl: cannot be read"):
        sources("raw")


def test_files_of_unknown_type_are_reported_once(caplog):
    make("raw/a.jsonl", "raw/notes.md")
    source = read("raw")
    source.shards()
    [entry] = source.describe()
    assert entry.items() >= {"path": "raw/a.jsonl", "format": "jsonl", "compression": None, "bytes": 9}.items()
    assert [(record.name, "raw/notes.md" in record.message) for record in caplog.records] == [("curate", True)]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("missing.jsonl", "no such file"),
        ("*.csv", "matches no files"),
        ("empty", "holds no files"),
        ("docs", "only docs/notes.md"),
        ("docs/notes.md", "format="),
        ("pipe.jsonl", "is a pipe"),
    ],
)
def test_every_pattern_must_find_something(pattern, message):
    make("a.jsonl", "docs/notes.md", "empty/.keep")
    os.mkfifo("pipe.jsonl")
    with pytest.raises(InputError, match=message):
        read(["a.jsonl", pattern]).shards()


@pytest.mark.parametrize("paths", [[], "", None, [3]])
def test_paths_must_be_paths(paths):
    with pytest.raises(SettingError, match="paths"):
        read(paths)


def test_a_run_does_not_read_its_own_output():
    make("data/a.jsonl", "data/train/part-00000000.parquet", "dropped/part-00000000.parquet", "manifest.json")
    assert sources(".", exclude=Path()) == sources("**/*.*", exclude=Path.cwd()) == ["data/a.jsonl"]


def test_relative_paths_outlast_chdir_and_pickling(monkeypatch):
    make("raw/a.jsonl")
    source = read("raw/*.jsonl")
    monkeypatch.chdir("raw")
    (shard,) = pickle.loads(pickle.dumps(source.shards()))
    assert next(shard.batches()).to_pylist() == [{"n": 1, "_source": "raw/a.jsonl", "_line": 1}]


def test_identity_follows_the_file_and_the_settings():
    def identity(**options):
        return json.dumps(read("a.txt", **options).shards()[0].identity())

    Path("a.txt").write_text("one")
    first, before = identity(), Path("a.txt").stat()
    assert identity() == first != identity(unit="file")
    while Path("a.txt").stat().st_ctime_ns == before.st_ctime_ns:  # The clock of a file system ticks slowly.
        Path("a.txt").write_text("two")
    os.utime("a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert identity() != first


def test_a_file_that_changes_under_a_shard_is_an_error():
    make("a.jsonl")
    (shard,) = read("a.jsonl").shards()
    Path("a.jsonl").write_text("")
    with pytest.raises(InputError, match="changed while"):
        list(shard.batches())


@pytest.mark.parametrize("seed", range(40))
def test_lines_keep_their_numbers_wherever_files_are_cut_and_joined(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(shards, "MIN_SHARD_BYTES", rng.choice([64, 1024, 16384]))
    monkeypatch.setattr(lines, "BLOCK_BYTES", rng.choice([16, 200, 5000]))
    expected = []
    for number in range(3):
        suffix = rng.choice(["txt", "jsonl", "json", "txt.gz"])
        texts = [rng.choice(["", "é", "word " * 5, "long " * 200]) for _ in range(rng.randrange(40))] + ["last"]
        written = [json.dumps({"text": text}) if text and "json" in suffix else text for text in texts]
        content = (
            rng.choice(["", "\ufeff"]) + rng.choice(["\n", "\r\n"]).join(written) + rng.choice(["", "\n"])
        ).encode()
        name = f"{number}.{suffix}"
        Path(name).write_bytes(gzip.compress(content) if "gz" in suffix else content)
        expected += [{"text": text, "_source": name, "_line": line} for line, text in enumerate(texts, 1) if text]
    assert table_of(read(".")).to_pylist() == expected


def test_a_big_file_is_cut_evenly_and_its_errors_keep_their_lines():
    Path("a.json").write_text(('{"text": "' + "x" * 987 + '"}\n') * 7000 + "oops\n")
    parts = read("a.json").shards()
    assert [round(part.size, -4) for part in parts] == [1_750_000] * 4
    assert len({json.dumps(part.identity()) for part in parts}) == 4
    assert not any(part.runs_python for part in parts)
    with pytest.raises(InputError, match="line 7001: not valid JSON"):
        list(parts[-1].batches())


def test_parquet_is_cut_at_row_groups():
    table = pa.table({"text": [f"{n:01000}" for n in range(7000)]})
    pq.write_table(table, "a.parquet", row_group_size=500)
    assert len(read("a.parquet").shards()) == 4
    result = table_of(read("a.parquet"))
    assert result["text"] == table["text"]
    assert result["_line"].to_pylist() == list(range(1, 7001))


@pytest.mark.parametrize(("total", "target"), [(0, 2), (100, 8), (212, 16), (10**6, 32)])
def test_shard_sizes(total, target):
    assert shards.target_size(total << 20) == target << 20


@pytest.mark.parametrize(
    ("suffix", "content"),
    [("jsonl", '{"text": "%d"}'), ("json", '[{"text": "%d"}]'), ("csv", "text\n%d"), ("txt", "%d")],
)
def test_tiny_files_share_a_batch(suffix, content):
    for number in range(300):
        Path(f"{number:03}.{suffix}").write_text(content % number)
    (shard,) = read(".").shards()
    (batch,) = shard.batches()
    assert [(row["text"], row["_source"]) for row in batch.to_pylist()] == [
        (str(number), f"{number:03}.{suffix}") for number in range(300)
    ]
    assert shard.runs_python == (suffix in ("json", "csv"))


def test_clean_files_are_read_without_slow_imports():
    row = {"text": "é", "at": "2020-01-02", "n": 0.5, "meta": {"at": "2020-01-02"}, "m": [{"content": "", "role": "u"}]}
    Path("a.jsonl").write_text(json.dumps(row) + '\n\n{"text": null}\n')
    Path("b.csv").write_text("text\nx\n")
    Path("c.txt").write_text("x\n")
    pq.write_table(pa.table({"text": ["x"]}), "d.parquet")
    script = (
        "import sys, curate;"
        "print(sum(len(batch) for shard in curate.read('.').shards() for batch in shard.batches()),"
        " *{'pandas', 'polars', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["5"]


def test_lines_are_counted_through_spread_and_never_for_the_head(monkeypatch):
    Path("a.jsonl").write_text(('{"text": "' + "x" * 987 + '"}\n') * 7000)
    source, calls = read("a.jsonl"), []

    def spread(function, items):
        calls.append(len(items))
        function, items = pickle.loads(pickle.dumps((function, items)))
        return json.loads(json.dumps([function(item) for item in items]))

    assert source.shards(spread=spread) == source.shards() and calls == [3]
    monkeypatch.setattr(shards, "count_lines", None)
    assert next(source.head())["_line"][0].as_py() == 1


def test_parquet_with_one_row_group_is_cut_too():
    table = pa.table({"text": [f"{n:01000}" for n in range(7000)]})
    pq.write_table(table, "a.parquet")
    assert len(read("a.parquet").shards()) == 4
    result = table_of(read("a.parquet"))
    assert result["text"] == table["text"]
    assert result["_line"].to_pylist() == list(range(1, 7001))
