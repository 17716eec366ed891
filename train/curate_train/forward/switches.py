"""The plain attributes that decide what a module computes, such as its mode, its active adapter or a temperature."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


def is_plain(value: object) -> bool:
    if isinstance(value, dict | list | tuple | set):
        return all(map(is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str | None)


def _is_switch(value: object) -> bool:
    return isinstance(value, nn.Parameter) or is_plain(value)


class Switches:
    """As they are now, in a module, its parts, and the modules that those only refer to.

    Which parameter is in each place counts too, as an adapter may have copies of its own.
    """

    def __init__(self, root: nn.Module) -> None:
        parts = list(root.modules())
        others = [value for part in parts for value in vars(part).values() if isinstance(value, nn.Module)]
        tables: list[dict[str, Any]] = [*map(vars, (*parts, *others)), *(part._parameters for part in parts)]
        self._tables = [(table, table.copy()) for table in tables if table]

    @contextmanager
    def restored(self) -> Iterator[None]:
        changes: list[tuple[dict[str, Any], str, Any]] = []
        for now, then in self._tables:
            for name, value in then.items():
                if now.get(name, value) is not value and _is_switch(value) and _is_switch(now[name]):
                    changes.append((now, name, now[name]))
                    now[name] = value
        try:
            yield
        finally:
            for now, name, value in changes:
                now[name] = value
