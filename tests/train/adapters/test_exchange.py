"""Folders and gradients, with peft as the oracle."""

import json
import logging

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from curate.errors import InputError
from curate_train import (
    AdaLoraConfig,
    DoraConfig,
    DyLoraConfig,
    IA3Config,
    LohaConfig,
    LokrConfig,
    LoraConfig,
    PeftModel,
    VeraConfig,
    load_model,
    save_model,
)
from curate_train.adapters.saving import stored
from tiny_llms import assert_identical, counting, disturbed, llm, logits_alone, plain_loss, sft, trainable, with_lora

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:The following rank_pattern")
IDS = list(range(1, 13))
ALL = {"target_modules": "all-linear"}
PATTERNS = {"rank_pattern": {"1.mlp.up_proj": 2, "[qk]_proj": 3}, "alpha_pattern": {"down_proj": 20}}


def descend(model):
    loss = plain_loss(model, counting(2))
    loss.backward()
    torch.optim.SGD(trainable(model).values(), lr=1.0).step()


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("qwen2", peft.LoraConfig(use_rslora=True, **PATTERNS, **ALL)),
        ("qwen2", peft.LoraConfig(target_modules=["q_proj", "absent"], layers_to_transform=1, rank_pattern={"x": 1})),
        ("gpt2", peft.LoraConfig(target_modules=["c_proj"], layers_to_transform=[0], layers_pattern="h")),
        ("qwen2", peft.LoraConfig(target_modules=".*_proj", exclude_modules=["0.mlp.up_proj", "k_proj"])),
        ("gpt2", peft.LoraConfig(modules_to_save=["lm_head", "ln_1"])),
        ("qwen2", peft.LoraConfig(target_modules=["up_proj", "v_proj"], modules_to_save=["embed_tokens", "1.mlp"])),
        ("qwen2", peft.LoraConfig(use_dora=True, lora_alpha=20, **PATTERNS, **ALL)),
        ("gpt2", peft.LoraConfig(use_dora=True, bias="all")),
        ("qwen2", peft.LoHaConfig(r=3, alpha=20, **ALL)),
        ("qwen2", peft.LoHaConfig(r=8, **ALL)),
        ("qwen2", peft.LoKrConfig(**ALL)),
        ("qwen2", peft.LoKrConfig(r=1, decompose_both=True, **ALL)),
        *(("qwen2", peft.LoKrConfig(r=2, decompose_factor=factor, **ALL)) for factor in (3, 16)),
        ("qwen2", peft.IA3Config()),
        ("gpt2", peft.IA3Config()),
        ("qwen2", peft.VeraConfig(r=8, **ALL)),
        ("gpt2", peft.VeraConfig(r=8, save_projection=False, projection_prng_key=3)),
        ("qwen2", peft.AdaLoraConfig(total_step=10, **ALL)),
    ],
    ids=lambda each: getattr(getattr(each, "peft_type", None), "value", each),
)
def test_a_folder_of_peft_gives_its_logits_and_gradients_and_goes_back(kind, config, tmp_path):
    theirs = disturbed(peft.get_peft_model(llm(kind), config))
    theirs.save_pretrained(tmp_path / "theirs")
    ours = PeftModel.from_pretrained(llm(kind), tmp_path / "theirs")
    assert_close(logits_alone(ours, IDS), logits_alone(theirs, IDS), atol=1e-4, rtol=0)
    assert ours.get_trainable_parameter_count() == theirs.get_nb_trainable_parameters()[0]
    descend(ours), descend(theirs)
    expected = peft.get_peft_model_state_dict(theirs)
    found = {key: tensor.detach() for key, tensor in stored(ours, "default").items() if key in expected}
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    ours.save_adapters(tmp_path / "ours")
    back = peft.PeftModel.from_pretrained(llm(kind), tmp_path / "ours")
    assert_close(logits_alone(back, IDS), logits_alone(ours, IDS), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("error:.*(Unexpected keyword|missing adapter keys)")
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        *(("llama", kind()) for kind in (DoraConfig, LohaConfig, LokrConfig, IA3Config, VeraConfig, DyLoraConfig)),
        *(("gpt2", kind()) for kind in (DoraConfig, IA3Config, VeraConfig, DyLoraConfig)),
        ("gpt2", AdaLoraConfig(total_steps=5)),
        ("llama", IA3Config(target_modules=["up_proj"], target_modules_for_feedforward=["1.mlp.up_proj"])),
        ("llama", IA3Config(target_modules_for_feedforward=[])),
        ("llama", LoraConfig(rank_pattern={"q_proj": 2, "0.self_attn.q_proj": 3}, use_rslora=True)),
    ],
    ids=lambda each: each if isinstance(each, str) else type(each).__name__,
)
def test_peft_loads_our_folder(kind, config, tmp_path):
    ours = disturbed(PeftModel(llm(kind), config)).eval()
    ours.save_adapters(tmp_path)
    theirs = peft.PeftModel.from_pretrained(llm(kind), tmp_path)
    assert_close(logits_alone(theirs, IDS), logits_alone(ours, IDS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "config", [peft.LoraConfig(use_dora=True, lora_dropout=0.3), peft.VeraConfig(r=8, vera_dropout=0.3)]
)
def test_dropout_acts_where_it_does_in_peft(config, tmp_path):
    (theirs := disturbed(peft.get_peft_model(llm("qwen2"), config))).save_pretrained(tmp_path)
    results = []
    for model in (PeftModel.from_pretrained(llm("qwen2"), tmp_path), theirs):
        torch.manual_seed(0)
        results.append(logits_alone(model, IDS))
    assert_close(*results)
    assert not torch.allclose(results[0], logits_alone(theirs.eval(), IDS), atol=1e-4)


@pytest.mark.parametrize("kind", [LohaConfig, LokrConfig])
def test_peft_refuses_what_it_cannot_put_on_conv1d(kind, tmp_path):
    PeftModel(llm("gpt2"), kind()).save_adapters(tmp_path)
    with pytest.raises((TypeError, ValueError), match="not supported"):
        peft.PeftModel.from_pretrained(llm("gpt2"), tmp_path)


def test_an_option_that_we_lack_is_named(tmp_path):
    peft.get_peft_model(llm(), peft.LoHaConfig(rank_dropout=0.1, **ALL)).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"not supported: rank_dropout=0\.1"):
        PeftModel.from_pretrained(llm(), tmp_path)


def test_a_head_that_trains_whole_leaves_its_tied_embeddings_alone(tmp_path):
    model, plain = with_lora(llm("gpt2"), modules_to_save=["lm_head"]), llm("gpt2")
    sft(model).train(counting(8))
    tuned = logits_alone(model, IDS)
    with model.disable_adapters():
        assert model.lm_head.weight is model.transformer.wte.weight
        assert logits_alone(model, IDS).equal(logits_alone(plain, IDS))
    save_model(model.merge_and_unload(), tmp_path)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(logits_alone(merged, IDS), tuned, atol=1e-4, rtol=0)
    assert merged.transformer.wte.weight.equal(plain.transformer.wte.weight)


def test_a_classifiers_new_head_trains_and_is_saved_unasked(tmp_path):
    def classifier(seed):
        torch.manual_seed(seed)
        model = transformers.LlamaForSequenceClassification(llm().config)
        model.model = llm().model
        return model

    ours, ids = with_lora(classifier(0)), torch.tensor([IDS])
    assert [path for path in trainable(ours) if "score" in path] == ["wrapped.score.weight"]
    ours.save_adapters(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["task_type"] == "SEQ_CLS"
    for kind in (peft.PeftModel, PeftModel):
        assert_close(kind.from_pretrained(classifier(1), tmp_path)(ids).logits, ours(ids).logits)


def test_a_module_can_join_the_active_adapter_later(tmp_path):
    model = with_lora(llm("qwen2"), bias_mode="all")
    before = logits_alone(model, IDS)
    model._train_whole("model.norm")
    assert logits_alone(model, IDS).equal(before)
    disturbed(model).save_adapters(tmp_path)
    assert not model.model.norm.weight.equal(llm("qwen2").model.norm.weight)
    assert_identical(logits_alone(PeftModel.from_pretrained(llm("qwen2"), tmp_path), IDS), logits_alone(model, IDS))


def test_a_tuned_twin_of_the_base_is_refused_unless_that_is_meant(tmp_path):
    def twin():
        model = llm()
        model.model.layers[1].mlp.up_proj.weight.data *= 1.02
        return model

    with_lora(llm()).save_adapters(tmp_path)
    message = r"1 of 21 weights differ.*model\.layers\.1\.mlp\.up_proj\.weight.*check_base=False"
    with pytest.raises(InputError, match=message):
        PeftModel.from_pretrained(twin(), tmp_path)
    model = PeftModel.from_pretrained(twin(), tmp_path, check_base=False)
    with pytest.raises(InputError, match=message):
        model.load_adapters(tmp_path, "second")
    model.load_adapters(tmp_path, "second", check_base=False)
    assert list(model.peft_config) == ["default", "second"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_base_may_be_in_another_format_and_have_another_adapter_active(dtype, tmp_path):
    with_lora(llm("qwen2").to(dtype)).save_adapters(tmp_path)
    model = with_lora(llm("qwen2"), bias_mode="all", modules_to_save=["norm"])
    model.load_adapters(tmp_path, "narrow")
    model.save_adapters(tmp_path, "narrow")
    assert PeftModel.from_pretrained(llm("qwen2").to(dtype), tmp_path).active_adapter == "default"


def test_a_folder_of_peft_is_checked_by_its_bases_name(tmp_path, caplog):
    llm().save_pretrained(tmp_path / "base")
    theirs = peft.get_peft_model(llm(), peft.LoraConfig())
    theirs.peft_config["default"].base_model_name_or_path = "maker/small-instruct"
    theirs.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)

    def load(name):
        base = load_model(tmp_path / "base")
        base.name_or_path = name
        return PeftModel.from_pretrained(base, tmp_path / "adapter")

    with pytest.raises(InputError, match="made for maker/small-instruct, does not fit maker/small:"):
        load("maker/small")
    with caplog.at_level(logging.WARNING, "curate"):
        load("mirror/Small-Instruct")
        assert not caplog.text
        load(str(tmp_path / "base"))
    assert "was made for maker/small-instruct" in caplog.text
