"""QLoRA beside our LoRA, and beside peft with bitsandbytes: step time, bytes, and peak memory to load and to train.

Usage: qlora.py DATA_DIR [REPEATS [ROWS]]    each run is a fresh process; the contenders take turns REPEATS times
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from training import MODEL, _peak_resident_bytes, describe_machine, dolly_rows, in_fresh_process, report

from curate_train import LoftQConfig, LoraConfig, PeftModel, SFTConfig, SFTTrainingPipeline, load_model
from curate_train.models.quantized import quantized_layers
from curate_train.precision.policy import choose_device, choose_dtype

STEP_ROWS, LEARNING_RATE = 4, 2e-4
ADAPTER: dict[str, Any] = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
CONTENDERS = LORA, QLORA, PEER = "LoRA", "QLoRA", "peft with bitsandbytes"
DEVICE = choose_device("auto")
DTYPE = choose_dtype("auto", DEVICE)


def peak_bytes() -> int:
    return torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else _peak_resident_bytes()


def load(contender: str) -> Any:
    if contender != PEER:
        model = load_model(MODEL, dtype=DTYPE, device="auto", quantize="nf4" if contender == QLORA else None)
        # Mapped weights are not resident until they are read.
        for weight in model.parameters():
            weight.detach().view(-1)[::512].sum()
        return model
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=DTYPE
    )
    peer: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPE, quantization_config=settings)
    return peer


def train_ours(base: Any, folder: Path, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    config = SFTConfig(
        batch_size=STEP_ROWS, num_epochs=1, learning_rate=LEARNING_RATE, lr_schedule="constant", shuffle=False
    )
    return SFTTrainingPipeline(PeftModel.from_pretrained(base, folder / "adapter"), config).train(rows).history


def train_peer(base: Any, folder: Path, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """With the least around it: one row at a time, padded to 32, with no checkpointing and never in eval mode."""
    import peft

    model = peft.PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, history = torch.optim.AdamW(weights, LEARNING_RATE, weight_decay=0, fused=True), []
    for first in range(0, len(rows), STEP_ROWS):
        start, total, step = time.perf_counter(), 0.0, rows[first : first + STEP_ROWS]
        targets = sum(sum(row["loss_mask"]) for row in step)
        for row in step:
            filling = [0] * (-len(row["input_ids"]) % 32)
            ids, mask = (torch.tensor([row[name] + filling], device=DEVICE) for name in ("input_ids", "loss_mask"))
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=torch.bfloat16 == DTYPE):
                labels = ids.masked_fill(mask == 0, -100)
                loss = model(input_ids=ids, labels=labels, use_cache=False, num_items_in_batch=targets).loss
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        history.append({"loss": total, "seconds": time.perf_counter() - start})
    return history


def run(folder: Path, contender: str) -> None:
    rows = json.loads((folder / "rows.json").read_text())
    # Imports are no part of loading.
    transformers.LlamaForCausalLM, transformers.AutoTokenizer  # noqa: B018
    if contender == PEER:
        import bitsandbytes  # noqa: F401
    before, start = peak_bytes(), time.perf_counter()
    base = load(contender)
    loading = {"load_seconds": time.perf_counter() - start, "load_memory": (peak_bytes() - before) / 1e9}
    history = (train_peer if contender == PEER else train_ours)(base, folder, rows)
    # The first step warms up.
    step = statistics.mean(record["seconds"] for record in history[1:])
    report(**loading, step_seconds=step, losses=[record["loss"] for record in history])


def describe_bytes_and_loftq(rows: list[dict[str, Any]]) -> None:
    @torch.no_grad()
    def log_probabilities(model: Any) -> torch.Tensor:
        starts = (torch.tensor([row["input_ids"][:96]], device=DEVICE) for row in rows)
        return torch.cat([model(ids).logits[0].float().log_softmax(-1) for ids in starts])

    def divergence(model: Any) -> float:
        return float((original.exp() * (original - log_probabilities(model))).sum(1).mean())

    plain, packed = load(LORA), load(QLORA)
    layers, original = quantized_layers(packed).values(), log_probabilities(plain)
    held, wide = sum(w.nbytes for each in layers for w in each.parameters()), 2 * sum(e.logical_numel() for e in layers)
    print(f"Quantised layers: {held / 1e6:.1f} MB, {held / wide:.1%} of {wide / 1e6:.1f} MB in BF16")
    start = time.perf_counter()
    loftq = PeftModel(plain, LoftQConfig(**ADAPTER))
    print(f"LoftQ starts in {time.perf_counter() - start:.0f} s")
    print(f"KL from the unquantised model: {divergence(packed):.3f} in NF4, {divergence(loftq):.3f} with LoftQ")


def main(data: Path, repeats: int = 2, count: int = 12) -> None:
    if count <= STEP_ROWS or count % STEP_ROWS:
        sys.exit(f"ROWS must be a multiple of {STEP_ROWS}, and at least two steps.")
    print(f"{describe_machine()}, {DTYPE}")
    rows = dolly_rows(data, count)
    print(
        f"{sum(len(row['input_ids']) for row in rows[STEP_ROWS:]) * STEP_ROWS / (count - STEP_ROWS):.0f} tokens a step"
    )
    describe_bytes_and_loftq(rows)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rows.json").write_text(json.dumps(rows))
        PeftModel(load_model(MODEL), LoraConfig(**ADAPTER)).save_adapters(folder / "adapter")
        rounds = [{each: in_fresh_process(__file__, folder, each) for each in CONTENDERS} for _ in range(repeats)]
    print("\n| | s a step | s to load | GB that loading adds | Peak GB | Losses |\n|---|---|---|---|---|---|")
    for each in CONTENDERS:
        step, seconds, added, peak = (
            statistics.median(figures[each][key] for figures in rounds)
            for key in ("step_seconds", "load_seconds", "load_memory", "memory")
        )
        losses = " ".join(f"{loss:.3f}" for loss in rounds[0][each]["losses"])
        print(f"| {each} | {step:.2f} | {seconds:.1f} | {added:.2f} | {peak:.2f} | {losses} |")
    print()
    for other in (LORA, PEER):
        ratios = [figures[QLORA]["step_seconds"] / figures[other]["step_seconds"] for figures in rounds]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"A QLoRA step takes {statistics.median(ratios):.2f}x that of {other} ({spread})")


if __name__ == "__main__":
    if sys.argv[1] == "--run":
        run(Path(sys.argv[2]), sys.argv[3])
    else:
        main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
