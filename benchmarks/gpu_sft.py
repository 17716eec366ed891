"""LoRA fine-tuning on a GPU beside TRL, in published models' shapes with random weights, so that none is downloaded.

Usage: gpu_sft.py DATA_DIR [--shapes NAME…] [--settings REGEX]    TRL's fastest setting needs liger-kernel

Both sides start from the same weights and take the same Dolly conversations in each step.
"""

import argparse
import gc
import re
import tempfile
import time
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from training import MODEL, describe_machine, dolly_rows

_SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
# Those of SmolLM2-135M, Llama 3.2 1B and Llama 3.1 8B, with the rows that TRL takes in one pass, and the steps.
SHAPES = {
    "135M": ((576, 1536, 30, 9, 3, 49_152), 64, 13),
    "1B": ((2048, 8192, 16, 32, 8, 128_256), 64, 13),
    "8B": ((4096, 14_336, 32, 32, 8, 128_256), 16, 8),
}
UNTIMED, STEP_ROWS, LEARNING_RATE = 3, 64, 2e-4
# Like TRL, we cut a step of the largest model into passes.
_PASS_TOKENS = {"8B": 8192}
_FLAT: dict[str, Any] = {"gradient_checkpointing": False, "padding_free": True}
Rows = list[dict[str, Any]]
Steps = list[tuple[float, float]]


def base_model(shape: str) -> Any:
    sizes: dict[str, Any] = dict(zip(_SIZES.split(), SHAPES[shape][0], strict=True))
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=shape != "8B", pad_token_id=0)
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def our_clock(steps: Steps) -> Any:
    """A callback that notes when each step ended, and its loss."""
    from curate_train.loop.callbacks import Bystander

    class Clock(Bystander):
        def on_step_end(self, run: Any, record: dict[str, Any]) -> None:
            steps.append((now(), record["loss"]))

    return Clock()


def trl_clock(steps: Steps) -> Any:
    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: Any = None, **__: Any) -> None:
            if "loss" in logs:
                steps.append((now(), logs["loss"]))

    return Clock()


def run_ours(base: Any, adapter: Path, rows: Rows, shape: str, **settings: Any) -> Steps:
    from curate_train import PeftModel, SFTConfig, SFTTrainingPipeline

    steps: Steps = []
    settings["pass_tokens"] = _PASS_TOKENS.get(shape)
    config = SFTConfig(
        batch_size=STEP_ROWS, num_epochs=1, learning_rate=LEARNING_RATE, shuffle=False, progress=False, **settings
    )
    SFTTrainingPipeline(PeftModel.from_pretrained(base, adapter), config, callbacks=[our_clock(steps)]).train(rows)
    return steps


@lru_cache(1)
def _bounds(positions: Tensor) -> tuple[Tensor, int]:
    starts = torch.cat([(positions[0] == 0).nonzero()[:, 0], positions.new_tensor([positions.shape[1]])])
    return starts.int(), int(starts.diff().max())


def _flash(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any) -> tuple[Any, None]:
    """Gives TRL the FlashAttention that torch ships, as its padding-free mode is meant for one."""
    starts, longest = _bounds(options["position_ids"])
    q, k, v = (part[0].transpose(0, 1).bfloat16() for part in (query, key, value))
    flash = torch.ops.aten._flash_attention_forward
    return flash(q, k, v, starts, starts, longest, longest, 0.0, True, False, scale=options["scaling"])[0][None], None


def run_trl(base: Any, adapter: Path, rows: Rows, shape: str, **settings: Any) -> Steps:
    import datasets
    import peft
    import trl

    steps: Steps = []
    if settings.get("padding_free"):
        transformers.AttentionInterface.register("torch_flash", _flash)
        base.config._attn_implementation_internal = "torch_flash"
    size = SHAPES[shape][1] if settings else 8
    config = trl.SFTConfig(
        str(adapter / "trl"),
        **settings,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=STEP_ROWS // size,
        num_train_epochs=1,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="cosine",
        train_sampling_strategy="sequential",
        max_length=None,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    labels = ([n if target else -100 for n, target in zip(*row.values(), strict=True)] for row in rows)
    data = datasets.Dataset.from_dict({"input_ids": [row["input_ids"] for row in rows], "labels": list(labels)})
    # In BF16 like the base, which is faster than peft's default of FP32.
    model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True, autocast_adapter_dtype=not settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    trainer = trl.SFTTrainer(
        model, args=config, train_dataset=data, processing_class=tokenizer, callbacks=[trl_clock(steps)]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return steps


# Liger comes last, as it changes transformers' classes for good.
SETTINGS: dict[str, Callable[..., Steps]] = {
    "curate": run_ours,
    "curate, compiled": partial(run_ours, compile=True),
    "curate, FP8, compiled": partial(run_ours, compile=True, precision="fp8"),
    "TRL, default": run_trl,
    "TRL, padding-free": partial(run_trl, **_FLAT),
    "TRL, padding-free, Liger": partial(run_trl, **_FLAT, use_liger_kernel=True),
}


def measure(setting: str, shape: str, rows: Rows) -> str:
    from curate_train import LoraConfig, PeftModel

    with tempfile.TemporaryDirectory() as folder:
        lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        PeftModel(base_model(shape), lora).save_adapters(Path(folder) / "adapter")
        gc.collect()
        torch.cuda.empty_cache()
        base = base_model(shape)
        torch.cuda.reset_peak_memory_stats()
        start = now()
        steps = SETTINGS[setting](base, Path(folder) / "adapter", rows, shape)
    speed = sum(len(row["input_ids"]) for row in rows[UNTIMED * STEP_ROWS :]) / (steps[-1][0] - steps[UNTIMED - 1][0])
    return (
        f"{speed:8,.0f} tokens/s {torch.cuda.max_memory_allocated() / 1e9:5.1f} GB, "
        f"first step after {steps[0][0] - start:4.1f} s, loss {steps[0][1]:.3f} to {steps[-1][1]:.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--settings", type=re.compile, default="", metavar="REGEX")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This needs a GPU. sft.py is for a CPU.\n")
    rows = dolly_rows(options.data, max(steps for _, _, steps in SHAPES.values()) * STEP_ROWS)
    tokens = sum(len(row["input_ids"]) for row in rows)
    print(f"{describe_machine()}, {tokens * STEP_ROWS // len(rows):,} tokens a step")
    for setting in filter(options.settings.search, SETTINGS):
        for shape in options.shapes:
            try:
                figures = measure(setting, shape, rows[: SHAPES[shape][2] * STEP_ROWS])
            except torch.OutOfMemoryError:
                figures = "out of memory"
            print(f"{shape:5} {setting:26} {figures}", flush=True)


if __name__ == "__main__":
    main()
