"""Text to ids on one core, beside the tokenizers library. It stops if any id differs.

Usage: tokenizing.py CORPUS_DIR DATA_DIR
Each turn loads both tokenizers afresh, and each text is encoded once, so neither side has seen its words before.
"""

import gzip
import json
import os
import re
import statistics
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import tokenizers
from training import MODEL
from transformers import AutoTokenizer

from curate.tokens import load_tokenizer

TURNS, BATCH = 5, 256


def bodies_of_text(corpus: Path, data: Path) -> dict[str, list[str]]:
    with (corpus / "part-0.jsonl").open("rb") as manuals, gzip.open(data / "web/c4_first_rows.jsonl.gz") as pages:
        found = {"Manuals": manuals, "Web pages": pages}
        bodies = {name: [json.loads(line)["text"] for line in lines] for name, lines in found.items()}
    with tarfile.open(data / "multilingual/udhr_all.tar.gz") as archive:
        files = (archive.extractfile(member) for member in archive)
        declarations = [re.sub("<[^>]*>", "", file.read().decode(errors="replace")) for file in files if file]
    return bodies | {"Hundreds of languages": declarations}


def one_turn(name: str, texts: list[str]) -> tuple[float, float]:
    """Our seconds and the library's. Its time leaves out getting the ids from its results."""
    # As transformers builds it, which for SmolLM2 is not quite what tokenizer.json says.
    ours, theirs = load_tokenizer(name).encoder, AutoTokenizer.from_pretrained(name).backend_tokenizer
    ours.encode(["Ready."])
    seconds = np.zeros(2)
    for first in range(0, len(texts), BATCH):
        batch = texts[first : first + BATCH]
        column = pa.array(batch)
        start = time.perf_counter()
        found = ours.encode(column)
        middle = time.perf_counter()
        expected = theirs.encode_batch_fast(batch, add_special_tokens=False)
        seconds += (middle - start, time.perf_counter() - middle)
        if any(found.row(row).tolist() != each.ids for row, each in enumerate(expected)):
            sys.exit(f"{name}: the ids differ in the batch that starts at text {first}")
    return seconds[0], seconds[1]


def main(corpus: Path, data: Path) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    print(f"| Tokenizer | Text | MB | curate, MB/s | tokenizers {tokenizers.__version__} | Median ratio (range) |")
    for title, texts in bodies_of_text(corpus, data).items():
        size = sum(len(text.encode()) for text in texts) / 1e6
        for name in (MODEL, "openai-community/gpt2"):
            turns = [one_turn(name, texts) for _ in range(TURNS)]
            ours, theirs = map(statistics.median, zip(*turns, strict=True))
            ratios = sorted(b / a for a, b in turns)
            ratio = f"{statistics.median(ratios):.1f}x ({ratios[0]:.1f} to {ratios[-1]:.1f})"
            print(f"| {name} | {title} | {size:.0f} | {size / ours:.0f} | {size / theirs:.1f} | {ratio} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
