"""A few steps in each of the loop's settings, beside a run that lacks only that setting."""

import statistics
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch.nn.functional import cross_entropy

import curate_train
from curate_train.forward import attention
from curate_train.forward.packed import PackedModel
from curate_train.precision.policy import autocast
from gpu_checks.measuring import error, using, with_peak
from gpu_checks.worker import Row, Unavailable

_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_MODELS = {"cuda": (1024, 2816, 8, 16, 4), "cpu": (32, 64, 2, 2, 1)}
_VOCABULARY = {"cuda": 32_768, "cpu": 64}
_LONGEST = {"cuda": 1024, "cpu": 8}
_LOOP: dict[str, dict[str, Any]] = {
    "cuda": {"batch_size": 16, "max_steps": 30, "warmup_steps": 5, "learning_rate": 3e-4},
    "cpu": {"batch_size": 2, "max_steps": 3, "learning_rate": 3e-3},
}


@dataclass(frozen=True)
class Run:
    """`tolerance` bounds the gap in the first gradient's norm, and in the last losses as a share of their fall.

    With a `kernel`, only that one is on, and none is in the run that it is held against.
    """

    against: str | None
    settings: dict[str, Any] = field(default_factory=dict)
    tolerance: float = 0.05
    adapter: str | None = None
    kernel: str | None = None
    varlen: bool = True


_KEPT = {"gradient_checkpointing": True}
_TAUGHT = {"hard_label_weight": 1.0, "feature_loss_weight": 0.1, "attention_loss_weight": 1.0}
_RECIPE = {"optimizer": "adam8bit", "compile": True, **_KEPT}
RUNS = {
    "plain": Run(None, {"precision": "fp32", "fuse_layers": False}, kernel="none"),
    "bf16": Run("plain"),
    "bf16 without Triton": Run("bf16", kernel="none"),
    "bf16 without varlen attention": Run("bf16", varlen=False),
    # From the default scale, some of these few steps would be skipped.
    "fp16": Run("plain", {"precision": "fp16", "initial_loss_scale": 1024.0}),
    "fp8": Run("bf16", {"precision": "fp8"}, 0.15),
    "adam8bit": Run("bf16", {"optimizer": "adam8bit"}),
    "paged_adam8bit": Run("adam8bit", {"optimizer": "paged_adam8bit"}, 0.02),
    "checkpointing": Run("bf16", _KEPT, 0.02),
    "checkpointing with offload": Run("bf16", {"offload_activations": True, **_KEPT}, 0.02),
    "qat": Run("bf16", {"quantization_aware": "int8"}),
    "lora": Run(None, adapter="LoraConfig"),
    "qlora": Run("lora", {}, 0.25, "QLoraConfig"),
    "distillation in fp32": Run(None, {"precision": "fp32", **_TAUGHT}),
    "distillation": Run("distillation in fp32", _TAUGHT),
    "triton head: training": Run("bf16", kernel="head"),
    "triton layers: training": Run("bf16", kernel="layers"),
    "triton layers: training lora": Run("lora", adapter="LoraConfig", kernel="layers"),
    "triton nf4: training": Run("qlora", {}, 0.02, "QLoraConfig", "nf4"),
    "triton adam: training": Run("adam8bit", {"optimizer": "adam8bit"}, kernel="adam"),
    "compile": Run("bf16", {"compile": True}),
    "fp8, compile": Run("fp8", {"precision": "fp8", "compile": True}),
    "qlora, adam8bit, checkpointing, compile": Run("qlora", _RECIPE, 0.1, "QLoraConfig"),
}


def _model(device: str, kind: str = "llama", seed: int = 0, **more: Any) -> Any:
    sizes = dict(zip(_NAMES, _MODELS[device], strict=True)) | {"vocab_size": _VOCABULARY[device]}
    torch.manual_seed(seed)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes | more))


@cache
def _sequences(device: str, count: int) -> list[list[int]]:
    """Of many lengths, with Zipf's frequencies: the loss falls smoothly, so that two curves can be compared."""
    generator, longest = torch.Generator().manual_seed(0), _LONGEST[device]
    odds = 1 / torch.arange(1.0, _VOCABULARY[device] + 1)
    lengths = torch.randint(longest // 2, longest + 1, (count,), generator=generator).tolist()
    return [torch.multinomial(odds, length, replacement=True, generator=generator).tolist() for length in lengths]


@cache
def _figures(device: str, name: str, kernel: str) -> Row:
    run, loop = RUNS[name], _LOOP[device]
    # The interpreter rounds BF16 wrongly.
    precision = "fp32" if device == "cpu" and kernel != "none" else "bf16"
    settings: dict[str, Any] = loop | {"device": device, "precision": precision, "progress": False} | run.settings
    count = loop["batch_size"] * (1 if device == "cpu" else loop["max_steps"])
    rows = [{"input_ids": ids, "loss_mask": [True] * len(ids)} for ids in _sequences(device, count)]

    def train() -> list[Row]:
        model = _model(device)
        if run.adapter is not None:
            model = curate_train.PeftModel(model, getattr(curate_train, run.adapter)(target_modules="all-linear"))
        if "hard_label_weight" not in settings:
            return curate_train.SFTTrainingPipeline(model, curate_train.SFTConfig(**settings)).train(rows).history
        config = curate_train.DistillationConfig(**settings)
        return curate_train.DistillationTrainer(model, config, teacher=_model(device, seed=1)).train(rows).history

    with using(kernel), ExitStack() as stack:
        if not run.varlen:
            stack.enter_context(patch.object(attention, "_suits_flash", lambda *_: False))
        history, peak = with_peak(device, train)
    return {
        "skipped steps": sum("skipped" in record for record in history),
        "first loss": history[0]["loss"],
        "first norm": history[0]["grad_norm"],
        "last losses": statistics.fmean(record["loss"] for record in history[-(len(history) // 5 + 1) :]),
        "first step s": history[0]["seconds"],
        "tokens/s": statistics.median(record["tokens_per_second"] for record in history[len(history) // 3 :]),
        "peak MiB": peak,
    }


def follows(ours: Row, theirs: Row, tolerance: float) -> bool:
    fall = theirs["first loss"] - theirs["last losses"]
    return bool(
        not ours["skipped steps"]
        and ours["last losses"] < ours["first loss"]
        and abs(ours["first norm"] / theirs["first norm"] - 1) <= tolerance
        and abs(ours["last losses"] - theirs["last losses"]) <= tolerance * fall
    )


def training(device: str, name: str) -> Iterator[Row]:
    run = RUNS[name]
    if "quantization_aware" in run.settings and find_spec("torchao") is None:
        raise Unavailable("needs torchao")
    if "offload_activations" in run.settings and device == "cpu":
        raise Unavailable("needs a GPU")
    usual, other = "none" if device == "cpu" else "all", run.against or name
    theirs = _figures(device, other, RUNS[other].kernel or (usual if run.kernel in (None, "none") else "none"))
    ours = _figures(device, name, run.kernel or usual)
    yield {"case": name, "right": follows(ours, theirs, run.tolerance), "against": run.against, **ours}


def varlen_attention(device: str) -> Iterator[Row]:
    """A pack's gradients in BF16, against those of each sequence alone in FP32, by the model's own attention."""
    first, second, third = map(torch.tensor, _sequences(device, 3))
    # The last begins as the first does, so the two share keys.
    pack = [first, second, torch.cat([first, third])]
    for kind, more in (("llama", {}), ("mistral", {"sliding_window": _LONGEST[device] // 3})):
        model = _model(device, kind, num_hidden_layers=2, **more).eval()
        weights, ids = list(model.parameters()), torch.cat(pack).to(device)
        logits = torch.cat([model(input_ids=each[None].to(device), use_cache=False).logits[0] for each in pack])
        exact = torch.autograd.grad(cross_entropy(logits, ids.roll(-1), reduction="sum"), weights)
        with (
            autocast(torch.device(device), torch.bfloat16),
            PackedModel(model).active() as packed,
            patch.object(attention, "_flash", wraps=attention._flash) as flash,
        ):
            states = packed.states(ids.cpu(), [len(each) for each in pack])
            loss = -packed.logprobs(states, ids.roll(-1)).sum()
        gap = error(torch.autograd.grad(loss, weights), exact)
        was_used = packed.isolates and flash.call_count == (0 if device == "cpu" else 2)
        yield {"case": f"varlen attention, {kind}", "right": was_used and gap < 0.05, "used": was_used, "error": gap}
