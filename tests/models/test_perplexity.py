"""Perplexities against transformers' own loss."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny_models
from curate import CurateError, PerplexityDifficultyScorer
from curate.models.surprise import spans_of
from tiny_models import sentences


def losses(folder, texts):
    """Of the words with a star after them."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for text in texts:
        ids = torch.tensor([tokenizer.convert_tokens_to_ids(text.replace("*", "").split())])
        scored = torch.tensor([[word.endswith("*") for word in text.split()]])
        yield model(input_ids=ids, labels=ids.masked_fill(~scored, -100)).loss.item()


def starred(words):
    return " ".join(f"{word}*" for word in words)


def turns(*said):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(said) if text]


def log_scores(stage, rows):
    return [math.log(row[stage.column]) for row in stage(rows)]


def test_every_token_of_a_document_is_scored(language_model):
    texts = sentences(20, 1, 30)
    stage = PerplexityDifficultyScorer(language_model, column="ppl", batch_tokens=64)
    expected = losses(language_model, [f"[CLS] {starred(text.split())}" for text in texts])
    assert log_scores(stage, [{"text": text} for text in texts]) == pytest.approx(list(expected), abs=1e-4)


def test_each_kind_of_row_is_scored_on_its_reply(language_model):
    rows = {
        "<user> w1 <end> <assistant> w2* w3* <end>* <user> w4 <end> <assistant> w5* <end>*": {
            "messages": turns("w1", "w2 w3", "w4", "w5")
        },
        "<user> w6 <end> <assistant> w7* <end>*": {
            "prompt": turns("w6"),
            "chosen": turns("", "w7"),
            "rejected": turns("", "w8"),
        },
        "[CLS] w9*": {"text": "w9"},
        "<user> w1 <end> <assistant> w2* <end>*": {"prompt": turns("w1"), "completion": turns("", "w2"), "label": True},
        "<user> w3* <end>* <assistant>*": {"prompt": turns("w3")},
    }
    found = log_scores(PerplexityDifficultyScorer(language_model), list(rows.values()))
    assert found == pytest.approx(list(losses(language_model, rows)), abs=1e-4)


def test_a_base_model_reads_conversations_as_plain_text(tmp_path):
    folder = tiny_models.language_model(tmp_path, chat_template=None)
    found = log_scores(PerplexityDifficultyScorer(folder), [{"messages": turns("w1", "w2 w3")}])
    assert found == pytest.approx(list(losses(folder, ["User: w1 Assistant: w2* w3*"])), abs=1e-4)


@given(st.integers(0, 300), st.integers(2, 40))
def test_windows_score_each_token_once_with_context(length, window):
    spans = list(spans_of(length, window))
    assert [place for _, first, stop in spans for place in range(first, stop)] == list(range(1, length))
    assert all(stop - start <= window and first - start >= window // 2 for start, first, stop in spans[1:])


def test_a_long_text_is_scored_to_its_end(language_model):
    words = sentences(1, 13, 13)[0].split()
    parts = [
        f"[CLS] {starred(words[:7])}",
        f"{' '.join(words[3:7])} {starred(words[7:11])}",
        f"{' '.join(words[5:11])} {starred(words[11:])}",
    ]
    total = sum(loss * part.count("*") for loss, part in zip(losses(language_model, parts), parts, strict=True))
    stage = PerplexityDifficultyScorer(language_model, window=8, columns="body")
    assert log_scores(stage, [{"body": " ".join(words)}]) == pytest.approx([total / 13], abs=1e-4)


def test_a_row_with_nothing_to_score_stays_with_null(language_model):
    rows = [{"text": ""}, {"text": None}, {"messages": turns("w1")}]
    assert [row["difficulty"] for row in PerplexityDifficultyScorer(language_model)(rows)] == [None] * 3


def test_a_model_that_sees_ahead_is_refused(encoder, tmp_path):
    masked = tiny_models.masked_language_model(tmp_path)
    for folder, message in ((encoder, "no weights for"), (masked, "not a causal language model")):
        with pytest.raises(CurateError, match=message):
            PerplexityDifficultyScorer(folder)(sentences(2))


def test_an_earlier_difficulty_is_not_replaced(language_model):
    with pytest.raises(CurateError, match=r"would replace the column 'difficulty'.* as column="):
        PerplexityDifficultyScorer(language_model)([{"text": "w1 w2", "difficulty": "hard"}])
