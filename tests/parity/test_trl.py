"""The alignment trainers beside TRL's, from the outside: the same rows give the same losses and the same updates."""

import datasets
import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close

from tiny_alignment import STOP, Scripted, pairs, plain_descent, prompts, scripted, suits_key, unpaired
from tiny_llms import VOCAB, llm, weights

trl = pytest.importorskip("trl")
pytestmark = pytest.mark.filterwarnings("ignore")


def words(ids):
    return "".join(f"t{token} " for token in ids)


def tokenizer():
    inner = Tokenizer(models.WordLevel({f"t{token}": token for token in range(VOCAB)}, "t0"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="t0", eos_token=f"t{STOP}")


def as_text(rows):
    """TRL adds the stop token itself."""

    def column(name, value):
        if not name.endswith("_ids"):
            return name, value
        return name.removesuffix("_ids"), words(token for token in value if token != STOP)

    return datasets.Dataset.from_list([dict(column(*each) for each in row.items()) for row in rows])


def trained_by_trl(folder, kind, config, model, rows, settings, **keywords):
    usual = {
        "use_cpu": True,
        "bf16": False,
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "num_train_epochs": 1,
        "per_device_train_batch_size": 6,
        "gradient_checkpointing": False,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    arguments = config(str(folder), **usual | settings)
    theirs = kind(model, args=arguments, train_dataset=as_text(rows), processing_class=tokenizer(), **keywords)
    theirs.train()
    return [record for record in theirs.state.log_history if "loss" in record], weights(model)


def assert_same(run, theirs):
    assert len(run.history) > 1
    assert [record["loss"] for record in run.history] == pytest.approx([each["loss"] for each in theirs[0]], abs=2e-4)
    norms = [record["grad_norm"] for record in run.history]
    assert min(norms) > 0.01
    assert_close(weights(run.model), theirs[1], atol=2e-5 * max(1, *norms), rtol=0)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"loss_type": "ipo", "beta": 2.0}, {"loss_type": "ipo", "beta": 2.0}),
        ({"loss_type": "hinge", "beta": 0.5}, {"loss_type": "hinge", "beta": 0.5}),
    ],
)
def test_dpo(tmp_path, ours, theirs):
    rows = pairs(18)
    expected = trained_by_trl(tmp_path, trl.DPOTrainer, trl.DPOConfig, llm(), rows, theirs, ref_model=llm(seed=1))
    assert_same(plain_descent("DPO", llm(), {"reference": llm(seed=1)}, batch_size=6, **ours).train(rows), expected)


def test_kto(tmp_path):
    rows, theirs = unpaired(pairs(9)), {"desirable_weight": 1.5, "undesirable_weight": 0.7}
    expected = trained_by_trl(tmp_path, trl.KTOTrainer, trl.KTOConfig, llm(), rows, theirs, ref_model=llm(seed=1))
    rows = datasets.Dataset.from_list(rows).shuffle(seed=42)  # TRL does so, whatever its sampler.
    ours = {"desirability_weight": 1.5, "undesirability_weight": 0.7}
    run = plain_descent("KTO", llm(), {"reference": llm(seed=1)}, batch_size=6, **ours).train(rows)
    assert_same(run, expected)
    assert any(record["kl"] > 0 for record in run.history)


def test_orpo(tmp_path):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    expected = trained_by_trl(tmp_path, ORPOTrainer, ORPOConfig, llm(), pairs(18), {"beta": 0.3})
    assert_same(plain_descent("ORPO", llm(), batch_size=6, lambda_=0.3).train(pairs(18)), expected)


def test_simpo(tmp_path):
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    theirs = {"loss_type": "simpo", "cpo_alpha": 0.0, "beta": 2.5, "simpo_gamma": 1.4}
    expected = trained_by_trl(tmp_path, CPOTrainer, CPOConfig, llm(), pairs(18), theirs)
    assert_same(plain_descent("SimPO", llm(), batch_size=6).train(pairs(18)), expected)


def test_reward_model(tmp_path):
    def classifier():
        config = llm(pad_token_id=0, num_labels=1, initializer_range=0.15).config
        return transformers.AutoModelForSequenceClassification.from_config(config)

    settings = {"center_rewards_coefficient": 0.05}
    expected = trained_by_trl(tmp_path, trl.RewardTrainer, trl.RewardConfig, classifier(), pairs(18), settings)
    run = plain_descent("RewardModel", classifier(), batch_size=6, center_rewards_coeff=0.05).train(pairs(18))
    assert_same(run, expected)


_ASYMMETRIC = {"clip_epsilon_low": 0.05, "clip_epsilon_high": 0.1}


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("GRPO", {"clip_epsilon": 0.1, "kl_coeff": 0.2}, {"loss_type": "grpo", "epsilon": 0.1, "beta": 0.2}),
        ("DrGRPO", {"clip_epsilon": 0.01}, {"loss_type": "dr_grpo", "epsilon": 0.01, "scale_rewards": "none"}),
        (
            "DAPO",
            _ASYMMETRIC | {"dynamic_sampling": False, "overlong_penalty": 0, "mask_truncated": True},
            {"loss_type": "dapo", "epsilon": 0.05, "epsilon_high": 0.1, "mask_truncated_completions": True},
        ),
        (
            "GSPO",
            _ASYMMETRIC,
            {"loss_type": "grpo", "epsilon": 0.05, "epsilon_high": 0.1, "importance_sampling_level": "sequence"},
        ),
    ],
)
def test_the_grpo_family_over_two_passes_of_each_round(tmp_path, monkeypatch, name, ours, theirs):
    class Theirs(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [scripted(prompt, 4)[place % 4] for place, prompt in enumerate(prompt_ids)], None, None

    def reward(completion_ids, key, **_):
        return list(map(suits_key, completion_ids, key))

    # TRL would load its reference by the model's name.
    monkeypatch.setattr(trl.trainer.grpo_trainer, "create_model_from_path", lambda *_, **__: llm())
    rows, shared = prompts(6), {"num_iterations": 2, "temperature": 0.7}
    usual = {"num_generations": 4, "per_device_train_batch_size": 12, "max_completion_length": 5, "beta": 0.0}
    usual |= {"shuffle_dataset": False, "use_bias_correction_kl": False}
    expected = trained_by_trl(
        tmp_path, Theirs, trl.GRPOConfig, llm(), rows, usual | shared | theirs, reward_funcs=reward
    )
    run = plain_descent(name, llm(), {"rollouts": Scripted()}, batch_size=3, **shared | ours).train(rows)
    assert_same(run, expected)
    assert run.history[1]["clip_share"] > 0
    assert run.history[0]["entropy"] == pytest.approx(expected[0][0]["entropy"], rel=1e-3)
