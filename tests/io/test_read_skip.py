import base64
import csv
import io
import json
import random
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from curate import Pipeline, read
from curate.cli import main
from curate.errors import InputError
from curate.io import delimited, json_document, lines, rejects


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def skipping(name, content, **options):
    """The line and text of each row that is kept, and the line and detail of each that is not."""
    Path(name).write_bytes(content)
    kept, dropped = Pipeline(read(name, on_error="skip", **options)).collect(with_dropped=True)
    assert all((row["stage"], row["reason"]) == ("read", "unreadable") for row in dropped.to_pylist())
    drops = {row["_line"]: json.loads(row["detail"]) for row in dropped.to_pylist()}
    return {row["_line"]: row["text"] for row in kept.to_pylist()}, drops


def bytes_of(detail):
    return base64.b64decode(detail["base64"]) if "base64" in detail else detail["bytes"].encode()


DEEP = b'{"text":' + b"[" * 5000 + b"]" * 5000 + b"}"
CASES = {
    "a.jsonl": (
        b'oops\n{"text":"a"}\r\n[1]\n{"text":"\xe9"}\r\n' + DEEP + b'\n{"text":"b"}\n{"text',
        {2: "a", 6: "b"},
        {1: (b"oops", "not valid"), 3: (b"[1]", "array"), 4: (b'{"text":"\xe9"}', "UTF-8"), 5: (DEEP, "nested")}
        | {7: (b'{"text', "ends early")},
    ),
    "a.json": (
        b'[{"text":"a"}, 12,\n{"text":"\xe9"}, {"text": oops, "s": "]\\"}"}, ' + DEEP + b', {"text":"b"}]',
        {1: "a", 6: "b"},
        {2: (b"12", "number"), 3: (b'{"text":"\xe9"}', "UTF-8"), 4: (b'{"text": oops, "s": "]\\"}"}', "not valid")}
        | {5: (DEEP, "nested")},
    ),
    "a.csv": (
        b'text,n\n\xc3\xa9,1\n"x\ny",2,3\nb,4\n\xe9,5\n"stray,6\n"c",7\n"open,8\nd,9\ne,10\n',
        {2: "é", 5: "b", 8: "c", 10: "d", 11: "e"},
        {3: (b'"x\ny",2,3', "3 fields"), 6: (b"\xe9,5", "UTF-8"), 7: (b'"stray,6', "follows a closing quote")}
        | {9: (b'"open,8', "never closed")},
    ),
    "a.txt": (b"\xc3\xa9\ncaf\xe9\r\nb", {1: "é", 3: "b"}, {2: (b"caf\xe9", "UTF-8")}),
}


@pytest.mark.parametrize("block", [3, 17, 1 << 20])
@pytest.mark.parametrize("name", CASES)
def test_each_unreadable_line_is_dropped_with_its_bytes_and_cause(monkeypatch, name, block):
    monkeypatch.setattr(lines, "BLOCK_BYTES", block)
    monkeypatch.setattr(json_document, "_CHUNK", block)
    monkeypatch.setattr(delimited, "_FAST_BYTES", block)
    content, rows, bad = CASES[name]
    kept, drops = skipping(name, content)
    assert kept == rows
    assert {line: bytes_of(detail) for line, detail in drops.items()} == {line: pair[0] for line, pair in bad.items()}
    assert all(cause in drops[line]["cause"] for line, (_, cause) in bad.items())


def test_a_paragraph_or_a_file_is_dropped_whole():
    content = b"\xc3\xa9\n\none\ncaf\xe9\n\nlast"
    kept, drops = skipping("a.txt", content, unit="paragraph")
    assert (kept, bytes_of(drops[3])) == ({1: "é", 6: "last"}, b"one\ncaf\xe9")
    kept, drops = skipping("a.txt", content, unit="file")
    assert (kept, bytes_of(drops[1])) == ({}, content)


def test_the_counts_balance_on_the_command_line():
    Path("a.jsonl").write_bytes(CASES["a.jsonl"][0])
    Path("b.jsonl").write_text("nothing here is JSON\n")
    result = CliRunner().invoke(main, "clean . --out out --filter none --on-error skip")
    assert "8 rows in, 2 kept, 6 dropped" in result.stdout, result.output
    assert pq.read_table("out/dropped")["_source"].to_pylist() == ["a.jsonl"] * 5 + ["b.jsonl"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[{"text":"a"}, {"text":"b', "ends early"),
        ("a.csv", b'"text,n\na,1\n', "never closed"),
        ("a.jsonl.gz", (Path(__file__).parent / "awkward/truncated.jsonl.gz").read_bytes(), "cut short"),
    ],
)
def test_damage_that_hides_how_many_rows_are_lost_still_stops_the_job(name, content, message):
    with pytest.raises(InputError, match=message):
        skipping(name, content)


@pytest.mark.parametrize("seed", range(60))
def test_csv_reads_as_the_csv_module_does_with_or_without_arrow(monkeypatch, seed):
    rng = random.Random(seed)
    bits = ["NA", "é", ",", '"', "\n", "\r\n", " ", "\\", "\u3000", "\x1c", "\ufeff", "\0"] + ["\r"] * (seed % 5 == 0)
    rows = [["".join(rng.choices(bits, k=rng.randrange(3))) for _ in range(2)] for _ in range(60)]
    text, expected = "text,other\n", []
    for row in rows:
        csv.writer(written := io.StringIO()).writerow(row)
        expected += [(len(text.encode().splitlines()) + 1, *row)] * any(map(str.strip, row))
        text += written.getvalue()[:-2] + rng.choice(["\n", "\r\n"])
    damaged = text.encode()
    for _ in range(3):
        at = rng.randrange(20, len(damaged))
        damaged = damaged[:at] + rng.choice([b'"', b",", b"\n", b"\xe9"]) + damaged[at:]
    by_python = skipping("a.csv", damaged, encoding="utf-8")
    monkeypatch.setattr(delimited, "_FAST_BYTES", 1)
    monkeypatch.setattr(lines, "BLOCK_BYTES", rng.choice([20, 100, 5000]))
    assert skipping("a.csv", damaged, encoding="utf-8") == by_python
    Path("a.csv").write_bytes(text.encode())
    got = Pipeline(read("a.csv")).collect().to_pylist()
    assert [(row["_line"], row["text"], row["other"]) for row in got] == expected


@pytest.mark.parametrize("block", [700, 1 << 20])
def test_the_limit_on_a_row_is_exact_and_can_be_skipped(monkeypatch, block):
    monkeypatch.setattr(rejects, "MAX_ROW_BYTES", 1 << 21)
    monkeypatch.setattr(lines, "BLOCK_BYTES", block)
    kept, drops = skipping(
        "a.txt.zst", pa.compress(b"a\n" + b"x" * 2**21 + b"\n" + b"y" * (2**21 + 1) + b"\nb", "zstd")
    )
    assert kept == {1: "a", 2: "x" * 2**21, 4: "b"}
    assert drops == {3: {"cause": "the row is longer than the limit of 2 MB.", "bytes": drops[3]["bytes"]}}
    assert set(drops[3]["bytes"]) == {"y"}


def test_a_parquet_row_has_the_same_limit(monkeypatch):
    monkeypatch.setattr(rejects, "MAX_ROW_BYTES", 1 << 23)
    pq.write_table(pa.table({"text": ["a", "x" * (9 << 20), "b"]}), "a.parquet", compression="none")
    with pytest.raises(InputError, match=r"a\.parquet, line 2: the row is longer"):
        Pipeline(read("a.parquet")).collect()


def test_two_hundred_levels_are_read_and_one_more_is_refused():
    rows = [b'{"text":"a","deep":' + b"[" * depth + b"]" * depth + b"}" for depth in (199, 200)]
    kept, drops = skipping("a.jsonl", b"\n".join([b'{"text":"a"}'] * 9 + rows))
    assert list(kept) == list(range(1, 11)) and "more than 200 levels" in drops[11]["cause"]
    kept, drops = skipping("a.jsonl", b'{"text":"a"}\n' * 9 + b'{"deep":' + b"[" * 300_000 + b"]" * 300_000 + b"}")
    assert len(kept) == 9 and "more than 200 levels" in drops[10]["cause"]


ENDLESS = {
    "a.jsonl.zst": (b'{"text": "', b"x", {}),
    "b.jsonl.zst": (b'{"text": "', b"x", {"on_error": "skip"}),
    "a.json.zst": (b'[{"a": [', b'"' + b"x" * 61 + b'",', {}),
    "b.json.zst": (b'[{"a": ', b"[", {}),
    "a.csv.zst": (b'text\n"', b"x" * 1023 + b"\n", {}),
    "b.csv.zst": (b'text\n"', b"x" * 1020 + b'","\n', {}),
    "a.txt.zst": (b"", b"x", {"unit": "file"}),
    "b.txt.zst": (b"", b"x" * 1023 + b"\n", {"unit": "paragraph"}),
    "a.html.zst": (b"<p>", b"x", {}),
    "a.parquet.zst": (b"PAR1", b"x", {}),
}
REFUSING = """
import json, re, sys, curate
for name, options in json.loads(sys.argv[1]).items():
    try:
        [batch for shard in curate.read(name, **options).shards() for batch in shard.batches()]
    except curate.CurateError as error:
        print(error)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_small_files_that_expand_to_64_gb_are_refused_in_bounded_memory():
    for name, (start, filler, _) in ENDLESS.items():
        frame = pa.compress(filler * ((16 << 20) // len(filler)), "zstd", asbytes=True)
        Path(name).write_bytes(pa.compress(start, "zstd", asbytes=True) + frame * (64 if "parquet" in name else 4096))
    settings = json.dumps({name: options for name, (_, _, options) in ENDLESS.items()})
    *errors, peak = subprocess.check_output([sys.executable, "-c", REFUSING, settings], text=True).splitlines()
    assert [error.split(",")[0].split(":")[0] for error in errors] == list(ENDLESS)
    assert all("limit" in error or "200 levels" in error for error in errors), errors
    assert int(peak) < 768 << 10
