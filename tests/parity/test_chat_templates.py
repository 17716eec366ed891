"""Ids against transformers, and masks against the `_training` twins of the templates that trl ships."""

import copy
import json
import re
from collections import Counter
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest

import curate
from curate import ChatTemplate, InstructionDataFormatter, Ledger, Pipeline, Tokenize, read
from curate.tokens import load_tokenizer
from curate.values import to_batch, to_rows
from two_ways import chats, share_at_once

transformers = pytest.importorskip("transformers")
if (TRL := find_spec("trl")) is None:
    pytest.skip("needs trl, for its templates: pip install --no-deps trl", allow_module_level=True)

SAMPLE = Path(curate.__file__).parent / "sample" / "tokenizer"
FOLDER = Path(TRL.origin).parent / "chat_templates"
# These take content only as a list of parts.
FOR_IMAGES = ("idefics", "llava", "smolvlm")
NAMES = sorted(
    path.stem
    for path in FOLDER.glob("*.jinja")
    if "_training" not in path.stem and not path.stem.startswith(FOR_IMAGES)
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calls(*numbers):
    function = {"name": "weather", "arguments": {"city": "Oslo", "days": 2}}
    return [{"id": f"call0000{number}", "type": "function", "function": function} for number in numbers]


def result(text, number):
    return {"role": "tool", "content": text, "tool_call_id": f"call0000{number}"}


PROPERTIES = {"city": {"type": "string", "description": "Where"}, "days": {"type": "integer", "description": "Span"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecast", "parameters": PARAMETERS}}]
Q1, A1, Q2, A2 = user("Ask1"), assistant("Say1"), user("Ask2 é中"), assistant("Say2 é中")
CHATS = [
    [Q1, A1],
    [{"role": "system", "content": "Ask0"}, Q1, A1, Q2, A2],
    [user(" Ask1 \n"), assistant("\n Say1 \n"), user("Ask2\n"), assistant(" Say2\n\n")],
    [Q1, A1, Q2],
    [Q1, A1, A2, Q2, A1],
    [Q1, assistant("<think>\nHmm1\n</think>\n\nSay1"), Q2, assistant("<think>\nHmm2\n</think>\n\nSay2")],
    [Q1, A1 | {"reasoning_content": "Hmm1"}, Q2, A2 | {"reasoning_content": "Hmm2"}],
    [Q1, assistant("", tool_calls=calls(1)), result("Ask3", 1), A1, Q2, A2],
    [
        Q1,
        assistant("", tool_calls=calls(1, 2)),
        result("Ask3", 1),
        result("", 2),
        A1,
        Q2,
        assistant("", tool_calls=calls(3)),
    ],
]
# Where a template opens a reasoning block for the model, its twin draws the line by hand. Ours is where the text
# leaves the generation prompt. In these families the two differ, by nothing but that block.
OWN_LINE = ("deepseekv4", "gemma4_v10", "laguna", "nemotron_3")
REASONING = re.compile(r"</?think>|<\|channel>thought|Hmm\d|\s")
TAG = re.compile(r"<[|｜][^<>\s'\"]+>|<\w+\|>|</?(?:think|s|start_of_turn|end_of_turn)>|\[/?[A-Z_]{4,}\]")


def tokenized(stage, rows):
    ledger = Ledger("test")
    batch = to_batch([{**row, "_source": "rows", "_line": line} for line, row in enumerate(rows)])
    return {row["_line"]: row for row in to_rows(stage.process(batch, ledger))}, ledger


def applied(tokenizer, messages, tools, source, **options):
    try:
        return tokenizer.apply_chat_template(messages, tools=tools, chat_template=source, **options)
    except Exception:
        return None


def where(tokenizer, ids, mask):
    runs = groupby(zip(ids, mask, strict=True), key=lambda pair: bool(pair[1]))
    return "".join(tokenizer.decode([number for number, _ in run]) for on, run in runs if on)


def compare(name):
    """Checks one template, and counts what could be compared."""
    source, twin = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8"), FOLDER / f"{name}_training.jinja"
    theirs = transformers.AutoTokenizer.from_pretrained(SAMPLE, bos_token="<bos>", eos_token="<eos>")
    theirs.add_tokens(sorted(set(TAG.findall(source))), special_tokens=True)
    rows = [{"messages": chat, "tools": TOOLS if "tool_calls" in chat[1] else None} for chat in CHATS]
    ours, ledger = tokenized(Tokenize(theirs, chat_template=source), rows)
    assert set(ledger.reasons) <= {"template_refused"}
    counts = Counter()
    for line, row in enumerate(rows):
        expected = applied(theirs, row["messages"], row["tools"], source)
        if line not in ours:  # We also refuse what the template would render with a call or a result missing.
            assert expected is None or row["tools"]
            continue
        ids, mask = ours[line]["input_ids"], ours[line]["loss_mask"]
        learnt = where(theirs, ids, mask)
        assert "Ask" not in learnt
        assert learnt.count("Say") == theirs.decode(ids).count("Say")
        counts["masks"] += 1
        # For DeepSeek's older templates we spell calls as they need, where transformers would lose them.
        if expected is None or (row["tools"] and "Oslo" not in theirs.decode(expected["input_ids"])):
            continue
        assert ids == expected["input_ids"]
        counts["ids"] += 1
        training = twin.read_text(encoding="utf-8") if twin.exists() else None
        oracle = training and applied(
            theirs, row["messages"], row["tools"], training, return_assistant_tokens_mask=True
        )
        if not oracle or oracle["input_ids"] != ids:
            continue
        differing = [a != bool(b) for a, b in zip(mask, oracle["assistant_masks"], strict=True)]
        allowed = REASONING if name.startswith(OWN_LINE) else re.compile("(?!)")
        assert not allowed.sub("", where(theirs, ids, differing))
        counts["near twin" if any(differing) else "equal to twin"] += 1
    return counts


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * bool(re.search(r"_v\d+$", name))) for name in NAMES]
)
def test_trl_templates(name):
    assert compare(name)["ids"] >= 3


@pytest.mark.parametrize("name", [name for name in NAMES if not re.search(r"_v\d+$", name)])
def test_an_assistant_that_speaks_first_learns_the_same_as_one_that_answers(name):
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    theirs = transformers.AutoTokenizer.from_pretrained(SAMPLE, bos_token="<bos>", eos_token="<eos>")
    theirs.add_tokens(sorted(set(TAG.findall(source))), special_tokens=True)
    chats = [[Q1, A1, Q2, A2], [A1, Q2, A2], [CHATS[1][0], A1, Q2, A2]]
    ours, _ = tokenized(Tokenize(theirs, chat_template=source), [{"messages": chat} for chat in chats])
    learnt = {line: where(theirs, row["input_ids"], row["loss_mask"]) for line, row in ours.items()}
    for line in (1, 2):
        expected = applied(theirs, chats[line], None, source)
        if expected is None or "Say1" not in theirs.decode(expected["input_ids"]):
            assert line not in ours
        else:
            assert ours[line]["input_ids"] == expected["input_ids"]
            assert REASONING.sub("", learnt[line]) == REASONING.sub("", learnt[0])


@pytest.mark.parametrize("name", ["llama3", "qwen2_5", "gemma", "phi3", "mistral"])
def test_the_twins_are_really_consulted(name):
    assert compare(name)["equal to twin"] >= 3


@pytest.mark.parametrize(
    ("family", "name"),
    [("llama-3", "llama3"), ("gemma", "gemma"), ("phi", "phi3"), ("mistral", "mistral"), ("chatml", "qwen2")],
)
def test_families_write_what_the_models_templates_write(family, name):
    ours = ChatTemplate.for_model(family)
    theirs = transformers.AutoTokenizer.from_pretrained(SAMPLE, **ours.tokens)
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    opening = [] if family == "gemma" else CHATS[1][:1]
    for chat, prompt in (([Q1, A1], False), (CHATS[2], False), (CHATS[3], True)):
        expected = applied(theirs, opening + chat, None, source, tokenize=False, add_generation_prompt=prompt)
        assert ours.render(opening + chat, add_generation_prompt=prompt) == expected


def with_parsed_arguments(messages):
    messages = copy.deepcopy(messages)
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages


@pytest.mark.parametrize(
    ("file", "template"),
    [
        ("instruct/dolly_shard_2.json.gz", None),
        ("chat/sharegpt_glaive_toolcall_zh.json", "qwen3"),
        ("chat/openai_legacy_function_call.jsonl", "llama3_1"),
        ("preference/dpo_en_demo.json.gz", None),
    ],
)
def test_real_rows_get_the_ids_of_transformers(data, hub_model, file, template):
    theirs = transformers.AutoTokenizer.from_pretrained(hub_model())
    source = template and (FOLDER / f"{template}.jinja").read_text(encoding="utf-8")
    stages = [InstructionDataFormatter(), Tokenize(hub_model(), chat_template=source)]
    rows = [row for batch in Pipeline(read(data / file), stages).stream() for row in to_rows(batch)]
    assert len(rows) >= 100
    for row in rows:
        if "messages" in row:
            expected = applied(theirs, with_parsed_arguments(row["messages"]), row.get("tools"), source)
            assert row["input_ids"] == expected["input_ids"]
        for side in {"chosen", "rejected"} & set(row):
            expected = applied(theirs, row["prompt"] + row[side], None, source)
            assert row["prompt_ids"] + row[f"{side}_ids"] == expected["input_ids"]


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2", "google-t5/t5-small"])
def test_documents_and_masks_with_other_tokenizers(hub_model, name):
    theirs, ours = transformers.AutoTokenizer.from_pretrained(hub_model(name)), load_tokenizer(name)
    assert ours.facts()["vocabulary_sha256"] == load_tokenizer(theirs).facts()["vocabulary_sha256"]
    texts = ["In 2024,  it rose 12345%.\n\nNaïve 中文", " x"]
    for text, row in zip(texts, Tokenize(ours)([{"text": text} for text in texts]), strict=True):
        assert row["input_ids"] == [*theirs(text, add_special_tokens=False)["input_ids"], theirs.eos_token_id]
    (row,) = Tokenize(ours, chat_template="mistral")([{"messages": [Q1, assistant("One"), Q2, assistant("Two")]}])
    learnt = where(theirs, row["input_ids"], row["loss_mask"])
    assert learnt.replace(" ", "") == f"One{theirs.eos_token}Two{theirs.eos_token}"


@pytest.mark.slow
def test_rows_done_at_once_equal_those_done_one_by_one():
    shares = {}
    for name in NAMES:
        source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
        tokenizer = transformers.AutoTokenizer.from_pretrained(SAMPLE, bos_token="<bos>", eos_token="<eos>")
        tokenizer.add_tokens(sorted(set(TAG.findall(source))), special_tokens=True)
        shares[name] = share_at_once(Tokenize(tokenizer, chat_template=source), chats(120))
    # The rows are full of odd cases, and some templates look into every content.
    assert all(shares[name] > 0.5 for name in ("llama3_2", "qwen3", "gemma3", "phi4", "deepseekv3", "smollm2"))
    assert sum(share > 0.3 for share in shares.values()) > 0.8 * len(shares)
