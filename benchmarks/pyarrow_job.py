"""The floor of the filter and dedup job: pyarrow alone reads the JSONL and writes Parquet, a file on each of 2 threads.

Usage: pyarrow_job.py INPUT_DIR OUT_DIR [KEPT]    KEPT has a mask of the rows to write, for each input file
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.json as pj
import pyarrow.parquet as pq


def convert(out: Path, kept: Path | None, path: Path) -> None:
    rows = pj.read_json(path, pj.ReadOptions(use_threads=False))
    if kept is not None:
        rows = rows.filter(pa.ipc.open_file(kept / path.name).read_all()["kept"])
    options = {"compression": "zstd", "compression_level": 1, "use_dictionary": False, "write_statistics": False}
    pq.write_table(rows, out / f"{path.stem}.parquet", **options)


if __name__ == "__main__":
    source, out, *kept = map(Path, sys.argv[1:])
    (out / "data").mkdir()
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(partial(convert, out / "data", next(iter(kept), None)), sorted(source.glob("*.jsonl"))))
