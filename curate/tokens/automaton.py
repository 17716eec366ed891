"""The regular expressions that tokenizers split by, as automata that choose the match that backtracking would.

An atom is a part of a pattern that matches one character. What it matches is not decided here.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ATOM = r"\[(?:\\.|[^\\\[\]])+\]|\\[pP]\{\w+\}|\\[sSdDwWrnt]|\\[^\w<>]|[^\\\[\](){}|?*+^$]"
_PART = re.compile(
    rf"(?P<atom>{_ATOM})|\(\?!(?P<unless>{_ATOM})\)|(?P<group>\(\?:|\((?!\?))"
    # Only these ignore case: other letters can fold in pairs, as "ss" does.
    r"|\(\?i:(?P<endings>'(?:[stmd]|re|ve|ll)(?:\|'(?:[stmd]|re|ve|ll))*)\)",
    re.DOTALL,
)
_REPEAT = re.compile(r"[?*+]|\{(\d)(?:,(\d))?\}")
_COUNTS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_MOST_MOVES = 1 << 15
_MATCH = 0

# ("atom", text), ("unless", text), ("all", parts), ("any", parts) or ("repeat", part, least, most)
_Tree = tuple[Any, ...]


class Unsupported(Exception):
    """Only the tokenizers library can do this."""


def _choice(pattern: str, at: int) -> tuple[_Tree, int]:
    branches: list[list[_Tree]] = [[]]
    while at < len(pattern) and pattern[at] != ")":
        if pattern[at] == "|":
            branches.append([])
            at += 1
            continue
        part, at = _part(pattern, at)
        if repeat := _REPEAT.match(pattern, at):
            counts = _COUNTS.get(repeat[0]) or (int(repeat[1]), int(repeat[2] or repeat[1]))
            if _can_be_empty(part) or counts[0] > (counts[0] if counts[1] is None else counts[1]):
                raise Unsupported(pattern)
            part, at = ("repeat", part, *counts), repeat.end()
        branches[-1].append(part)
    return ("any", [("all", parts) for parts in branches]), at


def _part(pattern: str, at: int) -> tuple[_Tree, int]:
    if not (found := _PART.match(pattern, at)):
        raise Unsupported(pattern)
    if found["group"]:
        part, at = _choice(pattern, found.end())
        return part, at + 1
    if found["endings"]:
        words = [[("atom", f"(?i:{letter})") for letter in word] for word in found["endings"].split("|")]
        return ("any", [("all", word) for word in words]), found.end()
    return (found.lastgroup, found["atom"] or found["unless"]), found.end()


def _can_be_empty(tree: _Tree) -> bool:
    kind, inner, *counts = tree
    if kind in ("all", "any"):
        return (all if kind == "all" else any)(map(_can_be_empty, inner))
    return bool(kind == "unless" or (kind == "repeat" and counts[0] == 0))


class Automaton:
    def __init__(self, pattern: str) -> None:
        tree, end = _choice(pattern, 0)
        if end != len(pattern) or _can_be_empty(tree):
            raise Unsupported(pattern)
        # A node is a kind, an atom, and the nodes that follow it in order of preference.
        self._nodes: list[tuple[str, str, list[int]]] = [("match", "", [])]
        self._first = self._link(tree, _MATCH)
        self.atoms = {atom for _, atom, _ in self._nodes if atom}

    def _add(self, kind: str, atom: str, *following: int) -> int:
        self._nodes.append((kind, atom, list(following)))
        return len(self._nodes) - 1

    def _link(self, tree: _Tree, after: int) -> int:
        kind, inner, *counts = tree
        if kind in ("atom", "unless"):
            return self._add(kind, inner, after)
        if kind == "any":
            return self._add("fork", "", *(self._link(branch, after) for branch in inner))
        first = after
        if kind == "repeat":
            least, most = counts
            if most is None:
                first = self._add("fork", "", after)
                self._nodes[first][2].insert(0, self._link(inner, first))
            for _ in range((most or least) - least):
                first = self._add("fork", "", self._link(inner, first), after)
            inner = [inner] * least
        for part in reversed(inner):
            first = self._link(part, first)
        return first

    def _move(self, state: tuple[int, ...], atoms: frozenset[str]) -> tuple[tuple[int, ...], bool]:
        """Over a character that these atoms match. A match before it ends the ways that are preferred less."""
        waiting, seen, reached = list(reversed(state)), set(), []
        while waiting and (number := waiting.pop()) != _MATCH:
            kind, atom, following = self._nodes[number]
            if number not in seen and kind == "atom":
                reached += following * (atom in atoms)
            elif number not in seen and atom not in atoms:
                waiting += reversed(following)
            seen.add(number)
        return tuple(dict.fromkeys(reached)), bool(state) and number == _MATCH

    def moves(self, symbols: Sequence[frozenset[str]]) -> NDArray[np.uint16]:
        """The table that `cut_matches` takes. A symbol is given as the atoms that match its characters."""
        states = [(), (self._first,)]
        numbers, table = {state: number for number, state in enumerate(states)}, []
        for state in states:
            for atoms in symbols:
                reached, matched = self._move(state, atoms)
                if numbers.setdefault(reached, len(states)) == len(states):
                    states.append(reached)
                table.append(2 * numbers[reached] * len(symbols) + matched)
            if len(states) * len(symbols) > _MOST_MOVES:
                raise Unsupported("too many states")
        return np.array(table, np.uint16)
