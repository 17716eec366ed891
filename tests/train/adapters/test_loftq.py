import pytest
import torch
from peft.utils.loftq_utils import loftq_init
from torch.testing import assert_close

from curate.errors import SettingError
from curate_train import InitLoraWeights, LoftQConfig, LoftQInitializer, LoraConfig, LoraLayer, PeftModel, QLoraConfig
from curate_train.precision import nf4
from tiny_llms import assert_identical, llm, logits_alone, weights


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def started(weight, r=8, alpha=8, **settings):
    layer = LoraLayer(normal(r, weight.shape[1], seed=1), torch.zeros(len(weight), r), alpha, 0.0)
    return layer, LoftQInitializer(**settings).initialize(layer, weight)


def error_of(weight, layer, base):
    return float((layer._merged(base).detach() - weight).norm())


@pytest.mark.parametrize("num_iter", [1, 3])
def test_it_is_pefts_where_alpha_is_r(num_iter):
    weight = normal(32, 64)
    layer, base = started(weight, num_iter=num_iter, double_quant=False)
    theirs, down, up = loftq_init(weight, 4, 8, num_iter)
    assert_close(base, theirs, rtol=0, atol=1e-4)
    assert_close(layer.lora_B @ layer.lora_A, up @ down, rtol=0, atol=1e-4)
    assert_close(layer.lora_A.abs(), down.abs(), rtol=0, atol=1e-3)


def test_on_a_larger_layer_it_gains_almost_all_that_a_whole_svd_does():
    weight = normal(384, 256)
    base, down, up = loftq_init(weight, 4, 8, 5)
    plain = (nf4.dequantize(nf4.quantize(weight, False), torch.float32) - weight).norm()
    ours = error_of(weight, *started(weight, double_quant=False))
    assert plain - ours > 0.95 * (plain - (base + up @ down - weight).norm())


@pytest.mark.parametrize("seed", range(5))
def test_the_error_falls_with_iterations_and_does_not_depend_on_alpha(seed):
    weight = normal(40 + 13 * seed, 100 - 9 * seed, seed=seed)
    plain = (nf4.dequantize(nf4.quantize(weight), torch.float32) - weight).norm()
    once, more = (error_of(weight, *started(weight, num_iter=count)) for count in (1, 5))
    assert more < once < plain
    assert error_of(weight, *started(weight, alpha=32)) == pytest.approx(more, rel=1e-4)


@pytest.mark.parametrize("weight", [torch.zeros(6, 64), normal(3, 64)])
def test_directions_with_nothing_to_correct_can_still_learn(weight):
    layer, base = started(weight)
    assert error_of(weight, layer, base) < 1e-4
    assert layer.lora_A.abs().sum(1).all()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_model_starts_closer_to_the_original_than_with_qlora(kind):
    settings = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
    original, loftq, qlora = (
        logits_alone(model, list(range(1, 30)))
        for model in (llm(kind), *(PeftModel(llm(kind), config(**settings)) for config in (LoftQConfig, QLoraConfig)))
    )
    assert (loftq - original).norm() < 0.6 * (qlora - original).norm()


@pytest.mark.parametrize(
    "settings", [{"rank_pattern": {"v_proj": 7}, "alpha_pattern": {"q_proj": 3}}, {"use_rslora": True}]
)
def test_each_layer_starts_at_its_own_rank_and_scale(settings):
    loftq, lora = (PeftModel(llm(), config(r=4, **settings)) for config in (LoftQConfig, LoraConfig))
    for name in ("q_proj", "v_proj"):
        ours, plain = (model.get_submodule(f"wrapped.model.layers.1.self_attn.{name}") for model in (loftq, lora))
        assert (ours.adapter.r, ours.adapter.scale) == (plain.adapter.r, plain.adapter.scale)
        layer, base = started(plain.weight, r=plain.adapter.r)
        assert_close(ours.adapter._merged(ours.base_layer.matrix()), layer._merged(base), rtol=0, atol=1e-4)


def test_init_lora_weights_asks_for_the_same():
    start = {"init_lora_weights": InitLoraWeights.LOFTQ}
    for asked, meant in [
        (LoraConfig(r=4, **start), LoftQConfig(r=4)),
        (QLoraConfig(double_quant=False, **start), LoftQConfig(double_quant=False)),
    ]:
        assert_identical(weights(PeftModel(llm(), asked)), weights(PeftModel(llm(), meant)))


def test_bad_settings_and_weights_are_refused():
    layer, _ = started(normal(4, 8))
    for action, message in [
        (lambda: LoftQConfig(num_bits=2), "num_bits"),
        (lambda: LoftQConfig(init_lora_weights="gaussian"), "init_lora_weights"),
        (lambda: LoftQInitializer(4, 0), "num_iter"),
        (lambda: LoftQInitializer().initialize(layer, normal(8, 4)), r"\[4, 8\]"),
        (lambda: LoftQInitializer().initialize(layer, normal(4, 8) / 0), "finite"),
    ]:
        with pytest.raises(SettingError, match=message):
            action()
