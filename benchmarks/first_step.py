"""From raw chat files to the end of LoRA's first optimizer step, part by part, beside TRL's SFTTrainer with packing.

Usage: first_step.py DATA_DIR [TURNS]    the 100,000 conversations of chat_packing.py; by default 2 turns
The step is on one pack of 2,048 tokens. Each side has 2 workers, and the weights in the format that we would choose.
"""

import sys
import tempfile
import time
from pathlib import Path

from chat_packing_job import LENGTH, with_curate
from training import MODEL, describe_machine, in_fresh_process, report

PARTS = ("imports", "data", "model", "step")


class Clock:
    def __init__(self) -> None:
        self.seconds, self._last = dict.fromkeys(PARTS, 0.0), time.perf_counter()

    def ended(self, part: str) -> None:
        now = time.perf_counter()
        self.seconds[part] += now - self._last
        self._last = now


def run_ours(source: Path, out: Path, clock: Clock) -> None:
    from curate_train import LoraConfig, PeftModel, SFTConfig, SFTTrainingPipeline, load_model

    clock.ended("imports")
    with_curate(source, out)
    clock.ended("data")
    model = PeftModel(load_model(MODEL), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    clock.ended("model")
    SFTTrainingPipeline(model, SFTConfig(batch_size=1, max_steps=1)).train(out)
    clock.ended("step")


def run_trl(source: Path, out: Path, clock: Clock, dtype: str) -> None:
    import datasets
    import peft
    import torch
    import transformers
    from trl import SFTConfig, SFTTrainer

    clock.ended("imports")
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    clock.ended("model")
    files = sorted(map(str, source.iterdir()))
    rows = datasets.load_dataset("json", data_files=files, split="train", cache_dir=str(out / "cache"))
    config = SFTConfig(
        str(out),
        packing=True,
        max_length=LENGTH,
        dataset_num_proc=2,
        per_device_train_batch_size=1,
        max_steps=1,
        gradient_checkpointing=False,
        bf16=dtype == "bfloat16",
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to=[],
    )
    trainer = SFTTrainer(model, args=config, train_dataset=rows)
    clock.ended("data")
    trainer.train()
    clock.ended("step")


def run(side: str, source: str, dtype: str) -> None:
    with tempfile.TemporaryDirectory() as out:
        clock = Clock()
        run_ours(Path(source), Path(out), clock) if side == "curate" else run_trl(Path(source), Path(out), clock, dtype)
    report(**clock.seconds)


def main(data: Path, turns: int = 2) -> None:
    from chat_packing import real_exchanges, write_conversations

    from curate_train.precision.policy import choose_device, choose_dtype

    dtype = str(choose_dtype("auto", choose_device("auto"))).removeprefix("torch.")
    print(f"{describe_machine()}, {dtype}\n| Seconds | {' | '.join(PARTS)} | all |")
    with tempfile.TemporaryDirectory() as source:
        write_conversations(real_exchanges(data), 100_000, Path(source))
        in_fresh_process(__file__, "curate", source, dtype)  # Compiles the kernels.
        for side in ("curate", "TRL") * turns:
            figures = in_fresh_process(__file__, side, source, dtype)
            seconds = [figures[part] for part in PARTS]
            print(f"| {side} |", *(f"{each:.1f} |" for each in (*seconds, sum(seconds))), flush=True)


if __name__ == "__main__":
    run(*sys.argv[2:]) if sys.argv[1] == "--run" else main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
