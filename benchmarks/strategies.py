"""Each strategy's peak memory beside what `curate-train plan` estimates, and its speed.

Usage: strategies.py [--steps N] [--seq-length N] [--batch-size N] [ROW ...]
Each row is the command that the planner would print, in a fresh process. The first step warms up, and is not timed.
"""

import argparse
import json
import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from training import MODEL, describe_machine, in_fresh_process, report

from curate import Pipeline, read
from curate_train.cli import main as curate_train
from curate_train.loop.config import Precision
from curate_train.planning.advice import label
from curate_train.planning.anatomy import read_anatomy
from curate_train.planning.choice import arguments
from curate_train.planning.estimate import CONTEXT_BYTES, estimate
from curate_train.planning.workload import Strategy, Workload
from curate_train.precision.policy import choose_device

MODELS = {"135M": MODEL, "360M": MODEL.replace("135M", "360M")}


class Row(NamedTuple):
    strategy: Strategy
    size: str = "135M"
    precision: Precision = "auto"
    compiles: bool = False


LORA, FULL, QLORA = Strategy(), Strategy(method="full"), Strategy(method="qlora")
USUAL = {
    "full": Row(FULL),
    "full-adam8bit": Row(replace(FULL, optimizer="adam8bit")),
    "full-checkpointing": Row(replace(FULL, checkpointing=1)),
    "lora": Row(LORA),
    "lora-checkpointing": Row(replace(LORA, checkpointing=1)),
    "lora-sqrt": Row(replace(LORA, checkpointing="sqrt")),
    "qlora": Row(QLORA),
    "360-full-adam8bit": Row(replace(FULL, optimizer="adam8bit", micro_batch=1), "360M"),
    "360-lora": Row(LORA, "360M"),
    "360-qlora-checkpointing": Row(replace(QLORA, checkpointing=1), "360M"),
}
# A CPU may emulate these formats, a hundred times slower, so try them with --seq-length 32 first.
OPTIONAL = {
    "bf16": Row(LORA, precision="bf16"),
    "fp16": Row(LORA, precision="fp16"),
    "fp8": Row(LORA, precision="fp8"),
    "compile": Row(LORA, compiles=True),
    "recipe": Row(replace(QLORA, optimizer="adam8bit", checkpointing=1, micro_batch=1), "135M", "bf16", True),
}


def run(out: str, *flags: str) -> None:
    curate_train(["sft", "--out", out, "--checkpoints", "false", "--progress", "false", *flags], standalone_mode=False)
    records = map(json.loads, (Path(out) / "metrics.jsonl").read_text().splitlines())
    steps = [record for record in records if "seconds" in record][1:]
    speed = sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps)
    report(tokens_per_second=speed, reserved=torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else 0)


def write_rows(folder: Path, count: int, length: int, vocabulary: int) -> None:
    """Random tokens, all of them targets: no two rows share a start, which is the case that the planner assumes."""
    rng, mask = random.Random(0), [False] + [True] * (length - 1)
    rows = ({"input_ids": rng.choices(range(vocabulary), k=length), "loss_mask": mask} for _ in range(count))
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    Pipeline(read(folder / "rows.jsonl"), []).run(folder / "data", workers=1)


def main() -> None:
    parser, known = argparse.ArgumentParser(description=__doc__), USUAL | OPTIONAL
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"Any of {', '.join(known)}.")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--seq-length", type=int, default=512)
    parser.add_argument("--batch-size", type=int, default=2)
    given = parser.parse_args()
    if given.steps < 2 or not known.keys() >= set(given.rows):
        parser.error(f"--steps must be at least 2, and the rows among {', '.join(known)}")
    usual = Workload(seq_length=given.seq_length, batch_size=given.batch_size, device=choose_device("auto").type)
    models = {size: read_anatomy(name) for size, name in MODELS.items()}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_rows(folder, given.steps * given.batch_size, given.seq_length, models["135M"].vocabulary)
        print(f"{describe_machine()}, {usual.dtype}, {given.steps} steps of {given.batch_size} x {given.seq_length}\n")
        print("| Model | Strategy | Estimated GB | Measured GB | Ratio | Tokens/s |\n|---|---|---|---|---|---|")
        for place, key in enumerate(given.rows or USUAL):
            strategy, size, precision, compiles = known[key]
            work = replace(usual, precision=precision)
            flags = [*arguments(models[size], work, strategy), "--max-steps", given.steps, *["--compile"] * compiles]
            found = in_fresh_process(
                __file__, folder / str(place), "--model", MODELS[size], "--data", folder / "data", *flags
            )
            # torch knows what it has reserved on a GPU, and not what the context takes.
            estimated = (estimate(models[size], work, strategy).peak - (0 if work.on_cpu else CONTEXT_BYTES)) / 1e9
            measured = found["reserved"] / 1e9 or found["memory"]
            extras = {precision.upper(): precision != "auto", "accumulation": strategy.micro_batch, "compile": compiles}
            title = " + ".join([label(strategy), *(extra for extra, is_used in extras.items() if is_used)])
            figures = f"{estimated:.2f} | {measured:.2f} | {estimated / measured:.2f}"
            print(f"| {size} | {title} | {figures} | {found['tokens_per_second']:,.0f} |", flush=True)


if __name__ == "__main__":
    run(*sys.argv[2:]) if sys.argv[1:2] == ["--run"] else main()
