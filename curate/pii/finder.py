"""Runs the detectors on the places that the kernel points out, and settles what they find."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from curate.buffers import string_parts
from curate.pii import accounts, addresses, keys
from curate.pii.context import UNSURE, Hit, Passage, digits_of
from curate.pii.phones import Phones
from curate_kernels.cpu import identifiers
from curate_kernels.cpu.compiled import I64, Bools
from curate_kernels.cpu.identifiers import candidates, fold
from curate_kernels.cpu.text import Text, padded

# From texts to the names in each: start and stop in characters, and "person" or "place".
Names = Callable[[list[str]], list[list[tuple[int, int, str]]]]
# For each string that has any, its hits: in order, apart, and with positions in bytes.
Found = dict[int, list[Hit]]

_NUMBERED = ("phone", "card", "ssn")
_ASKED = re.compile(
    rb"(?i)\byour (?:\w+ ){0,2}?(?:(?P<ssn>ssn|social security)|(?P<card>card number)"
    rb"|(?P<phone>(?:(?:tele|cell)?phone|mobile|cell|contact) number))"
)
_LONGEST_ANSWER = 64
# Keys and these labels give a row its structure, which a model's mistake must not change.
_NO_NAMES = (None, "role", "type", "tool_call_id")
_INLINE_FILE = re.compile(r"data:[\w/+.-]+;base64,[\w+/=]*\Z")
# A name that ran over one of these would break the JSON that it stands in.
_NAME_PART = re.compile(r'\w(?:[^"\\\n]*[\w.])?')


class Strings(NamedTuple):
    """Strings without nulls, each with its row and its label. The label None marks a key of an object."""

    texts: pa.Array
    rows: I64
    label_numbers: I64
    labels: Sequence[str | None]

    @classmethod
    def alone(cls, texts: pa.Array) -> "Strings":
        return cls(texts, np.arange(len(texts)), np.zeros(len(texts), np.int64), [""])

    def label(self, index: int) -> str | None:
        return self.labels[int(self.label_numbers[index])]


def may_hold_values(texts: pa.Array) -> Bools:
    """False for the strings in which no pattern can match."""
    return np.bincount(candidates(fold(padded(*string_parts(texts))).text)[:, 0], minlength=len(texts)) > 0


class Finder:
    def __init__(self, types: Sequence[str], regions: Sequence[str], names: Names | None = None) -> None:
        self.types, self.names, self._phones = frozenset(types), names, Phones(regions)
        detectors: dict[int, tuple[Callable[[Passage, int, int], Iterable[Hit]], set[str]]] = {
            identifiers.NUMBER: (self._numbers, {"ip", *_NUMBERED}),
            identifiers.ACCOUNT: (accounts.ibans, {"iban"}),
            identifiers.COLONS: (addresses.ipv6, {"ip"}),
            identifiers.TOKEN: (keys.tokens, {"api_key"}),
            identifiers.AT: (addresses.emails, {"email", "api_key"}),
            identifiers.ARMOUR: (keys.private_keys, {"api_key"}),
        }
        self._detectors = {family: detect for family, (detect, gives) in detectors.items() if gives & self.types}

    def find(self, strings: Strings, *, unsure: bool = False) -> Found:
        """With `unsure`, also the numbers that another string of their row could have given away."""
        folded = fold(padded(*string_parts(strings.texts)))
        found = self._patterns(folded.text, strings)
        _settle_answers(found, strings, folded.text)
        _spread_numbers(found, strings, folded.text)
        if self.names:
            for index, hit in self._named(self.names, folded.text, strings):
                found[index].append(hit)
        wanted = self.types | {UNSURE} if unsure and self.types.intersection(_NUMBERED) else self.types
        settled = {}
        for index in sorted(found):
            hits = [hit for hit in found[index] if hit.type in wanted]
            if unsure and "ip" in self.types:
                hits += addresses.dotted_numbers(_bytes(folded.text, index))
            if hits := _apart(hits):
                base = folded.text.offsets[index]
                places = folded.original(np.array([(0, 0), *(hit[:2] for hit in hits)]) + base)
                spans = (places[1:] - places[0]).tolist()
                settled[index] = [Hit(a, b, hit.type, hit.identity) for (a, b), hit in zip(spans, hits, strict=True)]
        return settled

    def _patterns(self, text: Text, strings: Strings) -> Found:
        found: Found = defaultdict(list)
        current, passage = -1, Passage(b"", "")
        for index, family, start, stop in candidates(text).tolist():
            if detect := self._detectors.get(family):
                if index != current:
                    current, passage = index, Passage(_bytes(text, index), strings.label(index) or "")
                found[index] += detect(passage, start, stop)
        return found

    def _numbers(self, passage: Passage, start: int, stop: int) -> list[Hit]:
        run = passage.text[start:stop]
        digits = len(digits_of(run))
        found = list(addresses.ipv4(passage, start, stop)) if run.count(b".") >= 3 else []
        if digits >= 12:
            found += accounts.cards(passage, start, stop)
        if digits >= 9:
            found += accounts.ssns(passage, start, stop)
        if digits >= identifiers.FEWEST_DIGITS:
            taken = {hit.start for hit in found}
            found += [hit for hit in self._phones(passage, start, stop) if hit.start not in taken]
        return found

    def _named(self, names: Names, text: Text, strings: Strings) -> Iterator[tuple[int, Hit]]:
        """The model sees a name in one sentence and misses it in the next, so each is sought all over its row."""
        texts = {i: _bytes(text, i).decode() for i in range(text.rows) if strings.label(i) not in _NO_NAMES}
        texts = {index: words for index, words in texts.items() if not _INLINE_FILE.match(words)}
        distinct = list(dict.fromkeys(texts.values()))
        entities = dict(zip(distinct, names(distinct), strict=True))
        known: dict[int, dict[str, str]] = defaultdict(dict)
        spans: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for index, words in texts.items():
            row = known[int(strings.rows[index])]
            for start, stop, kind in entities[words]:
                for part in _NAME_PART.finditer(words, start, stop) if kind in self.types else ():
                    row[part[0]] = min(kind, row.get(part[0], kind))
                    spans[index].append(part.span())
        for index, words in texts.items():
            row = known[int(strings.rows[index])]
            if sought := [re.escape(name) for name in sorted(row, key=len, reverse=True) if len(name) > 2]:
                spans[index] += [m.span() for m in re.finditer(rf"(?<!\w)(?:{'|'.join(sought)})(?!\w)", words)]
            position = at = 0
            for start, stop in sorted(set(spans[index])):
                at, position, name = at + len(words[position:start].encode()), start, words[start:stop]
                yield index, Hit(at, at + len(name.encode()), row[name], name.casefold().encode())


def _bytes(text: Text, index: int) -> bytes:
    return text.data[text.offsets[index] : text.offsets[index + 1]].tobytes()


def _settle_answers(found: Found, strings: Strings, text: Text) -> None:
    """A short turn that holds a number is taken to answer another of its row that asks for "your phone number"."""
    turns = [i for i in found if strings.label(i) in ("content", "value") and len(_bytes(text, i)) <= _LONGEST_ANSWER]
    turns = [index for index in turns if any(hit.type == UNSURE for hit in found[index])]
    asked: dict[int, set[str | None]] = defaultdict(set)
    for index in np.flatnonzero(np.isin(strings.rows, strings.rows[turns])).tolist() if turns else ():
        asked[strings.rows[index]].update(match.lastgroup for match in _ASKED.finditer(_bytes(text, index)))
    for index in turns:
        for place, hit in enumerate(found[index]):
            if hit.type != UNSURE or accounts.SOMETHING_ELSE.search(Passage(_bytes(text, index), "").before(hit.start)):
                continue
            size = len(hit.identity)
            fits = {"ssn": size == 9, "card": size >= 12 and accounts.passes_luhn(hit.identity), "phone": size <= 15}
            kind = next((kind for kind in fits if fits[kind] and kind in asked[strings.rows[index]]), UNSURE)
            found[index][place] = hit._replace(type=kind, identity=hit.identity.lstrip(b"0" * (kind == "phone")))


def _spread_numbers(found: Found, strings: Strings, text: Text) -> None:
    """A number that is personal in one place of a row is so in all, as when it comes back in a tool call."""
    known: dict[tuple[int, bytes], Hit] = {}
    for index, hits in found.items():
        for hit in hits:
            if hit.type in _NUMBERED:
                base, row = int(text.offsets[index]), int(strings.rows[index])
                written = digits_of(text.data[base + hit.start : base + hit.stop].tobytes())
                for digits in (written.lstrip(b"0"), hit.identity.lstrip(b"0")):
                    # The least, since the order of a row's strings differs between a struct and JSON.
                    known[row, digits] = min(hit, known.get((row, digits), hit), key=lambda known: known[2:])
    for index, hits in found.items() if known else ():
        for place, hit in enumerate(hits):
            same = hit.type == UNSURE and known.get((int(strings.rows[index]), hit.identity.lstrip(b"0")))
            if same and strings.label(index) is not None:
                hits[place] = hit._replace(type=same.type, identity=same.identity)


def _apart(hits: Iterable[Hit]) -> list[Hit]:
    """Of hits that overlap, the first and longest grows to cover the others, so that no part of a value is left."""
    kept: list[Hit] = []
    for hit in sorted(hits, key=lambda hit: (hit.start, -hit.stop, hit.type == UNSURE)):
        if not kept or hit.start >= kept[-1].stop:
            kept.append(hit)
        elif hit.stop > kept[-1].stop:
            kept[-1] = kept[-1]._replace(stop=hit.stop)
    return kept
