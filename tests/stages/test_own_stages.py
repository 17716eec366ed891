"""What a user's own stage can rely on."""

import hashlib
from dataclasses import dataclass

import pyarrow as pa
import pytest

from curate import CurateError, Pipeline, Stage, Tokenize, sample


@dataclass(frozen=True)
class Spellcheck(Stage):
    spell: bool = True

    def process(self, batch, ledger):
        return batch


@dataclass(frozen=True)
class Paid(Stage):
    key: str | None = None
    is_costly = True

    def process(self, batch, ledger):
        answers = []
        for text in batch["text"].to_pylist():
            with ledger.memo.entry(self.key or hashlib.sha256(text.encode()).hexdigest()) as entry:
                if not entry.records:
                    ledger.count("paid")
                    entry.add({"answer": text.upper()})
                answers.append(entry.records[0]["answer"])
        return batch.append_column("answer", pa.array(answers))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_a_setting_is_not_taken_for_a_hook_of_the_report(tmp_path):
    stages = [Tokenize(sample.TOKENIZER), Spellcheck()]
    assert Pipeline(["some words"], stages).run(tmp_path / "out", workers=1).rows_kept == 1


def test_a_costly_stage_pays_once_for_a_row(tmp_path):
    assert Paid()(["a", "b"]) == [{"text": "a", "answer": "A"}, {"text": "b", "answer": "B"}]
    texts = ["a", "a", "a", "a", "b", "c"]  # The check before the run takes the first four.
    assert Pipeline(texts, [Paid()]).run(tmp_path / "out", workers=1).stages[0].counts == {"paid": 1}


@pytest.mark.parametrize("key", ["What is 1/2?", "0123", 7])
def test_a_key_of_the_memo_must_be_a_hash(key):
    with pytest.raises(CurateError, match="hexdigest"):
        Paid(key)(["a"])
