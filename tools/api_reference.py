"""Writes the API reference from the packages' public names and their docstrings: `make docs`.

Names and defaults come from the live objects. Types come from the source, as their printed form differs between
versions of Python and of the libraries.
"""

import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import docstring_parser

DOCS = Path(__file__).parents[1] / "docs"
PAGES = {"curate": "api.md", "curate_train": "api-train.md"}
WIDTH = 120
# Users set these classes' fields, and only the library calls their methods.
_SETTINGS_ONLY = ("Stage", "PeftConfig", "LoopConfig", "RayExecutor")
# Only the library builds these.
_RESULTS = ("Ledger", "Summary", "TrainingRun", "Restored")


@cache
def public() -> dict[Any, tuple[str, str]]:
    """Each public object's name and page."""
    modules = {page: import_module(package) for package, page in PAGES.items()}
    return {getattr(module, name): (name, page) for page, module in modules.items() for name in module.__all__}


def _is_ours(item: Any) -> bool:
    return getattr(item, "__module__", "").partition(".")[0] in PAGES


@cache
def _source(item: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(item))).body[0]


def docstring(item: Any) -> str:
    """Its own: not a base class's, nor the signature that a dataclass is given in the place of one."""
    return ast.get_docstring(_source(item)) or ""


def _type(annotation: ast.expr | None) -> str:
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        return annotation.value
    return "" if annotation is None else ast.unparse(annotation).replace("'", '"')


def _value(value: Any) -> str:
    if isinstance(value, frozenset | set):
        return f"{{{', '.join(sorted(map(_value, value)))}}}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return f"{type(value).__name__}()"
    shown = repr(value.value if isinstance(value, Enum) else dict(value) if isinstance(value, Mapping) else value)
    shown = getattr(value, "__name__", shown) if callable(value) else shown
    return shown.replace("'", '"') if '"' not in shown else shown


def _signature(name: str, function: Any, returns: bool = True) -> str:
    node, parts, keywords_only = _source(function), [], False
    types = {each.arg: _type(each.annotation) for each in ast.walk(node.args) if isinstance(each, ast.arg)}
    for each in inspect.signature(function).parameters.values():
        if each.name in ("self", "cls"):
            continue
        if each.kind == each.KEYWORD_ONLY and not keywords_only:
            parts.append("*")
        keywords_only |= each.kind in (each.KEYWORD_ONLY, each.VAR_POSITIONAL)
        stars = "*" * (each.kind == each.VAR_POSITIONAL) + "**" * (each.kind == each.VAR_KEYWORD)
        default = "" if each.default is each.empty else f" = {_value(each.default)}"
        parts.append(f"{stars}{each.name}: {types[each.name]}{default}")
    # A context manager's annotation is that of its generator.
    is_context = any(_type(each).endswith("contextmanager") for each in node.decorator_list)
    result = _type(node.returns).replace("Iterator", "ContextManager", is_context)
    return f"{name}({', '.join(parts)})" + (f" -> {result}" if returns and result != "None" else "")


def _block(signature: str) -> str:
    # Lines break only between arguments.
    lines = textwrap.wrap(re.sub(r"(?<!,) ", "\0", signature), WIDTH, subsequent_indent="    ", break_long_words=False)
    return "```text\n" + "\n".join(lines).replace("\0", " ") + "\n```"


def _escaped(text: str) -> str:
    """Outside backticks, a docstring is plain text."""
    parts = re.split(r"(`[^`]*`)", text)
    return "".join(part if part.startswith("`") else re.sub(r"([<*]|(?<=\])\()", r"\\\1", part) for part in parts)


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def _table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    used = [place for place in range(len(header)) if any(row[place] for row in rows)]
    lines = ["| " + " | ".join(_cell(row[place]) for place in used) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(used), *lines[1:]]) if rows else ""


def _parsed(item: Any) -> tuple[str, dict[str, str]]:
    """The prose, and the meaning of each argument."""
    text = docstring(item)
    prose, found, rest = text.partition("\nArgs:\n")
    section, after = re.match(r"(?s)((?:(?: [^\n]*)?(?:\n|$))*)(.*)", rest).groups()  # type: ignore[union-attr]
    arguments = docstring_parser.google.parse(f"Summary.\n{found}{section}").params if found else []
    meanings = {
        name.strip(): _escaped(each.description or "") for each in arguments for name in each.arg_name.split(",")
    }
    return _escaped(f"{prose}\n{after}".strip()), meanings


def _link(item: Any, page: str) -> str:
    name, home = public()[item]
    return f"[`{name}`]({'' if home == page else home}#{name.lower()})"


def _own_classes(kind: type) -> tuple[list[type], type | None]:
    """The class with those of its bases that have no entry, and the nearest base that has one."""
    base = next((each for each in kind.__mro__[1:] if each in public()), None)
    return [each for each in kind.__mro__ if _is_ours(each) and not (base and each in base.__mro__)], base


def _fields(kind: Any, own: list[type]) -> str:
    types: dict[str, str] = {}
    meanings: dict[str, str] = {}
    for each in reversed(own):
        declared = [node for node in _source(each).body if isinstance(node, ast.AnnAssign)]
        types |= {_type(node.target): _type(node.annotation) for node in declared}
        meanings |= _parsed(each)[1]
    rows: list[tuple[str, ...]] = []
    for field in sorted(dataclasses.fields(kind), key=lambda field: bool(field.kw_only)):
        if field.name in types and field.init and not field.name.startswith("_"):
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            shown = "" if default is dataclasses.MISSING else f"`{_value(default)}`"
            rows.append((f"`{field.name}`", f"`{types[field.name]}`", shown, meanings.get(field.name, "")))
    return _table(("Field", "Type", "Default", "Meaning"), rows)


def _constructor(name: str, kind: Any) -> str:
    if not (_is_ours(kind.__init__) and inspect.isfunction(kind.__init__)) or getattr(kind, "_is_protocol", False):
        return ""
    if kind.__init__.__code__.co_filename != "<string>":
        return _block(_signature(name, kind.__init__, returns=False))
    fields = [field for field in dataclasses.fields(kind) if field.init]
    positional = [field.name for field in fields if not field.kw_only]
    others = ["*, ..."] if len(positional) < len(fields) else []
    return _block(f"{name}({', '.join(positional + others)})") if positional else ""


def members(kind: type) -> Iterator[tuple[str, Any, bool]]:
    """The name and the function of each method or property that the class adds, and whether it is a property."""
    own, base = _own_classes(kind)
    if any(each.__name__ in _SETTINGS_ONLY for each in kind.__mro__[1:]) or kind.__name__ in _SETTINGS_ONLY[1:]:
        return
    for name in dict.fromkeys(name for each in own for name in vars(each)):
        member = inspect.getattr_static(kind, name)
        function = next((getattr(member, key) for key in ("fget", "func", "__func__") if hasattr(member, key)), member)
        is_new = not (base and hasattr(base, name))
        is_for_users = name == "__call__" or not name.startswith(("_", "extra_repr"))
        if inspect.isfunction(function) and _is_ours(function) and is_new and is_for_users:
            owner = f"{kind.__name__}." if isinstance(member, classmethod | staticmethod) else ""
            yield owner + name, function, isinstance(member, property | cached_property)


def _member(name: str, function: Any, is_property: bool) -> str:
    head = f"{name}: {_type(_source(function).returns)}" if is_property else _signature(name, function)
    prose, meanings = _parsed(function)
    items = (textwrap.fill(f"- `{key}`: {text}", WIDTH - 2, subsequent_indent="  ") for key, text in meanings.items())
    text = "\n".join([prose, *items]).strip()
    return f"- `{head}`" + ("\\\n" + textwrap.indent(text, "  ") if text else "")


@cache
def _sections() -> dict[str, str]:
    """For a name that is a heading in the manual, a link to that section."""
    pages = (page for page in sorted(DOCS.glob("*.md")) if page.name not in PAGES.values())
    return {
        name: f"[{page.name}]({page.name}#{name.lower()})"
        for page in pages
        for name in re.findall(r"(?m)^##+ `?(\w+)`?$", page.read_text(encoding="utf-8"))
    }


def _entry(name: str, item: Any, page: str) -> Iterator[str]:
    prose, meanings = _parsed(item)
    arguments = _table(("Argument", "Meaning"), [(f"`{key}`", meaning) for key, meaning in meanings.items()])
    yield f"## {name}"
    yield f"In the manual: {_sections()[name]}." if name in _sections() else ""
    if not inspect.isclass(item):
        yield from (_block(_signature(name, item)), prose, arguments)
    elif issubclass(item, Enum):
        yield prose
        yield textwrap.fill("Values: " + ", ".join(f"`{each.name}={_value(each)}`" for each in item) + ".", WIDTH)
    else:
        own, base = _own_classes(item)
        yield from ("" if name in _RESULTS else _constructor(name, item), prose)
        config = getattr(item, "config_type", None)
        yield f"Extends {_link(base, page)}." if base else ""
        yield f"Its settings are a {_link(config, page)}." if config in public() else ""
        yield _fields(item, own) if dataclasses.is_dataclass(item) else arguments
        yield "\n".join(_member(*each) for each in members(item))


def page_of(package: str) -> str:
    page = PAGES[package]
    items = sorted(
        ((name, item) for item, (name, home) in public().items() if home == page), key=lambda x: x[0].lower()
    )
    parts = [
        f"# API reference: `{package}`",
        f"Every name here is imported from `{package}` itself. Other names and modules are internal, and may change.\n"
        "`make docs` writes this page from the docstrings. A class with a table of fields takes them by keyword, with\n"
        "those of the class that it extends. A signature above the table shows those that may come by position.",
        textwrap.fill(", ".join(_link(item, page) for _, item in items), WIDTH, break_long_words=False),
        *(part for name, item in items for part in _entry(name, item, page)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    for package, page in PAGES.items():
        (DOCS / page).write_text(page_of(package), encoding="utf-8")
