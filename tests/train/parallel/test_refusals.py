"""What cannot be spread is refused, with its reason, before any process waits for another."""

import pytest
from torch import nn

from curate.errors import SettingError
from curate_train import PeftModel, QLoraConfig, SFTConfig
from curate_train.loop import ranks
from curate_train.parallel.spreading import check_spreadable
from tiny_llms import llm, with_lora

FSDP, TENSOR = {"distribution": "fsdp"}, {"tensor_parallel": 2}


@pytest.mark.parametrize(
    ("make", "settings", "reason"),
    [
        (lambda: PeftModel(llm(), QLoraConfig()), FSDP, "cannot cut quantised weights"),
        (lambda: PeftModel(llm(), QLoraConfig()), TENSOR, "cannot cut quantised weights"),
        (lambda: nn.Sequential(llm()), FSDP, "text-only decoder"),
        (lambda: with_lora(llm()), TENSOR, "for full fine-tuning"),
        (lambda: llm("gpt2"), TENSOR, "no plan"),
        (lambda: llm("mixtral"), TENSOR, "no plan"),
        # The first two would get half of their gradient, and the last has a row for each head.
        (lambda: llm("apertus"), TENSOR, "leaves out model.layers.0.mlp.act_fn.alpha_p"),
        (lambda: llm("phi", qk_layernorm=True), TENSOR, "leaves out .*q_layernorm"),
        (lambda: llm("cohere", use_qk_norm=True), TENSOR, "leaves out .*q_norm"),
        (llm, {"tensor_parallel": 4}, "does not divide the num_key_value_heads"),
        (llm, TENSOR | {"precision": "fp8"}, "whole matrices"),
        (llm, TENSOR | {"quantization_aware": "int4"}, "whole row"),
        (llm, TENSOR | {"compile": True}, "not compiled"),
        (llm, FSDP | {"gradient_checkpointing": True, "gradient_checkpointing_interval": 2}, "one block at a time"),
    ],
)
def test_the_reason_is_given(make, settings, reason, monkeypatch):
    monkeypatch.setattr(ranks, "world_size", lambda *_: 2)
    with pytest.raises(SettingError, match=reason):
        check_spreadable(make(), SFTConfig(**settings))


@pytest.mark.parametrize("kind", ["llama", "qwen3", "phi3", "phi", "gemma3_text", "olmo2", "gpt_neox", "cohere"])
def test_a_plan_that_names_every_weight_is_accepted(kind, monkeypatch):
    monkeypatch.setattr(ranks, "world_size", lambda *_: 2)
    check_spreadable(llm(kind), SFTConfig(**TENSOR))
