"""Finds the few places in a text where a number, an address or a key may stand, for slower code to judge."""

import string
from typing import NamedTuple

import numpy as np

from curate_kernels.cpu.compiled import I64, U8, Out, i64, inline, kernel, u64
from curate_kernels.cpu.text import PADDING, Text, decode, find

NUMBER, ACCOUNT, COLONS, TOKEN, AT, ARMOUR = range(6)
SHORTEST_TOKEN, FEWEST_DIGITS = 16, 7

_DIGIT, _UPPER, _LETTER, _IN_TOKEN, _GAP, _IN_IPV6, _FOLDS = (1 << bit for bit in range(7))
_ALNUM = _DIGIT | _LETTER


def _classes() -> U8:
    table = np.zeros(256, np.uint8)
    for flag, members in (
        (_DIGIT, string.digits),
        (_UPPER, string.ascii_uppercase),
        (_LETTER, string.ascii_letters),
        (_IN_TOKEN, string.ascii_letters + string.digits + "_-+/=."),
        (_GAP, " -.()/"),
        (_IN_IPV6, string.hexdigits + ":."),
        (_FOLDS, "\\%&\xc2\xd9\xdb\xe0\xe2\xe3\xef"),  # The last are first bytes of the characters in `_plain`.
    ):
        table[list(members.encode("latin-1"))] |= flag
    return table


_CLASSES = _classes()


@inline
def _is(data: U8, position: int, flags: int) -> bool:
    return bool(_CLASSES[data[u64(position)]] & flags != 0)


@inline
def _plain(point: int) -> int:
    if point == 0xA0 or point == 0x202F or point == 0x3000 or 0x2002 <= point <= 0x200A or 0xD800 <= point <= 0xDFFF:
        return 32
    if 0x2010 <= point <= 0x2013 or point == 0x2212:
        return 45
    if 0xFF01 <= point <= 0xFF5E:
        return point - 0xFEE0
    for zero in (0x660, 0x6F0, 0x966):
        if zero <= point <= zero + 9:
            return 48 + point - zero
    return point


@inline
def _hex(data: U8, start: int, count: int, stop: int) -> int:
    value = 0
    for position in range(start, start + count):
        byte = i64(data[position])
        if position >= stop or not (48 <= byte <= 57 or 97 <= byte | 32 <= 102):
            return -1
        value = value * 16 + (byte & 15) + 9 * (byte >> 6)
    return value


@inline
def _entity(data: U8, start: int, stop: int) -> tuple[int, int]:
    """`&#64;`, `&#x40;` or `&nbsp;`, with which web pages hide addresses and hold numbers together."""
    if start + 6 <= stop and data[start + 1] == 110 and data[start + 2] == 98 and data[start + 3] == 115:
        if data[start + 4] == 112 and data[start + 5] == 59:
            return 32, start + 6
        return -1, start + 1
    if start + 4 > stop or data[start + 1] != 35:
        return -1, start + 1
    base = 16 if data[start + 2] | 32 == 120 else 10
    point, end = 0, start + 2 + i64(base == 16)
    while end < stop and end < start + 10:
        digit = _hex(data, end, 1, stop)
        if digit < 0 or digit >= base:
            break
        point, end = point * base + digit, end + 1
    if end == stop or data[end] != 59 or point < 32 or point > 0xFFFF:
        return -1, start + 1
    return _plain(point), end + 1


@inline
def _spelt(data: U8, start: int, stop: int) -> tuple[int, int]:
    """The character that the bytes here stand for, or -1 if they stand for themselves, and where they end."""
    if data[start] == 37:
        point = _hex(data, start + 1, 2, stop)
        return (point, start + 3) if 32 <= point < 127 and not _CLASSES[point] & _ALNUM else (-1, start + 1)
    if data[start] == 38:
        return _entity(data, start, stop)
    if data[start] != 92:
        point, size = decode(data, start)
        return (-1 if _plain(point) == point else _plain(point)), min(start + size, stop)
    end = start
    while end < stop and data[end] == 92:  # JSON inside JSON doubles them.
        end += 1
    letter = data[end] if end < stop else 0
    if letter == 110 or letter == 114:
        return 10, end + 1
    if letter == 116 or letter == 47:
        return (9 if letter == 116 else 47), end + 1
    point = _hex(data, end + 1, 4, stop) if letter == 117 else -1
    return (-1, end) if point < 0 else (_plain(point), end + 5)


@kernel
def _fold(data: U8, offsets: I64, out: Out[U8], bounds: Out[I64], new: Out[I64], old: Out[I64]) -> int:
    at, count = 0, 1
    new[0] = old[0] = bounds[0] = 0
    for row in range(len(offsets) - 1):
        position, stop = offsets[row], offsets[row + 1]
        while position < stop:
            if not _is(data, position, _FOLDS):
                out[u64(at)] = data[u64(position)]
                at, position = at + 1, position + 1
                continue
            point, end = _spelt(data, position, stop)
            if point < 0:
                for index in range(end - position):
                    out[at + index] = data[position + index]
                at += end - position
            else:
                more = i64(point >= 0x80) + i64(point >= 0x800)
                out[at] = point >> 6 * more | (0 if more == 0 else 0xC0 if more == 1 else 0xE0)
                for index in range(more):
                    out[at + more - index] = 0x80 | point >> 6 * index & 63
                at += more + 1
                new[count], old[count] = at, end
                count += 1
            position = end
        bounds[row + 1] = at
    return count


class Folded(NamedTuple):
    """Text in its plainest spelling. After each change, position `new[i]` in it was `old[i]`."""

    text: Text
    new: I64
    old: I64

    def original(self, positions: I64) -> I64:
        last = np.searchsorted(self.new, positions, "right") - 1
        return positions + self.old[last] - self.new[last]


def fold(text: Text) -> Folded:
    """Undoes escapes of JSON, URLs and HTML, and makes ASCII of other spaces, hyphens, digits and full-width forms."""
    data, offsets = np.empty(text.size + PADDING, np.uint8), np.empty(text.rows + 1, np.int64)
    new, old = np.empty((2, text.size // 2 + 1), np.int64)
    count = _fold(text.data, text.offsets, data, offsets, new, old)
    data[offsets[-1] : offsets[-1] + PADDING] = 0
    return Folded(Text(data[: offsets[-1] + PADDING], offsets), new[:count], old[:count])


@inline
def _number(data: U8, start: int, stop: int) -> tuple[int, bool]:
    """Digits with gaps of up to three signs: enough for a phone number, or with the dots of an IPv4 address."""
    end, position, digits, dots = start, start, 0, 0
    while position < stop and position - end <= 3 and _is(data, position, _DIGIT | _GAP):
        if _is(data, position, _DIGIT):
            digits += 1
            dots += position == end + 1 and data[end] == 46
            end = position + 1
        position += 1
    return end, digits >= FEWEST_DIGITS or dots >= 3


@inline
def _colons(data: U8, inside: int, first: int, stop: int) -> tuple[int, int, bool]:
    start = inside
    while start > first and _is(data, start - 1, _IN_IPV6):
        start -= 1
    end, colons = start, 0
    while end < stop and _is(data, end, _IN_IPV6):
        if data[end] == 58:
            colons += 6 if end > start and data[end - 1] == 58 else 1
        end += 1
    return start, end, colons >= 6


@inline
def _token(data: U8, start: int, stop: int) -> tuple[int, bool]:
    """Long words, names in code and paths seldom have digits, many capitals, or twenty letters in a row."""
    end, capitals, letters, odd = start, 0, 0, False
    while end < stop and _is(data, end, _IN_TOKEN):
        capitals += _is(data, end, _UPPER)
        letters = letters + 1 if _is(data, end, _LETTER) else 0
        odd |= letters >= 20 or _is(data, end, _DIGIT)
        end += 1
    return end, odd or capitals >= 8


@inline
def _opens_account(data: U8, digit: int, first: int, stop: int) -> bool:
    """Two letters and two digits begin a word, with room for the shortest IBAN."""
    if digit - 2 < first or digit + 13 > stop or (digit - 2 > first and _is(data, digit - 3, _ALNUM)):
        return False
    return _is(data, digit - 2, _LETTER) and _is(data, digit - 1, _LETTER) and _is(data, digit + 1, _DIGIT)


@inline
def _note(found: Out[I64], count: int, family: int, start: int, stop: int) -> int:
    if 3 * count < len(found):
        found[3 * count], found[3 * count + 1], found[3 * count + 2] = family, start, stop
    return count + 1


@kernel
def _scan(data: U8, offsets: I64, found: Out[I64]) -> int:
    count = 0
    for row in range(len(offsets) - 1):
        first, stop = offsets[row], offsets[row + 1]
        run, number_end, colons_end = 0, first, first
        for position in range(first, stop):
            run = (run + 1) * i64(_is(data, position, _IN_TOKEN))
            if run == SHORTEST_TOKEN:
                end, likely = _token(data, position + 1 - run, stop)
                if likely:
                    count = _note(found, count, TOKEN, position + 1 - run, end)
            if not _is(data, position, _DIGIT):
                continue
            if position >= number_end:
                number_end, likely = _number(data, position, stop)
                if likely:
                    count = _note(found, count, NUMBER, position, number_end)
                if _opens_account(data, position, first, stop):
                    count = _note(found, count, ACCOUNT, position - 2, position + 2)
            if position >= colons_end:
                start, colons_end, likely = _colons(data, position, first, stop)
                if likely:
                    count = _note(found, count, COLONS, start, colons_end)
    return count


def candidates(text: Text) -> I64:
    """A line for each: row, family, and start and stop within the row. Rows ascend."""
    found = np.empty((text.size // 64 + 16, 3), np.int64)
    while (count := _scan(text.data, text.offsets, found.reshape(-1))) > len(found):
        found = np.empty((count, 3), np.int64)
    parts = [found[:count]]
    for family, needle in ((AT, "@"), (ARMOUR, "-----BEGIN ")):
        starts = find(text, needle)
        parts.append(np.column_stack([np.full(len(starts), family), starts, starts + len(needle)]))
    found = np.concatenate(parts)
    found = found[np.argsort(found[:, 1], kind="stable")]
    rows = np.searchsorted(text.offsets, found[:, 1], "right") - 1
    return np.column_stack([rows, found[:, 0], found[:, 1:] - text.offsets[rows, None]])
