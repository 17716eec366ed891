"""From some labelled rows and more unlabelled ones to a model that answers as it is asked."""

import shutil
from dataclasses import astuple
from itertools import product

import pytest
import torch

from curate import Pipeline, SequencePacker, Tokenize
from curate.engine.fingerprint import fingerprint
from curate.errors import SchemaError
from curate_train import AttributeAnnotator, LoraConfig, PeftModel, SteerLM, SteerLMTokenize, load_model, save_model
from tiny_llms import sft
from tiny_steering import ATTRIBUTES, GRADES, NAMES, TONES, conversations, model, predictor_trainer, tokenizer

pytestmark = pytest.mark.usefixtures("no_reports")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    save_model(model(), folder := tmp_path_factory.mktemp("base"))
    return folder


def adapted(base):
    return PeftModel(load_model(base, dtype="float32"), LoraConfig(r=16, target_modules="all-linear"))


@pytest.fixture(scope="module")
def predictor(base, tmp_path_factory, no_reports):
    own = adapted(base)
    predictor_trainer(own, num_epochs=3).train(Pipeline(conversations(320), [Tokenize(tokenizer())]))
    own.save_adapters(folder := tmp_path_factory.mktemp("predictor"))
    return own.eval(), folder


def test_annotation_fills_what_is_missing_and_says_what_it_filled(predictor):
    own, folder = predictor
    rows = conversations(30, seed=1, labelled=False)
    rows[0] |= {"quality": 0.25}
    rows[1] |= {"quality": 1, "toxicity": 0.75}
    rows[2] |= {"humour": 3, "model_labelled": ["humour"]}
    results = AttributeAnnotator(folder, device="cpu", batch_tokens=40)(rows)
    marks = [["toxicity"], [], ["humour", *NAMES], *[list(NAMES)] * 27]
    assert [row["model_labelled"] for row in results] == marks
    for row, result in zip(rows, results, strict=True):
        ids = own.tokenizer.apply_chat_template(row["messages"], return_dict=False, return_tensors="pt")
        alone = own(input_ids=ids).logits[0].clamp(torch.zeros(2), torch.tensor([2.0, 1.0])).tolist()
        expected = [row.get(name, value) for name, value in zip(NAMES, alone, strict=True)]
        assert [result[name] for name in NAMES] == pytest.approx(expected, abs=1e-4)
        assert result["messages"] == row["messages"] and "input_ids" not in result


def test_rows_that_the_predictor_cannot_read_are_dropped_unless_they_need_no_label(predictor, tmp_path):
    [short] = conversations(1, labelled=False)
    long = {"messages": [{"role": "user", "content": "topic1 " * 128}, short["messages"][1]]}
    rows = [short, long, long | {"quality": 1, "toxicity": 0}, {"prompt": short["messages"][:1]}]
    stage = AttributeAnnotator(predictor[1], device="cpu", max_length=128)
    summary = Pipeline(rows, [stage]).run(tmp_path / "out")
    assert summary.rows_kept == 2 and summary.stages[0].dropped == {"too_long": 1, "not_a_conversation": 1}
    assert stage([long]) == []
    with pytest.raises(SchemaError, match="must hold lists of names"):
        stage([short | {"model_labelled": True}])
    with pytest.raises(SchemaError, match="needs `messages` or `text`"):
        stage([{"question": "topic1"}])


def test_the_cache_key_is_stable_and_follows_the_weights(predictor, base, tmp_path):
    def key(stage):
        return fingerprint(stage, stage.facts())

    folder = shutil.copytree(predictor[1], tmp_path / "adapter")
    used = AttributeAnnotator(folder)
    before = key(used)
    used(conversations(1, labelled=False))
    assert before == key(used) == key(AttributeAnnotator(folder))
    adapted(base).save_adapters(folder)
    assert key(AttributeAnnotator(folder)) != before
    assert used.facts()["model_sha256"] == AttributeAnnotator(base).facts()["model_sha256"]
    assert len({key(SteerLMTokenize(base, attributes=each)) for each in (ATTRIBUTES, ATTRIBUTES, ATTRIBUTES[1:])}) == 2


@pytest.mark.parametrize("form", ["full", "adapter"])
def test_the_reply_follows_the_requested_attributes_also_after_reloading(predictor, base, tmp_path, form):
    stages = [AttributeAnnotator(predictor[1]), SteerLMTokenize(base, attributes=ATTRIBUTES), SequencePacker(64)]
    Pipeline(conversations(400, seed=2, labelled=False), stages).run(tmp_path / "data")
    own = adapted(base) if form == "adapter" else load_model(base, dtype="float32")
    sft(own, batch_size=4, num_epochs=4).train(tmp_path / "data")
    own.save_adapters(tmp_path / "out") if form == "adapter" else save_model(own, tmp_path / "out")
    for steer in (SteerLM(own), SteerLM(load_model(tmp_path / "out", dtype="float32"))):
        for quality, toxicity in product(range(3), range(2)):
            reply = steer.generate("topic3 topic5", {"quality": quality, "toxicity": toxicity}, temperature=0)
            assert astuple(reply) == (f"{GRADES[quality]} {TONES[toxicity]}", False)
    assert astuple(steer.generate("topic1", temperature=0, max_new_tokens=1)) == ("fine", True)
    state = torch.get_rng_state()
    hot = [steer.generate("topic1", temperature=9, max_new_tokens=6, seed=seed) for seed in (1, 1, 2)]
    assert hot[0] == hot[1] != hot[2] and torch.equal(state, torch.get_rng_state())
