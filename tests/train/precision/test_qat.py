import copy
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from torch import distributed, nn

import tiny_alignment
from curate import CurateError
from curate_train import (
    DoraConfig,
    LoraConfig,
    MixedPrecision,
    PeftModel,
    QLoraConfig,
    fake_quantized,
    float8_layers,
    quantize_for_deployment,
)
from curate_train.graph.compiling import compiled
from tiny_llms import (
    StopAt,
    assert_identical,
    counting,
    disturbed,
    gradients,
    llm,
    logits_alone,
    plain_loss,
    sft,
    weights,
    with_lora,
)
from tiny_teaching import distil, teacher_of

pytestmark = pytest.mark.usefixtures("no_reports")
IDS = list(range(3, 23))


def exported(model, format="int4"):
    model = copy.deepcopy(model)
    return quantize_for_deployment(model.merge_and_unload() if isinstance(model, PeftModel) else model, format)


MODELS = {
    "llama": llm,
    "tied": lambda: llm(tie_word_embeddings=True),
    "bf16": lambda: llm().bfloat16(),
    "fp16": lambda: llm().half(),
    "gemma2": lambda: llm("gemma2"),
    "mamba": lambda: llm("mamba"),
    "lora": lambda: with_lora(llm()),
    "lora on conv1d": lambda: with_lora(llm("gpt2")),
    "lora and a head": lambda: with_lora(llm(tie_word_embeddings=True), modules_to_save=["lm_head"]),
}


@pytest.mark.parametrize(("name", "format"), [("tied", "int8"), *((name, "int4") for name in MODELS)])
def test_the_forward_pass_is_that_of_the_export_and_the_model_comes_back(name, format):
    model = MODELS[name]().eval()
    before, kinds, plain = weights(model), [*map(type, model.modules())], logits_alone(model, IDS)
    with fake_quantized(model, format):
        logits = logits_alone(model, IDS)
        assert_identical(weights(model), before)
    assert_identical(logits, logits_alone(exported(model, format), IDS))
    assert not torch.equal(logits, plain) and torch.equal(logits_alone(model, IDS), plain)
    assert [*map(type, model.modules())] == kinds


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_master_weights_and_their_bf16_copies_export_the_same(format):
    """A model that came in BF16 trains in FP32, and goes back."""
    wide, narrow = (weights(exported(model, format)) for model in (llm(), llm().bfloat16()))
    packed = [key for key in wide if key.endswith(("codes", "scales"))]
    assert packed and all(torch.equal(wide[key], narrow[key]) for key in packed)


def test_gradients_are_those_of_a_plain_model_that_holds_the_rounded_weights():
    model, rows = llm(tie_word_embeddings=True, pad_token_id=5), counting(4)
    twin, packed = copy.deepcopy(model), exported(model)
    for path, layer in twin.named_modules():
        if isinstance(layer, nn.Linear | nn.Embedding):
            layer.weight.data = packed.get_submodule(path).weight.clone()
    with fake_quantized(model, "int4"):
        ours = gradients(model, plain_loss(model, rows))
    torch.testing.assert_close(ours, gradients(twin, plain_loss(twin, rows)))


def test_loras_gradients_follow_from_that_of_the_merged_weight():
    model, rows, path = with_lora(llm()), counting(4), "model.layers.0.mlp.up_proj"
    merged, lora = copy.deepcopy(model).merge_and_unload(), model.wrapped.get_submodule(path).adapter
    with fake_quantized(merged, "int4"):
        of_weight = gradients(merged, plain_loss(merged, rows))[f"{path}.weight"]
    with fake_quantized(model, "int4"):
        plain_loss(model, rows).backward()
        with model.disable_adapters():
            assert_identical(logits_alone(model, IDS), logits_alone(exported(llm()), IDS))
    torch.testing.assert_close(lora.lora_A.grad, lora.scale * lora.lora_B.T @ of_weight)
    torch.testing.assert_close(lora.lora_B.grad, lora.scale * of_weight @ lora.lora_A.T)


@pytest.mark.parametrize("name", ["tied", pytest.param("lora", marks=pytest.mark.slow)])
def test_training_learns_and_reports_the_loss_of_the_export(name):
    model, held_out = MODELS[name](), counting(8, seed=1)
    before = plain_loss(exported(model), held_out)
    run = sft(model, quantization_aware="int4", batch_size=16).train(counting(192), held_out)
    after = plain_loss(exported(model), held_out)
    assert after < 0.9 * before
    assert run.evaluations[-1]["eval_loss"] == pytest.approx(after.item(), rel=1e-5)


def test_modules_that_an_adapter_trains_whole_learn_and_are_rounded():
    whole = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "down_proj"]}
    model, rows = with_lora(llm(tie_word_embeddings=True), **whole), counting(4)
    head = model.lm_head.weight.clone()
    run = sft(model, quantization_aware="int4", max_steps=2).train(rows, rows)
    assert not torch.equal(model.lm_head.weight, head)
    assert run.evaluations[-1]["eval_loss"] == pytest.approx(plain_loss(exported(model), rows).item(), rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_warning_comes_if_narrowing_the_base_makes_lora_round_otherwise_than_the_export(dtype, caplog):
    model = with_lora(llm().to(dtype))
    expected = exported(model).model.layers[0].mlp.up_proj.weight.bfloat16()
    with MixedPrecision("bf16", "cpu").master_weights(model), fake_quantized(model, "int4"):
        differs = not torch.equal(model.model.layers[0].mlp.up_proj.weight, expected)
    assert ("more digits than BF16" in caplog.text) == differs == (dtype == torch.float32)


def test_it_cannot_go_with_fp8_in_either_order():
    with pytest.raises(CurateError, match="with FP8"), float8_layers(model := llm()), fake_quantized(model, "int4"):
        pass
    with pytest.raises(CurateError, match="within fake_quantized"), fake_quantized(model, "int4"), float8_layers(model):
        pass


@pytest.mark.slow
def test_it_resumes_exactly_and_recomputing_changes_nothing(tmp_path):
    def trained(callbacks=(), **settings):
        sft(model := llm(), callbacks, quantization_aware="int4", batch_size=2, **settings).train(counting(8))
        return weights(model)

    trained([StopAt(2)], checkpoint_dir=tmp_path)
    assert_identical(trained(checkpoint_dir=tmp_path), unbroken := trained())
    torch.testing.assert_close(trained(gradient_checkpointing=True), unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DPO", "RewardModel", "GRPO", "PPO"])
def test_every_kind_of_trainer_learns_with_it(name):
    steps = {"batch_size": 8, "max_steps": 24, "learning_rate": 0.003}
    if name in tiny_alignment.ONLINE:
        steps = {"batch_size": 12, "max_new_tokens": 2}
        steps |= {"batch_size": 32, "ppo_epochs": 2, "mini_batch_size": None} if name == "PPO" else {}
    own = tiny_alignment.trainer(name, llm(), quantization_aware="int4", **steps)
    if name in tiny_alignment.ONLINE:
        run = own.train(tiny_alignment.prompts(32 * steps["batch_size"]), tiny_alignment.prompts(120, seed=1))
        assert run.history[0]["kl"] == pytest.approx(0, abs=1e-6)  # The reference is rounded too.
        assert run.evaluations[0]["eval_reward"] < 0.35 and run.evaluations[-1]["eval_reward"] > 0.45
    else:
        history = own.train(tiny_alignment.rows_for(name, 192)).history
        assert history[0]["loss"] == pytest.approx(0.6931, abs=1e-4) and history[-1]["loss"] < 0.5


@pytest.mark.slow
def test_compiled_blocks_round_and_merge_as_eager_ones_do():
    with fake_quantized(model := with_lora(llm(num_hidden_layers=1)), "int4"):
        eager = gradients(model, plain_loss(model, rows := counting(1)))
        with compiled(model, backend="aot_eager"):
            torch.testing.assert_close(gradients(model, plain_loss(model, rows)), eager)


def test_a_student_is_rounded_and_its_teacher_is_not():
    inner, rows = {"feature_loss_weight": 1, "attention_loss_weight": 1}, counting(4)
    expected = distil(exported(llm()), teacher_of(), **inner).evaluate(rows)["eval_loss"]
    run = distil(llm(), teacher_of(), quantization_aware="int4", batch_size=4, **inner).train(rows)
    assert run.history[0]["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("make", "format", "message"),
    [
        (llm, "fp16", "format must be"),
        (lambda: with_lora(llm(), lora_dropout=0.1), "int4", "lora_dropout=0"),
        (lambda: with_lora(llm(), target_modules=["q_proj", "lm_head"]), "int4", "adapter on lm_head"),
        (lambda: disturbed(PeftModel(llm(), DoraConfig())), "int4", "cannot do that for DoraConfig"),
        (lambda: PeftModel(llm(), QLoraConfig()), "int4", "quantised already, in NF4"),
        (lambda: nn.Sequential(with_lora(llm())), "int4", "given itself"),
        (lambda: exported(llm()), "int4", "quantised already, in int4"),
    ],
)
def test_what_the_export_would_not_match_is_refused(make, format, message):
    kinds = [*map(type, (model := make()).modules())]
    with pytest.raises(CurateError, match=message), fake_quantized(model, format):
        pass
    assert [*map(type, model.modules())] == kinds


def test_what_would_round_or_merge_twice_is_refused_within_it():
    with fake_quantized(model := with_lora(llm()), "int8"):
        for attempt in (
            model.merge_and_unload,
            lambda: model.add_adapter("second", LoraConfig()),
            lambda: model(torch.tensor([IDS]), adapter_names=["default"]),
            lambda: quantize_for_deployment(model, "int8"),
            lambda: fake_quantized(model, "int8").__enter__(),
        ):
            with pytest.raises(CurateError, match="within fake_quantized"):
                attempt()


@pytest.mark.gpu
def test_on_a_gpu_the_forward_pass_is_that_of_the_export():
    with fake_quantized(model := llm().to("cuda", torch.bfloat16).eval(), "int4"):
        logits = logits_alone(model, IDS)
    assert_identical(logits, logits_alone(exported(model), IDS))


def losses(**settings):
    usual = {"quantization_aware": "int4", "optimizer": torch.optim.SGD, "max_grad_norm": None, "learning_rate": 0.1}
    runs = [sft(MODELS[name](), **usual | settings).train(counting(12), counting(2)) for name in ("tied", "lora")]
    return [figure for run in runs for figure in (*(e["loss"] for e in run.history), run.evaluations[-1]["eval_loss"])]


@pytest.mark.slow
def test_under_fsdp_the_losses_are_those_of_one_process(tmp_path):
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        started = []
        for rank in "01":
            command = [sys.executable, __file__, tmp_path, rank]
            started.append(stack.enter_context(subprocess.Popen(command, env=variables)))
            stack.callback(started[-1].kill)
        assert [each.wait(200) for each in started] == [0, 0]
    assert torch.load(tmp_path / "0.pt") == pytest.approx(losses(batch_size=4), rel=1e-3)


if __name__ == "__main__":
    folder, rank = sys.argv[1:]
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=int(rank), world_size=2)
    torch.save(losses(batch_size=2, distribution="fsdp"), f"{folder}/{rank}.pt")
    distributed.destroy_process_group()
