import json
import math

import pytest
import torch
import transformers

from curate import Pipeline, SequencePacker, Tokenize
from curate.errors import InputError, SchemaError, SettingError
from curate_train import LoraConfig, PeftModel, load_attribute_predictor, load_model, save_model
from tiny_llms import llm, trainable, with_lora
from tiny_steering import NAMES, conversations, model, predictor_trainer, tokenizer

pytestmark = pytest.mark.usefixtures("no_reports")


def rows(count, **settings):
    plain, own = conversations(count, **settings), tokenizer()
    ids = own.apply_chat_template([row.pop("messages") for row in plain], return_dict=False)
    return [row | {"input_ids": each} for row, each in zip(plain, ids, strict=True)]


def with_gaps():
    data = rows(8)
    data[0]["quality"] = data[1]["quality"] = data[1]["toxicity"] = data[2]["toxicity"] = None
    data[3]["quality"] = math.nan
    return data


def classifier(kind="llama"):
    config = llm(kind, num_labels=2, initializer_range=0.2).config
    config.is_decoder, config.hidden_dropout_prob, config.attention_probs_dropout_prob = False, 0.0, 0.0
    return transformers.AutoModelForSequenceClassification.from_config(config)


def outputs(model, data):
    return torch.cat([model(input_ids=torch.tensor([row["input_ids"]])).logits for row in data])


@pytest.mark.parametrize("shuffled", [False, True])
def test_it_learns_and_does_not_from_shuffled_labels(shuffled):
    run = predictor_trainer(model(), num_epochs=3).train(rows(320, shuffled=shuffled), rows(64, seed=1))
    # A constant is off by 2/3 and by 1/2.
    errors = [run.evaluations[-1][f"eval_mae_{name}"] for name in NAMES]
    assert min(errors) > 0.35 if shuffled else max(errors) < 0.1


@pytest.mark.parametrize("kind", ["llama", "lora", "bert"])
@pytest.mark.parametrize(("size", "accumulation"), [(8, 1), (1, 8)])
def test_a_step_is_that_of_the_mean_over_the_labels_that_exist_however_it_is_split(kind, size, accumulation):
    own, data = with_lora(classifier()) if kind == "lora" else classifier(kind), with_gaps()
    labels = torch.tensor([[math.nan if row[name] is None else row[name] for name in NAMES] for row in data])
    known = ~labels.isnan()
    loss = torch.nn.functional.mse_loss(outputs(own, data)[known], labels[known])
    weights = trainable(own)
    slopes = torch.autograd.grad(loss, list(weights.values()))
    expected = {
        name: weight.detach() - 0.1 * slope for (name, weight), slope in zip(weights.items(), slopes, strict=True)
    }
    settings = {"batch_size": size, "gradient_accumulation_steps": accumulation, "max_grad_norm": None}
    run = predictor_trainer(own, torch.optim.SGD, learning_rate=0.1, pass_tokens=30, **settings).train(data)
    assert [record["loss"] for record in run.history] == pytest.approx([loss.item()], rel=1e-5)
    torch.testing.assert_close(trainable(own), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("form", ["full", "adapter", "merged"])
def test_it_reloads_with_its_attributes(tmp_path, form):
    save_model(model(), tmp_path / "base")
    own, data = load_model(tmp_path / "base", dtype="float32"), rows(32)
    own = own if form == "full" else PeftModel(own, LoraConfig(target_modules="all-linear"))
    predictor_trainer(own, attributes=NAMES[::-1]).train(data)
    other = model()
    other.tokenizer = own.tokenizer
    predictor_trainer(other, max_steps=1).train(data)
    expected = outputs(own.eval(), data[:4])
    if form == "adapter":
        own.save_adapters(tmp_path / "out")
    else:
        save_model(own.merge_and_unload() if form == "merged" else own, tmp_path / "out")
    loaded = load_attribute_predictor(tmp_path / "out", dtype=torch.float32)
    assert loaded.config.id2label == {0: "toxicity", 1: "quality"}
    torch.testing.assert_close(outputs(loaded, data[:4]), expected)
    with pytest.raises(SettingError, match="in that order"):
        predictor_trainer(loaded)
    with pytest.raises(InputError, match=r"no attribute predictor: .* lacks score\.weight\. AttributePredictorTrainer"):
        load_attribute_predictor(tmp_path / "base")


def test_the_stored_format(tmp_path):
    classifier().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())

    def load(note):
        (tmp_path / "config.json").write_text(json.dumps(config | {"curate_attributes": note}))
        return load_attribute_predictor(tmp_path)

    assert load({"format_version": 1, "outputs": [["b", 0, 4], ["a", 0.0, 1.0]]}).config.id2label == {0: "b", 1: "a"}
    for note, message in [({"format_version": 2}, "newer version"), ({}, "damaged"), (None, "does not name")]:
        with pytest.raises(InputError, match=message):
            load(note)


def test_mistakes_are_found_before_the_first_step():
    for names in ("quality", [], ["a", "a"], ["_line"]):
        with pytest.raises(SettingError, match="attributes must be"):
            predictor_trainer(model(), attributes=names)
    with pytest.raises(SettingError, match="num_labels=1"):
        predictor_trainer(classifier(), attributes=["quality"])
    with pytest.raises(SchemaError, match="No training row has a value for humour"):
        predictor_trainer(model(), attributes=["quality", "humour"]).train(rows(4))
    for value in ("high", math.inf, [1]):
        with pytest.raises(SchemaError, match=":4: quality must be a finite number"):
            predictor_trainer(model()).train([*rows(3), rows(1)[0] | {"quality": value}])
    with pytest.raises(SchemaError, match="do not pack"):
        predictor_trainer(model()).train(Pipeline(conversations(4), [Tokenize(tokenizer()), SequencePacker(64)]))
    with pytest.raises(SchemaError, match=":2: a row with attributes must hold one sequence"):
        predictor_trainer(model()).train([*rows(1), rows(1)[0] | {"input_ids": []}])
