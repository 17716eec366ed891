"""One shuffled epoch of packs as tensors, beside `datasets` streaming, at 1x and 10x the data.

Usage: loaders.py [PACKS]    packs of 2,048 random ids at 1x (default 25,000, which is 200 MB of ids)

Each line is a process of its own. The mixer has the folder as both of its sources, and mixes by tokens.
"Spread" is the share of the split's hundredths that its first 1,000 rows come from.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

LENGTH, SEQUENCES, BATCH, FILE_ROWS = 2048, 8, 8, 2500
READERS = ("Loader", "WeightedDataMixer", "datasets")


def write(out: Path, packs: int) -> None:
    """A pack's first id is its number."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    from curate import Pipeline, read
    from curate.buffers import lists

    with tempfile.TemporaryDirectory() as raw:
        for start in range(0, packs, FILE_ROWS):
            rows = min(FILE_ROWS, packs - start)
            ids = np.random.default_rng(start).integers(0, 49152, (rows, LENGTH), np.int32)
            ids[:, 0] = start + np.arange(rows)
            columns = {
                "input_ids": ids,
                "loss_mask": np.ones(ids.shape, bool),
                "seq_lens": np.full((rows, SEQUENCES), LENGTH // SEQUENCES, np.int32),
            }
            table = pa.table({k: lists(v.ravel(), np.arange(rows + 1) * v.shape[1]) for k, v in columns.items()})
            pq.write_table(table, f"{raw}/{start:012}.parquet")
        Pipeline(read(raw)).run(out, progress=False, summary=False)


def first_ids(reader: str, out: str) -> Iterator[list[int]]:
    """Imports happen before the first item is asked for, so they are not timed."""
    if reader == "datasets":
        import datasets
        import torch  # noqa: F401

        rows = datasets.load_dataset("parquet", data_files=f"{out}/data/train/*", split="train", streaming=True)
        batches = rows.shuffle(seed=0).with_format("torch").iter(BATCH)
        return (batch["input_ids"][:, 0].tolist() for batch in batches)
    from curate_train.data.loaders import Loader, WeightedDataMixer

    data = out if reader == "Loader" else WeightedDataMixer({"a": (out, 1), "b": (out, 1)}, by="tokens")
    return (batch["input_ids"][0, ::LENGTH].tolist() for batch in Loader(data, batch_size=BATCH))


def measure(reader: str, out: str, packs: int) -> None:
    batches, rows, hundredths, first = first_ids(reader, out), 0, set(), 0.0
    start = time.perf_counter()
    for numbers in batches:
        first = first or time.perf_counter() - start
        if rows < 1000:
            hundredths |= {number * 100 // packs for number in numbers}
        rows += len(numbers)
    rate, peak = rows / (time.perf_counter() - start), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(
        f"{reader:18} {packs:9,} packs {rate:8,.0f} rows/s {first:5.1f} s to the first batch {peak:6,.0f} MB peak "
        f"{len(hundredths):4}% spread"
    )


def main(packs: int) -> None:
    def child(*arguments: object) -> None:
        command = [sys.executable, __file__, *map(str, arguments)]
        subprocess.run(command, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})

    for size in (packs, 10 * packs):
        with tempfile.TemporaryDirectory() as out:
            child("write", out, size)
            for reader in READERS:
                child(reader, out, size)


if __name__ == "__main__":
    if len(sys.argv) < 4:
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 25_000)
    elif sys.argv[1] == "write":
        write(Path(sys.argv[2]), int(sys.argv[3]))
    else:
        measure(sys.argv[1], sys.argv[2], int(sys.argv[3]))
