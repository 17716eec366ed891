import copy
import random

import pytest
import torch
import transformers
from torch import nn

from curate.errors import SettingError
from curate_train import TransferLearning
from tiny_classifiers import ConvNet, seeded, settings, stripes, text_classifier, trained_names
from tiny_llms import assert_identical, llm, weights

IMAGES = stripes(16)[0]


def layers_that_train(model):
    return {name.partition(".")[0] for name in trained_names(model)}


class Shuffled(nn.Module):
    def __init__(self, order):
        super().__init__()
        self.order, self.layers = order, nn.ModuleList(nn.Linear(2, 2) for _ in order)

    def forward(self, x):
        for number in self.order:
            x = self.layers[number](x)
        return x


@pytest.mark.parametrize("seed", range(10))
def test_layers_are_frozen_in_the_order_in_which_they_run(seed):
    chance = random.Random(seed)
    order, last = chance.sample(range(6), 6), chance.randrange(6)
    model = TransferLearning(Shuffled(order)).set_feature_extractor(f"layers.{order[last]}", torch.ones(1, 2)).model
    assert {int(name.split(".")[1]) for name in trained_names(model)} == set(order[last + 1 :])


def test_a_sequential_needs_no_example_and_other_models_ask_for_one():
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.Linear(2, 2))
    TransferLearning(model).set_feature_extractor("1.0")
    assert trained_names(model) == {"1.1.weight", "1.1.bias", "2.weight", "2.bias"}
    with pytest.raises(SettingError, match="example="):
        TransferLearning(ConvNet()).set_feature_extractor("first")


def test_a_list_of_layers_is_frozen_through_its_last():
    model = TransferLearning(text_classifier()).set_feature_extractor("bert.encoder.layer").model
    assert {name.rpartition(".")[0] for name in trained_names(model)} == {"bert.pooler.dense", "classifier"}


def test_a_weight_outside_any_layer_is_frozen_if_it_is_used_before_the_boundary():
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.after = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
            self.layer = nn.Linear(2, 2)

        def forward(self, x):
            return self.layer(x.to(self.after.dtype) + self.before) + self.after

    assert trained_names(TransferLearning(Shifted()).set_feature_extractor("layer", torch.ones(1, 2)).model) == {
        "after"
    }


def test_a_tied_weight_is_frozen_everywhere_with_a_warning(caplog):
    model = llm(tie_word_embeddings=True)
    TransferLearning(model).set_feature_extractor("model.layers.0")
    assert not model.lm_head.weight.requires_grad
    assert "model.embed_tokens.weight = lm_head.weight serves in several places" in caplog.text
    TransferLearning(model).unfreeze("lm_head")
    assert "is now unfrozen in all" in caplog.text


@pytest.mark.parametrize("copied", [False, True])
def test_the_frozen_part_runs_as_in_evaluation_in_anyones_loop(copied):
    model = TransferLearning(seeded(ConvNet)).set_feature_extractor("second", IMAGES).model
    model = copy.deepcopy(model) if copied else model
    features, dropping = [], []
    model.second.register_forward_hook(lambda module, inputs, output: features.append(output.clone()))
    model.head.register_forward_pre_hook(lambda *_: dropping.append((model.training, model.drop.training)))
    before = weights(model)
    model.train()(IMAGES)
    model.eval()(IMAGES)
    assert_identical(*features)
    assert dropping == [(True, True), (False, False)]
    changed = {name for name, value in model.state_dict().items() if not torch.equal(value, before[name])}
    assert changed == {"head.1.running_mean", "head.1.running_var", "head.1.num_batches_tracked"}


def test_unfreezing_everything_leaves_the_model_as_it_was():
    plain, model = seeded(ConvNet), seeded(ConvNet)
    TransferLearning(model).set_feature_extractor("second", IMAGES).freeze("head.1").unfreeze()
    assert trained_names(model) == trained_names(plain)
    assert_identical(seeded(model.train(), IMAGES), seeded(plain.train(), IMAGES))
    assert_identical(weights(model), weights(plain))
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())


def test_patterns_match_whole_names_of_layers_and_weights():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(11)))
    transfer = TransferLearning(model).freeze("1", "[2-4]")
    assert layers_that_train(model) == {"0", "5", "6", "7", "8", "9", "10"}
    transfer.freeze("*").unfreeze("*.0.bias", "10.1.weight")
    assert trained_names(model) == {"10.1.weight", *(f"{number}.0.bias" for number in range(11))}
    model.train()(torch.randn(4, 2))
    assert [int(block[1].num_batches_tracked) for block in model] == [0] * 10 + [1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.freeze("classifier", "pooler"), "matches 'pooler'.*Did you mean bert.pooler"),
        (lambda t: t.freeze(["classifier"]), "a string of its own"),
        (lambda t: t.set_feature_extractor("bert.encoder.layers.1"), "Did you mean bert.encoder.layer.1"),
        (lambda t: t.set_feature_extractor("spare"), "spare is never called"),
        (lambda t: t.replace_head("dropout", 4), "no linear or convolutional layer"),
        (lambda t: t.replace_head("classifier", 0), "A head is"),
        (lambda t: t.replace_head("classifier", ["a", "a"]), "distinct"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(change, message):
    model = text_classifier()
    model.spare = nn.Linear(2, 2)
    before, names = weights(model), trained_names(model)
    with pytest.raises(SettingError, match=message):
        change(TransferLearning(model))
    assert trained_names(model) == names
    assert_identical(weights(model), before)


def test_a_new_head_follows_the_seed_and_keeps_the_rest():
    one, same, other = (TransferLearning(ConvNet(), settings(seed=s)).replace_head("head", 5).model for s in (1, 1, 2))
    assert one(IMAGES).shape == (16, 5)
    assert torch.equal(one.head[3].weight, same.head[3].weight)
    assert not torch.equal(one.head[3].weight, other.head[3].weight)
    assert TransferLearning(one).replace_head("head", nn.Identity()).model(IMAGES).shape == (16, 8)
    convolutional = nn.Sequential(nn.Conv2d(1, 2, 3, stride=2, padding=1)).double()
    assert TransferLearning(convolutional).replace_head("0", 7).model(IMAGES.double()).shape == (16, 7, 4, 4)


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_transformers_loads_a_new_head_with_its_class_names(kind, tmp_path):
    model = TransferLearning(text_classifier(kind)).replace_head("classifier", list("abcde")).model.eval()
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    batch = {"input_ids": torch.tensor([[1, 5, 7]]), "labels": torch.tensor([4])}
    assert loaded.config.id2label[4] == "e"
    torch.testing.assert_close(loaded(**batch).loss, model(**batch).loss)


def test_a_new_head_is_not_tied_again_when_it_is_loaded(tmp_path):
    model = TransferLearning(llm(tie_word_embeddings=True)).replace_head("lm_head", 64).model
    model.save_pretrained(tmp_path)
    assert_identical(weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), weights(model))


def test_replacing_an_inner_layer_keeps_the_classes():
    model = TransferLearning(text_classifier()).replace_head("bert.pooler.dense", nn.Linear(16, 16)).model
    assert model.config.num_labels == 3
