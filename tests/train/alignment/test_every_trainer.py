"""What holds for each alignment trainer."""

import random

import pytest
import torch
from torch.testing import assert_close

from curate.errors import SettingError
from tiny_alignment import (
    ONLINE,
    PREFERENCE,
    Scripted,
    pairs,
    plain_descent,
    prompts,
    reply_logprobs,
    rows_for,
    suits_key,
    trainer,
    unpaired,
)
from tiny_llms import StopAt, assert_identical, disturbed, llm, trainable, weights, with_lora

pytestmark = pytest.mark.usefixtures("no_reports")
EVERY = [*PREFERENCE, *ONLINE]
# Several updates for each round, so that the old policy, the clips and a resume within a round come into play.
REUSE = {name: {"num_iterations": 2} for name in ONLINE} | {"PPO": {"ppo_epochs": 2, "mini_batch_size": 4}}


def held_out_accuracy(model):
    """By plain forward passes. A language model is judged on first tokens, so that lengths do not count."""
    rows = pairs(60, seed=1)
    if hasattr(model, "score"):

        def score(prompt, reply):
            return model(torch.tensor([prompt + reply])).logits.item()
    else:

        def score(prompt, reply):
            return reply_logprobs(model, prompt, reply[:1]).item()

    right = [
        score(row["prompt_ids"], row["chosen_ids"]) > score(row["prompt_ids"], row["rejected_ids"]) for row in rows
    ]
    return sum(right) / len(rows)


@pytest.mark.parametrize("name", PREFERENCE)
def test_preferences_are_learnt_and_shuffled_ones_are_not(name):
    found = {}
    for shuffled in (False, True):
        rows = pairs(640, shuffled=shuffled)
        run = trainer(name, llm(), batch_size=32 if name == "KTO" else 16, learning_rate=0.004)
        run.train(unpaired(rows) if name == "KTO" else rows)
        found[shuffled] = held_out_accuracy(run.model)
    assert found[False] > 0.9 and found[True] < 0.75, found


@pytest.mark.parametrize("name", ONLINE)
def test_the_reward_rises_and_with_shuffled_keys_it_does_not(name):
    settings = {"batch_size": 32, "ppo_epochs": 2, "mini_batch_size": None} if name == "PPO" else {"batch_size": 12}
    if name == "DAPO":
        settings["overlong_penalty"] = 0  # Every completion is at the limit here.
    found = {}
    for shuffled in (False, True):
        rows = prompts(settings["batch_size"] * 32)
        if shuffled:
            rng = random.Random(0)
            rows = [row | {"key": rng.randrange(4)} for row in rows]
        run = trainer(name, llm(), max_new_tokens=2, **settings).train(rows, prompts(120, seed=1))
        found[shuffled] = [figures["eval_reward"] for figures in run.evaluations]
    assert found[False][0] < 0.35 and found[False][-1] > 0.6 and found[True][-1] < 0.4, found


@pytest.mark.parametrize("name", EVERY)
def test_one_batch_of_eight_equals_eight_of_one(name):
    runs = []
    for size in (8, 1):
        settings = {"batch_size": size, "gradient_accumulation_steps": 8 // size} | REUSE.get(name, {})
        runs.append(plain_descent(name, llm(), **settings).train(rows_for(name, 22)))
    assert_close(*(weights(run.model) for run in runs), atol=2e-5, rtol=0)
    assert_close(*([record["loss"] for record in run.history] for run in runs), atol=1e-4, rtol=1e-4)
    assert all(record["grad_norm"] > 0.01 for record in runs[0].history)


@pytest.mark.parametrize("name", EVERY)
def test_a_run_that_is_stopped_twice_ends_as_an_unbroken_one(name, tmp_path):
    def run(folder, stop=None):
        model = llm() if name in ("DPO", "PPO", "RewardModel") else with_lora(llm())
        settings = {"batch_size": 5, "max_steps": 7, "checkpoint_dir": tmp_path / folder} | REUSE.get(name, {})
        result = trainer(name, model, {"callbacks": [StopAt(stop)]}, **settings).train(rows_for(name, 12))
        return weights(result.model), [{k: v for k, v in each.items() if "second" not in k} for each in result.history]

    assert [len(run("broken", stop)[1]) for stop in (1, 4)] == [1, 4]
    resumed, unbroken = run("broken"), run("unbroken")
    assert_identical(resumed[0], unbroken[0])
    assert resumed[1] == unbroken[1]


@pytest.mark.parametrize("name", ["DPO", "KTO", "GRPO", "PPO"])
def test_the_default_reference_is_the_starting_policy_with_its_adapter(name):
    runs = []
    for keywords in ({}, {"reference": with_lora(llm())}):
        model = with_lora(llm(attention_dropout=0.3), lora_dropout=0.3)
        runs.append(plain_descent(name, model, keywords, batch_size=4).train(rows_for(name, 12)))
    assert_close(*(trainable(run.model) for run in runs), atol=1e-5, rtol=0)
    drift = [
        record["margin" if name == "DPO" else "chosen_reward" if name == "KTO" else "kl"] for record in runs[0].history
    ]
    assert abs(drift[0]) < 1e-6 < abs(drift[-1])


@pytest.mark.parametrize("name", EVERY)
def test_bf16_and_gradient_checkpointing_give_nearly_the_first_step_of_fp32(name):
    def first_step(**settings):
        keywords = {"rollouts": Scripted()} if name in ONLINE else {}
        run = trainer(name, with_lora(llm()), keywords, max_steps=1, **settings)
        disturbed(run.model)
        return run.train(rows_for(name, 8)).history[0]["grad_norm"]

    plain = first_step()
    assert first_step(gradient_checkpointing=True) == pytest.approx(plain, rel=1e-4)
    assert first_step(precision="bf16") == pytest.approx(plain, rel=0.1)


def test_a_checkpoint_is_refused_under_another_reward(tmp_path):
    trainer("GRPO", llm(), max_steps=1, checkpoint_dir=tmp_path).train(prompts(8))
    other = trainer("GRPO", llm(), {"reward": [(suits_key, -1)]}, max_steps=2, checkpoint_dir=tmp_path)
    with pytest.raises(SettingError, match=r"of another run: the reward .* was 'suits_key"):
        other.train(prompts(8))


def test_a_reference_that_would_train_too_is_refused():
    base = llm()
    with pytest.raises(SettingError, match="shares weights with the model that trains"):
        trainer("DPO", with_lora(base), {"reference": base})
    with pytest.raises(SettingError, match="another vocabulary"):
        trainer("DPO", llm(), {"reference": llm(vocab_size=70)})
