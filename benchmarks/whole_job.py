"""Whole processes: the filter and dedup job beside datatrove's and beside pyarrow's floor, and the time to start.

Usage: whole_job.py CORPUS_DIR [EVERY]    datatrove gets one document in EVERY (default 4)
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from processes import HERE, timed

REPEATS, TURNS = 5, 9


def text_megabytes(folder: Path) -> float:
    total = 0
    for path in folder.glob("*.jsonl"):
        with path.open("rb") as file:
            total += sum(len(json.loads(line)["text"].encode()) for line in file)
    return total / 1e6


def job(title: str, script: str, source: Path, repeats: int, *variant: str) -> float:
    runs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as out:
            runs.append(timed(HERE / script, source, out, *variant))
            kept = sum(pq.read_metadata(path).num_rows for path in Path(out, "data").rglob("*.parquet"))
    seconds, size = statistics.median(run[0] for run in runs), text_megabytes(source)
    peak = max(run[1] for run in runs)
    print(f"{title:28} {size:4.0f} MB {seconds:7.2f} s {size / seconds:7.2f} MB/s {peak:5.0f} MB peak {kept:7,} kept")
    return size / seconds


def note_kept_rows(corpus: Path, out: Path, folder: Path) -> None:
    origins = pq.read_table(out / "data/train", columns=["_source", "_line"]).to_pydict()
    names, lines = np.array([Path(source).name for source in origins["_source"]]), np.array(origins["_line"])
    folder.mkdir()
    for path in corpus.glob("*.jsonl"):
        mask = pa.table({"kept": np.isin(np.arange(path.read_bytes().count(b"\n")) + 1, lines[names == path.name])})
        with pa.ipc.new_file(folder / path.name, mask.schema) as file:
            file.write(mask)


def against_the_floor(corpus: Path, kept: Path) -> None:
    """The three take turns."""
    jobs = [("curate_job.py",), ("pyarrow_job.py",), ("pyarrow_job.py", str(kept))]
    seconds = np.zeros((TURNS, len(jobs)))
    for turn, place in np.ndindex(*seconds.shape):
        with tempfile.TemporaryDirectory() as out:
            seconds[turn, place] = timed(HERE / jobs[place][0], corpus, out, *jobs[place][1:])[0]
    for place, title in enumerate(("pyarrow, writing every row", "pyarrow, writing those kept"), 1):
        least, median, most = np.percentile(seconds[:, 0] / seconds[:, place], [0, 50, 100])
        floor = np.median(seconds[:, place])
        print(f"{title:28} {floor:15.2f} s; curate takes {median:.1f}x that ({least:.1f} to {most:.1f})", flush=True)


def main(corpus: Path, every: int) -> None:
    for title, arguments in (("import curate", ("-c", "import curate")), ("curate --help", ("-m", "curate", "--help"))):
        print(f"{title:28} {statistics.median(timed(*arguments)[0] for _ in range(REPEATS)):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        cold, warm = (timed("-m", "curate", "demo", "--out", f"{folder}/{n}", NUMBA_CACHE_DIR=folder) for n in "ab")
        print(f"{'compiling for the demo':28} {cold[0] - warm[0]:.1f} s")
        timed(HERE / "curate_job.py", corpus, f"{folder}/compile")
        ours = job("curate", "curate_job.py", corpus, REPEATS)
        alike = job("curate, count_first=False", "curate_job.py", corpus, REPEATS, "later-only")
        note_kept_rows(corpus, Path(folder, "compile"), Path(folder, "kept"))
        against_the_floor(corpus, Path(folder, "kept"))
        part = Path(folder, "slice")
        part.mkdir()
        for path in corpus.glob("*.jsonl"):
            (part / path.name).write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[::every]))
        theirs = job("datatrove", "datatrove_job.py", part, 1)
    print(f"curate is {ours / theirs:.0f}x datatrove, and {alike / theirs:.0f}x with count_first=False")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 4)
