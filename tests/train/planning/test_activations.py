"""The planner's activations, against the bytes that autograd really saves in the loop's own setting."""

import pyarrow as pa
import pytest
import torch

from curate_train import LoraConfig, PeftModel, QLoraConfig, SFTConfig
from curate_train.loop.strategies import prepared
from curate_train.objectives.next_token import NextToken
from curate_train.planning.activations import CHECKED, Activations
from curate_train.planning.anatomy import anatomy_of
from curate_train.planning.workload import Strategy, Workload
from curate_train.precision.policy import autocast
from tiny_llms import llm

SIZES = {"hidden_size": 64, "intermediate_size": 160, "head_dim": 32, "num_hidden_layers": 4}
EXPERTS = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 48}
OWN = {
    "gpt2": {"hidden_size": 64, "num_hidden_layers": 4},
    "gemma2": SIZES | {"layer_types": ["full_attention"] * 4},
    "gemma3_text": SIZES | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "mixtral": SIZES | {"num_experts_per_tok": 2, "num_local_experts": 4},
    "qwen2_moe": SIZES | EXPERTS | {"shared_expert_intermediate_size": 96},
    "qwen3_moe": SIZES | EXPERTS,
}


def counted_and_estimated(family, method, precision="fp32", length=32, rows=2, **settings):
    model = llm(family, **OWN.get(family, SIZES) | settings)
    work = Workload(seq_length=length, batch_size=rows, device="cpu", precision=precision, rank=4)
    strategy, anatomy = Strategy(method=method), anatomy_of(model.config)
    if method != "full":
        model = PeftModel(model, {"lora": LoraConfig, "qlora": QLoraConfig}[method](r=4, target_modules="all-linear"))
    ids = torch.randint(64, (rows, length), generator=torch.Generator().manual_seed(0)).tolist()
    batch = [{"input_ids": row, "loss_mask": [False] + [True] * (length - 1), "_source": "", "_line": 0} for row in ids]
    objective, cpu, saved = NextToken(model, None, None), torch.device("cpu"), []
    with prepared(objective, SFTConfig(**strategy.settings(work)), cpu, work.dtype, True), autocast(cpu, work.dtype):
        (only,) = objective.passes([pa.RecordBatch.from_pylist(batch)])
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: saved.append(each.untyped_storage()), lambda _: None
        ):
            objective.loss(only.data)
        weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    counted = sum({each.data_ptr(): each.nbytes() for each in saved if each.data_ptr() not in weights}.values())
    return counted, Activations(anatomy, work, strategy).kept()


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("family", CHECKED)
def test_each_family_keeps_what_is_estimated(family, method):
    counted, estimated = counted_and_estimated(family, method)
    assert estimated == pytest.approx(counted, rel=0.05)


@pytest.mark.parametrize(
    ("family", "method", "settings"),
    [
        ("llama", "qlora", {}),
        ("llama", "full", {"precision": "bf16"}),
        ("llama", "lora", {"precision": "bf16"}),
        ("llama", "lora", {"precision": "fp16"}),
        ("llama", "full", {"precision": "fp8"}),
        ("llama", "lora", {"precision": "fp8"}),
        ("llama", "lora", {"head_dim": 8}),
        ("qwen3", "full", {"precision": "bf16"}),
        ("gemma2", "lora", {"precision": "bf16", "length": 96, "rows": 1}),
        ("gpt2", "full", {"precision": "bf16"}),
        ("gpt2", "lora", {"attn_pdrop": 0.1, "resid_pdrop": 0.1, "length": 96}),
    ],
)
def test_formats_dropout_and_written_out_scores_are_followed(family, method, settings):
    counted, estimated = counted_and_estimated(family, method, **settings)
    assert estimated == pytest.approx(counted, rel=0.05)
