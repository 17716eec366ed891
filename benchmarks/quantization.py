"""Size and perplexity of each deployment format, and QAT against PTQ at 4 bits.

    python benchmarks/quantization.py DATA [--only formats|qat] [--windows 16] [--steps 24]

Perplexity is on windows that are spread evenly over WikiText-2's validation set. Fine-tuning is on C4. The control is
the same fine-tuning without QAT, so that what QAT adds is told apart from what the data does.
"""

import argparse
import gc
import gzip
import json
import math
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from curate_train import SFTConfig, SFTTrainingPipeline, load_model, quantize_for_deployment, save_model
from curate_train.models.tokenizer import load_tokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def windows_of(text: str, count: int, flags: argparse.Namespace) -> list[list[int]]:
    ids = load_tokenizer(flags.model)(text, add_special_tokens=False, verbose=False).input_ids
    if (whole := len(ids) // flags.length) < count:
        raise SystemExit(f"The text has only {whole} windows of {flags.length} tokens.")
    print(f"{count} of {whole} windows of {flags.length} tokens", flush=True)
    starts = (number * whole // count * flags.length for number in range(count))
    return [ids[start : start + flags.length] for start in starts]


@torch.no_grad()
def losses_of(model: Any, windows: list[list[int]]) -> list[float]:
    """By the model's own forward pass."""
    model.to(DEVICE).eval()
    rows = torch.tensor(windows, device=DEVICE)
    return [float(cross_entropy(model(row[None], use_cache=False).logits[0, :-1], row[1:])) for row in rows]


def show(name: str, losses: list[float], against: list[float] | None = None, size: int | None = None) -> None:
    """The change comes with its standard error over the windows, in pairs."""
    line = f"{name:<36} perplexity {math.exp(statistics.mean(losses)):7.3f}"
    if against is not None:
        changes = [ours - theirs for ours, theirs in zip(losses, against, strict=True)]
        ratio, error = math.exp(statistics.mean(changes)), statistics.stdev(changes) / len(changes) ** 0.5
        line += f"  {ratio - 1:+.2%} ± {ratio * error:.2%}"
    print(line + ("" if size is None else f"  {size:,} bytes of weights"), flush=True)


def size_of(model: Any, folder: str) -> int:
    save_model(model, folder)
    return sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))


def compare_formats(flags: argparse.Namespace, windows: list[list[int]]) -> None:
    """Each is saved and loaded again, and computes in FP32, so that only the weights differ."""
    original = None
    for format in (None, "fp16", "int8", "int4"):
        model = load_model(flags.model, dtype="bfloat16")
        with tempfile.TemporaryDirectory() as folder:
            size = size_of(quantize_for_deployment(model, format) if format else model, folder)
            losses = losses_of(load_model(folder, dtype="float32"), windows)
        show(format or "original (BF16)", losses, original, size)
        original = original or losses


def tuned(flags: argparse.Namespace, rows: list[dict[str, Any]], aware: Any) -> Any:
    model = load_model(flags.model, dtype="float32")
    config = SFTConfig(
        batch_size=flags.batch_size,
        gradient_accumulation_steps=1,
        max_steps=flags.steps,
        learning_rate=flags.learning_rate,
        warmup_steps=flags.steps // 10,
        precision="fp32",
        quantization_aware=aware,
        progress=False,
    )
    SFTTrainingPipeline(model, config).train(rows)
    gc.collect()
    return model


def compare_qat(flags: argparse.Namespace, windows: list[list[int]]) -> None:
    with gzip.open(flags.data / "web/c4_sample_wimbd.jsonl.gz", "rt", encoding="utf-8") as lines:
        text = "\n\n".join(json.loads(line)["text"] for line, _ in zip(lines, range(flags.documents), strict=False))
    rows = [{"input_ids": ids} for ids in windows_of(text, flags.steps * flags.batch_size, flags)]
    aware = losses_of(quantize_for_deployment(tuned(flags, rows, "int4"), "int4"), windows)
    show("QAT, then int4", aware)
    model = tuned(flags, rows, None)
    show("fine-tuned, not quantised", losses_of(model, windows))
    control = losses_of(quantize_for_deployment(model, "int4"), windows)
    show("fine-tuned, then int4 (the control)", control)
    show("QAT against the control", aware, control)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds web/")
    parser.add_argument("--only", choices=["formats", "qat"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--length", type=int, default=512, help="tokens in a window")
    parser.add_argument("--windows", type=int, default=16, help="how many are evaluated")
    parser.add_argument("--documents", type=int, default=500, help="of C4, from which the training windows are taken")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    flags = parser.parse_args()
    with gzip.open(flags.data / "web/wikitext2_valid.txt.gz", "rt", encoding="utf-8") as text:
        windows = windows_of(text.read(), flags.windows, flags)
    if flags.only != "qat":
        compare_formats(flags, windows)
    if flags.only != "formats":
        compare_qat(flags, windows)


if __name__ == "__main__":
    main()
