"""Preferences and rewards that a tiny model can learn only by reading the prompt, and trainers for them."""

import random

import torch

import curate_train
from curate_train import Completion
from tiny_llms import VOCAB, logits_alone

KEYS, STOP = 4, VOCAB - 1
PREFERENCE = ["DPO", "KTO", "ORPO", "SimPO", "RewardModel"]
ONLINE = ["GRPO", "DrGRPO", "DAPO", "GSPO", "PPO"]


def prompts(count, seed=0):
    """A prompt ends with its key, plus 1."""
    rng = random.Random(seed)
    return [
        {"prompt_ids": [*rng.choices(range(8, 32), k=rng.randint(1, 10)), 1 + n % KEYS], "key": n % KEYS}
        for n in range(count)
    ]


def suits_key(completion_ids, key):
    """By chance it is a quarter."""
    return sum(token % KEYS == key for token in completion_ids) / len(completion_ids)


def pairs(count, seed=0, shuffled=False):
    """The chosen reply suits the key. Every reply is as often chosen as rejected."""
    rng, rows = random.Random(seed), []
    for row in prompts(count, seed):
        keys = [row["key"], (row["key"] + rng.randrange(1, KEYS)) % KEYS]
        if shuffled:
            # Not just swapped: the fitting reply would still be the most often chosen, which ORPO imitates.
            keys = rng.sample(range(KEYS), 2)
        chosen, rejected = ([32 + key] * rng.randint(1, 3) + [STOP] for key in keys)
        rows.append({"prompt_ids": row["prompt_ids"], "chosen_ids": chosen, "rejected_ids": rejected})
    return rows


def unpaired(rows):
    return [
        {"prompt_ids": row["prompt_ids"], "completion_ids": row[side], "label": side == "chosen_ids"}
        for row in rows
        for side in ("chosen_ids", "rejected_ids")
    ]


def rows_for(name, count, seed=0):
    return (
        prompts(count, seed)
        if name in ONLINE
        else unpaired(pairs(count // 2, seed))
        if name == "KTO"
        else pairs(count, seed)
    )


def trainer(name, model, keywords=None, **settings):
    """Quiet, and the same on every machine."""
    usual = {"device": "cpu", "precision": "fp32", "progress": False, "learning_rate": 0.01, "lr_schedule": "constant"}
    keywords = dict(keywords or {})
    if name in ONLINE:
        usual |= {"max_new_tokens": 5, "stop_ids": [STOP]} | ({} if name == "PPO" else {"group_size": 4})
        keywords.setdefault("reward", suits_key)
    config = getattr(curate_train, f"{name}Config")(**usual | settings)
    return getattr(curate_train, f"{name}Trainer")(model, config, **keywords)


def plain_descent(name, model, keywords=None, **settings):
    """Each step subtracts a tenth of the gradient, so the weights show it."""
    keywords = {"optimizer": torch.optim.SGD, **(keywords or {})}
    return trainer(name, model, keywords, **{"learning_rate": 0.1, "max_grad_norm": None, "shuffle": False} | settings)


def reply_logprobs(model, prompt, reply, temperature=1.0):
    """By the model's own forward pass."""
    logits = logits_alone(model, [*prompt, *reply])[len(prompt) - 1 : -1] / temperature
    return logits.log_softmax(-1)[range(len(reply)), reply]


def scripted(prompt, count, limit=5):
    """Completions that depend on the prompt alone."""
    rng = random.Random(str(list(prompt)))
    drawn = [rng.choices(range(1, STOP), k=rng.randint(1, limit)) for _ in range(count)]
    return [[*ids, STOP][:limit] for ids in drawn]


class Scripted:
    """Stands where an inference server would."""

    def generate(self, model, prompts, sampling):
        groups = [scripted(prompt.ids, sampling.group_size, sampling.max_new_tokens) for prompt in prompts]
        return [[Completion(ids, ids[-1] != STOP) for ids in group] for group in groups]
