"""Byte-pair encoding in kernels, with the ids of the tokenizers library. What they cannot match is left to it."""

import threading
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from curate.buffers import string_parts, to_arrow, to_numpy
from curate.tokens.automaton import Unsupported
from curate.tokens.byte_names import BYTE_ALPHABET, BYTE_TOKENS
from curate.tokens.scheme import BAR, Scheme, scheme_of
from curate.tokens.splitter import Splitter
from curate_kernels.cpu.byte_pairs import AS_BYTES, BytePairs, Memory
from curate_kernels.cpu.pieces import NO_ID, WholeTokens, uncut

_LETTERS = [chr({byte: point for point, byte in BYTE_ALPHABET.items()}.get(byte, byte)) for byte in range(256)]


class CompiledEncoder:
    """Raises `Unsupported` for a tokenizer of another kind."""

    def __init__(self, backend: Any, model: Mapping[str, Any]) -> None:
        affixed = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        if "merges" not in model or affixed or model.get("dropout"):
            raise Unsupported("another model")
        if len(set(model["vocab"].values())) < len(model["vocab"]):  # Merges go by id, and cuts by spelling.
            raise Unsupported("tokens that share an id")
        self._scheme = scheme_of(backend, model["vocab"])
        self._wholes = _added_tokens(backend, self._scheme)
        self._pairs = _byte_pairs(model, self._scheme)
        self._own = threading.local()

    def encode(self, texts: pa.Array) -> tuple[NDArray[np.int32], NDArray[np.int64], NDArray[np.int64]]:
        """The ids, offsets into them, and the rows whose ids are not to be used."""
        if not hasattr(self._own, "memory"):
            self._own.splitter, self._own.memory = Splitter(self._scheme.splits), Memory.empty()
        text, offsets = string_parts(texts)
        data, cuts, wholes = uncut(text, offsets)
        for step in (*self._wholes, self._own.splitter):
            step.cut(data, cuts, wholes)
        ids, bounds = self._pairs.encode(data, offsets, cuts, wholes, self._own.memory)
        left = np.searchsorted(bounds, np.flatnonzero(ids == NO_ID), "right") - 1
        return ids, bounds, np.union1d(left, _not_composed(texts) if self._scheme.composes else left)


def _not_composed(texts: pa.Array) -> NDArray[np.int64]:
    rows = np.flatnonzero(~to_numpy(pc.string_is_ascii(texts)))
    composed = [unicodedata.is_normalized("NFC", text) for text in texts.take(to_arrow(rows)).to_pylist()]
    return np.delete(rows, np.flatnonzero(composed))


def _added_tokens(backend: Any, scheme: Scheme) -> list[WholeTokens]:
    """Those that are looked for in the text as it is, and then those that are looked for once it is normalised."""
    passes: tuple[dict[bytes, int], ...] = ({}, {})
    for number, token in backend.get_added_tokens_decoder().items():
        changes = scheme.replaces or (scheme.composes and not unicodedata.is_normalized("NFC", token.content))
        if token.normalized and changes:
            raise Unsupported("an added token that is normalised")
        depends_on_neighbours = token.lstrip or token.rstrip or token.single_word
        passes[token.normalized][token.content.encode()] = NO_ID if depends_on_neighbours else number
    return [WholeTokens(tokens) for tokens in passes if tokens]


def _byte_pairs(model: Mapping[str, Any], scheme: Scheme) -> BytePairs:
    ids: dict[str, int] = model["vocab"]
    # The library takes any such line for the heading of merges.txt, wherever it stands.
    lines = (pair for pair in model["merges"] if not (isinstance(pair, str) and pair.startswith("#version")))
    pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in lines)
    try:
        merges = np.array([n for left, right in pairs for n in (ids[left], ids[right], ids[left + right])], np.int64)
    except (KeyError, ValueError):
        raise Unsupported("a line of the merges that is not one") from None
    words = {}
    if scheme.of_bytes:
        starts, characters = _LETTERS, np.zeros(0, np.int32)
        if model.get("ignore_merges"):
            letters = set(_LETTERS)
            spelt = (token for token in ids if token and letters.issuperset(token))
            words = {token.translate(BYTE_ALPHABET).encode("latin-1"): ids[token] for token in spelt}
    elif model.get("ignore_merges") or BAR not in ids or _merges_bytes(model["merges"]):
        raise Unsupported("a model that cannot be cut into words")
    else:
        starts = list(BYTE_TOKENS) if model.get("byte_fallback") else [None] * 256  # type: ignore[list-item]
        # A bar in the text would need the cuts that a space gets.
        points = {ord(token): number for token, number in ids.items() if len(token) == 1}
        points |= {ord(" "): ids[BAR], ord(BAR): NO_ID}
        characters = np.full(max(points) + 1, AS_BYTES, np.int32)
        characters[list(points)] = list(points.values())
    byte_ids = np.array([ids.get(token, NO_ID) for token in starts], np.int32)
    return BytePairs(byte_ids, characters, merges.reshape(-1, 3), words, scheme.lead)


def _merges_bytes(merges: list[Any]) -> bool:
    """A token such as `<0x0A>` in a merge could join a space, unseen by the search for where to cut."""
    return any((pair.partition(" ")[0] if isinstance(pair, str) else pair[0])[-6:] in BYTE_TOKENS for pair in merges)
