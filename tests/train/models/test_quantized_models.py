import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from curate import CurateError
from curate_train import PeftModel, QLoraConfig, load_model, save_model
from curate_train.models import nf4_loading
from curate_train.models.quantized import quantized_layers
from tiny_llms import assert_identical, counting, llm, logits_alone, sft

IDS = [5, 9, 2, 30, 17, 4]
_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}


def load(folder, **settings):
    return load_model(folder, dtype=torch.float32, **settings)


def through_bitsandbytes(folder, **settings):
    """In training mode, since on some CPUs a pass in eval mode repacks its weights for BF16."""
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **settings).train()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {}), ("llama", {"tie_word_embeddings": True}), ("gpt2", {}), ("mixtral", _EXPERTS), ("mamba", {})],
)
def test_quantising_while_loading_equals_quantising_afterwards(tmp_path, kind, settings):
    original = llm(kind, **settings)
    original.generation_config.max_new_tokens = 7
    original.save_pretrained(tmp_path / "whole", max_shard_size="20kB")
    early = load(tmp_path / "whole", quantize="nf4")
    late = load(tmp_path / "whole")
    QLoraConfig(target_modules="all-linear")._prepare_base(late)
    assert quantized_layers(early) and not early.training
    assert_identical(early.state_dict(), late.state_dict())
    assert (early.name_or_path, early.generation_config.max_new_tokens) == (late.name_or_path, 7)
    assert (early.lm_head.weight is early.get_input_embeddings().weight) == original.config.tie_word_embeddings
    save_model(early, tmp_path / "packed")
    assert_identical(logits_alone(load(tmp_path / "packed"), IDS), logits_alone(late, IDS))


def test_no_linear_weight_is_read_before_its_turn_or_kept_after_it(tmp_path, monkeypatch):
    llm(intermediate_size=40).save_pretrained(tmp_path)
    read, held, most = nf4_loading.WeightFiles.read, [], []

    def watched(checkpoint, key):
        tensor = read(checkpoint, key)
        if "proj" in key:
            held.append(torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()))
            most.append(sum(not ref.expired() for ref in held))
        return tensor

    monkeypatch.setattr(nf4_loading.WeightFiles, "read", watched)
    assert len(quantized_layers(load(tmp_path, quantize="nf4"))) == 14
    assert most == [1] * 14


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_a_quantised_model_keeps_no_mapping_of_its_files(tmp_path):
    llm().save_pretrained(tmp_path / "whole")
    first = load(tmp_path / "whole", quantize="nf4")
    save_model(first, tmp_path / "packed")
    second = load(tmp_path / "packed")
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert_identical(first.state_dict(), second.state_dict())


def test_a_checkpoint_of_the_bare_model_in_another_dtype(tmp_path):
    original = llm("gpt2").eval()
    original.transformer.save_pretrained(tmp_path)
    QLoraConfig()._prepare_base(original.bfloat16())
    assert_identical(load_model(tmp_path, quantize="nf4", dtype=torch.bfloat16).state_dict(), original.state_dict())


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("double_quant", [False, True])
def test_folders_pass_to_and_from_transformers_with_bitsandbytes(tmp_path, kind, double_quant):
    # On a CPU, bitsandbytes unpacks wrongly where a row is not whole blocks.
    llm(kind, hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(tmp_path / "whole")
    ours = load(tmp_path / "whole", quantize="nf4", double_quant=double_quant)
    save_model(ours, tmp_path / "ours")
    torch.testing.assert_close(logits_alone(through_bitsandbytes(tmp_path / "ours"), IDS), logits_alone(ours, IDS))
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=double_quant
    )
    theirs = through_bitsandbytes(tmp_path / "whole", quantization_config=settings)
    theirs.save_pretrained(tmp_path / "theirs")
    loaded = load(tmp_path / "theirs")
    assert quantized_layers(loaded).keys() == quantized_layers(ours).keys()
    torch.testing.assert_close(logits_alone(loaded, IDS), logits_alone(theirs, IDS))


def test_bad_requests_are_refused(tmp_path):
    llm().save_pretrained(tmp_path / "whole")
    model = load(tmp_path / "whole", quantize="nf4")
    save_model(model, tmp_path / "packed")
    for action, message in [
        (lambda: load(tmp_path / "whole", quantize="int8"), 'must be "nf4"'),
        (lambda: load(tmp_path / "whole", double_quant=False), "goes with"),
        (lambda: load(tmp_path / "packed", quantize="nf4", double_quant=False), "cannot be changed"),
        (lambda: model.save_pretrained(tmp_path / "lost"), "Use save_model"),
        (lambda: sft(model).train(counting(4)), "Quantised weights cannot train"),
        (lambda: PeftModel(model, QLoraConfig(double_quant=False)), "the opposite"),
    ]:
        with pytest.raises(CurateError, match=message):
            action()


KEY = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("packed", "damage", "message"),
    [
        (False, lambda tensors: tensors.pop(KEY), "lacks 1 of"),
        (False, lambda tensors: tensors[KEY][3].fill_(torch.nan), "up_proj is not finite"),
        (False, lambda tensors: tensors.update({KEY: tensors[KEY][1:]}), "could not be loaded"),
        (True, lambda tensors: tensors.update({KEY: tensors[KEY][1:]}), "up_proj.weight is damaged"),
        (True, lambda tensors: tensors.pop(f"{KEY}.nested_absmax"), "up_proj.weight is damaged"),
        (True, lambda tensors: tensors.pop(f"{KEY}.quant_state.bitsandbytes__nf4"), "could not be loaded"),
    ],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, packed, damage, message):
    model = llm()
    if packed:
        QLoraConfig()._prepare_base(model)
    save_model(model, tmp_path)
    tensors = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    damage(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(CurateError, match=message):
        load(tmp_path, quantize="nf4")


def test_other_quantisations_and_pickled_weights_are_refused(tmp_path):
    llm().save_pretrained(tmp_path)
    Path(tmp_path / "model.safetensors").unlink()
    with pytest.raises(CurateError, match="while loading needs"):
        load(tmp_path, quantize="nf4")
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": {"quant_method": "gptq"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CurateError, match="not in NF4"):
        load(tmp_path, quantize="nf4")
