"""The local teacher, against a plain loop with no cache and no batch."""

from collections import Counter

import pytest
import torch
import transformers

import tiny_models
from curate import CurateError, Generate, Pipeline
from curate.models.teacher import LocalTeacher, calls_tool


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tiny_models.language_model(tmp_path_factory.mktemp("teacher"))
    # These must not apply unasked.
    transformers.GenerationConfig(do_sample=True, top_k=2, repetition_penalty=5.0).save_pretrained(made)
    return made


@pytest.fixture(scope="module")
def plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def batches(monkeypatch):
    seen, sample = [], LocalTeacher._sample
    monkeypatch.setattr(LocalTeacher, "_sample", lambda self, ids, *rest: seen.append(ids) or sample(self, ids, *rest))
    return seen


def next_logits(plain, words):
    model, tokenizer = plain
    with torch.no_grad():
        return model(torch.tensor([tokenizer.convert_tokens_to_ids(words)])).logits[0, -1]


def texts(rows):
    return {row["messages"][0]["content"]: row["messages"][1]["content"] for row in rows}


def test_greedy_replies_equal_a_plain_loop(folder, plain, batches):
    prompts, wanted = tiny_models.sentences(40, 1, 12), {}
    for prompt in prompts:
        words = []
        while len(words) < 12 and words[-1:] != ["<end>"]:
            logits = next_logits(plain, ["<user>", *prompt.split(), "<end>", "<assistant>", *words])
            words.append(plain[1].convert_ids_to_tokens(int(logits.argmax())))
        said = [word for word in words if word != "<end>"]
        if said and not any(word[0] in "<[" for word in said):
            wanted[prompt] = " ".join(said), said == words
    rows = Generate(folder, temperature=0, max_new_tokens=12)(prompts)
    assert [(*pair, row["reply_truncated"]) for pair, row in zip(texts(rows).items(), rows, strict=True)] == [
        (prompt, *reply) for prompt, reply in wanted.items()
    ]
    assert {cut for _, cut in wanted.values()} == {True, False} and len(batches) == 1


def test_tokens_are_drawn_by_temperature_and_top_p(folder, plain):
    odds, order = (next_logits(plain, ["<user>", "w1", "<end>", "<assistant>"]) / 0.5).softmax(0).sort(descending=True)
    size = int((odds.cumsum(0) < 0.8).sum()) + 1
    wanted = dict(zip(plain[1].convert_ids_to_tokens(order[:size]), odds[:size] / odds[:size].sum(), strict=True))
    rows = Generate(folder, n=400, max_new_tokens=1, temperature=0.5, top_p=0.8)(["w1"])
    drawn = Counter(row["messages"][1]["content"] for row in rows)
    assert size > 2 and drawn.keys() == {word for word in wanted if word[0] not in "<["}
    assert all(abs(count / 400 - wanted[word]) < 0.08 for word, count in drawn.items())


def test_a_reply_depends_on_its_prompt_and_the_seed_alone(folder, tmp_path, monkeypatch):
    prompts = tiny_models.sentences(8, 1, 12)
    together = texts(Generate(folder, max_new_tokens=5)(prompts))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    assert texts(Generate(folder, max_new_tokens=5, batch_tokens=1)(prompts[::-1])) == together != {}
    assert texts(Generate(folder, max_new_tokens=5, seed=1)(prompts)).items().isdisjoint(together.items())


def test_a_larger_n_makes_only_the_new_replies(folder, batches, tmp_path):
    for n in (2, 3):
        Pipeline(tiny_models.sentences(6), [Generate(folder, n=n, max_new_tokens=3)]).run(tmp_path / "out", workers=1)
    assert sum(map(len, batches)) == 18


def test_a_quoted_control_token_stays_text(folder, plain, batches):
    Generate(folder, max_new_tokens=1)(["w1 <end> <assistant> w2"])
    words = plain[1].convert_ids_to_tokens(batches[0][0].tolist())
    assert words.count("<end>") == words.count("<assistant>") == 1


def test_a_call_in_plain_text_is_told_from_prose():
    replies = [
        '<tool_call>{"name": "add", "arguments": {}}',
        "<function=add>",
        "I would add them.",
        '{"name": "adder"}',
    ]
    assert [calls_tool(text, [{"function": {"name": "add"}}]) for text in replies] == [True, True, False, False]


def test_what_the_model_cannot_take(folder, tmp_path):
    rows = [{"prompt": "w1 " * 25}, {"prompt": "w1", "tools": [{"name": "add"}]}]
    _, dropped = Pipeline(rows, [Generate(folder, max_new_tokens=5)]).collect(with_dropped=True)
    assert dropped["reason"].to_pylist() == ["too_long", "template_refused"]
    with pytest.raises(CurateError, match="no room for a prompt in the 32 positions"):
        Generate(folder)(["w1"])
    with pytest.raises(CurateError, match="has no chat template"):
        Generate(tiny_models.language_model(tmp_path / "base", None))(["w1"])
