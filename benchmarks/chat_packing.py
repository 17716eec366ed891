"""Chat files to packed rows, beside `datasets.map` with `apply_chat_template` and TRL's packing.

Usage: chat_packing.py CORPUS_DIR DATA_DIR [CONVERSATIONS [TURNS]]    by default 100,000 conversations and 3 turns
It stops unless both sides' packs hold the same sequences, but for those that we drop since truncation left no reply.
"""

import json
import random
import re
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from processes import HERE, timed
from training import MODEL

from curate import InstructionDataFormatter, Pipeline, read
from curate.tokens import load_tokenizer

JOB = HERE / "chat_packing_job.py"
FILES = 8
Exchange = tuple[str, str]


def real_exchanges(data: Path) -> Iterator[Exchange]:
    """Requests and replies of Dolly and GSM8K. There are too few, so they recur."""
    dolly = Pipeline(read(data / "instruct/dolly_shard_*"), [InstructionDataFormatter()]).collect()
    sums = Pipeline(read(data / "benchmarks/gsm8k_train.jsonl.gz")).collect()
    pool = [(row[0]["content"], row[1]["content"]) for row in dolly["messages"].to_pylist()]
    pool += [(row["question"], row["answer"]) for row in sums.to_pylist()]
    draw = random.Random(0)
    while True:
        yield from draw.sample(pool, len(pool))


def corpus_exchanges(corpus: Path) -> Iterator[Exchange]:
    """A paragraph and the two after it. None is used twice, so remembering words helps no more than on real data.

    Those that quote a special token are left out, as we keep it as text and the peer does not.
    """
    special = re.compile("|".join(map(re.escape, load_tokenizer(MODEL).special)))
    for path in sorted(corpus.glob("*.jsonl")):
        for line in path.read_bytes().splitlines():
            parts = [part.strip() for part in json.loads(line)["text"].split("\n\n")]
            parts = [part for part in parts if part and not special.search(part)]
            yield from ((a, f"{b}\n\n{c}") for a, b, c in zip(parts[::3], parts[1::3], parts[2::3], strict=False))


def write_conversations(exchanges: Iterator[Exchange], count: int, folder: Path) -> None:
    """Each has one to three exchanges, and every fourth a system message."""
    draw, lines = random.Random(0), []
    for number in range(count):
        turns = [("system", "Answer plainly.")] * (number % 4 == 0)
        for _ in range(draw.randint(1, 3)):
            turns += zip(("user", "assistant"), next(exchanges), strict=True)
        lines.append(json.dumps({"messages": [{"role": role, "content": words} for role, words in turns]}) + "\n")
    for part in range(FILES):
        (folder / f"part-{part}.jsonl").write_text("".join(lines[part::FILES]))


def sequences(out: Path) -> tuple[Counter[int], int]:
    """A hash of each sequence, and the number of packs."""
    packs = pq.read_table(out / "data/train", columns=["input_ids", "seq_lens"])
    ids, lengths = (packs[name].combine_chunks().flatten().to_numpy().astype(np.int32) for name in packs.schema.names)
    return Counter(hash(each.tobytes()) for each in np.split(ids, np.cumsum(lengths)[:-1])), len(packs)


def one_turn(source: Path) -> tuple[float, float, str]:
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "curate"), Path(folder, "peer")
        seconds = timed(JOB, "curate", source, ours)[0]
        whole = timed(JOB, "peer", source, theirs, TOKENIZERS_PARALLELISM="false")[0]
        working = float((theirs / "seconds").read_text())
        (found, packs), (expected, peer_packs) = sequences(ours), sequences(theirs)
        dropped = pq.read_table(ours / "dropped").num_rows
    if found - expected or (expected - found).total() != dropped:
        sys.exit(f"{(found - expected).total()} sequences are only ours, and {(expected - found).total()} only theirs")
    line = f"curate {seconds:.1f} s, {packs:,} packs; "
    return seconds, working, line + f"peer {working:.1f} s of {whole:.1f}, {peer_packs:,} packs"


def main(corpus: Path, data: Path, count: int = 100_000, turns: int = 3) -> None:
    for title, exchanges in (("Dolly and GSM8K", real_exchanges(data)), ("Paragraphs", corpus_exchanges(corpus))):
        with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as out:
            write_conversations(exchanges, count, Path(source))
            size = sum(path.stat().st_size for path in Path(source).iterdir()) / 1e6
            timed(JOB, "curate", source, out)  # Compiles the kernels.
            ratios = []
            for _ in range(turns):
                ours, theirs, line = one_turn(Path(source))
                ratios.append(theirs / ours)
                print(f"  {line}", flush=True)
        spread = f"{min(ratios):.1f} to {max(ratios):.1f}"
        print(f"{title}, {count:,} conversations, {size:.0f} MB: {statistics.median(ratios):.1f}x ({spread})")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:]))
