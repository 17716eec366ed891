import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import curate
import tiny_models
from curate import sample
from curate.cli import main
from curate.cli.clean import clean
from curate.cli.execution import Execution
from curate.errors import install_hint

REPOSITORY = Path(__file__).parents[1]
BARE = "--filter none --dedup none"
TOKENIZER = f"--tokenizer {shlex.quote(str(sample.TOKENIZER))}"
INSTRUCT, WEB, BENCHMARK = (shlex.quote(str(path)) for path in (sample.INSTRUCT, sample.WEB, sample.BENCHMARK))
FORUM, DOMAINS, WORDS = (shlex.quote(str(path)) for path in (sample.FORUM, sample.BLOCKLIST, sample.BLOCKED_WORDS))
NEED_EXTRAS = {"MainContentExtractor", "ToxicityFilter", "SemanticDeduplicator", "SemanticDecontaminator"}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def cli(command, status=0):
    result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def manifest(out="out"):
    return json.loads(Path(out, "manifest.json").read_text())


def rows(out="out"):
    return [row for part in sorted(Path(out).glob("data/*/*.parquet")) for row in pq.read_table(part).to_pylist()]


def test_help_loads_nothing_heavy():
    for command in [], ["clean"], ["run"], ["demo"]:
        arguments = [sys.executable, "-X", "importtime", "-m", "curate", *command, "--help"]
        result = subprocess.run(arguments, capture_output=True, text=True, check=True)
        loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert "click" in loaded and result.stdout.startswith("Usage: curate")
        assert not loaded & {"pyarrow", "numba", "numpy", "polars", "tokenizers", "torch"}


def test_the_demo_uses_every_core_stage_of_clean_and_prints_commands_that_do_the_same():
    printed = cli("demo --out out").stdout
    assert "Open out/report.html" in printed and Path("out/report.html").is_file()
    stages = [stage for out in ("out", "out/web", "out/forum", "out/preference") for stage in manifest(out)["stages"]]
    recipe = Path(curate.cli.recipe.__file__).read_text()
    assert {stage["name"] for stage in stages} == {
        name for name in curate.__all__ if re.search(rf'[."]{name}[("]', recipe)
    } - {"Pipeline", "Stage", "read", *NEED_EXTRAS}
    never_drop = {"StratifiedSplitter", "Tokenize", "SequencePacker", "LengthBucketer"}
    never_drop |= {"TextRepairer", "PiiRedactor", "Shuffler"}
    assert {stage["name"] for stage in stages if stage["dropped"]} == {stage["name"] for stage in stages} - never_drop
    assert list(manifest()["counts"]["splits"]) == ["train", "validation", "test"]
    assert all(sum(row["seq_lens"]) == len(row["input_ids"]) <= 512 and any(row["loss_mask"]) for row in rows())

    posts = " ".join(row["text"] for row in rows("out/forum"))
    assert len(rows("out/forum")) == 7 and not any(row.get("planted") for row in rows("out/forum"))
    assert "café" in posts and "[EMAIL]" in posts and "[PHONE]" in posts and "Sent from" not in posts

    command = [line for line in printed.splitlines() if line.startswith("curate clean")][-1]
    command = command.replace('"$SAMPLE"', shlex.quote(str(sample.WEB.parent))).replace("--out out", "--out again")
    cli(command.removeprefix("curate "))
    assert rows("again") == rows()


@pytest.mark.parametrize(
    ("origin", "hint"),
    [
        ('{"url": "file:///my%20wheels/curate_llm.whl"}', "Run: pip install '/my wheels/curate_llm.whl[ray]'"),
        ('{"url": "file:///clone"}', "In your clone of curate, run: pip install '.[ray]'"),
        ("", "In your clone of curate, run: pip install '.[ray]'"),
    ],
)
def test_a_missing_extra_is_installed_from_where_curate_came(origin, hint):
    (record := Path("curate_llm-0.1.0.dist-info")).mkdir()
    (record / "direct_url.json").write_text(origin)
    sys.path.insert(0, str(Path.cwd()))
    assert install_hint("ray") == hint


def test_an_error_is_one_message_and_status_1():
    Path("bad.jsonl").write_text('{"text": "fine"}\n{"text": \n')
    arguments = [sys.executable, "-m", "curate", "clean", "bad.jsonl", "--out", "out"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (1, "", "Error: bad.jsonl, line 2: JSON ends early.\n")


def test_a_preview_writes_nothing_and_survives_an_ascii_terminal():
    Path("a.txt").write_text("海水\n", encoding="utf-8")
    arguments = [sys.executable, "-m", "curate", *shlex.split(f"clean a.txt --out out --preview 1 {BARE}")]
    result = subprocess.run(arguments, capture_output=True, text=True, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert r"\u6d77\u6c34" in result.stdout and "nothing was written" in result.stdout, result.stderr
    assert not Path("out").exists()


def test_clean_tells_chats_from_documents_and_reuses_its_work():
    cleaning = ["TextQualityFilter", "ExactDeduplicator", "TextDeduplicator"]
    cli(f"clean {INSTRUCT} --out chats")
    assert [stage["name"] for stage in manifest("chats")["stages"]] == ["InstructionDataFormatter", *cleaning]
    Path("pages.jsonl").write_bytes(sample.WEB.read_bytes())
    first = cli("clean pages.jsonl --out out --workers 2").stdout
    assert [stage["name"] for stage in manifest()["stages"]] == cleaning
    assert "18 rows in, 15 kept, 3 dropped" in first and "already done" not in first
    assert "already done" in cli("clean pages.jsonl --out out").stdout
    assert cli("clean pages.jsonl --out out --fresh").stdout == first


def test_a_split_that_was_asked_for_and_has_no_rows_is_pointed_out():
    said = cli(f"clean {WEB} {BARE} --out out --split 0.999,0.001,0").stderr
    assert list(manifest()["counts"]["splits"]) == ["train"]
    assert "No row came to the validation split" in said and "test split" not in said
    assert "No row came" not in cli(f"clean {WEB} {BARE} --out out --split 0.5,0.5,0").stderr


def test_clean_does_not_read_its_own_output():
    Path("z.jsonl").write_bytes(sample.WEB.read_bytes())
    cli("clean . --out out --dedup exact")
    first = rows()
    cli("clean . --out out --dedup exact")
    assert rows() == first and len(first) == 16


# For each flag: the rest of a command, and the flag as added to it.
CHATS, PAGES = f"{INSTRUCT} --filter none --dedup none", f"{WEB} --dedup none"
POSTS = f"{FORUM} {BARE}"
EFFECTS = {
    "format": (f"a.csv {BARE} --no-chat", "--format text"),
    "delimiter": (f"b.csv {BARE} --no-chat", "--delimiter :"),
    "no_quotes": (f"a.csv {BARE}", "--no-quotes"),
    "columns": (f"a.csv {BARE}", "--columns text,other"),
    "header": (f"a.csv {BARE} --columns text,other", "--header"),
    "unit": (f"a.csv {BARE} --format text", "--unit file"),
    "skip_rows": (f"a.csv {BARE} --columns text,other", "--skip-rows 1"),
    "encoding": (f"c.txt {BARE}", "--encoding cp1250"),
    "keep_html": (f"d.html {BARE}", "--keep-html"),
    "chat": (CHATS, "--no-chat"),
    "mapping": (f"a.csv {BARE}", "--map prompt=text --map completion=y"),
    "system_prompt": (CHATS, "--system-prompt 'Be brief.'"),
    "text_column": (f"a.csv --min-words 1 --dedup exact {TOKENIZER}", "--text-column y"),
    "block_domains": (POSTS, f"--block-domains {DOMAINS}"),
    "extract": (f"{shlex.quote(str(sample.FINEWEB))} {BARE}", "--extract"),
    "repair": (POSTS, "--repair"),
    "language": (POSTS, "--language es,de"),
    "block_words": (POSTS, f"--block-words {WORDS}"),
    "boilerplate": (POSTS, "--boilerplate 3"),
    "pii": (f"{POSTS} --pii mask", "--pii drop"),
    "sample_rows": (POSTS, "--sample-rows 3"),
    "sample_tokens": (f"{POSTS} {TOKENIZER}", "--sample-tokens 200"),
    "shuffle": (POSTS, "--shuffle"),
    "filters": (PAGES, "--filter quality --filter c4"),
    "min_words": (PAGES, "--min-words 0"),
    "max_words": (PAGES, "--max-words 90"),
    "remove_html": (PAGES, "--remove-html"),
    "dedup": (WEB, "--dedup exact"),
    "threshold": (WEB, "--threshold 0.99"),
    "decontaminate": (CHATS, f"--decontaminate {BENCHMARK}"),
    "split": (CHATS, "--split 0.5,0.5,0"),
    "stratify_by": (f"{CHATS} --split 0.5,0.5,0", "--stratify-by category"),
    "group_by": (f"{CHATS} --split 0.5,0.5,0", "--group-by category"),
    "seed": (f"{CHATS} --split 0.5,0.5,0", "--seed 0"),
    "tokenizer": (CHATS, TOKENIZER),
    "chat_template": (f"{CHATS} {TOKENIZER}", "--chat-template alpaca"),
    "max_length": (f"{CHATS} {TOKENIZER}", "--max-length 70"),
    "truncate": (f"{CHATS} {TOKENIZER} --pack 70", "--truncate"),
    "pack": (f"{CHATS} {TOKENIZER}", "--pack 512"),
    "buckets": (f"{CHATS} {TOKENIZER}", "--buckets 64,128"),
}


# Without these, their inputs cannot be read at all. Each is tested beside its reader, in tests/io.
NEEDED = {"inputs", "on_error", "sheet", "input_split", "hub_config"}
INDEX_FLAGS = {"against", "save_index", "index_rows"}  # These take two runs, and have their own test.
# These are tested together, in the slow tier.
MODEL_FLAGS = {"toxicity", "toxicity_model", "semantic_dedup", "semantic_decontaminate", "embedding_model"}


@pytest.mark.parametrize(
    "name",
    sorted(
        {p.name for p in clean.params}
        - NEEDED
        - INDEX_FLAGS
        - MODEL_FLAGS
        - {field.name for field in fields(Execution)}
    ),
)
def test_every_flag_changes_the_output(name):
    Path("a.csv").write_text('text,y\nfirst,"same"\nsecond,same\n')
    Path("b.csv").write_text("x,y:z\na,b:c\n")
    Path("c.txt").write_bytes(b"caf\xe8")
    Path("d.html").write_text("<p>One</p>")
    command, flag = EFFECTS[name]
    cli(f"clean {command} --out before")
    cli(f"clean {command} {flag} --out after")
    assert rows("after") and rows("after") != rows("before")


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--filter c4 --min-words 3", 2, "--min-words has no effect"),
        ("--dedup exact --threshold 0.5", 2, "--threshold has no effect"),
        ("--seed 1", 2, "--seed has no effect without --split"),
        ("--toxicity-model m", 2, "--toxicity-model has no effect without --toxicity"),
        ("--toxicity 0", 2, "not in the range"),
        ("--embedding-model m", 2, "--embedding-model has no effect"),
        ("--semantic-decontaminate", 2, "has no effect without --decontaminate"),
        ("--sample-tokens 9", 2, "--sample-tokens has no effect without --tokenizer"),
        (f"{TOKENIZER} --sample-tokens 9 --sample-rows 9", 2, "not both"),
        ("--extract --keep-html", 2, "not both"),
        ("--language english", 1, "The codes are"),
        ("--block-words absent.txt", 1, "absent.txt"),
        ("--pack 512", 2, "--pack has no effect without --tokenizer"),
        (f"{TOKENIZER} --truncate", 2, "--truncate has no effect"),
        (f"{TOKENIZER} --pack 64 --truncate", 1, "continues in the next pack"),
        (f"{TOKENIZER} --chat-template chatml", 1, "--chat-template has no effect on documents"),
        (f"{TOKENIZER} --pack 64 --buckets 8", 2, "not both"),
        ("--no-chat --system-prompt Hi", 2, "are for chats"),
        ("--filter none,c4", 2, "cannot go with other filters"),
        ("--filter gopher", 2, "gopher-quality"),
        ("--split 0.9,0.1", 2, "three shares"),
        ("--split 80,10,10", 1, "from 0 to 1"),
        ("--map question", 2, "OURS=YOURS"),
        ("--out ''", 2, "Say where to write"),
        ("--max-words 5", 1, "--min-words, --max-words"),
        ("--preview 3 --fresh", 2, "no effect"),
        ("--delimiter ';'", 1, "is for csv and tsv files"),
        ("--decontaminate absent.jsonl", 1, "absent.jsonl: no such file"),
        ("--text-column body", 1, "needs a column 'body'"),
    ],
)
def test_flags_that_cannot_be_obeyed_are_refused(flags, status, message):
    assert message in cli(f"clean {WEB} --out out {flags}", status).stderr
    assert not Path("out/manifest.json").exists()


def test_errors_name_the_flag_that_helps():
    Path("a.csv").write_text("Question;a,b;ANSWER\nWhat is the capital of Peru?;1,2;It is the city of Lima.\n")
    assert "On the command line: --delimiter." in cli("clean a.csv --out out", 1).stderr
    assert "--map prompt=question" in cli("clean a.csv --out out --delimiter ';'", 1).stderr
    cli("clean a.csv --out out --delimiter ';' --map prompt=question --map completion=answer")
    assert [turn["content"] for turn in rows()[0]["messages"]] == [
        "What is the capital of Peru?",
        "It is the city of Lima.",
    ]


def test_a_benchmark_table_keeps_its_first_row():
    item = json.loads(sample.BENCHMARK.read_text().splitlines()[0])
    Path("maths.tsv").write_text(f"{item['question']}\t240\n")
    cli(f"clean {CHATS} --decontaminate maths.tsv --out out")
    assert sum(manifest()["stages"][-1]["dropped"].values()) == 1


def test_a_benchmark_folder_may_hold_tables_without_headers():
    item = json.loads(sample.BENCHMARK.read_text().splitlines()[0])
    Path("tests").mkdir()
    Path("tests/maths.tsv").write_text(f"{item['question']}\t240\n")
    Path("tests/other.jsonl").write_text('{"question": "Which of these words is in none of the sample rows?"}')
    cli(f"clean {CHATS} --decontaminate tests --out out")
    assert sum(manifest()["stages"][-1]["dropped"].values()) == 1


def write_rows(name, items):
    Path(name).write_text("".join(json.dumps(item) + "\n" for item in items))


def test_the_replies_of_a_pair_are_not_repeats_of_each_other():
    steps = "\n".join(f"Then fold the {part} corner over." for part in ("first", "second", "third", "fourth"))
    pair = {
        "prompt": "How does one fold a paper boat?",
        "chosen": f"{steps}\nDone.",
        "rejected": f"{steps}\n<b>Stop</b>",
    }
    write_rows("a.jsonl", [pair, {**pair, "chosen": "Fold the paper once more.\n" * 9}])
    cli("clean a.jsonl --out out --remove-html --dedup none")
    assert [row["rejected"][0]["content"] for row in rows()] == [f"{steps}\nStop"]
    assert manifest()["stages"][1]["dropped"] == {"repeated_lines": 1}

    write_rows("a.jsonl", [pair] * 100)
    write_rows("b.jsonl", [{"prompt": pair["prompt"], "completion": steps}])
    cli("clean a.jsonl b.jsonl --out out --dedup none")
    assert len(rows()) == 101


@pytest.mark.parametrize(
    ("extra", "is_chat"),
    [
        ({"conversation": 17}, False),
        ({"conversation": "thread-17"}, False),
        ({"completion": "done"}, False),
        ({"prompt": "Write a page.", "completion": 0.5}, False),
        ({"prompt": "Say a few kind words to me.", "completion": "Here are several."}, True),
        ({"conversation": "\n\nHuman: Say a few kind words to me.\n\nAssistant: Here are several."}, True),
    ],
)
def test_documents_may_have_columns_named_as_in_chats(extra, is_chat):
    write_rows("a.jsonl", [{"text": f"These words make up the whole of page {name}.", **extra} for name in "AB"])
    cli(f"clean a.jsonl --out out --min-words 5 --dedup exact {TOKENIZER}")
    assert ["messages" in row for row in rows()] == ([True] if is_chat else [False, False])
    assert is_chat or rows()[0]["input_ids"] != rows()[1]["input_ids"]


def test_run_takes_a_pipeline_and_swaps_its_input():
    Path("jobs").mkdir()
    Path("jobs/cli_neighbour.py").write_text("def shout(text): return text.upper()")
    Path("jobs/job.py").write_text(
        "from cli_neighbour import shout\nfrom curate import Map, Pipeline, read\n"
        "pipeline = Pipeline(read('a.txt', unit='file'), [Map(lambda row: {'text': shout(row['text'])})])\n"
        "if __name__ == '__main__': raise SystemExit('ran as a script')"
    )
    Path("a.txt").write_text("one\ntwo")
    Path("b.txt").write_text("three\nfour")
    assert "1 kept, 0 dropped" in cli("run jobs/job.py --out out").stdout
    assert [row["text"] for row in rows()] == ["ONE\nTWO"]
    cli("run jobs/job.py --out out --input b.txt --input a.txt")
    assert [row["text"] for row in rows()] == ["THREE\nFOUR", "ONE\nTWO"]


BUILD = """
from pathlib import Path
from curate import Pipeline
def build(inputs, n: int, rate=0.5, on=False, name="", by: str | None = "x", file: Path = Path(), free=None):
    return Pipeline([repr((inputs, n, rate, on, name, by, file, free))])
"""


def test_run_gives_build_values_of_the_types_that_it_declares():
    Path("job.py").write_text(BUILD)
    settings = ["n=3", "rate=1e-2", "on=true", "name=007", "by=None", "file=12", "free=[1,2]"]
    cli("run job.py --out out --input a --input b " + " ".join(f"--set {item}" for item in settings))
    assert rows()[0]["text"] == repr((["a", "b"], 3, 0.01, True, "007", None, Path("12"), [1, 2]))


@pytest.mark.parametrize(
    ("code", "flags", "message"),
    [
        ("x = 1", "", "defines neither"),
        ("pipeline = [1]", "", "must be a curate.Pipeline"),
        ("def build(): pass", "", "build() must return"),
        ("pipeline = 1", "--set a=1", "this file has none"),
        (BUILD, "--set n=1", "Pass --input PATH"),
        (BUILD, "--input a", "Pass --set n=VALUE"),
        (BUILD, "--input a --set n=many", "n must be int, not 'many'"),
        (BUILD, "--input a --set n=1 --set on=no", "on must be bool"),
        (BUILD, "--input a --set n=1 --set n=2", "given twice"),
        (BUILD, "--input a --set m=1", "no parameter 'm'. It has: inputs, n"),
        (BUILD, "--set n", "NAME=VALUE"),
    ],
    ids=lambda value: "build" if value is BUILD else None,
)
def test_run_says_what_is_wrong(code, flags, message):
    Path("job.py").write_text(code)
    assert message in cli(f"run job.py --out out {flags}", 1).stderr


@pytest.mark.slow
def test_the_package_installs_from_a_git_url_and_runs_the_demo(tmp_path, monkeypatch):
    if not (REPOSITORY / ".git").exists():
        pytest.skip("needs a git clone")
    monkeypatch.delenv("PYTHONPATH", raising=False)  # It could put the clone ahead of the installed copy.
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    subprocess.run(["env/bin/pip", "install", "--quiet", f"git+{REPOSITORY.as_uri()}"], check=True)
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "no-models")}
    subprocess.run(["env/bin/curate", "demo", "--out", "out"], check=True, env=offline)
    assert all(Path(row["_source"][0]).is_relative_to(tmp_path.resolve()) for row in rows())
    cli("demo --out here")
    assert [row["input_ids"] for row in rows()] == [row["input_ids"] for row in rows("here")]


@pytest.mark.parametrize("dedup", ["near", "exact"])
def test_next_months_data_against_a_saved_index(dedup):
    write_rows("old.jsonl", [{"text": "The first page."}, {"text": "The second page."}])
    write_rows("new.jsonl", [{"text": "The second page."}, {"text": "The third page."}])
    cli(f"clean old.jsonl --out old --filter none --dedup {dedup} --save-index index --index-rows all")
    cli(f"clean new.jsonl --out out --filter none --dedup {dedup} --against index --memory-limit 1GB --work-dir work")
    assert [row["text"] for row in rows()] == ["The third page."]
    assert json.loads(Path("index/index.json").read_text())["index_rows"] == "all"
    assert list(Path("work").glob("*/task-*")) and not Path("out/.work").exists()


def test_a_column_mapped_to_nothing_is_the_users_own():
    write_rows("a.jsonl", [{"prompt": "Which class?", "completion": "The third.", "label": 3}])
    cli(f"clean a.jsonl --out out {BARE} --map label=")
    assert [(row["label"], len(row["messages"])) for row in rows()] == [(3, 2)]


def test_extraction_takes_pages_from_files_of_any_format():
    page = f"<html><body><nav>Home</nav><article><p>{'Swifts sleep on the wing. ' * 12}</p></article></body></html>"
    Path("a.html").write_text(page)
    write_rows("a.jsonl", [{"body": page}])
    cli(f"clean a.html --out file {BARE} --extract")
    cli(f"clean a.jsonl --out column {BARE} --extract --text-column body")
    assert rows("file")[0]["text"] == rows("column")[0]["body"] == ("Swifts sleep on the wing. " * 12).strip()


def test_rows_are_compared_and_grouped_before_they_are_masked():
    write_rows("a.jsonl", [{"text": f"Write to u{n}@example.org", "by": f"u{n // 2}@example.org"} for n in range(20)])
    cli("clean a.jsonl --out out --filter none --dedup exact --split 0.5,0.5,0 --group-by by --pii mask")
    assert [(row["text"], row["by"]) for row in rows()] == [("Write to [EMAIL]", "[EMAIL]")] * 20
    assert len(manifest()["counts"]["splits"]) == 2
    assert not [path for path in Path("out").rglob("*") if path.is_file() and b"@example.org" in path.read_bytes()]


def test_the_seed_reaches_the_sample_and_the_shuffles():
    def lines(flags):
        cli(f"clean {POSTS} --out out {flags}")
        return [row["_line"] for row in rows()]

    assert lines("--sample-rows 5") != lines("--sample-rows 5 --seed 1")
    assert lines("--shuffle") != lines("--shuffle --seed 1")
    packs = lines(f"{TOKENIZER} --sample-tokens 300 --shuffle --pack 128")
    assert [stage["name"] for stage in manifest()["stages"]][-3:] == ["Shuffler", "SequencePacker", "Shuffler_2"]
    assert len(packs) > 1 and 200 < sum(len(row["input_ids"]) for row in rows()) <= 300


@pytest.mark.slow
def test_the_model_flags(tmp_path, hub_model):
    hub_model("sentence-transformers/all-MiniLM-L6-v2")
    texts = [
        "The ferry to the island leaves the harbour at nine every morning.",
        "Every morning at nine, the island ferry departs from the harbour.",
        "Tom owns 12 apples and hands 5 to his sister. How many apples remain?",
        "Garlic needs a cold spell before it will split into cloves.",
    ]
    write_rows("a.jsonl", [{"body": text} for text in texts])
    write_rows("b.jsonl", [{"question": "Tom has 12 apples and gives his sister 5. How many apples are left?"}])
    command = f"clean a.jsonl --out out {BARE} --text-column body"
    semantic = f"{command} --semantic-dedup 0.85 --decontaminate b.jsonl --semantic-decontaminate"
    cli(semantic)
    assert [row["body"] for row in rows()] == [texts[0], texts[3]]
    assert [sum(stage["dropped"].values()) for stage in manifest()["stages"]] == [0, 1, 1]
    tiny_models.encoder(tmp_path / "encoder")
    write_rows("b.jsonl", [{"question": text} for text in tiny_models.sentences(2, 15)])
    cli(f"{semantic} --embedding-model encoder")
    assert all("model_sha256" in json.dumps(stage) for stage in manifest()["stages"][1:])

    texts = tiny_models.sentences(40)
    write_rows("a.jsonl", [{"body": text} for text in texts])
    kept = curate.ToxicityFilter(tiny_models.classifier(tmp_path / "classifier"), threshold=0.4)(texts)
    cli(f"{command} --toxicity 0.4 --toxicity-model classifier")
    assert [row["body"] for row in rows()] == kept and 0 < len(kept) < 40
