"""The byte-pair kernels against the tokenizers library."""

import gzip
import json
import random
import tarfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

from curate.buffers import string_parts, to_arrow
from curate.tokens import load_tokenizer
from curate.tokens.automaton import Automaton, Unsupported
from curate.tokens.splitter import Split, Splitter
from curate_kernels.cpu.byte_pairs import Memory
from curate_kernels.cpu.pieces import uncut

ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA = ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES
LEAD, UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED = rf"{LEAD}{UPPER}*{LOWER}+{ENDINGS}?|{LEAD}{UPPER}+{LOWER}*{ENDINGS}?|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*"
IN_STEPS = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"[!\"#$.\[\\\]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+" + SPACES,
]
PIECES = [" ", " ", "  ", "\n", "\r\n", "\t", "\xa0", "\u2003", "\x85", "\x1c", "\x00", "the", "The", "row", "aa", "a"]
PIECES += ["ROW", "'s", "'LL", "'ſ", "'", "1", "23", "٣", "½", "Ⅷ", ".", "/", ">", "é", "e\u0301", "ǅ", "中", "の"]
PIECES += ["🙂", "Я", "\U00011f04", "<s>", "<s", "<s>>", "[x]", "x]y", "<pad>", "▁"]
texts = st.lists(st.lists(st.sampled_from(PIECES) | st.characters(codec="utf-8"), max_size=14).map("".join), max_size=8)


def isolated(*patterns):
    return [pre.Split(Regex(pattern), "isolated") for pattern in patterns]


def of_bytes(*steps, regex=False):
    return pre.Sequence([*steps, pre.ByteLevel(add_prefix_space=False, use_regex=regex)])


BARS = normalizers.Replace(" ", "▁")
SCHEMES = {
    "gpt2": (None, pre.ByteLevel(add_prefix_space=False)),
    "digits": (None, of_bytes(pre.Digits(individual_digits=True), regex=True)),
    "numbers": (None, of_bytes(pre.Digits(individual_digits=False))),
    "llama": (None, of_bytes(*isolated(LLAMA))),
    "whole words": (None, of_bytes(*isolated(LLAMA))),
    "nfc": (normalizers.NFC(), of_bytes(*isolated(LLAMA))),
    "cased": (None, of_bytes(*isolated(CASED + SPACES))),
    "in steps": (None, of_bytes(*isolated(*IN_STEPS))),
    "matches only": (None, of_bytes(pre.Split(Regex(r"[^\t]\p{L}*"), "removed", invert=True))),
    "bars": (BARS, pre.Split(" ", "merged_with_previous")),
    "bars before all": (normalizers.Sequence([normalizers.Prepend("▁"), BARS]), None),
    "bars first": (None, pre.Metaspace(prepend_scheme="first", split=False)),
    "bars always": (None, pre.Metaspace(prepend_scheme="always", split=True)),
    "bars without bytes": (None, pre.Metaspace(prepend_scheme="never", split=False)),
}


@cache
def learnt(has_bars):
    """Trained on uncut text, so that its merges cross every cut, and a wrong cut shows."""
    trained, draw = Tokenizer(models.BPE()), random.Random(0)
    trained.pre_tokenizer = pre.Metaspace(split=False) if has_bars else of_bytes()
    alphabet = [] if has_bars else pre.ByteLevel.alphabet()
    lines = ["".join(draw.choices(PIECES[:-10], k=12)) for _ in range(3000)]
    size = 300 if has_bars else 1500
    trained.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet))
    model = json.loads(trained.to_str())["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


@cache
def library(name):
    vocabulary, merges = learnt("bars" in name)
    extra = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))] if "bars" in name else []
    vocabulary = vocabulary | {token: len(vocabulary) + place for place, token in enumerate(extra)}
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": "without" not in name} if extra else {}
    if name == "whole words":
        merges, options = merges[:200], {"ignore_merges": True}
    built = Tokenizer(models.BPE(vocabulary, merges, **options))
    for part, value in zip(("normalizer", "pre_tokenizer"), SCHEMES[name], strict=True):
        if value is not None:
            setattr(built, part, value)
    built.add_special_tokens(["<s>", "<s>>", "x]y", AddedToken("<pad>", lstrip=True, rstrip=True, special=True)])
    built.add_tokens([AddedToken("[x]", normalized=SCHEMES[name][0] is None)])
    return built


@cache
def encoder(name):
    return load_tokenizer(library(name)).encoder


def assert_same(ours, theirs, texts):
    ids = ours.encode(texts)
    expected = theirs.encode_batch_fast(texts, add_special_tokens=False)
    assert [ids.row(row).tolist() for row in range(len(texts))] == [each.ids for each in expected]


def left_to_the_library(ours, texts):
    return ours._kernels.encode(to_arrow(texts))[2].tolist()


@pytest.mark.parametrize("name", SCHEMES)
def test_each_scheme_gives_the_librarys_ids(name):
    draw = random.Random(1)
    mixed = ["".join(draw.choices(PIECES, k=draw.randrange(12))) for _ in range(1500)]
    assert_same(encoder(name), library(name), [*mixed, "a" * 999, " " * 999 + "x", "".join(mixed)])
    assert not left_to_the_library(encoder(name), ["The row's 123.\n<s> é中", ""])


@given(st.sampled_from(list(SCHEMES)), texts)
@settings(max_examples=60)
def test_any_text_gives_the_librarys_ids(name, texts):
    assert_same(encoder(name), library(name), texts)


def patterns():
    atoms = st.sampled_from(["a", "b", "[ab]", "[^a]", r"\s", r"\p{L}", "."])
    counts = st.sampled_from(["", "", "?", "*", "+", "{2}", "{1,3}"])

    def choices(parts):
        branch = st.lists(st.tuples(parts, counts).map("".join) | atoms.map("(?!{})".format), min_size=1, max_size=3)
        return st.lists(branch.map("".join), min_size=1, max_size=3).map("|".join)

    return choices(atoms | choices(atoms).map("(?:{})".format))


@given(patterns(), st.text("aabé \n", min_size=1, max_size=16))
@settings(max_examples=60)
def test_a_pattern_cuts_where_backtracking_does(pattern, text):
    try:
        splitter = Splitter([Split(Automaton(f"(?:{pattern})[^x]|b"))])
        data, cuts, wholes = uncut(*string_parts(to_arrow([text])))
        splitter.cut(data, cuts, wholes)
    except Unsupported:
        return
    pieces = isolated(f"(?:{pattern})[^x]|b")[0].pre_tokenize_str(text)
    assert np.diff(np.flatnonzero(cuts)).tolist() == [len(piece.encode()) for piece, _ in pieces]


@pytest.mark.parametrize(
    "pattern",
    ["a*", "a|", "a+?", "a++", "^a", r"\ba", "(?<=a)b", "(?=a)b", "(?!ab)a", "(?i:ss)", "[a[b]]", "(a", "a)", "a{,2}"],
)
def test_other_patterns_are_refused(pattern):
    with pytest.raises(Unsupported):
        Automaton(pattern)


@pytest.mark.parametrize(
    ("part", "value"),
    [
        ("normalizer", normalizers.Lowercase()),
        ("pre_tokenizer", pre.ByteLevel(add_prefix_space=True)),
        ("pre_tokenizer", of_bytes(*isolated(r"\p{L}++|\s+$"))),
        ("pre_tokenizer", of_bytes(pre.Punctuation())),
        ("model", models.WordLevel({"the": 0, "?": 1}, "?")),
    ],
)
def test_other_tokenizers_are_left_to_the_library(part, value):
    theirs = Tokenizer.from_str(library("gpt2").to_str())
    setattr(theirs, part, value)
    theirs = Tokenizer.from_str(theirs.to_str())
    ours = load_tokenizer(theirs).encoder
    assert ours._kernels is None
    assert_same(ours, theirs, ["The row's 123.", " the  ROW"])


def test_kernels_that_disagree_with_the_library_are_not_used(monkeypatch):
    monkeypatch.setattr("curate.tokens.scheme._GPT2", r"\S+|\s")
    assert load_tokenizer(library("gpt2")).encoder._kernels is None


@pytest.mark.parametrize("room", [(16, 4096), (1024, 256)])
def test_a_full_memory_and_threads_change_nothing(monkeypatch, room):
    monkeypatch.setattr(Memory.empty.__func__, "__defaults__", room)
    ours, draw = load_tokenizer(library("llama")).encoder, random.Random(2)
    batches = [["".join(draw.choices(PIECES, k=200)) for _ in range(20)] for _ in range(8)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda batch: assert_same(ours, library("llama"), batch), batches))
    assert len(ours._kernels._own.__dict__.get("memory", Memory.empty()).slots) == room[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_tokenizers_on_web_pages_and_hundreds_of_languages(data, hub_model, name):
    with gzip.open(data / "web" / "c4_sample_wimbd.jsonl.gz") as pages:
        texts = [json.loads(line)["text"] for line in pages]
    with tarfile.open(data / "multilingual" / "udhr_all.tar.gz") as archive:
        texts += [
            archive.extractfile(each).read().decode(errors="replace")[-3000:] for each in archive if each.isfile()
        ]
    ours = load_tokenizer(hub_model(name)).encoder
    assert_same(ours, transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer, texts)
    assert len(left_to_the_library(ours, texts)) < 0.01 * len(texts)
