"""Estimates against values worked out by hand, and against what torch allocates in a whole run."""

import random
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from curate import CurateError
from curate_train import LoraConfig, PeftModel, QLoraConfig, SFTConfig, SFTTrainingPipeline
from curate_train.planning.activations import Activations
from curate_train.planning.anatomy import anatomy_of
from curate_train.planning.estimate import CONTEXT_BYTES, PROCESS_BYTES, estimate, packed_bytes
from curate_train.planning.speed import step_cost
from curate_train.planning.workload import Strategy, Workload
from curate_train.precision.nf4 import quantize
from known_models import config_of, known
from tiny_llms import llm

GPU = Workload(seq_length=2048, batch_size=1)
FULL, LORA, QLORA = (Strategy(method=method) for method in ("full", "lora", "qlora"))
# Of Llama 2 7B: all of it, the blocks' matrices, and LoRA at rank 8 on those.
ALL, LINEAR = 6_738_415_616, 32 * (4 * 4096 * 4096 + 3 * 4096 * 11008)
ADAPTERS = 32 * 8 * (4 * (4096 + 4096) + 3 * (4096 + 11008))


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("llama-7b", ALL),
        ("llama-70b", 68_976_648_192),
        ("qwen2-7b", 7_615_616_512),
        ("gemma2-2b", 2_614_341_888),
        ("gpt2", 124_439_808),
        ("mixtral", 46_702_792_704),
    ],
)
def test_full_fine_tuning_holds_sixteen_bytes_a_parameter(name, published):
    found = estimate(known(name), replace(GPU, seq_length=512), FULL)
    assert (found.weights, found.gradients, found.optimizer) == (4 * published, 4 * published, 8 * published)
    assert 16 * published < found.peak < 18 * published + 2 * CONTEXT_BYTES


def test_adapters_freeze_the_base_in_the_format_of_the_products():
    lora, qlora = (estimate(known("llama-7b"), GPU, each) for each in (LORA, QLORA))
    assert (lora.gradients, lora.optimizer) == (qlora.gradients, qlora.optimizer) == (4 * ADAPTERS, 8 * ADAPTERS)
    assert lora.weights == pytest.approx(2 * ALL + 4 * ADAPTERS, rel=1e-4)
    assert qlora.weights == pytest.approx(LINEAR * 4.127 / 8 + 2 * (ALL - LINEAR) + 4 * ADAPTERS, rel=1e-3)
    wide = estimate(known("llama-7b"), replace(GPU, precision="fp32", rank=16), LORA)
    assert wide.weights == 4 * ALL + 8 * ADAPTERS


def test_experts_are_not_quantised_and_only_the_chosen_ones_cost_time():
    mixtral, experts = known("mixtral"), 32 * 8 * 3 * 4096 * 14336
    assert 2 * experts < estimate(mixtral, GPU, QLORA).weights < 1.02 * 2 * experts
    large = replace(GPU, batch_size=16)
    # 12.9 billion of its parameters meet each token.
    assert step_cost(mixtral, large, LORA) / step_cost(known("llama-7b"), large, LORA) == pytest.approx(1.9, rel=0.1)


def test_packed_bytes_are_those_of_real_tensors():
    rng = random.Random(0)
    for rows, columns in [(rng.randint(1, 300), rng.randint(1, 300)) for _ in range(10)]:
        assert packed_bytes(rows * columns) == sum(part.nbytes for part in quantize(torch.randn(rows, columns))[1:])


def test_eight_bit_moments_take_a_quarter_and_paged_ones_leave_the_gpu():
    small, paged = (
        estimate(known("llama-7b"), GPU, replace(FULL, optimizer=name)) for name in ("adam8bit", "paged_adam8bit")
    )
    assert small.optimizer == pytest.approx(2 * ALL * (1 + 4 / 2048))
    assert paged.optimizer < 0.02 * small.optimizer
    assert paged.host > small.optimizer


def test_activations_of_llama_7b():
    def kept(**settings):
        return Activations(known("llama-7b"), GPU, replace(LORA, **settings)).kept() / 2048

    # In BF16: two norms' inputs, queries, keys, values, their result, and SwiGLU's two inputs.
    stream, block, last = 2 * 4096, 2 * (6 * 4096 + 2 * 11008), 6 * 4096
    assert kept() == pytest.approx(32 * block + last, rel=0.01)
    assert kept(checkpointing=1) == 32 * stream + last
    assert kept(checkpointing="sqrt") == 6 * stream + last
    assert kept(checkpointing=1, offload=True) == 2 * stream + last


def test_a_cpu_cuts_a_batch_into_passes_and_a_gpu_does_not():
    def activations(device, rows):
        work = Workload(seq_length=256, batch_size=rows, device=device, precision="fp32")
        return estimate(known("smol-135m"), work, LORA).activations

    assert activations("cpu", 2) < activations("cpu", 4) == activations("cpu", 32)
    assert activations("cuda", 32) > 6 * activations("cuda", 4)


def test_many_devices_divide_what_they_cut():
    model, eight = known("llama-7b"), replace(GPU, devices=8)
    whole, sharded, cut = (
        estimate(model, eight, replace(FULL, micro_batch=1, **layout))
        for layout in ({}, {"distribution": "fsdp"}, {"tensor_parallel": 8})
    )
    assert whole.optimizer == 8 * ALL
    assert sharded.optimizer == pytest.approx(ALL, rel=1e-3)
    assert cut.optimizer == cut.gradients * 2 == 8 * (LINEAR // 8 + ALL - LINEAR)
    assert cut.activations < whole.activations / 3
    # Beside its shards, it has the embeddings, the head and a few blocks whole.
    assert 4 * ALL / 8 + 4 * (ALL - LINEAR) < sharded.weights < 4 * ALL / 4
    assert known("qwen2-7b").tensor_sizes == (2, 4)


def test_loading_can_be_the_peak():
    found = estimate(known("llama-7b"), Workload(seq_length=32, batch_size=1, device="cpu", precision="fp32"), LORA)
    # The file in BF16, beside the weights in FP32.
    assert found.peak == found.loading >= 6 * ALL + PROCESS_BYTES


@pytest.mark.parametrize(
    ("name", "work", "strategy", "reason"),
    [
        ("gpt2", GPU, LORA, "only 1,024 positions"),
        ("llama-7b", replace(GPU, batch_size=4), replace(LORA, micro_batch=3), "must divide"),
        ("llama-7b", replace(GPU, device="cpu"), replace(LORA, checkpointing=1, offload=True), "GPU"),
        ("llama-7b", GPU, replace(LORA, distribution="fsdp"), "several ranks"),
        ("llama-7b", replace(GPU, devices=2), replace(QLORA, distribution="fsdp"), "cannot be cut"),
        ("llama-7b", replace(GPU, devices=2), replace(LORA, distribution="fsdp", checkpointing="sqrt"), "one block"),
        ("qwen2-7b", replace(GPU, devices=8), replace(FULL, tensor_parallel=8), "8 ways"),
    ],
)
def test_what_the_loop_refuses_has_no_estimate(name, work, strategy, reason):
    with pytest.raises(CurateError, match=reason):
        estimate(known(name), work, strategy)


def test_a_model_that_cannot_train_is_refused():
    config = config_of("smol-135m")
    config.quantization_config = {"quant_method": "gptq", "bits": 4}
    with pytest.raises(CurateError, match="not in NF4"):
        anatomy_of(config)


def test_each_recomputation_costs_a_forward_pass():
    def cost(strategy):
        return step_cost(known("llama-70b"), replace(GPU, seq_length=512, batch_size=256), strategy)

    # A forward pass is one product a weight, and the backward pass one for the input and one for the weight.
    ratios = [cost(each) / cost(LORA) for each in (FULL, *(replace(LORA, checkpointing=n) for n in (1, "sqrt")))]
    assert ratios == pytest.approx([3 / 2, 3 / 2, (3 + 8 / 9) / 2], rel=0.04)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "tied"),
    [
        (FULL, True),
        (replace(FULL, micro_batch=1), False),
        (replace(FULL, checkpointing=1, optimizer="adam8bit", micro_batch=1), True),
        (LORA, True),
        (replace(LORA, checkpointing=1), True),
        (replace(QLORA, checkpointing="sqrt"), False),
    ],
)
def test_the_tensors_of_a_whole_run_peak_where_estimated(strategy, tied):
    sizes = {"hidden_size": 128, "intermediate_size": 352, "head_dim": 32, "num_hidden_layers": 9, "vocab_size": 1024}
    work, rng = Workload(seq_length=96, batch_size=2, device="cpu", precision="fp32"), random.Random(0)
    rows = [{"input_ids": rng.choices(range(1024), k=96), "loss_mask": [False] + [True] * 95} for _ in range(4)]
    model = llm(**sizes, tie_word_embeddings=tied)
    found = estimate(anatomy_of(model.config), work, strategy)
    if not strategy.is_full:
        model = PeftModel(
            model, (LoraConfig if strategy.method == "lora" else QLoraConfig)(target_modules="all-linear")
        )
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        SFTTrainingPipeline(model, SFTConfig(**strategy.settings(work), num_epochs=1, progress=False)).train(rows)
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    assert found.weights == sum(weight.nbytes for weight in model.parameters())
    assert found.peak - found.overhead - found.weights == pytest.approx(
        max(accumulate(n for _, n in changes)), rel=0.12
    )
