"""Bases that change under an adapter, or that use their layers in unusual ways."""

import copy
import json

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import curate_train
from curate.errors import InputError, SettingError
from curate_train import AdaLoraConfig, DyLoraConfig, IA3Config, LoftQConfig, LoraConfig, PeftModel, load_model
from curate_train.models import loading
from curate_train.models.quantized import packed_digest
from tiny_alignment import trainer
from tiny_llms import counting, disturbed, llm, sft, trainable
from transformers_names import enable_checkpointing

pytestmark = pytest.mark.usefixtures("no_reports")
IDS = torch.tensor([[3, 9, 27, 17, 51], [4, 8, 16, 32, 1]])
ALL = {"target_modules": "all-linear"}


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS).logits


def transfer(model):
    config = curate_train.FineTuneConfiguration(device="cpu", precision="fp32", progress=False, learning_rate=0.02)
    return curate_train.TransferLearning(model, config)


def classifier():
    config = llm(pad_token_id=0, num_labels=3).config
    torch.manual_seed(0)
    return transformers.AutoModelForSequenceClassification.from_config(config)


@pytest.fixture
def base(tmp_path):
    llm().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def test_loftq_does_not_write_over_a_model_that_is_named_as_its_own_base(base, tmp_path):
    before, model = (base / "model.safetensors").read_bytes(), PeftModel(load_model(base), LoftQConfig())
    with pytest.raises(SettingError, match="holds something else"):
        model.save_adapters(tmp_path)
    assert (base / "model.safetensors").read_bytes() == before
    for _ in range(2):
        model.save_adapters(tmp_path / "adapter")


def test_a_head_that_was_replaced_is_the_one_that_is_saved(tmp_path):
    model = PeftModel(classifier(), LoraConfig())
    transfer(model).replace_head("wrapped.score", ["a", "b", "c"]).train(({"input_ids": IDS}, torch.tensor([0, 2])))
    trained = logits(model)
    with model.disable_adapters():
        assert_close(logits(model), logits(classifier()))
    model.save_adapters(tmp_path)
    assert_close(logits(PeftModel.from_pretrained(classifier(), tmp_path)), trained)
    assert model.config.id2label == {0: "a", 1: "b", 2: "c"}
    model.score = nn.Sequential(nn.Linear(32, 3))
    with pytest.raises(SettingError, match="no longer in the model"):
        model.save_adapters(tmp_path)


@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_that_train_whole_can_be_resized_afterwards(tmp_path, tied):
    model = PeftModel(llm(tie_word_embeddings=tied), LoraConfig(modules_to_save=["embed_tokens", "lm_head"]))
    model.resize_token_embeddings(70, mean_resizing=False)
    sft(model, batch_size=4).train(counting(8))
    model.save_adapters(tmp_path)
    assert_close(logits(PeftModel.from_pretrained(llm(tie_word_embeddings=tied), tmp_path)), logits(model))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("kind", [LoraConfig, IA3Config])
@pytest.mark.parametrize("padded", [False, True])
def test_torchs_own_encoder_infers_with_the_adapter(kind, padded):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), 2)
    model, x = disturbed(PeftModel(encoder, kind(**ALL))), torch.randn(2, 5, 16)
    padding = {"src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])} if padded else {}
    expected = model.train()(x, **padding)[:, :3]
    with torch.no_grad():
        assert_close(model.eval()(x, **padding)[:, :3], expected, atol=1e-5, rtol=1e-4)


def test_batch_norms_of_the_base_keep_their_statistics(tmp_path):
    plain, x = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)), 2 + 3 * torch.randn(32, 4)
    model = PeftModel(copy.deepcopy(plain), LoraConfig(**ALL))
    transfer(model).train((x, (x[:, 0] > 2).long()))
    model.save_adapters(tmp_path)
    assert_close(PeftModel.from_pretrained(plain, tmp_path).eval()(x), model.eval()(x))


def test_layers_that_could_not_work_are_no_targets():
    twice = nn.Linear(8, 8)
    with pytest.raises(SettingError, match="several names"):
        PeftModel(nn.Sequential(twice, nn.Tanh(), twice), LoraConfig(**ALL))
    model = PeftModel(llm("mamba"), LoraConfig(**ALL))
    model(input_ids=IDS, labels=IDS).loss.backward()
    assert all(weight.grad is not None for weight in trainable(model).values())


@pytest.mark.parametrize("with_hooks", [False, True])
def test_dylora_has_the_same_gradients_with_reentrant_checkpointing(with_hooks):
    found = []
    for checkpoints in (False, True):
        model = disturbed(PeftModel(llm(), DyLoraConfig(max_r=64, **ALL)))
        if checkpoints:
            enable_checkpointing(model, {"use_reentrant": True})
        if with_hooks:
            model.step_hooks().before_step(1)
        torch.manual_seed(0)
        model(input_ids=IDS, labels=IDS).loss.backward()
        found.append({name: weight.grad for name, weight in trainable(model).items()})
    assert_close(*found)


@pytest.mark.parametrize("name", ["DPO", "KTO", "DrGRPO", "PPO"])
def test_dylora_is_refused_where_the_policy_is_compared_with_itself(name):
    with pytest.raises(SettingError, match="DyLoRA"):
        trainer(name, PeftModel(llm(), DyLoraConfig()))


def test_an_adapter_gets_the_quantised_base_that_it_was_trained_on(base, tmp_path):
    model = disturbed(PeftModel(load_model(base, dtype="bfloat16", quantize="nf4"), LoraConfig()))
    model.save_adapters(folder := tmp_path / "adapter")
    with pytest.raises(InputError, match='quantize="nf4"'):
        PeftModel.from_pretrained(load_model(base), folder)
    assert packed_digest(load_model(base, dtype="float32", quantize="nf4")) != packed_digest(model)
    widened = load_model(folder, dtype="float32")
    assert packed_digest(widened) == packed_digest(load_model(folder)) == packed_digest(model)
    assert_close(logits(widened), logits(model.float()))


def test_the_revision_that_a_folder_names_is_loaded(base, tmp_path, monkeypatch):
    PeftModel(load_model(base), LoraConfig()).save_adapters(folder := tmp_path / "adapter")
    file, asked = folder / "adapter_config.json", []
    file.write_text(json.dumps(json.loads(file.read_text()) | {"revision": "step1000"}))
    monkeypatch.setattr(loading, "load_tokenizer", lambda _, revision: asked.append(revision))
    load_model(folder)
    assert asked == ["step1000"]


def test_adalora_needs_gradients_and_survives_a_cast():
    model = PeftModel(llm(), AdaLoraConfig(total_steps=4)).to(torch.bfloat16)
    with pytest.raises(SettingError, match="before zero_grad"):
        model.step_hooks().after_update(1)
    sft(model, batch_size=2, max_steps=4).train(counting(8))
    assert model._active_companion.kept.sum() == 4 * len(model._active_companion.kept)


def test_loading_another_adapter_leaves_what_was_unfrozen(tmp_path):
    model = PeftModel(llm(), LoraConfig())
    model.save_adapters(tmp_path)
    model.model.norm.requires_grad_(True)
    before = trainable(model).keys()
    model.load_adapters(tmp_path, "other")
    assert trainable(model).keys() == before


def test_predict_keeps_a_last_input_that_might_be_labels():
    class Masked(nn.Linear):
        def forward(self, x, mask=1):
            return super().forward(x * mask)

    model, x, mask = Masked(4, 2), torch.randn(6, 4), torch.rand(6, 4).round()
    learning = transfer(model)
    learning.train(data := (x, mask, torch.arange(6) % 2))
    for given in ((x, mask), data):
        assert_close(learning.predict(given), model(x, mask))
