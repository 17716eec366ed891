"""Jinja as chat templates expect it. A template comes from a stranger, so it runs in the sandbox, on a budget."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import MAX_RANGE, ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from curate.tokens.budget import ESTIMATED, Budget, exceeded
from curate.tokens.metering import BUDGET, Meter, metered_filters

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_VALUES = frozenset({"first", "last", "index", "index0"})
# Made for web pages, and either random or slow on long text.
_UNWANTED = ("random", "striptags", "urlize", "wordwrap", "pprint")
_LONGEST_SOURCE = 1 << 19


class _Generation(Extension):
    """Accepts `{% generation %}` blocks. Masks do not rely on them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # It can change after it was measured, so what it holds is never printed.


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget: Budget = context.parent[BUDGET]
        if operator == "%" and type(left) is int:
            return left % right
        budget.before_operator(operator, left, right)
        return budget.made(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget: Budget = context.parent[BUDGET]
        method = getattr(function, "__wrapped__", function)  # Jinja wraps `format`.
        name, owner = getattr(method, "__name__", None), getattr(method, "__self__", None)
        if name == "join" and isinstance(owner, str | bytes) and args:
            args = (budget.made(list(args[0])), *args[1:])
            budget.allow(len(args[0]) * len(owner))
        elif name in ESTIMATED:
            named = [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
            if args or named:
                budget.before_call(name, owner, [*args, *named])
        elif isinstance(function, Macro):  # It can hand its arguments on as one value.
            budget.allow(sum(map(budget.size, args)) + sum(map(budget.size, kwargs.values())))
        return budget.made(super().call(context, function, *args, **kwargs))

    def getattr(self, obj: Any, attribute: str) -> Any:
        # The two commonest look-ups, which the general rule would allow after much more work.
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _LOOP_VALUES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _range(*bounds: int) -> range:
    numbers = range(*bounds)
    if numbers[MAX_RANGE:]:
        exceeded(f"makes a range of over {MAX_RANGE:,} numbers")
    return numbers


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Unlike Jinja's own, it neither sorts keys nor escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def equipped(sandbox: Sandbox) -> Sandbox:
    """With the syntax, filters and functions that transformers gives to templates."""
    sandbox.trim_blocks = sandbox.lstrip_blocks = True
    sandbox.add_extension(_Generation)
    sandbox.add_extension(loopcontrols)
    sandbox.filters = {name: function for name, function in sandbox.filters.items() if name not in _UNWANTED}
    sandbox.filters["tojson"] = _tojson
    sandbox.globals |= {"raise_exception": _raise_exception, "range": _range, "namespace": _Namespace}
    del sandbox.globals["lipsum"]
    return sandbox


@lru_cache(maxsize=32)
def compile_template(source: str) -> Callable[[dict[str, Any]], str]:
    if len(source) > _LONGEST_SOURCE:
        exceeded(f"is over {_LONGEST_SOURCE:,} characters long")
    return on_a_budget(equipped(Sandbox()), source)


def on_a_budget(sandbox: Sandbox, source: str, *rewrites: NodeTransformer) -> Callable[[dict[str, Any]], str]:
    sandbox.filters = metered_filters(sandbox.filters)
    try:
        tree: Any = sandbox.parse(source)
        for rewrite in (*rewrites, Meter()):
            tree = rewrite.visit(tree)
        template: Template = sandbox.from_string(tree.set_environment(sandbox))
    except (RecursionError, SyntaxError, MemoryError, ValueError):  # From Python's own compiler.
        exceeded("nests too deeply, or writes too long a number")
    template.globals = dict(template.globals)  # A chain map, otherwise, and copied for every render.

    def render(variables: dict[str, Any]) -> str:
        try:
            return template.render({**variables, BUDGET: Budget(variables)})
        except RecursionError:
            exceeded("recurses too deeply")

    return render
