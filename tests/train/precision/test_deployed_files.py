"""`deployed_format_1/logits.json` was computed by transformers 5.27 with compressed-tensors 0.21, from that folder."""

import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import tiny_alignment
from curate import CurateError
from curate_train import load_model, load_reward_model, quantize_for_deployment, save_model
from curate_train.models.scoring import give_scalar_head
from tiny_llms import assert_identical, counting, llm, logits_alone, sft, weights

FIXTURE, IDS = Path(__file__).with_name("deployed_format_1"), list(range(3, 11))
WEIGHTS = "model.safetensors"


@pytest.mark.parametrize(
    ("format", "kind", "tied"),
    [("fp16", "llama", True), ("int4", "llama", False), ("int8", "gemma2", True), ("int4", "gpt2", True)],
)
def test_the_folder_loads_exactly_and_still_refuses_to_train(tmp_path, format, kind, tied):
    model = quantize_for_deployment(llm(kind, tie_word_embeddings=tied), format)
    model.generation_config.max_length = 77
    save_model(model, tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors"}
    loaded = load_model(tmp_path)
    assert_identical(weights(loaded), weights(model))
    assert_identical(logits_alone(loaded, IDS), logits_alone(model, IDS))
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    assert loaded.generation_config.max_length == 77
    with pytest.raises(CurateError, match="quantised for deployment"):
        sft(loaded).train(counting(2))
    with pytest.raises(CurateError, match=f"quantised already, in {format}"):
        load_model(tmp_path, quantize="nf4")


@pytest.mark.parametrize("format", ["fp16", "int4"])
def test_a_reward_model_loads_exactly_and_still_refuses_to_train(tmp_path, format):
    give_scalar_head(model := llm())
    torch.nn.init.normal_(model.score.weight)
    save_model(quantize_for_deployment(model, format), tmp_path)
    loaded, ids = load_reward_model(tmp_path), torch.tensor([IDS])
    assert_identical(loaded(ids).logits, model(ids).logits)
    with pytest.raises(CurateError, match="quantised for deployment"):
        tiny_alignment.trainer("RewardModel", loaded).train(tiny_alignment.pairs(2))


@pytest.mark.parametrize(("format", "kind"), [("fp16", "llama"), ("int8", "gemma2"), ("int4", "gpt2")])
def test_the_model_outlasts_pickling_and_tying(format, kind):
    model = quantize_for_deployment(llm(kind, tie_word_embeddings=True), format)
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    loaded.tie_weights()
    assert_identical(logits_alone(loaded, IDS), logits_alone(model, IDS))
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    with pytest.raises(CurateError, match="quantised for deployment"):
        sft(loaded).train(counting(2))


def test_a_bf16_model_loads_exactly(tmp_path):
    save_model(model := quantize_for_deployment(llm().bfloat16(), "int4"), tmp_path)
    assert_identical(weights(load_model(tmp_path, dtype="bfloat16")), weights(model))


@pytest.mark.parametrize(("format", "in_blocks", "in_table"), [("fp16", 16, 16), ("int8", 8, 8), ("int4", 4.5, 8)])
def test_the_folder_is_as_small_as_the_docs_say(tmp_path, format, in_blocks, in_table):
    """With SmolLM2-135M's width, and its share of tied embeddings."""
    sizes = {"hidden_size": 576, "intermediate_size": 192, "num_hidden_layers": 1, "vocab_size": 192}
    model = llm(**sizes, head_dim=32, tie_word_embeddings=True)
    table, blocks = model.lm_head.weight.numel(), sum(weight.numel() for weight in model.model.layers.parameters())
    save_model(quantize_for_deployment(model, format), tmp_path)
    claimed = (blocks * in_blocks + table * in_table) / 8
    assert claimed < (tmp_path / WEIGHTS).stat().st_size < 1.04 * claimed
    assert sum(weight.nbytes for weight in model.parameters()) < 1.04 * claimed


def test_plain_transformers_loads_fp16(tmp_path):
    save_model(model := quantize_for_deployment(llm(), "fp16"), tmp_path)
    assert_identical(logits_alone(AutoModelForCausalLM.from_pretrained(tmp_path), IDS), logits_alone(model, IDS))


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_transformers_finds_no_weight_that_it_could_mistake_in_a_conv1d(tmp_path, format):
    save_model(model := quantize_for_deployment(llm("gpt2"), format), tmp_path)
    assert load_file(tmp_path / WEIGHTS)["transformer.h.0.attn.c_proj.weight"].ndim == 3
    assert_identical(weights(load_model(tmp_path)), weights(model))


def test_format_1_gives_what_transformers_gave_and_is_still_what_is_written(tmp_path):
    model = load_model(FIXTURE)
    expected = torch.tensor(json.loads((FIXTURE / "logits.json").read_text()))
    torch.testing.assert_close(logits_alone(model, IDS)[-1], expected, atol=1e-5, rtol=1e-4)
    save_model(model, tmp_path)
    assert_identical(load_file(tmp_path / WEIGHTS), load_file(FIXTURE / WEIGHTS))
    new, old = (json.loads((folder / "config.json").read_text()) for folder in (tmp_path, FIXTURE))
    assert new["quantization_config"] == old["quantization_config"]


def test_save_pretrained_would_write_what_nothing_loads(tmp_path):
    with pytest.raises(CurateError, match="Use save_model"):
        load_model(FIXTURE).save_pretrained(tmp_path)


UP, DOWN = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.down_proj.weight"


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        (f"{UP}_scale", lambda tensor: tensor[:1], "damaged"),
        (f"{UP}_scale", lambda tensor: tensor * torch.nan, "damaged"),
        (f"{UP}_packed", lambda tensor: tensor.float(), "damaged"),
        (f"{DOWN}_scale", None, "damaged: it has no scales"),
        (f"{UP}_scale", None, "lacks 1 of the model's weights"),
        (f"{UP}_packed", None, "lacks 1 of the model's weights"),
    ],
)
def test_a_damaged_weight_is_an_error(tmp_path, key, change, message):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    tensors = load_file(FIXTURE / WEIGHTS)
    own = tensors.pop(key)
    save_file(tensors | ({key: change(own)} if change else {}), tmp_path / WEIGHTS)
    with pytest.raises(CurateError, match=message):
        load_model(tmp_path)


def test_a_later_format_is_refused(tmp_path):
    config = json.loads((FIXTURE / "config.json").read_text())
    config["curate_deployment"]["format_version"] = 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CurateError, match="Upgrade curate-llm"):
        load_model(tmp_path)
