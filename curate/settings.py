"""Checks that run when a stage is built, so that a wrong setting fails before any work."""

import math
from collections.abc import Sequence
from enum import StrEnum
from numbers import Integral, Real
from typing import NoReturn

from curate.errors import SettingError


def refuse(owner: object, name: str, expected: str) -> NoReturn:
    raise SettingError(f"{type(owner).__name__}: {name} must be {expected}, not {getattr(owner, name)!r}.")


def check_number(
    owner: object, *names: str, low: float = 0, high: float = math.inf, whole: bool = False, optional: bool = False
) -> None:
    """Require each named attribute to lie in [low, high]."""
    for name in names:
        value = getattr(owner, name)
        if value is None and optional:
            continue
        is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
        if not is_number or not low <= value <= high:
            span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            refuse(owner, name, f"{'a whole number' if whole else 'a number'} {span}{', or None' if optional else ''}")


def check_positive(owner: object, *names: str) -> None:
    for name in names:
        value = getattr(owner, name)
        if not isinstance(value, Real) or isinstance(value, bool) or not 0 < float(value) < math.inf:
            refuse(owner, name, "a number above 0")


def check_order(owner: object, lower: str, upper: str) -> None:
    low, high = getattr(owner, lower), getattr(owner, upper)
    if low is not None and high is not None and low > high:
        refuse(owner, lower, f"at most {upper} ({high})")


def check_choice(owner: object, name: str, choices: Sequence[object]) -> None:
    if getattr(owner, name) not in choices:
        refuse(owner, name, "one of " + ", ".join(map(repr, choices)))


def check_enum(owner: object, name: str, kind: type[StrEnum]) -> None:
    """Take a member or its name in any case, and keep the member."""
    value = getattr(owner, name)
    if not isinstance(value, str) or value.lower() not in list(kind):
        refuse(owner, name, "one of " + ", ".join(repr(member.value) for member in kind))
    object.__setattr__(owner, name, kind(value.lower()))


def check_flags(owner: object, *names: str) -> None:
    for name in names:
        if not isinstance(getattr(owner, name), bool):
            refuse(owner, name, "True or False")


def check_columns(owner: object, *names: str) -> None:
    """Require each named attribute to be None, a column name or a list of column names."""
    for name in names:
        value = getattr(owner, name)
        if value is None or isinstance(value, str):
            continue
        if not isinstance(value, Sequence) or not value or not all(isinstance(item, str) for item in value):
            refuse(owner, name, "a column name or a list of column names")


def as_names(value: str | Sequence[str] | None) -> tuple[str, ...]:
    return () if value is None else (value,) if isinstance(value, str) else tuple(value)
