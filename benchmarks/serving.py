"""Adapter swaps and mixed batches on SmolLM2-135M, beside peft.

python benchmarks/serving.py [--adapters 16] [--tokens 8] [--repeats 3]

The adapters are LoRA of rank 16 on all linear layers, with random weights. peft holds them in the model's own format,
which is its faster setting, and where it has several ways to do a job, each is timed. The contestants take turns.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import peft
import torch
from peft.utils.hotswap import hotswap_adapter
from training import MODEL, describe_machine

from curate_train import LoraAdapterCache, LoraConfig, PeftModel, load_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def write_adapters(root: Path, names: list[str]) -> None:
    model = PeftModel(load_model(MODEL), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    model.wrapped.tokenizer = None  # type: ignore[assignment]
    for name in names:
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data.normal_(std=0.04)
        model.save_adapters(root / name)


def race(job: str, repeats: int, contestants: dict[str, Callable[[], object]]) -> None:
    """Prints a row with the median milliseconds of each, after one run to warm up."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(repeats + 1):
        for name, run in contestants.items():
            start = time.perf_counter()
            run()
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            times[name].append(1000 * (time.perf_counter() - start))
    for name, each in times.items():
        print(f"| {job} | {name} | {statistics.median(each[1:]):,.1f} |", flush=True)


def swaps(ours: Any, cold: Any, theirs: Any, root: Path, names: list[str], repeats: int) -> None:
    """Each request is one token for another adapter than the last, so a swap cannot put off its work."""
    ids, ours_next, theirs_next = torch.tensor([[504]], device=DEVICE), cycle(names), cycle(names)
    options = {"autocast_adapter_dtype": False, "torch_device": DEVICE}
    lone = peft.PeftModel.from_pretrained(load_model(MODEL, device=DEVICE), root / names[0], **options)

    def activated() -> None:
        theirs.set_adapter(next(theirs_next), inference_mode=True)
        theirs(ids)

    def swapped() -> None:
        hotswap_adapter(lone, str(root / next(theirs_next)), "default", torch_device=DEVICE)
        lone(ids)

    def loaded() -> None:
        lone.load_adapter(root / next(theirs_next), "arriving", low_cpu_mem_usage=True, **options)
        lone(ids, adapter_names=["arriving"])
        lone.delete_adapter("arriving")

    in_memory = {
        "no adapter": lambda: cold(ids),
        "curate": lambda: ours(ids, adapter_names=next(ours_next)),
        "peft set_adapter": activated,
        "peft adapter_names": lambda: theirs(ids, adapter_names=[next(theirs_next)]),
    }
    race("Swap from memory and one token", repeats, in_memory)
    on_disk = {
        "curate": lambda: cold(ids, adapter_names=next(ours_next)),
        "peft hotswap_adapter": swapped,
        "peft load_adapter": loaded,
    }
    race("Swap from a file and one token", repeats, on_disk)


def mixed_batches(ours: Any, theirs: Any, names: list[str], repeats: int, tokens: int) -> None:
    ids = torch.randint(1000, 40000, (len(names), 4 * tokens), device=DEVICE)
    prompts = {"input_ids": ids[:, :tokens], "attention_mask": torch.ones_like(ids[:, :tokens])}
    reading = {"input_ids": ids, "logits_to_keep": 1}
    writing = {**prompts, "min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    mine, other, base = (
        model(**reading, adapter_names=rows).logits.float()
        for model, rows in ((ours, names), (theirs, names), (ours, None))
    )
    apart, moved = (float((each - other).norm() / other.norm()) for each in (mine, base))
    print(f"Relative distance from peft's logits: curate {apart:.4f}; no adapter {moved:.4f}")
    print("\n| Job | By | Median ms |\n|---|---|---|")
    for count in sorted({1, min(4, len(names)), len(names)}):
        rows = [names[row % count] for row in range(len(names))]
        for job, method, inputs in (
            (f"Forward {4 * tokens} tokens", "__call__", reading),
            (f"Generate {tokens} tokens", "generate", writing),
        ):
            our_call, their_call = (partial(getattr(model, method), **inputs) for model in (ours, theirs))
            contestants: dict[str, Callable[[], object]] = {"curate": partial(our_call, adapter_names=rows)}
            if count == 1:
                theirs.set_adapter(rows[0], inference_mode=True)
                contestants |= {"no adapter": our_call, "peft set_adapter": their_call}
            else:
                contestants["peft adapter_names"] = partial(their_call, adapter_names=rows)
            race(f"{job} in {len(rows)} rows, {count} adapters", repeats, contestants)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapters", type=int, default=16, help="and rows in a batch; at least 2")
    parser.add_argument("--tokens", type=int, default=8, help="generated in each row")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    names = [f"adapter-{number}" for number in range(given.adapters)]
    torch.manual_seed(0)
    with TemporaryDirectory() as temporary, torch.no_grad():
        write_adapters(root := Path(temporary), names)
        ours, cold = (
            LoraAdapterCache(size, loader=lambda _, name: root / name).attach(load_model(MODEL, device=DEVICE), MODEL)
            for size in (len(names), 1)
        )
        theirs = peft.PeftModel.from_pretrained(
            load_model(MODEL, device=DEVICE), root / names[0], names[0], autocast_adapter_dtype=False
        )
        for name in names[1:]:
            theirs.load_adapter(root / name, name, autocast_adapter_dtype=False)
        print(f"{describe_machine()}, {ours.dtype}, peft {peft.__version__}.")
        mixed_batches(ours, theirs.eval(), names, given.repeats, given.tokens)
        swaps(ours, cold, theirs, root, names, 4 * given.repeats)


if __name__ == "__main__":
    main()
