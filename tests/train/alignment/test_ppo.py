"""TRL has no PPO, so the reference is a plain one, a completion at a time."""

import pytest
import torch
from torch.testing import assert_close

from curate.errors import SettingError
from curate_train import RewardModelTrainer
from tiny_alignment import Scripted, plain_descent, prompts, scripted, suits_key, trainer
from tiny_llms import llm, weights

TEMPERATURE, KL, GAMMA, LAMBDA, CLIP, VALUE_CLIP, VALUE, ENTROPY = 0.8, 0.3, 0.9, 0.7, 0.02, 0.05, 0.4, 0.2


def look(model, head, body, row):
    prompt, reply = row["prompt_ids"], scripted(row["prompt_ids"], 1)[0]
    ids, places = torch.tensor([prompt + reply]), slice(len(prompt) - 1, -1)
    choice = torch.distributions.Categorical(logits=model(ids).logits[0, places] / TEMPERATURE)
    values = head(body.model(ids).last_hidden_state[0, places])[:, 0]
    return choice.log_prob(torch.tensor(reply)), choice.entropy(), values, suits_key(reply, row["key"])


def plain_ppo(model, head, body, rows, epochs):
    old, advantages = [], []
    with torch.no_grad():
        for row in rows:
            logprobs, _, values, reward = look(model, head, body, row)
            rewards = -KL * (logprobs - look(llm(seed=1), head, body, row)[0])
            rewards[-1] += reward
            own, ahead = [], 0
            for t in reversed(range(len(values))):
                ahead = rewards[t] + GAMMA * [*values, 0][t + 1] - values[t] + GAMMA * LAMBDA * ahead
                own.insert(0, ahead)
            advantages += own
            old.append(torch.stack([logprobs, values]))
    advantages, (old_logprobs, old_values) = torch.stack(advantages), torch.cat(old, 1)
    returns, advantages = advantages + old_values, (advantages - advantages.mean()) / (advantages.std() + 1e-4)
    optimizer, losses = torch.optim.SGD(torch.nn.ModuleList([model, head, body]).parameters(), 0.1), []
    for _ in range(epochs):
        logprobs, entropies, values = map(
            torch.cat, zip(*(look(model, head, body, row)[:3] for row in rows), strict=True)
        )
        ratios = (logprobs - old_logprobs).exp()
        policy = -torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
        near = old_values + (values - old_values).clamp(-VALUE_CLIP, VALUE_CLIP)
        loss = (
            policy + VALUE * torch.maximum((values - returns) ** 2, (near - returns) ** 2) / 2 - ENTROPY * entropies
        ).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def value_model():
    model = RewardModelTrainer(llm(seed=2)).model
    torch.nn.init.normal_(model.score.weight, std=0.1)
    return model


@pytest.mark.parametrize("has_value_model", [False, True])
def test_three_epochs_equal_plain_ppo(has_value_model):
    settings = {"temperature": TEMPERATURE, "kl_coeff": KL, "gamma": GAMMA, "gae_lambda": LAMBDA, "clip_epsilon": CLIP}
    settings |= {"value_clip_epsilon": VALUE_CLIP, "value_coeff": VALUE, "entropy_coeff": ENTROPY, "ppo_epochs": 3}
    keywords = {"rollouts": Scripted(), "reference": llm(seed=1)} | (
        {"value_model": value_model()} if has_value_model else {}
    )
    ours = plain_descent("PPO", llm(), keywords, **settings)
    history = ours.train(prompts(8)).history

    model = llm()
    if has_value_model:
        body = value_model()
        head = body.score
    else:
        body, head = model, torch.nn.Linear(32, 1)
        head.load_state_dict({"weight": torch.zeros(1, 32), "bias": torch.zeros(1)})
    assert [record["loss"] for record in history] == pytest.approx(
        plain_ppo(model, head, body, prompts(8), 3), abs=1e-5
    )
    assert_close(weights(ours.model), weights(model), atol=1e-5, rtol=0)
    assert_close(weights(ours.critic.head), weights(head), atol=1e-5, rtol=0)
    assert history[-1]["clip_share"] > 0 and history[-1]["value_clip_share"] > 0


def test_mini_batches_go_through_each_completion_once_an_epoch():
    run = trainer("PPO", llm(), {"rollouts": Scripted()}, batch_size=10, mini_batch_size=4, ppo_epochs=2).train(
        prompts(10)
    )
    tokens = sum(len(scripted(row["prompt_ids"], 1)[0]) for row in prompts(10))
    assert [sum(record["tokens"] for record in run.history[at : at + 3]) for at in (0, 3)] == [tokens] * 2
    assert len(run.history) == 6


def test_the_policy_cannot_be_its_own_value_model():
    model = llm()
    with pytest.raises(SettingError, match="value model shares weights"):
        trainer("PPO", model, {"value_model": model})
