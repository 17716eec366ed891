"""Embeddings against transformers on one text at a time, and verdicts against comparing every pair."""

import json
import random
import textwrap

import numpy as np
import pyarrow as pa
import pytest

import tiny_models
from curate import CurateError, Pipeline, SemanticDecontaminator, SemanticDeduplicator, read
from curate.engine import memory
from curate.io import shards
from curate.models import twins
from curate.models.embed import HEAD, Embedder
from curate.models.loading import Model
from jobs import contents, write_jsonl
from tiny_models import WORDS, sentences

POOLS = {
    "mean_tokens": lambda states: states.mean(0),
    "cls_token": lambda states: states[0],
    "max_tokens": lambda states: states.max(0),
    "lasttoken": lambda states: states[-1],
    "weightedmean_tokens": lambda states: np.arange(1, len(states) + 1) @ states,
}


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def embedded(folder, texts, pooling="mean_tokens"):
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    states = (np.array(model(**tokenizer(text, return_tensors="pt"))[0][0].tolist()) for text in texts)
    return unit(np.array([POOLS[pooling](each) for each in states]))


def edited(text, rng):
    words = text.split()
    words[rng.randrange(len(words))] = rng.choice(WORDS)
    return " ".join(words)


def chains(count):
    rng, texts = random.Random(1), []
    for fresh in sentences(count, 4, 9):
        texts.append(edited(rng.choice(texts), rng) if texts and rng.random() < 0.6 else fresh)
    return texts


def by_line(dropped):
    return {row["_line"] - 1: {"reason": row["reason"], **json.loads(row["detail"])} for row in dropped.to_pylist()}


@pytest.mark.parametrize("pooling", POOLS)
def test_pooling_follows_the_models_config(tmp_path, pooling):
    folder, texts = tiny_models.encoder(tmp_path, pooling), sentences(12)
    found = Embedder(Model(folder, HEAD), None, "w7 w8 ").whole(pa.array(texts)).vectors
    assert found == pytest.approx(embedded(folder, [f"w7 w8 {text}" for text in texts], pooling), abs=1e-4)


def test_a_module_that_would_be_skipped_is_refused(tmp_path):
    folder = tiny_models.encoder(tmp_path, "cls_token", modules=("Pooling", "Dense"))
    with pytest.raises(CurateError, match="Dense is not supported"):
        SemanticDeduplicator(model=folder)(sentences(2))


def test_long_texts_are_not_twins_just_because_their_means_are_alike(tmp_path, monkeypatch):
    encoder = tiny_models.encoder(tmp_path, hidden_size=128, initializer_range=0.02)  # Spread in many directions.
    monkeypatch.setattr(twins, "BLOCK", 4)
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=1500)) for _ in range(6)]
    rows = SemanticDeduplicator(model=encoder, annotate=True)([*texts, edited(texts[1], rng), texts[5]])
    assert all(row["semantic_similarity"] > 0.95 for row in rows[1:])
    assert [row["semantic_reason"] for row in rows] == [None] * 6 + ["semantic_duplicate"] * 2
    assert [row["semantic_twin_line"] for row in rows[6:]] == [2, 6]


def test_the_end_of_a_long_text_counts(encoder):
    start, *ends = sentences(3, 40, 40)
    texts = [f"{start} {end}" for end in ends]
    assert SemanticDeduplicator(1, model=encoder)(texts * 2) == texts


@pytest.mark.parametrize("budget", [20_000, 1 << 28])
def test_survivors_are_those_of_comparing_every_pair(encoder, monkeypatch, budget):
    monkeypatch.setattr(memory, "DEFAULT_TASK_BYTES", budget)
    monkeypatch.setattr(twins, "BLOCK", 16)
    texts = chains(200)
    vectors, kept, expected = embedded(encoder, texts), [], {}
    for row, vector in enumerate(vectors):
        near = vectors[kept] @ vector
        if kept and near.max() >= 0.97:
            expected[row] = (kept[near.argmax()] + 1, pytest.approx(near.max(), abs=1e-4))
        else:
            kept.append(row)
    dropped = by_line(Pipeline(texts, [SemanticDeduplicator(0.97, model=encoder)]).collect(with_dropped=True)[1])
    assert {row: (detail["twin_line"], detail["similarity"]) for row, detail in dropped.items()} == expected
    assert len(expected) > 20
    assert any((vectors[[n for n in expected if n < row]] @ vectors[row] >= 0.97).any() for row in kept)


def test_cells_drop_only_true_twins_and_do_not_depend_on_memory_or_workers(encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(twins, "BLOCK", 8)
    monkeypatch.setattr(twins, "EXACT_ROWS", 10)
    monkeypatch.setattr(shards, "MIN_SHARD_BYTES", 2 << 10)
    texts = chains(300)
    source = read(write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in texts]))

    def run(name, probes, **options):
        stage = SemanticDeduplicator(0.97, model=encoder, probes=probes)
        Pipeline(source, [stage]).run(tmp_path / name, summary=False, **options)
        tables = [table for path, table in contents(tmp_path / name).items() if path.parts[0] == "dropped"]
        return {row: detail["twin_line"] - 1 for row, detail in by_line(pa.concat_tables(tables)).items()}

    found, exact = run("whole", 1, workers=1), run("exact", None, workers=1)
    assert found != exact
    assert run("all cells", 1000, workers=1) == exact
    monkeypatch.setattr(memory, "DEFAULT_TASK_BYTES", 40_000)
    assert run("parts", 1, workers=2, batch_size=7) == found
    vectors = embedded(encoder, texts)
    assert len(found) > len(exact) / 2
    assert all(
        twin < row and twin not in found and vectors[row] @ vectors[twin] > 0.9699 for row, twin in found.items()
    )


def test_texts_that_the_model_cannot_read_are_not_twins(encoder):
    rows = [{"text": text} for text in ["สวัสดี", "ขอบคุณ", "", None, "w1 w2", "w1 w2"]]
    noted = SemanticDeduplicator(model=encoder, annotate=True)(rows)
    assert [row["semantic_reason"] for row in noted] == [None, None, None, "no_text", None, "semantic_duplicate"]
    assert [(row["semantic_similarity"], row["semantic_twin_line"]) for row in noted] == [(None, None)] * 5 + [(1, 5)]
    assert SemanticDeduplicator(model=encoder)(rows) == [*rows[:3], rows[4]]


def test_a_leak_that_is_wrapped_over_lines_is_found_in_a_long_document(encoder):
    item, *others = sentences(5, 28, 28)
    page = "\r\n\r\n".join(textwrap.fill(text, 40) for text in (*others[:2], item, *others[2:]))
    stage = SemanticDecontaminator([{"question": item}], model=encoder, threshold=0.9999)
    assert stage([page, others[0]]) == [others[0]]


def test_leaks_are_those_of_comparing_every_pair(encoder):
    items, rng = sentences(30, 8, 12, seed=2), random.Random(0)
    texts = [edited(item, rng) for item in items] + sentences(30, seed=3)
    cosines = embedded(encoder, texts) @ embedded(encoder, items).T
    benchmarks = {"first": items[:10], "second": [{"question": item} for item in items[10:]]}
    stage = SemanticDecontaminator(benchmarks, model=encoder, threshold=0.98)
    dropped = by_line(Pipeline(texts, [stage]).collect(with_dropped=True)[1])
    assert sorted(dropped) == np.flatnonzero(cosines.max(1) >= 0.98).tolist()
    assert {detail["benchmark"] for detail in dropped.values()} == {"first", "second"}
    for row, detail in dropped.items():
        assert detail["similarity"] == pytest.approx(cosines[row].max(), abs=1e-4)
        assert stage.benchmark_text(detail) == items[cosines[row].argmax()]


def test_a_leak_is_found_in_any_turn_or_line_but_a_short_answer_is_none(encoder):
    question, other, *filler = sentences(8, 20, 20)
    benchmark = [{"question": question, "answer": "w5"}, {"question": other, "answer": "w6"}]
    rows = [
        {"messages": [{"role": "user", "content": filler[0]}, {"role": "assistant", "content": question}]},
        {"text": "\n".join([*filler[:3], question, *filler[3:]])},
        {"text": "w5"},
        {"text": "สวัสดี"},
        {"text": None},
    ]
    stage = SemanticDecontaminator(benchmark, model=encoder, threshold=1, annotate=True)
    reasons = [row["semantic_leak_reason"] for row in stage(rows)]
    assert reasons == ["semantically_contaminated"] * 2 + [None, None, "no_text"]
    assert stage(rows[3:4])[0]["semantic_leak_similarity"] is None


def test_a_benchmark_that_would_remove_nothing_is_refused(encoder):
    with pytest.raises(CurateError, match="would remove nothing"):
        SemanticDecontaminator(["one two three four five six seven"], model=encoder)(sentences(2))
