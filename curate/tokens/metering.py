"""Rewrites a template so that every loop, and everything that makes a value, answers to its `Budget`."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from jinja2 import TemplateSyntaxError, nodes, pass_context
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from curate.tokens.budget import ESTIMATED, Budget

BUDGET = "the budget"  # Not a name that a template can write.
# These only pick from what they are given.
_FREE = frozenset({"length", "count", "first", "last", "default", "d"})


def through(name: str, first: nodes.Expr, *others: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(first, name, list(others), [], None, None, lineno=first.lineno)


class Meter(NodeTransformer):
    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        parts = [self.visit(part) for part in node.nodes]
        return nodes.Output([through("_text", *parts)] if parts else [], lineno=node.lineno)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return through("_text", *map(self.visit, node.nodes))

    def visit_Add(self, node: nodes.Expr) -> nodes.Node:
        terms = []
        while isinstance(node, nodes.Add):  # One call for the whole chain.
            terms.append(node.right)
            node = node.left
        return through("_sum", *map(self.visit, [node, *reversed(terms)]))

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        always_prints = any(isinstance(step, nodes.Output) and step.nodes for step in node.body)
        if not always_prints or node.find(nodes.Continue):  # Printing looks at the clock anyway.
            tick = through("_made", nodes.Const("", lineno=node.lineno))
            node.body.insert(0, nodes.ExprStmt(tick, lineno=node.lineno))
        node.test = node.test and through("_made", node.test)  # type: ignore[arg-type]
        return node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        return through("_sliced", node) if isinstance(node.arg, nodes.Slice) else node

    def _literal(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        return through("_made", node) if getattr(node, "ctx", "load") == "load" else node

    visit_List = visit_Tuple = visit_Dict = visit_Sub = _literal

    def visit_ScopedEvalContextModifier(self, node: nodes.Node) -> nodes.Node:
        raise TemplateSyntaxError("a chat template cannot use autoescape", node.lineno)


@pass_context
def _text(context: Context, *parts: Any) -> str:
    budget: Budget = context.parent[BUDGET]
    if len(parts) == 1 and type(parts[0]) is str:
        budget.spend(len(parts[0]))
        return parts[0]
    texts, size = [], 0
    for part in parts:
        texts.append(text := part if type(part) is str else budget.made(str(part)))
        size += len(text)
    budget.spend(size)
    return "".join(texts)


@pass_context
def _sum(context: Context, *terms: Any) -> Any:
    budget: Budget = context.parent[BUDGET]
    size = 0
    for term in terms:
        if type(term) is not str:
            budget.allow(sum(map(budget.size, terms)))
            return budget.made(reduce(operator.add, terms))
        size += len(term)
    budget.spend(size)
    return "".join(terms)


@pass_context
def _made(context: Context, value: Any) -> Any:
    return context.parent[BUDGET].made(value)


@pass_context
def _sliced(context: Context, value: Any) -> Any:
    """A slice is no larger than the whole, so only the copy is paid for."""
    context.parent[BUDGET].spend(len(value) * (1 if isinstance(value, str) else 8))
    return value


def metered_filters(filters: dict[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    """Filters that take the context are also never run at compile time, where there is no budget."""
    wrapped = {name: function if name in _FREE else _metered(name, function) for name, function in filters.items()}
    return wrapped | {"_text": _text, "_sum": _sum, "_made": _made, "_sliced": _sliced}


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    wants = getattr(getattr(function, "jinja_pass_arg", None), "name", None)

    @pass_context
    def run(context: Context, subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget: Budget = context.parent[BUDGET]
        if name in ("join", "sum"):
            subject = budget.made(list(subject))
            # Adding lists copies the total for each item.
            each = max(map(budget.size, [*args, *kwargs.values(), ""]))
            copies = name == "sum" and any(isinstance(item, list | tuple) for item in (*args, *kwargs.values()))
            budget.allow(len(subject) * (each + copies * budget.size(subject) // 256))
        elif name in ESTIMATED and (args or kwargs):
            budget.before_call(name, subject, [*args, *(kwargs[key] for key in sorted(kwargs, key="old".__ne__))])
        if wants is None:
            return budget.made(function(subject, *args, **kwargs))
        given = {"context": context, "eval_context": context.eval_ctx, "environment": context.environment}[wants]
        return budget.made(function(given, subject, *args, **kwargs))

    return run
