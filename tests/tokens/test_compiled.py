"""Odd tokenizer files, which the kernels must read as the tokenizers library does."""

import json

from curate.tokens import load_tokenizer

METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": False}


def assert_same(folder, library, tokens, merges, text):
    model = {"type": "BPE", "vocab": tokens, "merges": merges}
    spec = {"version": "1.0", "added_tokens": [], "pre_tokenizer": METASPACE, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    ours = load_tokenizer(folder / "tokenizer.json").encoder.encode([text])
    assert ours.values.tolist() == library(folder).encode(text, add_special_tokens=False).ids


def test_a_merge_that_looks_like_a_heading(tmp_path, library):
    word = "#versions"
    tokens = dict.fromkeys(["▁", *word, *(word[:end] for end in range(2, len(word) + 1))])
    merges = [f"{word[:place]} {word[place]}" for place in range(1, len(word))]
    assert_same(tmp_path, library, {token: number for number, token in enumerate(tokens)}, merges, word)


def test_tokens_that_share_an_id(tmp_path, library):
    assert_same(tmp_path, library, {"▁": 0, "q": 1, "z": 1, "q▁": 2}, [["q", "▁"]], "z q")
