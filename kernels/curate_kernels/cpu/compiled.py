"""The decorators that compile kernels, and the array types that their annotations use.

Kernels allocate nothing: their callers pass `Out` arrays. That lets Numba drop reference counting, which speeds up
both the loops and the compiler.
"""

import inspect
import logging
import threading
import zlib
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar, cast, get_args, get_origin

import numba
import numpy as np
from numba.core import event
from numpy.typing import NDArray

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

Bools: TypeAlias = NDArray[np.bool_]
U8: TypeAlias = NDArray[np.uint8]
U16: TypeAlias = NDArray[np.uint16]
U32: TypeAlias = NDArray[np.uint32]
U64: TypeAlias = NDArray[np.uint64]
I32: TypeAlias = NDArray[np.int32]
I64: TypeAlias = NDArray[np.int64]
F32: TypeAlias = NDArray[np.float32]
F64: TypeAlias = NDArray[np.float64]
# FP32, or BF16 as its bits. All such arrays in one call are of the same kind.
Floats: TypeAlias = NDArray[np.float32 | np.uint16]
Out: TypeAlias = Annotated[T, "written"]

# Numba makes a float of a signed with an unsigned integer, so bit work casts every operand.
u64: Any = np.uint64
i64: Any = np.int64

_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_SCALARS = {int: numba.int64, float: numba.float64, bool: numba.boolean}
_compiling = threading.Lock()


def inline(function: F) -> F:
    """A helper that only kernels call."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


def subroutine(function: F) -> F:
    """A helper that is too large to copy into each place that calls it."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def kernel(function: F) -> F:
    """Compile on first use, for exactly the annotated types: flat, contiguous arrays and scalars.

    A kernel that takes `Floats` has one as its first argument.
    """
    compiled: dict[Any, Any] = {}
    takes_floats = next(iter(inspect.signature(function).parameters.values())).annotation is Floats

    @wraps(function)
    def call(*arguments: Any) -> Any:
        floats = arguments[0].dtype if takes_floats else None
        if floats not in compiled:
            with _compiling, event.install_listener("numba:compile", _Notice()):
                compiled[floats] = compiled.get(floats) or _compile(function, floats)
        return compiled[floats](*arguments)

    return cast(F, call)


@cache
def _sources_checksum() -> int:
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def _compile(function: Callable[..., Any], floats: Any) -> Any:
    # Numba's cache goes by this name, and would not notice a change to a helper in another file.
    function.__qualname__ = f"{function.__name__}_{_sources_checksum():08x}"
    signature = tuple(
        _numba_type(parameter.annotation, floats) for parameter in inspect.signature(function).parameters.values()
    )
    try:
        dispatcher = numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # No folder that Numba would cache in is writable.
        _say_once("Compiled kernels cannot be kept between runs. Set NUMBA_CACHE_DIR to a writable folder.")
        dispatcher = numba.njit(**_OPTIONS)(function)
    else:
        _load_without_the_compiler(dispatcher)
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


def _load_without_the_compiler(dispatcher: Any) -> None:
    """Before it loads from its cache, Numba imports all that it can compile, and SciPy: over half a second.

    Kernels that allocate nothing need none of it. This reaches into Numba, so only in versions known to allow it.
    """
    if numba.version_info.short != (0, 68):
        return
    stored = dispatcher._cache

    def load(signature: Any, context: Any) -> Any:
        with stored._guard_against_spurious_io_errors():
            return stored._load_overload(signature, context)

    stored.load_overload = load


def _numba_type(annotation: Any, floats: Any) -> Any:
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    written = get_origin(annotation) is Annotated
    scalar = get_args(get_args(annotation)[0] if written else annotation)[-1]
    scalar = get_args(scalar)[0] if get_origin(scalar) is np.dtype else scalar
    scalar = floats if get_args(scalar) else scalar
    return numba.types.Array(numba.from_dtype(np.dtype(scalar)), 1, "C", readonly=not written)


@cache
def _say_once(message: str) -> None:
    logging.getLogger("curate").warning(message)


class _Notice(event.Listener):  # type: ignore[misc]
    def on_start(self, _: object) -> None:
        _say_once("Compiling kernels for this machine. This takes some seconds, on first use only.")

    def on_end(self, _: object) -> None:
        pass
