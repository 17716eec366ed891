from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from curate import (
    CurateError,
    Filter,
    InstructionDataFormatter,
    PiiRedactor,
    Pipeline,
    Stage,
    StratifiedSplitter,
    TextDeduplicator,
    TextQualityFilter,
    read,
    verify,
)
from jobs import write_jsonl
from texts import prose

SECRET = "hunter2"


def masked(strings):
    return pa.array([text and text.replace(SECRET, "[X]") for text in strings.to_pylist()], pa.string())


@dataclass(frozen=True)
class Redacts(Stage):
    def process(self, batch, ledger):
        for name in ("text", "kind"):
            batch = batch.set_column(batch.schema.get_field_index(name), name, masked(batch[name]))
        return batch

    def scrubber(self):
        return masked


@dataclass(frozen=True)
class Quotes(Stage):
    word: str

    def process(self, batch, ledger):
        where = np.array(batch["_line"]) == 2
        return ledger.drop(
            batch, where, "quoted", text=batch["text"], word=self.word, parts=pa.array([[self.word]] * len(batch))
        )


def everything_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return "".join(
        str(pq.read_table(p).to_pylist()) if p.suffix == ".parquet" else p.read_text("latin-1") for p in files
    )


def test_what_is_redacted_is_nowhere_in_the_output_or_the_work(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    rows = [{"text": f"{SECRET} {prose(n % 5)}", "kind": SECRET} for n in range(8)] + [{"text": SECRET, "kind": "b"}]
    with write_jsonl(tmp_path / "in.jsonl", rows).open("ab") as file:
        file.write(b'{"text": "hunter2 \xff\n')
    source, out = read(tmp_path / "in.jsonl", on_error="skip"), tmp_path / "out"
    stages = [Quotes(SECRET), TextQualityFilter(), TextDeduplicator(), StratifiedSplitter("kind")]
    Pipeline(source, stages).run(out, workers=1)
    assert (
        all(SECRET in everything_in(out / name) for name in ("dropped", ".work"))
        and SECRET in (out / "report.html").read_text()
    )

    def look(row):
        assert SECRET not in everything_in(out / ".work") or not list(tmp_path.glob("cache/curate/work/*/scratch-*"))
        return True

    Pipeline(source, [*stages, Redacts(), Filter(look)]).run(out, workers=1)
    assert SECRET not in everything_in(out) + everything_in(tmp_path / "cache")
    assert "base64" not in everything_in(out / "dropped") and "[X]" in (out / "report.html").read_text()
    assert verify(out)["counts"]["rows_kept"] == 5
    with pytest.raises(CurateError, match="before redaction"):
        Pipeline(source, [Redacts()]).run(out, work_dir=out / "work")


KEY = "a8Fk20dkLq93mZx71Pq0"


@pytest.mark.parametrize(
    ("row", "stage", "values"),
    [
        ({"text": "hi", "ip": "9.9.9.9", "api_key": KEY}, StratifiedSplitter(["ip", "api_key"]), ["9.9.9.9", KEY]),
        ({"body": "hi", "ip": "9.9.9.9"}, PiiRedactor(action="drop"), ["9.9.9.9"]),
        ({"text": "<p>jane&#64;example.org, 415&nbsp;555&nbsp;2671"}, TextQualityFilter(), ["jane", "555&"]),
        ({"messages": [{"said": "so " * 12 + "jane.doe@example.org"}]}, InstructionDataFormatter(), ["jane"]),
    ],
    ids=["class_names", "named_by_its_column", "entities", "cut_short"],
)
def test_values_that_lose_their_context_are_not_shown(tmp_path, monkeypatch, row, stage, values):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]}
    source = read(write_jsonl(tmp_path / "in.jsonl", [row, chat] if "messages" in row else [row]))
    Pipeline(source, [stage, PiiRedactor()]).run(tmp_path / "out", workers=1)
    assert [value for value in values if value in everything_in(tmp_path / "out")] == []
