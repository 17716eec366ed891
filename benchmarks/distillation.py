"""SmolLM2-360M-Instruct into SmolLM2-135M on Dolly: held-out KL, and an epoch from stored targets beside a live one.

python benchmarks/distillation.py DATA_FOLDER
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from training import describe_machine, dolly_rows, in_fresh_process, report

TEACHER, STUDENT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M"
PACK = 1024


def store(work: Path, temperature: float, top_k: int) -> None:
    from curate import Pipeline, read
    from curate_train import TeacherTargets

    stage = TeacherTargets(TEACHER, top_k=top_k, temperature=temperature)
    began = time.perf_counter()
    Pipeline(read(work / "train"), [stage]).run(work / f"stored-{temperature}", workers=1, summary=False)
    report(seconds=time.perf_counter() - began)


def learn(work: Path, source: str, temperature: float) -> None:
    """One epoch of LoRA. The seconds are those of its steps."""
    from curate_train import DistillationConfig, DistillationTrainer, LoraConfig, PeftModel, load_model

    student = PeftModel(load_model(STUDENT), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    weights: dict[str, Any] = {"kl_loss_weight": 0, "hard_label_weight": 1} if source == "labels" else {}
    config = DistillationConfig(
        temperature=temperature, batch_size=1, num_epochs=1, learning_rate=1e-3, progress=False, **weights
    )
    trainer = DistillationTrainer(student, config, teacher=load_model(TEACHER) if source == "live" else None)
    history = trainer.train(work / (f"stored-{temperature}" if source == "stored" else "train")).history
    student.save_adapters(work / f"{source}-{temperature}")
    totals = {name: sum(record.get(name, 0) for record in history) for name in ("seconds", "tokens", "stored_mass")}
    report(**totals | {"stored_mass": totals["stored_mass"] / len(history)})


def held_out(student: str | Path, work: Path) -> str:
    """Always at temperature 1, over the whole vocabulary."""
    from curate_train import DistillationConfig, DistillationTrainer, load_model

    config = DistillationConfig(temperature=1.0, batch_size=1, progress=False)
    found = DistillationTrainer(load_model(student), config, teacher=load_model(TEACHER)).evaluate(work / "held-out")
    return f"held-out KL {found['eval_kl']:.3f}, cross-entropy {found['eval_hard_label_loss']:.3f}"


def data_bytes(folder: Path) -> int:
    return sum(part.stat().st_size for part in folder.glob("data/*/*"))


def main() -> None:
    from curate import Pipeline, SequencePacker

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=80)
    parser.add_argument("--held-out", type=int, default=30)
    parser.add_argument("--top-k", type=int, default=32)
    parser.add_argument("--temperatures", type=float, nargs="+", default=[1.0, 4.0])
    options = parser.parse_args()
    rows = [row for row in dolly_rows(options.data, 10**6) if len(row["input_ids"]) <= PACK]
    parts = {"train": rows[: options.rows], "held-out": rows[options.rows :][: options.held_out]}
    tokens = sum(len(row["input_ids"]) for row in parts["train"])
    targets = sum(sum(row["loss_mask"]) for row in parts["train"])
    print(f"{describe_machine()}\n{tokens:,} tokens, {targets:,} of them targets", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        for name, own in parts.items():
            Pipeline(own, [SequencePacker(PACK)]).run(work / name, summary=False)
        print(f"untrained: {held_out(STUDENT, work)}", flush=True)
        for temperature in options.temperatures:
            storing = in_fresh_process(__file__, "store", work, temperature, options.top_k)
            size = data_bytes(work / f"stored-{temperature}") - data_bytes(work / "train")
            print(
                f"T={temperature:g}: stored in {storing['seconds']:.0f} s, {size / tokens:.0f} bytes a token, "
                f"{size / targets:.0f} a target"
            )
            runs = {source: in_fresh_process(__file__, source, work, temperature) for source in ("live", "stored")}
            for source, run in runs.items():
                figures = held_out(work / f"{source}-{temperature}", work)
                print(f"  {source}: {run['seconds']:.1f} s, {run['memory']:.2f} GB, {figures}")
            ratio, mass = runs["live"]["seconds"] / runs["stored"]["seconds"], runs["stored"]["stored_mass"]
            print(f"  stored is {ratio:.2f}x as fast, and has {mass:.1%} of the probability", flush=True)
        run = in_fresh_process(__file__, "labels", work, 1.0)
        print(f"hard labels: {run['seconds']:.1f} s, {run['memory']:.2f} GB, {held_out(work / 'labels-1.0', work)}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--run", "store", folder, temperature, top_k]:
            store(Path(folder), float(temperature), int(top_k))
        case ["--run", source, folder, temperature]:
            learn(Path(folder), source, float(temperature))
        case _:
            main()
