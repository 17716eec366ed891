import copy
import multiprocessing
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from curate import ExactDeduplicator, Pipeline, read
from curate.errors import CurateError, InputError, SettingError
from curate_train import TransferLearning, TransferLearningHelper, save_model
from curate_train.transfer.store import Store, write_store
from tiny_classifiers import ConvNet, seeded, settings, stripes, text_classifier, topics
from tiny_llms import assert_identical, weights

DATA = stripes(24)
POINTS = (DATA[0].flatten(1)[:, :4], DATA[1])


def both_ways(model, layer, data, tolerance=1e-4, **own):
    """Train a copy with no cache and the model with one, require the same result, and give the features."""
    config, plain = settings(num_epochs=2, learning_rate=0.1, **own), copy.deepcopy(model)
    uncached = TransferLearning(plain, config, optimizer=torch.optim.SGD).set_feature_extractor(layer, data)
    helper = TransferLearningHelper(model, layer, config, optimizer=torch.optim.SGD)
    features = helper.featurize(data)
    runs = helper.fit_featurized(features, features), uncached.train(data, data)
    ours, theirs = ([each["loss"] for each in run.history] + [run.evaluations[-1]["eval_loss"]] for run in runs)
    assert ours == pytest.approx(theirs, rel=tolerance)
    torch.testing.assert_close(weights(model), weights(plain), rtol=tolerance, atol=tolerance)
    return features


@pytest.mark.parametrize(
    ("layer", "shape"), [("first.0", (6, 6, 6)), ("second", (8, 4, 4)), ("pool", (8, 1, 1)), ("head.1", (16,))]
)
def test_a_convolutional_network_ends_as_it_does_uncached(layer, shape):
    assert list(both_ways(seeded(ConvNet), layer, DATA).shapes.values()) == [shape]


@pytest.mark.parametrize(
    ("kind", "layer", "shapes"),
    [
        ("bert", "bert.encoder.layer.0", [(None, 16)]),
        ("bert", "bert", [(16,)]),
        ("bert", "bert.encoder.layer.1.intermediate", [(None, 16), (None, 24)]),
        ("roberta", "roberta.embeddings", [(None, 16)]),
        ("distilbert", "distilbert.transformer", [(None, 16)]),
        ("gpt2", "transformer.h.0", [(None, 16)]),
        ("llama", "model.layers.0", [(None, 16)]),
    ],
)
def test_a_transformer_ends_as_it_does_uncached(kind, layer, shapes):
    found = both_ways(text_classifier(kind), layer, topics(16)).shapes
    assert [shape for name, shape in found.items() if not name.startswith("inputs")] == shapes


def test_a_residual_network_of_transformers_ends_as_it_does_uncached():
    config = transformers.ResNetConfig(
        num_channels=1, embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1], layer_type="basic", num_labels=3
    )
    model = seeded(transformers.ResNetForImageClassification, config).to(memory_format=torch.channels_last)
    assert len(both_ways(model, "resnet.encoder.stages.1.layers.0.layer.0", DATA).shapes) == 2


def test_in_bf16_the_results_agree_within_its_rounding():
    features = both_ways(text_classifier(), "bert.encoder.layer.0", topics(16), tolerance=0.02, precision="bf16")
    assert (
        features.path.name
        != TransferLearningHelper(text_classifier(), "bert.encoder.layer.0", settings()).featurize(topics(16)).path.name
    )


def test_a_tiny_transformer_learns_on_features_and_its_frozen_part_runs_once():
    model, seen = text_classifier(), []
    helper = TransferLearningHelper(model, "bert.encoder.layer.0", settings(num_epochs=4, batch_size=16))
    features, held_out = helper.featurize(topics(192)), helper.featurize(topics(60, seed=1))
    model.bert.encoder.layer[0].output.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    run = helper.fit_featurized(features, held_out)
    assert run.evaluations[0]["eval_accuracy"] < 0.6 and run.evaluations[-1]["eval_accuracy"] > 0.85
    assert max(seen) <= 3 and sum(seen) < 60  # The trials that check the features.


def test_batches_can_be_featurized_and_fitted_one_by_one():
    model, plain = seeded(ConvNet), seeded(ConvNet)
    batches = list(DataLoader(TensorDataset(*DATA), batch_size=12))
    config = settings(batch_size=12, lr_schedule="constant", shuffle=False)
    helper = TransferLearningHelper(model, "pool", config, optimizer=torch.optim.SGD)
    for features in [helper.featurize(batch) for batch in batches]:
        helper.fit_featurized(features)
    uncached = TransferLearning(plain, config, optimizer=torch.optim.SGD).set_feature_extractor("pool", batches[0])
    for batch in batches:
        uncached.train(batch)
    torch.testing.assert_close(weights(model), weights(plain))


@pytest.mark.slow
def test_a_real_encoder_learns_dollys_categories_on_features_as_it_does_uncached(data, hub_model, tmp_path):
    table = Pipeline(read(data / "instruct/dolly_*"), [ExactDeduplicator(columns="instruction")]).collect()
    rows = table.select(["instruction", "category"]).take(np.random.RandomState(0).permutation(len(table))[:600])
    train, held_out, classes = rows[:400], rows[400:], sorted(set(rows["category"].to_pylist()))
    name = hub_model("sentence-transformers/all-MiniLM-L6-v2")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    TransferLearning(model).replace_head("classifier", classes)
    plain, layer = copy.deepcopy(model), "bert.encoder.layer.4"
    text = {"text_column": "instruction", "label_column": "category", "max_seq_length": 16, "truncate": True}

    short = settings(max_steps=3, learning_rate=0.1, **text)
    uncached = TransferLearning(plain, short, optimizer=torch.optim.SGD).set_feature_extractor(layer).train(train)
    cached = TransferLearningHelper(model, layer, short, cache_dir=tmp_path, optimizer=torch.optim.SGD).train(train)
    assert [each["loss"] for each in cached.history] == pytest.approx([each["loss"] for each in uncached.history], 1e-5)
    torch.testing.assert_close(weights(model), weights(plain))

    config = settings(num_epochs=3, batch_size=16, learning_rate=2e-3, **text)
    helper = TransferLearningHelper(model, layer, config, cache_dir=tmp_path)
    features = helper.featurize(train)
    assert features.reused
    helper.fit_featurized(features)
    majority = max(map(held_out["category"].to_pylist().count, classes)) / len(held_out)
    assert helper.evaluate(held_out)["eval_accuracy"] > majority + 0.1

    save_model(model, tmp_path / "saved")
    texts = ["Write a poem about the sea.", "Which is a fish: cod or crow?"]
    answers = transformers.pipeline("text-classification", str(tmp_path / "saved"), device="cpu")(texts)
    assert [each["label"] for each in answers] == [classes[each] for each in helper.predict(texts).argmax(1)]


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.a, self.b, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.gate, self.wiring = nn.Parameter(torch.zeros(4)), wiring

    def forward(self, x):
        a = self.a(x)
        return self.head(self.wiring(self, x, a, self.b(a)))


@pytest.mark.parametrize(
    ("wiring", "kept"),
    [
        (lambda m, x, a, b: b, ["1 b#0"]),
        (lambda m, x, a, b: a + b, ["0 a#0", "1 b#0"]),
        (lambda m, x, a, b: b + m.gate * a, ["0 a#0", "1 b#0"]),
        (lambda m, x, a, b: b * (x != 0), ["inputs#0", "1 b#0"]),
        (lambda m, x, a, b: b + a if m.training else b, ["0 a#0", "1 b#0"]),
        (lambda m, x, a, b: m.a(b), ["1 b#0"]),
    ],
)
def test_whatever_crosses_the_boundary_is_cached_and_nothing_else(wiring, kept):
    assert list(both_ways(seeded(Wired, wiring), "b", POINTS).shapes) == kept


class Encoder(nn.Module):
    """torch's own transformer, with the tokens on the first axis."""

    def __init__(self, masks_pooling=True):
        super().__init__()
        self.embed, self.head, self.masks_pooling = nn.Embedding(30, 8), nn.Linear(8, 3), masks_pooling
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8), 2, enable_nested_tensor=False)

    def forward(self, ids):
        states = self.encoder(self.embed(ids).transpose(0, 1), src_key_padding_mask=ids == 0)
        return self.head((states * (ids.T != 0)[..., None] if self.masks_pooling else states).sum(0))


def test_the_rows_need_not_be_on_the_first_axis():
    assert list(both_ways(seeded(Encoder), "encoder.layers.0", topics(16)).shapes.values()) == [(None,), (None, 8)]


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.rare, self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.body(self.rare(x) if len(x) > 4 else x) if len(x) < 8 else x)


def chain(middle):
    return nn.Sequential(nn.Linear(4, 4), middle, nn.Linear(4, 3))


@pytest.mark.parametrize(
    ("make", "layer", "data", "message"),
    [
        (lambda: chain(nn.BatchNorm1d(4, track_running_stats=False)), "1", POINTS, "other rows of its batch"),
        (lambda: chain(Noise()), "1", POINTS, "give other ones each time"),
        (lambda: chain(nn.ReLU()), "2", POINTS, "Nothing after 2 would train"),
        (lambda: Encoder(masks_pooling=False), "encoder", topics(8), "read the padding"),
        (Branching, "body", POINTS, "another path"),
        (lambda: text_classifier("llama"), "model.rotary_emb", topics(8), "cannot be stored row by row"),
    ],
)
def test_a_boundary_that_cannot_be_cut_is_refused(make, layer, data, message, tmp_path):
    model = seeded(make)
    before = weights(model)
    with pytest.raises(SettingError, match=message):
        TransferLearningHelper(model, layer, settings(), cache_dir=tmp_path).featurize(data)
    assert_identical(weights(model), before)
    assert not any(path.is_dir() for path in tmp_path.iterdir())


def test_what_is_unfrozen_before_the_boundary_is_refused():
    helper = TransferLearningHelper(seeded(ConvNet), "pool", settings())
    features = helper.featurize(DATA)
    with pytest.raises(SettingError, match=r"second\.1\.bias is not frozen"):
        helper.unfreeze("second.1.bias").fit_featurized(features)
    assert helper.freeze("second").fit_featurized(features).step == 3


def test_random_augmentation_trains_uncached_only():
    class Jittered(TensorDataset):
        def __getitem__(self, number):
            x, y = super().__getitem__(number)
            return x + np.random.default_rng().normal(), y

    assert TransferLearning(seeded(ConvNet), settings()).train(Jittered(*DATA)).step == 3
    with pytest.raises(InputError, match="random augmentation"):
        TransferLearningHelper(seeded(ConvNet), "pool", settings()).featurize(Jittered(*DATA))


def featurized(folder, model=None, layer="pool", data=DATA, **own):
    helper = TransferLearningHelper(model or seeded(ConvNet), layer, settings(**own), cache_dir=folder)
    return helper.featurize(data)


def everything(features):
    return features.read(np.arange(len(features)))[0]


def test_the_cache_serves_other_labels_heads_and_settings(tmp_path):
    assert not featurized(tmp_path).reused
    model = TransferLearning(seeded(ConvNet)).replace_head("head", 7).model
    again = featurized(tmp_path, model, data=TensorDataset(DATA[0], DATA[1] + 4), batch_size=5, seed=3)
    assert again.reused
    assert torch.equal(again.read(np.arange(24))[1], DATA[1] + 4)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.first[0].weight.data[3, 0, 1, 1].add_(1e-6),
        lambda model: model.second[1].running_mean[7].add_(1e-6),
        lambda model: setattr(model.first[1], "eps", 1.1e-5),
        lambda model: model.second.register_forward_hook(lambda module, inputs, output: 2 * output),
    ],
)
def test_features_are_never_used_after_a_change_to_the_frozen_part(change, tmp_path):
    model = seeded(ConvNet)
    features = featurized(tmp_path, model)
    change(model)
    with pytest.raises(SettingError, match="Call featurize again"):
        TransferLearningHelper(model, "pool", settings()).fit_featurized(features)
    assert not featurized(tmp_path, model).reused


class Clipped(nn.Module):
    """Its settings are outside the frozen layers, and act on few rows."""

    def __init__(self, limits, squash=torch.tanh):
        super().__init__()
        self.body, self.head, self.limits, self.squash = nn.Linear(4, 4), nn.Linear(4, 3), limits, squash

    def forward(self, x):
        return self.head(self.body(self.squash(x.clamp(*self.limits))))


@pytest.mark.parametrize("changed", [([-1, 0.5],), ([-1, 1], torch.sin)])
def test_a_change_of_settings_is_seen_though_the_row_that_is_checked_hides_it(changed, tmp_path):
    data = torch.cat([torch.zeros(1, 4), POINTS[0][1:]]), POINTS[1]
    models = [seeded(Clipped, *own) for own in (([-1, 1],), ([-1, 1],), changed)]
    assert [featurized(tmp_path, model, "body", data).reused for model in models] == [False, True, False]


def test_other_data_or_another_boundary_gets_other_features(tmp_path):
    images = DATA[0].clone()
    images[13, 0, 7, 7] += 1e-3
    made = [featurized(tmp_path, **own) for own in ({}, {"data": (images, DATA[1])}, {"layer": "second"})]
    assert len({features.path for features in made}) == 3


@pytest.mark.parametrize("name", ["0.bin", "rows.bin", "store.json"])
def test_damaged_features_are_computed_again(name, tmp_path, caplog):
    features = featurized(tmp_path)
    expected, content = everything(features), bytearray((features.path / name).read_bytes())
    content[len(content) // 2] ^= 1
    (features.path / name).write_bytes(content)
    again = featurized(tmp_path)
    assert not again.reused and "computed again" in caplog.text
    assert_identical(everything(again), expected)


def test_a_cache_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CurateError, match="Choose another cache_dir"):
        featurized(tmp_path / "file")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_leaves_nothing_that_passes_for_features(tmp_path):
    def killed_midway():
        def die(*_):
            if any(path.stat().st_size for path in tmp_path.glob(".partial-*/0.bin")):
                os.kill(os.getpid(), signal.SIGKILL)

        torch.set_num_threads(1)
        model = seeded(ConvNet)
        model.first.register_forward_hook(die)
        featurized(tmp_path, model)

    process = multiprocessing.get_context("fork").Process(target=killed_midway)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    features = featurized(tmp_path)
    assert not features.reused and [path for path in tmp_path.iterdir() if path.is_dir()] == [features.path]
    assert_identical(everything(features), everything(featurized(tmp_path / "clean")))


def test_version_1_of_the_format_is_read_and_written(tmp_path):
    columns = {"states": torch.tensor([[1.5], [2], [-3]], dtype=torch.bfloat16), "flags": torch.tensor([True, False])}
    write_store(tmp_path, [(np.array([1, 0]), np.array([2, 1]), columns)], ["states"])
    stored = Path(__file__).with_name("features_v1")
    assert (tmp_path / "store.json").read_text() == (stored / "store.json").read_text()
    batch = Store(stored).read(np.array([0, 1]), {"states": 9})
    assert batch["states"].tolist() == [[[-3], [9]], [[1.5], [2]]] and batch["flags"].tolist() == [False, True]
