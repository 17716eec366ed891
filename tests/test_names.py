"""Each of our names in docs/names.md exists. They are the code in all columns of its tables but the first."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

import curate
import curate_train

PAGE = Path(__file__).parents[1] / "docs/names.md"
CLIS = {"curate": "curate.cli", "curate-train": "curate_train.cli"}


def exported(name):
    return getattr(curate, name, None) or getattr(curate_train, name, None)


def unknown_in(cell):
    """A word in lower case that is not exported must be an argument of something before it in the cell."""
    arguments = set()
    for code in re.findall(r"`([^`]+)`", cell):
        program, _, command = code.partition(" ")
        if program in CLIS:
            exists = command in importlib.import_module(CLIS[program]).main.commands
        else:
            name, member, named = re.fullmatch(r"(\w+)(?:\.(\w+))?(?:\((.*)\))?", code).groups()
            found = exported(name) if member is None else getattr(exported(name), member, None)
            own = inspect.signature(found).parameters.keys() if callable(found) else set()
            exists = code in arguments or (found is not None and own >= set(re.findall(r"\w+", named or "")))
            arguments |= own
        if not exists:
            yield code


def test_each_of_our_names_exists():
    rows = [line.split("|", 2)[2] for line in PAGE.read_text().splitlines() if line.startswith("| ")]
    assert len(rows) > 100 and [code for row in rows for code in unknown_in(row)] == []


@pytest.mark.parametrize("code", ["Lora", "LoraConfig(rank)", "PeftModel.output", "r", "curate-train tune"])
def test_a_wrong_name_would_be_found(code):
    assert list(unknown_in(f"`Pipeline`, `{code}`")) == [code]
