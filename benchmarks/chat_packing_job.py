"""The two jobs of chat_packing.py, on 2 cores. Usage: chat_packing_job.py curate|peer INPUT_DIR OUT_DIR"""

import sys
import time
from pathlib import Path
from typing import Any

from training import MODEL

LENGTH = 2048


def with_curate(source: Path, out: Path) -> None:
    from curate import InstructionDataFormatter, Pipeline, SequencePacker, Tokenize, read

    stages = [InstructionDataFormatter(), Tokenize(MODEL), SequencePacker(LENGTH, overflow="truncate")]
    Pipeline(read(source), stages).run(out, workers=2)


def with_peer(source: Path, out: Path) -> None:
    """Templates are applied to whole batches, and no loss mask is made. The clock leaves out imports and saving."""
    from datasets import load_dataset
    from transformers import AutoTokenizer
    from trl.data_utils import pack_dataset

    start = time.perf_counter()
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)

    def encode(batch: dict[str, Any]) -> dict[str, Any]:
        return {"input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)}

    files = sorted(map(str, source.iterdir()))
    rows = load_dataset("json", data_files=files, split="train", cache_dir=str(out / "cache"))
    rows = rows.map(encode, batched=True, num_proc=2, remove_columns=rows.column_names)
    packs = pack_dataset(rows, LENGTH, strategy="bfd", map_kwargs={"num_proc": 2})
    (out / "seconds").write_text(str(time.perf_counter() - start))
    packs.rename_column("seq_lengths", "seq_lens").to_parquet(out / "data/train/packs.parquet")


if __name__ == "__main__":
    {"curate": with_curate, "peer": with_peer}[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
