"""Settings, data and rewards that would teach something else than was meant."""

from fractions import Fraction
from functools import partial

import pytest
import transformers

import tiny_vlms
from curate import InstructionDataFormatter, Pipeline, Tokenize, sample
from curate.errors import SettingError
from curate_train import (
    DPOConfig,
    ModelRewardFunction,
    RLAlignmentConfig,
    RLAlignmentPipeline,
    RuleBasedRewardFunction,
    SFTConfig,
)
from curate_train.rewards.answers import final_number
from curate_train.rewards.functions import as_reward
from tiny_alignment import Scripted, pairs, prompts, trainer, unpaired
from tiny_llms import llm
from tiny_models import CHAT
from tiny_steering import tokenizer

pytestmark = pytest.mark.usefixtures("no_reports")


def judge(**settings):
    config = llm(num_labels=1, initializer_range=0.2, **settings).config
    return transformers.AutoModelForSequenceClassification.from_config(config).eval()


class Watching(Scripted):
    def generate(self, model, prompts, sampling):
        self.stops = sampling.stop_ids
        return super().generate(model, prompts, sampling)


def test_a_reward_model_reads_the_same_conversation_in_every_form():
    own = transformers.AutoTokenizer.from_pretrained(sample.TOKENIZER)
    model = judge(vocab_size=len(own), pad_token_id=own.eos_token_id)
    model.tokenizer = own
    [row] = Pipeline([{"prompt": "Rain?", "chosen": "Yes.", "rejected": "No."}], stages(own)).collect()
    reward, words = ModelRewardFunction(model), own.encode("Yes.")
    with reward._active(llm(vocab_size=len(own))):
        expected = reward("Yes.", prompt=row["prompt"])
        assert reward("Yes.", prompt="Rain?") == expected
        for ids in (row["chosen_ids"], words, [*words, own.eos_token_id]):
            assert reward(prompt_ids=row["prompt_ids"], completion_ids=ids) == expected


def stages(own, **settings):
    return [InstructionDataFormatter(), Tokenize(own, **settings)]


def test_the_critic_cannot_be_the_rewards_model():
    model = judge()
    with pytest.raises(SettingError, match="Load it twice"):
        trainer("PPO", llm(), {"reward": ModelRewardFunction(model), "value_model": model})


def test_kto_labels_on_another_scale():
    rows = unpaired(pairs(4))
    scored = [row | {"label": 1 + 4 * row["label"]} for row in rows]
    with pytest.raises(SettingError, match="every row is desirable"):
        trainer("KTO", llm()).train(scored)
    with pytest.raises(SettingError, match="labels are true and false"):
        trainer("KTO", llm(), desirability_threshold=3).train(rows)
    assert trainer("KTO", llm(), undesirability_weight=0).train(scored).step == 1


@pytest.mark.parametrize("text", [r"2\sqrt{3}", r"\boxed{2\sqrt{3}}", r"\frac{\pi}{2}", r"\boxed{2^{10}}", "2^10"])
def test_a_part_of_an_expression_is_no_answer(text):
    rule = RuleBasedRewardFunction().require_answer()
    assert final_number(text) is None and rule("#### 2", answer=text) is None


def test_exponents_and_degrees():
    assert (final_number("1e-3"), final_number(r"\boxed{90^\circ}")) == (Fraction(1, 1000), 90)


def test_rewards_that_differ_in_small_ways_are_told_apart():
    def above(completion_ids, limit=5):
        return completion_ids[0] > limit

    rewards = [
        lambda completion_ids: sum(token > 5 for token in completion_ids),
        lambda completion_ids: sum(token < 5 for token in completion_ids),
        lambda answer: answer in (1, 2),
        lambda answer: answer in (1, 3),
        lambda key: key in (1, 3),
        lambda key, scale=1: key * scale,
        lambda key, scale=2: key * scale,
        partial(above, limit=1),
        partial(above, limit=2),
    ]
    assert len({as_reward(each)._identity() for each in rewards}) == len(rewards)


def test_the_name_of_a_figure_decides_which_checkpoint_is_best(tmp_path):
    settings = {"best_metric": "eval_accuracy", "eval_every_n_steps": 4, "learning_rate": 0.004, "batch_size": 16}
    run = trainer("DPO", llm(), checkpoint_dir=tmp_path, **settings).train(pairs(256), pairs(40, seed=1))
    best = max(run.evaluations[1:], key=lambda figures: figures["eval_accuracy"])
    assert run.best_checkpoint.name == f"step-{best['step']:08}"
    with pytest.raises(SettingError, match="does not say which"):
        SFTConfig(best_metric="eval_f1")


def test_the_template_that_wrote_the_prompts_decides_where_a_turn_ends():
    model, rollouts = llm(), Watching()
    model.tokenizer = own = tokenizer()
    own.chat_template, own.eos_token = None, "<system>"
    data = Pipeline([{"prompt": "topic1"}], stages(own, chat_template=CHAT))
    trainer("GRPO", model, {"rollouts": rollouts, "reward": lambda: 1}, stop_ids=None).evaluate(data)
    assert own.convert_ids_to_tokens(list(rollouts.stops)) == ["<system>", "<end>"]


def test_so_does_that_of_a_processor():
    model, seen = tiny_vlms.vlm(), []
    model.generation_config.eos_token_id = None
    model.processor.chat_template = tiny_vlms.TEMPLATE.replace(" <end>", " <end_of_utterance>")
    keywords = {"reward": lambda completion_ids, truncated: seen.extend([] if truncated else completion_ids[-1:]) or 0}
    tiny_vlms.trainer(model, keywords, max_new_tokens=12).evaluate(tiny_vlms.questions(8))
    assert {tiny_vlms.SPECIAL[token] for token in seen} == {"<end>", "<end_of_utterance>"}


def test_a_reward_may_change_what_it_is_given_and_a_flat_one_is_pointed_out(caplog):
    rows = [row | {"numbers": [1, 2, 3, 4]} for row in prompts(2)]
    run = trainer("GRPO", llm(), {"reward": lambda numbers: numbers.pop()}).train(rows)
    assert run.history[0]["reward"] == 4 and "taught nothing" in caplog.text


def test_images_that_a_trainer_leaves_out_are_pointed_out(caplog):
    trainer("DPO", llm()).train([row | {"images": ["a.png"]} for row in pairs(2)])
    assert "which DPOTrainer leaves out" in caplog.text


def test_sampling_in_smaller_batches_changes_nothing_but_their_size():
    found = {}
    for size in (256, 9):
        model, rows = llm(), []
        model.lm_head.register_forward_pre_hook(lambda _, given, rows=rows: rows.append(given[0].shape[:-1]))
        figures = trainer("GRPO", model, sampling_batch_size=size).evaluate(prompts(8))
        found[size] = figures, max(shape[0] for shape in rows if shape[0] > 1 and shape[1:] == (1,))
    assert found[9][0] == found[256][0] and found[9][1] == 8 < found[256][1]


def test_settings():
    with pytest.raises(SettingError, match="below the vocabulary's size"):
        trainer("GRPO", llm(), stop_ids=[9999])
    config = RLAlignmentConfig(trainer="dpo", dpo_config=DPOConfig(max_steps=9), num_rl_steps=2)
    assert RLAlignmentPipeline(llm(), config).trainer.config.max_steps == 2
