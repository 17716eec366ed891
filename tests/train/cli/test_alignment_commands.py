import base64
import json
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

import tiny_steering
import tiny_vlms
from curate import InstructionDataFormatter, Pipeline, StratifiedSplitter, Tokenize, sample
from curate_train import AttributeAnnotator, SteerLMTokenize, TrainerType, save_model
from curate_train.cli.commands import TRAINERS
from curate_train.reporting import plot

SHORT = ("--max-new-tokens", 6)


def curated(source, folder):
    split = StratifiedSplitter(train=0.8, validation=0.2, test=0.0)
    Pipeline(source, [InstructionDataFormatter(), split, Tokenize(sample.TOKENIZER)]).run(folder, workers=1)
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    asks = [f"What is {number} and {number}?" for number in range(40)]
    pairs = [{"prompt": ask, "chosen": "Gladly.", "rejected": "No.", "answer": 4} for ask in asks]
    labelled = [
        {"prompt": ask, "completion": reply, "label": reply != "No."} for ask in asks for reply in ("Gladly.", "No.")
    ]
    return [curated(rows, tmp_path_factory.mktemp("data")) for rows in (pairs, labelled)]


@pytest.fixture
def train(cli, base, data, monkeypatch):
    monkeypatch.setattr(plot, "plot_curves", lambda *_: None)
    usual = ("--batch-size", 4, "--max-steps", 4, "--learning-rate", 0.02, "--precision", "fp32")

    def run(name, *flags, code=0):
        return cli(name, "--model", base, "--data", data[name == "kto"], *usual, *flags, code=code)

    return run


def logged(name):
    return [json.loads(line) for line in Path("runs", name, "metrics.jsonl").read_text().splitlines()]


def test_every_trainer_has_a_command():
    assert {kind.replace("_", "-") for kind in TrainerType} <= TRAINERS.keys()


@pytest.mark.parametrize("name", ["dpo", "kto", "orpo", "simpo", "reward-model"])
def test_a_preference_command_learns(train, name):
    said, (first, *_, last) = train(name).stdout, logged(name)
    assert last["eval_loss"] < first["eval_loss"] and "Held-out accuracy" in said
    assert ("curate-train chat" in said) == (name != "reward-model")


@pytest.mark.parametrize("name", ["grpo", "dr-grpo", "dapo", "gspo", "ppo"])
def test_the_reward_is_the_weighted_sum_of_its_flags(train, name):
    Path("mine.py").write_text("def spaces(completion, answer):\n    return completion.count(' ') / answer\n")
    parts = ("--reward.function", "mine.py:spaces", "--reward.pattern", "e", "--reward.max-length", 2)
    others = ("--reward.answer", "answer", "--reward.json", "--reward.weights", "{pattern: 3}", "--max-steps", 1)
    assert "Held-out reward" in train(name, *SHORT, *parts, *others).stdout
    step = logged(name)[-1]
    ones = sum(step[f"reward/{part}"] for part in ("function", "max_length", "answer", "json"))
    assert step["reward"] == pytest.approx(ones + 3 * step["reward/pattern"]) and step["reward/pattern"] > 0
    assert step["grad_norm"] > 0


def test_an_adapter_goes_on_from_sft_through_a_reward_model_to_ppo(sft, train, cli):
    sft("--adapter.r", 2)
    train("reward-model")
    judges = ("--reward.model", "runs/reward-model", "--value-model", "runs/reward-model")
    train("ppo", "--model", "runs/sft", *SHORT, *judges)
    assert logged("ppo")[1]["kl"] == pytest.approx(0, abs=1e-6)
    tuned, aligned = (load_file(f"runs/{name}/adapter/adapter_model.safetensors") for name in ("sft", "ppo"))
    assert all(tuned[key].shape == aligned[key].shape and not tuned[key].equal(aligned[key]) for key in tuned)
    assert "adapter" not in yaml.safe_load(Path("runs/ppo/settings.yaml").read_text())
    assert "continues from" in cli("ppo", "--config", "runs/ppo/settings.yaml").stderr


def test_both_rewards_of_a_vision_model_have_flags(train):
    save_model(tiny_vlms.vlm(), "vlm")
    rows = tiny_vlms.questions(4)
    for row in rows:
        row["images"] = [f"data:image/png;base64,{base64.b64encode(image).decode()}" for image in row["images"]]
    Pipeline(rows, [InstructionDataFormatter()]).run("pictures", workers=1)
    Path("mine.py").write_text("def width(completion, images):\n    return images[0].width\n")
    flags = ("--model", "vlm", "--data", "pictures", *SHORT, "--max-steps", 1, "--reward.function", "mine.py:width")
    train("vlm-grpo", *flags, "--text-reward.pattern", "red", "--text-reward-coeff", 2)
    [step] = logged("vlm-grpo")
    assert step["reward"] == pytest.approx(0.5 * 16 + 2 * step["reward/text"]) and step["grad_norm"] > 0
    assert "max_length" in yaml.safe_load(Path("runs/vlm-grpo/settings.yaml").read_text())["text_reward"]


def test_from_an_attribute_predictor_to_a_steered_chat(train, cli, base):
    save_model(tiny_steering.model(), "tiny")
    Pipeline(tiny_steering.conversations(320), [Tokenize("tiny")]).run("scored", workers=1)
    usual = ("--model", "tiny", "--method", "full", "--batch-size", 16, "--max-steps", 60, "--learning-rate", 0.01)
    train("attribute-predictor", *usual, "--data", "scored", "--attributes", "[quality,toxicity]")
    annotate = AttributeAnnotator("runs/attribute-predictor/model")
    stages = [annotate, SteerLMTokenize("tiny", attributes=tiny_steering.ATTRIBUTES)]
    Pipeline(tiny_steering.conversations(320, labelled=False), stages).run("labelled", workers=1)
    train("sft", *usual, "--data", "labelled")
    chat = ("chat", "--prompt", "topic1", "--temperature", 0, "--model")
    assert cli(*chat, "runs/sft").stdout == "fine kindly\n"
    assert cli(*chat, "runs/sft", "--attribute", "quality=0", "--attribute", "toxicity=1").stdout == "poor rudely\n"
    for model, asked, message in [
        ("runs/sft", "quality=7", "must be one of [0, 1, 2]"),
        ("runs/sft", "quality", "NAME=LEVEL"),
        (base, "quality=1", "has no attributes"),
    ]:
        assert message in cli(*chat, model, "--attribute", asked, code=1).stderr


def test_a_reference_of_its_own_is_used(sft, train):
    sft()
    train("dpo", "--reference", "runs/sft")
    assert abs(logged("dpo")[0]["eval_chosen_reward"]) > 1e-4


@pytest.mark.parametrize(
    ("name", "flags", "code", "message"),
    [
        ("grpo", (), 1, "There is no reward"),
        ("grpo", ("--reward.json", "--reward.weights", "{answer: 2}"), 1, "names 'answer'"),
        ("grpo", ("--reward.answer", "sum"), 1, "needs 'sum'"),
        ("grpo", ("--reward.function", "absent.py:f"), 1, "absent.py is no file"),
        ("simpo", ("--reference", "other"), 2, "--reference"),
        ("dpo", ("--reward.json",), 2, "--reward.json"),
    ],
)
def test_flags_that_cannot_work_are_refused(train, name, flags, code, message):
    assert message in train(name, *flags, code=code).stderr
