import pytest
import torch
from safetensors.torch import load_file

from curate_train import LoraConfig, PeftModel, load_model, quantize_for_deployment, save_model
from curate_train.models.scoring import give_scalar_head
from tiny_llms import assert_identical, disturbed, weights


@pytest.mark.parametrize("format", [pytest.param("fp16", marks=pytest.mark.slow), "int4"])
def test_an_adapter_is_merged_and_the_result_chats_but_does_not_train(cli, base, packs, format):
    adapted = disturbed(PeftModel(load_model(base), LoraConfig(r=2, target_modules="all-linear")))
    adapted.save_adapters("adapter")
    assert "bits for each" in cli("quantize", "--model", "adapter", "--format", format, "--out", "small").stdout
    expected = quantize_for_deployment(adapted.merge_and_unload(), format)
    assert_identical(weights(load_model("small/model")), weights(expected))
    assert cli(
        "chat", "--model", "small", "--prompt", "Hello", "--max-new-tokens", 3, "--temperature", 0
    ).stdout.strip()
    for method in ("full", "lora"):
        refused = cli("sft", "--model", "small", "--data", packs, "--method", method, "--out", method, code=1)
        assert "quantised for deployment" in refused.stderr


def test_a_reward_model_keeps_its_head(cli, base):
    give_scalar_head(model := load_model(base))
    torch.nn.init.normal_(model.score.weight)
    save_model(model, "reward")
    cli("quantize", "--model", "reward", "--format", "int8", "--out", "small")
    assert_identical(load_file("small/model/model.safetensors")["score.weight"], model.score.weight.data)


@pytest.mark.parametrize("source", ["narrow", "adapter"])
def test_a_cpu_without_bf16_does_not_widen_what_is_not_rounded(cli, base, monkeypatch, source):
    save_model(load_model(base, dtype="bfloat16"), "narrow")
    PeftModel(load_model("narrow", dtype="bfloat16"), LoraConfig(r=2)).save_adapters("adapter")
    monkeypatch.setattr("curate_train.models.reading.has_bf16", lambda _: False)
    cli("quantize", "--model", source, "--format", "int8", "--out", "small")
    assert {each.dtype for each in load_file("small/model/model.safetensors").values()} == {torch.int8, torch.bfloat16}


def test_nothing_is_overwritten_or_rounded_twice(cli, base):
    def error(model, out):
        return cli("quantize", "--model", model, "--format", "int8", "--out", out, code=1).stderr

    cli("quantize", "--model", base, "--format", "int8", "--out", "small")
    assert "result of an earlier run" in error(base, "small")
    assert "curate-train did not make it" in error(base, base)
    assert "quantised already, in int8" in error("small", "smaller")
    assert "There is no folder" in error("./absent", "smaller")
