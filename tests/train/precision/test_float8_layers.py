"""FP8 layers in a loop of one's own, against rounding that is written out in FP64."""

import math
import random

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D

from curate.errors import SettingError
from curate_train import FP8TrainingConfig, PeftModel, QLoraConfig, float8_layers, save_model
from curate_train.precision.float8 import _able_device
from tiny_classifiers import text_classifier
from tiny_llms import assert_identical, disturbed, gradients, llm, weights, with_lora

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# Bits of the mantissa, the least normal exponent, and the largest value.
FORMATS = {E4M3: (3, -6, 448), E5M2: (2, -14, 57344)}
IDS = torch.arange(1, 22)[None]


def rounded(values, kind, largest, limit=None):
    bits, least, limit = *FORMATS[kind][:2], limit or FORMATS[kind][2]
    scale = 2 ** (limit / torch.as_tensor(largest).detach().double()).log2().floor()
    scaled = (values.detach().double() * scale).clamp(-limit, limit)
    spacing = 2 ** (scaled.abs().log2().floor().clamp(min=least) - bits)
    return (scaled / spacing).round() * spacing / scale


class Products(TorchDispatchMode):
    """Holds each FP8 product to CUDA's rules, which torch applies to meta tensors, and counts reads by the host."""

    def __init__(self):
        super().__init__()
        self.formats, self.reads = [], 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.reads += function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        if function is torch.ops.aten._scaled_mm.default:
            self.formats.append((arguments[0].dtype, arguments[1].dtype))
            like = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in arguments[:4]]
            function(*like, *arguments[4:], **keywords)
        return function(*arguments, **keywords or {})


def network(inputs=32, outputs=48, kind=nn.Linear):
    """The last layer counts as the head."""
    torch.manual_seed(0)
    return nn.Sequential(kind(inputs, outputs) if kind is nn.Linear else kind(outputs, inputs), nn.Linear(outputs, 16))


def passed(layer, x, upstream):
    output = layer(x := x.clone().requires_grad_())
    return output, *torch.autograd.grad(output, [x, layer.weight, layer.bias], upstream.to(output.dtype))


def check_products(seed, device, tolerance):
    chance = random.Random(seed)
    inputs, outputs, tokens = 16 * chance.randint(1, 4), 16 * chance.randint(1, 4), chance.choice([1, 5, 16, 37])
    model = network(inputs, outputs, kind := chance.choice([nn.Linear, Conv1D])).to(device)
    other = {"forward_format": "e5m2", "backward_format": "e4m3", "forward_max_value": 4096, "backward_max_value": 240}
    config = FP8TrainingConfig(**other | {"margin": 2} if seed % 2 else {})
    forward, backward, room = (E5M2, E4M3, (4, 4)) if seed % 2 else (E4M3, E5M2, (2, 64))
    weight = model[0].weight.T if kind is Conv1D else model[0].weight
    w, size = rounded(weight, E4M3, weight.abs().max()), 10 ** chance.uniform(-3, 3)
    first = torch.randn(tokens, inputs, device=device) * size, torch.randn(tokens, outputs, device=device) / size
    with float8_layers(model, config) as scales:
        # The second step is far beyond the first, and is clamped.
        for growth in (1, 300):
            x, g = (each * growth for each in first)
            with Products() as products:
                found = passed(model[0], x, g)
                scales.step()
            assert products.formats == [(forward, E4M3), (backward, E4M3), (backward, forward)] and not products.reads
            largest = [each.abs().max() * own for each, own in zip(first, room, strict=True)]
            largest = [x.abs().amax(1, keepdim=True), g.abs().max()] if growth == 1 else largest
            x8 = rounded(x, forward, largest[0], config.forward_max_value)
            g8 = rounded(g, backward, largest[1], config.backward_max_value)
            expected = x8 @ w.T + model[0].bias, g8 @ w, x8.T @ g8 if kind is Conv1D else g8.T @ x8, g.sum(0)
            for ours, theirs in zip(found, expected, strict=True):
                assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("seed", range(12))
def test_all_three_products_are_those_of_the_rounded_matrices(seed):
    check_products(seed, "cpu", 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_the_products_on_a_gpu(seed):
    check_products(seed, "cuda", 2e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_outputs_are_narrow_and_gradients_wide(dtype):
    model, x, g = network(), torch.randn(2, 5, 32) / 1000, torch.randn(2, 5, 48)
    plain = passed(model[0], x, g)
    with float8_layers(model), torch.autocast("cpu", dtype):
        found = passed(model[0], x, g)
    assert [each.dtype for each in found] == [dtype, *[torch.float32] * 3]
    assert all((ours - theirs).norm() < 0.1 * theirs.norm() for ours, theirs in zip(found, plain, strict=True))


@pytest.mark.parametrize("trains", [True, False])
def test_only_an_fp8_input_is_kept_and_only_if_the_weight_trains(trains):
    model, kept = network().requires_grad_(trains), []
    with float8_layers(model), torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        model[0](torch.randn(7, 32, requires_grad=True))
    large = [each for each in kept if each.numel() > 7 and each.data_ptr() != model[0].weight.data_ptr()]
    assert [(each.dtype, each.shape) for each in large] == [(E4M3, (7, 32))] * trains


def test_the_window_counts_steps_and_only_tokens_with_a_gradient():
    model, ones = network(), torch.ones(2, 32)
    with float8_layers(model, FP8TrainingConfig(rolling_window_size=2)) as scales:
        for sizes, largest in (([1, 8, 2], 8), ([4, 1, 1], 8), ([2], 4), ([1], 2)):
            for size in sizes:
                passed(model[0], ones * torch.tensor([[size], [99]]), torch.tensor([[size], [0.0]]).expand(2, 48))
                model(1000 * ones)
            scales.step()
            assert scales.get_forward_scale("0", ones) == pytest.approx(448 / largest)
            assert scales.get_backward_scale("0", ones) == pytest.approx(57344 / largest)


@pytest.mark.parametrize("wrong", [math.inf, math.nan])
@pytest.mark.parametrize("place", [0, 1])
def test_what_is_not_finite_shows_and_leaves_the_scales_alone(wrong, place):
    model, pair = network(), (torch.randn(3, 32), torch.randn(3, 48))
    with float8_layers(model) as scales:
        passed(model[0], *pair)
        scales.step()
        before, pair[place][1, 0] = weights(scales), wrong
        output, _, of_weight, _ = passed(model[0], *pair)
        scales.step()
        assert output.isfinite().all(1).tolist() == [True, place == 1, True] and not of_weight.isfinite().all()
        assert_identical(weights(scales), before)


def by_peft():
    import peft

    return disturbed(peft.get_peft_model(llm(), peft.LoraConfig(r=16, target_modules="all-linear")))


@pytest.mark.parametrize(
    "make",
    [
        lambda: with_lora(llm(), r=16),
        lambda: disturbed(PeftModel(llm(), QLoraConfig(target_modules="all-linear"))),
        pytest.param(by_peft, marks=pytest.mark.slow),
    ],
)
def test_frozen_bases_multiply_in_fp8_and_adapters_do_not(make):
    model = make().eval()

    def flat_gradient():
        return torch.cat([each.flatten() for each in gradients(model, model(IDS, labels=IDS).loss).values()])

    plain = flat_gradient()
    with float8_layers(model), Products() as products:
        found = flat_gradient()
    # The first block's three projections need no gradient of their input.
    assert products.formats == [(E4M3, E4M3)] * 14 + [(E5M2, E4M3)] * 11
    assert 0.9 < torch.cosine_similarity(found, plain, 0) < 0.9999


def chosen(model, **settings):
    with float8_layers(model, FP8TrainingConfig(**settings)) as scales:
        return {name.rpartition(".")[2] for name in scales.names}, len(scales.names)


def test_heads_routers_and_odd_shapes_stay_out():
    attention, mlp = {"q_proj", "k_proj", "v_proj", "o_proj"}, {"gate_proj", "up_proj", "down_proj"}
    assert chosen(llm()) == (attention | mlp, 14)
    assert chosen(llm(intermediate_size=40)) == (attention, 8)
    assert chosen(llm(), exclude_modules=["layers.0", "mlp"]) == (attention, 4)
    assert chosen(llm("gpt2")) == ({"c_attn", "c_proj", "c_fc"}, 8)
    assert chosen(text_classifier(num_labels=16)) == ({"query", "key", "value", "dense"}, 8)
    assert chosen(llm("phimoe", num_local_experts=16)) == (attention, 8)
    assert chosen(nn.ModuleDict({name: nn.Linear(16, 16) for name in ("gate", "expert", "out")})) == ({"expert"}, 1)


def test_an_expert_may_get_no_token():
    with float8_layers(model := network()):
        assert model(torch.zeros(0, 32)).shape == (0, 16)


def test_the_model_is_saved_and_left_with_no_trace(tmp_path):
    model = llm()
    before, logits, text = weights(model), model(IDS).logits, repr(model)
    with pytest.raises(KeyboardInterrupt), float8_layers(model):
        assert not torch.equal(model(IDS).logits, logits) and len(model.state_dict()) > len(before)
        save_model(model, tmp_path)
        raise KeyboardInterrupt
    assert_identical([weights(model), load_file(tmp_path / "model.safetensors")], [before, before])
    assert torch.equal(model(IDS).logits, logits) and repr(model) == text and not model._keys_to_ignore_on_save


def test_mistakes_are_named(monkeypatch):
    with pytest.raises(SettingError, match=r"0 has 20 inputs and 48 outputs.*multiples of 16; 1 is the head"):
        chosen(network(20))
    with pytest.raises(SettingError, match=r"no linear layer is in 'proj'.*q_proj"):
        chosen(llm(), exclude_modules=["proj"])
    with pytest.raises(SettingError, match="it is on meta"):
        chosen(network().to("meta"))
    with pytest.raises(SettingError, match="not Sequential and dict"), float8_layers(network(), {}):
        pass
    with float8_layers(model := network()), pytest.raises(SettingError, match="already"):
        chosen(model)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6 + 3 * device.index))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A10")
    with pytest.raises(SettingError, match=r"8\.9 or more.*A10 has 8\.6"):
        _able_device({torch.device("cuda:0")})
    assert _able_device({torch.device("cuda:1")}).index == 1


@pytest.mark.slow
def test_it_compiles_to_one_graph_for_any_length_and_step():
    def run(wrap):
        with float8_layers(model := network()) as scales, torch._dynamo.config.patch(error_on_recompile=True):
            call = wrap(model)
            for tokens in (7, 15, 21):
                (call(torch.randn(tokens, 32)).sum() + call(torch.randn(tokens + 1, 32)).sum()).backward()
                scales.step()
            return weights(scales), model[0].weight.grad

    assert_close(run(lambda m: torch.compile(m, backend="aot_eager", fullgraph=True, dynamic=True)), run(lambda m: m))
