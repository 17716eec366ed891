import copy
import math
import random
from functools import partial

import pytest
import torch
import torch._inductor.config
from torch._dynamo.utils import counters
from torch.testing import assert_close

import tiny_alignment
from curate.errors import SettingError
from curate_train import (
    DoraConfig,
    DyLoraConfig,
    GraphOptimizer,
    PeftModel,
    PrefixTuningConfig,
    QLoraConfig,
    recomputing,
)
from curate_train.adapters.routing import following
from curate_train.forward.packed import PackedModel
from curate_train.graph import compiling, opaque
from tiny_llms import VOCAB, StopAt, assert_identical, counting, disturbed, gradients, llm, sft, weights, with_lora
from tiny_teaching import distil, teacher_of
from transformers_names import enable_checkpointing

compiled = partial(GraphOptimizer.compiled, backend="eager")
IDS = torch.tensor([[1, 2, 3]])


def graphs():
    assert not counters["graph_break"]
    return counters["stats"]["unique_graphs"]


@pytest.fixture(autouse=True)
def fresh_counters():
    counters.clear()


def use_backend(monkeypatch, backend):
    monkeypatch.setattr(compiling, "compiled", partial(compiling.compiled, backend=backend))


def pack(lengths):
    return torch.randint(VOCAB, (sum(lengths),), generator=torch.Generator().manual_seed(0)), lengths


def test_one_graph_serves_every_layer_and_every_pack():
    def backend(graph, _):
        return lambda *inputs: runs.append(1) or graph(*inputs)

    def found(lengths):
        torch.manual_seed(0)
        states = packed.states(*pack(lengths))
        return states, gradients(model, states.sin().sum())

    rng, runs = random.Random(0), []
    # The first pack has as many tokens as the model is wide.
    packs = [[32], [1], *([rng.randint(1, 60) for _ in range(rng.randint(1, 9))] for _ in range(5))]
    model = with_lora(llm("mistral", num_hidden_layers=3, attention_dropout=0.1), target_modules=["q_proj", "v_proj"])
    with PackedModel(model).active() as packed:
        expected = list(map(found, packs))
        with compiled(model, backend=backend):
            assert_close(list(map(found, packs)), expected, rtol=1e-3, atol=1e-4)
            assert len(runs) == 3 * len(packs)
            with recomputing(model, 2):
                assert_close(found(packs[-1]), expected[-1], rtol=1e-3, atol=1e-4)
                # Nothing of attention is kept either.
                states = packed.states(*pack([9]))
                assert states.requires_grad and not opaque._graphs
            model.eval().generate(IDS, max_new_tokens=2)
    assert graphs() == 1
    assert not any({"forward", "_is_compiled"} & vars(module).keys() for module in model.modules())


def tuned(make, **usual):
    return lambda **more: sft(make(), (), torch.optim.SGD, batch_size=4, **usual | more).train(counting(9), counting(2))


def aligned(name):
    def train(**more):
        own = tiny_alignment.plain_descent(name, llm(), num_epochs=1, batch_size=2, **more)
        return own.train(tiny_alignment.rows_for(name, 6))

    return train


def taught(**more):
    inner = {"feature_loss_weight": 1, "attention_loss_weight": 1, "gradient_checkpointing": True}
    return distil(llm(), teacher_of(), (), torch.optim.SGD, batch_size=4, **inner | more).train(counting(9))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train", "backend", "count", "tolerance"),
    [
        pytest.param(aligned("DPO"), "eager", 1, 1e-4, id="dpo"),
        pytest.param(aligned("GRPO"), "eager", 1, 1e-4, id="grpo"),
        pytest.param(taught, "aot_eager", 1, 1e-4, id="distillation"),
        # The last batch has one row, which is a graph of its own.
        pytest.param(tuned(partial(llm, "bloom")), "eager", 2, 1e-4, id="padded"),
        pytest.param(tuned(lambda: disturbed(PeftModel(llm(), DoraConfig()))), "aot_eager", 1, 1e-4, id="dora"),
        # The rounded embeddings are a view, so the first block has a graph of its own.
        pytest.param(tuned(llm, quantization_aware="int8"), "aot_eager", 2, 1e-3, id="qat"),
        pytest.param(tuned(llm, precision="fp8"), "aot_eager", 1, 5e-2, id="fp8"),
    ],
)
def test_trainers_get_their_eager_losses_and_gradients(train, backend, count, tolerance, monkeypatch):
    use_backend(monkeypatch, backend)
    ours, theirs = ([(each["loss"], each["grad_norm"]) for each in train(compile=on).history] for on in (True, False))
    assert_close(ours, theirs, rtol=tolerance, atol=1e-5)
    assert graphs() == count


def qlora():
    return PeftModel(llm(), QLoraConfig(r=4, lora_dropout=0.05, target_modules="all-linear"))


@pytest.mark.slow
def test_no_unpacked_weight_is_kept():
    model, kept = disturbed(PeftModel(llm(intermediate_size=80), QLoraConfig(r=2, target_modules=["q_proj"]))), []
    with PackedModel(model).active() as packed:
        expected = gradients(model, packed.states(*pack([30, 30])).sin().sum())
        with compiled(model, backend="aot_eager"):
            with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
                states = packed.states(*pack([30, 30]))
            assert_close(gradients(model, states.sin().sum()), expected, rtol=1e-3, atol=1e-4)
    shapes = {tuple(sorted(each.shape)) for each in kept if each.is_floating_point()}
    assert (2, 32) in shapes and not shapes & {(32, 80), (32, 32), (16, 32)}


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_whole_recipe_trains_resumes_and_exports_with_inductor(device, tmp_path):
    def train(model, *callbacks, **more):
        recipe = {"precision": "bf16", "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
        usual = {"batch_size": 6, "max_steps": 30, "eval_every_n_steps": 10, "learning_rate": 0.02, "device": device}
        return sft(model, callbacks, "adam8bit", **recipe | usual | more).train(counting(120), counting(8, seed=1))

    eager, whole = train(qlora()), train(model := qlora(), compile=True)
    assert graphs() == 1
    first, last = whole.history[0]["loss"], whole.history[-1]["loss"]
    assert last < 0.8 * first < math.inf
    assert (first, last) == pytest.approx((eager.history[0]["loss"], eager.history[-1]["loss"]), rel=0.05)

    train(qlora(), StopAt(7), compile=True, checkpoint_dir=tmp_path / "run")
    resumed = train(qlora(), compile=True, checkpoint_dir=tmp_path / "run")
    assert resumed.resumed_from is not None
    if device == "cpu":
        assert_identical(weights(resumed.model), weights(model))
    assert resumed.history[-1]["loss"] == pytest.approx(last, rel=0.05)

    model.cpu().eval().save_adapters(tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(llm(), tmp_path / "adapter").eval()
    for exported in loaded, copy.deepcopy(loaded).merge_and_unload():
        assert_close(exported(IDS).logits, model(IDS).logits, rtol=1e-3, atol=1e-3)


def test_a_missing_compiler_is_found_before_the_first_step():
    model = llm()
    before = weights(model)
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}), pytest.raises(SettingError, match="g\\+\\+"):
        sft(model, compile=True).train(counting(4))
    assert_identical(weights(model), before)


def test_nothing_falls_back_to_eager():
    model = with_lora(llm())
    with compiled(model):
        with pytest.raises(SettingError, match="use_cache=False"):
            model(IDS)
        with following(lambda layer, x: layer.base_layer(x)), pytest.raises(SettingError, match="for one call"):
            model(IDS, use_cache=False)
        with torch.compiler.set_stance("force_eager"), pytest.raises(SettingError, match="switched off"):
            model(IDS, use_cache=False)
        norm = next(module for name, module in model.named_modules() if name.endswith("input_layernorm"))
        norm.register_forward_hook(lambda _, __, output: output if output.sum() > 0 else -output)
        with pytest.raises(SettingError, match="cannot be made one graph"):
            model(IDS, use_cache=False)


@pytest.mark.slow
def test_compiling_again_and_again_is_an_error(monkeypatch):
    monkeypatch.setattr(compiling, "_SPARE_GRAPHS", 0)
    with compiled(model := llm(num_hidden_layers=1)):
        model(IDS, use_cache=False)
        model.model.layers[0].self_attn.scaling = 2.0
        with pytest.raises(SettingError, match="yet another graph"):
            model(IDS, use_cache=False)


def self_checkpointing():
    enable_checkpointing(model := llm())
    return model


@pytest.mark.parametrize(
    ("make", "backend", "message"),
    [
        (lambda: PeftModel(llm(), PrefixTuningConfig()), "eager", "its own prefix"),
        (lambda: PeftModel(llm(), DyLoraConfig()), "eager", "rank changes"),
        (self_checkpointing, "eager", "_checkpointing_disable"),
        (lambda: torch.nn.Linear(2, 2), "eager", "marks no block"),
        (llm, "fastest", "backend must be"),
    ],
)
def test_refusals(make, backend, message):
    with pytest.raises(SettingError, match=message), compiled(make(), backend=backend):
        pass


def test_the_wrong_order_is_refused():
    with recomputing(model := llm()), pytest.raises(SettingError, match="before recomputing"), compiled(model):
        pass
