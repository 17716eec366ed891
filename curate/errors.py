"""Errors that a user can cause. Each says what is wrong, where, and what to do about it."""

import json
import shlex
from contextlib import suppress
from urllib.parse import unquote, urlsplit


class CurateError(Exception):
    """The base of every error that a user can cause."""


class SettingError(CurateError, ValueError):
    """An argument is out of range, of the wrong type, or at odds with another."""


class SchemaError(CurateError, ValueError):
    """The rows lack a column that a stage needs, or hold the wrong type in it."""


class InputError(CurateError):
    """An input is missing or cannot be read. The message starts with its file and line, where it has them."""


def install_hint(extra: str) -> str:
    """The project is on no index, so pip must be given its folder, or the wheel that it was installed from."""
    from importlib.metadata import PackageNotFoundError, distribution

    with suppress(PackageNotFoundError, ValueError, LookupError):
        url = urlsplit(json.loads(distribution("curate-llm").read_text("direct_url.json") or "")["url"])
        if url.scheme == "file" and url.path.endswith(".whl"):
            return f"Run: pip install {shlex.quote(f'{unquote(url.path)}[{extra}]')}"
    return f"In your clone of curate, run: pip install '.[{extra}]'"
