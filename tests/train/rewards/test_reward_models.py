import peft
import pytest
import torch
import transformers

from curate import sample
from curate.errors import InputError, SettingError
from curate_train import (
    LoftQConfig,
    LoraConfig,
    ModelRewardFunction,
    PeftModel,
    QLoraConfig,
    load_model,
    load_reward_model,
    save_model,
)
from tiny_alignment import STOP, pairs, prompts, trainer
from tiny_llms import disturbed, llm

CHAT = [{"role": "user", "content": "Is it raining?"}]


def classifier(kind="llama", **settings):
    config = llm(kind, **{"num_labels": 1, "initializer_range": 0.2} | settings).config
    config.is_decoder = False
    return transformers.AutoModelForSequenceClassification.from_config(config).eval()


def samples(count=6):
    return [{"prompt_ids": row["prompt_ids"], "completion_ids": row["chosen_ids"]} for row in pairs(count)]


@torch.no_grad()
def alone(model, rows, output=0):
    ids = [torch.tensor([row["prompt_ids"] + row["completion_ids"]]) for row in rows]
    return pytest.approx([model(input_ids=each).logits[0, output].item() for each in ids], abs=1e-5)


def values(reward, rows):
    return [score.value for score in reward._scores(rows)]


@pytest.mark.parametrize(
    ("kind", "padding"), [("llama", None), ("llama", STOP), ("gpt2", 0), ("bloom", None), ("bert", 0)]
)
def test_scores_are_those_of_the_models_own_forward_pass(kind, padding):
    model = classifier(kind, pad_token_id=padding)
    assert values(ModelRewardFunction(model), samples()) == alone(model, samples())


def test_one_of_several_outputs():
    model = classifier(num_labels=2)
    assert values(ModelRewardFunction(model, label="LABEL_1"), samples()) == alone(model, samples(), 1)
    with pytest.raises(SettingError, match="one of the model's outputs"):
        ModelRewardFunction(model)


def test_a_completion_that_is_too_long_for_the_model_has_no_reward():
    reward = ModelRewardFunction(classifier("gpt2"))
    long, short = reward._scores([{"prompt_ids": [1] * size, "completion_ids": [2]} for size in (128, 127)])
    assert "129 tokens, and the model 128 positions" in long.failure and short.value is not None


def test_a_conversation_is_read_through_the_models_own_template_and_stays_text():
    tokenizer = transformers.AutoTokenizer.from_pretrained(sample.TOKENIZER)
    model, seen = classifier(vocab_size=len(tokenizer)), []
    model.tokenizer = tokenizer
    ids = tokenizer.apply_chat_template([*CHAT, {"role": "assistant", "content": "No."}], return_dict=False)
    reward = ModelRewardFunction(model)
    assert [reward("No.", prompt=CHAT)] == alone(model, [{"prompt_ids": ids, "completion_ids": []}])
    model.model.embed_tokens.register_forward_hook(lambda _, given, __: seen.append(given[0][0].tolist()))
    reward(f"No.{tokenizer.eos_token}", prompt=CHAT)
    last = seen[-1][: len(seen[-1]) - next(n for n, token in enumerate(reversed(seen[-1])) if token)]
    assert last.count(tokenizer.eos_token_id) == ids.count(tokenizer.eos_token_id)


@pytest.mark.parametrize("adapted", [False, True])
def test_a_language_model_becomes_a_reward_model_that_transformers_and_peft_load(tmp_path, adapted):
    llm(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    model = load_model(tmp_path / "base", dtype=torch.float32)
    model = PeftModel(model, LoraConfig(target_modules="all-linear")) if adapted else model
    trainer("RewardModel", model).train(pairs(32))
    ours = values(ModelRewardFunction(model), samples())
    assert len(set(ours)) == 6
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    if adapted:
        model.save_adapters(tmp_path / "out")
        assert ours == alone(
            peft.PeftModel.from_pretrained(load(tmp_path / "base", num_labels=1), tmp_path / "out"), samples()
        )
        save_model(model.merge_and_unload(), tmp_path / "merged")
    else:
        save_model(model, tmp_path / "out")
    assert ours == alone(load(tmp_path / ("merged" if adapted else "out")), samples())
    assert ours == alone(load_reward_model(tmp_path / "out", dtype=torch.float32), samples())
    with pytest.raises(InputError, match="is no trained reward model"):
        load_reward_model(tmp_path / "base")


@pytest.mark.parametrize(
    ("config", "quantize", "tied"),
    [(LoftQConfig(r=2), None, True), (QLoraConfig(r=2), None, False), (LoraConfig(r=2), "nf4", False)],
    ids=["loftq", "qlora", "lora"],
)
def test_a_reward_model_on_a_quantised_base_loads_again(tmp_path, config, quantize, tied):
    llm(tie_word_embeddings=tied).save_pretrained(tmp_path / "base")
    model = PeftModel(load_model(tmp_path / "base", dtype=torch.float32, quantize=quantize), config)
    trainer("RewardModel", model).train(pairs(16))
    model.save_adapters(tmp_path / "out")
    loaded = load_reward_model((tmp_path / "out").rename(tmp_path / "moved"), dtype=torch.float32)
    ours = values(ModelRewardFunction(model), samples())
    assert len(set(ours)) == 6 and ours == alone(loaded, samples())


def test_a_quantised_encoder_that_scores_loads_again(tmp_path):
    classifier("bert", pad_token_id=0).save_pretrained(tmp_path / "base")
    model = PeftModel(
        load_reward_model(tmp_path / "base", dtype=torch.float32),
        QLoraConfig(target_modules=["query"], modules_to_save=["classifier"]),
    )
    disturbed(model).eval().save_adapters(tmp_path / "out")
    loaded = load_reward_model(tmp_path / "out", dtype=torch.float32)
    assert values(ModelRewardFunction(model), samples()) == alone(loaded, samples())


def test_a_policy_learns_from_a_trained_reward_model():
    judge = trainer("RewardModel", llm(seed=1), batch_size=16, learning_rate=0.004).train(pairs(480)).model
    policy = trainer(
        "GRPO", llm(), {"reward": ModelRewardFunction(judge)}, max_new_tokens=2, batch_size=16, group_size=8
    )
    run = policy.train(prompts(320), prompts(80, 1))
    assert run.evaluations[-1]["eval_reward"] > run.evaluations[0]["eval_reward"] + 0.5
    assert all(weight.requires_grad for weight in judge.parameters())
