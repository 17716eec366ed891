"""Prompt tuning and prefix tuning against plain transformers, given embeddings in front or a filled cache."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from curate import Pipeline, SequencePacker, read
from curate.errors import InputError, SettingError
from curate_train import (
    Callback,
    LoraConfig,
    PaddingFreeBatch,
    PeftModel,
    PrefixTuningConfig,
    PromptTuningConfig,
    QLoraConfig,
    load_model,
)
from curate_train.forward import attention
from curate_train.forward.packed import PackedModel
from curate_train.fused import flash
from curate_train.fused.swap import fused_layers
from curate_train.loop.recompute import recomputing
from curate_train.models.tokenizer import tokenizer_of
from plain_flash import plain_flash
from tiny_llms import VOCAB, assert_identical, counting, gradients, llm, logits_alone, plain_loss, sft, trainable
from transformers_names import CACHE, enable_checkpointing

COUNT = 3
CONFIGS = {
    "prompt": PromptTuningConfig(num_virtual_tokens=COUNT),
    "prefix": PrefixTuningConfig(num_virtual_tokens=COUNT),
    "encoder": PrefixTuningConfig(num_virtual_tokens=COUNT, encoder_hidden_size=6),
}
BOTH = pytest.mark.parametrize("method", ["prompt", "prefix"])
ALL = pytest.mark.parametrize("method", CONFIGS)
_RNG = random.Random(0)
_START, _LONG, _SHORT = ([_RNG.randrange(VOCAB) for _ in range(n)] for n in (9, 6, 2))
SEQUENCES = [_START + _LONG, _SHORT, _START + _SHORT, _LONG]


def adapted(method, kind="llama", config=None, **settings):
    model = PeftModel(llm(kind, **settings), config or CONFIGS[method])
    if method == "prefix":
        model._active_companion.embeddings.data.normal_(generator=torch.Generator().manual_seed(1))
    return model


def reference(model, ids):
    """One sequence's logits, by none of our code for virtual tokens."""
    base, table, ids = model.wrapped, model._active_companion._stored()["prompt_embeddings"], torch.tensor([ids])
    if isinstance(model.peft_config["default"], PromptTuningConfig):
        embeddings = torch.cat([table[None], base.get_input_embeddings()(ids)], 1)
        return base(inputs_embeds=embeddings, use_cache=False).logits[0, len(table) :]
    layers = table.view(len(table), base.config.num_hidden_layers, 2, -1, 8).permute(1, 2, 3, 0, 4)
    past = transformers.DynamicCache([(keys[None], values[None]) for keys, values in layers])
    return base(ids, **{CACHE: past}).logits[0]


def loss_of(logits, sequences):
    """From the logits of the sequences, end to end."""
    parts = zip(logits.split([len(ids) for ids in sequences]), sequences, strict=True)
    return torch.cat([cross_entropy(own[:-1], torch.tensor(ids[1:]), reduction="none") for own, ids in parts]).mean()


def expected_of(model, sequences=SEQUENCES):
    logits = torch.cat([reference(model, ids) for ids in sequences])
    return logits.detach(), gradients(model, loss_of(logits, sequences))


def assert_like(model, logits, expected, sequences=SEQUENCES):
    loss_of(logits, sequences).backward()
    slopes = {name: weight.grad for name, weight in trainable(model).items()}
    assert all(slope.abs().max() > 0 for slope in slopes.values())
    assert_close((logits, slopes), expected, atol=5e-5, rtol=1e-3)
    model.zero_grad()


def packed_logits(packed, sequences=SEQUENCES):
    ids = torch.tensor([token for ids in sequences for token in ids])
    return packed.logits(packed.states(ids, [len(ids) for ids in sequences]))


def padded(side, sequences=SEQUENCES):
    def rows(lists):
        tensors = [torch.tensor(each) for each in lists]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side=side)

    return {"input_ids": rows(sequences), "attention_mask": rows([1] * len(ids) for ids in sequences)}


@BOTH
@pytest.mark.parametrize("kind", ["llama", "qwen3", "mistral", "gemma2", "gemma3_text", "gpt2", "bloom"])
def test_every_sequence_of_a_pack_gets_the_virtual_tokens(method, kind, caplog):
    model, shapes = adapted(method, kind, attn_implementation="eager"), []
    expected = expected_of(model)
    with fused_layers(model), PackedModel(model).active() as packed:
        with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape)):
            assert_like(model, packed_logits(packed), expected)
        with model.disable_adapters():
            assert_close(packed_logits(packed), torch.cat([logits_alone(model.wrapped, ids) for ids in SEQUENCES]))
    # 25 distinct tokens and one prompt fit into 32. A prompt for each sequence would not.
    assert shapes == [(4, 15 + COUNT) if kind == "bloom" else (1, 32)]
    assert ("padded instead" in caplog.text) == (kind == "bloom")


@pytest.mark.parametrize("kind", ["mamba", "lfm2"])
def test_a_model_with_layers_that_do_not_attend_takes_a_prompt_and_no_prefix(kind):
    model = adapted("prompt", kind)
    with PackedModel(model).active() as packed:
        assert_like(model, packed_logits(packed), expected_of(model))
    inputs = padded("left") | {"max_new_tokens": 3}
    assert torch.equal(model.generate(**inputs), model.generate(**inputs, use_cache=False))
    with pytest.raises(SettingError, match="Not every layer"):
        adapted("prefix", kind)


@pytest.mark.parametrize("seed", range(6))
def test_random_trees_windows_and_lengths(seed):
    rng = random.Random(seed)
    method, count = ["prompt", "prefix"][seed % 2], rng.choice([1, 33, 70])
    config = type(CONFIGS[method])(num_virtual_tokens=count)
    model = adapted(method, "mistral", config, sliding_window=rng.choice([None, 4, 40]))
    pieces = [[rng.randrange(VOCAB) for _ in range(n)] for n in (2, 8, 35)]
    sequences = [[token for piece in rng.choices(pieces, k=rng.randint(1, 3)) for token in piece] for _ in range(4)]
    with PackedModel(model).active() as packed:
        assert packed.isolates
        assert_like(model, packed_logits(packed, sequences), expected_of(model, sequences), sequences)


@BOTH
def test_virtual_tokens_count_towards_a_change_of_rotary_frequencies(method):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
    model = adapted(method, "phi3", original_max_position_embeddings=16, rope_parameters=rope)
    with PackedModel(model).active() as packed:
        assert_like(model, packed_logits(packed), expected_of(model))


@BOTH
def test_the_gpu_branch_with_a_plain_kernel(method, monkeypatch):
    monkeypatch.setattr(flash, "attend", plain_flash)
    monkeypatch.setattr(attention, "_suits_flash", lambda *_: True)
    model = adapted(method, "mistral")
    with PackedModel(model).active() as packed:
        assert packed.isolates
        assert_like(model, packed_logits(packed), expected_of(model))


@ALL
@pytest.mark.parametrize(
    ("kind", "switch"),
    [("mistral", "ours"), ("mistral", "reentrant"), ("gpt2", "both"), ("bloom", "ours"), ("bloom", "theirs")],
)
def test_gradient_checkpointing(method, kind, switch):
    model, calls, inputs = adapted(method, kind), [], padded("left")
    expected = expected_of(model)
    if switch != "ours":
        enable_checkpointing(model, {"use_reentrant": switch == "reentrant"})
    next(each for name, each in model.named_modules() if name.endswith("0.mlp")).register_forward_pre_hook(
        lambda *_: calls.append(1)
    )
    with (
        PackedModel(model).active() as packed,
        recomputing(model) if switch in ("ours", "both") else torch.enable_grad(),
    ):
        calls.clear()
        assert_like(model, packed_logits(packed), expected)
        assert_like(model, model(**inputs, use_cache=False).logits[inputs["attention_mask"] == 1], expected)
    assert len(calls) >= 4


@BOTH
@pytest.mark.parametrize("kind", ["mistral", "gpt2", "bloom"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_nothing(method, kind, side):
    model, inputs = adapted(method, kind), padded(side)
    real, expected = inputs["attention_mask"] == 1, expected_of(model)
    labels = inputs["input_ids"].masked_fill(~real | (real.cumsum(1) == 1), -100)
    output = model(**inputs, labels=labels, output_hidden_states=True)
    assert_close(output.loss, loss_of(expected[0], SEQUENCES))
    assert {each.shape[:2] for each in output.hidden_states} == {real.shape}
    assert_like(model, output.logits[real], expected)


@BOTH
def test_other_ways_to_call(method):
    model, ids = adapted(method), torch.tensor([_START])
    expected = reference(model, _START)[None]
    assert_close(model(ids, torch.ones_like(ids), return_dict=False)[0], expected)
    assert_close(model(inputs_embeds=model.get_input_embeddings()(ids)).logits, expected)
    assert_close(model(ids, logits_to_keep=2).logits, expected[:, -2:])
    assert_close(model(ids, logits_to_keep=torch.tensor([0, -2])).logits, expected[:, [0, -2]])
    assert not any(hasattr(value, "get_seq_length") for value in model(ids, use_cache=False).values())


@BOTH
def test_a_padding_free_batch_in_ones_own_loop(method):
    model, lengths = adapted(method), tuple(len(ids) for ids in SEQUENCES)
    ids = torch.tensor([[token for ids in SEQUENCES for token in ids]])
    batch, expected = PaddingFreeBatch(ids, ids >= 0, lengths, ("",) * 4), expected_of(model)
    output = model(**batch)
    assert_close(output.loss, loss_of(expected[0], SEQUENCES))
    assert_like(model, output.logits[0], expected)
    with pytest.raises(InputError, match="a pack cannot be given output_attentions"):
        model(**batch, output_attentions=True)


@BOTH
@pytest.mark.parametrize("kind", ["mistral", "gpt2", "bloom"])
@pytest.mark.parametrize("positions", [False, True])
@torch.no_grad()
def test_stepping_by_hand(method, kind, positions):
    model, inputs, past, steps = adapted(method, kind), padded("left"), None, []
    mask = inputs["attention_mask"]
    for start, end in [(0, 14), (14, 15)] if kind == "mistral" else [(0, 5), (5, 13), (13, 14), (14, 15)]:
        own = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, start:end]} if positions and kind != "bloom" else {}
        output = model(inputs["input_ids"][:, start:end], attention_mask=mask[:, :end], **{CACHE: past}, **own)
        past = output[CACHE]
        steps.append(output.logits)
    expected = torch.cat([reference(model, ids) for ids in SEQUENCES])
    assert_close(torch.cat(steps, 1)[mask == 1], expected, atol=5e-5, rtol=1e-3)
    assert past.get_seq_length() == 15 + COUNT


@ALL
@pytest.mark.parametrize("kind", ["gemma3_text", "gpt2"])
def test_generating_with_a_cache_and_without(method, kind):
    model, expected = adapted(method, kind).eval(), []
    with torch.no_grad():
        for ids in map(list, SEQUENCES):
            for _ in range(4):
                ids.append(int(reference(model, ids)[-1].argmax()))
            expected.append(ids)
    for use_cache in (True, False):
        tokens = model.generate(**padded("left"), max_new_tokens=4, use_cache=use_cache)
        assert torch.equal(tokens, padded("left", expected)["input_ids"])
    drafted = model.generate(torch.tensor([SEQUENCES[0]]), max_new_tokens=4, prompt_lookup_num_tokens=2)
    assert drafted.tolist() == expected[:1]


def test_threads_do_not_get_each_others_prompts():
    model, together = adapted("prompt"), Barrier(2)
    expected = [reference(model, ids) for ids in SEQUENCES[:2]]
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: (together.wait(10), ids)[1])
    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(lambda ids: logits_alone(model, ids), SEQUENCES[:2])), expected)


@BOTH
def test_a_row_cannot_name_virtual_tokens_and_go_without(method):
    model, ids = adapted(method), torch.tensor([_START, _START])
    with pytest.raises(SettingError):
        model(ids, adapter_names=["default", None])


@BOTH
def test_a_classifier_reads_each_rows_last_token(method):
    base = transformers.AutoModelForSequenceClassification.from_config(llm(pad_token_id=0).config)
    model, sequences = PeftModel(base, CONFIGS[method]), [[5, 6, 7, 8], [9, 3]]
    alone = torch.cat([model(torch.tensor([ids])).logits for ids in sequences])
    labels = torch.tensor([1, 0])
    output = model(**padded("right", sequences), labels=labels)
    assert_close((output.logits, output.loss), (alone, cross_entropy(alone, labels)))
    with PackedModel(model, needs_logits=False).active() as packed:
        states = packed.states(torch.tensor([5, 6, 7, 8, 9, 3]), [4, 2], torch.tensor([3, 5]))
        assert packed.isolates
    assert_close(base.score(states), alone)


@pytest.mark.parametrize(("method", "precision"), [("prompt", "fp32"), ("prefix", "fp32"), ("encoder", "bf16")])
def test_it_learns_and_the_base_stays(method, precision):
    model = PeftModel(llm(), type(CONFIGS[method])(**vars(CONFIGS[method]) | {"num_virtual_tokens": 8}))
    rows = [row | {"input_ids": row["input_ids"][:4] + [40] * (len(row["input_ids"]) - 4)} for row in counting(48)]
    run = sft(model, learning_rate=0.1, max_steps=15, precision=precision).train(rows[:40], rows[40:])
    assert run.evaluations[-1]["eval_loss"] < 0.7 * run.evaluations[0]["eval_loss"]
    assert_identical(model.wrapped.state_dict(), llm().state_dict())


@pytest.mark.slow
def test_a_real_model_in_bf16_is_packed_and_starts_near_its_own_loss():
    base = load_model("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.bfloat16)
    ids = tokenizer_of(base)("The capital of Peru is Lima, and it lies on the coast of the Pacific Ocean.").input_ids
    with torch.no_grad():
        own = loss_of(logits_alone(base, ids), [ids])
        with PackedModel(PeftModel(base, PrefixTuningConfig(seed=1))).active() as packed:
            assert packed.isolates
            assert loss_of(packed_logits(packed, [ids]), [ids]) < 2 * own


@pytest.fixture(scope="module")
def packs(tmp_path_factory):
    (path := tmp_path_factory.mktemp("rows") / "rows.jsonl").write_text("\n".join(map(json.dumps, counting(12))))
    return Pipeline(read(path), [SequencePacker(max_length=32)]).collect().to_pylist()


@pytest.mark.parametrize(("method", "nf4"), [("prompt", False), ("prefix", False), ("prefix", True)])
def test_a_step_on_packs_has_the_loss_of_each_document_alone(method, nf4, packs):
    model = PeftModel(PeftModel(llm(), QLoraConfig())._unload(), CONFIGS[method]) if nf4 else adapted(method)
    alone = plain_loss(model, counting(12)).item()
    run = sft(model, batch_size=len(packs), gradient_checkpointing=True).train(packs)
    assert len(packs) < 6 and run.history[0]["loss"] == pytest.approx(alone, abs=1e-5)


@ALL
def test_a_run_resumes_bit_for_bit(method, packs, tmp_path):
    class Stop(Callback):
        def on_step_end(self, run, record):
            if record["step"] == 2:
                run.stop()

    whole, resumed, settings = adapted(method), adapted(method), {"max_steps": 4, "gradient_checkpointing": True}
    settings["batch_size"] = 1
    sft(whole, **settings).train(packs)
    assert len(sft(adapted(method), [Stop()], checkpoint_dir=tmp_path, **settings).train(packs).history) == 2
    sft(resumed, checkpoint_dir=tmp_path, **settings).train(packs)
    assert_identical(trainable(resumed), trainable(whole))


@BOTH
def test_a_sequence_that_no_longer_fits(method):
    model = adapted(method, "gpt2", n_positions=24)
    assert PackedModel(model).max_positions == 21
    with model.disable_adapters():
        assert PackedModel(model).max_positions == 24
    assert sft(model).train([{"input_ids": [1] * 21}]).history[0]["tokens"] == 21
    message = "22 tokens, and the model has only 21 positions behind its 3 virtual tokens"
    with pytest.raises(InputError, match=f"<memory>:1: {message}"):
        sft(model).train([{"input_ids": [1] * 22}])
    with pytest.raises(InputError, match=message):
        model(torch.ones(1, 22, dtype=torch.long))
    with pytest.raises(InputError, match=message):
        model.generate(torch.ones(1, 20, dtype=torch.long), max_new_tokens=3)
    with pytest.raises(SettingError, match="below the model's 3 positions"):
        adapted(method, "gpt2", n_positions=3)


@BOTH
def test_what_cannot_work_says_so(method):
    model, ids = adapted(method), torch.tensor([_START])
    with pytest.raises(SettingError, match="cannot be merged"):
        model.merge_and_unload()
    with pytest.raises(SettingError, match="static cache"):
        model.generate(ids, max_new_tokens=2, cache_implementation="static")
    with pytest.raises(InputError, match="filled cache"):
        model.generate(ids, max_new_tokens=2, **{CACHE: model(ids[:, :4])[CACHE]})
    with pytest.raises(InputError, match="A cache must come from this adapter"):
        model(ids[:, 5:], torch.ones_like(ids), **{CACHE: model.wrapped(ids[:, :5])[CACHE]})
    with pytest.raises(InputError, match=r"attention_mask must have the shape \[rows, tokens\]"):
        model(ids, attention_mask=torch.zeros(1, 1, 9, 9))
    with pytest.raises(SettingError, match="needs a causal decoder"):
        adapted(method, "bert", is_decoder=False)
    assert_close(logits_alone(model, _START), reference(model, _START))


def test_keys_of_another_shape_than_the_config_says_are_refused():
    model = PeftModel(llm("gpt2", num_key_value_heads=2), CONFIGS["prefix"])
    with pytest.raises(SettingError, match="Layer 0 has other keys and values"):
        model(torch.tensor([_START]))


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (PromptTuningConfig, {"num_virtual_tokens": 0}, "num_virtual_tokens must"),
        (PromptTuningConfig, {"prompt_tuning_init": "words"}, "prompt_tuning_init must"),
        (PromptTuningConfig, {"prompt_tuning_init": "TEXT"}, "prompt_tuning_init_text must be the text"),
        (PromptTuningConfig, {"prompt_tuning_init_text": "a"}, "None unless"),
        (PrefixTuningConfig, {"encoder_hidden_size": 0}, "encoder_hidden_size must"),
        (PrefixTuningConfig, {"target_modules": ["q_proj"]}, "target_modules must be empty"),
    ],
)
def test_wrong_settings(kind, settings, message):
    with pytest.raises(SettingError, match=message):
        kind(**settings)


def test_a_prompt_that_starts_as_text_acts_as_that_text(tmp_path, caplog):
    words = Tokenizer(models.WordLevel({"?": 0, "be": 1, "very": 2, "brief": 3, "rare": VOCAB}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)

    def starting_as(text, count, source=str(tmp_path)):
        settings = {"prompt_tuning_init_text": text, "tokenizer_name_or_path": source, "num_virtual_tokens": count}
        return PeftModel(llm("gemma"), PromptTuningConfig(prompt_tuning_init="text", **settings))

    for ids in ([1, 2, 3, 1, 2], [1, 2]):
        assert not caplog.messages
        model = starting_as("be very brief", len(ids))
        assert_close(logits_alone(model, _START), logits_alone(llm("gemma"), ids + _START)[len(ids) :])
    assert "only the first 2 are used" in caplog.text
    with pytest.raises(SettingError, match="the model has no tokenizer"):
        starting_as("be", 2, None)
    with pytest.raises(SettingError, match="below the model's 64"):
        starting_as("rare", 2)


def test_the_counts_for_llama_7b():
    with torch.device("meta"):
        base = transformers.LlamaForCausalLM(transformers.LlamaConfig())
    counts = [
        PeftModel(base, kind()).get_trainable_parameter_count() for kind in (PromptTuningConfig, PrefixTuningConfig)
    ]
    assert counts == [20 * 4096, 20 * 32 * 2 * 4096]


@ALL
def test_a_folder_loads_beside_another_adapter(method, tmp_path):
    saved, model = adapted(method), PeftModel(llm(), LoraConfig())
    saved.save_adapters(tmp_path)
    model.load_adapters(tmp_path, "virtual")
    assert_close(logits_alone(model, _START), logits_alone(llm(), _START))
    model.set_active_adapter("virtual")
    assert_identical(logits_alone(model, _START), logits_alone(saved, _START))


def test_a_prefix_of_the_same_size_for_other_heads_is_refused(tmp_path):
    adapted("prefix").save_adapters(tmp_path)
    with pytest.raises(InputError, match=r"num_attention_heads is 2\. Here it is 4"):
        PeftModel.from_pretrained(llm(num_key_value_heads=4, head_dim=4), tmp_path, check_base=False)


@BOTH
def test_the_first_format_still_loads(method):
    model = PeftModel.from_pretrained(llm(), Path(__file__).parent / f"{method}_format_1")
    table = model._active_companion.embeddings
    assert_identical(table.flatten(), torch.arange(table.numel()) / 64)
    assert_close(logits_alone(model, _START), reference(model, _START))
