"""MinHash signatures of texts, which can be exchanged with datasketch."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from curate.buffers import to_arrow
from curate.errors import InputError, SettingError, install_hint
from curate.schema import is_text
from curate.settings import check_number
from curate.text.view import pieces_of, plain_strings
from curate_kernels.cpu.minhash import short_hashes, signatures
from curate_kernels.cpu.shingles import shingles

MAX_HASHES, MAX_NGRAM = 4096, 1000


@dataclass(frozen=True)
class MinHasher:
    """Signatures over word n-grams. Texts are a list of strings, or an Arrow or polars column of them."""

    num_hashes: int = 128
    ngram_size: int = 5
    _: KW_ONLY
    seed: int = 1

    def __post_init__(self) -> None:
        check_number(self, "num_hashes", low=1, high=MAX_HASHES, whole=True)
        check_number(self, "ngram_size", low=1, high=MAX_NGRAM, whole=True)
        check_number(self, "seed", high=2**32 - 1, whole=True)

    def signatures(self, texts: Any) -> NDArray[np.uint32]:
        """One row of `num_hashes` values for each text."""
        found = (shingles(text, self.ngram_size) for chunk in _chunks(texts) for text in pieces_of(chunk))
        return np.concatenate([signatures(h, offsets, self.num_hashes, self.seed) for h, offsets in found])

    def signature(self, text: str) -> NDArray[np.uint32]:
        """The `num_hashes` values of one text."""
        return np.asarray(self.signatures([text])[0])

    def shingle_hashes(self, text: str) -> NDArray[np.uint32]:
        """The distinct 32-bit hashes that a signature is made from. datasketch makes the same signature of them."""
        [piece] = pieces_of(_chunks([text])[0])
        return np.unique(short_hashes(shingles(piece, self.ngram_size)[0]))

    def similarity(self, a: Any, b: Any) -> float:
        """The Jaccard similarity that two signatures estimate."""
        return float(np.mean(self._checked(a) == self._checked(b)))

    def to_datasketch(self, signature: Any) -> Any:
        """A `datasketch.MinHash`, for its indexes. Its `update` takes values of `shingle_hashes`."""
        try:
            from datasketch import MinHash
        except ImportError as error:
            raise SettingError(f"This needs datasketch. {install_hint('datasketch')}") from error
        return MinHash(seed=self.seed, hashvalues=self._checked(signature).copy(), hashfunc=int, scheme="affine32")

    def from_datasketch(self, minhash: Any) -> NDArray[np.uint32]:
        """The signature in a `MinHash` or `LeanMinHash`. It compares with ours only if made from `shingle_hashes`."""
        scheme = getattr(minhash, "scheme", "legacy")
        if (scheme, minhash.seed) != ("affine32", self.seed):
            raise SettingError(
                f"MinHasher needs the scheme 'affine32' and the seed {self.seed}, not {scheme!r} and {minhash.seed}."
            )
        return self._checked(minhash.hashvalues).astype(np.uint32)

    def _checked(self, signature: Any) -> NDArray[Any]:
        values = np.asarray(signature)
        if values.shape != (self.num_hashes,):
            raise SettingError(f"A signature must have {self.num_hashes} values, not the shape {values.shape}.")
        return values


def _chunks(texts: Any) -> list[pa.Array]:
    if isinstance(texts, str):
        raise InputError("Pass a list of texts, or call signature() for one.")
    column = texts.to_arrow() if hasattr(texts, "to_arrow") else texts
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        column = list(column)
        for number, text in enumerate(column, 1):
            if not isinstance(text, str):
                raise InputError(f"Text {number} is a {type(text).__name__}, not a string.")
        return [to_arrow(column[start : start + 1024]) for start in range(0, len(column) or 1, 1024)]
    if not is_text(column.type) or column.null_count:
        raise InputError(f"The texts must be strings without nulls, not {column.type} with {column.null_count} nulls.")
    return list(map(plain_strings, getattr(column, "chunks", [column]))) or [to_arrow([])]
