import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from curate.errors import InputError, SettingError
from curate_train import LoraConfig, PeftModel, load_model, save_model
from tiny_llms import assert_identical, counting, disturbed, llm, logits_alone, sft, trainable, weights, with_lora

IDS = list(range(1, 13))
SAVED = Path(__file__).parent / "format_1"


def one_layer(inputs=2, outputs=2):
    model = nn.ModuleDict({"proj": nn.Linear(inputs, outputs, bias=False)})
    nn.init.zeros_(model.proj.weight)
    return model


def state(model):
    return weights(model), list(trainable(model)), [type(module) for module in model.modules()]


def assert_unchanged(model, before):
    assert state(model)[1:] == before[1:]
    assert_identical(weights(model), before[0])


@pytest.mark.parametrize(
    ("targets", "count"),
    [((), 32 * 2 * 8 * (4096 + 4096)), ("all-linear", 32 * 8 * (4 * (4096 + 4096) + 3 * (4096 + 11008)))],
)
def test_counts_for_llama_7b(targets, count, capsys):
    with torch.device("meta"):
        base = transformers.LlamaForCausalLM(transformers.LlamaConfig())
    model = PeftModel(base, LoraConfig(r=8, target_modules=targets))
    model.print_trainable_parameters()
    assert model.get_trainable_parameter_count() == count
    assert f"trainable params: {count:,} || all params: {6_738_415_616 + count:,}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_modules": ["q_proj", "vproj"]}, "nothing matches.*vproj.*named: q_proj, k_proj"),
        ({"target_modules": "q_proj"}, "regular expression for the whole path"),
        ({"target_modules": ["mlp"]}, "LlamaMLP, which takes no adapter"),
        ({"target_modules": "("}, "regular expression"),
        ({"bias_mode": "all"}, "no biases"),
        ({"bias_mode": "some"}, "lora_only"),
        ({"r": 0}, "r "),
        ({"lora_dropout": 1}, "below 1"),
    ],
)
def test_wrong_settings_leave_the_model_unchanged(settings, message):
    before = state(model := llm())
    with pytest.raises(SettingError, match=message):
        PeftModel(model, LoraConfig(**settings))
    assert_unchanged(model, before)


@pytest.mark.parametrize(("init", "deviation"), [("kaiming", (3 * 400) ** -0.5), ("gaussian", 1 / 16)])
def test_initialisations(init, deviation):
    def start(seed):
        config = LoraConfig(r=16, target_modules=["proj"], init_lora_weights=init, seed=seed)
        return list(trainable(PeftModel(one_layer(400), config)).values())

    down, up = start(0)
    assert down.std().item() == pytest.approx(deviation, rel=0.03) and not up.any()
    assert (down.abs().max() < 1.8 * deviation) == (init == "kaiming")
    assert down.equal(start(0)[0]) and not down.equal(start(1)[0])


def test_dropout_hides_inputs_from_the_adapter_alone_and_only_in_training():
    model = PeftModel(one_layer(1, 1), LoraConfig(r=1, lora_alpha=3, lora_dropout=0.25, target_modules=["proj"]))
    for weight in model.parameters():
        nn.init.ones_(weight)
    torch.manual_seed(0)
    outputs = model.proj(torch.ones(4000, 1))
    assert outputs.unique().tolist() == pytest.approx([1, 1 + 3 / 0.75])
    assert (outputs == 1).float().mean() == pytest.approx(0.25, abs=0.03)
    assert model.eval().proj(torch.ones(9, 1)).unique().tolist() == [4]


@pytest.mark.parametrize(("mode", "biases"), [("none", 0), ("lora_only", 2), ("all", 6)])
def test_bias_modes_train_save_and_switch_off(mode, biases, tmp_path):
    model, plain = PeftModel(llm("qwen2"), LoraConfig(target_modules=["v_proj"], bias_mode=mode)), llm("qwen2")
    assert_close(logits_alone(model, IDS), logits_alone(plain, IDS))
    before = weights(model)
    sft(model).train(counting(4))
    assert (
        sum(name.endswith("bias") and not each.equal(before[name]) for name, each in weights(model).items()) == biases
    )
    tuned = logits_alone(model, IDS)
    with model.disable_adapters():
        assert logits_alone(model, IDS).equal(logits_alone(plain, IDS))
    model.save_adapters(tmp_path)
    assert logits_alone(model, IDS).equal(tuned)
    assert logits_alone(PeftModel.from_pretrained(plain, tmp_path), IDS).equal(tuned)
    assert_close(logits_alone(model.merge_and_unload(), IDS), tuned)


def test_only_the_active_adapter_runs_and_trains(tmp_path):
    first, second = with_lora(llm("qwen2"), bias_mode="all"), with_lora(llm("qwen2"), r=2, target_modules=["k_proj"])
    expected = {"default": logits_alone(first, IDS), "second": logits_alone(second, IDS)}
    second.save_adapters(tmp_path)
    first.load_adapters(tmp_path, "second")
    assert first.active_adapter == "default"
    for name in ("second", "default", "second"):
        first.set_active_adapter(name)
        assert logits_alone(first, IDS).equal(expected[name])
    assert first.get_trainable_parameter_count() == 2 * 2 * (32 + 16)


@pytest.mark.parametrize(("kind", "targets"), [("gpt2", "all-linear"), ("llama", ["lm_head", "up_proj"])])
def test_the_merged_model_loads_in_transformers_and_its_embeddings_are_untouched(kind, targets, tmp_path):
    base = llm(kind, tie_word_embeddings=True)
    embeddings = base.get_input_embeddings().weight.clone()
    model = with_lora(base, target_modules=targets)
    tuned = logits_alone(model, IDS)
    for wrong in (lambda: save_model(model, tmp_path), lambda: model.save_pretrained(tmp_path)):
        with pytest.raises(SettingError, match="merge_and_unload"):
            wrong()
    save_model(merged := model.merge_and_unload(), tmp_path)
    assert all(weight.requires_grad for weight in merged.parameters())
    for each in (merged, transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert_close(logits_alone(each, IDS), tuned, atol=1e-4, rtol=0)
        assert each.get_input_embeddings().weight.equal(embeddings)
        assert (each.lm_head.weight is each.get_input_embeddings().weight) == (kind == "gpt2")
        assert each.config.tie_word_embeddings == (kind == "gpt2")


def test_merging_into_fp32_loses_nothing_of_a_bf16_base():
    merged = with_lora(llm().bfloat16()).merge_and_unload(torch.float32)
    assert_identical(weights(merged), weights(with_lora(llm().bfloat16().float()).merge_and_unload()))


def test_an_adapters_folder_finds_its_base_from_any_directory(tmp_path, monkeypatch):
    llm().save_pretrained(tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    model = with_lora(load_model("base"))
    model.save_adapters("adapter")
    monkeypatch.chdir(tmp_path / "adapter")
    assert logits_alone(load_model("."), IDS).equal(logits_alone(model, IDS))


def with_tensors(change):
    def damage(folder):
        save_file(change(load_file(path := folder / "adapter_model.safetensors")), path)

    return damage


def with_options(**options):
    def damage(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | options))

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (with_tensors(lambda saved: dict(list(saved.items())[1:])), "it lacks .*lora_A"),
        (with_tensors(lambda saved: saved | {"stray": torch.ones(1)}), "no place for stray"),
        (with_options(r=5), "has the shape"),
        (with_options(target_modules=["c_attn"]), "nothing matches"),
        (with_options(use_dora=True), "not supported: use_dora"),
        (with_options(layers_to_transform=0), "does not fit this model: .*layers.1"),
        (with_options(lora_bias=True), "not supported: lora_bias"),
        (with_options(modules_to_save=["lm_head"]), "it lacks .*lm_head.weight"),
        (with_options(init_lora_weights="pissa"), "not supported: init_lora_weights"),
        (with_options(peft_type="OFT"), "peft_type is 'OFT'"),
        (lambda folder: (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin"), "never loaded"),
        (shutil.rmtree, "not an adapter's folder"),
    ],
)
def test_a_failed_load_leaves_the_model_unchanged(damage, message, tmp_path):
    with_lora(llm("qwen2"), bias_mode="all").save_adapters(tmp_path)
    damage(tmp_path)
    plain, adapted = llm("qwen2"), disturbed(PeftModel(llm("qwen2"), LoraConfig(bias_mode="lora_only")))
    plain.lm_head.requires_grad_(False)
    for model, load in ((plain, PeftModel.from_pretrained), (adapted, PeftModel.load_adapters)):
        before = state(model)
        with pytest.raises((InputError, SettingError), match=message):
            load(model, tmp_path)
        assert_unchanged(model, before)


def test_the_first_format_is_still_read_and_written(tmp_path):
    """A is [[1, 2]], B is [[3], [4]], and alpha / r is 2."""
    model = PeftModel.from_pretrained(one_layer(), SAVED)
    assert model.proj(torch.tensor([[1.0, 10.0]])).tolist() == [[2 * 3 * 21, 2 * 4 * 21]]
    model.save_adapters(tmp_path)
    assert (tmp_path / "adapter_config.json").read_text() == (SAVED / "adapter_config.json").read_text()
    assert_identical(saved := load_file(path := tmp_path / "adapter_model.safetensors"), load_file(SAVED / path.name))
    save_file({key: tensor.clone() for key, tensor in saved.items()}, path, {"curate_format_version": "99"})
    with pytest.raises(InputError, match="newer version"):
        model.load_adapters(tmp_path)


def test_deleting_the_active_adapter_leaves_the_base_model():
    model = with_lora(llm("qwen2"), bias_mode="all")
    model.add_adapter("second", LoraConfig())
    model.delete_adapter("default")
    assert (model.active_adapter, list(model.peft_config), trainable(model)) == (None, ["second"], {})
    assert logits_alone(model, IDS).equal(logits_alone(llm("qwen2"), IDS))
    with pytest.raises(SettingError, match="no adapter named 'default'"):
        model.delete_adapter("default")
