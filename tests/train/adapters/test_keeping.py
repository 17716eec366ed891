"""What was trained is what is merged, saved and loaded."""

import json

import peft
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from curate.errors import CurateError, InputError, SettingError
from curate_train import LoraConfig, LoraLayer, PeftModel, PromptTuningConfig, load_model, save_model
from curate_train.models.tokenizer import tokenizer_of
from tiny_llms import VOCAB, counting, disturbed, llm, logits_alone, sft, trainable, with_lora

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = list(range(1, 13))


@pytest.fixture
def base(tmp_path):
    llm().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.parametrize(
    ("change", "dtype", "merged"),
    [(2**-10, None, 1 + 2**-10), (2**-10, torch.bfloat16, 1), (0.5 + 2**-10, None, 1.5), (0, None, 1)],
)
def test_a_merge_widens_only_where_bf16_would_lose_the_change(change, dtype, merged, caplog):
    """From 1 to 2, BF16 has steps of 2**-7."""
    model = PeftModel(nn.Sequential(nn.Linear(1, 1)).bfloat16(), LoraConfig(r=1, lora_alpha=1, target_modules=["0"]))
    for weight in model.parameters():
        nn.init.ones_(weight)
    nn.init.constant_(model.wrapped[0].adapter.lora_B, change)
    with pytest.raises(SettingError, match="dtype must be"):
        model.merge_and_unload("fp32")
    layer, widened = model.merge_and_unload(dtype)[0], merged == 1 + 2**-10
    assert (layer.weight.item(), layer.bias.dtype) == (merged, torch.float32 if widened else torch.bfloat16)
    assert ("round away 100%" in caplog.text) == widened


def test_one_layer_merges_by_itself():
    base = nn.Linear(2, 2, bias=False)
    nn.init.eye_(base.weight)
    adapter = LoraLayer(torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0], [4.0]]), alpha=2, dropout=0)
    assert adapter.merge_weights(base).weight.tolist() == [[1 + 6, 12], [8, 1 + 16]]


def test_a_merged_wrapper_does_not_train_and_its_model_names_no_source(base, tmp_path):
    model = with_lora(load_model(base))
    merged = model.merge_and_unload()
    with pytest.raises(SettingError, match="was merged"):
        sft(model).train(counting(2))
    with_lora(merged).save_adapters(tmp_path / "second")
    with pytest.raises(InputError, match="names no base model"):
        load_model(tmp_path / "second")


def test_an_adapter_is_not_loaded_on_a_base_that_has_changed(base, tmp_path):
    with_lora(load_model(base)).save_adapters(tmp_path / "early")
    sft(tuned := load_model(base), learning_rate=1e-4).train(counting(2))
    with_lora(tuned).save_adapters(tmp_path / "on_tuned")
    with pytest.raises(InputError, match=r"weights differ|names no base model"):
        load_model(tmp_path / "on_tuned")
    with_lora(llm()).merge_and_unload().save_pretrained(base)
    with pytest.raises(InputError, match="weights differ"):
        load_model(tmp_path / "early")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_weights_that_the_user_unfroze_are_saved(kind, tmp_path):
    """GPT-2's head is tied to its embeddings."""
    model = with_lora(llm(kind))
    model.get_input_embeddings().requires_grad_(True)
    (model.model.norm if kind == "llama" else model.transformer.ln_f).weight.requires_grad_(True)
    sft(model).train(counting(4))
    model.set_active_adapter("default")
    model.save_adapters(tmp_path)
    for reader in (PeftModel, peft.PeftModel):
        assert_close(logits_alone(reader.from_pretrained(llm(kind), tmp_path), IDS), logits_alone(model, IDS))


def test_an_unfrozen_weight_under_an_adapter_is_refused(tmp_path):
    model = with_lora(llm())
    model.model.layers[0].mlp.up_proj.weight.requires_grad_(True)
    with pytest.raises(SettingError, match=r"layers\.0\.mlp\.up_proj\.weight .* unfrozen.*merge_and_unload"):
        model.save_adapters(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("early", [False, True])
def test_resized_embeddings_are_saved_and_come_back(tied, early, tmp_path):
    llm(tie_word_embeddings=tied).save_pretrained(tmp_path / "base")
    model = load_model(tmp_path / "base")
    (model := model if early else with_lora(model)).resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    model, ids = with_lora(model) if early else model, [*IDS, VOCAB + 2]
    expected = logits_alone(model, ids)
    for folder in ("first", "second"):
        model.save_adapters(tmp_path / folder)
        model = load_model(tmp_path / folder)
        assert_close(logits_alone(model, ids), expected)
    (base := load_model(tmp_path / "base")).resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    assert_close(logits_alone(peft.PeftModel.from_pretrained(base, tmp_path / "first"), ids), expected)


def test_an_adapter_goes_neither_into_a_models_folder_nor_onto_a_file(tmp_path):
    save_model(llm(), tmp_path)
    with pytest.raises(SettingError, match="holds a model"):
        with_lora(llm()).save_adapters(tmp_path)
    with pytest.raises(CurateError, match="could not be written"):
        with_lora(llm()).save_adapters(tmp_path / "config.json")


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with_lora(llm()).save_adapters("~/adapter")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["r"] == 4
    PeftModel.from_pretrained(llm(), "~/adapter").load_adapters("~/adapter", "second")


def test_what_is_set_on_the_wrapper_reaches_the_model(tmp_path):
    model, tokenizer = disturbed(PeftModel(llm(), PromptTuningConfig())), object()
    model.tokenizer = tokenizer
    assert tokenizer_of(model) is tokenizer is model.tokenizer
    del model.tokenizer
    model.lm_head = nn.Linear(32, VOCAB, bias=False)
    assert "wrapped.lm_head.weight" in trainable(model)
    model.save_adapters(tmp_path)
    assert_close(logits_alone(PeftModel.from_pretrained(llm(), tmp_path), IDS), logits_alone(model, IDS))
