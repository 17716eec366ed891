"""Sampling, and the rounds that it feeds."""

import logging

import pytest
import torch

from curate.errors import CurateError
from curate_train import CachedRollouts, Completion, RolloutPrompt, Sampling
from tiny_alignment import STOP, Scripted, plain_descent, prompts, scripted, suits_key, trainer
from tiny_llms import VOCAB, assert_identical, llm, logits_alone, weights, with_lora

ASKED = [RolloutPrompt(row["prompt_ids"], seed) for seed, row in enumerate(prompts(4))]
STOPS = tuple(range(50, VOCAB))


def sample(model, asked=ASKED, **settings):
    return CachedRollouts().generate(model.eval(), asked, Sampling(**{"max_new_tokens": 8} | settings))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma2", "lfm2"])
def test_at_a_low_temperature_it_is_greedy_decoding_with_no_cache(kind):
    model = with_lora(llm(kind))
    for prompt, group in zip(ASKED, sample(model, group_size=2, temperature=1e-5, stop_ids=STOPS), strict=True):
        ids = []
        while len(ids) < 8 and not (ids and ids[-1] in STOPS):
            ids.append(int(logits_alone(model, [*prompt.ids, *ids])[-1].argmax()))
        assert group == [Completion(ids, ids[-1] not in STOPS)] * 2


@pytest.mark.parametrize("top_p", [1.0, 0.5])
def test_tokens_come_as_often_as_the_model_says(top_p):
    model = llm()
    group = sample(model, ASKED[:1], group_size=20_000, max_new_tokens=1, temperature=0.6, top_p=top_p)[0]
    shares = torch.tensor([each.ids[0] for each in group]).bincount(minlength=VOCAB) / len(group)
    odds = (logits_alone(model, ASKED[0].ids)[-1].detach() / 0.6).softmax(0)
    odds *= torch.tensor([odds[odds > own].sum() < top_p for own in odds])
    assert (shares - odds / odds.sum()).abs().max() < 0.01 and not shares[odds == 0].any()


def test_a_group_depends_on_its_seed_and_not_on_the_other_prompts():
    model, settings = llm(), {"group_size": 3, "stop_ids": STOPS}
    together = sample(model, **settings)
    assert together == [sample(model, [prompt], **settings)[0] for prompt in ASKED]
    assert together[0] != sample(model, [RolloutPrompt(ASKED[0].ids, 99)], **settings)[0]


def test_a_prompt_is_computed_once_and_a_row_that_has_stopped_never_again():
    model, shapes = llm(), []
    model.model.embed_tokens.register_forward_hook(lambda _, given, __: shapes.append(tuple(given[0].shape)))
    lengths = [len(each.ids) for group in sample(model, group_size=5, stop_ids=STOPS) for each in group]
    assert shapes[0][0] == len(ASKED) and len(set(lengths)) > 3
    assert shapes[1:] == [(sum(length > place for length in lengths), 1) for place in range(1, max(lengths))]


def test_failed_rewards_are_counted_and_left_out(caplog):
    def fragile(completion_ids, key):
        return 1 / 0 if key == 0 else None if completion_ids[0] % 3 == 0 else suits_key(completion_ids, key)

    rows = prompts(8)
    with caplog.at_level(logging.WARNING, "curate"):
        record = trainer("GRPO", llm(), {"reward": fragile, "rollouts": Scripted()}).train(rows).history[0]
    kept = [(ids, row["key"]) for row in rows for ids in scripted(row["prompt_ids"], 4) if row["key"] and ids[0] % 3]
    assert record["failed_rewards"] == 32 - len(kept) and record["tokens"] == sum(len(ids) for ids, _ in kept)
    assert record["reward"] == pytest.approx(sum(suits_key(*each) for each in kept) / len(kept))
    assert record["grad_norm"] > 0 and "fragile raised ZeroDivisionError" in caplog.text


def test_a_reward_that_always_fails_ends_the_run_with_its_error():
    with pytest.raises(CurateError, match=r"No completion got a reward in 3 rounds.*KeyError"):
        trainer("GRPO", llm(), {"reward": lambda key: {}[key]}, max_steps=9, max_skipped_steps=2).train(prompts(8))


def test_equal_rewards_change_nothing():
    model = llm()
    run = plain_descent("GRPO", model, {"reward": lambda: 0.1}, max_steps=2).train(prompts(8))
    assert_identical(weights(model), weights(llm()))
    assert run.history[-1]["flat_group_share"] == 1


def test_dynamic_sampling_refills_the_round_with_groups_that_differ():
    asked = []

    class Watched(CachedRollouts):
        def generate(self, model, prompts, sampling):
            asked.append(sampling.temperature)
            return super().generate(model, prompts, sampling)

    def first_round(**settings):
        asked.clear()
        keywords = {"reward": lambda completion_ids, key: sum(completion_ids) * (key < 2), "rollouts": Watched()}
        return trainer("DAPO", llm(), keywords, max_steps=1, stop_ids=[], **settings).train(prompts(64)).history[0]

    record = first_round(dynamic_sampling_temp=0.7, max_refills=9)
    assert record["flat_group_share"] > 0 and record["groups"] == 8 and record["tokens"] == 8 * 4 * 5
    assert asked == [1.0] + [0.7] * record["refills"] and 0 < record["refills"] < 9
    assert first_round(max_refills=0)["groups"] == 8 * (1 - record["flat_group_share"])


def test_the_overlong_penalty_is_a_reward_that_falls_over_the_last_tokens():
    def with_penalty(completion_ids, key):
        return suits_key(completion_ids, key) - 0.6 * {4: 0.5, 5: 1}.get(len(completion_ids), 0)

    models = []
    for keywords, penalty in (({}, 0.6), ({"reward": with_penalty}, 0)):
        settings = {"dynamic_sampling": False, "overlong_share": 0.4, "overlong_penalty": penalty}
        models.append(
            plain_descent("DAPO", llm(), keywords | {"rollouts": Scripted()}, **settings).train(prompts(8)).model
        )
    torch.testing.assert_close(*map(weights, models))


def test_a_record_tells_what_was_sampled():
    keywords = {"reward": [(suits_key, 2), lambda truncated: truncated], "rollouts": Scripted()}
    record = trainer("GRPO", llm(), keywords, shuffle=False).train(prompts(8)).history[0]
    written = [ids for row in prompts(8) for ids in scripted(row["prompt_ids"], 4)]
    assert record["completion_length"] == sum(map(len, written)) / 32
    assert record["reward/lambda"] == record["truncated_share"] == sum(ids[-1] != STOP for ids in written) / 32
    assert record["reward"] == pytest.approx(2 * record["reward/suits_key"] + record["reward/lambda"])
    assert record["examples"][0]["completion"] == written[0]
    assert (record["kl"], record["ratio"], record["clip_share"]) == (pytest.approx(0, abs=1e-9), 1, 0)


class Short(Scripted):
    def generate(self, *arguments):
        return [group[1:] for group in super().generate(*arguments)]


@pytest.mark.parametrize(
    ("rows", "keywords", "message"),
    [
        (prompts(4), {"reward": lambda answer: 1}, "needs 'answer', and there are only: prompt_ids, key"),
        ([{"text": "a", "key": 0}], {}, "has no prompt_ids"),
        ([{"prompt_ids": [1] * 2045, "key": 0}], {}, ":1: this prompt has 2,045 tokens"),
        ([{"prompt_ids": [1], "key": 0}, {"prompt_ids": [VOCAB], "key": 0}], {}, ":2: the token id 64"),
        ([{"prompt_ids": [1], "key": 0, "truncated": 1}], {}, "a name that the rollouts need"),
        (prompts(4), {"rollouts": Short()}, "Short must give 4 completions"),
    ],
)
def test_what_cannot_be_rolled_out_is_named(rows, keywords, message):
    with pytest.raises(CurateError, match=message):
        trainer("GRPO", llm(), keywords).train(rows)


@pytest.mark.parametrize(("every", "expected"), [(2, [1, 3]), (None, [])])
def test_examples_come_every_so_many_rounds(every, expected):
    history = trainer("GRPO", llm(), examples_every_n_rounds=every, batch_size=2, max_steps=4).train(prompts(8)).history
    assert [record["step"] for record in history if "examples" in record] == expected
