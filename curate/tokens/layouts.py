"""How a template lays out a usual conversation of some length, so that many can be rendered at once."""

import re
import threading
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from curate.chat.drops import Fatal
from curate.chat.messages import Unusable
from curate.tokens.renderer import Renderer
from curate.tokens.tracing import Slot, Tracer, Untraceable, mark
from curate.tokens.turns import TurnFinder

# Finding a layout takes about ten renderings, which few conversations of a greater length would share.
_MOST_MESSAGES = 128
_MARGINS = ("\n", "\n\n", " ", " \t\r\n\n\n ")
_MOST_MARGINS = 24  # Each costs two renderings.


class Layout(NamedTuple):
    literals: list[str]  # Before, between and after the slots.
    slots: list[Slot]
    edges: list[tuple[int, int]]  # The start and end of each of the assistant's turns: a literal, and a place in it.
    # It holds for contents that have none of `sought`, and that do not open with one of `openings`.
    sought: set[str]
    openings: set[str]
    takes_margins: bool = True  # Also for those with white space at an end.

    def filled(self, contents: list[str]) -> tuple[str, list[int]]:
        values = [contents[slot.message].lstrip(slot.left).rstrip(slot.right) for slot in self.slots]
        parts = [literal + value for literal, value in zip(self.literals, [*values, ""], strict=True)]
        starts = [0, *accumulate(map(len, parts))]
        return "".join(parts), [starts[literal] + place for literal, place in self.edges]


class Layouts:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer, self._finder = renderer, TurnFinder(renderer)
        self._known: dict[tuple[int, bool, bool], Layout | None] = {}
        self._lock, self._most = threading.Lock(), _MOST_MESSAGES

    def get(self, length: int, has_system: bool, prompt: bool) -> Layout | None:
        """None if such conversations must be rendered one by one, which also finds what is wrong with them."""
        with self._lock:
            if (key := (length, has_system, prompt)) not in self._known:
                roles = ["system"] * has_system + ["user", "assistant"] * length
                try:
                    self._known[key] = self._find(roles[:length], prompt) if length <= self._most else None
                except (Unusable, Fatal, Untraceable) as error:
                    self._known[key] = None
                    if isinstance(error, Fatal):  # Each try could use up the template's whole budget.
                        self._most = 0
            return self._known[key]

    @cached_property
    def _tracer(self) -> Tracer:
        return Tracer(self._renderer.source, self._renderer.variables)

    def _rendered(self, roles: list[str], contents: list[str], prompt: bool) -> tuple[str, list[int]]:
        messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
        text, turns = (self._renderer(messages, None, True), {}) if prompt else self._finder.find(messages, None)
        return text, [edge for span in turns.values() for edge in span]

    def _find(self, roles: list[str], prompt: bool) -> Layout | None:
        marks = list(map(mark, range(len(roles))))
        text, edges = self._rendered(roles, marks, prompt)
        literals, slots, sought = self._tracer.trace(roles, prompt)
        starts = [0, *accumulate(len(literal) + 1 for literal in literals)]
        owners = (np.searchsorted(starts, edges, "right") - 1).tolist()
        places = [(literal, edge - starts[literal]) for literal, edge in zip(owners, edges, strict=True)]
        layout = Layout(literals, slots, places, sought | self._finder.own_words, self._finder.ambiguous_openings)

        def holds(margin: str) -> bool:
            contents = [f"{margin}Turn {place}, déjà vu.{margin}" for place in range(len(roles))]
            try:
                return layout.filled(contents) == self._rendered(roles, contents, prompt)
            except Unusable:
                return False

        if layout.filled(marks) != (text, edges) or not holds(""):
            return None
        margins = self._margins(roles, layout)
        return layout._replace(takes_margins=len(margins) <= _MOST_MARGINS and all(map(holds, margins)))

    def _margins(self, roles: list[str], layout: Layout) -> list[str]:
        """With the template's own white space: a content that has the same may be taken for a turn's opening."""
        if not layout.edges:
            return list(_MARGINS)
        own, asked = list(layout.literals), roles[: roles.index("assistant")]
        with suppress(Unusable):
            own.append(self._rendered(asked, list(map(mark, range(len(asked)))), True)[0])
        runs = {run for text in own for run in re.findall(r"\s+", text)}
        return sorted({*_MARGINS, *runs, *"".join(runs)})
