"""The same training in BF16 and in FP8: the held-out loss, what a pass keeps for the backward pass, and the speed.

By default a small Llama learns the bytes of web text from scratch. With --model, LoRA tunes a pretrained one on it.
A CPU emulates FP8, so its speed says nothing of a GPU's.
"""

import argparse
import gzip
import json
import statistics
from pathlib import Path
from typing import Any

import torch
from training import describe_machine
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from transformers.utils import logging

from curate_train import Callback, LoraConfig, PeftModel, SFTConfig, SFTTrainingPipeline, load_model

LENGTH, HEAD = 128, 32
Rows = list[dict[str, list[int]]]


def rows_of(options: argparse.Namespace) -> tuple[Rows, Rows]:
    """For training, and held out: one piece of each of the last documents."""
    with gzip.open(options.data / "web/c4_first_rows.jsonl.gz", "rt") as lines:
        texts = [json.loads(line)["text"] for line in lines]
    encoded = AutoTokenizer.from_pretrained(options.model)(texts).input_ids if options.model else map(str.encode, texts)
    long = [list(ids) for ids in encoded if len(ids) >= LENGTH]
    train, held_out = long[: -options.held_out], long[-options.held_out :]
    pieces = [ids[start : start + LENGTH] for ids in train for start in range(0, len(ids) - LENGTH + 1, LENGTH)]
    return [{"input_ids": ids} for ids in pieces], [{"input_ids": ids[:LENGTH]} for ids in held_out]


def model_of(options: argparse.Namespace, seed: int) -> Any:
    torch.manual_seed(seed)
    if options.model:
        return PeftModel(load_model(options.model, dtype=torch.float32), LoraConfig(target_modules="all-linear"))
    sizes = {"hidden_size": options.width, "intermediate_size": options.width // 6 * 16}
    heads = {"num_attention_heads": options.width // HEAD, "num_hidden_layers": options.layers}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, max_position_embeddings=LENGTH, **sizes, **heads))


class Kept(Callback):
    """The bytes that the blocks save for the backward pass, for each token, apart from the weights themselves."""

    def on_train_begin(self, run: Any) -> None:
        sizes = {}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        ids = torch.zeros(run.config.batch_size, LENGTH, dtype=torch.long, device=run.model.device)
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            run.model.model(ids, use_cache=False)
        for weight in run.model.parameters():
            sizes.pop(weight.untyped_storage().data_ptr(), None)
        self.bytes = sum(sizes.values()) / ids.numel()


def main(options: argparse.Namespace) -> None:
    logging.disable_progress_bar()
    train, held_out = rows_of(options)
    print(describe_machine())
    print(f"| Seed | Precision | Loss before | After | Against {options.precisions[0]} | Kept a token | Tokens/s |")
    for seed in options.seeds:
        losses = []
        for precision in options.precisions:
            config = SFTConfig(
                precision=precision,
                seed=seed,
                batch_size=options.batch_size,
                max_steps=options.steps,
                warmup_steps=options.steps // 10,
                learning_rate=1e-3 if options.model else 0.4 / options.width,
                eval_every_n_steps=options.steps,
                progress=False,
            )
            run = SFTTrainingPipeline(model_of(options, seed), config, callbacks=[kept := Kept()]).train(
                train, held_out
            )
            before, after = (each["eval_loss"] for each in run.evaluations)
            losses.append(after)
            speed = statistics.median(record["tokens_per_second"] for record in run.history)
            figures = f"{before:.4f} | {after:.4f} | {after / losses[0] - 1:+.2%} | {kept.bytes / 1e3:.1f} kB"
            print(f"| {seed} | {precision} | {figures} | {speed:,.0f} |", flush=True)
            del run


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="It has web/c4_first_rows.jsonl.gz.")
    parser.add_argument("--model")
    parser.add_argument("--precisions", nargs="+", default=["bf16", "fp8", "fp32"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    for name, default in {"steps": 200, "batch-size": 8, "held-out": 96, "width": 96, "layers": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    main(parser.parse_args())
