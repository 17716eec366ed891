"""`curate-train plan`, on folders that hold a config and no weights."""

import json
import os
import random
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner
from transformers import AutoConfig

from curate import Pipeline, read
from curate_train import LoraConfig, PeftModel, load_model, save_model
from curate_train.cli import main
from curate_train.cli.commands import TRAINERS
from curate_train.cli.options import parse_options
from curate_train.planning.advice import Plan
from curate_train.planning.choice import command, options
from curate_train.planning.workload import Strategy, Workload
from known_models import config_of, known
from tiny_llms import counting, llm


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config_of("llama-7b").save_pretrained("7b")
    config_of("gpt2").save_pretrained("gpt2")

    def run(*arguments, code=0):
        result = CliRunner().invoke(main, ["plan", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return run


def words_of(line):
    """As a shell splits it."""
    said = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, check=True).stdout
    return [os.fsdecode(word) for word in said.split(b"\0")[:-1]]


def parsed(line):
    words = words_of(line)
    return parse_options("sft", TRAINERS["sft"], words[words.index("sft") + 1 :])


def commands_in(output):
    return [line.strip() for line in output.splitlines() if " sft --model" in line]


def test_a_7b_model_on_24_gb_takes_an_adapter_and_keeps_its_batch(run):
    output = run("--model", "7b", "--memory", "24GB", "--device", "cuda", "--batch-size", 12, "--adapter.r", 16)
    (found,) = map(parsed, commands_in(output))
    assert "Full fine-tuning does not fit" in output
    assert "6.74 billion parameters" in output
    assert found.config.batch_size * found.config.gradient_accumulation_steps == 12
    assert (found.adapter.r, found.config.device, found.config.precision) == (16, "cuda", "bf16")
    assert float(re.search(r"fastest that fits .* peak of ([\d.]+) GB", output)[1]) <= 0.9 * 24


def test_on_eight_gpus_full_fine_tuning_fits_when_sharded(run):
    output = run("--model", "7b", "--memory", "80GB", "--device", "cuda", "--devices", 8)
    lora, full = commands_in(output)
    assert "Full fine-tuning fits too" in output
    assert full.startswith("torchrun --nproc-per-node 8 -m curate_train sft ")
    assert (parsed(full).adapter, parsed(full).config.distribution) == (None, "fsdp")
    assert parsed(lora).config.distribution == "ddp"


def test_when_nothing_fits_each_remedy_works(run):
    usual = ("--model", "7b", "--memory", "8GB", "--device", "cuda", "--max-seq-length", 16384, "--batch-size", 1)
    remedies = re.findall(r": (--[\w-]+) ([\w.]+)", run(*usual, code=1))
    assert {flag for flag, _ in remedies} >= {"--max-seq-length", "--memory"}
    for remedy in remedies:
        assert "The fastest that fits" in run(*usual, *remedy)


def test_a_method_can_be_insisted_on(run):
    usual = ("--model", "7b", "--memory", "40GB", "--device", "cuda", "--batch-size", 1, "--method", "full")
    output = run(*usual, code=1)
    assert "--method lora" in output
    assert parsed(*commands_in(run(*usual, "--devices", re.search(r"--devices (\d+)", output)[1]))).adapter is None


def test_less_memory_never_gives_a_faster_choice():
    model, work = known("qwen2-7b"), Workload(batch_size=4)
    plans = [Plan(model, work, size * 10**9) for size in (10, 12, 16, 24, 40, 80)]
    costs = [each.choice.cost for each in plans]
    assert all(each.choice.memory.peak <= 0.9 * each.memory for each in plans)
    assert costs == sorted(costs, reverse=True)
    assert (plans[0].choice.strategy.method, plans[-1].choice.strategy) == ("qlora", Strategy(micro_batch=4))


def test_any_option_is_a_command_with_those_settings():
    model, rng = known("llama-7b"), random.Random(0)
    for precision in ("auto", "fp16", "fp8"):
        work = Workload(batch_size=2, devices=4, precision=precision)
        for option in rng.sample(options(model, work), 3):
            config = parsed(command("m", "d", model, work, option.strategy)).config
            assert option.strategy.settings(work).items() <= vars(config).items()
            assert config.batch_size * config.gradient_accumulation_steps * 4 / config.tensor_parallel == 8


@pytest.mark.parametrize("text", ["my model", "it's $(true); *", "-x", "1e3", "null", "[a]", "a\nb\x1b[2J", "模型"])
def test_names_stay_text(text):
    line = command(text, text, known("gpt2"), Workload(seq_length=8), Strategy())
    job = parsed(line).job
    assert line.isprintable()
    assert (job.model, job.data) == (text, text)


def test_the_length_follows_a_table_of_positions(run):
    assert "--max-seq-length 1024" in run("--model", "gpt2", "--memory", "64GB")
    assert "only 1,024 positions" in run("--model", "gpt2", "--memory", "64GB", "--max-seq-length", 1025, code=1)


def test_an_unchecked_family_is_called_rough(run):
    llm("mamba").config.save_pretrained("mamba")
    assert "rough" in run("--model", "mamba", "--memory", "8GB")
    assert "rough" not in run("--model", "gpt2", "--memory", "64GB")


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--memory", "24"], 2, "such as 24GB"),
        (["--memory", "0GB"], 2, "such as 24GB"),
        (["--batch-size", 0], 1, "batch_size must be"),
        (["--devices", -1], 1, "devices must be"),
        (["--max-seq-length", 1], 1, "seq_length must be"),
        (["--model", "./nowhere/at/all"], 1, "no folder"),
        (["--model", "."], 1, "could not be read"),
        (["--model", "t5"], 1, "not a causal language model"),
    ],
)
def test_bad_input_is_explained(run, flags, code, message):
    AutoConfig.for_model("t5").save_pretrained("t5")
    assert message in run("--model", "gpt2", "--memory", "8GB", *flags, code=code)


def test_an_adapter_points_to_its_base_and_nf4_leaves_only_qlora(run):
    save_model(llm(), "base")
    PeftModel(load_model("base"), LoraConfig()).save_adapters("adapter")
    save_model(load_model("base", quantize="nf4"), "packed")
    assert "Plan for its base model" in run("--model", "adapter", "--memory", "8GB", code=1)
    output = run("--model", "packed", "--memory", "8GB")
    assert "--method qlora" in output
    assert "Full fine-tuning is not possible" in output
    assert "only QLoRA" in run("--model", "packed", "--memory", "8GB", "--method", "lora", code=1)


@pytest.mark.slow
def test_the_printed_commands_train(run, tmp_path):
    save_model(llm(), "a model")
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, counting(8))))
    Pipeline(read("rows.jsonl"), []).run("the data", workers=1)
    output = run(
        "--model", "a model", "--data", "the data", "--memory", "2GB", "--device", "cpu", "--max-seq-length", 16
    )
    for line, result in zip(commands_in(output), ("adapter", "model"), strict=True):
        done = CliRunner().invoke(main, [*words_of(line)[1:], "--out", result], catch_exceptions=False)
        assert (tmp_path / result / result).is_dir(), done.output


def test_the_command_imports_no_torch_until_it_runs():
    check = "import sys, curate_train.cli.plan; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
