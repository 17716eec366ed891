"""DPO and GRPO beside TRL: the same model, the same LoRA adapter at the start, the same rows and numbers of tokens.

Usage: alignment_speed.py DATA_DIR JOB [REPEATS]    JOB is dpo-dialogues, dpo-essays or grpo

Every setting of TRL runs once. Its fastest and ours then take turns REPEATS times.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from training import MODEL, describe_machine, in_fresh_process, report

# Long prompts with short replies, and the reverse: sharing a prompt helps only the first.
PAIRS = {"dpo-dialogues": ("hh_rlhf_harmless_base_test.jsonl.gz", 16), "dpo-essays": ("dpo_en_demo.json.gz", 8)}
STEP_PAIRS, LEARNING_RATE, KL = 4, 1e-4, 0.04
ROUNDS, ROUND_PROMPTS, GROUP, NEW_TOKENS = 2, 2, 8, 64
_TUNED = {"gradient_checkpointing": False, "pad_to_multiple_of": 32}


def _micro_batches(size: int, whole: int) -> dict[str, int]:
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": whole // size}


def trl_settings(job: str) -> dict[str, dict[str, Any]]:
    if job in PAIRS:
        alone = _micro_batches(1, STEP_PAIRS)
        return {
            "default": _micro_batches(STEP_PAIRS, STEP_PAIRS),
            "one pair at a time": alone | {"gradient_checkpointing": False},
            "one pair, padded to 32": alone | _TUNED,
            "one pair, padded to 32, no autocast": alone | _TUNED | {"bf16": False},
        }
    whole = ROUND_PROMPTS * GROUP
    sizes: dict[str, dict[str, Any]] = {}
    for size in (2, 4, 8):
        sizes[f"{size} completions at a time"] = _micro_batches(size, whole)
        sizes[f"{size} completions, no autocast"] = _micro_batches(size, whole) | {"bf16": False}
    sizes["2 completions, all in FP32"] = _micro_batches(2, whole) | {"bf16": False}
    return {"default": _micro_batches(GROUP, whole)} | {
        name: size | {"gradient_checkpointing": False} for name, size in sizes.items()
    }


def digit_share(completion_ids: list[list[int]], completions: list[Any], **_: Any) -> list[float]:
    """Any reward that varies within a group will do. Both sides take this form."""
    assert all(len(ids) == NEW_TOKENS for ids in completion_ids)
    return [sum(map(str.isdigit, each[0]["content"])) / NEW_TOKENS for each in completions]


def run_ours(folder: Path, job: str) -> None:
    from curate_train import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, PeftModel, load_model

    rows = json.loads((folder / "rows.json").read_text())
    model = PeftModel.from_pretrained(load_model(MODEL), folder / "adapter")
    shared: dict[str, Any] = {"learning_rate": LEARNING_RATE, "shuffle": False}
    if job in PAIRS:
        trainer: Any = DPOTrainer(model, DPOConfig(batch_size=STEP_PAIRS, **shared))
    else:
        sampling: dict[str, Any] = {"group_size": GROUP, "max_new_tokens": NEW_TOKENS, "stop_ids": ()}
        config = GRPOConfig(batch_size=ROUND_PROMPTS, kl_coeff=KL, **sampling, **shared)
        trainer = GRPOTrainer(model, config, reward=digit_share)
    start = time.perf_counter()
    history = trainer.train(rows).history
    seconds = time.perf_counter() - start
    assert not any("skipped" in record or record.get("failed_rewards") for record in history)
    report(seconds=seconds, losses=[record["loss"] for record in history])


def run_trl(folder: Path, job: str, setting: str, dtype: str) -> None:
    import datasets
    import peft
    import transformers
    import trl

    rows = json.loads((folder / "rows.json").read_text())
    texts = datasets.Dataset.from_list([{k: v for k, v in row.items() if not k.endswith("_ids")} for row in rows])
    weights = "float32" if setting == "default" or "FP32" in setting else dtype
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=weights)
    model = peft.PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True)
    shared = {
        "bf16": dtype == "bfloat16",
        "use_cpu": not torch.cuda.is_available(),
        "num_train_epochs": 1,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "cosine",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
    } | trl_settings(job)[setting]
    if job in PAIRS:
        config = trl.DPOConfig(str(folder / "trl"), train_sampling_strategy="sequential", max_length=None, **shared)
        trainer = trl.DPOTrainer(model, args=config, train_dataset=texts)
        assert [row["chosen_ids"] for row in rows] == list(trainer.train_dataset["chosen_ids"])
    else:
        sampling = {"max_completion_length": NEW_TOKENS, "generation_kwargs": {"min_new_tokens": NEW_TOKENS}}
        method = {"num_generations": GROUP, "beta": KL, "loss_type": "grpo", "shuffle_dataset": False}
        config = trl.GRPOConfig(str(folder / "trl"), **sampling, **method, **shared)
        trainer = trl.GRPOTrainer(model, digit_share, args=config, train_dataset=texts)
    start = time.perf_counter()
    trainer.train()
    losses = [record["loss"] for record in trainer.state.log_history if "loss" in record]
    report(seconds=time.perf_counter() - start, losses=losses)


def job_rows(data: Path, job: str, count: int) -> list[dict[str, Any]]:
    """The first ones, as messages and as ids."""
    from curate import InstructionDataFormatter, Pipeline, Tokenize, read

    if job in PAIRS:
        path, columns = data / "preference" / PAIRS[job][0], ["prompt", "chosen", "rejected"]
        formatter = InstructionDataFormatter()
    else:
        path, columns = data / "benchmarks/gsm8k_train.jsonl.gz", ["prompt"]
        formatter = InstructionDataFormatter(columns={"prompt": "question"})
    table = Pipeline(read(path), [formatter, Tokenize(MODEL, max_length=1024)]).collect()
    rows: list[dict[str, Any]] = table.select([*columns, *(f"{name}_ids" for name in columns)])[:count].to_pylist()
    print(*(f"{sum(len(row[f'{name}_ids']) for row in rows):,} tokens in {name}" for name in columns), sep=", ")
    return rows


def prepare(data: Path, folder: Path, job: str) -> None:
    from curate_train import LoraConfig, PeftModel, load_model

    rows = job_rows(data, job, PAIRS[job][1] if job in PAIRS else ROUNDS * ROUND_PROMPTS)
    (folder / "rows.json").write_text(json.dumps(rows))
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    PeftModel(load_model(MODEL), adapter).save_adapters(folder / "adapter")


def main(data: Path, job: str, repeats: int) -> None:
    from curate_train.precision.policy import choose_device, choose_dtype

    dtype = str(choose_dtype("auto", choose_device("auto"))).removeprefix("torch.")
    print(f"{describe_machine()}, {dtype}")
    with tempfile.TemporaryDirectory() as folder:
        prepare(data, Path(folder), job)

        def run(setting: str) -> dict[str, Any]:
            figures = in_fresh_process(__file__, folder, job, setting, dtype)
            losses = " ".join(f"{loss:.3f}" for loss in figures["losses"])
            print(f"{setting:36} {figures['seconds']:6.1f} s {figures['memory']:5.2f} GB  loss: {losses}", flush=True)
            return figures

        run("curate")  # This also compiles the kernels, if need be.
        trials = {setting: run(setting) for setting in trl_settings(job)}
        best = min(trials, key=lambda setting: trials[setting]["seconds"])
        pairs = [(run("curate"), run(best)) for _ in range(repeats)]
    speeds = [theirs["seconds"] / ours["seconds"] for ours, theirs in pairs]
    memory = statistics.median(ours["memory"] / theirs["memory"] for ours, theirs in pairs)
    print(f"{statistics.median(speeds):.2f}x the fastest TRL ({min(speeds):.2f} to {max(speeds):.2f})")
    print(f"{memory:.0%} of its memory")


if __name__ == "__main__":
    if sys.argv[1] != "--run":
        main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]) if len(sys.argv) > 3 else 2)
    elif sys.argv[4] == "curate":
        run_ours(Path(sys.argv[2]), sys.argv[3])
    else:
        run_trl(Path(sys.argv[2]), *sys.argv[3:])
