"""Hashes of settings and code, for the keys of tasks.

A user's function is followed through its constants, defaults, closure and the globals that it names. Installed
libraries count by name and version. What cannot be looked into gets a random hash: redone work beats stale output.
"""

import dis
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from functools import cache, cached_property
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pyarrow as pa

from curate.io.source import Source
from curate.own_code import file_of, is_installed, is_installed_file, library_folders

_BOOKKEEPING = frozenset(
    {"_abc_impl", "__annotations__", "__builtins__", "__cached__", "__dataclass_fields__", "__dataclass_params__"}
    | {"__dict__", "__doc__", "__file__", "__firstlineno__", "__loader__", "__repr__", "__slotnames__", "__spec__"}
    | {"__warningregistry__", "__weakref__", "__module__"}
)
_KNOWN_BY_OTHER_MEANS = {*sys.stdlib_module_names, "curate_kernels", "curate_train"}
# What code does through these cannot be read from it.
_OPAQUE = frozenset({"eval", "exec", "globals", "__import__"})


def fingerprint(*values: Any) -> str:
    hasher = _Hasher()
    try:
        hasher.add(values)
    except Exception:
        return os.urandom(16).hex()
    return hasher.digest.hexdigest()[:32]


@cache
def library_fingerprint() -> str:
    return fingerprint([_sources(Path(folder)) for folder in library_folders()], pa.__version__, sys.version_info[:2])


def _sources(path: Path) -> list[bytes]:
    files = [path] if path.is_file() else sorted(path.rglob("*"))
    return [file.read_bytes() for file in files if file.suffix in (".py", ".jinja", ".npz")]


def _version(module_name: str) -> object:
    """Where a library states none, the time at which its file was installed."""
    package = sys.modules.get(module_name.partition(".")[0])
    if version := getattr(package, "__version__", None):
        return str(version)
    file = file_of(sys.modules.get(module_name)) or file_of(package)
    return file and module_name.partition(".")[0] not in _KNOWN_BY_OTHER_MEANS and Path(file).stat().st_mtime_ns


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


class _Hasher:
    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}  # Holds each object, so that its id is not reused.

    def _write(self, label: str, data: bytes = b"") -> None:
        self.digest.update(f"{label}:{len(data)}:".encode())
        self.digest.update(data)

    def add(self, value: Any) -> None:
        kind = type(value)
        if value is None or value is Ellipsis or kind in (bool, int, float, complex, str):
            self._write(kind.__name__, ascii(value).encode())
        elif kind in (bytes, bytearray):
            self._write("bytes", bytes(value))
        elif kind is tuple:
            self._add_all("tuple", value)
        elif kind in (set, frozenset):  # The order of a set changes from one process to the next.
            self._add_all("set", sorted(item if type(item) is str else fingerprint(item) for item in value))
        elif id(value) in self._seen:
            self._write(f"seen {self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = (len(self._seen), value)
            self._add_all(kind.__name__, self._parts(value))

    def _add_all(self, label: str, parts: Any) -> None:
        self._write(label)
        for part in parts:
            self.add(part)
        self._write("end")

    def _parts(self, value: Any) -> Any:
        if type(value) is list:
            return value
        if type(value) is dict:
            return value.items()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return str(value.dtype), value.shape, value.tobytes()
        if isinstance(value, Source):
            return [shard.identity() for shard in value.shards()]
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
        if isinstance(value, FunctionType):
            return _function_parts(value)
        if isinstance(value, ModuleType):
            return (value.__name__, _version(value.__name__)) if is_installed(value.__name__) else _members(value)
        if isinstance(value, type):
            if is_installed(value.__module__):
                return value.__module__, value.__qualname__, _version(value.__module__)
            return value.__qualname__, value.__bases__, _members(value)
        if isinstance(value, property):
            return (value.fget,)
        if isinstance(value, cached_property):
            return (value.func,)
        if hasattr(type(value), "cache_info") or isinstance(value, staticmethod | classmethod):
            return (value.__wrapped__,)
        return _pickled_parts(value)


def _members(owner: Any) -> list[tuple[str, Any]]:
    return [(name, member) for name, member in vars(owner).items() if name not in _BOOKKEEPING]


def _function_parts(function: FunctionType) -> list[Any]:
    parts: list[Any] = [[cell.cell_contents for cell in function.__closure__ or ()]]
    module = function.__globals__.get("__name__", "")
    if is_installed(module):  # Its closure may still hold the user's function, as a decorator's does.
        return [module, function.__qualname__, _version(module), *parts]
    parts += [function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)]
    for instruction in _instructions(function.__code__):
        name = instruction.argval
        is_global = instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        if is_global and name in function.__globals__:
            parts.append(function.__globals__[name])
        elif (is_global and name in _OPAQUE) or (instruction.opname != "LOAD_CONST" and name == "import_module"):
            parts.append(os.urandom(16))
        elif instruction.opname == "LOAD_ATTR" and name == "argv":
            parts.append(list(sys.argv))
        elif instruction.opname == "IMPORT_NAME":
            parts += _imported_late(name, module.partition(".")[0], set())
    return parts


def _imported_late(name: str, own_package: str, seen: set[str]) -> Iterator[Any]:
    """The source of a package that a function imports as it runs, and of those of the user's that it imports.

    A name that is not found may be relative, and stands for the whole package that it is in.
    """
    name = name.partition(".")[0]
    spec = _spec(name) or _spec(name := own_package)
    if spec is None or name in seen or name in sys.stdlib_module_names:
        return
    seen.add(name)
    for path in map(Path, spec.submodule_search_locations or [spec.origin or ""]):
        if is_installed_file(str(path)):
            yield path.stat().st_mtime_ns
            continue
        yield _sources(path)
        for file in [path] if path.suffix == ".py" else sorted(path.rglob("*.py")):
            for instruction in _instructions(compile(file.read_bytes(), file, "exec", dont_inherit=True)):
                if instruction.opname == "IMPORT_NAME":
                    yield from _imported_late(instruction.argval, name, seen)


def _spec(name: str) -> ModuleSpec | None:
    if name in sys.modules or not name:
        return getattr(sys.modules.get(name), "__spec__", None)
    return importlib.util.find_spec(name)


def _pickled_parts(value: Any) -> list[Any]:
    import copyreg

    reduce = copyreg.dispatch_table.get(type(value))
    parts = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(parts, str):
        return [getattr(value, "__module__", None), parts]
    # A bound method pickles by name, which hides its code.
    code = [getattr(value, "__func__", None)]
    return [*code, *(list(part) if isinstance(part, Iterator) else part for part in parts)]
