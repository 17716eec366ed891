import copy
import sys

import pytest
import torch
from torch import nn
from torchao.quantization import IntxWeightOnlyConfig, PerAxis, PerGroup, quantize_

import tiny_alignment
from curate import CurateError
from curate_train import (
    GradientAccumulator,
    LoraConfig,
    MixedPrecision,
    PeftModel,
    QLoraConfig,
    TransferLearning,
    quantize_for_deployment,
)
from curate_train.precision.integers import pack, rounded, unpack
from tiny_llms import assert_identical, counting, llm, logits_alone, plain_loss, sft, weights, with_lora
from tiny_teaching import distil, teacher_of

pytestmark = pytest.mark.usefixtures("no_reports")
FORMATS, IDS = ["fp16", "int8", "int4"], list(range(3, 23))
REFUSAL = "quantised for deployment"


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("seed", range(4))
def test_each_value_is_within_half_a_step_however_small_or_large_its_group(bits, seed):
    torch.manual_seed(seed)
    sizes = 10 ** (torch.rand(7, 3, 1) * 24 - 16) * (torch.rand(7, 3, 1) > 0.2) * (torch.arange(7) > 0)[:, None, None]
    matrix = (torch.randn(7, 3, 32) * sizes).flatten(1).bfloat16().float()
    integers = pack(matrix, bits)
    assert integers.codes.nbytes == matrix.numel() * bits // 8
    groups = (7, 3 if bits == 4 else 1, -1)
    largest = matrix.view(groups).abs().amax(2, keepdim=True)
    error = (unpack(*integers, torch.float32) - matrix).view(groups).abs()
    # The scale is rounded to BF16, which may cut the largest value short.
    assert (error <= largest * (1 / (2**bits - 1) + 2**-8)).all()
    for dtype in (torch.float32, torch.bfloat16):
        assert_identical(rounded(matrix.to(dtype), bits), unpack(*integers, dtype))


@pytest.mark.parametrize(("format", "grouping"), [("int8", PerAxis(0)), ("int4", PerGroup(32))])
def test_a_layer_has_the_weight_that_torchaos_own_workflow_gives(format, grouping):
    torch.manual_seed(0)
    theirs = nn.Sequential(nn.Linear(576, 8)).bfloat16()
    # torchao divides in BF16, and we in FP32. With scales that are powers of two, both are exact.
    theirs[0].weight.data[:, ::32] = (127.5 if format == "int8" else 7.5) / (2048 if format == "int8" else 128)
    ours = quantize_for_deployment(copy.deepcopy(theirs), format)
    quantize_(theirs, IntxWeightOnlyConfig(getattr(torch, format), grouping))
    assert torch.equal(ours[0].weight, theirs[0].weight.dequantize())


def unpacked_twin(model, plain):
    """`plain` with the values of `model`, in ordinary layers."""
    for path, layer in plain.named_modules():
        for name, weight in layer._parameters.items():
            if weight is not None:
                weight.data = getattr(model.get_submodule(path), name).detach().clone().float()
    return plain.eval()


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "mamba"])
def test_a_model_computes_with_its_rounded_weights_and_fewer_bits_cost_more(kind):
    """Gemma scales its embeddings, GPT-2 has Conv1D, and Mamba reads weights without calling their layers."""
    original, errors = logits_alone(llm(kind).eval(), IDS), []
    for format in FORMATS:
        logits = logits_alone(model := quantize_for_deployment(llm(kind), format), IDS)
        errors.append((logits - original).norm() / original.norm())
        if format != "fp16":
            torch.testing.assert_close(logits, logits_alone(unpacked_twin(model, llm(kind)), IDS))
    assert 0 < errors[0] < errors[1] < 0.05 < errors[2] < 0.5


def test_tied_embeddings_are_held_once_and_a_width_without_whole_groups_gets_eight_bits():
    model = quantize_for_deployment(llm(tie_word_embeddings=True), "int4")
    assert model.lm_head.codes is model.model.embed_tokens.codes
    mlp = model.model.layers[0].mlp
    assert (model.lm_head.bits, mlp.up_proj.bits, mlp.down_proj.bits, mlp.down_proj.in_features) == (8, 4, 8, 48)


def test_a_cast_or_a_write_cannot_spoil_the_packed_weights():
    model = quantize_for_deployment(llm(), "int4")
    before = model.lm_head.weight.clone()
    assert torch.equal(model.half().bfloat16().float().lm_head.weight, before)
    with pytest.raises(CurateError, match="cannot be changed"):
        model.lm_head.weight.data.zero_()


@pytest.mark.parametrize("format", [pytest.param("fp16", marks=pytest.mark.slow), "int4"])
def test_nothing_trains_it_even_as_an_unfrozen_copy(format):
    model = copy.deepcopy(quantize_for_deployment(llm(), format))
    for weight in model.parameters():
        weight.requires_grad_(weight.is_floating_point())
    before = weights(model)
    attempts = [
        lambda: sft(model).train(counting(4)),
        lambda: distil(model, teacher_of()).train(counting(4)),
        lambda: TransferLearning(model).train([{"input_ids": IDS, "label": 0}] * 2),
        lambda: PeftModel(model, LoraConfig()),
        lambda: PeftModel(model, QLoraConfig()),
        lambda: GradientAccumulator(model.parameters()),
        lambda: MixedPrecision().master_weights(model).__enter__(),
        *(
            lambda name=name: tiny_alignment.trainer(name, model).train(tiny_alignment.rows_for(name, 4))
            for name in ("DPO", "KTO", "ORPO", "SimPO", *tiny_alignment.ONLINE)
        ),
    ]
    for attempt in attempts:
        with pytest.raises(CurateError, match=REFUSAL):
            attempt()
    assert_identical(weights(model), before)


@pytest.mark.parametrize("format", [pytest.param("fp16", marks=pytest.mark.slow), "int4"])
def test_it_is_evaluated_and_serves_as_teacher_and_reference(format):
    model = quantize_for_deployment(llm(seed=3), format)
    twin, before, rows = unpacked_twin(model, llm()), weights(model), counting(4)
    assert sft(model).evaluate(rows)["eval_loss"] == pytest.approx(plain_loss(twin, rows).item(), rel=1e-5)

    def losses(judge):
        taught = distil(llm(), judge, max_steps=1).train(rows)
        anchored = tiny_alignment.trainer("DPO", llm(), {"reference": judge}, max_steps=1).train(
            tiny_alignment.pairs(4)
        )
        return [run.history[0]["loss"] for run in (taught, anchored)]

    assert losses(model) == pytest.approx(losses(twin), rel=1e-4)
    assert_identical(weights(model), before)


def spoilt(value):
    model = llm()
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = value
    return model


@pytest.mark.parametrize(
    ("make", "format", "message"),
    [
        (llm, "nf4", "format must be"),
        (llm, ["int8"], "format must be"),
        (lambda: with_lora(llm()), "int8", "merge_and_unload"),
        (lambda: with_lora(llm()).wrapped, "fp16", "merge_and_unload"),
        (lambda: PeftModel(llm(), QLoraConfig()), "int4", "quantised already, in NF4"),
        (lambda: quantize_for_deployment(llm(), "int8"), "int4", "quantised already, in int8"),
        (lambda: quantize_for_deployment(llm(), "fp16"), "int8", "quantised already, in fp16"),
        (lambda: spoilt(torch.inf), "int4", r"layers.1.mlp.up_proj.weight is not finite"),
        (lambda: spoilt(1e5), "fp16", "reaches 100000, which is too large for fp16"),
        (lambda: nn.Sequential(nn.Conv1d(2, 2, 2)), "int8", "has no nn.Linear"),
    ],
)
def test_what_cannot_be_quantised_is_refused_and_unchanged(make, format, message):
    before = weights(model := make())
    with pytest.raises(CurateError, match=message):
        quantize_for_deployment(model, format)
    assert_identical(weights(model), before)


@pytest.mark.parametrize("size", [1e-2, 3e-3, 1e-3, 3e-4])
def test_a_change_that_is_finer_than_bf16_is_kept_on_average(size):
    torch.manual_seed(0)
    base, change = torch.randn(1024, 1024).bfloat16().float(), size * torch.randn(1024, 1024)
    before, after = (unpack(*pack(each, 8), torch.float32) for each in (base, base + change))
    assert float(((after - before) * change).sum() / change.square().sum()) == pytest.approx(1, abs=0.1)


def test_a_name_is_no_model():
    with pytest.raises(CurateError, match=r"load_model\(name\) gives one"):
        quantize_for_deployment("gpt2", "int8")


def test_experts_that_stay_as_they_are_get_a_warning(caplog):
    quantize_for_deployment(llm("mixtral"), "int4")
    assert "weights are not quantised" in caplog.text


def test_without_torchao_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(CurateError, match=r"\.\[quantize\]"):
        quantize_for_deployment(llm(), "int8")
