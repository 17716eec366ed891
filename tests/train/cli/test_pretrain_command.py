import json
from pathlib import Path

import pytest

from curate import Pipeline, SequencePacker, StratifiedSplitter, Tokenize, read, sample
from curate_train import ContinuedPretrainingWorkflow, SFTConfig, load_model
from curate_train.reporting import plot


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    folder, split = tmp_path_factory.mktemp("web"), StratifiedSplitter(train=0.9, validation=0.1, test=0)
    Pipeline(read(sample.WEB), [split, Tokenize(sample.TOKENIZER), SequencePacker(max_length=128)]).run(
        folder, workers=1
    )
    return folder


@pytest.fixture
def pretrain(cli, base, packs, web, monkeypatch):
    monkeypatch.setattr(plot, "plot_curves", lambda *_: None)
    usual = ("--batch-size", 2, "--max-steps", 4, "--max-eval-batches", 1, "--precision", "fp32", "--dtype", "fp32")
    data = ("--data", packs, "--general-data", web)
    return lambda *flags, code=0: cli("pretrain", "--model", base, *data, *usual, *flags, code=code)


def logged(out="runs/pretrain"):
    return list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))


def test_the_command_trains_as_python_does_and_tells_of_both_losses_and_the_mix(pretrain, cli, base, packs, web):
    said = " ".join(pretrain("--method", "full", "--domain-mix-ratio", 0.6).stdout.split())
    config = SFTConfig(batch_size=2, max_steps=4, max_eval_batches=1, precision="fp32", progress=False)
    data = {"domain_iterator": packs, "general_iterator": web, "domain_mix_ratio": 0.6}
    run = ContinuedPretrainingWorkflow(load_model(base), config, **data).run()
    for name in ("domain", "general"):
        before, after = (run.evaluations[place][f"eval_loss_{name}"] for place in (0, -1))
        assert [logged()[place][f"eval_loss_{name}"] for place in (0, -1)] == [before, after]
        assert f"Held-out loss on the {name} data: {before:.4f} at step 0, {after:.4f} at step 4." in said
    domain, total = (sum(record[name] for record in run.history) for name in ("tokens_domain", "tokens"))
    assert f"Tokens: {domain:,} of the domain ({domain / total:.1%}) and {total - domain:,} general" in said
    assert "continues from" in cli("pretrain", "--config", "runs/pretrain/settings.yaml", "--max-steps", 5).stderr


def test_an_adapter_trains_without_the_general_evaluation(pretrain):
    pretrain("--evaluate-general", "false", "--adapter.r", 2)
    assert "eval_loss_domain" in logged()[-1] and "eval_loss_general" not in logged()[-1]
    assert load_model("runs/pretrain/adapter").peft_config["default"].r == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--general-eval-data", "missing"), "missing does not exist"),
        (("--general-eval-data", ".", "--evaluate-general", "false"), "evaluate_general must be true"),
        (("--domain-mix-ratio", 70), "domain_mix_ratio must be a number from 0 to 1"),
    ],
)
def test_mistakes(pretrain, flags, message):
    assert message in pretrain(*flags, code=1).stderr
