"""Scores against transformers' own, and shares against a plain sort."""

import dataclasses
import json
import math
import pickle
import shutil
import sys
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny_models
from curate import ClassifierFilter, CurateError, Pipeline, ToxicityFilter, read
from curate.engine import memory
from curate.io import shards
from curate.models.top_share import top_share
from curate.models.windows import starts_of
from curate.stage import CorpusStage
from jobs import contents, write_jsonl
from tiny_models import sentences

TEXTS = sentences(40)


def logits(folder, texts):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    return np.array([model(**tokenizer(text, return_tensors="pt")).logits[0].tolist() for text in texts])


def softmax(values):
    return np.exp(values) / np.exp(values).sum(1, keepdims=True)


def scores(folder, rows, **settings):
    rows = [{"text": row} if isinstance(row, str) else row for row in rows]
    return [row["classifier_score"] for row in ClassifierFilter(folder, annotate=True, **settings)(rows)]


@pytest.mark.parametrize(
    ("built", "labels", "expected"),
    [
        ({}, "toxic", lambda x: softmax(x)[:, 1]),
        ({}, ["spam", "toxic"], lambda x: 1 - softmax(x)[:, 0]),
        (
            {"problem_type": "multi_label_classification"},
            ["toxic", "spam"],
            lambda x: 1 / (1 + np.exp(-x[:, 1:].max(1))),
        ),
        ({"labels": ["quality"]}, None, lambda x: x[:, 0]),
        ({"kind": "llama"}, "spam", lambda x: softmax(x)[:, 2]),
        ({"kind": "llama", "pad_token_id": 0}, "spam", lambda x: softmax(x)[:, 2]),
    ],
)
def test_batched_scores_are_those_of_transformers_on_each_text(tmp_path, built, labels, expected):
    folder = tiny_models.classifier(tmp_path, **built)
    assert scores(folder, TEXTS, labels=labels, batch_tokens=100) == pytest.approx(
        expected(logits(folder, TEXTS)), abs=1e-4
    )


@given(st.integers(0, 3000), st.integers(1, 200))
def test_windows_cover_every_token_and_overlap(length, size):
    starts = starts_of(length, size)
    assert {place for start in starts for place in range(start, min(length, start + size))} == set(range(length))
    assert (np.diff(starts) <= size - size // 8).all()


@pytest.mark.parametrize("combine", ["mean", "max", "min"])
def test_a_long_text_is_scored_to_its_end(classifier, combine):
    words = sentences(1, 80, 80)[0].split()
    each = softmax(logits(classifier, [" ".join(words[start : start + 30]) for start in (0, 25, 50)]))[:, 1]
    found = scores(classifier, [TEXTS[0], " ".join(words)], labels="toxic", combine=combine)[1]
    assert found == pytest.approx(getattr(each, combine)(), abs=1e-4)


def test_robertas_windows_fit_its_shifted_positions(tmp_path):
    folder = tiny_models.classifier(tmp_path, kind="roberta", pad_token_id=0)
    assert 0 < scores(folder, sentences(1, 100, 100), labels="toxic")[0] < 1


def test_limits_drop_with_the_score(classifier):
    expected = softmax(logits(classifier, TEXTS))[:, 1]
    low, high = np.quantile(expected, [0.25, 0.75]).tolist()
    stage = ClassifierFilter(classifier, labels="toxic", min_score=low, max_score=high)
    kept, dropped = Pipeline([*TEXTS, ""], [stage]).collect(with_dropped=True)
    assert kept == [text for text, score in zip(TEXTS, expected, strict=True) if low < score < high]
    *judged, empty = sorted(dropped.to_pylist(), key=lambda row: row["_line"])
    assert empty["reason"] == "no_text"
    for row in judged:
        score = expected[row["_line"] - 1]
        assert row["reason"] == ("low_score" if score < low else "high_score")
        assert json.loads(row["detail"]) == pytest.approx(
            {"score": score, "limit": low if score < low else high}, abs=1e-4
        )


def test_toxicity_reads_system_turns_but_not_the_rejected_reply(classifier):
    def turns(**said):
        return [{"role": role, "content": content} for role, content in said.items()]

    rows = [
        {"messages": turns(system="w1", user="w2", assistant="w3")},
        {"prompt": turns(user="w4"), "chosen": turns(assistant="w5"), "rejected": turns(assistant="w6")},
    ]
    expected = softmax(logits(classifier, ["w1 w2 w3", "w4 w5"]))[:, 1]
    stage = ToxicityFilter(classifier, threshold=float(expected.mean()))
    noted = dataclasses.replace(stage, annotate=True)(rows)
    assert [row["toxicity_score"] for row in noted] == pytest.approx(expected, abs=1e-4)
    assert noted[expected.argmax()]["toxicity_reason"] == "toxic"
    assert [row["messages"] for row in stage(rows)] == [rows[expected.argmin()].get("messages")]


@given(
    st.lists(st.lists(st.floats(width=32) | st.sampled_from([0.0, -0.0, 0.5]), min_size=1), min_size=1),
    st.sampled_from([0.01, 0.07, 0.5, 1]),
)
def test_the_top_share_is_that_of_a_stable_sort(parts, share):
    tables = [pa.record_batch({"score": pa.array(part, pa.float32())}) for part in parts]
    sections = [
        SimpleNamespace(number=n, start=0, keys=SimpleNamespace(read=lambda table=table: table))
        for n, table in enumerate(tables)
    ]
    verdicts = top_share(SimpleNamespace(sections=sections, map=lambda job, items: list(map(job, items))), share)
    kept = [flag for section in sections for flag in verdicts.on(section)["kept"].to_pylist()]
    values = [value for part in parts for value in part]
    order = sorted((n for n, value in enumerate(values) if value == value), key=lambda n: -values[n])
    assert np.flatnonzero(kept).tolist() == sorted(order[: math.ceil(Fraction(str(share)) * len(order))])


def test_the_top_share_is_of_the_whole_corpus(classifier, tmp_path, monkeypatch):
    texts = sentences(200)
    monkeypatch.setattr(shards, "MIN_SHARD_BYTES", 2 << 10)
    monkeypatch.setattr(memory, "DEFAULT_TASK_BYTES", 10_000)
    stage = pickle.loads(pickle.dumps(ClassifierFilter(classifier, labels="spam", top_share=0.07)))
    source = read(write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in [*texts, ""]]))
    Pipeline(source, [stage]).run(tmp_path / "out", workers=2, batch_size=9, summary=False)
    files = {
        part: [t for p, t in sorted(contents(tmp_path / "out").items()) if p.parts[0] == part]
        for part in ("data", "dropped")
    }
    kept, dropped = (pa.concat_tables(tables) for tables in files.values())
    expected = softmax(logits(classifier, texts))[:, 2]
    assert kept["_line"].to_pylist() == sorted(np.argsort(-expected)[:14] + 1)
    assert kept.schema.names == ["text", "_source", "_line"]
    assert set(dropped["stage"].to_pylist()) == {"ClassifierFilter"}
    assert json.loads(dropped["detail"][0].as_py())["limit"] == pytest.approx(np.sort(expected)[-14], abs=1e-4)
    assert not isinstance(dataclasses.replace(stage, top_share=None, min_score=0.5), CorpusStage)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"labels": "toxic"}, "min_score must be a number, unless"),
        ({"labels": "toxic", "top_share": 0.1, "min_score": 0.2}, "without min_score"),
        ({"labels": "toxic", "min_score": 3}, "gives probabilities"),
        ({"min_score": 0.5}, "one or more of .*'spam'"),
        ({"labels": "Toxic", "min_score": 0.5}, "one or more of .*'spam'"),
        ({"labels": ["fine", "toxic", "spam"], "min_score": 0.5}, "always score 1"),
        ({"labels": "toxic", "min_score": 0.5, "window": 64}, "at most 32 tokens"),
        ({"labels": "toxic", "min_score": 0.5, "device": "gpu"}, "device must be"),
        ({"labels": "toxic", "min_score": 0.5, "device": "cuda:99"}, "torch sees"),
    ],
)
def test_wrong_settings_are_refused(classifier, settings, message):
    with pytest.raises(CurateError, match=message):
        ClassifierFilter(classifier, **settings)(TEXTS)


def test_a_model_that_would_give_random_scores_is_refused(encoder, classifier, tmp_path):
    with pytest.raises(CurateError, match="no weights for classifier"):
        scores(encoder, TEXTS, labels="LABEL_0")
    shutil.copytree(classifier, tmp_path / "bare", ignore=shutil.ignore_patterns("tok*", "special*"))
    with pytest.raises(CurateError, match=r"(?i)tokenizer"):
        scores(tmp_path / "bare", TEXTS, labels="toxic")
    with pytest.raises(CurateError, match="there is no config"):
        scores(tmp_path, TEXTS, labels="toxic")


def test_a_missing_extra_is_named(classifier, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(CurateError, match=r"pip install '\.\[models\]'"):
        ToxicityFilter(classifier)(TEXTS)


def test_facts_follow_the_weights_and_not_the_folder(classifier, tmp_path):
    copy = shutil.copytree(classifier, tmp_path / "copy")
    assert ToxicityFilter(copy).facts() == ToxicityFilter(classifier).facts()
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    assert ToxicityFilter(copy).facts() != ToxicityFilter(classifier).facts()
