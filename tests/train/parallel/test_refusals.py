"""What cannot be spread is refused, with its reason, before any process waits for another."""

import pytest
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from curate.errors import SettingError
from curate_train import PeftModel, QLoraConfig, SFTConfig, save_model
from curate_train.cli.launch import joined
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


def test_one_gpu_is_not_for_all_processes(monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SettingError, match="every process on one GPU"), joined("cuda:0"):
        pass


def test_shards_are_not_saved_as_a_model(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with pytest.raises(SettingError, match="after train"):
            save_model(fully_shard(llm(), mesh=init_device_mesh("cpu", (1,))), tmp_path / "model")
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("kind", ["llama", "qwen3", "phi3", "phi", "gemma3_text", "olmo2", "gpt_neox", "cohere"])
def test_a_plan_that_names_every_weight_is_accepted(kind, monkeypatch):
    monkeypatch.setattr(ranks, "world_size", lambda *_: 2)
    check_spreadable(llm(kind), SFTConfig(**TENSOR))
