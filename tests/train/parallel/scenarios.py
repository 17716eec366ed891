"""Runs that must end the same on any number of processes, as `scenarios.py FOLDER PROCESS PROCESSES`.

A step has four rows. The last of an epoch has one, so some ranks have nothing, and the ranks' passes differ in number.
"""

import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard

import curate_train
import tiny_alignment
from curate_train import Callback, CheckpointManager, PeftModel
from curate_train.graph import compiling
from curate_train.loop import ranks
from curate_train.trainers import trainer
from tiny_llms import StopAt, counting, disturbed, llm, plain_loss, sft, weights, with_lora
from tiny_teaching import distil, teacher_of

DDP, FSDP, TENSOR = {}, {"distribution": "fsdp"}, {"tensor_parallel": 2}
MODES = {"ddp": DDP, "fsdp": FSDP, "tensor": TENSOR, "tensor+fsdp": TENSOR | FSDP}
# A larger epsilon keeps Adam from making whole steps out of rounding errors.
USUAL = {"num_epochs": 2, "pass_tokens": 16, "adam_epsilon": 1e-4, "max_grad_norm": 0.5}


def outcome(run):
    figures = [*(each["loss"] for each in run.history), *(each.get("grad_norm") for each in run.history)]
    figures += [each["eval_loss"] for each in run.evaluations]
    return {"figures": figures, "weights": weights(run.model)}


def tuned(model, settings, callbacks=(), **more):
    return outcome(sft(model, callbacks, **USUAL | settings | more).train(counting(9), counting(1, seed=1)))


def aligned(name, model, settings):
    own = tiny_alignment.plain_descent(name, model, num_epochs=2, pass_tokens=24, **settings)
    return outcome(own.train(tiny_alignment.rows_for(name, 10 if name == "KTO" else 5)))


def adapted(method, **settings):
    return disturbed(PeftModel(llm(), getattr(curate_train, method)(**settings)))


def by_peft():
    import peft

    return disturbed(peft.get_peft_model(llm(), peft.LoraConfig(r=2, target_modules="all-linear")))


def partly_frozen():
    model = llm()
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[0].requires_grad_(False)
    return model


def twice(settings):
    """The model is whole and plain again after a run, and a trainer remembers where it started."""
    own = tiny_alignment.plain_descent("DPO", llm(), num_epochs=1, **settings)
    own.train(tiny_alignment.pairs(5))
    found = outcome(own.train(tiny_alignment.pairs(4, seed=1)))
    with torch.no_grad():
        return found | {"figures": [*found["figures"], float(own.model(torch.tensor([[1, 2]])).logits.sum())]}


def taught(settings):
    inner = {"feature_loss_weight": 1, "on_policy_fraction": 0.5, "max_new_tokens": 3}
    return outcome(distil(llm(), teacher_of(), **USUAL | inner | settings).train(counting(9)))


def compiled(model, settings):
    """Traced both ways, without Inductor's minutes."""
    with mock.patch.object(compiling, "compiled", partial(compiling.compiled, backend="aot_eager")):
        return tuned(model, settings, compile=True, gradient_checkpointing=True)


def overflowing(settings):
    """In the second step, and only on the last process."""

    class Overflow(Callback):
        def on_step_end(self, run, record):
            is_next[:] = [run.step == 1 and ranks.process() == ranks.processes() - 1]

    model, is_next = llm(), [False]
    model.model.norm.weight.register_hook(lambda gradient: gradient * torch.inf if is_next[0] else gradient)
    own = {"precision": "fp16", "initial_loss_scale": 64, "max_steps": 4, "learning_rate": 1e-3}
    run = sft(model, [Overflow()], **USUAL | settings | own).train(counting(16))
    assert [("skipped" in each, each["loss_scale"]) for each in run.history] == [(0, 64), (1, 64), (0, 32), (0, 32)]
    return {"figures": [each["loss"] for each in run.history], "weights": weights(model)}


def sampling(settings):
    """On the first process alone, as a callback that prints would."""

    class Sample(Callback):
        def on_step_end(self, run, record):
            if ranks.is_first():
                tokens.extend(run.model.generate(torch.tensor([[1, 2]]), max_new_tokens=2)[0].tolist())

    tokens = []
    found = tuned(llm(), settings, [Sample()])
    return found | {"figures": [*found["figures"], *tokens]}


def in_a_loop_of_ones_own(settings):
    """With torch's FSDP2 and an optimizer of DTensors, which are built anew and restored for the second step."""
    folder = ranks.on_first(tempfile.mkdtemp)
    for step in (1, 2):
        model = llm(vocab_size=65)
        if ranks.processes() > 1:
            fully_shard(model)
        optimizer, checkpoints = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4), CheckpointManager(folder)
        checkpoints.restore(model, optimizer)
        plain_loss(model, counting(1, seed=step)).backward()
        optimizer.step()
        checkpoints.save(model, step, optimizer=optimizer)
    checkpoints.restore(whole := llm(vocab_size=65))
    ranks.on_first(lambda: shutil.rmtree(folder))
    return {"figures": [], "weights": weights(whole)}


# An odd vocabulary gives uneven shards. Each has the modes that it runs in.
ALL, BOTH = list(MODES), ["ddp", "fsdp"]
SCENARIOS = {
    "full": (ALL, lambda s: tuned(llm(vocab_size=65, tie_word_embeddings=True, attention_bias=True), s)),
    "qwen3": (["tensor", "tensor+fsdp"], lambda s: tuned(llm("qwen3"), s, gradient_checkpointing=True)),
    "phi3": (["tensor"], lambda s: tuned(llm("phi3"), s)),
    "padded": (["fsdp"], lambda s: tuned(llm("bloom"), s)),
    "partly frozen": (["fsdp"], lambda s: tuned(partly_frozen(), s)),
    "lora": (BOTH, lambda s: tuned(with_lora(llm()), s, gradient_checkpointing=True)),
    "peft": (["fsdp"], lambda s: tuned(by_peft(), s)),
    "dora": (["fsdp"], lambda s: tuned(adapted("DoraConfig"), s)),
    "adalora": (["fsdp"], lambda s: tuned(adapted("AdaLoraConfig", total_steps=6), s)),
    "prefix": (["fsdp"], lambda s: tuned(adapted("PrefixTuningConfig", num_virtual_tokens=2), s)),
    "prompt": (["fsdp"], lambda s: tuned(adapted("PromptTuningConfig", num_virtual_tokens=2), s)),
    "qlora": (["ddp"], lambda s: tuned(adapted("QLoraConfig"), s)),
    "dpo": (ALL, lambda s: aligned("DPO", llm(), s)),
    "dpo with lora": (BOTH, lambda s: aligned("DPO", with_lora(llm()), s)),
    "grpo": (ALL, lambda s: aligned("GRPO", llm(), s)),
    "grpo with lora": (BOTH, lambda s: aligned("GRPO", with_lora(llm()), s)),
    **{name: (["fsdp"], lambda s, name=name: aligned(name, llm(), s)) for name in ("KTO", "PPO", "RewardModel")},
    "bf16": (["fsdp", "tensor"], lambda s: tuned(llm().bfloat16(), s, precision="bf16", learning_rate=1e-3)),
    "adam8bit": (["ddp", "fsdp", "tensor"], lambda s: tuned(llm(vocab_size=65), s, optimizer="adam8bit")),
    "adam8bit with lora": (BOTH, lambda s: tuned(with_lora(llm()), s, optimizer="adam8bit")),
    "compiled": (BOTH, lambda s: compiled(llm(), s)),
    "compiled lora": (["fsdp"], lambda s: compiled(with_lora(llm()), s)),
    "overflow": (BOTH, overflowing),
    "sampling": (["fsdp"], sampling),
    "own loop": (["fsdp"], in_a_loop_of_ones_own),
    "distillation": (["fsdp", "tensor"], taught),
    "twice": (["fsdp", "tensor"], twice),
}
RESUMED = ["adamw", "adam8bit"]


def resumed(folder, settings, optimizer, stop=None):
    model, callbacks = llm(vocab_size=65), [StopAt(stop)]
    return tuned(model, settings, callbacks, checkpoint_dir=folder, optimizer=optimizer)


def jobs(processes):
    """On four processes, only what has both kinds of parallelism."""
    modes = ["ddp", "fsdp", "tensor"] if processes == 2 else ["tensor", "tensor+fsdp"]
    found = [(name, mode) for name, (own, _) in SCENARIOS.items() for mode in own if mode in modes]
    return (
        found if processes == 2 else [(name, mode) for name, mode in found if name in ("full", "qwen3", "dpo", "grpo")]
    )


def settings_of(mode):
    return MODES[mode] | {"batch_size": 4 // ranks.world_size(MODES[mode].get("tensor_parallel"))}


def main(folder, process, processes):
    distributed.init_process_group("gloo", f"file://{folder}/store{processes}", rank=process, world_size=processes)
    trainer.reporters = lambda _: []
    found = {}
    for name, mode in jobs(processes):
        print(name, mode, flush=True)
        found[name, mode] = SCENARIOS[name][1](settings_of(mode))
    # The test began these runs in one process, and ends them there. Four processes take over from two.
    for optimizer in RESUMED:
        for stop, mode in ((2, "fsdp"), (3, "tensor")) if processes == 2 else ((4, "tensor+fsdp"), (5, "tensor")):
            resumed(folder / optimizer, settings_of(mode), optimizer, stop)
        mode = "fsdp" if processes == 2 else "tensor+fsdp"
        for stop, run in ((None, "unbroken"), (2, "broken"), (None, "broken")):
            place = folder / f"{run}-{optimizer}-{processes}"
            found[run, optimizer] = resumed(place, settings_of(mode), optimizer, stop)
    torch.save(found, folder / f"{process}-of-{processes}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
