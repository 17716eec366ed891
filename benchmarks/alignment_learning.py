"""What the alignment trainers learn on a real model, measured on held-out rows.

Usage: alignment_learning.py DATA_DIR JOB    JOB is dpo, reward-model or grpo
"""

import math
import random
import sys
import time
from pathlib import Path
from typing import Any

from training import MODEL, describe_machine

import curate_train
from curate import InstructionDataFormatter, Pipeline, StratifiedSplitter, Tokenize, read

MAX_LENGTH = 128


def adapted() -> curate_train.PeftModel:
    adapter = curate_train.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    return curate_train.PeftModel(curate_train.load_model(MODEL), adapter)


def pairs(data: Path, job: str) -> None:
    """Crowd workers chose the more harmless of two replies. Only short pairs are used, to save time."""
    split = StratifiedSplitter(train=0.7, validation=0.3, test=0, group_by="prompt")
    stages = [InstructionDataFormatter(), Tokenize(MODEL, max_length=MAX_LENGTH), split]
    table = Pipeline(read(data / "preference/hh_rlhf_harmless_base_test.jsonl.gz"), stages).collect()
    held_out = [row for row in table.to_pylist() if row["_split"] == "validation"]
    leads = [len(row["rejected_ids"]) - len(row["chosen_ids"]) for row in held_out]
    shorter = sum((lead > 0) + (lead == 0) / 2 for lead in leads) / len(leads)
    print(f"{len(table) - len(held_out)} pairs to train on, and {len(held_out)} held out")
    print(f"Choosing the shorter reply is right on {shorter:.3f}")
    shared: dict[str, Any] = {"learning_rate": 2e-4, "eval_at_start": False, "progress": False}
    if job == "dpo":
        trainer: Any = curate_train.DPOTrainer(adapted(), curate_train.DPOConfig(**shared))
    else:
        trainer = curate_train.RewardModelTrainer(adapted(), curate_train.RewardModelConfig(**shared))
    figures = trainer.train(table).evaluations[-1]
    accuracy = figures["eval_accuracy"]
    error = math.sqrt(accuracy * (1 - accuracy) / len(held_out))
    print(f"Held-out accuracy {accuracy:.3f} (standard error {error:.3f}), and loss {figures['eval_loss']:.3f}")


def sums() -> list[list[dict[str, Any]]]:
    """No pair of numbers is in both parts, in either order."""
    numbers = [(first, second) for first in range(10, 50) for second in range(10, first + 1)]
    random.Random(0).shuffle(numbers)
    rows = [{"prompt": f"What is {first} + {second}?", "answer": first + second} for first, second in numbers]
    rows = Pipeline(rows, [InstructionDataFormatter(), Tokenize(MODEL)]).collect()
    return [rows[40:200], rows[:40]]


def grpo() -> None:
    reward = curate_train.RuleBasedRewardFunction().require_answer("answer")
    config = curate_train.GRPOConfig(batch_size=4, max_new_tokens=24, learning_rate=2e-4, progress=False)
    run = curate_train.GRPOTrainer(adapted(), config, reward=reward).train(*sums())
    for figures in run.evaluations:
        right, length = figures["eval_reward"], figures["eval_completion_length"]
        print(f"Step {figures['step']}: {right:.3f} of held-out samples are right, in {length:.1f} tokens")
    print(f"The last step's KL is {run.history[-1]['kl']:.3f}")
    print(*(record["examples"][0] for record in run.history if "examples" in record), sep="\n")


if __name__ == "__main__":
    print(describe_machine())
    start = time.perf_counter()
    grpo() if sys.argv[2] == "grpo" else pairs(Path(sys.argv[1]), sys.argv[2])
    print(f"{time.perf_counter() - start:.0f} s")
