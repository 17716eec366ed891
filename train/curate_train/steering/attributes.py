"""Attributes: their names, their levels, and their values in rows."""

import math
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from curate.settings import refuse
from curate.values import to_values
from curate_train.data.sequences import wrong_row

NAME_RULE = "letters, digits and underscores, starting with a letter"
# A level such as 0.1 may come back from a file in 32 bits.
_SLACK = 1e-6


def is_name(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"[^\W\d_]\w*", name) is not None


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


@dataclass(frozen=True)
class Attribute:
    """A column that a model is conditioned on. `default` is the level that it gets when none is asked for."""

    name: str
    _: KW_ONLY
    default: float
    levels: Sequence[float] = (0, 1, 2, 3, 4)

    def __post_init__(self) -> None:
        if not is_name(self.name):
            refuse(self, "name", NAME_RULE)
        levels = self.levels
        are_numbers = isinstance(levels, Sequence) and len(levels) > 1 and all(map(is_number, levels))
        if not are_numbers or any(low >= high for low, high in pairwise(levels)):
            refuse(self, "levels", "a list of two or more rising numbers")
        if not is_number(self.default) or self.default not in levels:
            refuse(self, "default", f"one of the levels {list(levels)}")
        # 4 and 4.0 must be spelt alike in a prompt.
        object.__setattr__(self, "levels", tuple(map(_plain, levels)))
        object.__setattr__(self, "default", _plain(self.default))

    def _nearest(self, rows: pa.RecordBatch) -> NDArray[np.int64]:
        """The place of each row's level, the higher in a tie, or -1 where it has no value."""
        values, levels = values_of(rows, [self.name])[:, 0], np.array(self.levels, float)
        slack = _SLACK * np.abs(levels).max()
        if (outside := (values < levels[0] - slack) | (values > levels[-1] + slack)).any():
            raise wrong_row(
                rows,
                outside,
                f"{self.name} is {values[outside][0]:g}, and its levels go from {levels[0]:g} to {levels[-1]:g}. "
                "Give the Attribute levels= that span the column's scale.",
            )
        return np.where(np.isnan(values), -1, np.searchsorted((levels[1:] + levels[:-1]) / 2, values, "right"))


def _plain(number: float) -> float:
    return int(number) if number == int(number) else float(number)


def values_of(rows: pa.RecordBatch, names: Sequence[str]) -> NDArray[np.float64]:
    """[rows, names], with NaN for a null, an empty text or an absent column."""
    values = np.full((len(rows), len(names)), np.nan)
    for place, name in enumerate(names):
        if name not in rows.schema.names:
            continue
        column = rows.column(name)
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            values[:, place] = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        else:
            values[:, place] = list(map(_number, to_values(column)))
        if (wrong := np.isinf(values[:, place])).any():
            found = to_values(column)[int(wrong.argmax())]
            raise wrong_row(rows, wrong, f"{name} must be a finite number or null, not {found!r:.60}.")
    return values


def _number(value: Any) -> float:
    """Infinite for what is no number. CSV files hold numbers as text."""
    try:
        return math.nan if value is None or value == "" else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.inf
