import hashlib
import json
import pickle

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curate import CurateError
from curate.tokens import load_tokenizer

PIECES = [" ", "  ", "\n", "\t", "the", "row", "'s", "12", ".", "é", "\xa0", "\u2003", "中", "🙂", "<|im_end|>", "Я"]
texts = st.lists(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), max_size=6)


@pytest.fixture(scope="module")
def pair(sample, library):
    return load_tokenizer(sample), library()


@given(texts)
def test_ids_are_the_librarys(pair, texts):
    ours, theirs = pair
    ids = ours.encoder.encode(texts)
    assert [ids.row(row).tolist() for row in range(len(texts))] == [theirs.encode(text).ids for text in texts]


@given(texts)
def test_plain_text_holds_no_control_token_and_decodes_to_itself(pair, texts):
    ours, theirs = pair
    ids = ours.encode_plain(pa.array(texts, pa.string()))
    assert not {0, 1, 2} & set(ids.values.tolist())
    assert [theirs.decode(ids.row(row).tolist()) for row in range(len(texts))] == texts


def test_count(pair):
    ours, theirs = pair
    counts = ours.count(pa.array(["skipped", "Every row counts.", None, ""])[1:])
    assert counts.dtype == "int64"
    assert counts.tolist() == [len(theirs.encode("Every row counts.").ids), 0, 0]


def test_the_files_truncation_is_ignored(variant):
    cut = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    assert load_tokenizer(variant(truncation=cut)).count(pa.array(["1 2 3 4 5 6"]))[0] > 2


def test_facts(pair, variant):
    ours, theirs = pair
    expected = hashlib.sha256(json.dumps(sorted(theirs.get_vocab().items())).encode()).hexdigest()
    assert ours.facts()["vocabulary_sha256"] == expected
    assert pickle.loads(pickle.dumps(ours)).facts() == ours.facts()
    lowered = load_tokenizer(variant(normalizer={"type": "Lowercase"})).facts()
    assert lowered["vocabulary_sha256"] == expected
    assert lowered["tokenizer_sha256"] != ours.facts()["tokenizer_sha256"]
    assert load_tokenizer(variant(["<new>"])).facts()["vocabulary_sha256"] != expected


def test_a_file_or_a_loaded_tokenizer_will_do(sample, pair):
    from tokenizers import Tokenizer

    for spec in (sample / "tokenizer.json", Tokenizer.from_file(str(sample / "tokenizer.json"))):
        assert load_tokenizer(spec).facts()["vocabulary_sha256"] == pair[0].facts()["vocabulary_sha256"]


def test_errors_name_the_place(tmp_path):
    with pytest.raises(CurateError, match="missing: there is no such folder"):
        load_tokenizer(tmp_path / "missing")
    with pytest.raises(CurateError, match=r"found no tokenizer\.json"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(CurateError, match=r"tokenizer\.json is not valid JSON.*line 1"):
        load_tokenizer(tmp_path)
    with pytest.raises(CurateError, match="not int"):
        load_tokenizer(3)
