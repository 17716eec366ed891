"""Whether curation pays: `curate-train compare` on damaged data, on what our stages leave of it, and on the original.

Usage: curation_pays.py DATA [FOLDER]    DATA has web/c4_first_rows, instruct/dolly_shard_5 and benchmarks/gsm8k_*.
FOLDER keeps the data and the runs, so that the same command continues. By default nothing is kept.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from damaged_corpus import Corpus, Row, build, text_of
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from training import describe_machine

from curate import (
    ExactDeduplicator,
    GopherQualityFilter,
    GopherRepetitionFilter,
    NGramDecontaminator,
    Pipeline,
    SequencePacker,
    TextDeduplicator,
    TextQualityFilter,
    Tokenize,
    read,
    sample,
)
from curate_train.cli import main as curate_train
from curate_train.comparison.noise import margin_of_mean

VOCABULARY, PACK = 2048, 512
TRAINING = "--width 96 --layers 2 --warmup-steps 30 --eval-tokens 200000 --precision fp32"
# With the first every arm is read whole, and the smaller ones repeat. With the second no arm repeats.
LONG, SHORT = 700_000, 280_000


def train_tokenizer(rows: list[Row], folder: Path) -> None:
    """The sample's special tokens and template, with a vocabulary that suits this text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, alphabet = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([*map(text_of, rows), *["user\nassistant\n"] * 500], trainer)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_bytes((sample.TOKENIZER / "tokenizer_config.json").read_bytes())


def curated(rows: list[Row], benchmark: Path) -> list[Row]:
    """Every stage has its defaults, but for the shortest conversation, which is `curate clean`'s."""
    rules: dict[str, list[Any]] = {
        "text": [TextQualityFilter(), GopherQualityFilter(), GopherRepetitionFilter()],
        "messages": [TextQualityFilter(min_tokens=8)],
    }
    shared = [ExactDeduplicator(), TextDeduplicator(), NGramDecontaminator({"gsm8k": read(benchmark)})]
    kept = []
    for column, filters in rules.items():
        own = [{column: row[column], "place": place} for place, row in enumerate(rows) if column in row]
        kept += [row["place"] for row in Pipeline(own, [*filters, *shared]).collect()]
    return [rows[place] for place in sorted(kept)]


def write_folders(corpus: Corpus, benchmark: Path, folder: Path) -> None:
    # The originals come first, so of twins it is the planted one that goes.
    raw = corpus.clean + corpus.planted
    kept = curated(raw, benchmark)
    before, after = (Counter(row["kind"] for row in rows) for rows in (raw, kept))
    print("| Kind | Rows | Removed |")
    for kind, count in before.items():
        print(f"| {kind} | {count:,} | {count - after[kind]:,} ({1 - after[kind] / count:.0%}) |", flush=True)
    train_tokenizer(corpus.spare, folder / "tokenizer")
    arms = {"raw": raw, "curated": kept, "undamaged": corpus.clean}
    sets = {"held_out": corpus.held_out, "leaked": corpus.leaked, "never_leaked": corpus.never_leaked}
    for name, rows in (arms | sets).items():
        plain = [{"text": row.get("text"), "messages": row.get("messages")} for row in rows]
        stages = [Tokenize(folder / "tokenizer"), SequencePacker(max_length=PACK, overflow="truncate")]
        Pipeline(plain, stages).run(folder / name, workers=1)


def compare(a: str, b: str, tokens: int, folder: Path) -> None:
    """The comparisons share one --out, so the curated arm is trained once for each budget."""
    benchmarks = json.dumps({name: str(folder / name) for name in ("leaked", "never_leaked")})
    flags = ["--eval-data", folder / "held_out", "--benchmarks", benchmarks, "--out", folder / "runs"]
    flags += ["--tokens", tokens]
    curate_train(["compare", *map(str, [folder / a, folder / b, *flags]), *TRAINING.split()], standalone_mode=False)
    text = (folder / "runs/comparison.json").read_text()
    (folder / f"{a}-{b}-{tokens}.json").write_text(text)
    losses = {each["name"]: each["loss"] for each in json.loads(text)["sets"]}
    # The two halves are not equally hard, and the leak also teaches real mathematics. Both cancel here.
    gains = np.subtract(*(losses[name]["difference"]["by_seed"] for name in ("leaked", "never_leaked")))
    of_rows = [losses[name]["difference"]["margin_of_rows"] for name in ("leaked", "never_leaked")]
    margin = np.linalg.norm([margin_of_mean(gains), *of_rows])
    seeds = ", ".join(f"{gain:+.4f}" for gain in gains)
    print(f"False gain of {a} over {b}: {gains.mean():+.4f} +/- {margin:.4f} (by seed: {seeds})\n", flush=True)


def main(data: Path, folder: Path) -> None:
    print(describe_machine())
    write_folders(build(data), data / "benchmarks/gsm8k_test.jsonl", folder)
    compare("raw", "curated", LONG, folder)
    compare("undamaged", "curated", LONG, folder)
    compare("raw", "curated", SHORT, folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(sys.argv[2] if len(sys.argv) > 2 else temporary))
