# ruff: noqa: C408
"""The names and defaults that we took over from Deeplearning4j, in our spelling, and that each setting acts.

docs/names.md has the map. Other tests check each method against its formula or a peer.
"""

import inspect

import pytest
import torch

import curate
import curate_train as ct
import tiny_alignment
from curate_train.trainers import trainer
from tiny_llms import counting, disturbed, llm, sft, trainable

FP8 = {"rolling_window_size": 16, "forward_format": "e4m3", "backward_format": "e5m2"}
FP8 |= {"forward_max_value": 448, "backward_max_value": 57344}
DEFAULTS = {
    "LoraConfig": dict(
        r=8, lora_alpha=8, lora_dropout=0, target_modules=(), bias_mode="none", init_lora_weights="kaiming"
    ),
    "QLoraConfig": dict(quant_bits=4, double_quant=True),
    "LoftQConfig": dict(num_bits=4, num_iter=5),
    "LoftQInitializer": dict(num_bits=4, num_iter=5),
    "AdaLoraConfig": dict(init_r=12, target_r=4, beta_k=0.85, orthogonal_reg_coeff=0.1),
    "DyLoraConfig": dict(min_r=1, max_r=16, lora_alpha=16),
    "LoraAdapterCache": dict(max_adapters=10),
    "SFTConfig": dict(max_seq_length=2048, batch_size=8, gradient_accumulation_steps=1, num_epochs=3)
    | dict(learning_rate=2e-4, warmup_steps=0, save_every_n_steps=500),
    "GRPOConfig": dict(group_size=8, clip_epsilon=0.2, kl_coeff=0.04, max_new_tokens=256, temperature=1),
    "DPOConfig": dict(beta=0.1, label_smoothing=0, loss_type="sigmoid"),
    "PPOConfig": dict(clip_epsilon=0.2, value_clip_epsilon=0.2, entropy_coeff=0.01, value_coeff=0.5)
    | dict(ppo_epochs=4, mini_batch_size=8),
    # These three have their papers' values.
    "DAPOConfig": dict(clip_epsilon_low=0.2, clip_epsilon_high=0.28, kl_coeff=0, group_size=8),
    "DrGRPOConfig": dict(clip_epsilon=0.2, kl_coeff=0, whiten_advantages=False, group_size=8),
    "GSPOConfig": dict(clip_epsilon_low=3e-4, clip_epsilon_high=4e-4),
    "KTOConfig": dict(beta=0.1, desirability_threshold=0.5, desirability_weight=1, undesirability_weight=1),
    "ORPOConfig": dict(lambda_=0.1),
    "SimPOConfig": dict(beta=2.5, gamma=1.4, length_normalize=True),
    "VlmGRPOConfig": dict(group_size=4, clip_epsilon=0.2, image_reward_coeff=0.5, text_reward_coeff=0.5),
    "DistillationConfig": dict(temperature=4, kl_loss_weight=1, attention_loss_weight=0)
    | dict(feature_loss_weight=0, hard_label_weight=0),
    "CheckpointManager": dict(save_every_n_steps=500, keep_last=3),
    "ContinuedPretrainingWorkflow": dict(domain_mix_ratio=0.7),
    "FP8ScaleManager": FP8,
    "FP8TrainingConfig": FP8,
    "LossScaler": dict(initial_scale=65536, scale_window=2000, scale_factor=2),
    "Adam8bit": dict(lr=1e-3, betas=(0.9, 0.999), eps=1e-8, block_size=2048),
    "CurriculumIterator": dict(schedule="linear", num_warmup_steps=1000),
    "LengthBucketingIterator": dict(boundaries=(128, 256, 512, 1024, 2048)),
    "MinHasher": dict(num_hashes=128, ngram_size=5),
    "TextDeduplicator": dict(threshold=0.85, num_hashes=128, ngram_size=5),
    "NGramDecontaminator": dict(ngram_size=13, overlap_threshold=0.2),
    "TextQualityFilter": dict(min_tokens=50, max_tokens=8192, max_symbol_to_word_ratio=0.1)
    | dict(max_line_repetition_fraction=0.3, min_mean_word_length=3),
    "SequencePacker": dict(max_length=2048),
    "StratifiedSplitter": dict(train=0.8, validation=0.1, test=0.1, seed=42),
}
MEMBERS = {
    "PeftType": "LORA QLORA DORA LOHA LOKR IA3 VERA PREFIX_TUNING PROMPT_TUNING ADAPTER LOFTQ ADALORA DYLORA",
    "BiasMode": "NONE ALL LORA_ONLY",
    "InitLoraWeights": "GAUSSIAN KAIMING LOFTQ",
    "PromptTuningInit": "RANDOM TEXT",
    "AdapterPlacement": "AFTER_ATTN AFTER_FF BOTH",
    "DPOLossType": "SIGMOID",
    "TrainerType": "GRPO PPO DPO",
    "FP8Format": "E4M3 E5M2",
    "CurriculumSchedule": "LINEAR EXPONENTIAL STEP",
}
# What each needs to start from, and another value for each of its settings.
ADAPTERS = {
    "Lora": ({}, dict(r=2, lora_alpha=3, lora_dropout=0.5, target_modules=["k_proj"], init_lora_weights="gaussian")),
    "QLora": ({}, dict(double_quant=False, compute_dtype=torch.bfloat16)),
    "LoftQ": ({}, dict(num_iter=1)),
    "AdaLora": (
        dict(total_steps=5, delta_t=1),
        dict(init_r=6, target_r=1, delta_t=4, total_steps=9, orthogonal_reg_coeff=0),
    ),
    "DyLora": ({}, dict(min_r=16, max_r=2, lora_alpha=1)),
    "Dora": ({}, dict(use_dora_decomposition=False, magnitude_lr=0.1)),
    "Loha": ({}, dict(r=2, loha_alpha=1)),
    "Lokr": ({}, dict(r=1, alpha=1, decompose_factor=2)),
    "IA3": ({}, dict(target_modules_for_feedforward=["up_proj"])),
    "Vera": ({}, dict(projection_rank=4, d_initial=1)),
    "PrefixTuning": ({}, dict(num_virtual_tokens=2, encoder_hidden_size=4)),
    "PromptTuning": ({}, dict(num_virtual_tokens=2)),
    "Adapter": ({}, dict(bottleneck_dim=2, non_linearity="tanh", placement="after_ff")),
}
_REUSED = dict(num_iterations=3)
TRAINERS = {
    "DPO": ({}, dict(beta=2, label_smoothing=0.3, loss_type="ipo")),
    "KTO": ({}, dict(beta=2, desirability_weight=3, undesirability_weight=3)),
    "ORPO": ({}, dict(lambda_=3)),
    "SimPO": ({}, dict(beta=1, gamma=0, length_normalize=False)),
    "GRPO": (_REUSED, dict(group_size=6, clip_epsilon=1e-3, kl_coeff=5, max_new_tokens=3, temperature=0.5)),
    "DrGRPO": (_REUSED, dict(group_size=6, clip_epsilon=1e-3, kl_coeff=5, whiten_advantages=True)),
    "DAPO": (_REUSED, dict(group_size=6, clip_epsilon_low=1e-3, clip_epsilon_high=1e-3)),
    "GSPO": (_REUSED, dict(group_size=6, sampling_temperature=0.5, kl_coeff=5)),
    "PPO": (
        {},
        dict(clip_epsilon=1e-3, value_clip_epsilon=1e-3, entropy_coeff=1, value_coeff=5, ppo_epochs=1)
        | dict(mini_batch_size=2),
    ),
}
IDS = torch.tensor([[3, 9, 4, 17, 30]])


@pytest.fixture(autouse=True)
def no_reports(monkeypatch):
    monkeypatch.setattr(trainer, "reporters", lambda config: [])


@pytest.mark.parametrize("name", DEFAULTS)
def test_defaults(name):
    parameters = inspect.signature(getattr(curate, name, None) or getattr(ct, name)).parameters
    assert {setting: parameters[setting].default for setting in DEFAULTS[name]} == DEFAULTS[name]


def test_enums():
    for name, members in MEMBERS.items():
        assert getattr(ct, name).__members__.keys() >= set(members.split())
    assert {getattr(ct, f"{name}Config").peft_type for name in ADAPTERS} == set(ct.PeftType)


def idle_settings(train, usual, others):
    """Those that leave the trained model's logits as they are with the usual settings."""

    @torch.no_grad()
    def logits(model):
        return model.eval()(input_ids=IDS).logits

    first = logits(train(**usual))
    torch.testing.assert_close(logits(train(**usual)), first, rtol=0, atol=0)
    return [name for name, value in others.items() if torch.allclose(logits(train(**usual | {name: value})), first)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ADAPTERS)
def test_each_setting_of_an_adapter_acts(name):
    def train(**settings):
        model = ct.PeftModel(llm(), getattr(ct, f"{name}Config")(**settings))
        return sft(model, max_steps=5).train(counting(40)).model

    assert idle_settings(train, *ADAPTERS[name]) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINERS)
def test_each_setting_of_a_trainer_acts(name):
    def train(**settings):
        made = tiny_alignment.plain_descent(name, llm(), max_steps=3, batch_size=4, **settings)
        return made.train(tiny_alignment.rows_for(name, 12)).model

    assert idle_settings(train, *TRAINERS[name]) == []


def test_whitening_gives_dr_grpo_advantages_of_unit_deviation():
    """In a round's first step the loss is linear in the advantages, so their scale is that of the gradient."""
    rows, rollouts = tiny_alignment.prompts(4), {"rollouts": tiny_alignment.Scripted()}
    plain, whitened = (
        tiny_alignment.trainer("DrGRPO", llm(), rollouts, whiten_advantages=switch).train(rows).history[0]["grad_norm"]
        for switch in (False, True)
    )
    groups = [(tiny_alignment.scripted(row["prompt_ids"], 4), row["key"]) for row in rows]
    rewards = torch.tensor([[tiny_alignment.suits_key(ids, key) for ids in group] for group, key in groups])
    assert plain / whitened == pytest.approx(float((rewards - rewards.mean(1, keepdim=True)).std()) + 1e-4, rel=1e-4)


@pytest.mark.parametrize("disable", [True, False])
def test_dropout_is_off_for_preferences_unless_it_is_asked_for(disable):
    model = disturbed(ct.PeftModel(llm(), ct.LoraConfig(lora_dropout=0.5)))
    run = tiny_alignment.trainer("DPO", model, disable_dropout=disable).train(tiny_alignment.pairs(4))
    assert (abs(run.history[0]["margin"]) < 1e-5) == disable


def test_a_penalty_in_a_loop_of_ones_own_joins_the_mean_loss():
    weight = torch.nn.Parameter(torch.tensor([2.0]))
    accumulator = ct.GradientAccumulator([weight])
    for values in ([1.0], [2.0, 6.0]):
        accumulator.accumulate((weight * torch.tensor(values)).sum(), len(values))
    accumulator.add_penalty(weight.square().sum())
    assert accumulator.apply_update(torch.optim.SGD([weight], lr=1)) == pytest.approx(3 + 4)
    assert weight.item() == pytest.approx(2 - 7)


def test_any_model_lists_and_counts_what_it_trains(capsys):
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 2, bias=False))
    ct.TransferLearning(model).freeze("0")
    assert list(ct.get_trainable_parameters(model)) == ["1.weight"]
    ct.print_trainable_parameters(model)
    assert capsys.readouterr().out == "trainable params: 10 || all params: 35 || trainable%: 28.5714\n"
    with pytest.raises(curate.CurateError, match="not str"):
        ct.print_trainable_parameters("a name")

    whole, adapted = sum(each.numel() for each in llm().parameters()), ct.PeftModel(llm(), ct.QLoraConfig(r=1))
    added = 2 * ((32 + 32) + (32 + 16))
    assert ct.get_trainable_parameters(adapted).keys() == trainable(adapted).keys()
    ct.print_trainable_parameters(adapted)
    assert capsys.readouterr().out.startswith(f"trainable params: {added} || all params: {whole + added:,} ")


def test_the_layer_of_lora_merges_by_its_formula():
    model = disturbed(ct.PeftModel(llm(), ct.LoraConfig(r=2, lora_alpha=6, lora_dropout=0.1)))
    layer = model.wrapped.get_submodule("model.layers.0.self_attn.q_proj")
    adapter, before = layer.adapter, layer.base_layer.weight.clone()
    assert isinstance(adapter, ct.LoraLayer) and (adapter.r, adapter.alpha, adapter.dropout) == (2, 6, 0.1)
    merged = adapter.merge_weights(layer.base_layer)
    torch.testing.assert_close(merged.weight, before + 3 * adapter.lora_B @ adapter.lora_A)


def test_the_default_passes_are_those_that_are_used():
    inputs = {"input_ids": IDS, "labels": IDS, "use_cache": False}

    class Two(torch.nn.Linear):
        def forward(self, input_ids, **_):
            x = super().forward(input_ids.float())
            return {"loss": x.sum(), "other": x.exp()}

    def size(passes):
        optimized = ct.GraphOptimizer.optimize(Two(5, 1), "loss", inputs=inputs, passes=passes)
        return len(optimized.graph_for(**inputs).graph.nodes)

    assert size(ct.GraphOptimizer.default_optimizations()) == size(None) < size([])


def test_curation_on_lists():
    story = " ".join(f"word{number}" for number in range(60))
    other, tagged = story.replace("word", "term"), story + " #" * 9
    assert curate.TextDeduplicator()([story, other, story + " more"]) == [story, other]
    assert curate.NGramDecontaminator([story])([other, f"Look: {story}"]) == [other]
    assert curate.TextQualityFilter(remove_html=True)([f"<b>{story}</b>", "Too short.", tagged]) == [story]
    assert curate.TextQualityFilter(max_symbol_to_word_ratio=0.2)([tagged]) == [tagged]

    formatter = curate.InstructionDataFormatter(curate.ChatTemplate.for_model("llama-3"), system_prompt="Be brief.")
    (row,) = formatter([{"instruction": "Count.", "output": "One."}])
    assert "Be brief.<|eot_id|>" in row["text"] and row["text"].endswith("One.<|eot_id|>")

    rows = curate.StratifiedSplitter(by="label")([{"text": str(n), "label": n % 2} for n in range(20)])
    splits = [[row["_split"] for row in rows if row["label"] == label] for label in (0, 1)]
    assert [sorted(each) for each in splits] == [["test", *["train"] * 8, "validation"]] * 2
