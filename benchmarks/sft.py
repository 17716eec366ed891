"""LoRA fine-tuning beside TRL: the same adapter at the start, the same eight conversations in each step.

Usage: sft.py DATA_DIR [REPEATS]    every setting of TRL runs once; its fastest and ours then take turns REPEATS times
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from training import MODEL, describe_machine, dolly_rows, in_fresh_process, matmul_peak, report

ROWS, STEP_ROWS, LEARNING_RATE = 64, 8, 2e-4
_TUNED = {"gradient_checkpointing": False, "per_device_train_batch_size": 1, "gradient_accumulation_steps": STEP_ROWS}
_FLAT = {"gradient_checkpointing": False, "padding_free": True, "pad_to_multiple_of": 32}
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "one row at a time": _TUNED,
    "one row, padded to 32": _TUNED | {"pad_to_multiple_of": 32},
    "one row, padded to 32, no autocast": _TUNED | {"pad_to_multiple_of": 32, "bf16": False},
    **{
        f"{rows} rows, padding-free, padded to 32": _FLAT
        | {"per_device_train_batch_size": rows, "gradient_accumulation_steps": STEP_ROWS // rows}
        for rows in (2, 4)
    },
    "one row, all in FP32": _TUNED | {"bf16": False},
}


def run_ours(folder: Path) -> None:
    from curate_train import PeftModel, SFTConfig, SFTTrainingPipeline, load_model

    rows = json.loads((folder / "rows.json").read_text())
    model = PeftModel.from_pretrained(load_model(MODEL), folder / "adapter")
    config = SFTConfig(batch_size=STEP_ROWS, num_epochs=1, learning_rate=LEARNING_RATE, shuffle=False)
    trainer = SFTTrainingPipeline(model, config)
    start = time.perf_counter()
    history = trainer.train(rows).history
    report(seconds=time.perf_counter() - start, losses=[record["loss"] for record in history])


def run_trl(folder: Path, setting: str, dtype: str) -> None:
    import datasets
    import peft
    import transformers
    import trl

    rows = json.loads((folder / "rows.json").read_text())
    for row in rows:
        row["labels"] = [
            n if target else -100 for n, target in zip(row["input_ids"], row.pop("loss_mask"), strict=True)
        ]
    weights = "float32" if setting == "default" or "FP32" in setting else dtype
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=weights)
    model = peft.PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True)
    settings = {"per_device_train_batch_size": STEP_ROWS, "bf16": dtype == "bfloat16"} | TRL_SETTINGS[setting]
    config = trl.SFTConfig(
        str(folder / "trl"),
        **settings,
        use_cpu=not torch.cuda.is_available(),
        num_train_epochs=1,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="cosine",
        train_sampling_strategy="sequential",
        max_length=None,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    trainer = trl.SFTTrainer(model, args=config, train_dataset=datasets.Dataset.from_list(rows))
    start = time.perf_counter()
    trainer.train()
    losses = [record["loss"] for record in trainer.state.log_history if "loss" in record]
    report(seconds=time.perf_counter() - start, losses=losses)


def prepare(data: Path, folder: Path) -> tuple[int, float]:
    """The tokens, and the FLOPs of the weights' products if each token is computed once, forward and backward."""
    from curate_train import LoraConfig, PeftModel, load_model

    rows = dolly_rows(data, ROWS)
    (folder / "rows.json").write_text(json.dumps(rows))
    base = load_model(MODEL)
    frozen = sum(weight.numel() for weight in base.model.layers.parameters() if weight.ndim == 2)
    model = PeftModel(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    model.save_adapters(folder / "adapter")
    tokens, targets = sum(len(row["input_ids"]) for row in rows), sum(sum(row["loss_mask"]) for row in rows)
    layers = tokens * (4 * frozen + 6 * model.get_trainable_parameter_count())
    return tokens, layers + targets * 4 * base.lm_head.weight.numel()


def main(data: Path, repeats: int) -> None:
    from curate_train.precision.policy import choose_device, choose_dtype

    dtype = choose_dtype("auto", choose_device("auto"))
    format_name = str(dtype).removeprefix("torch.")
    print(f"{describe_machine()}, {format_name}")
    with tempfile.TemporaryDirectory() as folder:
        tokens, flops = prepare(data, Path(folder))

        def run(setting: str) -> dict[str, Any]:
            figures = in_fresh_process(__file__, folder, setting, format_name)
            print(f"{setting:40} {tokens / figures['seconds']:6.0f} tokens/s {figures['memory']:5.2f} GB", flush=True)
            return figures

        run("curate")  # This also compiles the kernels, if need be.
        trials = {setting: run(setting) for setting in TRL_SETTINGS}
        best = min(trials, key=lambda setting: trials[setting]["seconds"])
        pairs = [(run("curate"), run(best)) for _ in range(repeats)]
    speeds = [theirs["seconds"] / ours["seconds"] for ours, theirs in pairs]
    memory = statistics.median(ours["memory"] / theirs["memory"] for ours, theirs in pairs)
    print(f"{statistics.median(speeds):.2f}x the fastest TRL ({min(speeds):.2f} to {max(speeds):.2f})")
    leanest = min(figures["memory"] for figures in trials.values())
    print(f"{memory:.0%} of its memory, and {pairs[0][0]['memory'] / leanest:.0%} of the leanest's")
    for name, figures in {"curate": pairs[0][0], **trials}.items():
        print(f"{name:40} loss:", *(f"{loss:.3f}" for loss in figures["losses"]))
    peak, seconds = matmul_peak(dtype), statistics.median(ours["seconds"] for ours, _ in pairs)
    limit = tokens * peak / flops
    print(f"Matmul peak {peak / 1e9:.0f} GFLOP/s, or {limit:.0f} tokens/s. We reach {tokens / seconds / limit:.0%}.")


if __name__ == "__main__":
    if sys.argv[1] != "--run":
        main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 3)
    elif sys.argv[3] == "curate":
        run_ours(Path(sys.argv[2]))
    else:
        run_trl(Path(sys.argv[2]), *sys.argv[3:])
