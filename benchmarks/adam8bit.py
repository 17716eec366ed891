"""Adam8bit beside fused AdamW and the 8-bit AdamW of bitsandbytes and torchao.

Usage: adam8bit.py step [LAYERS]               time and bytes on SmolLM2-135M's shapes, whole and with LoRA; default 30
       adam8bit.py loss DATA [STEPS] [SEED]    held-out loss of a small Llama on DATA/web; default 1,000 steps
"""

import gzip
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from training import describe_machine

from curate_train import Adam8bit, SFTConfig, SFTTrainingPipeline
from curate_train.precision.policy import choose_device

WIDTH, INNER, KEYS, VOCABULARY, RANK = 576, 1536, 192, 49152, 16
LINEAR = [(WIDTH, WIDTH), (KEYS, WIDTH)] * 2 + [(INNER, WIDTH)] * 2 + [(WIDTH, INNER)]
WARM_UP, REPEATS = 2, 3
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "Adam8bit": Adam8bit,
    "Adam8bit, paged": lambda weights, **settings: Adam8bit(weights, paged=True, **settings),
    "AdamW, fused": lambda weights, **settings: torch.optim.AdamW(weights, fused=True, **settings),
    "bitsandbytes": lambda weights, **settings: import_module("bitsandbytes.optim").AdamW8bit(weights, **settings),
    "torchao": lambda weights, **settings: import_module("torchao.optim").AdamW8bit(weights, **settings),
}
TOKENS, LENGTH, BATCH, HELD_OUT = 2048, 128, 4, 256


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    """A table that all weights share counts once."""
    storages: dict[int, int] = {}
    for value in (value for state in optimizer.state.values() for value in state.values() if isinstance(value, Tensor)):
        wrapper: Any = value
        parts = [value] if type(value) is Tensor else [getattr(value, name) for name in wrapper.__tensor_flatten__()[0]]
        storages |= {part.data_ptr(): part.nbytes for part in parts}
    return sum(storages.values())


def measure(name: str, weights: Sequence[nn.Parameter]) -> tuple[float, int]:
    optimizer, seconds = OPTIMIZERS[name](weights, lr=1e-4, weight_decay=0.01), []
    for _ in range(WARM_UP + REPEATS):
        start = time.perf_counter()
        optimizer.step()
        if weights[0].is_cuda:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_UP:]), state_bytes(optimizer)


def compare_steps(title: str, shapes: Sequence[Sequence[int]], names: Sequence[str]) -> None:
    weights = [nn.Parameter(0.02 * torch.randn(*shape, device=choose_device("auto"))) for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight).mul_(1e-3)
    count, ours = sum(weight.numel() for weight in weights), None
    print(f"\n{title}: {count:,} numbers in {len(weights)} tensors")
    for name in names:
        try:
            seconds, size = measure(name, weights)
        except Exception as error:
            if name.startswith("Adam"):
                raise
            print(f"{name:16} does not run here: {type(error).__name__}: {str(error).strip():.200}")
            continue
        ours = ours or seconds
        print(
            f"{name:16} {1e3 * seconds:9.1f} ms {seconds / ours:6.2f}x our time "
            f"{size / 1e6:9.2f} MB {8 * count / size:6.3f}x smaller than two FP32 moments",
            flush=True,
        )


def steps(layers: int) -> None:
    names = [name for name in OPTIMIZERS if torch.cuda.is_available() or "paged" not in name]
    whole = [(VOCABULARY, WIDTH), (WIDTH,), *[*LINEAR, (WIDTH,), (WIDTH,)] * layers]
    compare_steps("All weights", whole, names)
    lora = [shape for outputs, inputs in LINEAR for shape in ((RANK, inputs), (outputs, RANK))]
    compare_steps(f"LoRA of rank {RANK}", lora * layers, names)


def web_rows(data: Path, count: int) -> Tensor:
    """[count, LENGTH], by a tokenizer trained on these pages. The first HELD_OUT are of other pages than the rest."""
    from tokenizers import ByteLevelBPETokenizer

    texts: list[str] = []
    for path in sorted((data / "web").glob("*.jsonl.gz")):
        with gzip.open(path, "rt", encoding="utf-8") as lines:
            texts += [json.loads(line)["text"] for line in lines]
    texts = list(dict.fromkeys(texts))
    texts = [texts[at] for at in torch.randperm(len(texts), generator=torch.Generator().manual_seed(0))]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[:500], vocab_size=TOKENS, show_progress=False)
    rows: list[list[int]] = []
    for text in texts:
        ids = tokenizer.encode(text).ids
        own = [ids[at : at + LENGTH] for at in range(0, len(ids) - LENGTH + 1, LENGTH)]
        rows += own[: HELD_OUT - len(rows)] if len(rows) < HELD_OUT else own
        if len(rows) >= count:
            break
    return torch.tensor(rows[:count])


def losses(data: Path, count: int, seed: int) -> None:
    from transformers import AutoModelForCausalLM, LlamaConfig

    rows, found = web_rows(data, HELD_OUT + count * BATCH), {}
    train = [{"input_ids": ids, "loss_mask": [True] * LENGTH} for ids in rows[HELD_OUT:].tolist()]
    sizes: dict[str, Any] = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3}
    settings: dict[str, Any] = {"learning_rate": 2e-3, "weight_decay": 0.01, "precision": "fp32", "progress": False}
    print(f"{count} steps of {BATCH} x {LENGTH} tokens, from {len(train)} rows; seed {seed}")
    for name in ("adamw", "adam8bit"):
        settings["optimizer"] = name
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=TOKENS, num_attention_heads=4, **sizes))
        config = SFTConfig(batch_size=BATCH, max_steps=count, warmup_steps=count // 20, seed=seed, **settings)
        history = SFTTrainingPipeline(model, config).train(train).history
        with torch.no_grad():
            parts = rows[:HELD_OUT].to(model.device).split(16)
            found[name] = statistics.mean(float(model.eval()(ids, labels=ids).loss) for ids in parts)
        last = statistics.mean(record["loss"] for record in history[-max(1, count // 10) :])
        print(
            f"{name:9} {model.num_parameters():,} weights, first loss {history[0]['loss']:.3f}, last tenth {last:.4f}, "
            f"held out {found[name]:.4f} ({found[name] / found['adamw'] - 1:+.2%})",
            flush=True,
        )


if __name__ == "__main__":
    print(describe_machine())
    match sys.argv[1:]:
        case ["step", *rest] if len(rest) < 2:
            steps(int(rest[0]) if rest else 30)
        case ["loss", folder, *rest] if len(rest) < 3:
            losses(Path(folder), int(rest[0]) if rest else 1000, int(rest[1]) if rest[1:] else 0)
        case _:
            sys.exit(__doc__)
