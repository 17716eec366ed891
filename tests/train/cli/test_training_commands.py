import dataclasses
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from curate import CurateError, Tokenize, sample
from curate.cli import main as curate_main
from curate_train import LoraConfig, PeftType, SFTConfig, load_model
from curate_train.cli import output
from curate_train.models.quantized import quantized_layers
from curate_train.reporting.jsonl import MetricsFile

OUT = Path("runs/sft")


def held_out(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line["eval_loss"] for line in lines if "eval_loss" in line]


def logits(model):
    with torch.no_grad():
        return model(torch.arange(3, 20)[None]).logits


def test_lora_on_all_linear_layers_learns_and_its_results_load_elsewhere(sft, base):
    assert "curate-train chat --model runs/sft" in sft("--merge", "--adapter.lora-alpha", 32).stdout
    assert held_out(OUT)[-1] < held_out(OUT)[0]
    saved = json.loads((OUT / "adapter/adapter_config.json").read_text())
    assert (saved["lora_alpha"], len(saved["target_modules"])) == (32, 7)
    before = logits(plain := AutoModelForCausalLM.from_pretrained(base))
    adapted = logits(peft.PeftModel.from_pretrained(plain, OUT / "adapter"))
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(OUT / "model")), adapted)
    assert not torch.allclose(adapted, before, atol=1e-3)
    assert "<|im_start|>" in AutoTokenizer.from_pretrained(OUT / "model").chat_template

    sft("--max-steps", 6, "--adapter.lora-alpha", 32)
    longer = logits(peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), OUT / "adapter"))
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(OUT / "model")), longer)
    assert not torch.equal(longer, adapted)


@pytest.mark.parametrize("method", sorted(set(PeftType) - {PeftType.LORA}))
def test_every_method_learns_and_its_settings_file_leads_to_the_same_result(method, sft, cli):
    own = {"adalora": ["--adapter.total-steps", 4], "qlora": ["--adapter.double-quant", "false"]}.get(method, [])
    sft("--method", method, "--max-grad-norm", "null", "--max-eval-batches", 1, *own)
    assert held_out(OUT)[-1] < held_out(OUT)[0]
    config = (loaded := load_model(OUT / "adapter")).peft_config["default"]
    assert config.peft_type == ("lora" if method == "adalora" else method)
    packed = {layer.double_quant for layer in quantized_layers(loaded).values()}
    assert packed == {"qlora": {False}, "loftq": {True}}.get(method, set())
    assert Path(json.loads((OUT / "adapter/adapter_config.json").read_text())["base_model_name_or_path"]).is_dir()
    assert "at step 4 of 4" in cli("sft", "--config", OUT / "settings.yaml", "--merge", config.mergeable).stderr
    again = load_model(OUT / ("model" if config.mergeable else "adapter"))
    torch.testing.assert_close(logits(again), logits(loaded), atol=1e-4, rtol=0)


def test_the_checkpoints_of_another_run_never_replace_a_result(sft):
    sft("--max-steps", 1)
    sft("--max-steps", 1, "--out", "other", "--adapter.r", 2)
    before = {path: path.read_bytes() for path in OUT.rglob("*") if path.is_file()}
    assert "result of another run" in sft("--adapter.r", 2, "--checkpoint-dir", "other/checkpoints", code=1).stderr
    assert {path: path.read_bytes() for path in OUT.rglob("*") if path.is_file()} == before


def test_full_fine_tuning_changes_every_weight(sft, base):
    sft("--method", "full", "--checkpoints", "false", "--evaluate", "false")
    before, after = (AutoModelForCausalLM.from_pretrained(folder).state_dict() for folder in (base, OUT / "model"))
    assert not any(torch.equal(before[name], after[name]) for name in before)
    assert sorted(path.name for path in OUT.glob("[!.]*")) == ["metrics.jsonl", "model", "settings.yaml"]
    assert held_out(OUT) == []
    assert "result of an earlier run" in sft("--method", "full", code=1).stderr


def test_a_signal_stops_with_a_checkpoint_and_the_same_command_ends_as_an_unbroken_run(sft, cli, monkeypatch):
    sft("--out", "unbroken")
    handler = signal.getsignal(signal.SIGTERM)
    with monkeypatch.context() as patch:
        patch.setattr(MetricsFile, "on_step_end", lambda _, run, __: run.step == 1 and signal.raise_signal(15))
        assert "Stopped at step 2 of 4" in sft(code=143).stderr
    assert signal.getsignal(signal.SIGTERM) == handler
    assert "no result yet" in cli("chat", "--model", OUT, code=1).stderr
    refusal = sft("--learning-rate", 0.5, code=1).stderr
    assert "learning_rate was 0.02 and is 0.5" in refusal and "On the command line: another --out." in refusal
    assert "at step 2 of 4" in cli("sft", "--config", OUT / "settings.yaml").stderr
    weights = "adapter/adapter_model.safetensors"
    torch.testing.assert_close(load_file(OUT / weights), load_file(Path("unbroken", weights)), rtol=0, atol=0)
    assert held_out(OUT) == held_out(Path("unbroken"))


def test_every_setting_is_a_flag_and_a_key_and_the_printed_config_reads_back(sft, cli):
    shown = cli("sft", "--help").stdout
    assert "The peak learning rate." in shown
    printed = sft("--adapter.r", 3, "--tensorboard", "--max-grad-norm", "null", "--print-config").stdout
    settings = yaml.safe_load(printed)
    for kind, prefix, keys in ((SFTConfig, "--", settings), (LoraConfig, "--adapter.", settings["adapter"])):
        for field in dataclasses.fields(kind):
            assert prefix + field.name.replace("_", "-") in shown
            assert field.name in keys
    assert (settings["learning_rate"], settings["tensorboard"], settings["adapter"]["r"]) == (0.02, True, 3)
    assert settings["max_grad_norm"] is None
    Path("run.yaml").write_text(printed)
    again = yaml.safe_load(cli("sft", "--config", "run.yaml", "--seed", 5, "--print-config").stdout)
    assert again == settings | {"seed": 5}
    assert not OUT.exists()


@pytest.mark.parametrize(
    ("flags", "text", "code", "message"),
    [
        ("--learning", "", 2, "unrecognized arguments: --learning"),
        ("--config run.yaml", "learning_rat: 1", 2, "learning_rat"),
        ("--config run.yaml", "adapter: {rank: 1}", 2, "rank"),
        ("--config run.yaml", "a: [", 2, "run.yaml cannot be read"),
        ("--config absent.yaml", "", 2, "absent.yaml cannot be read"),
        ("--method oft", "", 2, "invalid choice"),
        ("--method ia3 --adapter.r 4", "", 2, "unrecognized arguments: --adapter.r"),
        ("--method adalora", "", 2, "required: --adapter.total-steps"),
        ("--lr 1 --epochs=2", "", 2, "--lr, did you mean --learning-rate?\nFor --epochs, did you mean --num-epochs?"),
        ("--warmup_steps 1", "", 2, "did you mean --warmup-steps?"),
        ("--weight-decy 1", "", 2, "did you mean --weight-decay?"),
        ("--lora_alpha 1", "", 2, "did you mean --adapter.lora-alpha?"),
        ("--adapter.rank 1", "", 2, "did you mean --adapter.r?"),
        ("--adapter.colour 1", "", 2, "--adapter.colour 1\nSee"),
        ("--config run.yaml", "learning-rat: 1", 2, "did you mean learning_rate?"),
        ("--data run.yaml", "", 1, "`curate clean run.yaml --out DIR --tokenizer MODEL` makes one"),
        ("--method prefix_tuning --merge", "", 1, "cannot be merged"),
        ("--adapter.target-modules q_proj,v_proj", "", 1, "a list where it has several names"),
        ("--adapter.target-modules [q_proj,v_proj", "", 1, "a list where it has several names"),
        ("--adapter.modules-to-save lm_head", "", 2, "Expected a list, such as '[lm_head,norm]'"),
        ("--adapter.rank-pattern {q_proj:2}", "", 2, "Expected a mapping, such as '{name: value}'"),
        ("--method full --adapter.r 8", "", 1, "--adapter.r would have no effect"),
        ("--adapter.r=8 --config run.yaml", "method: full", 1, "--adapter.r=8 would have no effect"),
        ("--config run.yaml --method full", "adapter: {r: 4}", 1, "--adapter would have no effect"),
        ("--method full --merge", "", 1, "--merge is for adapters"),
        ("--checkpoints false --keep-last 1", "", 1, "keep_last has no effect"),
        ("--adapter.r 0", "", 1, "r must be a whole number"),
        ("--eval-data absent\x1b[2J", "", 1, r"absent\x1b[2J does not exist"),
        ("--log-dir runs/sft/adapter/logs", "", 1, "which the result would replace"),
        ("--out run.yaml", "", 1, "curate-train did not make it"),
        ("--out .", "", 1, "curate-train did not make it"),
        ("--out run.yaml/below", "", 1, "cannot be written to"),
    ],
)
def test_a_wrong_command_is_one_message_and_writes_nothing(sft, flags, text, code, message):
    Path("run.yaml").write_text(text)
    assert message in sft(*flags.split(), code=code).stderr
    assert list(Path().iterdir()) == [Path("run.yaml")]


def test_a_wrong_folder_is_named_with_what_to_do_before_any_model_is_loaded(cli, packs):
    def refusal(command, data, *flags):
        return cli(command, "--model", "./absent", "--data", data, *flags, code=1).stderr

    curate_main(["clean", str(sample.INSTRUCT), "--out", "all/text", "--dedup", "none"], standalone_mode=False)
    tokenising = ["--dedup", "none", "--tokenizer", str(sample.TOKENIZER)]
    curate_main(["clean", str(sample.PREFERENCE), "--out", "all/pairs", *tokenising], standalone_mode=False)
    assert "Did you mean all/pairs or all/text?" in refusal("sft", "all")
    for inner in ("data", "data/train", "data/train/part-00000000.parquet"):
        assert "Did you mean all/pairs?" in refusal("dpo", f"all/pairs/{inner}")
    assert "all/text is not tokenised" in refusal("sft", "all/text")
    assert "holds conversations or documents, and dpo needs preference pairs" in refusal("dpo", packs)
    assert "use one of: dpo, orpo" in refusal("sft", packs, "--eval-data", "all/pairs")
    assert not Path("runs").exists()
    assert "all/pairs holds preference pairs" in refusal("pretrain", packs, "--general-data", "all/pairs")
    assert "There is no folder" in refusal("grpo", "all/pairs", "--reward.json")
    Path("all/pairs/manifest.json").unlink()
    assert "finish" in refusal("dpo", "all/pairs")


def test_a_runs_folder_in_the_place_of_a_model_or_a_tokenizer_leads_to_its_result(sft):
    assert "Trained for 1 step." in sft("--max-steps", 1).stdout
    assert "holds a training run" in sft("--data", OUT, "--out", "second", code=1).stderr
    for load in (load_model, lambda folder: Tokenize(folder)(["text"])):
        with pytest.raises(CurateError, match="Did you mean runs/sft/adapter"):
            load("runs/sft")


def test_a_later_releases_result_is_never_replaced(sft):
    sft()
    listing = OUT / "adapter/.curate-files.json"
    listing.write_text(listing.read_text().replace('"format_version": 1', '"format_version": 2'))
    assert "Upgrade curate" in sft("--max-steps", 6, code=1).stderr


def test_what_the_user_put_into_a_result_is_never_replaced(sft):
    sft()
    for name in ("README.md", "chat_template.jinja"):
        (own := OUT / "adapter" / name).write_text("mine")
        assert f"{own} is not as curate-train wrote it" in sft("--max-steps", 6, code=1).stderr
        assert own.read_text() == "mine"
        own.unlink()
    assert not (OUT / "checkpoints/step-00000006").exists()
    assert "is an adapter" in sft("--model", OUT, "--out", "second", "--adapter.r", 2, code=1).stderr
    with output.claimed(OUT):
        assert "Another run is writing" in sft(code=1).stderr


@pytest.mark.parametrize("arguments", ["sft --help", "chat --model m", "demo --data d"])
def test_without_torch_help_works_and_a_command_names_the_extra(arguments):
    script = "import sys; sys.modules['torch'] = None; from curate_train.cli import main\n"
    script += "main(['--help'], standalone_mode=False); main()"
    done = subprocess.run([sys.executable, "-c", script, *arguments.split()], capture_output=True, text=True)
    assert {"chat", "demo", "dpo", "sft"} <= set(re.findall(r"^  ([a-z]+) ", done.stdout, re.MULTILINE))
    assert done.stderr == "Error: Training needs torch. In your clone of curate, run: pip install '.[train]'\n"


@pytest.mark.slow
def test_the_demo_learns_and_its_last_command_works(cli):
    assert "`curate demo --out DIR` writes that" in cli("demo", "--data", ".", code=1).stderr
    curate_main(["demo", "--out", "curated"], standalone_mode=False)
    said = cli("demo", "--data", "curated").stdout
    before, after = map(float, re.findall(r"([\d.]+) at step", said))
    assert after < before - 0.5
    assert Path("runs/demo/curves.png").is_file()
    command = re.search("curate-train (chat .*)", said)[1].split()
    assert cli(*command, "--prompt", "Hello", "--seed", 1, "--max-new-tokens", 8).stdout.strip()
