"""Continued pretraining of SmolLM2-135M on the Linux documentation, with and without web text mixed in.

Every run sees the same domain tokens in the same order, and is evaluated on the same held-out tokens.

Usage: pretraining.py DATA [LEARNING_RATE ...]    DATA has near_duplicates/linux_docs_* and web/c4_first_rows.jsonl.gz.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from training import describe_machine
from transformers.utils import logging

from curate import NGramDecontaminator, Pipeline, StratifiedSplitter, Tokenize, read
from curate_train import ContinuedPretrainingWorkflow, SFTConfig, load_model

MODEL, PIECE = "HuggingFaceTB/SmolLM2-135M", 128
TRAINING_PIECES, HELD_OUT_PIECES, PIECES_IN_STEP = 140, 48, 7
Rows = list[dict[str, Any]]


def documents(path: Path, group_by: str) -> tuple[Rows, Rows]:
    """For training, and held out. Both versions of a file are on one side."""
    splitter = StratifiedSplitter(train=0.8, validation=0.2, test=0, group_by=group_by)
    with tempfile.TemporaryDirectory() as folder:
        Pipeline(read(path), [splitter]).run(folder, workers=1)
        train, held_out = (
            Pipeline(read(f"{folder}/data/{split}/*.parquet"), []).collect().select([group_by, "text"]).to_pylist()
            for split in ("train", "validation")
        )
    assert {row[group_by] for row in train}.isdisjoint(row[group_by] for row in held_out)
    # A file may also have been renamed between the versions, or copy another.
    others = NGramDecontaminator([{"text": row["text"]} for row in train], overlap_threshold=0.1, columns="text")
    clean = Pipeline(held_out, [others]).collect()
    print(f"{path.name}: {len(held_out) - len(clean)} of {len(held_out)} held-out documents overlap training, and go")
    return [*{row[group_by]: row for row in train}.values()], [*{row[group_by]: row for row in clean}.values()]


def pieces(rows: Rows, count: int) -> Rows:
    """One from each of `count` documents, at a random place: the beginnings are mostly licences and titles."""
    chance = np.random.RandomState(0)
    texts = [{"text": rows[place]["text"]} for place in chance.permutation(len(rows))]
    tokenised = [row["input_ids"] for row in Pipeline(texts, [Tokenize(MODEL)]).collect()]
    long = [ids for ids in tokenised if len(ids) >= PIECE][:count]
    assert len(long) == count
    starts = [chance.randint(len(ids) - PIECE + 1) for ids in long]
    return [{"input_ids": ids[start : start + PIECE]} for ids, start in zip(long, starts, strict=True)]


def main(data: Path, rates: list[float]) -> None:
    logging.disable_progress_bar()
    sources = (("near_duplicates/linux_docs_two_versions.jsonl.gz", "path"), ("web/c4_first_rows.jsonl.gz", "url"))
    (domain, domain_held_out), (general, general_held_out) = (
        (pieces(train, TRAINING_PIECES), pieces(held_out, HELD_OUT_PIECES))
        for train, held_out in (documents(data / name, key) for name, key in sources)
    )

    def workflow(ratio: float, rate: float) -> ContinuedPretrainingWorkflow:
        # Steps grow with the general data, so that all runs take as many, with the same domain tokens in each.
        size = round(PIECES_IN_STEP / ratio)
        return ContinuedPretrainingWorkflow(
            load_model(MODEL, dtype=torch.float32),
            SFTConfig(
                batch_size=size,
                num_epochs=1,
                learning_rate=rate,
                warmup_steps=2,
                eval_at_start=False,
                progress=False,
                precision="fp32",
            ),
            domain_iterator=domain,
            general_iterator=general,
            general_eval_data=general_held_out,
            domain_mix_ratio=ratio,
        )

    def show(label: str, figures: dict[str, Any]) -> None:
        print(f"| {label} | {figures['eval_loss_domain']:.3f} | {figures['eval_loss_general']:.3f} |", flush=True)

    print(describe_machine())
    print("| Learning rate | Ratio | Steps | Domain tokens | General tokens | Domain loss | General loss |")
    show("Before | | | |", workflow(1, 0).evaluate(domain_held_out))
    for rate in rates:
        for ratio in (1, 0.7):
            run = workflow(ratio, rate).run(domain_held_out)
            tokens = (sum(record[f"tokens_{name}"] for record in run.history) for name in ("domain", "general"))
            show(f"{rate:g} | {ratio} | {run.step} | {' | '.join(f'{n:,}' for n in tokens)}", run.evaluations[-1])


if __name__ == "__main__":
    main(Path(sys.argv[1]), [float(rate) for rate in sys.argv[2:]] or [5e-5])
