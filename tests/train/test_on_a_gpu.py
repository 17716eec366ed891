"""Each trainer and each adapter takes the same steps on a GPU as on a CPU."""

import copy

import pytest
import torch
from torch.testing import assert_close

import curate_train
from curate_train import PeftModel, load_model
from curate_train.precision import nf4
from tiny_alignment import ONLINE, PREFERENCE, plain_descent, prompts, rows_for, trainer
from tiny_llms import counting, disturbed, llm, logits_alone, sft, trainable, with_lora

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_reports")]
LINEAR = {"target_modules": "all-linear"}
ADAPTERS = {
    **dict.fromkeys(["Lora", "QLora", "LoftQ", "Dora", "DyLora", "Loha", "Lokr", "Vera"], LINEAR),
    # With nothing to prune, since rounding could decide which of two ranks goes.
    "AdaLora": LINEAR | {"total_steps": 2, "init_r": 8, "target_r": 8},
    **{name: {} for name in ("IA3", "Adapter", "PromptTuning", "PrefixTuning")},
}


def flat(model):
    return torch.cat([weight.detach().cpu().flatten() for weight in trainable(model).values()])


def assert_moves_alike(train, tolerance):
    """`train(device)` gives the weights before, and the run."""
    (start, on_cpu), (_, on_gpu) = train("cpu"), train("cuda")
    assert next(on_gpu.model.parameters()).is_cuda
    assert (flat(on_gpu.model) - flat(on_cpu.model)).norm() < tolerance * (flat(on_cpu.model) - start).norm()


@pytest.mark.parametrize("name", [*PREFERENCE, *ONLINE])
def test_alignment_in_fp32_with_the_same_rollouts(name):
    def train(device):
        own = plain_descent(name, llm(), device=device, batch_size=4)
        return flat(own.model), own.train(rows_for(name, 8))

    assert_moves_alike(train, 0.01)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.001), ("bf16", 0.1)])
@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters(name, precision, tolerance):
    def train(device):
        model = disturbed(PeftModel(llm(), getattr(curate_train, f"{name}Config")(**ADAPTERS[name])))
        own = {"device": device, "precision": "fp32" if device == "cpu" else precision, "batch_size": 16}
        return flat(model), sft(model, optimizer=torch.optim.SGD, **own).train(counting(32))

    assert_moves_alike(train, tolerance)


def test_grpo_learns_in_bf16():
    own = trainer("GRPO", llm(), device="cuda", precision="bf16", max_new_tokens=2, batch_size=12)
    rewards = [each["eval_reward"] for each in own.train(prompts(12 * 32), prompts(120, seed=1)).evaluations]
    assert rewards[0] < 0.35 and rewards[-1] > 0.4


def test_what_trained_on_a_gpu_is_saved_merged_and_opened_on_a_cpu(tmp_path):
    model, ids = with_lora(llm()), [1, 2, 3, 4]
    sft(model, device="cuda", precision="bf16").train(counting(32))
    expected = logits_alone(model.eval(), ids).cpu()
    model.save_adapters(tmp_path / "adapter")
    copy.deepcopy(model).merge_and_unload().save_pretrained(tmp_path / "merged")
    for opened in PeftModel.from_pretrained(llm(), tmp_path / "adapter"), load_model(tmp_path / "merged"):
        assert_close(logits_alone(opened.cpu().eval(), ids), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_nf4_has_the_same_values(dtype):
    weight = torch.randn(200, 100, generator=torch.Generator().manual_seed(0)).to(dtype)
    on_cpu, on_gpu = (nf4.dequantize(nf4.quantize(weight.to(device)), dtype) for device in ("cpu", "cuda"))
    assert_close(on_gpu.cpu(), on_cpu)
