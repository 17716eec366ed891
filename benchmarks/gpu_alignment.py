"""DPO and GRPO with LoRA on a GPU beside TRL, in the shapes of gpu_sft.py with random weights.

Usage: gpu_alignment.py DATA_DIR [--jobs NAME…] [--shapes NAME…] [--settings REGEX]

Both sides start from the same weights and take the same rows in each step. The first steps are not timed.
"""

import argparse
import gc
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from alignment_speed import KL, LEARNING_RATE, job_rows
from gpu_sft import Rows, Steps, base_model, now, our_clock, trl_clock
from training import MODEL, describe_machine

# The rows in a step, the steps, and how many of those are not timed.
JOBS = {"dpo-dialogues": (32, 12, 3), "grpo": (8, 4, 2)}
GROUP, NEW_TOKENS = 8, 128


def even_share(completion_ids: list[int]) -> float:
    """Any reward that varies within a group will do."""
    assert len(completion_ids) == NEW_TOKENS
    return sum(token % 2 == 0 for token in completion_ids) / NEW_TOKENS


def even_shares(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return list(map(even_share, completion_ids))


def run_ours(base: Any, adapter: Path, rows: Rows, job: str, **sampler: Any) -> Steps:
    from curate_train import CachedRollouts, DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, PeftModel

    steps: Steps = []
    model, clock = PeftModel.from_pretrained(base, adapter), [our_clock(steps)]
    shared: dict[str, Any] = {"learning_rate": LEARNING_RATE, "shuffle": False, "progress": False}
    if job != "grpo":
        DPOTrainer(model, DPOConfig(batch_size=JOBS[job][0], **shared), callbacks=clock).train(rows)
        return steps
    sampling: dict[str, Any] = {"group_size": GROUP, "max_new_tokens": NEW_TOKENS, "stop_ids": ()}
    config = GRPOConfig(batch_size=JOBS[job][0], kl_coeff=KL, **sampling, **shared)
    GRPOTrainer(model, config, reward=even_share, rollouts=CachedRollouts(**sampler), callbacks=clock).train(rows)
    return steps


def run_trl(base: Any, adapter: Path, rows: Rows, job: str, passes: int = 0, **settings: Any) -> Steps:
    """A step is cut into `passes`. With none, TRL has its defaults."""
    import datasets
    import peft
    import trl

    steps: Steps = []
    whole = JOBS[job][0] * (GROUP if job == "grpo" else 1)
    size = whole // passes if passes else 8
    settings |= {
        "gradient_checkpointing": not passes,
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": whole // size,
        "num_train_epochs": 1,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "cosine",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    texts = datasets.Dataset.from_list([{k: v for k, v in row.items() if not k.endswith("_ids")} for row in rows])
    model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True, autocast_adapter_dtype=not passes)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    given = {"train_dataset": texts, "processing_class": tokenizer, "callbacks": [trl_clock(steps)]}
    if job == "grpo":
        sampling = {"max_completion_length": NEW_TOKENS, "generation_kwargs": {"min_new_tokens": NEW_TOKENS}}
        method = {"num_generations": GROUP, "beta": KL, "loss_type": "grpo", "shuffle_dataset": False}
        config = trl.GRPOConfig(str(adapter / "trl"), **sampling, **method, **settings)
        trainer = trl.GRPOTrainer(model, even_shares, args=config, **given)
    else:
        config = trl.DPOConfig(str(adapter / "trl"), train_sampling_strategy="sequential", max_length=None, **settings)
        trainer = trl.DPOTrainer(model, args=config, **given)
    trainer.remove_callback(transformers.PrinterCallback)
    # cuDNN's attention is built anew for each shape. We leave it out too.
    torch.backends.cuda.enable_cudnn_sdp(not passes)
    try:
        trainer.train()
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)
    return steps


# Liger comes last, as it changes transformers' classes for good.
SETTINGS: dict[str, Callable[..., Steps]] = {
    "curate": run_ours,
    "curate, no CUDA graphs": partial(run_ours, cuda_graphs=False),
    "TRL, default": run_trl,
    "TRL, one pass": partial(run_trl, passes=1),
    "TRL, two passes": partial(run_trl, passes=2),
    "TRL, four passes": partial(run_trl, passes=4),
    "TRL, static cache": partial(run_trl, passes=1, cache_implementation="static"),
    "TRL, Liger": partial(run_trl, passes=1, use_liger_kernel=True),
}
_LEFT_OUT = {
    "dpo-dialogues": ("curate, no CUDA graphs", "TRL, static cache"),
    "grpo": ("TRL, two passes", "TRL, four passes"),
}


def measure(setting: str, shape: str, rows: Rows, job: str) -> str:
    from curate_train import LoraConfig, PeftModel

    with tempfile.TemporaryDirectory() as folder:
        lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        PeftModel(base_model(shape), lora).save_adapters(Path(folder) / "adapter")
        gc.collect()
        torch.cuda.empty_cache()
        base = base_model(shape)
        torch.cuda.reset_peak_memory_stats()
        start = now()
        steps = SETTINGS[setting](base, Path(folder) / "adapter", rows, job)
    untimed = JOBS[job][2]
    seconds = (steps[-1][0] - steps[untimed - 1][0]) / (len(steps) - untimed)
    return (
        f"{seconds:6.3f} s a step {torch.cuda.max_memory_allocated() / 1e9:5.1f} GB, "
        f"{steps[-1][0] - start:5.1f} s in all, loss {steps[0][1]:.3f} to {steps[-1][1]:.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--shapes", nargs="+", choices=["135M", "1B"], default=["135M", "1B"])
    parser.add_argument("--settings", type=re.compile, default="", metavar="REGEX")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This needs a GPU. alignment_speed.py is for a CPU.\n")
    print(describe_machine())
    rows = {job: job_rows(options.data, job, JOBS[job][0] * JOBS[job][1]) for job in options.jobs}
    for setting in filter(options.settings.search, SETTINGS):
        for job in (job for job in options.jobs if setting not in _LEFT_OUT[job]):
            for shape in options.shapes:
                try:
                    figures = measure(setting, shape, rows[job], job)
                except torch.OutOfMemoryError:
                    figures = "out of memory"
                print(f"{job:13} {shape:5} {setting:23} {figures}", flush=True)


if __name__ == "__main__":
    main()
