import bz2
import csv
import gzip
import json
import lzma
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from curate import Pipeline
from curate.errors import InputError, SettingError
from curate.io.read import read
from curate.values import to_rows, to_table

AWKWARD = Path(__file__).parent / "awkward"
EXPECTED = json.loads((AWKWARD / "expected.json").read_text())
COMPRESS = {
    "gz": gzip.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "bz2": bz2.compress,
    "xz": lzma.compress,
}


def batches_of(path, **options):
    return [batch for shard in read(path, **options).shards() for batch in shard.batches()]


def rows_of(path, **options):
    table = to_table(batches_of(path, **options)).drop_columns(["_source", "_line"])
    return [row for batch in table.to_batches() for row in to_rows(batch)]


def numbered(path, content, **options):
    """Each row's line and cells."""
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    rows = to_table(batches_of(path, **options)).drop_columns("_source").to_pylist()
    return [(row.pop("_line"), *row.values()) for row in rows]


def without_nulls(rows):
    return [{key: value for key, value in row.items() if value is not None} for row in rows]


@pytest.mark.parametrize("name", sorted(path.name for path in AWKWARD.glob("[!.]*") if path.name != "expected.json"))
def test_awkward_files(name):
    if error := EXPECTED[name].get("error"):
        where = f", {error['where']}" if error["where"] else ""
        with pytest.raises(InputError, match=f"{name}{where}: .*{error['cause']}"):
            rows_of(AWKWARD / name)
    else:
        assert without_nulls(rows_of(AWKWARD / name)) == without_nulls(EXPECTED[name]["rows"])


def test_public_json_files_read_as_python_reads_them(data):
    paths = [path for name in ("benchmarks", "chat", "instruct", "preference") for path in data.glob(f"{name}/*.json*")]
    assert len(paths) > 20
    for path in paths:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        is_array = content.lstrip().startswith(b"[")
        expected = json.loads(content) if is_array else [json.loads(line) for line in content.splitlines()]
        for got, row in zip(without_nulls(rows_of(path)), without_nulls(expected), strict=True):
            if "messages" in row:
                got["messages"], row["messages"] = without_nulls(got["messages"]), without_nulls(row["messages"])
            assert got == row, path


def test_public_tables(data):
    path = data / "benchmarks" / "mgsm_en.tsv"
    expected = [line.split("\t") for line in path.read_text().splitlines()]
    assert [[row["q"], row["a"]] for row in rows_of(path, columns=["q", "a"])] == expected
    for path in data.glob("benchmarks/mgsm_*.tsv"):  # These have no header.
        with pytest.raises(InputError, match="looks like data"):
            rows_of(path)
    assert len(rows_of(data / "toxicity" / "surge_toxicity_en.csv")) == 1000


@pytest.mark.parametrize("suffix", COMPRESS)
def test_compression_is_known_by_content_and_checked_to_the_end(tmp_path, suffix):
    packed = COMPRESS[suffix](b"one\ntwo\n")
    for name in "a.txt", f"a.TXT.{suffix}":
        assert numbered(tmp_path / name, packed * 2) == [(1, "one"), (2, "two"), (3, "one"), (4, "two")]
    for cut in set(range(2 * len(packed))) - {len(packed)}:
        with pytest.raises(InputError, match="compressed stream is cut short"):
            numbered(tmp_path / f"a.txt.{suffix}", (packed * 2)[:cut])
    with pytest.raises(InputError, match="compressed stream is damaged"):
        numbered(tmp_path / "a.txt", packed + b"this is no compressed stream" + packed)


def test_xz_streams_may_be_padded(tmp_path):
    assert numbered(tmp_path / "a.txt.xz", (lzma.compress(b"one\n") + b"\0" * 4) * 2) == [(1, "one"), (2, "one")]


def test_a_file_that_expands_far_comes_in_bounded_batches(tmp_path):
    (tmp_path / "a.txt.zst").write_bytes(COMPRESS["zst"]((b"x" * 999 + b"\n") * 30_000))
    batches = batches_of(tmp_path)
    assert max(batch["text"].nbytes for batch in batches) < 9 << 20
    assert to_table(batches)["_line"].to_pylist() == list(range(1, 30_001))


def test_csv_cells_come_back_as_they_were_written(tmp_path):
    rng = random.Random(0)
    bits = ["NA", "007", "é", ",", '"', "\n", "\r\n", " ", "\\", "\u2028"]
    rows = [[str(n), "".join(rng.choices(bits, k=rng.randrange(5)))] for n in range(300)] + [["big", "x" * 140_000]]
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["n", "cell"], *rows])
    table = to_table(batches_of(tmp_path))
    assert table.select(["n", "cell"]).to_pylist() == [{"n": n, "cell": cell} for n, cell in rows]
    physical = (tmp_path / "a.csv").read_bytes().split(b"\n")
    assert [physical[line - 1].split(b",")[0].decode() for line in table["_line"].to_pylist()] == [n for n, _ in rows]


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.csv", "a;b\n\n1;2\n;\n", {"delimiter": ";"}, [{"a": "1", "b": "2"}]),
        ("a.csv", ",b\r0,\r", {}, [{"column_1": "0", "b": ""}]),
        ("a.csv", "1,2\n", {"header": False}, [{"column_1": "1", "column_2": "2"}]),
        ("a.csv", "a,a\n1,2\n", {"header": True, "columns": ["x", "y"]}, [{"x": "1", "y": "2"}]),
        ("a.tsv", '"Hi" he said\t2\n', {"columns": ["x", "y"], "quote": None}, [{"x": '"Hi" he said', "y": "2"}]),
        ("a.csv", "a ,b,\n 1,2 ,\n", {}, [{"a": " 1", "b": "2 "}]),
        ("a.csv", '\na, b\n1, "2, 3"\n', {}, [{"a": "1", "b": "2, 3"}]),
        ("a.csv", "town,2024\nAyr,2\n", {"header": True}, [{"town": "Ayr", "2024": "2"}]),
        ("a.dat", "a\tb\n1,1\t2", {"format": "tsv"}, [{"a": "1,1", "b": "2"}]),
    ],
)
def test_csv_settings(tmp_path, name, content, options, expected):
    (tmp_path / name).write_bytes(content.encode())
    assert rows_of(tmp_path / name, **options) == expected


def test_an_empty_file_among_others_is_reported(tmp_path, caplog):
    (tmp_path / "1.jsonl").write_text('{"a": 1}')
    (tmp_path / "2.jsonl").touch()
    assert rows_of(tmp_path) == [{"a": 1}]
    assert "zero bytes" in caplog.text and "2.jsonl" in caplog.text


def test_csv_files_may_differ_in_their_columns(tmp_path):
    (tmp_path / "1.csv").write_text("a,b\n1,2\n")
    (tmp_path / "2.csv").write_text("b,a\n3,4\n")
    assert rows_of(tmp_path) == [{"a": "1", "b": "2"}, {"a": "4", "b": "3"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'a,b\n"x\ny",1\n2\n', "line 4: 1 field, header has 2"),
        ("a.csv", b"a;b\n1\n2\n", "line 1: one column, which holds ';'.*delimiter="),
        ("a.csv", b"a,b;c\nx,y;z\n", "line 1: ',' and ';' both split the rows evenly.*delimiter="),
        ("a.csv", b"text\nHello,world\nBye,all\n", "line 2: 2 fields, header has 1.*skip_rows="),
        ("a.csv", b"Name\nSmith, Jo\nDoe, Al\n", "line 2: 2 fields, header has 1"),
        ("a.csv", b"Title,,\na,b,c\n", "line 2: column 2 has no name but has a value"),
        ("a.csv", b"a,,c\n1,2,3\n", "line 2: column 2 has no name"),
        ("a.tsv", b"Two and two\t4\n", "line 1: '4' looks like data.*header=False"),
        ("a.tsv", b"How are you?\tFine\n", "line 1: 'How are you.' looks like data"),
        ("a.csv", b"a,a\n1,2\n", "line 1: two columns are named 'a'"),
        ("a.tsv", b'a\tb\n"Hi" he said\t2\n', "line 2: text follows a closing quote.*quote=None"),
        ("a.csv", b"a,b\n\xc3\xa9,2\ncaf\xe9,3\n", "line 3: not UTF-8"),
        ("a.csv", "a,b\n1,Привет мир\n".encode("cp1251"), "line 2: not UTF-8.*encoding="),
        ("a.csv", "a,b\n1,テスト\n".encode("shift_jis"), "line 2: not UTF-8.*encoding="),
        ("a.csv", "a,b\n1,2\n".encode("utf-16")[:-1], "line 2: not utf-16"),
        ("a.txt", b"\xc3\xa9\n\ncaf\xe9\n", "line 3: not UTF-8"),
    ],
)
def test_errors_name_file_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}, {message}"):
        numbered(tmp_path / name, content)


def test_text_units(tmp_path):
    path, text = tmp_path / "a.txt", "\n one\r\ntwo\u2028too \n \t\n\u3000\nthree"
    assert numbered(path, "\ufeff" + text) == [(2, " one"), (3, "two\u2028too "), (6, "three")]
    assert numbered(path, "\ufeff" + text, unit="paragraph") == [(2, " one\ntwo\u2028too "), (6, "three")]
    assert numbered(path, "\ufeff" + text, unit="file") == [(1, text)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
@pytest.mark.parametrize("content", ["", "\ufeff", "\n \r\n"])
def test_an_empty_file_gives_no_batches(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert batches_of(tmp_path) == []


@pytest.mark.parametrize(
    "options",
    [
        {"format": "xml"},
        {"delimiter": "\\t"},
        {"delimiter": '"'},
        {"columns": "text"},
        {"columns": ["a", "a"]},
        {"header": 0},
        {"unit": "word"},
        {"unit": "file"},
        {"on_error": "ignore"},
        {"encoding": "hex"},
        {"skip_rows": -1},
        {"sheet": "One"},
        {"keep_html": True},
        {"split": "train"},
        {"config": "en"},
    ],
)
def test_wrong_and_idle_settings_are_refused(tmp_path, options):
    with pytest.raises(SettingError, match=next(iter(options))):
        numbered(tmp_path / "a.csv", "a\n1\n", **options)


def test_parquet_keeps_its_types_except_views(tmp_path):
    table = pa.table(
        {
            "text": pa.array(["a", None, "c"], pa.string_view()),
            "tags": pa.array([["x"], None, []], pa.list_(pa.string_view())),
            "meta": pa.array([{"raw": b"\xff"}, None, {"raw": None}], pa.struct({"raw": pa.binary_view()})),
            "day": pa.array([1, 2, 3], pa.date32()),
            "json": pa.array(['{"a":1}', "2", None], pa.json_()),
            "kind": pa.array(["u", "v", "u"]).dictionary_encode(),
        }
    )
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=3)
    (tmp_path / "b.parquet.gz").write_bytes(gzip.compress((tmp_path / "a.parquet").read_bytes()))
    (batch,) = batches_of(tmp_path)
    assert batch.schema.types[3:6] == table.schema.types[3:]
    assert batch.take([3, 1, 5]).select(table.schema.names).to_pylist() == table.to_pylist()
    assert batch["_line"].to_pylist() == [1, 2, 3] * 2


def test_damaged_parquet_is_an_error(tmp_path):
    pq.write_table(pa.table({"text": pa.array([b"\xe9"]).view(pa.string())}), tmp_path / "a.parquet")
    (tmp_path / "b.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-9])
    for name in "a.parquet", "b.parquet":
        with pytest.raises(InputError, match=f"{name}: .*damaged"):
            batches_of(tmp_path / name)


@pytest.mark.parametrize("repeated", [True, False])
def test_scanning_parquet_holds_a_few_batches_at_most(tmp_path, repeated):
    rng = random.Random(0)
    texts = ["x" * 20_000 if repeated else rng.randbytes(10_000).hex() for _ in range(4000)]
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", write_batch_size=16, compression="none")
    before, rows = pa.total_allocated_bytes(), 0
    for shard in read(tmp_path).shards():
        for batch in shard.batches():
            assert pa.total_allocated_bytes() - before < 32 << 20
            rows += len(batch)
    assert rows == 4000


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["Привет мир\nкак дела\n", "Привет мир", "你好\n再见\n"])
def test_unmarked_utf16_in_another_script_names_the_setting(tmp_path, encoding, text):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    with pytest.raises(InputError, match=r"UTF-16.*encoding="):
        Pipeline(read(tmp_path / "a.txt")).collect()
    assert Pipeline(read(tmp_path / "a.txt", encoding=encoding)).collect()["text"].to_pylist() == text.splitlines()
