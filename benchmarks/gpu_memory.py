"""What torch reserves on a GPU for each strategy, beside what `curate-train plan` estimates.

Usage: gpu_memory.py    five steps of 4 rows of 2,048 random tokens, on the shapes of gpu_sft.py. It needs 48 GB
"""

import gc
import random
import statistics
from dataclasses import replace

import torch
from gpu_sft import base_model
from training import describe_machine

from curate_train import LoraConfig, PeftModel, QLoraConfig, SFTConfig, SFTTrainingPipeline
from curate_train.loop.config import Precision
from curate_train.planning.advice import label
from curate_train.planning.anatomy import anatomy_of
from curate_train.planning.estimate import CONTEXT_BYTES, estimate
from curate_train.planning.workload import Strategy, Workload

LORA, FULL, QLORA = Strategy(), Strategy(method="full"), Strategy(method="qlora")
ROWS: list[tuple[str, Strategy, Precision]] = [
    ("135M", FULL, "auto"),
    ("1B", FULL, "auto"),
    ("1B", FULL, "fp16"),
    ("1B", FULL, "fp8"),
    ("1B", replace(FULL, optimizer="adam8bit"), "auto"),
    ("1B", replace(FULL, optimizer="paged_adam8bit", checkpointing=1), "auto"),
    ("1B", LORA, "auto"),
    ("1B", replace(LORA, checkpointing=1), "auto"),
    ("1B", replace(LORA, checkpointing=1, offload=True), "auto"),
    ("1B", QLORA, "auto"),
    ("1B", replace(QLORA, checkpointing=1), "auto"),
    ("8B", LORA, "auto"),
    ("8B", replace(QLORA, checkpointing=1), "auto"),
]


def measure(shape: str, strategy: Strategy, precision: Precision) -> str:
    work = Workload(seq_length=2048, batch_size=4, device="cuda", precision=precision)
    model = base_model(shape)
    model.config.dtype = torch.bfloat16
    # torch knows what it has reserved, and not what the context takes.
    estimated = (estimate(anatomy_of(model.config), work, strategy).peak - CONTEXT_BYTES) / 1e9
    if not strategy.is_full:
        kind = LoraConfig if strategy.method == "lora" else QLoraConfig
        model = PeftModel(model, kind(target_modules="all-linear", r=work.rank))
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    draw, mask = random.Random(0), [False] + [True] * (work.seq_length - 1)
    rows = [{"input_ids": draw.choices(range(40_000), k=work.seq_length), "loss_mask": mask} for _ in range(20)]
    config = SFTConfig(**strategy.settings(work), num_epochs=1, progress=False)
    history = SFTTrainingPipeline(model, config).train(rows).history
    speed = statistics.median(record["tokens_per_second"] for record in history[2:])
    reserved = torch.cuda.max_memory_reserved() / 1e9
    return f"{estimated:.1f} | {reserved:.1f} | {estimated / reserved:.2f} | {speed:,.0f}"


if __name__ == "__main__":
    print(f"{describe_machine()}\n\n| Shape | Strategy | Estimated GB | Reserved GB | Ratio | Tokens/s |")
    for shape, strategy, precision in ROWS:
        title = label(strategy) + f" + {precision.upper()}" * (precision != "auto")
        print(f"| {shape} | {title} | {measure(shape, strategy, precision)} |", flush=True)
