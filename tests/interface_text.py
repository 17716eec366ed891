"""The public interface as text. `python tests/interface_text.py` writes it to interface.txt.

A line at the margin opens an entry, and the indented ones are its members. An entry in brackets after the name is its
base, whose members it has too. Annotations, and whatever comes from other libraries' classes, are left out.
"""

import ast
import dataclasses
import enum
import importlib
import inspect
import json
import textwrap
import typing
from functools import cache
from pathlib import Path

import click
import yaml
from click.testing import CliRunner

from curate.stage import CorpusStage, Stage

PINNED = Path(__file__).with_name("interface.txt")
HEADER = "# The public interface. `python tests/interface_text.py` rewrites this file; see docs/compatibility.md.\n"
PACKAGES = {"curate": "curate", "curate_train": "curate-train"}
# Users get these from calls, and never import or build them. Each has the members that are promised, or None for all.
RETURNED = {
    "curate.engine.accounts.StageCounts": ("name", "rows_in", "rows_out", "rows_added", "dropped", "counts"),
    "curate.engine.trial.Trial": None,
    "curate.memo.Entry": None,
    "curate.memo.Memo": ("entry",),
    "curate.preview.Preview": None,
    "curate_train.adapters.cache.CacheStats": None,
    "curate_train.adapters.layer.AdaptedLayer": ("adapter", "base_layer"),
    "curate_train.adapters.layer.Adapter": ("merge_weights",),
    "curate_train.adapters.served.ServedModel": ("forward", "generate", "unload", "wrapped"),
    "curate_train.graph.exported.OptimizedGraph": ("forward", "graph_for", "model"),
    "curate_train.loop.hooks.StepHooks": None,
    "curate_train.steering.generation.Reply": None,
    "curate_train.transfer.features.Features": ("path", "shapes", "reused"),
}
# Likewise, but they are exported, for annotations.
_HANDED_OUT = {
    "curate.Ledger": ("count", "drop", "measure", "memo", "record"),
    "curate.Summary": None,
    "curate_train.Restored": None,
    "curate_train.TrainingRun": None,
}
# Only the engine and the commands call these, also in subclasses.
_INTERNAL = {
    "RayExecutor": {"__enter__", "__exit__", "map", "workers", "workers_per_machine"},
    "LoopConfig": {"logs"},
    "PeftConfig": {"resolved"},
}
_SPECIAL = {f"__{name}__" for name in ("call", "iter", "len", "getitem", "contains", "enter", "exit")}
# torch's own, which our classes only fill in.
_TORCHS = {"extra_repr", "training"}
# How the engine drives a stage that sees all rows.
_CORPUS_HOOKS = set(dir(CorpusStage)) - set(dir(Stage))
_TRAINING, _ADAPTERS = "every training command", "curate-train --method"


def is_ours(kind):
    return kind.__module__.partition(".")[0] in PACKAGES


def exported():
    for package in PACKAGES:
        module = importlib.import_module(package)
        yield from ((f"{package}.{name}", getattr(module, name)) for name in sorted(module.__all__))


def returned():
    for path, names in RETURNED.items():
        module, _, name = path.rpartition(".")
        yield getattr(importlib.import_module(module), name), names


def own_members(kind):
    """The public methods, properties and constants that our own classes give it."""
    found = {name: value for each in kind.__mro__[::-1] if is_ours(each) for name, value in vars(each).items()}
    hidden = {name for name in found if name.startswith("_")} - _SPECIAL
    hidden |= _CORPUS_HOOKS if issubclass(kind, CorpusStage) else set()
    return {name: value for name, value in found.items() if name not in hidden}


def _shown(value):
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if dataclasses.is_dataclass(value) and value == type(value)():
        return f"{type(value).__name__}()"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(_shown, value))) + "}"
    return "..." if repr(value).startswith("<") else repr(value)


class _Text(str):
    __repr__ = str.__str__


def _signature(function, bound=False):
    parameters = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else _Text(_shown(each.default))
        )
        for each in list(inspect.signature(function).parameters.values())[bound:]
    ]
    return str(inspect.Signature(parameters))


def _choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for part in typing.get_args(annotation) for choice in _choices(part)]


def _fields(kind):
    fields = [field for field in dataclasses.fields(kind) if not field.name.startswith("_")]
    for field in fields:
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        yield f"field {field.name}" + (" required" if default is dataclasses.MISSING else f" = {_shown(default)}")
        if choices := _choices(field.type):
            yield f"choices {field.name} {json.dumps(choices)}"
    parameters = inspect.signature(kind).parameters.values()
    if by_place := [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]:
        yield f"order fields {', '.join(by_place)}"


@cache
def _assigned(kind):
    """The attributes that its constructor sets."""
    if not inspect.isfunction(init := vars(kind).get("__init__")) or dataclasses.is_dataclass(kind):
        return []
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(init))))
    stores = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return [node.attr for node in stores if ast.unparse(node.value) == "self" and not node.attr.startswith("_")]


def _members(kind):
    if issubclass(kind, enum.Enum):
        yield from (f"member {each.name} = {each.value!r}" for each in kind)
    elif dataclasses.is_dataclass(kind) and kind.__dataclass_params__.init:
        yield from _fields(kind)
    elif issubclass(kind, tuple):
        yield f"order fields {', '.join(kind._fields)}"
    elif is_ours(kind.__init__ if inspect.isfunction(kind.__init__) else object):
        yield f"def __init__{_signature(kind.__init__, bound=True)}"
        if dataclasses.is_dataclass(kind):
            yield from (f"attribute {each.name}" for each in dataclasses.fields(kind) if not each.name.startswith("_"))
    taken = {*getattr(kind, "__members__", ()), *_TORCHS}
    taken |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    taken |= {name for each in kind.__mro__ for name in _INTERNAL.get(each.__name__, ())}
    assigned = {name: None for each in kind.__mro__ if is_ours(each) for name in _assigned(each)}
    for name, value in sorted((assigned | own_members(kind)).items()):
        function = getattr(value, "__func__", value)
        if name in taken:
            continue
        if not inspect.isfunction(function):
            yield f"attribute {name}"
        else:
            word = "abstract" if getattr(function, "__isabstractmethod__", False) else "def"
            word = "static" if isinstance(value, staticmethod | classmethod) else word
            yield f"{word} {name}{_signature(function, bound=not isinstance(value, staticmethod))}"


def name_in(member):
    return member.split()[1].partition("(")[0]


def _read_members(kind, promised):
    """Of a class that users never build, so that it can gain a field anywhere."""
    for member in _members(kind):
        word, name = member.split()[0], name_in(member)
        if word not in ("order", "choices") and name != "__init__" and (promised is None or name in promised):
            yield f"attribute {name}" if word == "field" else member


def _entry(head, members, base=None, inherited=()):
    return [head + (f" [{base}]" if base else ""), *(f"    {each}" for each in members if each not in inherited)]


def _python():
    names = {value: name for name, value in exported()}
    for value, name in names.items():
        if not inspect.isclass(value):
            yield from _entry(f"function {name}", [f"def __call__{_signature(value)}"])
        elif name in _HANDED_OUT:
            yield from _entry(f"class {name}", _read_members(value, _HANDED_OUT[name]))
        elif base := next((each for each in value.__mro__[1:] if each in names), None):
            members, inherited = list(_members(value)), list(_members(base))
            yield from _entry(f"class {name}", members, f"class {names[base]}", inherited)
        else:
            yield from _entry(f"class {name}", _members(value))
    for kind, promised in returned():
        yield from _entry(f"returned {kind.__name__}", _read_members(kind, promised))


def _click_flags(command):
    for each in command.params:
        facts = each.to_info_dict()
        default = facts["default"]
        if type(default).__name__ == "Sentinel":
            default = None
        if isinstance(each, click.Argument):
            yield f"argument {each.name}" + " required" * each.required + " many" * (each.nargs == -1)
            continue
        for flag in (*each.opts, *each.secondary_opts):
            yield f"flag {flag} " + ("required" if each.required else "switch" if each.is_flag else f"= {default!r}")
            if choices := facts["type"].get("choices"):
                yield f"choices {flag} {json.dumps(list(choices))}"
    if arguments := [each.name for each in command.params if isinstance(each, click.Argument)]:
        yield f"order arguments {', '.join(arguments)}"


def _flat(settings, prefix=""):
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"flag --{prefix}{key}".replace("_", "-") + f" = {value!r}"


def _printed_flags(main, *arguments):
    """A training command makes its flags from config classes, and has one for each key of its YAML."""
    result = CliRunner().invoke(main, [*arguments, "--print-config"])
    assert result.exit_code == 0, result.output
    return ["flag --config = None", "flag --print-config switch", *_flat(yaml.safe_load(result.stdout))]


def _commands(package, program):
    main = importlib.import_module(f"{package}.cli").main
    yield from _entry(f"command {program}", _click_flags(main))
    training = {}
    for name, command in sorted(main.commands.items()):
        if any(each.type is click.UNPROCESSED for each in command.params):
            training[name] = [each for each in _printed_flags(main, name) if "--adapter." not in each]
        else:
            yield from _entry(f"command {program} {name}", _click_flags(command))
    if not training:
        return
    shared = [flag for flag in training["sft"] if all(flag in flags for flags in training.values())]
    yield from _entry(f"group {_TRAINING}", shared)
    for name, flags in training.items():
        yield from _entry(f"command {program} {name}", flags, f"group {_TRAINING}", shared)
    for method in (*importlib.import_module(package).PeftType, "full"):
        flags = _printed_flags(main, "sft", "--method", str(method))
        yield from _entry(f"command {_ADAPTERS} {method}", [each for each in flags if "--adapter." in each])


def interface():
    lines = [*_python(), *(line for package, program in PACKAGES.items() for line in _commands(package, program))]
    return HEADER + "".join(f"{line}\n" if line.startswith(" ") else f"\n{line}\n" for line in lines)


if __name__ == "__main__":
    from interface_changes import changes

    now = interface()
    breaking, added = changes(PINNED.read_text() if PINNED.exists() else now, now)
    PINNED.write_text(now)
    print(*(f"Breaks programs: {each}" for each in breaking), f"{len(added)} additions in {PINNED}", sep="\n")
