"""What a tokenizer does to a text before it merges, if that is a scheme that the kernels know.

There are two: bytes split by regular expressions, as from GPT-2 on, and SentencePiece's characters with `▁` for spaces.
"""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from curate.tokens.automaton import Automaton, Unsupported
from curate.tokens.splitter import DIGIT, Split
from curate_kernels.cpu.byte_pairs import Lead

BAR = "▁"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_NFC = {"type": "NFC"}
_PREPEND = {"type": "Prepend", "prepend": BAR}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": BAR}
_LEADS = {"never": Lead.NONE, "always": Lead.UNSPACED, "first": Lead.FIRST_UNSPACED}


class Scheme(NamedTuple):
    splits: list[Split]
    of_bytes: bool
    lead: Lead = Lead.NONE
    composes: bool = False  # The text is put into NFC.
    replaces: bool = False  # Spaces become bars before the normalised added tokens are looked for.


def scheme_of(backend: Any, vocabulary: Collection[str]) -> Scheme:
    normalizers, steps = _steps(backend.normalizer, "normalizers"), _steps(backend.pre_tokenizer, "pretokenizers")
    if steps and steps[-1]["type"] == "ByteLevel" and not steps[-1]["add_prefix_space"] and normalizers in ([], [_NFC]):
        splits = [*map(_split, steps[:-1]), *[Split(Automaton(_GPT2))] * steps[-1]["use_regex"]]
        return Scheme(splits, of_bytes=True, composes=bool(normalizers))
    if normalizers in ([_REPLACE], [_PREPEND, _REPLACE]) and all(map(_splits_at_a_space, steps)):
        return Scheme([_words(vocabulary)], False, Lead.ALL if _PREPEND in normalizers else Lead.NONE, replaces=True)
    if not normalizers and [(step["type"], step.get("replacement")) for step in steps] == [("Metaspace", BAR)]:
        words = Split(Automaton(" [^ ]*|[^ ]+")) if steps[0]["split"] else _words(vocabulary)
        return Scheme([words], False, _LEADS[steps[0]["prepend_scheme"]])
    raise Unsupported("another normalizer or pre-tokenizer")


def _steps(part: Any, key: str) -> list[dict[str, Any]]:
    """From the library rather than the file, which may use older spellings."""
    if part is None:
        return []
    step = json.loads(part.__getstate__())
    return list(step.get(key, [step]))


def _split(step: dict[str, Any]) -> Split:
    if step["type"] == "Digits":
        return Split(Automaton(DIGIT + "+" * (not step["individual_digits"])))
    keeps_gaps = {("Isolated", False): True, ("Removed", True): False}.get((step.get("behavior"), step.get("invert")))  # type: ignore[arg-type]
    if step["type"] != "Split" or "Regex" not in step["pattern"] or keeps_gaps is None:
        raise Unsupported(step["type"])
    return Split(Automaton(step["pattern"]["Regex"]), keeps_gaps)


def _splits_at_a_space(step: dict[str, Any]) -> bool:
    """Gemma's step, which finds nothing, since the spaces are gone by then."""
    return step["type"] == "Split" and step["pattern"] == {"String": " "} and not step["invert"]


def _words(vocabulary: Collection[str]) -> Split:
    """The text is merged as a whole. It may be cut before a space all the same, where no token could span the cut."""
    joining = {each for token in vocabulary if BAR in token[1:] for each in re.findall(f"([^{BAR}]){BAR}", token)}
    joined = "".join(f"[\\x{{{ord(character):x}}}] +|" for character in sorted(joining))
    return Split(Automaton(f" *(?:{joined}[^ ])+| +"))
