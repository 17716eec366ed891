import io
import json
from collections import Counter
from pathlib import Path
from urllib.parse import unquote_plus

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from tokenizers import Tokenizer
from warcio import WARCWriter

from chat_server import ChatServer, completion
from curate import (
    DomainBlocklistFilter,
    InstructionDataFormatter,
    LanguageFilter,
    MainContentExtractor,
    NGramDecontaminator,
    Pipeline,
    SequencePacker,
    StratifiedSplitter,
    TextDeduplicator,
    TextQualityFilter,
    TextRepairer,
    Tokenize,
    WordBlocklistFilter,
    read,
    sample,
)
from curate.cli import main

GENERATE = Path(__file__).parents[1] / "pipelines" / "generate.py"
FINEWEB = GENERATE.with_name("fineweb.py")
DEFINITIONS = sorted(set(GENERATE.parent.glob("*.py")) - {GENERATE})
# What each label in the sample is there to exercise.
CAUGHT_BY = {
    "malformed": "InstructionDataFormatter",
    "blocked domain": "DomainBlocklistFilter",
    "no content": "MainContentExtractor",
    "other language": "LanguageFilter",
    "junk": "TextQualityFilter",
    "keyword list": "GopherQualityFilter",
    "repetition": "GopherRepetitionFilter",
    "filler": "C4Filter",
    "short lines": "FineWebFilter",
    "exact duplicate": "ExactDeduplicator",
    "near duplicate": "TextDeduplicator",
    "leak": "NGramDecontaminator",
}
# The public files for each definition, and the least share of their rows that it should keep.
PUBLIC = {
    "instruct": (["instruct", "chat"], 0.8),
    "preference": (["preference/dpo_*", "preference/hh_*", "preference/kto_*", "preference/alpaca_*"], 0.9),
    "web": (["web/*.jsonl.gz"], 0.6),
}


def run(definition, out, *flags):
    result = CliRunner().invoke(main, ["run", str(definition), "--out", str(out), *map(str, flags)])
    assert result.exit_code == 0, result.output


def input_rows(paths):
    return {(row["_source"], row["_line"]): row for row in Pipeline(read(paths)).collect().to_pylist()}


def planted(row):
    return row["planted"] if "planted" in row else unquote_plus(row["url"].partition("?planted=")[2])


def outcome(out):
    """The rows written by split, each kept row's split, and the stage that dropped each other row."""
    written = {folder.name: pq.read_table(folder).to_pylist() for folder in (out / "data").iterdir()}
    kept = {}
    for split, rows in written.items():
        for row in rows:
            packed = "seq_lens" in row
            for origin in (
                zip(row["_source"], row["_line"], strict=True) if packed else [(row["_source"], row["_line"])]
            ):
                assert kept.setdefault(origin, split) == split
    dropped = {(row["_source"], row["_line"]): row["stage"] for row in pq.read_table(out / "dropped").to_pylist()}
    assert not kept.keys() & dropped.keys()
    return written, kept, dropped


@pytest.mark.parametrize("definition", DEFINITIONS, ids=lambda path: path.stem)
def test_on_the_sample_exactly_the_planted_rows_are_dropped(definition, tmp_path):
    run(definition, tmp_path)
    rows = input_rows(getattr(sample, definition.stem.upper()))
    _, kept, dropped = outcome(tmp_path)
    assert dropped == {origin: CAUGHT_BY[planted(row)] for origin, row in rows.items() if planted(row)}
    assert kept.keys() == rows.keys() - dropped.keys()


def test_generated_replies_flow_on_into_filtering_and_dedup(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    long = "The tides follow the Moon, whose pull stretches the oceans into two bulges that pass each coast in a day."
    replies = {"Tides?": long, "Why tides?": long, "Ice?": "Yes.", "Sky?": "Air scatters blue light more than it does"}
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in replies))
    with ChatServer(lambda ask: completion(replies[ask.text], finish="length" if "Sky" in ask.text else "stop")) as s:
        run(GENERATE, tmp_path / "out", "--input", tmp_path / "in.jsonl", "--set", f"url={s.url}", "--workers", 1)
    written, _, dropped = outcome(tmp_path / "out")
    stages = {line: stage for (_, line), stage in dropped.items()}
    assert stages == {2: "TextDeduplicator", 3: "TextQualityFilter", 4: "Generate"}
    [row] = written["train"]
    tokenizer = Tokenizer.from_file(str(sample.TOKENIZER / "tokenizer.json"))
    targets = [token for token, is_target in zip(row["input_ids"], row["loss_mask"], strict=True) if is_target]
    assert tokenizer.decode(targets).strip() == long and row["generated_by"] == "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_fineweb_packs_the_articles_without_menus_or_addresses(tmp_path):
    run(FINEWEB, tmp_path, "--workers", 1)
    tokenizer = Tokenizer.from_file(str(sample.TOKENIZER / "tokenizer.json"))
    text = "".join(tokenizer.decode(pack["input_ids"]) for pack in outcome(tmp_path)[0]["train"])
    assert "A compost heap needs two kinds" in text and "map-reading walk, write to" in text
    for unwanted in ("<p>", "Browse the archive", "newsletter", "ada.walker"):
        assert unwanted in sample.FINEWEB.read_text(encoding="utf-8") and unwanted not in text


def test_fineweb_on_real_pages(tmp_path, data):
    crawl = tmp_path / "pages.warc.gz"
    folder = data / "html" / "trafilatura"
    with crawl.open("wb") as file:
        writer = WARCWriter(file)
        for url, page in json.loads((folder / "evaldata.json").read_text(encoding="utf-8")).items():
            payload = io.BytesIO((folder / page["file"]).read_bytes())
            writer.write_record(writer.create_warc_record(url, "resource", payload, warc_content_type="text/html"))
    (tmp_path / "domains").write_text("wordpress.com")
    paths, out = [crawl, data / "html" / "whirlwind.warc.gz"], tmp_path / "out"
    settings = ["--set", "language=de", "--set", f"blocklist={tmp_path / 'domains'}", "--workers", 1]
    run(FINEWEB, out, "--input", paths[0], "--input", paths[1], *settings)
    rows, (_, kept, dropped) = input_rows(paths), outcome(out)
    assert kept.keys() | dropped.keys() == rows.keys() and len(kept) >= 5
    for origin, row in rows.items():
        assert (dropped.get(origin) == "DomainBlocklistFilter") == (".wordpress.com/" in row["url"])
        assert dropped.get(origin) == "LanguageFilter" or "wikipedia.org" not in row["url"]


@pytest.mark.parametrize("definition", [path for path in DEFINITIONS if path != FINEWEB], ids=lambda path: path.stem)
def test_on_public_data_every_row_is_accounted_for(definition, tmp_path, data):
    patterns, least = PUBLIC[definition.stem]
    paths = [data / pattern for pattern in patterns]
    inputs = [word for path in paths for word in ("--input", path)]
    run(definition, tmp_path, *inputs, "--set", f"benchmark={data}/benchmarks/gsm8k_test.jsonl", "--workers", 1)
    written, kept, dropped = outcome(tmp_path)
    rows = input_rows(paths)
    assert kept.keys() | dropped.keys() == rows.keys()
    assert len(kept) >= least * len(rows)
    if definition.stem == "preference":
        prompts = {split: {json.dumps(row["prompt"]) for row in part} for split, part in written.items()}
        assert prompts["validation"] and not prompts["validation"] & prompts["train"]
    else:
        assert sum(len(row["input_ids"]) for row in written["train"]) > 0.99 * 2048 * len(written["train"])


@pytest.mark.slow
def test_dolly_decontaminated_against_gsm8k(tmp_path, data, hub_model):
    from transformers import AutoTokenizer

    gsm8k = data / "benchmarks" / "gsm8k_test.jsonl"
    question = json.loads(gsm8k.read_text().splitlines()[0])["question"]
    leak = tmp_path / "leak.jsonl"
    leak.write_text(json.dumps({"instruction": question, "context": "", "response": "She makes 18 dollars."}))
    paths, out = [data / "instruct" / "dolly_*", leak], tmp_path / "out"
    stages = [
        InstructionDataFormatter(),
        TextQualityFilter(min_tokens=8),
        TextDeduplicator(threshold=0.85, ngram_size=5, num_hashes=128),
        NGramDecontaminator({"gsm8k": read(gsm8k)}, ngram_size=13, overlap_threshold=0.2),
        StratifiedSplitter(by="category", train=0.8, validation=0.1, test=0.1, seed=42),
        Tokenize(hub_model()),
        SequencePacker(max_length=2048),
    ]
    Pipeline(read(paths), stages).run(out, workers=2)

    rows = input_rows(paths)
    written, kept, dropped = outcome(out)
    assert kept.keys() | dropped.keys() == rows.keys() and len(kept) > 0.97 * len(rows)
    assert [origin for origin, stage in dropped.items() if stage == "NGramDecontaminator"] == [(str(leak), 1)]
    assert sum(len(pack["input_ids"]) for pack in written["train"]) >= 0.995 * 2048 * len(written["train"])
    sizes = Counter(rows[origin]["category"] for origin in kept)
    held_out = Counter(rows[origin]["category"] for origin, split in kept.items() if split == "test")
    too_long = Counter(rows[origin]["category"] for origin, stage in dropped.items() if stage == "SequencePacker")
    assert all(abs(held_out[name] - size / 10) <= 1 + too_long[name] for name, size in sizes.items())

    tokenizer = AutoTokenizer.from_pretrained(hub_model())
    for pack in written["validation"]:
        start = 0
        for source, line, length in zip(pack["_source"], pack["_line"], pack["seq_lens"], strict=True):
            row, ids, mask = rows[source, line], pack["input_ids"][start:][:length], pack["loss_mask"][start:][:length]
            request = f"{row['instruction']}\n\n{row['context']}" if row["context"].strip() else row["instruction"]
            turns = [{"role": "user", "content": request}, {"role": "assistant", "content": row["response"]}]
            assert ids == tokenizer.apply_chat_template(turns, return_dict=False)
            targets = tokenizer.decode([token for token, is_target in zip(ids, mask, strict=True) if is_target])
            assert targets.strip() == f"{row['response']}<|im_end|>".strip()
            start += length


def test_the_cleaning_stages_give_the_same_rows_in_processes_and_small_batches():
    stages = [
        DomainBlocklistFilter(files=sample.BLOCKLIST),
        MainContentExtractor(),
        TextRepairer(normalize="NFD"),
        WordBlocklistFilter(["lorem ipsum", "ácido"]),
        LanguageFilter(annotate=True),
    ]
    pipeline = Pipeline(read(sample.FINEWEB, keep_html=True), stages)
    expected = pipeline.collect().to_pylist()
    assert [row for batch in pipeline.stream(workers=2, batch_size=1) for row in batch.to_pylist()] == expected
    assert len(expected) == 10 and {row["language"] for row in expected} == {"en"}
