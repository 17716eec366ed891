"""A tokenizer with what a pipeline must know about it, whether it came by name, from a folder or ready loaded."""

import hashlib
import json
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from curate.buffers import to_arrow
from curate.errors import InputError, SettingError
from curate.tokens.config import apply_config, named_tokens, read_config, template_source
from curate.tokens.encoder import Encoder, Ids
from curate.tokens.files import ModelFiles
from curate.tokens.quoting import Twin

_USUAL_NAMES = {
    "bos_token": ("<s>", "<bos>", "<|begin_of_text|>"),
    "eos_token": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>"),
    "pad_token": ("<pad>", "[PAD]"),
}


def load_tokenizer(spec: Any) -> "Tokenizer":
    """From a hub name, a folder, a tokenizer.json, or a loaded tokenizer of the transformers or tokenizers library."""
    if isinstance(spec, Tokenizer):
        return spec
    if isinstance(spec, str | os.PathLike):
        return _from_files(spec)
    backend = getattr(spec, "backend_tokenizer", spec)
    if not hasattr(backend, "to_str"):
        raise SettingError(
            "A tokenizer must be a hub name, a folder, a `tokenizers.Tokenizer` (not yet compiled) or a transformers "
            f"tokenizer that is backed by one, not {type(spec).__name__}."
        )
    parsed = json.loads(backend.to_str())
    if backend is spec:
        return Tokenizer("the given tokenizer", parsed, _usual_tokens(parsed), None)
    tokens = {role: token for role, token in spec.special_tokens_map.items() if isinstance(token, str)}
    return Tokenizer(spec.name_or_path or "the given tokenizer", parsed, tokens, template_source(spec.chat_template))


def _from_files(name: str | os.PathLike[str]) -> "Tokenizer":
    path = Path(name).expanduser()
    alone = path.is_file()
    files = ModelFiles(path.parent if alone else name)
    spec = files.json(path.name if alone else "tokenizer.json")
    if not isinstance(spec.get("model"), dict) or "vocab" not in spec["model"]:
        if inner := sorted(str(found.parent) for found in path.glob("*/tokenizer.json")):
            raise InputError(f"{name}: found no tokenizer.json. Did you mean {' or '.join(inner[:3])}?")
        raise InputError(
            f"{name}: found no tokenizer.json with a model in it. If the tokenizer has only other files, convert it: "
            "`transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)`."
        )
    config = {} if alone else read_config(files)
    apply_config(spec, config)
    usual = {role: token for role, token in _usual_tokens(spec).items() if role not in config}
    tokens = named_tokens(config, spec)
    source = template_source(config.get("chat_template"))
    return Tokenizer(os.fspath(name), spec, tokens if "eos_token" in tokens else usual | tokens, source)


def _usual_tokens(spec: Mapping[str, Any]) -> dict[str, str]:
    """For a tokenizer that comes with no settings: the roles that exactly one of its special tokens is known for."""
    special = {token["content"] for token in spec.get("added_tokens") or () if token.get("special")}
    found = {role: special.intersection(names) for role, names in _USUAL_NAMES.items()}
    return {role: names.pop() for role, names in found.items() if len(names) == 1}


class Tokenizer:
    """Pickles as its settings, and builds the rest on first use."""

    def __init__(self, name: str, spec: Mapping[str, Any], tokens: dict[str, str], chat_template: str | None) -> None:
        self.name, self.tokens, self.chat_template = name, tokens, chat_template
        # A file may have truncation, padding or dropout switched on. None may touch training data unasked.
        model = {**spec["model"], "dropout": None} if spec["model"].get("dropout") else spec["model"]
        added = spec.get("added_tokens") or []
        self._spec = {**spec, "model": model, "added_tokens": added, "truncation": None, "padding": None}
        self._twins: dict[frozenset[str], Twin] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.name, self._json, self.tokens, self.chat_template)

    def __repr__(self) -> str:
        return f"Tokenizer({self.name!r})"

    @cached_property
    def _json(self) -> str:
        return json.dumps(self._spec)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self._spec, self.name)

    @cached_property
    def added(self) -> frozenset[str]:
        return frozenset(token["content"] for token in self._spec["added_tokens"])

    @cached_property
    def special(self) -> frozenset[str]:
        flagged = {token["content"] for token in self._spec["added_tokens"] if token["special"] or token.get("control")}
        return self.added & (flagged | set(self.tokens.values()))

    def id_of(self, role: str) -> int | None:
        """The id of `"eos_token"`, `"pad_token"` or the like."""
        number: int | None = self.encoder.backend.token_to_id(self.tokens[role]) if role in self.tokens else None
        return number

    @cached_property
    def wrapping(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer itself puts before and after a text."""
        bare, whole = (self.encoder.backend.encode("a", add_special_tokens=flag).ids for flag in (False, True))
        start = next(place for place in range(len(whole) + 1) if whole[place : place + len(bare)] == bare)
        return whole[:start], whole[start + len(bare) :]

    def twin(self, controls: frozenset[str]) -> Twin:
        if controls not in self._twins:
            self._twins[controls] = Twin(self.encoder, controls, self.name)
        return self._twins[controls]

    @cached_property
    def _is_special(self) -> NDArray[np.bool_]:
        table = np.zeros(self.encoder.size, bool)
        table[[self.encoder.vocabulary[token] for token in self.special]] = True
        return table

    def encode_plain(self, texts: pa.Array) -> Ids:
        """Nothing is added, and special tokens in the texts stay text. A null has no ids."""
        texts = texts.fill_null("") if texts.null_count else texts
        ids = self.encoder.encode(texts)
        quoting = np.unique(np.searchsorted(ids.offsets, np.flatnonzero(self._is_special[ids.values]), "right") - 1)
        # An unknown character gives a special id too.
        suspects = texts.take(to_arrow(quoting)).to_pylist()
        again = quoting[np.array([any(token in text for token in self.special) for text in suspects], bool)]
        if not len(again):
            return ids
        twin = self.twin(self.special)
        return ids.replaced(again, twin.original(twin.encoder.encode(texts.take(to_arrow(again)))))

    def count(self, texts: pa.Array) -> NDArray[np.int64]:
        """The number of tokens in each plain text, with no special tokens. A null counts 0."""
        return np.diff(self.encode_plain(texts.cast(pa.string())).offsets)

    def facts(self) -> dict[str, Any]:
        """`vocabulary_sha256` hashes `json.dumps(sorted(get_vocab().items()))`, so any library can compare it."""
        return dict(self._facts)

    @cached_property
    def _facts(self) -> dict[str, Any]:
        return {
            "tokenizer_sha256": sha256(self._json + json.dumps(self.tokens, sort_keys=True)),
            "vocabulary_sha256": sha256(json.dumps(sorted(self.encoder.vocabulary.items()))),
            "vocab_size": self.encoder.size,
            **{f"{role}_id": self.id_of(role) for role in ("bos_token", "eos_token", "pad_token")},
        }


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _unpickle(name: str, spec: str, tokens: dict[str, str], chat_template: str | None) -> Tokenizer:
    return Tokenizer(name, json.loads(spec), tokens, chat_template)
