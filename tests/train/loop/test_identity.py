"""A checkpoint belongs to one run, and what was stored stays readable."""

import copy
import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from curate.errors import SettingError
from curate_train import (
    CheckpointManager,
    CurriculumIterator,
    CurriculumSchedule,
    LengthBucketingIterator,
    Loader,
    LoraConfig,
    PeftModel,
    WeightedDataMixer,
    load_model,
)
from curate_train.loop import ranks
from tiny_llms import assert_identical, counting, disturbed, llm, sft, weights

pytestmark = pytest.mark.usefixtures("no_reports")
ROWS = counting(10)
SAVED = Path(__file__).parent / "trainer_format_1"


def adapted():
    return PeftModel(llm(num_hidden_layers=1), LoraConfig(r=2, target_modules=["q_proj"]))


def test_an_adapter_that_starts_from_other_weights_is_refused(tmp_path):
    sft(adapted(), checkpoint_dir=tmp_path, max_steps=2).train(ROWS)
    other = disturbed(adapted())
    before = weights(other)
    with pytest.raises(SettingError, match="started from other weights"):
        sft(other, checkpoint_dir=tmp_path, max_steps=2).train(ROWS)
    assert_identical(weights(other), before)


def test_a_full_run_refuses_another_model_of_the_same_name_and_shapes(tmp_path):
    for seed in (0, 1):
        llm(seed=seed).save_pretrained(tmp_path / str(seed) / "model")

    def train(seed, steps):
        model = load_model(tmp_path / str(seed) / "model")
        return sft(model, checkpoint_dir=tmp_path / "run", max_steps=steps).train(ROWS)

    train(0, 1)
    with pytest.raises(SettingError, match="started from other weights"):
        train(1, 2)
    assert train(0, 2).resumed_from.name == "step-00000001"


def test_a_model_goes_on_with_its_own_run_and_a_random_one_with_any(tmp_path):
    model = adapted()
    for steps, trained in ((2, model), (3, model), (4, adapted())):
        run = sft(trained, checkpoint_dir=tmp_path / "a", max_steps=steps).train(ROWS)
    assert run.resumed_from.name == "step-00000003"
    for seed in (0, 1):
        run = sft(llm(seed=seed), checkpoint_dir=tmp_path / "b", max_steps=seed + 1).train(ROWS)
    assert run.resumed_from.name == "step-00000001"


@pytest.mark.parametrize(
    ("momentum", "held_out", "message"),
    [(0.5, ROWS[:2], "momentum of the optimizer was 0.9"), (0.9, ROWS[2:4], "hash of the evaluation data")],
)
def test_other_optimizer_settings_or_evaluation_data_are_refused(tmp_path, momentum, held_out, message):
    def train(momentum, held_out):
        optimizer = partial(torch.optim.SGD, momentum=momentum)
        sft(adapted(), optimizer=optimizer, checkpoint_dir=tmp_path, max_steps=1).train(ROWS, held_out)

    train(0.9, ROWS[:2])
    with pytest.raises(SettingError, match=message):
        train(momentum, held_out)


def second_rank_reports(monkeypatch, change):
    monkeypatch.setattr(ranks, "everyone", lambda value: [value, change(copy.deepcopy(value))])


@pytest.mark.parametrize("name", ["learning_rate", "hash of the frozen weights", "number of steps"])
def test_ranks_that_differ_are_refused(monkeypatch, name):
    second_rank_reports(monkeypatch, lambda value: value | {name: 7})
    with pytest.raises(SettingError, match=f"{name} is .* on rank 0 and 7 on rank 1"):
        sft(adapted()).train(ROWS)


def test_a_checkpoint_that_only_one_rank_sees_is_refused(tmp_path, monkeypatch):
    CheckpointManager(tmp_path).save(nn.Linear(1, 1), 5)
    second_rank_reports(monkeypatch, lambda _: ())
    with pytest.raises(SettingError, match=r"\[.step-00000005., None\]. They must share"):
        CheckpointManager(tmp_path).restore(nn.Linear(1, 1))


def test_a_launched_process_does_not_train_alone(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(SettingError, match="not connected"):
        sft(adapted()).train(ROWS)


def test_a_new_run_is_not_saved_behind_an_old_one(tmp_path):
    manager = CheckpointManager(tmp_path)
    old = manager.save(nn.Linear(1, 1), 900)
    with pytest.raises(SettingError, match="later than step 100"):
        manager.save(nn.Linear(1, 1), 100)
    assert manager.checkpoints() == [old]


def test_a_metric_that_never_comes_is_reported(tmp_path, caplog):
    manager = CheckpointManager(tmp_path, save_every_n_steps=1, save_on_best_metric="los")
    manager.maybe_checkpoint(nn.Linear(1, 1), 1, {"loss": 1.0})
    assert "is 'los', and the metrics are loss" in caplog.text


def stored_run(folder, callbacks=()):
    """The fixture is this run, stopped after its second step."""
    model = llm(num_hidden_layers=1)
    # By a formula, since random weights may change with torch or transformers.
    for name, weight in model.named_parameters():
        weight.data = (torch.arange(weight.numel()) * len(name) % 23 - 11).view_as(weight) / 32
    model = PeftModel(model, LoraConfig(r=2, target_modules=["v_proj"]))
    return sft(model, callbacks, checkpoint_dir=folder, batch_size=3).train(ROWS, ROWS[:2])


def test_a_trainers_first_checkpoint_format_is_still_continued(tmp_path):
    resumed, unbroken = stored_run(shutil.copytree(SAVED, tmp_path / "old")), stored_run(tmp_path / "new")
    assert resumed.resumed_from.name == "step-00000002"
    assert [each["loss"] for each in resumed.history] == pytest.approx([each["loss"] for each in unbroken.history])
    assert_close(weights(resumed.model), weights(unbroken.model), atol=1e-4, rtol=0)


NUMBERED = [{"input_ids": [number] * (2 + number % 5)} for number in range(12)]
LOADERS = {
    "shuffled": lambda: Loader(NUMBERED, seed=1),
    "mixed": lambda: WeightedDataMixer({"a": (NUMBERED[:4], 1), "b": (NUMBERED[4:], 2)}, by="tokens", seed=1),
    "graded": lambda: CurriculumIterator(NUMBERED, "length", CurriculumSchedule.LINEAR, 8, seed=1),
    "bucketed": lambda: LengthBucketingIterator(NUMBERED, [3, 5], 2, seed=1),
}


def rest_of(loader):
    return [batch.input_ids[0, batch.cu_seqlens[:-1]].tolist() for batch in loader]


@pytest.mark.parametrize("name", LOADERS)
def test_a_stored_loader_state_still_leads_to_the_same_rows(name):
    stored, loader = json.loads((SAVED / "loaders.json").read_text())[name], LOADERS[name]()
    with pytest.raises(SettingError, match="format_version 2"):
        loader.load_state_dict(stored["state"] | {"format_version": 2})
    loader.load_state_dict(stored["state"])
    assert rest_of(loader) == stored["rest"]


def test_an_adapter_on_a_tuned_model_does_not_name_the_untuned_one(tmp_path):
    llm().save_pretrained(tmp_path / "base")
    for steps in (1, 2):
        tuned = sft(load_model(tmp_path / "base"), checkpoint_dir=tmp_path / "run", max_steps=steps).train(ROWS).model
    PeftModel(tuned, LoraConfig()).save_adapters(tmp_path / "adapter")
    assert not json.loads((tmp_path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"]
