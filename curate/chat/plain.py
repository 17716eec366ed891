"""Conversations of the usual sort, as flat arrays: perhaps a system message, then user and assistant in turn."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from curate.buffers import list_parts, offsets_of, to_arrow, to_numpy
from curate.chat.messages import SPEAKERS
from curate.schema import is_list, is_text

Mask = NDArray[np.bool_]
SYSTEM, USER, ASSISTANT = range(3)
ROLES = ["system", "user", "assistant"]
# What `str.strip` removes, so that Arrow and Python agree on what is blank.
WHITE_SPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
_OTHER = -1
_FIELDS = (("role", "content"), ("from", "value"))
_CODES = {spelling: ROLES.index(role) for spelling, role in SPEAKERS.items() if role in ROLES}
del _CODES["function_call"]


def byte_lengths(texts: pa.Array) -> NDArray[np.int32]:
    return to_numpy(pc.binary_length(texts.fill_null("") if texts.null_count else texts))


def is_blank(texts: pa.Array) -> Mask:
    return np.logical_not(byte_lengths(pc.utf8_ltrim(texts, characters=WHITE_SPACE)))


class Turns(NamedTuple):
    """Rows' messages, end to end. A message that is more or less than a speaker and some words has no role."""

    roles: NDArray[np.int64]
    contents: pa.Array
    offsets: NDArray[np.int64]

    @classmethod
    def of(cls, column: pa.Array) -> "Turns | None":
        """None if the column's type rules such messages out."""
        if not is_list(column.type) or not pa.types.is_struct(column.type.value_type):
            return None
        items, offsets = list_parts(column)
        fields = dict(zip(items.type.names, items.flatten(), strict=True))
        names = next((pair for pair in _FIELDS if all(n in fields and is_text(fields[n].type) for n in pair)), None)
        if names is None:
            return None
        speakers, contents = (fields.pop(name).cast(pa.string()) for name in names)
        known = pc.index_in(speakers, value_set=to_arrow(list(_CODES)))
        roles = np.array([*_CODES.values(), _OTHER])[to_numpy(known.fill_null(-1) if known.null_count else known)]
        roles[is_blank(contents)] = _OTHER
        for other in fields.values():
            roles[to_numpy(other.is_valid())] = _OTHER
        return cls(roles, contents, offsets)

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    @property
    def parents(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.offsets) - 1), self.lengths)

    def in_each_row(self, messages: Mask) -> NDArray[np.int64]:
        """How many of these each row has."""
        return np.diff(offsets_of(messages)[self.offsets])

    def are_usual(self) -> Mask:
        firsts = self.offsets[self.parents]
        turn = np.arange(len(self.roles)) - firsts - (self.roles[firsts] == SYSTEM)
        wrong = self.roles != np.where(turn < 0, SYSTEM, USER + turn % 2)
        return np.asarray((self.in_each_row(wrong) == 0) & (self.lengths > 0))

    def where(self, rows: Mask) -> "Turns":
        if rows.all():
            return self
        kept = rows[self.parents]
        return Turns(self.roles[kept], self.contents.filter(to_arrow(kept)), offsets_of(self.lengths[rows]))

    def followed_by(self, other: "Turns") -> "Turns":
        order = np.argsort(np.concatenate([self.parents, other.parents]), kind="stable")
        contents = pa.concat_arrays([self.contents, other.contents]).take(to_arrow(order))
        return Turns(np.concatenate([self.roles, other.roles])[order], contents, self.offsets + other.offsets)
