"""The manual's pages, and the examples, commands and links in them."""

import re
import shlex
import tomllib
from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
SHELLS = ("sh", "bash", "console")
# Blocks of these kinds are what a program prints, or a diagram.
PRINTED = ("", "text", "json")


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def file_name(self):
        """A block that opens with a comment such as `# job.py` is that file, for the commands after it."""
        found = re.match(r"# ([\w-]+\.(?:py|yaml))\n", self.text)
        return found and found[1]


@dataclass(frozen=True)
class Command:
    """`shown` is what it prints, in a console block."""

    text: str
    shown: str | None = None

    @property
    def variables(self):
        return dict(word.split("=", 1) for word in self._parts()[0])

    @property
    def words(self):
        return self._parts()[1]

    def _parts(self):
        words = shlex.split(self.text, comments=True)
        start = next((place for place, word in enumerate(words) if not re.match(r"\w+=", word)), len(words))
        return words[:start], words[start:]


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def blocks(page):
    return [Block(page, each.map[0] + 1, each.info, each.content) for each in _tokens(page) if each.type == "fence"]


def commands(block):
    text = re.sub(r" *\\\n *", " ", block.text)
    if block.language == "console":
        return [Command(*part.split("\n", 1)) for part in re.split(r"(?m)^\$ ", text)[1:]]
    lines = text.splitlines() if block.language in SHELLS else []
    return [Command(line) for line in lines if shlex.split(line, comments=True)]


def code_spans(page):
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def links(page):
    tokens = [*_tokens(page), *_inline(page)]
    markup = " ".join(token.content for token in tokens if token.type in ("html_block", "html_inline"))
    named = [token.attrs[key] for token in tokens for key in ("href", "src") if key in token.attrs]
    return named + re.findall(r'(?:href|src)="([^"]*)"', markup)


def anchors(page):
    """As GitHub makes them from the headings."""
    seen, found = Counter(), set()
    for opening, heading in pairwise(_tokens(page)):
        if opening.type == "heading_open":
            name = re.sub(r"[^\w -]", "", "".join(child.content for child in heading.children).lower())
            name = name.replace(" ", "-")
            found.add(f"{name}-{seen[name]}" if seen[name] else name)
            seen[name] += 1
    return found
