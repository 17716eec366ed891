import copy
import gc
import random
import weakref

import pytest
import torch
from bitsandbytes import functional as bnb
from torch import nn
from transformers.pytorch_utils import Conv1D

from curate import CurateError
from curate_train.models import nf4_files
from curate_train.precision import nf4, nf4_layer
from curate_train.precision.nf4_layer import NF4Linear
from tiny_llms import assert_identical

FORMATS = [torch.float32, torch.bfloat16, torch.float16]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def quantized(layer, double_quant=True):
    return NF4Linear(layer, nf4.quantize(layer.weight.T if isinstance(layer, Conv1D) else layer.weight, double_quant))


def test_a_block_worked_by_hand():
    packed = nf4.quantize(torch.tensor([[-2.0, 2.0, 0.0, 0.9, -0.1, 0.07]]), double_quant=False)
    assert packed.codes.tolist() == [0x0F, 0x7C, 0x67] + [0x77] * 29
    assert packed.scales.tolist() == [2.0]
    expected = torch.tensor([[-2.0, 2.0, 0.0, 0.88142, -0.1821, 0.0]])
    torch.testing.assert_close(nf4.dequantize(packed, torch.float32), expected)


def test_the_levels_are_those_of_bitsandbytes():
    cpu = torch.device("cpu")
    assert_identical(nf4.levels(cpu), bnb.get_4bit_type("nf4", "cpu"))
    assert_identical(nf4.scale_levels(cpu), bnb.create_dynamic_map())


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("double_quant", [False, True])
def test_it_packs_and_unpacks_as_bitsandbytes_does(dtype, double_quant):
    weight = (normal(200, 192) * normal(200, 1, seed=1)).to(dtype)
    codes, state = bnb.quantize_4bit(weight, quant_type="nf4", compress_statistics=double_quant)
    theirs, ours = bnb.dequantize_4bit(codes, state), nf4.quantize(weight, double_quant)
    stored = {"w": codes} | {f"w.{key}": tensor for key, tensor in state.as_dict(packed=True).items()}
    assert_identical(ours.codes, codes.view(-1))
    assert_identical(nf4.dequantize(nf4_files.read_packed("w", stored.__getitem__), dtype), theirs)
    if double_quant:
        # On a CPU it finds a scale's level through a table, and may miss the nearest one.
        assert (ours.scales != state.absmax).float().mean() < 0.02
        assert (nf4.dequantize(ours, dtype) - theirs).float().norm() < 1e-3 * theirs.float().norm()
    else:
        assert_identical(nf4.dequantize(ours, dtype), theirs)


@pytest.mark.parametrize("seed", range(20))
def test_the_kernels_give_what_plain_torch_does(seed, monkeypatch):
    rng = random.Random(seed)
    dtype, double_quant = rng.choice(FORMATS[:2]), rng.random() < 0.7
    weight = normal(rng.choice([1, 3, 64, 700]), rng.choice([1, 7, 64, 100, 513]), seed=seed) * 10 ** rng.uniform(-9, 9)
    weight[rng.randrange(len(weight))] = 0
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        packed = nf4.quantize(weight.to(dtype), double_quant)
        values = nf4.dequantize(packed, dtype)
    finally:
        torch.set_num_threads(before)
    monkeypatch.setattr(nf4, "suits_kernels", lambda *_: False)
    assert_identical(packed[1:], nf4.quantize(weight.to(dtype), double_quant)[1:])
    assert_identical(values, nf4.dequantize(packed, dtype))
    assert not values[weight == 0].any()
    assert (values - weight).abs().max() <= 0.17 * weight.abs().max()


def test_a_layer_takes_under_27_percent_of_its_bf16_bytes():
    layer = quantized(nn.Linear(576, 192, bias=False))
    assert sum(tensor.nbytes for tensor in layer.state_dict().values()) < 0.26 * 2 * layer.logical_numel()


@pytest.mark.parametrize("make", [lambda: nn.Linear(50, 30), lambda: Conv1D(30, 50)])
def test_outputs_and_gradients_are_a_plain_layers_in_train_eval_and_train(make):
    layer = quantized(make())
    plain, x = layer.plain(), normal(2, 5, 50).requires_grad_()
    assert type(plain) is type(make())
    assert torch.equal(layer.weight, plain.weight)
    for training in (True, False, True):
        with torch.inference_mode():
            layer.train(training)(x)
        ours, theirs = (
            (y := each(x), *torch.autograd.grad(y.square().sum(), [x, each.bias])) for each in (layer, plain)
        )
        torch.testing.assert_close(ours, theirs)


def test_backward_keeps_no_unpacked_weight(monkeypatch):
    made = []

    def dequantize(*arguments):
        made.append(weakref.ref((weight := nf4.dequantize(*arguments)).untyped_storage()))
        return weight

    monkeypatch.setattr(nf4_layer, "dequantize", dequantize)
    output = quantized(nn.Linear(64, 64))(normal(3, 64).requires_grad_())
    gc.collect(0)
    assert [ref() for ref in made] == [None]
    output.sum().backward()
    assert [ref() for ref in made] == [None, None]


@pytest.mark.parametrize("double_quant", [False, True])
def test_casts_and_copies_leave_the_weight_as_it_was(double_quant):
    layer = quantized(nn.Linear(64, 300, bias=False), double_quant)
    values = layer.matrix()
    assert_identical(layer.bfloat16().matrix(), values.bfloat16())
    assert layer(normal(1, 64).bfloat16()).dtype == torch.bfloat16
    assert_identical(copy.deepcopy(layer.half().double().to(torch.float32)).matrix(), values)
    other = quantized(nn.Linear(64, 300, bias=False), double_quant)
    other.load_state_dict(layer.state_dict())
    assert_identical(other.matrix(), values)


def test_the_compute_dtype_holds_with_and_without_autocast():
    layer, x = quantized(nn.Linear(64, 32, bias=False)), normal(4, 64)
    layer.compute_dtype = torch.bfloat16
    assert_identical(layer(x), (x.bfloat16() @ layer.matrix().bfloat16().T).float())
    layer.compute_dtype, wide = torch.float32, x @ layer.matrix().T
    with torch.autocast("cpu", torch.bfloat16):
        assert_identical(layer(x), wide.bfloat16())


@pytest.mark.parametrize(
    "write", ["w.div_(2)", "w.data += 1", "w.data.copy_(w * 2)", "w[0] = 1", "w.data = w * 2", "nn.init.normal_(w)"]
)
def test_a_write_to_the_weight_is_refused_and_not_lost(write):
    with pytest.raises(CurateError, match="cannot be changed"):
        exec(write, {"w": quantized(nn.Linear(8, 8)).weight, "nn": nn})
