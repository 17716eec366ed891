"""What an earlier version stored opens, and gives what it gave then. docs/compatibility.md lists the other fixtures."""

import json
import re
import shutil
import struct
from pathlib import Path

import pytest
import torch
import yaml
from click.testing import CliRunner
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import curate_train as ct
from curate import CurateError, MinHasher, PiiRedactor, Pipeline, StratifiedSplitter, Tokenize, read, verify
from curate_train.cli import main
from curate_train.reporting.jsonl import MetricsFile
from curate_train.trainers import trainer
from curate_train.transfer import learning
from stored_formats import ADAPTERS, CHATS, FORMATS, RUNS, STORED, figures, outputs, run

EXPECTED = json.loads((STORED / "expected.json").read_text())
ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def beside_the_base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copied("base")
    for module in (trainer, learning):  # Drawing the curves would take longer than the runs do.
        monkeypatch.setattr(module, "reporters", lambda config: [])


def copied(name):
    return shutil.copytree(STORED / name, Path(name), dirs_exist_ok=True)


def edit(path, change):
    change(content := json.loads(Path(path).read_text()))
    Path(path).write_text(json.dumps(content))


@pytest.mark.parametrize("method", ADAPTERS)
def test_an_adapter_of_each_method(method):
    name = f"adapters/{method}"
    model = ct.load_model(copied(name), dtype="float32")
    assert outputs(model) == pytest.approx(EXPECTED[name], abs=1e-4)
    assert EXPECTED[name] != pytest.approx(EXPECTED["base"], abs=1e-3)
    assert model.peft_config["default"].peft_type == ("lora" if method == "adalora" else method)

    with safe_open(path := f"{name}/adapter_model.safetensors", "pt") as file:
        metadata = file.metadata()
    assert metadata["curate_format_version"] == "1"
    save_file({key: each.clone() for key, each in load_file(path).items()}, "later", {"curate_format_version": "2"})
    Path("later").replace(path)
    with pytest.raises(CurateError, match="newer version"):
        ct.load_model(name)


@pytest.mark.parametrize(
    ("name", "load", "labels"),
    [
        ("base", ct.load_model, None),
        ("nf4", ct.load_model, None),
        ("int8", ct.load_model, None),
        ("fp16", ct.load_model, None),
        ("reward_model", ct.load_reward_model, None),
        ("reward_adapter", ct.load_reward_model, None),
        ("predictor_model", ct.load_attribute_predictor, ["quality", "toxicity"]),
        ("predictor_adapter", ct.load_attribute_predictor, ["quality", "toxicity"]),
        ("new_head", ct.load_reward_model, ["no", "maybe", "yes"]),
    ],
)
def test_a_model_of_each_kind(name, load, labels):
    model = load(copied(name), dtype=torch.float32)
    assert outputs(model) == pytest.approx(EXPECTED[name], abs=1e-2 if name == "fp16" else 1e-4)
    assert any(EXPECTED[name])
    assert labels is None or list(model.config.id2label.values()) == labels


@pytest.mark.parametrize(
    ("path", "key", "load"),
    [
        ("nf4/config.json", "curate_nf4", ct.load_model),
        ("int8/config.json", "curate_deployment", ct.load_model),
        ("fp16/config.json", "curate_deployment", ct.load_model),
        ("predictor_model/config.json", "curate_attributes", ct.load_attribute_predictor),
        ("predictor_adapter/tokenizer_config.json", "curate_attributes", ct.load_attribute_predictor),
    ],
)
def test_a_model_of_a_later_version_is_refused(path, key, load):
    copied(Path(path).parent)
    edit(path, lambda config: config[key].update(format_version=config[key]["format_version"] + 1))
    with pytest.raises(CurateError, match="Upgrade"):
        load(Path(path).parent)


def test_the_version_of_nf4_stays_behind_when_a_model_is_unpacked():
    ct.save_model(ct.PeftModel(ct.load_model(copied("nf4")), ct.QLoraConfig()).merge_and_unload(), "merged")
    assert "curate_nf4" not in Path("merged/config.json").read_text()
    edit("nf4/config.json", lambda config: config.update(curate_nf4=[]))
    with pytest.raises(CurateError, match="damaged"):
        ct.load_model("nf4")


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_from_its_checkpoint_as_it_would_have(name):
    copied("new_head")
    finished = run(name, copied(f"checkpoints/{name}"))
    assert finished.resumed_from.name == "step-00000001"
    assert figures(finished) == pytest.approx(EXPECTED[f"checkpoints/{name}"], rel=2e-3, abs=1e-4)


def test_a_setting_that_a_later_version_adds_does_not_refuse_a_checkpoint(monkeypatch):
    before = ct.DPOConfig.__post_init__

    def with_more(config):
        before(config)
        vars(config).update(added=1, fp8=ct.FP8TrainingConfig())
        vars(config.fp8)["added"] = 2

    monkeypatch.setattr(ct.DPOConfig, "__post_init__", with_more)
    assert run("dpo", copied("checkpoints/dpo")).resumed_from is not None


def test_the_state_of_a_loss_scaler():
    stored, scaler = {"format_version": 1, "scale": 8.0, "good_steps": 1}, ct.LossScaler(scale_window=2)
    scaler.load_state_dict(stored)
    assert scaler.state_dict() == stored
    scaler.update(True)
    assert scaler.current_scale == 16
    for state, message in ((stored | {"format_version": 2}, "newer version"), ({}, "not the state"), (8, "not a int")):
        with pytest.raises(CurateError, match=message):
            scaler.load_state_dict(state)


def test_metrics_keep_their_names():
    (stored,) = map(json.loads, (STORED / "checkpoints/dpo/metrics.jsonl").read_text().splitlines())
    run("dpo", callbacks=[MetricsFile(Path("now"))])
    now = json.loads(Path("now/metrics.jsonl").read_text().splitlines()[0])
    # At the first step every pair is a tie, which rounding may break either way.
    steady = {name: value for name, value in stored.items() if "second" not in name and name != "accuracy"}
    assert now.keys() >= stored.keys() and stored["format_version"] == 1
    assert {name: now[name] for name in steady} == pytest.approx(steady, abs=1e-4)


@pytest.mark.parametrize("format", ["parquet", *FORMATS])
def test_an_output_folder_of_each_format(format):
    folder = copied(f"outputs/{format}")
    verify(folder)
    rows = Tokenize("base")(CHATS)
    if format == "megatron":
        ids = [token for row in rows for token in row["input_ids"]]
        assert (folder / "data/train/part-00000000.bin").read_bytes() == struct.pack(f"<{len(ids)}H", *ids)
    elif format.startswith("nemo"):
        lines = (folder / "data/train/part-00000000.jsonl").read_text().splitlines()
        assert all(row["messages"][1]["content"] in line for row, line in zip(rows, lines, strict=True))
    else:
        found = Pipeline(read(folder)).collect().to_pylist()
        assert [{name: row[name] for name in rows[0]} for row in found] == rows
    edit(folder / "manifest.json", lambda manifest: manifest.update(format_version=2))
    with pytest.raises(CurateError, match="newer version"):
        verify(folder)


@pytest.mark.parametrize("format", ["jsonl", "nemo-sft", "nemo-chat", "megatron"])
def test_what_other_programs_read_is_still_written_byte_for_byte(format):
    Pipeline(CHATS, [Tokenize("base")]).run("now", format=format, workers=1, progress=False, summary=False)
    now, stored = (
        {path.name: path.read_bytes() for path in Path(folder).glob("data/train/*")}
        for folder in ("now", STORED / "outputs" / format)
    )
    assert stored and now == stored


def test_a_seed_still_holds_the_same_rows_out():
    rows = StratifiedSplitter("kind")([{"text": str(n), "kind": n % 2} for n in range(20)])
    held_out = {n: row["_split"] for n, row in enumerate(rows) if row["_split"] != "train"}
    assert held_out == {1: "test", 2: "test", 6: "validation", 15: "validation"}


def test_a_text_still_has_the_same_signature():
    signature = MinHasher(4, 2).signature("The quick brown fox jumps")
    assert signature.tolist() == [190533840, 1514902462, 942253552, 1254044329]


def test_a_key_still_gives_the_same_stand_ins():
    values = ["ann@corp.io", "call (415) 867-5309", "8.8.4.4", "4111 1111 1111 1111"]
    stand_ins = ["user-96dd09561826@example.com", "call 555-046-8843", "240.189.161.24", "0000-1557-4348-6201"]
    assert PiiRedactor(action="replace", key="a secret of some length")(values) == stand_ins


def test_a_recipe_keeps_its_values_and_one_with_a_later_setting_is_refused():
    recipe = Path(shutil.copy(STORED / "command/settings.yaml", "."))
    stored, command = yaml.safe_load(recipe.read_text()), ["sft", "--config", str(recipe), "--print-config"]
    now = yaml.safe_load(CliRunner().invoke(main, command).stdout)
    assert now.pop("fp8").items() >= stored.pop("fp8").items() and now.items() >= stored.items()
    recipe.write_text(f"{recipe.read_text()}added_later: 1\n")
    refused = CliRunner().invoke(main, command)
    assert refused.exit_code == 2 and "added_later" in refused.stderr


@pytest.mark.slow
def test_the_folder_of_a_command_goes_on_from_its_own_settings():
    copied("outputs/parquet")
    first = load_file(copied("command") / "model/model.safetensors")["model.norm.weight"].clone()
    main(["sft", "--config", "command/settings.yaml", "--max-steps", "2"], standalone_mode=False)
    history = json.loads(Path("command/checkpoints/step-00000002/extra.json").read_text())["history"]
    assert history[0] == json.loads((STORED / "command/checkpoints/step-00000001/extra.json").read_text())["history"][0]
    assert not torch.equal(load_file("command/model/model.safetensors")["model.norm.weight"], first)


def test_each_fixture_that_the_docs_name_is_there():
    table = [line for line in (ROOT / "docs/compatibility.md").read_text().splitlines() if line.startswith("|")]
    paths = re.findall(r"`(tests/[^`]+)`", "\n".join(table))
    assert len(paths) > 10 and [path for path in paths if not any(ROOT.glob(path))] == []
