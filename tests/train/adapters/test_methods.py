"""What every method on linear layers must do."""

import json

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

from curate import Pipeline, SequencePacker, read
from curate.errors import SettingError
from curate_train import (
    AdaLoraConfig,
    AdapterConfig,
    DoraConfig,
    DyLoraConfig,
    IA3Config,
    LohaConfig,
    LokrConfig,
    LoraConfig,
    PeftModel,
    VeraConfig,
)
from tiny_llms import StopAt, assert_identical, counting, disturbed, llm, logits_alone, sft, trainable, weights

IDS = list(range(1, 13))
METHODS = {
    "lora": lambda **more: LoraConfig(r=4, **more),
    "dora": lambda **more: DoraConfig(**{"r": 4, "magnitude_lr": 0.02} | more),
    "loha": lambda **more: LohaConfig(r=3, **more),
    "lokr": lambda **more: LokrConfig(r=2, **more),
    "ia3": IA3Config,
    "vera": lambda **more: VeraConfig(projection_rank=16, **more),
    "adapter": lambda **more: AdapterConfig(bottleneck_dim=8, **more),
    "adalora": lambda **more: AdaLoraConfig(total_steps=6, init_r=4, target_r=2, delta_t=2, **more),
    "dylora": lambda **more: DyLoraConfig(max_r=4, **more),
}
each_method = pytest.mark.parametrize("make", METHODS.values(), ids=METHODS)


@pytest.fixture(scope="module")
def packs(tmp_path_factory):
    (path := tmp_path_factory.mktemp("rows") / "rows.jsonl").write_text("\n".join(map(json.dumps, counting(24))))
    return Pipeline(read(path), [SequencePacker(max_length=48)]).collect().to_pylist()


@each_method
@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
@torch.no_grad()
def test_it_starts_as_the_base_then_generates_saves_and_merges(make, kind, tmp_path):
    model, plain = PeftModel(llm(kind), make()).eval(), logits_alone(llm(kind), IDS)
    assert_close(logits_alone(model, IDS), plain)
    tuned = logits_alone(disturbed(model), IDS)
    assert not torch.allclose(tuned, plain, atol=1e-4)
    with model.disable_adapters():
        assert logits_alone(model, IDS).equal(plain)
    assert_identical(*(model.generate(torch.tensor([IDS]), max_new_tokens=3, use_cache=on) for on in (True, False)))
    model.save_adapters(tmp_path)
    assert_close(logits_alone(PeftModel.from_pretrained(llm(kind), tmp_path).eval(), IDS), tuned)
    if make().mergeable:
        assert_close(logits_alone(model.merge_and_unload(), IDS), tuned)
    else:
        with pytest.raises(SettingError, match="AdapterConfig cannot be merged"):
            model.merge_and_unload(torch.bfloat16)
        assert logits_alone(model, IDS).equal(tuned)


@each_method
def test_it_learns_from_packs_and_resumes_bit_for_bit_also_with_checkpointing(make, packs, tmp_path):
    def run(**settings):
        model = PeftModel(llm(), make(target_modules="all-linear"))
        return sft(model, max_steps=6, batch_size=3, learning_rate=0.03, **settings).train(packs, packs[:2])

    unbroken = run(eval_every_n_steps=6)
    assert unbroken.evaluations[-1]["eval_loss"] < unbroken.evaluations[0]["eval_loss"] - 0.05
    again = {"checkpoint_dir": tmp_path, "gradient_checkpointing": True, "eval_every_n_steps": 6}
    run(callbacks=[StopAt(3)], **again)
    resumed = run(**again)
    assert resumed.resumed_from.name == "step-00000003"
    assert_identical(weights(resumed.model), weights(unbroken.model))


@each_method
def test_the_update_depends_neither_on_accumulation_nor_much_on_bf16(make):
    def update(**settings):
        model = disturbed(PeftModel(llm("qwen2"), make()))
        before = nn.utils.parameters_to_vector(trainable(model).values())
        sft(model, optimizer=torch.optim.SGD, learning_rate=1.0, **settings).train(counting(4))
        return (nn.utils.parameters_to_vector(trainable(model).values()) - before).detach()

    whole = update(batch_size=4)
    assert_close(update(batch_size=1, gradient_accumulation_steps=4), whole, atol=1e-5, rtol=1e-4)
    assert (update(batch_size=4, precision="bf16") - whole).norm() < 0.1 * whole.norm()


@each_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_works_on_any_module_with_any_number_of_dimensions(make, dtype):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(7, 30), nn.Tanh(), nn.Linear(30, 1, bias=False)).to(dtype)
    with pytest.raises(SettingError, match="target_modules"):
        PeftModel(network, make())
    model = disturbed(PeftModel(network, make(target_modules=["0", "2"]))).eval()
    x = torch.randn(2, 3, 7).to(dtype)
    model(x).square().sum().backward()
    assert all(weight.grad.any() for weight in trainable(model).values())
    assert model(x).dtype == dtype and model(x[:0]).shape == (0, 3, 1)
    assert_close(model(x[0, 0]), model(x)[0, 0], atol=0.02 if dtype == torch.bfloat16 else 1e-5, rtol=0)


def test_each_method_keeps_its_own_output_beside_the_others(tmp_path):
    model, expected = PeftModel(llm(), LoraConfig()).eval(), {}
    for name, make in METHODS.items():
        alone = disturbed(PeftModel(llm(), make())).eval()
        expected[name] = logits_alone(alone, IDS)
        alone.save_adapters(tmp_path / name)
        model.load_adapters(tmp_path / name, name)
    together = model(torch.tensor([IDS] * len(expected)), adapter_names=list(expected)).logits
    assert_close(together, torch.stack(list(expected.values())))
    for name, logits in expected.items():
        model.set_active_adapter(name)
        assert_close(logits_alone(model, IDS), logits)
        assert all(f".{name}." in path for path in trainable(model))


@pytest.mark.parametrize(
    ("config", "per_block"),
    [
        (LoraConfig(r=16), 8_388_608 // 32),
        (DoraConfig(), 2 * (8 * 8192 + 4096)),
        (LohaConfig(), 2 * 2 * 8 * 8192),
        (LokrConfig(), 2 * (64 * 64 + 8 * 128)),
        (IA3Config(), 4096 + 4096 + 11008),
        (VeraConfig(), 2 * (4096 + 256)),
        (AdapterConfig(), 2 * (2 * 64 * 4096 + 64 + 4096)),
        (AdaLoraConfig(total_steps=10), 2 * 12 * (8192 + 1)),
        (DyLoraConfig(), 2 * 16 * 8192),
    ],
    ids=lambda each: type(each).__name__,
)
def test_counts_for_llama_7b_with_no_arguments(config, per_block):
    with torch.device("meta"):
        base = transformers.LlamaForCausalLM(transformers.LlamaConfig())
    model = PeftModel(base, config)
    assert model.get_trainable_parameter_count() == 32 * per_block
    assert model.get_total_parameter_count() == 6_738_415_616 + 32 * per_block


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (DoraConfig, {"use_dora_decomposition": False, "magnitude_lr": 0.1}, "magnitude_lr must be None"),
        (DoraConfig, {"init_lora_weights": "loftq"}, "init_lora_weights"),
        (LohaConfig, {"loha_alpha": 0}, "loha_alpha"),
        (LokrConfig, {"decompose_factor": -1}, "decompose_factor"),
        (IA3Config, {"target_modules_for_feedforward": ["down"]}, "nothing matches"),
        (VeraConfig, {"vera_dropout": 1}, "below 1"),
        (AdapterConfig, {"non_linearity": "step"}, "'relu'"),
        (AdapterConfig, {"placement": "after_ff", "target_modules": ["o_proj"]}, "placement must be left out"),
        (AdaLoraConfig, {"total_steps": 10, "target_r": 13}, "at most init_r"),
        (AdaLoraConfig, {"total_steps": 10, "warmup_steps": 8}, r"more than warmup_steps and final_steps \(10\)"),
        (AdaLoraConfig, {"total_steps": 10, "beta_k": 1}, "below 1"),
        (DyLoraConfig, {"min_r": 17}, "at most max_r"),
        (LoraConfig, {"rank_pattern": {"k_proj": 2}}, "'k_proj' matches the end of no targeted layer"),
        (LoraConfig, {"rank_pattern": {"q_proj": 2.5}}, "whole numbers"),
        (LoraConfig, {"alpha_pattern": {"(": 2}}, "regular expressions"),
        (LoraConfig, {"modules_to_save": "lm_head"}, "a list of module names"),
        (LoraConfig, {"modules_to_save": ["head"]}, "no module with parameters is named 'head'"),
        (LoraConfig, {"modules_to_save": ["self_attn"]}, "leave a targeted layer"),
    ],
)
def test_wrong_settings_are_named(kind, settings, message):
    with pytest.raises(SettingError, match=message):
        PeftModel(llm(), kind(**settings))
