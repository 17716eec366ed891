"""Instruction files to a teacher's stored targets, and from those to a student's adapter.

python pipelines/training/distill.py "raw/*.jsonl" --out out/distilled
"""

from pathlib import Path

from jsonargparse import auto_cli

from curate import (
    InstructionDataFormatter,
    Pipeline,
    SequencePacker,
    StratifiedSplitter,
    TextDeduplicator,
    Tokenize,
    read,
)
from curate_train import DistillationConfig, DistillationTrainer, LoraConfig, PeftModel, TeacherTargets, load_model


def main(
    conversations: str,
    out: str = "out/distilled",
    model: str = "HuggingFaceTB/SmolLM2-135M",
    teacher: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    temperature: float = 1.0,
    max_length: int = 1024,
    max_steps: int | None = None,
) -> None:
    folder = Path(out)
    stages = [
        InstructionDataFormatter(),
        TextDeduplicator(threshold=0.85),
        StratifiedSplitter(train=0.9, validation=0.1, test=0),
        Tokenize(teacher),
        SequencePacker(max_length=max_length),
        TeacherTargets(teacher, top_k=32, temperature=temperature),
    ]
    Pipeline(read(conversations), stages).run(folder / "data")

    student = PeftModel(load_model(model), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    config = DistillationConfig(
        temperature=temperature, batch_size=1, num_epochs=1, max_steps=max_steps, checkpoint_dir=folder / "run"
    )
    first, *_, last = DistillationTrainer(student, config).train(folder / "data").evaluations
    student.save_adapters(folder / "adapter")
    print(f"Held-out KL: {first['eval_kl']:.3f} before, {last['eval_kl']:.3f} after")


if __name__ == "__main__":
    auto_cli(main, description=__doc__)
