"""What a reader brings to the examples: files, under the names that the manual gives them, and variables.

Each is made when an example first uses it. A name that ends in "/" stands for every path within it.
"""

import gzip
import json
import shutil
from pathlib import Path

import torch

import curate
import curate_train
import tiny_vlms
from curate import InstructionDataFormatter, Pipeline, SequencePacker, StratifiedSplitter, Tokenize, read, sample
from docs import hub
from docs.pages import ROOT


def _lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


CHATS = [row for row in _lines(sample.INSTRUCT / "dolly.jsonl") if "planted" not in row]
DOCUMENTS = [{"score": number, **row} for number, row in enumerate(_lines(sample.WEB))]
GOOD = [row for row in DOCUMENTS if "planted" not in row]
PAIRS = _lines(sample.PREFERENCE)
SUMS = [{"prompt": f"What is {number} + 3?", "answer": str(number + 3)} for number in range(5)]


def write(path, content):
    """Text, bytes, or rows as JSON lines."""
    if isinstance(content, list):
        content = "".join(json.dumps(row) + "\n" for row in content)
    content = content.encode() if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def _file(content):
    return lambda path: write(path, content)


def _folder(files):
    return lambda path: [write(path / name, content) for name, content in files.items()]


def _output(rows, *last):
    def make(path):
        formatting = [] if "text" in rows[0] else [InstructionDataFormatter()]
        stages = [*formatting, StratifiedSplitter(train=0.8, validation=0.2, test=0), Tokenize(hub.CHAT), *last]
        Pipeline(rows, stages).run(path, workers=1, progress=False, summary=False)

    return make


def _lora():
    config = curate_train.LoraConfig(target_modules="all-linear")
    return curate_train.PeftModel(curate_train.load_model(hub.CHAT), config)


def _adapters(path):
    for name in ("legal", "legal-v2", "support"):
        _lora().save_adapters(path / name)


def _reward_adapter(path):
    curate_train.RewardModelTrainer(judge := _lora())
    judge.save_adapters(path)


def _pictures(path):
    write(path / "1.png", tiny_vlms.picture("red"))
    write(path / "rows.jsonl", [{"prompt": "<image>How many dots are there?", "images": ["1.png"], "answer": "3"}] * 2)


_PACKED_DOCUMENTS = _output(GOOD, SequencePacker(max_length=512))
_CRAWL = _folder({"00.warc.gz": sample.FINEWEB.read_bytes()})
_WEB = _folder({"00.jsonl.gz": DOCUMENTS})
FILES = {
    # Raw data.
    "raw/": _folder({"part-1.jsonl.gz": _lines(sample.INSTRUCT / "dolly.jsonl"), "part-2.jsonl": CHATS}),
    "web/": _WEB,
    "crawl/": _CRAWL,
    "s3://bucket/crawl/": lambda path: _CRAWL(path / "2025"),
    "january/": _folder({"a.jsonl": GOOD[:5]}),
    "february/": _folder({"a.jsonl": GOOD[3:]}),
    "train/": _WEB,
    "held_out.jsonl": _file(GOOD[:2]),
    "dolly.jsonl": _file(CHATS),
    "more.jsonl": _file(CHATS[8:]),
    "scored.jsonl": _file([row | {"quality": n % 5, "toxicity": n % 2} for n, row in enumerate(CHATS[:8])]),
    "pairs.jsonl": _file(PAIRS),
    "prompts.jsonl": _file(SUMS),
    "gsm8k_test.jsonl": _file(_lines(sample.BENCHMARK)),
    "domains.txt": _file(sample.BLOCKLIST.read_bytes()),
    "extra.csv": _file("instruction,response\nName a colour.,Red.\n"),
    "questions.tsv": _file("What is 2 + 2?\t4\n"),
    "dots/": _pictures,
    "pipelines/": lambda path: shutil.copytree(ROOT / "pipelines", path),
    # Output folders.
    "out": _output(CHATS, SequencePacker(max_length=512)),
    "out/pairs": _output(PAIRS),
    "out/problems": _output(SUMS),
    "out/domain": _PACKED_DOCUMENTS,
    "out/general": _output(GOOD[::-1], SequencePacker(max_length=256)),
    "s3://bucket/web": _PACKED_DOCUMENTS,
    # Models.
    "adapter": lambda path: _lora().save_adapters(path),
    "adapters/": _adapters,
    "reward-adapter": _reward_adapter,
    "tuned": hub.language_model,
    "path/to/model": hub.language_model,
    "models/quality": hub.bert,
}


def _explained(file, texts, *stages):
    def make(path):
        if not Path(file).exists():
            write(Path(file), [{"text": text} for text in texts])
        Pipeline(read(file), stages).run(path, workers=1, progress=False, summary=False)

    return make


_LONG = "The bridge was closed on Tuesday, and\n" + " ".join(f"word{number}" for number in range(197))
_SHORT = ["No.", "The bridge was closed on Tuesday and will open again in May.", GOOD[0]["text"]]
_TWINS = ["Closed.", "Closed.", _LONG, _LONG + " more", _LONG + " more"]
# Where a page shows what a command prints, it needs inputs of its own.
FILES_BY_PAGE = {
    "explaining.md": {
        "out": _explained("raw/a.jsonl", _TWINS, curate.ExactDeduplicator(), curate.TextDeduplicator()),
        "a": _explained("a.jsonl", _SHORT, curate.TextQualityFilter(min_tokens=5)),
        "b": _explained("a.jsonl", _SHORT, curate.TextQualityFilter(min_tokens=20)),
    }
}


def _loader(reader):
    reader.provide("out")
    return curate_train.Loader("out", batch_size=2)


VARIABLES = {
    "pipeline": lambda _: Pipeline(DOCUMENTS, [curate.TextDeduplicator()]),
    "texts": lambda _: [row["text"] for row in DOCUMENTS],
    "jinja_text": lambda _: "{{ messages[0].content }}",
    "model": lambda _: curate_train.load_model(hub.CHAT, dtype=torch.float32),
    "optimizer": lambda reader: torch.optim.AdamW(reader["model"].parameters()),
    "loader": _loader,
    "batch": lambda reader: next(iter(_loader(reader))),
}
