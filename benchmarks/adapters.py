"""Every method on the same model and the same Dolly conversations, each in a process of its own.

Usage: adapters.py DATA_DIR [STEPS [NAME ...]]    four conversations a step, and two held out for each step
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from training import MODEL, describe_machine, dolly_rows, in_fresh_process, report

STEPS, STEP_ROWS = 16, 4
_ALL = {"target_modules": "all-linear"}
_LORA = {"r": 16, "lora_alpha": 32, **_ALL}
UNTRAINED = "No training"
# The config class, its settings, and a learning rate of the size that is usual for the method.
METHODS: dict[str, tuple[str | None, dict[str, Any], float]] = {
    "LoRA": ("LoraConfig", _LORA, 5e-4),
    "QLoRA": ("QLoraConfig", _LORA, 5e-4),
    "LoftQ": ("LoftQConfig", _LORA, 5e-4),
    "DoRA": ("DoraConfig", _LORA, 5e-4),
    "AdaLoRA": ("AdaLoraConfig", {"init_r": 24, "target_r": 16, "lora_alpha": 48, "delta_t": 2, **_ALL}, 2e-2),
    "DyLoRA": ("DyLoraConfig", _ALL, 5e-4),
    "LoHa": ("LohaConfig", _ALL, 1e-2),
    "LoKr": ("LokrConfig", _ALL, 1e-2),
    "VeRA": ("VeraConfig", _ALL, 2e-2),
    "IA3": ("IA3Config", {}, 1e-2),
    "Bottleneck": ("AdapterConfig", {}, 2e-4),
    "Prefix tuning": ("PrefixTuningConfig", {"encoder_hidden_size": 256}, 1e-3),
    "P-tuning v2": ("PrefixTuningConfig", {}, 1e-2),
    "Prompt tuning": ("PromptTuningConfig", {}, 1e-2),
    "Full fine-tuning": (None, {}, 5e-5),
}


def run(file: Path, name: str) -> None:
    import curate_train
    from curate_train import PeftModel, SFTConfig, SFTTrainingPipeline, load_model

    rows, held_out = json.loads(file.read_text())
    model = load_model(MODEL, quantize="nf4" if name == "QLoRA" else None)
    if name == UNTRAINED:
        report(loss=SFTTrainingPipeline(model, SFTConfig(batch_size=STEP_ROWS)).evaluate(held_out)["eval_loss"])
        return
    kind, settings, rate = METHODS[name]
    if kind is not None:
        schedule = {"total_steps": len(rows) // STEP_ROWS} if name == "AdaLoRA" else {}
        model = PeftModel(model, getattr(curate_train, kind)(**settings, **schedule))
    config = SFTConfig(batch_size=STEP_ROWS, num_epochs=1, learning_rate=rate, eval_at_start=False, progress=False)
    result = SFTTrainingPipeline(model, config).train(rows, held_out)
    timed = result.history[1:]  # The first step loads the kernels.
    report(
        trainable=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        speed=sum(record["tokens"] for record in timed) / sum(record["seconds"] for record in timed),
        loss=result.evaluations[-1]["eval_loss"],
    )


def main(data: Path, steps: int, names: list[str]) -> None:
    if steps < 2 or set(names) - set(METHODS):
        sys.exit(f"STEPS must be 2 or more, and each NAME one of: {', '.join(METHODS)}.")
    count = steps * STEP_ROWS
    rows = dolly_rows(data, count + count // 2)
    tokens = sum(len(row["input_ids"]) for row in rows[:count])
    print(f"{describe_machine()}. {MODEL}: {steps} steps on {count} conversations ({tokens:,} tokens).\n")
    print("| Method | Learning rate | Trainable parameters | Tokens/s | Peak memory | Held-out loss |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "rows.json")).write_text(json.dumps([rows[:count], rows[count:]]))
        print(f"| {UNTRAINED} | | | | | {in_fresh_process(__file__, file, UNTRAINED)['loss']:.3f} |", flush=True)
        for name in names or METHODS:
            figures = in_fresh_process(__file__, file, name)
            cells = "{trainable:,} | {speed:,.0f} | {memory:.2f} GB | {loss:.3f}".format(**figures)
            print(f"| {name} | {METHODS[name][2]:g} | {cells} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "--run":
        run(Path(sys.argv[2]), sys.argv[3])
    else:
        main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else STEPS, sys.argv[3:])
