"""GRPO on SmolVLM with LoRA on its language model: reward, seconds a step and peak memory.

Each image has one to four dots, and the model is to count them and answer with a digit alone.

Usage: vlm_grpo.py [STEPS [PROMPTS]]    by default 10 steps, each on 2 new images
"""

import json
import random
import re
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from training import _peak_resident_bytes, describe_machine

from curate import InstructionDataFormatter, Pipeline, read
from curate_train import LoraConfig, PeftModel, VlmGRPOConfig, VlmGRPOTrainer, load_model

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
NUMBERS = {1: "one", 2: "two", 3: "three", 4: "four"}
GROUP_SIZE, NEW_TOKENS, HELD_OUT = 8, 8, 8


def dots(folder: Path, name: str, count: int) -> Pipeline:
    rng, rows = random.Random(name), []
    for number in range(count):
        image, answer = Image.new("RGB", (256, 256), "white"), number % len(NUMBERS) + 1
        for cell in rng.sample(range(16), answer):
            centre = cell % 4 * 64 + 32, cell // 4 * 64 + 32
            ImageDraw.Draw(image).circle(centre, rng.randint(14, 26), rng.choice(["red", "blue", "green", "black"]))
        image.save(folder / f"{name}{number}.png")
        rows.append({"prompt": "<image>How many dots are there?", "images": [f"{name}{number}.png"], "answer": answer})
    (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return Pipeline(read(folder / f"{name}.jsonl"), [InstructionDataFormatter()])


def counts_right(completion: str, answer: int) -> bool:
    said = re.search(rf"\d+|\b({'|'.join(NUMBERS.values())})\b", completion.lower())
    return said is not None and said[0] in (str(answer), NUMBERS[answer])


def is_a_digit(completion: str) -> bool:
    return re.fullmatch(r"\s*\d\.?\s*", completion) is not None


def main(steps: int = 10, prompts: int = 2) -> None:
    torch.manual_seed(0)
    model = PeftModel(load_model(MODEL), LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj"))
    config = VlmGRPOConfig(
        batch_size=prompts,
        group_size=GROUP_SIZE,
        max_new_tokens=NEW_TOKENS,
        learning_rate=2e-4,
        lr_schedule="constant",
        image_splitting=False,
        progress=False,
    )
    with tempfile.TemporaryDirectory() as folder:
        data, held_out = dots(Path(folder), "train", steps * prompts), dots(Path(folder), "test", min(HELD_OUT, steps))
        run = VlmGRPOTrainer(model, config, reward=counts_right, text_reward=is_a_digit).train(data, held_out)
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else _peak_resident_bytes()
    seconds = statistics.median(record["seconds"] for record in run.history)
    rewards = [
        " → ".join(f"{run.evaluations[when][name]:.2f}" for when in (0, -1))
        for name in ("eval_reward", "eval_reward/image", "eval_reward/text")
    ]
    print(f"\n{describe_machine()}. {steps} steps of {prompts} images × {GROUP_SIZE} completions.")
    print(f"Rewards are on {min(HELD_OUT, steps)} held-out images, before and after.\n")
    print("| Reward | Right count | A digit alone | Seconds a step | Peak memory, GB |\n|---|---|---|---|---|")
    print(f"| {' | '.join(rewards)} | {seconds:.1f} | {peak / 1e9:.2f} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
