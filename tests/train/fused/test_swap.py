import pytest
import torch
from torch.testing import assert_close

from curate_train.fused.swap import fused_layers
from tiny_llms import counting, gradients, llm, plain_loss, with_lora

ROWS = counting(2)


def swapped(model, before):
    """The last parts of the names of the modules that are not those of `before`."""
    return {name.rpartition(".")[2] for name, module in model.named_modules() if module is not before.get(name)}


@pytest.mark.parametrize(
    ("kind", "settings", "expected", "left"),
    [
        ("llama", {"mlp_bias": True, "rms_norm_eps": 0.01}, {"norm", "input_layernorm", "mlp"}, set()),
        ("llama", {"hidden_act": "gelu"}, {"norm"}, {"mlp"}),
        ("qwen3", {}, {"q_norm", "mlp"}, set()),
        ("gemma3_text", {}, {"norm", "k_norm"}, {"mlp"}),
        ("olmo2", {}, {"norm", "mlp"}, set()),
        ("cohere", {}, {"mlp"}, {"norm", "input_layernorm"}),
    ],
)
def test_fused_layers_equal_the_originals_and_go_again(kind, settings, expected, left):
    model = llm(kind, **settings)
    before, keys, loss = dict(model.named_modules()), list(model.state_dict()), plain_loss(model, ROWS)
    theirs = gradients(model, loss)
    with pytest.raises(KeyboardInterrupt), fused_layers(model):
        assert expected <= swapped(model, before) and left.isdisjoint(swapped(model, before))
        assert list(model.state_dict()) == keys
        assert_close(ours := plain_loss(model, ROWS), loss)
        assert_close(gradients(model, ours), theirs, atol=1e-5, rtol=1e-3)
        raise KeyboardInterrupt
    assert dict(model.named_modules()) == before


@pytest.mark.parametrize(("kind", "is_swapped"), [("llama", True), ("cohere", False)])
def test_interleaved_rotary_positions_are_noticed_where_no_kernel_runs_yet(kind, is_swapped, monkeypatch):
    monkeypatch.setattr("curate_train.fused.rotary.suits_kernels", lambda *_: False)
    before = dict((model := llm(kind)).named_modules())
    with fused_layers(model):
        assert ("self_attn" in swapped(model, before)) == is_swapped


def test_hooks_still_run():
    model, calls = with_lora(llm()), []
    layer = model.model.layers[0]
    for module in (layer.mlp, layer.input_layernorm, layer.self_attn.k_proj, layer.self_attn.v_proj.base_layer):
        module.register_forward_hook(lambda module, *_: calls.append(module))
    with model._while_training(), fused_layers(model):
        plain_loss(model, ROWS[:1])
    assert len(calls) == len(set(calls)) == 4


def test_bf16_is_as_near_to_fp32_as_the_originals_are():
    def flat(model):
        return torch.cat([each.float().flatten() for each in gradients(model, plain_loss(model, ROWS)).values()])

    model = llm().bfloat16()
    exact, theirs = flat(llm().bfloat16().float()), flat(model)
    with fused_layers(model):
        assert (flat(model) - exact).norm() < 1.5 * (theirs - exact).norm()


def test_less_is_kept_for_the_backward_pass():
    def kept_bytes():
        kept = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.setdefault(x.data_ptr(), x), lambda x: x):
            plain_loss(model, [{"input_ids": [1] * 100, "loss_mask": [True] * 100}])
        return sum(x.nbytes for x in kept.values())

    model = llm()
    theirs = kept_bytes()
    with fused_layers(model):
        assert kept_bytes() < 0.9 * theirs
