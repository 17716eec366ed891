import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from curate.errors import SettingError
from curate_train import (
    Callback,
    Completion,
    LoftQConfig,
    PeftModel,
    QLoraConfig,
    RLAlignmentConfig,
    RLAlignmentPipeline,
    VlmGRPOConfig,
    load_model,
    save_model,
)
from tiny_llms import StopAt, assert_identical, gradients, llm, trainable, weights, with_lora
from tiny_vlms import (
    SPECIAL,
    WORDS,
    names_colour,
    picture,
    plain_descent,
    plain_inputs,
    plain_logprobs,
    questions,
    trainer,
    varied,
    vlm,
)

pytestmark = pytest.mark.usefixtures("no_reports")
TEXT_LAYERS = r".*(text|language)_model.*_proj"
ADAPTERS = {"whole": None, "all-linear": "all-linear", "text": TEXT_LAYERS}


def adapted(model, part):
    return with_lora(model, target_modules=ADAPTERS[part]) if ADAPTERS[part] else model


def mixed_rows():
    """The first two differ only in their images."""
    return [
        {"prompt": "<image>what colour is this", "images": [picture("red")]},
        {"prompt": "<image>what colour is this", "images": [picture("blue")]},
        {"prompt": "what is red", "images": []},
        {"prompt": "is <image> and <image> this", "images": [picture("green", size=(30, 12)), picture("red")]},
    ]


class Scripted:
    """Stands where an inference server would."""

    def __init__(self):
        self.asked = []

    def generate(self, model, prompts, sampling):
        rng, words = random.Random(0), range(len(SPECIAL), len(SPECIAL + WORDS))
        groups = [[rng.choices(words, k=rng.randint(1, 4)) for _ in range(sampling.group_size)] for _ in prompts]
        self.asked += zip(prompts, groups, strict=True)
        return [[Completion(ids, True) for ids in group] for group in groups]


@pytest.mark.parametrize(
    ("kind", "part", "settings"),
    [
        ("idefics3", "whole", {}),
        ("idefics3", "all-linear", {"image_splitting": True, "gradient_checkpointing": True}),
        ("idefics3", "text", {}),
        ("idefics3", "text", {"pass_tokens": 6}),
        ("llava", "whole", {}),
    ],
)
def test_a_step_is_that_of_the_models_own_forward_pass(kind, part, settings):
    model, twin, reference = adapted(vlm(kind), part), adapted(vlm(kind), part), vlm(kind, seed=1)
    rollouts, rows = Scripted(), mixed_rows()
    keywords = {"rollouts": rollouts, "reference": reference}
    (record,) = plain_descent(model, keywords, kl_coeff=0.3, **settings).train(rows).history
    losses, kls = [], []
    for row, (prompt, group) in zip(rows, rollouts.asked, strict=True):
        inputs, rewards = plain_inputs(model.processor, row), 0.5 * np.array(list(map(varied, group)))
        assert (prompt.ids, list(prompt.images)) == (inputs["input_ids"][0].tolist(), row["images"])
        for reply, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4), strict=True):
            own = plain_logprobs(twin, inputs, reply)
            gap = plain_logprobs(reference, inputs, reply).detach() - own
            kls.append(gap.exp() - gap - 1)
            losses.append((0.3 * kls[-1] - advantage * (own - own.detach()).exp()).mean())
    loss = torch.stack(losses).mean()
    assert (record["loss"], record["kl"]) == pytest.approx((loss.item(), torch.cat(kls).mean().item()), rel=1e-4)
    taken = {name: 10 * (weight - trainable(model)[name]) for name, weight in trainable(twin).items()}
    assert_close(taken, gradients(twin, loss), atol=2e-5, rtol=1e-3)
    assert any(each.abs().max() > 1e-3 for name, each in taken.items() if "vision" in name) == (part != "text")


@pytest.mark.parametrize("kind", ["idefics3", "llava"])
def test_sampling_sees_what_generate_sees(kind):
    model, rows, written = vlm(kind), mixed_rows(), []
    keywords = {"reward": lambda completion_ids: written.append(completion_ids) or 0}
    trainer(model, keywords, top_p=1e-6, group_size=2, stop_ids=[]).evaluate(rows)
    greedy = {"do_sample": False, "max_new_tokens": 4, "eos_token_id": None}
    expected = [model.eval().generate(**plain_inputs(model.processor, row), **greedy)[0, -4:].tolist() for row in rows]
    assert written[::2] == expected and expected[0] != expected[1]


def test_an_image_token_that_the_policy_writes_is_an_ordinary_token():
    class Babbling:
        def generate(self, model, prompts, sampling):
            return [[Completion([SPECIAL.index("<image>"), last], True) for last in range(4)] for _ in prompts]

    assert trainer(vlm(), {"rollouts": Babbling()}).train(mixed_rows()).history[0]["grad_norm"] > 0


def test_colours_are_learnt_and_with_shuffled_images_they_are_not():
    found = {}
    for shuffled in (False, True):
        model = with_lora(vlm(), target_modules=TEXT_LAYERS, r=8)
        run = trainer(model, {"reward": names_colour}, max_new_tokens=1, group_size=16, kl_coeff=0, learning_rate=0.005)
        run = run.train(questions(320, shuffled=shuffled), questions(24, seed=1))
        found[shuffled] = [figures["eval_reward/image"] for figures in run.evaluations]
    assert found[False][0] < 0.15 and found[False][-1] > 0.6 and found[True][-1] < 0.35, found


@pytest.mark.parametrize(("part", "encodings"), [("text", 1), ("whole", 3)])
def test_a_group_shares_its_image_and_its_prompt(part, encodings):
    """An encoder that trains runs for sampling, for the reference and for the loss, and a frozen one once."""
    model, images, tokens = adapted(vlm(), part), [], []

    class Count(Callback):
        def on_train_begin(self, run):
            model.model.vision_model.register_forward_hook(lambda _, __, output: images.append(len(output[0])))
            model.get_input_embeddings().register_forward_hook(lambda _, ids, __: tokens.append(ids[0].numel()))

    rows = [row | {"prompt": row["prompt"] + " and this" * 20} for row in questions(3)]
    trainer(model, {"callbacks": [Count()]}, group_size=8, max_new_tokens=1, pass_tokens=100).train(rows)
    assert sum(images) == 3 * encodings
    # Three forward passes over 3 prompts of 54 tokens and 8 replies, rounded up to 32. Unshared it would be 3,900.
    assert sum(tokens) <= 3 * 3 * 64


@pytest.mark.parametrize("part", ["whole", "text"])
def test_one_batch_of_eight_equals_eight_of_one(part):
    runs = [
        plain_descent(adapted(vlm(), part), batch_size=size, gradient_accumulation_steps=8 // size, num_iterations=2)
        for size in (8, 1)
    ]
    runs = [run.train(mixed_rows() + questions(7)) for run in runs]
    assert_close(*(weights(run.model) for run in runs), atol=2e-5, rtol=0)
    assert all(record["grad_norm"] > 0.01 for record in runs[0].history)


@pytest.mark.parametrize("part", ["all-linear", "text"])
def test_a_run_that_is_stopped_within_a_round_and_after_one_ends_as_an_unbroken_one(part, tmp_path):
    def run(folder, stop=None):
        settings = {"batch_size": 2, "mini_batch_size": 1, "num_iterations": 2, "checkpoint_dir": tmp_path / folder}
        result = trainer(adapted(vlm(), part), {"callbacks": [StopAt(stop)]}, **settings).train(mixed_rows())
        return weights(result.model), [{k: v for k, v in each.items() if "second" not in k} for each in result.history]

    assert [len(run("broken", stop)[1]) for stop in (1, 4)] == [1, 4]
    resumed, unbroken = run("broken"), run("unbroken")
    assert_identical(resumed[0], unbroken[0])
    assert resumed[1] == unbroken[1]


def test_a_checkpoint_is_refused_under_another_processor(tmp_path):
    trainer(vlm(), max_steps=1, checkpoint_dir=tmp_path).train(questions(2))
    other = vlm()
    other.processor.image_processor.do_normalize = False
    with pytest.raises(SettingError, match="of another run: hash of the processor's"):
        trainer(other, max_steps=2, checkpoint_dir=tmp_path).train(questions(2))


@pytest.mark.parametrize("part", ["all-linear", "text"])
def test_the_default_reference_is_the_starting_policy_with_its_encoder(part):
    runs = [
        plain_descent(adapted(vlm(), part), keywords, batch_size=2, kl_coeff=1).train(questions(6))
        for keywords in ({}, {"reference": adapted(vlm(), part)})
    ]
    assert_close(*(trainable(run.model) for run in runs), atol=1e-5, rtol=0)
    assert abs(runs[0].history[0]["kl"]) < 1e-6 < runs[0].history[-1]["kl"]


def test_pefts_own_lora_and_bf16_give_nearly_the_step_of_ours_in_fp32(tmp_path):
    import peft

    def first_step(model, **settings):
        return trainer(model, {"rollouts": Scripted()}, **settings).train(mixed_rows()).history[0]["grad_norm"]

    plain = first_step(adapted(vlm(), "all-linear"))
    assert first_step(adapted(vlm(), "all-linear"), precision="bf16") == pytest.approx(plain, rel=0.1)
    (ours := adapted(vlm(), "text")).save_adapters(tmp_path)
    theirs = peft.PeftModel.from_pretrained(vlm(), tmp_path, is_trainable=True)
    assert first_step(theirs) == pytest.approx(first_step(ours), rel=1e-4)


def test_the_two_rewards_are_weighted_and_logged_and_only_one_sees_images():
    def redness(images):
        return images[0].getpixel((0, 0))[0] > 120

    def blind(completion, **columns):
        return None if "images" in columns else 10

    config = VlmGRPOConfig(image_reward_coeff=2, text_reward_coeff=0.25, max_new_tokens=1, progress=False)
    config = RLAlignmentConfig(trainer="vlm_grpo", grpo_config=config, reward_function=redness)
    (record,) = RLAlignmentPipeline(vlm(), config, text_reward=blind).train(questions(4)).history
    assert (record["reward/image"], record["reward/text"], record["reward"]) == (0.5, 10, 2 * 0.5 + 0.25 * 10)
    with pytest.raises(SettingError, match="The reward redness needs 'images'"):
        trainer(vlm(), {"text_reward": redness}).train(questions(4))


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (vlm, {"text_reward_coeff": 2}, "text_reward_coeff must be left out when the trainer has no text_reward"),
        (vlm, {"image_reward_coeff": 0}, "image_reward_coeff must be above 0"),
        (lambda: vlm("llava"), {"image_splitting": False}, "image_splitting must be None with LlavaProcessor"),
        (llm, {}, "needs a model that turns images into tokens, and LlamaForCausalLM does not"),
    ],
)
def test_settings_that_could_have_no_effect(model, settings, message):
    with pytest.raises(SettingError, match=message):
        trainer(model(), **settings)


def test_a_model_that_does_more_with_images_is_refused():
    model = vlm()
    merge = model.model.inputs_merger
    model.model.inputs_merger = lambda **parts: merge(**parts).flip(1)
    with pytest.raises(SettingError, match="does more with an image than to put its features in the place"):
        trainer(model).train(questions(2))
    with pytest.raises(SettingError, match="or the processor is not its own"):
        other = vlm().processor
        other.image_seq_len = 3
        trainer(vlm(), {"processor": other}).train(questions(2))


def test_a_saved_model_and_its_adapter_load_with_their_processors(tmp_path):
    base = vlm()
    base.tokenizer = base.processor.tokenizer
    save_model(base, tmp_path / "base")
    model = adapted(load_model(tmp_path / "base"), "text")
    trainer(model, image_splitting=True).train(questions(2))
    model.save_adapters(tmp_path / "adapter")
    loaded, row = load_model(tmp_path / "adapter"), mixed_rows()[3]
    assert loaded.processor.image_processor.do_image_splitting
    assert_close(*(plain_logprobs(each, plain_inputs(each.processor, row), [14, 15]) for each in (model, loaded)))


@pytest.mark.parametrize(
    ("kind", "config"), [("idefics3", QLoraConfig), ("llava", QLoraConfig), ("llava", LoftQConfig)]
)
def test_an_adapter_on_a_quantised_base_loads_again(tmp_path, kind, config):
    base = vlm(kind)
    base.tokenizer = base.processor.tokenizer
    save_model(base, tmp_path / "base")
    model = PeftModel(load_model(tmp_path / "base", dtype="float32"), config(r=2, target_modules=TEXT_LAYERS))
    trainer(model, {"reward": varied}).train(questions(2))
    model.save_adapters(tmp_path / "adapter")
    loaded, row = load_model(tmp_path / "adapter", dtype="float32"), mixed_rows()[3]
    assert_close(*(plain_logprobs(each, plain_inputs(each.processor, row), [14, 15]) for each in (model, loaded)))
