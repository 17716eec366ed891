from dataclasses import replace

import pytest

from curate.errors import SettingError
from curate_train import DPOConfig, GRPOConfig, PPOConfig, RLAlignmentConfig, RLAlignmentPipeline, TrainerType
from tiny_alignment import STOP, pairs, prompts, suits_key, trainer
from tiny_llms import assert_identical, llm, weights

pytestmark = pytest.mark.usefixtures("no_reports")
QUIET = {"device": "cpu", "precision": "fp32", "progress": False, "learning_rate": 0.01, "lr_schedule": "constant"}


def test_it_runs_and_resumes_as_the_trainer_that_it_names(tmp_path):
    inner = GRPOConfig(group_size=4, max_new_tokens=5, stop_ids=[STOP], num_iterations=2, seed=3, **QUIET)
    config = RLAlignmentConfig(
        trainer=TrainerType.GRPO,
        grpo_config=inner,
        reward_function=suits_key,
        rollout_batch_size=12,
        num_rl_steps=3,
        kl_coeff=0.5,
        checkpoint_dir=tmp_path,
    )
    RLAlignmentPipeline(llm(), config).train(prompts(30))
    run = RLAlignmentPipeline(llm(), replace(config, num_rl_steps=5)).train(prompts(30))
    settings = {"batch_size": 6, "gradient_accumulation_steps": 2, "num_iterations": 2, "seed": 3, "kl_coeff": 0.5}
    assert_identical(
        weights(run.model), weights(trainer("GRPO", llm(), max_steps=5, **settings).train(prompts(30)).model)
    )
    assert run.resumed_from.name == "step-00000003"


def test_a_preference_trainer_needs_no_reward():
    config = RLAlignmentConfig(trainer="dpo", dpo_config=DPOConfig(beta=0.3), **QUIET)
    ours, theirs = RLAlignmentPipeline(llm(), config), trainer("DPO", llm(), beta=0.3)
    assert_identical(*(weights(each.train(pairs(16)).model) for each in (ours, theirs)))


def test_what_is_given_wins_even_where_it_is_the_default():
    inner = GRPOConfig(batch_size=2, seed=5)
    config = RLAlignmentPipeline(
        llm(), RLAlignmentConfig(grpo_config=inner, batch_size=8), reward=suits_key
    ).trainer.config
    assert (config.batch_size, config.seed, config.best_metric) == (8, 5, "eval_reward")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "grpo needs reward="),
        ({"ppo_config": PPOConfig()}, "ppo_config has no effect with trainer='grpo'"),
        ({"trainer": "dapo", "grpo_config": GRPOConfig()}, "takes a DAPOConfig as grpo_config"),
        ({"trainer": "orpo", "reward_function": suits_key}, "reward_function must be None with orpo"),
        ({"num_rl_steps": 2, "max_steps": 3}, "left out when max_steps is given"),
    ],
)
def test_settings_that_do_not_go_together(settings, message):
    with pytest.raises(SettingError, match=message):
        RLAlignmentPipeline(llm(), RLAlignmentConfig(**settings))
