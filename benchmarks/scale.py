"""Time and memory on inputs of awkward size, each beside an easy one. Needs about 20 GB of disk.

Usage: scale.py CORPUS_DIR SCRATCH_DIR [CASE ...]    CASE is tenfold, short, copies, tiny or single (default: all)
"""

import json
import shutil
import statistics
import string
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import polars as pl
from processes import HERE, timed

LOWER, UPPER = string.ascii_lowercase, string.ascii_uppercase
# Titles and inputs, each with the job of scale_job.py, the workers and the memory limit. The first is the yardstick.
Case = Iterator[tuple[str, Path, list[str]]]


def made(path: Path, write: Callable[[Path], object]) -> Path:
    if not path.exists():
        write(draft := path.with_name(f"draft-{path.name}"))
        draft.rename(path)
    return path


def documents(corpus: Path) -> pl.DataFrame:
    return pl.concat(pl.read_ndjson(path) for path in sorted(corpus.glob("*.jsonl")))


def tenfold(corpus: Path, scratch: Path) -> Case:
    """Ten copies, each with its alphabet shifted: every one has the corpus's twins, and none has another's words."""

    def write(folder: Path) -> None:
        folder.mkdir()
        for path in corpus.glob("*.jsonl"):
            rows = pl.read_ndjson(path)
            for shift in range(10):
                table = str.maketrans(LOWER + UPPER, LOWER[shift:] + LOWER[:shift] + UPPER[shift:] + UPPER[:shift])
                texts = pl.Series("text", [text.translate(table) for text in rows["text"]])
                rows.with_columns(texts).write_ndjson(folder / f"{shift}-{path.name}")

    yield "the corpus", corpus, ["web", "2"]
    yield "ten times the corpus", made(scratch / "tenfold", write), ["web", "2"]
    yield "the same, memory_limit 750MB", scratch / "tenfold", ["web", "2", "750MB"]


def random_texts(rows: int, words: int, seed: int) -> pl.Series:
    random = np.random.default_rng(seed)
    vocabulary = pl.Series(["".join(random.choice(list(LOWER), 5)) for _ in range(50_000)])
    return vocabulary.gather(random.integers(0, 50_000, rows * words)).reshape((rows, words)).arr.join(" ")


def short(corpus: Path, scratch: Path) -> Case:
    """Rows of eight words, of which a tenth repeat a row in another file."""

    def write(folder: Path, files: int) -> None:
        folder.mkdir()
        for number in range(files):
            texts = pl.concat([random_texts(900_000, 8, number), random_texts(100_000, 8, (number + 1) % files)])
            pl.DataFrame({"text": texts, "label": np.arange(10**6) % 7}).write_ndjson(folder / f"{number:02}.jsonl")

    for millions in (2, 20):
        folder = made(scratch / f"short-{millions}", lambda path, files=millions: write(path, files))  # type: ignore[misc]
        yield f"{millions} million short rows", folder, ["all", "2"]


def copies(corpus: Path, scratch: Path) -> Case:
    def write(path: Path) -> None:
        page, others = random_texts(1, 400, 0)[0].split(), random_texts(100_000, 1, 1)
        texts = [" ".join([*page[: n % 400], word, *page[n % 400 + 1 :]]) for n, word in enumerate(others)]
        pl.DataFrame({"text": texts}).write_ndjson(path)

    distinct = made(
        scratch / "distinct.jsonl", lambda p: random_texts(100_000, 400, 2).to_frame("text").write_ndjson(p)
    )
    yield "100,000 distinct pages", distinct, ["web", "2"]
    yield "100,000 near-copies of one", made(scratch / "copies.jsonl", write), ["web", "2"]


def tiny(corpus: Path, scratch: Path) -> Case:
    def write(folder: Path) -> None:
        folder.mkdir()
        for number, line in enumerate(joined.read_bytes().splitlines(keepends=True)):
            (folder / f"{number:05}.jsonl").write_bytes(line)

    joined = made(scratch / "joined.jsonl", lambda path: documents(corpus).head(20_000).write_ndjson(path))
    yield "20,000 documents in one file", joined, ["web", "2"]
    yield "in 20,000 files", made(scratch / "tiny", write), ["web", "2"]


def single(corpus: Path, scratch: Path) -> Case:
    lines = made(scratch / "one.jsonl", lambda path: documents(corpus).write_ndjson(path))
    table = made(scratch / "one.parquet", lambda path: documents(corpus).write_parquet(path, row_group_size=10**6))
    for title, path in (("JSONL file", lines), ("Parquet row group", table)):
        for workers in "12":
            yield f"one {title}, {workers} worker(s)", path, ["web", workers]


def measure(source: Path, out: Path, arguments: list[str]) -> tuple[float, float, dict[str, int], float]:
    runs: list[tuple[float, float]] = []
    while len(runs) < 3 and sum(seconds for seconds, _ in runs) < 150:
        shutil.rmtree(out, ignore_errors=True)
        runs.append(timed(HERE / "scale_job.py", source, out, *arguments))
    counts = json.loads((out / "manifest.json").read_text())["counts"]
    work = sum(path.stat().st_size for path in (out / ".work").rglob("*")) / 1e6
    shutil.rmtree(out)
    return statistics.median(run[0] for run in runs), statistics.median(run[1] for run in runs), counts, work


def main(corpus: Path, scratch: Path, names: list[str]) -> None:
    scratch.mkdir(parents=True, exist_ok=True)
    for case in (tenfold, short, copies, tiny, single):
        first = None
        for title, source, arguments in case(corpus, scratch) if case.__name__ in names or not names else ():
            seconds, peak, counts, work = measure(source, scratch / "out", arguments)
            first = first or (seconds, peak)
            print(
                f"{title:36} {seconds:6.1f} s {seconds / first[0]:5.2f}x {peak:5.0f} MB peak {peak / first[1]:5.2f}x"
                f" {work:6.0f} MB of work {counts['rows_in']:10,} in {counts['rows_kept']:10,} kept",
                flush=True,
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
