import copy
import json

import datasets
import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Subset, TensorDataset

from curate import Pipeline, StratifiedSplitter, read
from curate.errors import CurateError, InputError, SettingError
from curate_train import Callback, TransferLearning, TransferLearningHelper
from curate_train.transfer import steps
from curate_train.transfer.rows import TensorRows
from tiny_classifiers import ConvNet, seeded, settings, stripes, text_classifier, topics
from tiny_llms import assert_identical, weights
from tiny_models import WORDS, classifier

POINTS = torch.randn(10, 4, generator=torch.Generator().manual_seed(0))
CLASSES = torch.arange(10) % 3


def dense():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))


def test_a_convolutional_network_learns_new_classes_in_two_phases():
    model = seeded(ConvNet)
    TransferLearning(model, settings(batch_size=32, num_epochs=4)).train(stripes(256, (0, 2, 4)))
    data, held_out = stripes(128, (1, 3, 4, 5), seed=1), stripes(128, (1, 3, 4, 5), seed=2)
    before = weights(model.second)
    transfer = TransferLearning(model, settings(batch_size=16, num_epochs=5, learning_rate=0.03))
    first = transfer.replace_head("head", 4).set_feature_extractor("pool", data).train(data, held_out).evaluations
    assert first[0]["eval_loss"] > 1 > 2 * first[-1]["eval_loss"] and first[-1]["eval_accuracy"] > 0.85
    assert_identical(weights(model.second), before)
    second = TransferLearning(model, settings(batch_size=16, num_epochs=4)).unfreeze("second").train(data, held_out)
    assert second.evaluations[-1]["eval_loss"] < first[-1]["eval_loss"]
    assert not torch.equal(model.second[0].weight, before["0.weight"])
    right = transfer.predict(held_out[0]).argmax(1) == held_out[1]
    assert second.evaluations[-1]["eval_accuracy"] == right.double().mean()


@pytest.mark.parametrize(
    ("loss", "labels", "plain"),
    [
        ("cross_entropy", CLASSES, functional.cross_entropy),
        ("binary_cross_entropy", (POINTS[:, :3] > 0).float(), functional.binary_cross_entropy_with_logits),
        ("mse", POINTS[:, 1:], functional.mse_loss),
    ],
)
@pytest.mark.parametrize(("batch_size", "accumulation"), [(4, 1), (1, 4)])
def test_the_updates_are_those_of_a_plain_loop(loss, labels, plain, batch_size, accumulation):
    ours, theirs = dense(), dense()
    optimizer = torch.optim.AdamW(theirs[2].parameters(), 0.01, weight_decay=0)
    for x, y in [*zip(POINTS.split(4), labels.split(4), strict=True)] * 2:
        optimizer.zero_grad()
        plain(theirs(x), y).backward()
        optimizer.step()
    sizes = {"batch_size": batch_size, "gradient_accumulation_steps": accumulation, "num_epochs": 2}
    config = settings(loss=loss, shuffle=False, lr_schedule="constant", max_grad_norm=None, **sizes)
    TransferLearning(ours, config).freeze("0").train((POINTS, labels))
    torch.testing.assert_close(weights(ours), weights(theirs))


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_padding_and_passes_give_the_loss_of_transformers_on_each_row_alone(kind):
    model, rows = text_classifier(kind).eval(), topics(12)
    alone = [model(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["label"]])) for row in rows]
    transfer = TransferLearning(model, settings(pass_tokens=30))
    assert transfer.evaluate(rows)["eval_loss"] == pytest.approx(np.mean([x.loss.item() for x in alone]), rel=1e-5)
    torch.testing.assert_close(transfer.predict(rows), torch.cat([each.logits for each in alone]))


def test_every_form_of_the_same_data_trains_alike():
    def trained(model, data):
        TransferLearning(model, settings(batch_size=4)).train(data)
        return weights(model)

    pairs = TensorDataset(POINTS, CLASSES)
    expected = trained(dense(), (POINTS, CLASSES))
    for data in (
        (POINTS.double().numpy(), CLASSES.tolist()),
        {"input": POINTS, "label": CLASSES},
        next(iter(DataLoader(pairs, batch_size=10))),
        pairs,
        list(pairs),
        [{"input": x, "label": int(y)} for x, y in pairs],
    ):
        assert_identical(trained(dense(), data), expected)
    rows = topics(8)
    tensors = Subset([({"input_ids": torch.tensor(row["input_ids"])}, row["label"]) for row in rows], range(8))
    expected = trained(text_classifier(), rows)
    for data in (
        tensors,
        datasets.Dataset.from_list(rows),
        datasets.DatasetDict(train=datasets.Dataset.from_list(rows)),
    ):
        assert_identical(trained(text_classifier(), data), expected)


def test_a_classifier_learns_named_classes_from_the_text_of_an_output_folder(tmp_path):
    classifier(tmp_path / "model", initializer_range=0.1)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    words = list(WORDS[:3])
    rows = [{"body": " ".join([words[n % 3]] * (1 + n % 5)), "kind": "xyz"[n % 3]} for n in range(60)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    splitter = StratifiedSplitter(by="kind", train=0.8, validation=0.2, test=0.0)
    Pipeline(read(tmp_path / "rows.jsonl"), [splitter]).run(tmp_path / "out", workers=1)
    config = settings(text_column="body", label_column="kind", num_epochs=8)
    helper = TransferLearningHelper(model, "bert.encoder.layer.0", config)
    with pytest.raises(InputError, match=r"rows.jsonl:\d+: the label '[xyz]' is none of the head's classes \(fine"):
        helper.train(tmp_path / "out")
    run = helper.replace_head("classifier", ["x", "y", "z"]).train(tmp_path / "out")
    assert run.evaluations[-1]["eval_accuracy"] == 1
    assert helper.predict(words[::-1]).argmax(1).tolist() == [2, 1, 0]
    long = [(" ".join(words * 5), "x")]
    with pytest.raises(InputError, match=r"more than 6 tokens\. Set truncate"):
        TransferLearning(model, settings(max_seq_length=6)).evaluate(long)
    assert TransferLearning(model, settings(max_seq_length=6, truncate=True)).evaluate(long)["eval_tokens"] == 6


class StopAt(Callback):
    def on_step_end(self, run, record):
        if run.step == 5:
            run.stop()


@pytest.mark.parametrize("cached", [False, True])
def test_a_stopped_run_resumes_bit_for_bit(cached, tmp_path):
    def trained(folder, data, *callbacks):
        model, config = seeded(ConvNet), settings(num_epochs=2, checkpoint_dir=folder)
        if cached:
            transfer = TransferLearningHelper(model, "first", config, callbacks=callbacks)
        else:
            transfer = TransferLearning(model, config, callbacks=callbacks).set_feature_extractor("first", data)
        return transfer.train(data)

    data = TensorDataset(*stripes(25))  # The last batch has one row, and the head has a batch norm.
    assert trained(tmp_path, data, StopAt()).step == 5
    resumed = trained(tmp_path, data)
    assert resumed.resumed_from.name == "step-00000005"
    assert_identical(weights(resumed.model), weights(trained(None, data).model))
    assert "accuracy" in (tmp_path / "metrics.jsonl").read_text()
    with pytest.raises(SettingError, match="hash of the data"):
        trained(tmp_path, TensorDataset(-data.tensors[0], data.tensors[1]))


def test_ranks_share_the_rows_of_each_step(monkeypatch):
    def rows_of_steps(rank, world, batch_size):
        monkeypatch.setattr(steps.ranks, "rank", lambda: rank)
        monkeypatch.setattr(steps.ranks, "world_size", lambda: world)
        config = settings(batch_size=batch_size, gradient_accumulation_steps=2)
        source = steps.NumberedSteps(TensorRows((POINTS, CLASSES), "label", True), "train", config, training=True)
        return [[n for batch in step.micro_batches for n in batch[0].to_pylist()] for step in source.first_epoch()]

    alone = rows_of_steps(0, 1, 2)
    assert sorted(number for step in alone for number in step) == list(range(10))
    for whole, one, other in zip(alone, rows_of_steps(0, 2, 1), rows_of_steps(1, 2, 1), strict=True):
        assert sorted(one + other) == sorted(whole)


def test_gradient_checkpointing_changes_nothing_and_refuses_half_a_block():
    plain, rows = text_classifier(), topics(16)
    model = copy.deepcopy(plain)
    TransferLearning(plain, settings()).set_feature_extractor("bert.encoder.layer.0").train(rows)
    config = settings(gradient_checkpointing=True)
    TransferLearningHelper(model, "bert.encoder.layer.0", config).train(rows)
    torch.testing.assert_close(model.classifier.weight, plain.classifier.weight)
    with pytest.raises(SettingError, match=r"all of bert\.encoder\.layer\.1,"):
        TransferLearningHelper(model, "bert.encoder.layer.1.attention", config).train(rows)


@pytest.mark.parametrize(
    ("data", "own", "message"),
    [
        (POINTS, {}, "no labels"),
        (list(POINTS), {}, "no labels"),
        ((POINTS, CLASSES[:9]), {}, r"equally many rows.*\[10, 9\]"),
        ((POINTS[:0], CLASSES[:0]), {}, "at least one"),
        ((POINTS, CLASSES + (torch.arange(10) == 5)), {}, "row 5: the label 3 is not a class from 0 to 2"),
        ((POINTS, CLASSES - 100), {}, "is not a class"),
        ((POINTS, CLASSES / 2), {}, "0.5 is not a class"),
        ((POINTS, ["a"] * 10), {}, "they have no names"),
        ((POINTS, CLASSES), {"loss": "mse"}, "takes 3 for a row's label, not 1"),
        ((POINTS, POINTS[:, :3]), {"loss": "binary_cross_entropy"}, "not between 0 and 1"),
        ([(POINTS[0], 0), (POINTS[1, :2], 1)], {}, "one shape in every row"),
        (DataLoader(TensorDataset(POINTS, CLASSES)), {}, "Pass the data itself"),
        ([], {}, "no rows"),
        ((POINTS, CLASSES), {"loss": "hinge"}, "loss must be one of"),
    ],
)
def test_bad_tensors_are_named(data, own, message):
    with pytest.raises(CurateError, match=message):
        TransferLearning(dense(), settings(**own)).train(data)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": []}, ":2: it has no tokens"),
        ({"input_ids": [1] * 33}, ":2: it has more than 32 tokens"),
        ({"input_ids": [1, 30]}, ":2: it has an id outside"),
        ({"label": None}, ":2: its label is missing"),
        ({"seq_lens": [2]}, "Packed rows"),
    ],
)
def test_bad_rows_are_named(row, message):
    good = {"input_ids": [1, 4], "label": 0}
    with pytest.raises(CurateError, match=message):
        TransferLearning(text_classifier(), settings()).train([good, good | row])


@pytest.mark.parametrize(
    ("make", "data", "message"),
    [
        (lambda: dense().append(nn.Softmax(1)), (POINTS, CLASSES), "takes logits"),
        (lambda: nn.Linear(4, 1), (POINTS, CLASSES * 0), "one output"),
        (lambda: text_classifier().bert, topics(2), "no logits"),
        (lambda: text_classifier("gpt2", pad_token_id=None), topics(2), "pad_token_id"),
        (text_classifier, [{"text": "a", "label": 0}], "no tokenizer"),
        (text_classifier, [{"input_ids": [1], "kind": 0}], "Set label_column to one of: input_ids, kind"),
        (lambda: "bert-base", None, "model must be a torch module"),
    ],
)
def test_a_model_that_does_not_suit_the_data_is_refused(make, data, message):
    with pytest.raises(CurateError, match=message):
        TransferLearning(make(), settings()).train(data)


def test_a_checkpoint_refuses_other_held_out_rows_and_another_phase(tmp_path):
    config, data = settings(checkpoint_dir=tmp_path), (POINTS, CLASSES)
    TransferLearning(dense(), config).freeze("0").train(data, (-POINTS, CLASSES))
    with pytest.raises(SettingError, match="hash of the evaluation data"):
        TransferLearning(dense(), config).freeze("0").train(data, (2 * POINTS, CLASSES))
    with pytest.raises(SettingError, match="hash of the frozen weights"):
        TransferLearning(dense(), config).train(data, (-POINTS, CLASSES))
