"""Real pages and conversations, and a copy of them with known amounts of duplicates, junk and benchmark leaks."""

import gzip
import json
import random
import re
import string
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Row = dict[str, Any]
# Of each source: rows to train on, and rows that are set aside. The tokenizer learns from others again.
SIZES = {"web": (280, 80), "dolly": (700, 250), "maths": (150, 0)}
# Longer conversations would not fit a pack, and a few long pages would be most of the corpus.
LONGEST_CHAT, LONGEST_PAGE = 900, 8000
COPIED_SHARE, COPIES, WORDS_FOR_EACH_CHANGE = 0.05, 4, 100
JUNK_OF_EACH_KIND, LEAKED_ITEMS = 24, 100


@dataclass(frozen=True)
class Corpus:
    """Each row of `clean` and `planted` has a `kind`, which no stage reads."""

    clean: list[Row]
    planted: list[Row]
    held_out: list[Row]
    leaked: list[Row]
    never_leaked: list[Row]
    spare: list[Row]


def text_of(row: Row) -> str:
    return row.get("text") or "\n".join(message["content"] for message in row["messages"])


def _chat(request: str, reply: str) -> Row:
    return {"messages": [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]}


def _load(path: Path) -> list[Row]:
    text = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()
    return list(map(json.loads, filter(None, text.split("\n")))) if ".jsonl" in path.name else list(json.loads(text))


def build(data: Path) -> Corpus:
    chance = random.Random(0)

    def mixed(rows: list[Row], longest: int) -> list[Row]:
        rows = [row for row in rows if len(text_of(row)) <= longest]
        return chance.sample(rows, len(rows))

    def problems(name: str) -> list[Row]:
        return mixed([_chat(row["question"], row["answer"]) for row in _load(data / "benchmarks" / name)], LONGEST_CHAT)

    dolly = [
        _chat(f"{row['instruction']}\n\n{row['context']}".strip(), row["response"])
        for row in _load(data / "instruct/dolly_shard_5.json.gz")
    ]
    sources = {
        "web": mixed([{"text": row["text"]} for row in _load(data / "web/c4_first_rows.jsonl.gz")], LONGEST_PAGE),
        "dolly": mixed(dolly, LONGEST_CHAT),
        "maths": problems("gsm8k_train.jsonl.gz"),
    }
    clean, held_out, spare = list[Row](), list[Row](), list[Row]()
    for name, (trained, aside) in SIZES.items():
        clean += [row | {"kind": "clean"} for row in sources[name][:trained]]
        held_out += sources[name][trained : trained + aside]
        spare += sources[name][trained + aside :][: 2 * trained]
    test = problems("gsm8k_test.jsonl")
    leaked, never_leaked = test[:LEAKED_ITEMS], test[LEAKED_ITEMS : 2 * LEAKED_ITEMS]
    words = [word for row in spare for word in text_of(row).split()]
    planted = [*_copies(clean, words, chance), *_junk(words, chance), *_leaks(leaked)]
    return Corpus(clean, planted, held_out, leaked, never_leaked, spare)


def _copies(clean: list[Row], words: list[str], chance: random.Random) -> list[Row]:
    def changed(text: str) -> str:
        parts = re.split(r"(\s+)", text)
        places = range(0, len(parts), 2)
        for place in chance.sample(places, max(1, len(places) // WORDS_FOR_EACH_CHANGE)):
            parts[place] = chance.choice(words)
        return "".join(parts)

    def near(row: Row) -> Row:
        if "text" in row:
            return {"text": changed(row["text"]), "kind": "near copy of a page"}
        request, reply = (message["content"] for message in row["messages"])
        return _chat(request, changed(reply)) | {"kind": "near copy of a conversation"}

    count = round(COPIED_SHARE * len(clean))
    chosen = chance.sample(clean, 2 * count)
    return [*(row | {"kind": "exact copy"} for row in chosen[:count] * COPIES), *map(near, chosen[count:] * COPIES)]


def _junk(words: list[str], chance: random.Random) -> list[Row]:
    def phrase(length: int) -> str:
        return " ".join(chance.choices(words, k=length))

    def noise(alphabet: str, count: int) -> str:
        return " ".join("".join(chance.choices(alphabet, k=chance.randint(2, 12))) for _ in range(count))

    makers: dict[str, Callable[[], Row]] = {
        "repeated keywords": lambda: {"text": " ".join(chance.choices([phrase(3) for _ in range(4)], k=80))},
        "menus": lambda: {"text": "\n".join(chance.choices([f"> {phrase(2)}" for _ in range(15)], k=80))},
        "random characters": lambda: {"text": noise(string.ascii_letters + string.digits, 100)},
        "tables of numbers": lambda: {"text": "\n".join(noise(string.digits, 8) for _ in range(12))},
        "shuffled words": lambda: {"text": phrase(250)},
        "looping replies": lambda: _chat(phrase(10) + "?", "\n".join([phrase(6)] * 15)),
    }
    return [make() | {"kind": f"junk: {name}"} for name, make in makers.items() for _ in range(JUNK_OF_EACH_KIND)]


def _leaks(items: list[Row]) -> list[Row]:
    """Each item twice as a conversation, and twice as a page."""
    chats = [row | {"kind": "leak as a conversation"} for row in items]
    return [*chats, *({"text": text_of(row), "kind": "leak as a page"} for row in items)] * 2
