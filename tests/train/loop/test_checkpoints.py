import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from curate.errors import CurateError, InputError, SettingError
from curate_train import Callback, CheckpointManager
from curate_train.loop import storage
from tiny_llms import StopAt, assert_identical, counting, llm, sft, weights, with_lora

pytestmark = pytest.mark.usefixtures("no_reports")
ROWS = counting(10)
SAVED = Path(__file__).parent / "format_1"


def own_loop(manager, steps, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    found = manager.restore(model, optimizer)
    for step in range(found.step + 1 if found else 1, steps + 1):
        model(torch.randn(4, 3, generator=torch.Generator().manual_seed(step))).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        manager.maybe_checkpoint(model, step, optimizer=optimizer)
    return weights(model)


def steps_of(manager):
    return [int(path.name.removeprefix("step-")) for path in manager.checkpoints()]


def test_a_loop_of_ones_own_goes_on_exactly_and_unpickles_nothing(tmp_path, monkeypatch):
    unbroken = own_loop(CheckpointManager(tmp_path / "unused"), 7)
    manager = CheckpointManager(tmp_path, save_every_n_steps=2, keep_last=2)
    own_loop(manager, 3)
    for owner, name in ((pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")):
        monkeypatch.setattr(owner, name, None)
    assert_identical(own_loop(manager, 7, seed=1), unbroken)
    assert steps_of(manager) == [4, 6]
    assert {path.suffix for path in tmp_path.glob("*/*")} == {".json", ".safetensors"}


@pytest.mark.parametrize(
    ("settings", "kept", "best"),
    [({}, [3, 6, 8], 3), ({"lower_is_better": False}, [7, 8], 7), ({"keep_last": None}, [1, 2, 3, 4, 6, 8], 3)],
)
def test_the_last_few_and_the_best_are_kept(tmp_path, settings, kept, best):
    settings = {"save_every_n_steps": 2, "keep_last": 2, "save_on_best_metric": "loss"} | settings
    for step, loss in enumerate([5, float("nan"), torch.tensor(1.0), 1, 3, None, 9, 2], 1):
        manager = CheckpointManager(tmp_path, **settings)  # Anew, as after a restart.
        manager.maybe_checkpoint(nn.Linear(1, 1), step, {"loss": loss})
    assert steps_of(manager) == kept and manager.best().name == f"step-{best:08d}"


def test_extra_state_comes_back_as_it_was_or_is_refused(tmp_path):
    manager, model, shared = CheckpointManager(tmp_path), nn.Linear(1, 1), torch.arange(6)
    plain = {"$tensor": "text", 3: (1, [2.5, None]), (1, 2): {"inf": float("inf"), "flag": True}}
    tensors = {"a/b": shared, "a": {"b": shared[2:], "c": shared.view(2, 3).T.bfloat16()}, "none": torch.zeros(0)}
    manager.save(model, 1, extra=[plain, tensors])
    with pytest.raises(SettingError, match="extra/kinds is a set"):
        manager.save(model, 1, extra={"kinds": {1}})
    extra = manager.restore(model).extra
    assert extra[0] == plain and [path.name for path in tmp_path.iterdir()] == ["step-00000001"]
    assert_identical(extra[1], tensors)


def flip_last_byte(path):
    path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: flip_last_byte(folder / "model.safetensors"),
        lambda folder: (folder / "optimizer.safetensors").unlink(),
        lambda folder: (folder / "checkpoint.json").write_text('{"format_ver'),
        lambda folder: (folder / "checkpoint.json").unlink(),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, damage, caplog):
    manager = CheckpointManager(tmp_path, save_every_n_steps=2, keep_last=2)
    unbroken = own_loop(manager, 5)
    damage(tmp_path / "step-00000004")
    assert_identical(own_loop(manager, 5, seed=1), unbroken)
    assert "step-00000002 is used" in caplog.text and (tmp_path / "damaged-step-00000004").is_dir()
    for folder in manager.checkpoints():
        damage(folder)
    with pytest.raises(InputError, match="no whole checkpoint"):
        own_loop(manager, 5)


def test_a_half_written_checkpoint_blocks_nothing(tmp_path, monkeypatch):
    def full_disk(tensors, path):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    manager = CheckpointManager(tmp_path, save_every_n_steps=2, keep_last=1)
    own_loop(manager, 2)
    with monkeypatch.context() as patch, pytest.raises(CurateError, match=r"No space.*Earlier checkpoints are whole"):
        patch.setattr(storage, "save_file", full_disk)
        own_loop(manager, 4)
    shutil.copytree(tmp_path / "step-00000002", tmp_path / ".partial-step-00000006")
    assert_identical(own_loop(manager, 4, seed=1), own_loop(CheckpointManager(tmp_path / "unused"), 4))
    assert [path.name for path in tmp_path.iterdir()] == ["step-00000004"]


def test_another_model_or_optimizer_is_refused_with_nothing_changed(tmp_path):
    manager, saved = CheckpointManager(tmp_path), nn.Linear(2, 2)
    manager.save(saved, 1, optimizer=torch.optim.AdamW(saved.parameters()))
    for model, message in ((nn.Linear(3, 2), "another model: weight has the shape"), (nn.Linear(2, 2), "optimizer")):
        before, optimizer = weights(model), torch.optim.AdamW([model.weight], lr=0.5)
        with pytest.raises(InputError, match=message):
            manager.restore(model, optimizer)
        assert_identical(weights(model), before)
        assert optimizer.param_groups[0]["lr"] == 0.5


def test_the_first_format_is_still_read(tmp_path):
    """After one step of SGD with momentum, at a rate of 0.5, from [1, 2] along the gradient [2, -2]."""
    model = nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
    manager = CheckpointManager(shutil.copytree(SAVED, tmp_path / "copy"), save_on_best_metric="loss")
    found = manager.restore(model, optimizer)
    assert (found.step, found.extra, manager.best()) == (1, {"shape": (1, 2), 7: "seven"}, found.path)
    assert model.weight.tolist() == [[0, 3]] and optimizer.param_groups[0]["lr"] == 0.5
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[2, -2]]
    index = found.path / "checkpoint.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="newer version"):
        manager.restore(model)


def test_format_2_still_opens(tmp_path):
    """Two processes' shards, after such a step from [[1, 2], [3, 4], [5, 6]]."""
    model = nn.Linear(2, 3, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
    manager = CheckpointManager(shutil.copytree(SAVED.with_name("format_2"), tmp_path / "copy"))
    assert manager.restore(model, optimizer).step == 1
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[2, -2], [4, -4], [6, -6]]
    assert model.weight.tolist() == [[0, 3], [1, 6], [2, 9]]


def adapted(seed=0, **settings):
    return with_lora(llm(seed=seed, num_hidden_layers=1), **{"lora_dropout": 0.2} | settings)


def untimed(run):
    return [{name: value for name, value in record.items() if "second" not in name} for record in run.history]


@pytest.mark.parametrize(
    ("build", "precision"), [(adapted, "fp32"), (lambda: llm("gpt2", resid_pdrop=0.2).bfloat16(), "bf16")]
)
def test_a_run_that_is_stopped_twice_ends_as_an_unbroken_one(tmp_path, build, precision):
    settings = {"batch_size": 4, "num_epochs": 2, "warmup_steps": 2, "precision": precision}
    unbroken = sft(build(), **settings).train(ROWS, ROWS[:2])
    for stop in (2, 3, None):
        run = sft(build(), [StopAt(stop)], checkpoint_dir=tmp_path, **settings).train(ROWS, ROWS[:2])
        assert run.step == (stop or 6)
    assert run.resumed_from.name == "step-00000003"
    assert (untimed(run), run.evaluations) == (untimed(unbroken), unbroken.evaluations)
    assert_identical(weights(run.model), weights(unbroken.model))


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    sft(adapted(), checkpoint_dir=folder, max_steps=2).train(ROWS)
    return folder


@pytest.mark.parametrize(
    ("model", "settings", "rows", "message"),
    [
        ({}, {"learning_rate": 0.5}, ROWS, "learning_rate was 0.01 and is 0.5"),
        ({}, {"batch_size": 4}, ROWS, "rows in a step was 8 and is 4"),
        ({}, {"optimizer": torch.optim.SGD}, ROWS, "optimizer was 'AdamW'"),
        ({}, {"max_steps": 1}, ROWS, "past this run's last step"),
        ({}, {}, counting(10, seed=1), "hash of the data"),
        ({"seed": 1}, {}, ROWS, "hash of the frozen weights"),
        ({"lora_alpha": 1}, {}, ROWS, "lora_alpha of the adapter default was 6"),
    ],
)
def test_another_run_is_refused_with_nothing_changed(two_steps, model, settings, rows, message):
    model, files = adapted(**model), {path: path.read_bytes() for path in two_steps.rglob("*.*")}
    before = weights(model)
    with pytest.raises(SettingError, match=message):
        sft(model, checkpoint_dir=two_steps, **{"max_steps": 3} | settings).train(rows)
    assert_identical(weights(model), before)
    assert files == {path: path.read_bytes() for path in two_steps.rglob("*.*")}


def test_a_run_may_go_on_for_longer_and_be_cut_otherwise(two_steps, tmp_path, caplog):
    settings = {"batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 5, "save_every_n_steps": 3}
    run = sft(adapted(), checkpoint_dir=shutil.copytree(two_steps, tmp_path / "run"), **settings).train(ROWS)
    assert run.resumed_from.name == "step-00000002" and "takes a new course" in caplog.text
    assert steps_of(CheckpointManager(tmp_path / "run")) == [2, 3, 5]


def test_two_runs_cannot_share_a_folder(tmp_path):
    class Second(Callback):
        def on_train_begin(self, run):
            sft(adapted(), checkpoint_dir=tmp_path).train(ROWS)

    with pytest.raises(CurateError, match="Another run is writing"):
        sft(adapted(), [Second()], checkpoint_dir=tmp_path).train(ROWS)
