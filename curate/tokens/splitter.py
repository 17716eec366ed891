"""Runs a tokenizer's splitting steps in a kernel.

Which characters are letters, digits and so on is asked of the tokenizers library, a block of them at a time as they
turn up. So the two agree whatever version of Unicode it was built with.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from curate.tokens.automaton import Automaton, Unsupported
from curate_kernels.cpu.pieces import BLOCK_BITS, cut_matches, mark_blocks

# The atom for the `Digits` step, which has its own idea of a digit.
DIGIT = r"\p{Digits}"
_POINTS = 0x110000


class Split(NamedTuple):
    automaton: Automaton
    keeps_gaps: bool = True  # Text between the matches.


class Splitter:
    """For one thread."""

    def __init__(self, steps: Sequence[Split]) -> None:
        self._steps = steps
        self._probes = {atom: _probe(atom) for step in steps for atom in step.automaton.atoms}
        self._symbols = np.zeros(_POINTS, np.uint8)
        self._known = np.zeros(_POINTS >> BLOCK_BITS, bool)
        self._numbers: dict[frozenset[str], int] = {}
        self._moves: list[NDArray[np.uint16]] = []
        self._width = 0

    def cut(self, data: NDArray[np.uint8], cuts: NDArray[np.uint8], wholes: NDArray[np.int32]) -> None:
        seen = np.zeros_like(self._known)
        seen[0] = True
        mark_blocks(data, seen)
        for block in np.flatnonzero(seen & ~self._known).tolist():
            self._learn(block)
        if self._width != len(self._numbers) + 1:
            self._moves = [step.automaton.moves([frozenset(), *self._numbers]) for step in self._steps]
            self._width = len(self._numbers) + 1
        for step, moves in zip(self._steps, self._moves, strict=True):
            cut_matches(data, self._symbols, moves, self._width, step.keeps_gaps, cuts, wholes)

    def _learn(self, block: int) -> None:
        text = "".join(map(chr, range(block << BLOCK_BITS, (block + 1) << BLOCK_BITS)))
        matched = {atom: _matched(atom, probe, text) for atom, probe in self._probes.items()}
        for character in text:
            atoms = frozenset(atom for atom, characters in matched.items() if character in characters)
            if (number := self._numbers.setdefault(atoms, len(self._numbers) + 1)) > 255:
                raise Unsupported("too many kinds of character")
            self._symbols[ord(character)] = number
        self._known[block] = True


def _probe(atom: str) -> Any:
    from tokenizers import Regex, pre_tokenizers

    if atom == DIGIT:
        return pre_tokenizers.Digits(individual_digits=True)
    return pre_tokenizers.Split(Regex(atom), "removed")


def _matched(atom: str, probe: Any, text: str) -> set[str]:
    if atom == DIGIT:  # Of a doubled character, only a digit is cut in two.
        return {piece for piece, _ in probe.pre_tokenize_str("".join(2 * each for each in text)) if len(piece) == 1}
    return set(text).difference(*(piece for piece, _ in probe.pre_tokenize_str(text)))
