import datetime
import gzip
import io
import json
import os
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from click.testing import CliRunner
from warcio.archiveiterator import ArchiveIterator
from warcio.statusandheaders import StatusAndHeaders
from warcio.warcwriter import WARCWriter

from curate import Filter, Pipeline, StratifiedSplitter, read
from curate.cli import main
from curate.errors import InputError, SettingError
from curate.io import shards

TEXTS = [f"row {number}" for number in range(20)]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows_of(paths, **options):
    return Pipeline(read(paths, **options)).collect().to_pylist()


def texts_of(paths, **options):
    return [row["text"] for row in rows_of(paths, **options)]


def cleaned(arguments):
    result = CliRunner().invoke(main, f"clean {arguments} --out cleaned --filter none --dedup none")
    assert result.exit_code == 0, result.output
    return pq.read_table("cleaned/data")["text"].to_pylist()


def write_output(out="out"):
    Pipeline(TEXTS, [StratifiedSplitter(train=0.5, validation=0.25, test=0.25)]).run(out, workers=1)
    return {split.name: pq.read_table(split)["text"].to_pylist() for split in Path(out, "data").iterdir()}


def test_an_output_starts_another_pipeline_and_its_rows_stay_in_their_splits():
    splits = write_output()
    rows = rows_of("out")
    assert len({(row["_source"], row["_line"]) for row in rows}) == len(TEXTS)
    assert all(TEXTS[row["_input_line"] - 1] == row["text"] for row in rows)
    Pipeline(read("out")).run("next", workers=1)
    assert {name: pq.read_table(f"next/data/{name}")["text"].to_pylist() for name in splits} == splits
    assert texts_of("out", split=["test", "train"]) == splits["test"] + splits["train"]
    assert cleaned("out --input-split test") == texts_of("out/data/test") == splits["test"]
    assert texts_of("*t/data/test/*") == splits["test"] * 2
    with pytest.raises(SettingError, match=r"no split 'dev'.*train, validation, test"):
        rows_of("out", split="dev")


def test_an_output_that_cannot_be_trusted_is_refused():
    write_output()
    manifest = json.loads(Path("out/manifest.json").read_text())
    for change, message in ({"format": "megatron"}, "cannot be read back"), ({"format_version": 2}, "newer version"):
        Path("out/manifest.json").write_text(json.dumps(manifest | change))
        with pytest.raises(InputError, match=message):
            rows_of("out")
    Path("out/manifest.json").write_text(json.dumps(manifest))
    Path("out/data/test/part-00000000.parquet").write_text("cut")
    with pytest.raises(InputError, match="its manifest says"):
        rows_of("out")
    for name in "manifest.json", "README.md", "data", "dropped":
        (shutil.rmtree if Path("out", name).is_dir() else os.remove)(f"out/{name}")
        with pytest.raises(InputError, match="has not finished"):
            rows_of("out")


def test_folders_and_globs_leave_out_what_runs_wrote(caplog):
    write_output("data/old")
    Path("data/a.jsonl").write_text('{"text": "raw"}')
    for name in f"work/ab12/task-{'0' * 32}/1.parquet", "index/keys-0f.parquet", "index/index.json":
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text("{}")
    for pattern in ".", "data", "data/*", "data/**/*.*", "**":
        assert texts_of(pattern) == ["raw"]
    assert "other runs, which are read only by name: data/old" in caplog.text


def workbook(name, sheets):
    with xlsxwriter.Workbook(name, {"default_date_format": "yyyy-mm-dd"}) as book:
        for title, rows in sheets.items():
            sheet = book.add_worksheet(title)
            for number, row in enumerate(rows):
                sheet.write_row(number, 2, row)


def test_a_spreadsheet_gives_the_text_of_its_cells():
    with xlsxwriter.Workbook("a.XLSX", {"default_date_format": "dd/mm/yy"}) as book:
        book.add_worksheet("Empty")
        sheet = book.add_worksheet()
        sheet.write(0, 1, "Ferry notes")
        sheet.write_row(2, 1, ["Text", "value"])
        values = [3, 0.1, True, datetime.date(2024, 5, 3), datetime.datetime(2024, 5, 3, 9, 30), "007", None]
        for number, value in enumerate(values, 4):
            sheet.write_row(number, 1, ["a\r\nb", value])
        sheet.write(11, 2, 417, book.add_format({"num_format": "00000"}))
        sheet.write_formula(12, 2, "=1+1", None, 2)
        sheet.write_blank(12, 5, None, book.add_format({"bold": True}))
    rows = rows_of("a.XLSX")
    expected = ["3", "0.1", "TRUE", "2024-05-03", "2024-05-03 09:30:00", "007", "", "00417", "2"]
    assert [(row["_line"], row["value"]) for row in rows] == list(enumerate(expected, 5))
    assert list(rows[0].items())[:2] == [("text", "a\r\nb"), ("value", "3")]


def test_spreadsheets_that_leave_a_doubt_are_refused():
    import openpyxl

    workbook("a.xlsx", {"One": [["text"], ["a"]], "Two": [["text"], ["b"]]})
    with pytest.raises(InputError, match="sheet= as one of 'One', 'Two'"):
        rows_of("a.xlsx")
    assert cleaned("a.xlsx --sheet two") == ["b"]
    book = openpyxl.Workbook()
    for row in ["text", "n"], ["a", 1], ["b", "=1+1"]:
        book.active.append(row)
    book.save("b.xlsx")
    with pytest.raises(InputError, match="line 3: the formula in column 2 has no saved result"):
        rows_of("b.xlsx")
    Path("c.xlsx").write_bytes(Path("a.xlsx").read_bytes()[:-99])
    with pytest.raises(InputError, match=r"c\.xlsx: not an xlsx workbook"):
        rows_of("c.xlsx")


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_files_and_streams(writer):
    table = pa.table({"Text": pa.array(TEXTS, pa.string_view()), "n": range(20)})
    with writer("a.arrow", table.schema) as file:
        file.write_table(table, 7)
    content = Path("a.arrow").read_bytes()
    Path("b.feather.gz").write_bytes(gzip.compress(content))
    assert [(row["text"], row["_line"]) for row in rows_of(".")] == list(zip(TEXTS, range(1, 21), strict=True)) * 2
    Path("a.arrow").write_bytes(content[:-30])
    with pytest.raises(InputError, match="cut short"):
        rows_of("a.arrow")


def test_a_folder_of_pages():
    Path("a.html").write_text("<html><script>x()</script><p>One &amp;\n two</p><p>Three</p>")
    Path("b.HTM").write_bytes('<meta charset="windows-1251"><p>Привет'.encode("cp1251"))
    Path("c.html").write_bytes("caf&eacute; “x”".encode("cp1252"))
    assert texts_of(".") == ["One & two\nThree", "Привет", "café “x”"]
    assert texts_of("a.html", keep_html=True) == [Path("a.html").read_text()]


def archive(compressed):
    writer = WARCWriter(stream := io.BytesIO(), gzip=compressed)
    writer.write_record(writer.create_warcinfo_record("a.warc", {"software": "test"}))
    answers = [
        ("200 OK", {"Content-Type": "text/html; charset=Shift_JIS"}, "<p>表です</p>".encode("shift_jis")),
        ("404 Not Found", {"Content-Type": "text/html"}, b"<p>Gone</p>"),
        ("200 OK", {"Content-Type": "image/png"}, b"\x89PNG"),
        ("200 OK", {"Content-Type": "text/plain", "Content-Encoding": "gzip"}, gzip.compress(b"a <p> b")),
    ]
    for number, (status, headers, body) in enumerate(answers):
        http = StatusAndHeaders(status, headers.items(), protocol="HTTP/1.1")
        url = f"http://example.org/{number}"
        writer.write_record(writer.create_warc_record(url, "response", io.BytesIO(body), len(body), http_headers=http))
    return stream.getvalue()


def test_every_answer_in_a_crawl_is_a_row_or_a_drop():
    Path("a.warc.gz").write_bytes(archive(compressed=True))
    kept, dropped = Pipeline(read("a.warc.gz")).collect(with_dropped=True)
    assert [(row["_line"], row["url"][-1], row["text"]) for row in kept.to_pylist()] == [
        (2, "0", "表です"),
        (5, "3", "a <p> b"),
    ]
    assert [(row["_line"], row["reason"]) for row in dropped.to_pylist()] == [(3, "http_status"), (4, "not_text")]


def test_a_crawl_that_is_cut_inside_a_record_is_an_error():
    content = archive(compressed=False)
    for cut in range(content.rindex(b"WARC/1") + 1, len(content) - 4, 7):
        Path("a.warc").write_bytes(content[:cut])
        with pytest.raises(InputError, match=r"line 5: .*cut short"):
            [batch for shard in read("a.warc").shards() for batch in shard.batches()]


def test_common_crawl_files(data):
    with (data / "html/whirlwind.warc.wet.gz").open("rb") as file:
        expected = [r.content_stream().read().decode() for r in ArchiveIterator(file) if r.rec_type == "conversion"]
    assert texts_of(data / "html/whirlwind.warc.wet.gz") == expected
    (page,) = texts_of(data / "html/whirlwind.warc.gz")
    assert "Escopete" in page and "<div" not in page


@pytest.fixture
def data_set(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    Path("set/en").mkdir(parents=True)
    for name, texts in ("train-0", TEXTS[:9]), ("train-1", TEXTS[9:15]), ("test", TEXTS[15:]):
        pq.write_table(pa.table({"Text": texts}), f"set/en/{name}.parquet")
    configs = "- config_name: en\n  data_dir: en\n- config_name: few\n  data_files: en/test.parquet\n"
    Path("set/README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    return datasets


def test_a_data_set_is_streamed_in_its_own_shards(data_set):
    source = read("set", format="hub", config="en")
    rows = [
        row for shard in pickle.loads(pickle.dumps(source.shards())) for b in shard.batches() for row in b.to_pylist()
    ]
    assert [(row["text"], row["_split"]) for row in rows] == list(
        zip(TEXTS, ["train"] * 15 + ["test"] * 5, strict=True)
    )
    assert len({(row["_source"], row["_line"]) for row in rows}) == 20 and len(source.shards()) == 3
    assert cleaned("set --format hub --hub-config few") == TEXTS[15:]
    pq.write_table(pa.table({"Text": ["new"]}), "set/en/test.parquet")
    assert cleaned("set --format hub --hub-config few") == ["new"]
    with pytest.raises(InputError, match=r"(?s)'en', 'few'.*config="):
        rows_of("set", format="hub")


def test_a_hub_data_set_is_held_to_one_commit(data_set, monkeypatch):
    load, asked = data_set.load_dataset, []

    def from_folder(path, config, revision, streaming):
        asked.append((path, revision))
        return load("set", config, streaming=streaming)

    monkeypatch.setattr(data_set, "load_dataset", from_folder)
    monkeypatch.setattr(
        "huggingface_hub.HfApi.dataset_info", lambda _, name, revision: SimpleNamespace(sha=revision * 2)
    )
    source = read("hf://datasets/owner/name@ab", config="en", split="test")
    assert Pipeline(source).collect()["text"].to_pylist() == TEXTS[15:]
    assert asked == [("owner/name", "abab")] and source.describe()[0]["revision"] == "abab"


def test_a_data_set_saved_to_disk(data_set):
    data_set.Dataset.from_dict({"text": TEXTS}).save_to_disk("saved")
    assert texts_of("saved") == TEXTS


def test_files_in_an_object_store(s3, s3_client, monkeypatch):
    monkeypatch.setattr(shards, "MIN_SHARD_BYTES", 64)
    lines = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
    pq.write_table(pa.table({"text": TEXTS}), "a.parquet")
    workbook("a.xlsx", {"One": [["text"], ["sheet"]]})
    objects = {
        "raw/a 100%?.jsonl": lines,
        "raw/b.jsonl.gz": gzip.compress(lines),
        "raw/c [1]/d.csv": b"text;n\ncaf\xe9;1\n",
        "raw/e.parquet": Path("a.parquet").read_bytes(),
        "raw/f.xlsx": Path("a.xlsx").read_bytes(),
        "raw/.hidden/g.jsonl": b"oops",
    }
    for key, body in objects.items():
        s3_client.put_object(Bucket=s3[5:], Key=key, Body=body)
    assert texts_of(s3) == [*TEXTS, *TEXTS, "café", *TEXTS, "sheet"]
    assert texts_of(f"{s3}/**/*.csv") == texts_of(f"{s3}/raw/c [1]/*.csv") == ["café"]
    source = read(f"{s3}/raw/a 100%?.jsonl")
    before = source.shards()
    assert [line for shard in before for b in shard.batches() for line in b["_line"].to_pylist()] == [*range(1, 21)]
    s3_client.put_object(Bucket=s3[5:], Key="raw/a 100%?.jsonl", Body=lines.upper())
    assert len(before) > 1 and source.shards()[0].identity() != before[0].identity()
    with pytest.raises(InputError, match="changed while"):
        list(before[0].batches())
    with pytest.raises(InputError, match="matches no files"):
        rows_of(f"{s3}/raw/*.tsv")


def test_an_output_in_an_object_store(s3, s3_client):
    splits = write_output()
    for path in filter(Path.is_file, Path("out").rglob("*")):
        s3_client.upload_file(str(path), s3[5:], path.as_posix())
    s3_client.put_object(Bucket=s3[5:], Key="a.txt", Body=b"raw")
    assert texts_of(f"{s3}/out/", split="test") == splits["test"]
    assert [entry["path"] for entry in read(s3).describe(f"{s3}/out")] == [f"{s3}/a.txt"]
    assert texts_of(s3) == ["raw"]


def test_a_table_in_chunks_with_lists_of_nothing_but_nulls():
    part = pa.table({"text": pa.array(["a", "b"], pa.string_view()), "tags": [[None, None, None], [None]]})
    table = pa.concat_tables([part, part])
    kept = Filter(lambda row: row["text"] == "a")(table)
    assert kept.select(["text", "tags"]).to_pylist() == [{"text": "a", "tags": [None] * 3}] * 2
