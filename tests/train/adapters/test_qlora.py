import copy
import json
import shutil
import weakref
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import curate_train
from curate.errors import InputError, SettingError
from curate_train import Callback, LoftQConfig, LoraConfig, PeftModel, QLoraConfig, load_model, save_model
from curate_train.models.quantized import dequantize_model, packed_digest, quantized_layers
from curate_train.precision import nf4, nf4_layer
from tiny_llms import (
    assert_identical,
    counting,
    disturbed,
    gradients,
    llm,
    logits_alone,
    plain_loss,
    sft,
    trainable,
    weights,
)

IDS, ROWS = [5, 9, 2, 30, 17, 4], counting(16)
ALL = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
# On a CPU, bitsandbytes unpacks wrongly where a row is not whole blocks.
WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
KINDS, CONFIGS = ["llama", "gpt2"], [QLoraConfig, LoftQConfig]


def quantized(kind="llama"):
    QLoraConfig()._prepare_base(model := llm(kind))
    return model


def unpacked(model):
    dequantize_model(model := copy.deepcopy(model))
    return model


def saved_base(folder, kind="llama", **settings):
    llm(kind, **settings).save_pretrained(folder / "whole")
    return load_model(folder / "whole", dtype=torch.float32)


def assert_same_logits(ours, theirs):
    assert_close(logits_alone(ours, IDS), logits_alone(theirs, IDS), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("settings", [{}, ALL, ALL | {"lora_dropout": 0.2}])
def test_it_is_lora_on_the_unpacked_weights_in_train_eval_and_train(kind, settings):
    ours = disturbed(PeftModel(llm(kind), QLoraConfig(**settings)))
    plain = disturbed(PeftModel(unpacked(quantized(kind)), LoraConfig(**settings)))
    assert len(quantized_layers(ours)) == {"llama": 14, "gpt2": 8}[kind]
    assert ours.get_total_parameter_count() == plain.get_total_parameter_count()
    for training in (True, False, True):
        found = []
        for model in (ours, plain):
            torch.manual_seed(0)
            found.append(gradients(model.train(training), plain_loss(model, ROWS[:2])))
        assert_close(*found)


OTHERS = ["DoraConfig", "LohaConfig", "LokrConfig", "IA3Config", "VeraConfig", "AdapterConfig", "DyLoraConfig"]
OTHERS += ["AdaLoraConfig", "PrefixTuningConfig", "PromptTuningConfig"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", OTHERS)
def test_every_other_method_works_on_a_quantised_base(kind, name):
    config = getattr(curate_train, name)(**{"total_steps": 10} if name == "AdaLoraConfig" else {})
    base = quantized(kind).eval()
    plain, ours = (disturbed(PeftModel(each, config)) for each in (unpacked(base), base))
    found = []
    for model in (ours, plain):
        torch.manual_seed(0)
        found.append(gradients(model, plain_loss(model, ROWS[:2])))
    assert_close(*found, rtol=1e-4, atol=1e-5)
    if config.mergeable:
        assert_same_logits(ours.merge_and_unload(), plain.merge_and_unload())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("config", CONFIGS)
def test_it_learns_in_bf16_and_leaves_the_base_as_it_was(kind, config):
    model = PeftModel(llm(kind), config(**ALL))
    frozen = {name: tensor for name, tensor in weights(model).items() if name not in trainable(model)}
    history = sft(model, precision="bf16", batch_size=16, max_steps=20, learning_rate=0.02).train(ROWS).history
    assert history[-1]["loss"] < 0.7 * history[0]["loss"]
    assert_identical({name: tensor for name, tensor in weights(model).items() if name in frozen}, frozen)


@pytest.mark.parametrize("kind", KINDS)
def test_a_packed_step_has_the_plain_gradient_with_and_without_checkpointing(kind):
    for checkpointing in (False, True):
        model = disturbed(PeftModel(llm(kind), QLoraConfig(**ALL)))
        slopes = gradients(model, plain_loss(model, ROWS))
        expected = {name: weight.detach() - slopes[name] for name, weight in trainable(model).items()}
        settings = {"batch_size": 16, "learning_rate": 1.0, "max_grad_norm": None}
        sft(model, optimizer=torch.optim.SGD, gradient_checkpointing=checkpointing, **settings).train(ROWS)
        assert_close(trainable(model), expected)


@pytest.mark.parametrize("config", CONFIGS)
def test_it_resumes_bit_for_bit(tmp_path, config):
    class Stop(Callback):
        def on_step_end(self, run, record):
            run.stop()

    whole, first, second = (PeftModel(llm(), config(**ALL, lora_dropout=0.1)) for _ in range(3))
    sft(whole, batch_size=6).train(ROWS)
    sft(first, [Stop()], batch_size=6, checkpoint_dir=tmp_path).train(ROWS)
    assert sft(second, batch_size=6, checkpoint_dir=tmp_path).train(ROWS).resumed_from
    assert_identical(weights(second), weights(whole))
    with pytest.raises(SettingError, match="frozen weights"):
        sft(PeftModel(llm(seed=1), config(**ALL, lora_dropout=0.1)), batch_size=6, checkpoint_dir=tmp_path).train(ROWS)


@pytest.mark.parametrize("kind", KINDS)
def test_it_generates_the_same_with_a_cache(kind):
    model = disturbed(PeftModel(llm(kind), QLoraConfig(**ALL))).eval()
    assert_identical(*(model.generate(torch.tensor([IDS]), max_new_tokens=6, use_cache=use) for use in (True, False)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("config", CONFIGS)
def test_merging_gives_a_plain_model_with_the_same_logits(tmp_path, kind, config):
    saved_base(tmp_path, kind)
    model = disturbed(PeftModel(load_model(tmp_path / "whole", dtype=torch.bfloat16), config()))
    before = copy.deepcopy(model).float()
    merged = model.merge_and_unload(dtype=torch.float32)
    assert not quantized_layers(merged) and all(weight.requires_grad for weight in merged.parameters())
    merged.save_pretrained(tmp_path)
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), before)


@pytest.mark.parametrize("config", [QLoraConfig(double_quant=False, compute_dtype="bfloat16"), LoraConfig()])
def test_a_folder_brings_its_base_back_quantised(tmp_path, config):
    saved_base(tmp_path)
    base = load_model(tmp_path / "whole", dtype=torch.float32, quantize="nf4", double_quant=False)
    model = disturbed(PeftModel(base, config))
    model.save_adapters(tmp_path / "adapter")
    again = load_model(tmp_path / "adapter", dtype=torch.float32)
    assert type(again.peft_config["default"]) is type(config)
    assert_identical(logits_alone(again, IDS), logits_alone(model, IDS))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_peft_with_bitsandbytes_gives_the_same_logits_and_gradients(tmp_path, kind):
    ours = disturbed(PeftModel(saved_base(tmp_path, kind, **WIDE), QLoraConfig(**ALL, double_quant=False)))
    ours.save_adapters(tmp_path / "ours")
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole", quantization_config=settings)
    # After a pass in eval mode, on some CPUs, it has no gradients.
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "ours", is_trainable=True).train()
    assert_same_logits(ours, theirs)
    assert_close(*(list(gradients(model, plain_loss(model, ROWS[:2])).values()) for model in (ours, theirs)))
    theirs.save_pretrained(tmp_path / "theirs")
    base = load_model(tmp_path / "whole", dtype=torch.float32, quantize="nf4", double_quant=False)
    assert_same_logits(PeftModel.from_pretrained(base, tmp_path / "theirs"), ours)


def test_the_fused_backward_keeps_no_unpacked_weight(monkeypatch):
    made, alive = [], []

    def dequantize(*arguments):
        alive.append(sum(ref() is not None for ref in made))
        made.append(weakref.ref((weight := nf4.dequantize(*arguments)).untyped_storage()))
        return weight

    model = PeftModel(llm(), QLoraConfig(**ALL))
    monkeypatch.setattr(nf4_layer, "dequantize", dequantize)
    sft(model, max_steps=1).train(ROWS)
    assert len(alive) > 2 * 14 and not any(alive)


def test_the_cache_serves_it_on_the_quantised_base():
    for config in CONFIGS:
        model = disturbed(PeftModel(llm(), config(**ALL))).eval()
        config(**ALL)._prepare_base(base := llm())
        (cache := curate_train.LoraAdapterCache()).put("base", "tuned", model)
        ids = torch.tensor([IDS])
        assert_close(cache.attach(base, "base")(ids, adapter_names="tuned").logits, model(ids).logits)


def test_the_compute_dtype_wins_over_the_trainers_precision():
    def first_loss(dtype):
        model = PeftModel(llm(), QLoraConfig(**ALL, compute_dtype=dtype))
        return sft(model, max_steps=1).train(ROWS).history[0]["loss"]

    assert first_loss(None) == first_loss(torch.float32)
    assert 0 < abs(first_loss(torch.bfloat16) - first_loss(None)) < 0.05


@pytest.mark.parametrize("config", CONFIGS)
def test_any_torch_module_and_the_meta_device(config):
    model = PeftModel(nn.Sequential(nn.Linear(9, 7), nn.Tanh(), nn.Linear(7, 3)), config(target_modules=["0"]))
    x = torch.randn(4, 9)
    assert_close(disturbed(model)(x), model.merge_and_unload()(x))
    with torch.device("meta"):
        llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1))
    total = llama.num_parameters()
    assert PeftModel(llama, config(r=16)).get_total_parameter_count() == total + 8_388_608 // 32


@pytest.mark.parametrize(
    "settings", [{"quant_bits": 8}, {"quant_bits": 4.0}, {"double_quant": 1}, {"compute_dtype": torch.int8}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(SettingError, match=next(iter(settings))):
        QLoraConfig(**settings)


def test_a_refusal_leaves_the_model_unquantised(tmp_path):
    PeftModel(llm(num_hidden_layers=1), QLoraConfig()).save_adapters(tmp_path)
    model = llm()
    with pytest.raises(SettingError, match="nothing matches"):
        PeftModel(model, QLoraConfig(target_modules=["query"]))
    with pytest.raises(SettingError, match="rank_pattern"):
        PeftModel(model, QLoraConfig(rank_pattern={"query": 2}))
    with pytest.raises(SettingError, match="modules_to_save"):
        PeftModel(model, QLoraConfig(modules_to_save=["down_proj"]))
    with pytest.raises(InputError, match="does not fit"):
        PeftModel.from_pretrained(model, tmp_path)
    assert not quantized_layers(model)
    with pytest.raises(SettingError, match="under the adapters"):
        PeftModel(model, LoraConfig()).add_adapter("second", QLoraConfig())
    model = llm()
    model.model.layers[1].mlp.down_proj.weight.data[0, 0] = torch.inf
    with pytest.raises(InputError, match="down_proj is not finite"):
        PeftModel(model, QLoraConfig())
    assert not quantized_layers(model)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_loftq_is_saved_with_its_base_for_us_and_for_peft(tmp_path, kind):
    settings = ALL | {"bias_mode": "all" if kind == "gpt2" else "none", "num_iter": 2}
    model = disturbed(PeftModel(saved_base(tmp_path, kind, **WIDE), LoftQConfig(**settings)))
    model.save_adapters(tmp_path / "first")
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "first").train(), model)
    folder = (tmp_path / "first").rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "whole")
    for _ in range(2):
        again = load_model(folder, dtype=torch.float32)
        again.save_adapters(folder)
        assert_identical(logits_alone(again, IDS), logits_alone(model, IDS))
    assert again.peft_config["default"].num_iter == 2
    with model.disable_adapters():
        assert_identical(logits_alone(load_model(folder / "base", dtype=torch.float32), IDS), logits_alone(model, IDS))
    model.load_adapters(folder, "second")
    with pytest.raises(SettingError, match="has adapters"):
        save_model(model, tmp_path / "lost")


def test_loftq_refuses_any_other_base(tmp_path):
    model = PeftModel(saved_base(tmp_path), LoftQConfig())
    model.save_adapters(tmp_path / "loftq")
    other = llm()
    LoftQConfig(num_iter=4)._prepare_base(other)
    for base in (llm(), quantized(), other):
        with pytest.raises(InputError, match="only the quantised base"):
            PeftModel.from_pretrained(base, tmp_path / "loftq")
    with pytest.raises(SettingError, match="needs the original weights"):
        PeftModel(quantized(), LoftQConfig())
    model.add_adapter("plain", LoraConfig())
    model.save_adapters(tmp_path / "plain", "plain")
    with pytest.raises(InputError, match="names no base"):
        load_model(tmp_path / "plain")


def test_a_loftq_folder_of_format_1_loads():
    folder = Path(__file__).parent / "loftq_format_1"
    model, expected = load_model(folder, dtype=torch.float32), json.loads((folder / "expected.json").read_text())
    assert packed_digest(model.wrapped) == expected["digest"]
    assert_close(logits_alone(model, [1, 2, 3])[-1], torch.tensor(expected["logits"]))
