"""The default models, on real data."""

import json
import math

import pytest

from curate import (
    ClassifierFilter,
    CurateError,
    InstructionDataFormatter,
    PerplexityDifficultyScorer,
    Pipeline,
    SemanticDecontaminator,
    SemanticDeduplicator,
    ToxicityFilter,
    read,
)

pytestmark = pytest.mark.slow
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def available(stage):
    try:
        stage.facts()
    except CurateError:
        pytest.skip(f"needs to download {stage.model}")
    return stage


def rows_of(path, count=None):
    return Pipeline(read(path)).collect().drop_columns(["_source", "_line"]).to_pylist()[:count]


def test_a_classifier_agrees_with_transformers_pipeline(data):
    from transformers import pipeline

    stage = available(ClassifierFilter(SENTIMENT, labels="NEGATIVE", annotate=True))
    rows = rows_of(data / "toxicity/surge_toxicity_en.csv")[::50]
    results = pipeline("text-classification", SENTIMENT, top_k=None)([row["text"] for row in rows])
    expected = [item["score"] for result in results for item in result if item["label"] == "NEGATIVE"]
    assert [row["classifier_score"] for row in stage(rows)] == pytest.approx(expected, abs=1e-4)


def test_the_default_toxicity_model_drops_toxic_comments_with_transformers_scores(data):
    from transformers import pipeline

    stage = available(ToxicityFilter())
    rows = rows_of(data / "toxicity/surge_toxicity_en.csv")[::5]
    dropped = Pipeline(rows, [stage]).collect(with_dropped=True)[1].to_pylist()
    assert {row["reason"] for row in dropped} == {"toxic"}
    right = sum(rows[row["_line"] - 1]["is_toxic"] == "Toxic" for row in dropped)
    assert right >= 0.9 * len(dropped) and right >= 0.55 * sum(row["is_toxic"] == "Toxic" for row in rows)

    texts = [rows[row["_line"] - 1]["text"] for row in dropped[:8]]
    results = pipeline("text-classification", stage.model, top_k=None, function_to_apply="sigmoid")(texts)
    expected = [item["score"] for result in results for item in result if item["label"] == "toxic"]
    assert [json.loads(row["detail"])["score"] for row in dropped[:8]] == pytest.approx(expected, abs=1e-4)


def test_paraphrases_of_gsm8k_are_caught_and_other_problems_stay(data):
    test = rows_of(data / "benchmarks/gsm8k_test.jsonl", 100)
    stage = available(SemanticDecontaminator(test, columns=["text", "question", "answer"]))
    rows = rows_of(data / "benchmarks/gsm8k_test_rephrased.jsonl", 100)
    rows += rows_of(data / "benchmarks/gsm8k_train.jsonl.gz", 100)
    dropped = Pipeline(rows, [stage]).collect(with_dropped=True)[1].to_pylist()
    assert sum(json.loads(row["detail"])["item_line"] == row["_line"] for row in dropped) >= 93
    assert sum(row["_line"] > 100 for row in dropped) <= 2


def test_an_english_model_does_not_take_other_scripts_for_copies(data):
    for language in ("th", "zh"):
        lines = (data / f"benchmarks/mgsm_{language}.tsv").read_text(encoding="utf-8").splitlines()[:60]
        assert available(SemanticDeduplicator())(lines) == lines


def test_perplexity_is_transformers_loss_and_covers_tool_calls(data):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    stage = available(PerplexityDifficultyScorer())
    model = AutoModelForCausalLM.from_pretrained(stage.model, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(stage.model)
    texts = [row["question"] for row in rows_of(data / "benchmarks/gsm8k_test.jsonl", 4)]
    for row in stage([{"text": text} for text in texts]):
        ids = tokenizer(tokenizer.bos_token + row["text"], return_tensors="pt").input_ids
        assert math.log(row["difficulty"]) == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-3)
    chats = InstructionDataFormatter()(rows_of(data / "chat/openai_stock_toolcall.jsonl", 2))
    assert all(1 < row["difficulty"] < 1000 for row in stage(chats))
