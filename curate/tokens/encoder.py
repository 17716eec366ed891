"""Texts to ids in bulk, with either API of the tokenizers library. Version 1.0 gives no offsets, so none are used."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from curate.buffers import offsets_of, runs, strings, to_arrow, to_numpy
from curate.errors import InputError
from curate.io.origins import grouped
from curate.tokens.automaton import Unsupported
from curate.tokens.byte_names import BYTE_ALPHABET, BYTE_TOKENS

if TYPE_CHECKING:
    from curate.tokens.compiled import CompiledEncoder

# Before 1.0, the library holds over 100 bytes for each token that it is given at once, and more for each text.
_RUN_CHARACTERS = 1 << 18
_TRIAL = ("It's 12345.6, and THEY'LL say so.\r\n\n", "  def f(x):\n\treturn x_1  + 2 ", " Größe, 中文。", "")


class Ids(NamedTuple):
    """The ids of several texts, end to end."""

    values: NDArray[np.int32]
    offsets: NDArray[np.int64]

    def row(self, number: int) -> NDArray[np.int32]:
        return self.values[self.offsets[number] : self.offsets[number + 1]]

    def cut(self, starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> "Ids":
        """A row for each of these runs of the values."""
        return Ids(to_numpy(runs(to_arrow(self.values), starts, lengths)), offsets_of(lengths))

    def replaced(self, rows: NDArray[np.int64], others: "Ids") -> "Ids":
        starts, lengths = self.offsets[:-1].copy(), np.diff(self.offsets)
        starts[rows], lengths[rows] = len(self.values) + others.offsets[:-1], np.diff(others.offsets)
        return self._replace(values=np.concatenate([self.values, others.values])).cut(starts, lengths)

    @classmethod
    def of(cls, rows: Sequence[NDArray[Any]]) -> "Ids":
        values = np.concatenate([np.zeros(0, np.int32), *rows], dtype=np.int32, casting="same_kind")
        return cls(values, offsets_of(np.fromiter(map(len, rows), np.int64, len(rows))))


class Encoder:
    def __init__(self, spec: Mapping[str, Any], name: str) -> None:
        import tokenizers

        self.spec = spec
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
            self._is_fast = hasattr(loaded, "compile")
            self.backend = loaded.compile() if self._is_fast else loaded
        except Exception as error:
            raise InputError(f"{name}: tokenizers {tokenizers.__version__} cannot load it: {error}") from error

    @cached_property
    def _kernels(self) -> "CompiledEncoder | None":
        """For the library before 1.0, which is slow. They are used only if they agree with it on a trial."""
        if self._is_fast or find_spec("numba") is None:
            return None
        from curate.tokens.compiled import CompiledEncoder

        added = [token["content"] for token in self.spec["added_tokens"][-2:]]
        texts = [*_TRIAL, *(f"{token}{text}{token}{text}" for token in added for text in _TRIAL)]
        try:
            kernels = CompiledEncoder(self.backend, self.spec["model"])
            found = self._completed(to_arrow(texts), *kernels.encode(to_arrow(texts)))
        except Unsupported:
            return None
        expected = self._by_library(texts)
        agree = np.array_equal(found.values, expected.values) and np.array_equal(found.offsets, expected.offsets)
        return kernels if agree else None

    def encode(self, texts: list[str] | pa.Array) -> Ids:
        """No special tokens are added, and those in the texts become their ids."""
        if self._kernels is not None:
            column = to_arrow(texts)
            with suppress(Unsupported):
                return self._completed(column, *self._kernels.encode(column))
        return self._by_library(texts if isinstance(texts, list) else texts.to_pylist())

    def _completed(
        self, texts: pa.Array, values: NDArray[np.int32], offsets: NDArray[np.int64], left: NDArray[np.int64]
    ) -> Ids:
        ids = Ids(values, offsets)
        return ids.replaced(left, self._by_library(texts.take(to_arrow(left)).to_pylist())) if len(left) else ids

    def _by_library(self, texts: list[str]) -> Ids:
        if self._is_fast:
            encodings = self.backend.encode_batch(texts, add_special_tokens=False)
            return Ids.of([np.from_dlpack(encoding.ids_dlpack) for encoding in encodings])
        encode = self.backend.encode_batch_fast
        groups = grouped(texts, lambda text: len(text) + 20, _RUN_CHARACTERS)
        rows = [encoding.ids for group in groups for encoding in encode(group, add_special_tokens=False)]
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return Ids(np.fromiter(chain.from_iterable(rows), np.int32), offsets_of(lengths))

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self.backend.get_vocab(with_added_tokens=True))

    @cached_property
    def size(self) -> int:
        return max(self.vocabulary.values(), default=-1) + 1

    @cached_property
    def is_added(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(self.size), [self.vocabulary[token["content"]] for token in self.spec["added_tokens"]])

    @cached_property
    def spellings(self) -> pa.Array:
        """The bytes that each id most likely stands for. Callers check them against the text."""
        added = {token["content"] for token in self.spec.get("added_tokens") or ()}
        byte_level = "ByteLevel" in str(self.spec.get("pre_tokenizer")) + str(self.spec.get("decoder"))
        spelled = [b""] * self.size
        for token, number in self.vocabulary.items():
            if token in added:
                spelled[number] = token.encode()
            elif byte_level:
                spelled[number] = token.translate(BYTE_ALPHABET).encode("latin-1", "replace")
            else:
                spelled[number] = BYTE_TOKENS.get(token) or token.replace("▁", " ").encode()
        lengths = np.fromiter(map(len, spelled), np.int64, len(spelled))
        return strings(np.frombuffer(b"".join(spelled), np.uint8), offsets_of(lengths))
