"""Finds out whether a template treats every message's content alike, by rendering it once under watch.

Each content is one private-use character, a mark. All that could tell one content from another is intercepted. A
template may print a content, trim it, or look for some words in it: the result then holds for every content that is
not blank and lacks those words. If it does anything else with one, nothing is concluded.
"""

import datetime
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, NamedTuple

from jinja2 import Undefined, nodes
from jinja2.runtime import Context, Macro
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from curate.chat.drops import Fatal
from curate.chat.plain import WHITE_SPACE
from curate.tokens.metering import through
from curate.tokens.sandbox import Sandbox, equipped, on_a_budget

_FIRST_MARK = 0xF0000
_MARK = re.compile("([\U000f0000-\U000ffffd])")
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    **{"eq": operator.eq, "ne": operator.ne, "gt": operator.gt, "gteq": operator.ge},
    **{"lt": operator.lt, "lteq": operator.le, "in": lambda a, b: a in b, "notin": lambda a, b: a not in b},
}
_STRIPS = ("strip", "lstrip", "rstrip")
# These give the same for all texts that lack their first argument.
_SEARCHES = ("startswith", "endswith", "split", "rsplit", "replace", "find", "rfind", "count")
# These do not look into the texts that they are given, or only through tests and filters, which are watched.
_ON_LISTS = frozenset(
    {"length", "count", "first", "last", "list", "reverse", "select", "reject", "selectattr", "rejectattr", "map"}
)
_ON_ANYTHING = frozenset(
    {"default", "d", "defined", "undefined", "none", "string", "mapping", "iterable", "sequence", "number", "boolean"}
    | {"true", "false"}
)


class Slot(NamedTuple):
    """A message's content, without these characters at its ends."""

    message: int
    left: str = ""
    right: str = ""


class Trace(NamedTuple):
    literals: list[str]  # Before, between and after the slots.
    slots: list[Slot]
    sought: set[str]


class Untraceable(Exception):
    pass


def mark(message: int) -> str:
    return chr(_FIRST_MARK + message)


def _depends(value: Any) -> bool:
    """Whether a content may be in it."""
    if isinstance(value, str):
        return _MARK.search(value) is not None
    if isinstance(value, list | tuple | dict):
        return any(map(_depends, [*value, *value.values()] if isinstance(value, dict) else value))
    return not isinstance(value, int | float | range | datetime.date | Undefined | None)


def _is_mark(value: Any) -> bool:
    return type(value) is str and _MARK.fullmatch(value) is not None


def _independent(value: Any) -> Any:
    if _depends(value):
        raise Untraceable
    return value


def _unopened(value: Any) -> Any:
    """For what is cut or looped over: a list of contents may be, a content not."""
    return _independent(value) if isinstance(value, str) else value


def _printed(value: Any) -> Any:
    return value if type(value) is str else _independent(value)


def _added(value: Any) -> Any:
    """Text that is marked safe escapes what is added to it."""
    if type(value) not in (str, list, tuple, int, float, bool):
        raise Untraceable
    return value


class _Watch(NodeTransformer):
    """Sends through filters what Jinja does not send through its environment."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        if isinstance(node, nodes.Compare) and len(node.ops) == 1:
            return through("_compared", node.expr, nodes.Const(node.ops[0].op), node.ops[0].expr)
        watched = dict.fromkeys(("dyn_args", "dyn_kwargs", "key"), "_independent")
        if isinstance(node, nodes.Compare):
            watched["expr"] = "_independent"
            for operand in node.ops:
                operand.expr = through("_independent", operand.expr)
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [through("_printed", part) for part in node.nodes]
        elif isinstance(node, nodes.Add):  # A chain stays one, for the meter to flatten.
            watched |= dict.fromkeys(("right",) if isinstance(node.left, nodes.Add) else ("left", "right"), "_added")
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            watched["node"] = "_unopened"
        elif isinstance(node, nodes.For):
            watched["iter"] = "_independent" if isinstance(node.target, nodes.Tuple) else "_unopened"
        elif isinstance(node, nodes.Assign) and isinstance(node.target, nodes.Tuple):
            watched["node"] = "_independent"
        elif isinstance(node, nodes.With | nodes.AssignBlock) and any(
            t.ctx != "load" for t in node.find_all(nodes.Tuple)
        ):
            raise Untraceable
        for field, name in watched.items():
            if isinstance(inner := getattr(node, field, None), nodes.Expr):
                setattr(node, field, through(name, inner))
        return node


class Tracer(Sandbox):
    """Watching costs more than rendering, so it may raise `Fatal` for a template that keeps to its budget."""

    intercepted_binops = frozenset(Sandbox.default_binop_table)

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        super().__init__()
        equipped(self)
        self._variables = variables
        self._slots: list[Slot] = []
        self._sought: set[str] = set()
        self.tests = {name: self._watched(name, test) for name, test in self.tests.items()}
        self.filters = {name: self._watched(name, function) for name, function in self.filters.items()}
        self.filters |= {"trim": self._trimmed, "string": lambda value: str(_printed(value))}
        self.filters |= {"_independent": _independent, "_unopened": _unopened, "_printed": _printed}
        self.filters |= {"_added": _added, "_compared": self._compared}
        self._render = on_a_budget(self, source, _Watch())

    def trace(self, roles: Sequence[str], prompt: bool) -> Trace:
        self._slots, self._sought = list(map(Slot, range(len(roles)))), set()
        messages = [{"role": role, "content": mark(place)} for place, role in enumerate(roles)]
        given = {**self._variables, "messages": messages, "tools": None, "add_generation_prompt": prompt}
        try:
            parts = _MARK.split(self._render(given))
            return Trace(parts[::2], [self._slots[ord(part) - _FIRST_MARK] for part in parts[1::2]], self._sought)
        except Fatal:
            raise
        except Exception as error:
            raise Untraceable from error

    def _watched(self, name: str, function: Any) -> Callable[..., Any]:
        skipped = int(hasattr(function, "jinja_pass_arg"))

        @wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            subject, *others = args[skipped:]
            if name not in _ON_ANYTHING:
                _independent([others, kwargs])
                (_unopened if name in _ON_LISTS else _independent)(subject)
            return function(*args, **kwargs)

        return run

    def _seek(self, words: Any) -> None:
        if type(_independent(words)) is not str:
            raise Untraceable
        self._sought |= {words} - {""}

    def _compared(self, left: Any, how: str, right: Any) -> Any:
        if how in ("in", "notin") and isinstance(right, dict):
            _independent(left)
        elif how in ("in", "notin", "eq", "ne") and _is_mark(right):
            self._seek(left)
        elif how in ("eq", "ne") and _is_mark(left):
            self._seek("" if right is None else right)
        else:
            _independent([left, right])
        return _COMPARISONS[how](left, right)

    def _trimmed(self, value: Any, chars: str | None = None) -> Any:
        return self._stripped(value if isinstance(value, str) else str(_independent(value)), "strip", chars)

    def _stripped(self, text: str, how: str, characters: str | None = None) -> Any:
        text = getattr(text, how)(_independent(characters))
        if how != "rstrip" and _is_mark(text[:1]):
            text = self._without(text[0], "left", characters) + text[1:]
        if how != "lstrip" and _is_mark(text[-1:]):
            text = text[:-1] + self._without(text[-1], "right", characters)
        return text

    def _without(self, sign: str, side: str, characters: str | None) -> str:
        slot = self._slots[ord(sign) - _FIRST_MARK]
        less, more = sorted([set(getattr(slot, side)), set(WHITE_SPACE if characters is None else characters)], key=len)
        if not less <= more <= set(WHITE_SPACE):
            raise Untraceable
        self._slots.append(slot._replace(**{side: "".join(sorted(more))}))  # type: ignore[arg-type]
        return mark(len(self._slots) - 1)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if isinstance(obj, str) and hasattr(obj, attribute) and attribute not in _STRIPS + _SEARCHES:
            _independent(obj)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(obj, str) and isinstance(argument, str):
            return self.getattr(obj, _independent(argument))
        return super().getitem(_unopened(obj), _independent(argument))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _independent([left, right])  # Sums do not come this way.
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        named = [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", None)
        if type(owner) is str and name in _STRIPS and not named:
            return self._stripped(owner, name, *args)
        if _is_mark(owner) and name in _SEARCHES and args and args[0] and len(args) <= 1 + (name == "replace"):
            _independent([args, named])
            self._seek(args[0])
        elif isinstance(owner, dict) and name == "get":
            _independent(args[:1])
        elif not isinstance(function, Macro) and not (isinstance(function, type) and issubclass(function, Namespace)):
            _independent([owner, args, named])
        return super().call(context, function, *args, **kwargs)
