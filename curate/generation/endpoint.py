"""Where a server is, and how hard to press it. The key itself is never held here, so it cannot be written anywhere."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from curate.errors import SettingError
from curate.settings import check_choice, check_number, check_positive, refuse

# Shorter ones are stand-ins for servers that want none, such as "EMPTY", and may well be words of a reply.
SHORTEST_SECRET = 12
_OURS = ("model", "messages", "tools", "n", "stream", "max_tokens", "max_completion_tokens")
_SAMPLING = ("temperature", "top_p", "seed")
_USE_KEY_ENV = 'Put the key in an environment variable, and pass its name, as in key_env="MY_API_KEY".'


@dataclass(frozen=True)
class Endpoint:
    """A model behind OpenAI's chat completions API. `url` is what precedes `/chat/completions`.

    `key_env` names the environment variable that holds the key. `concurrency` bounds the requests in flight, over all
    of a run's workers. A request gets `timeout` seconds and `retries` more tries, and then stops the run, or with
    `on_failure="drop"` loses its row. `extra` adds fields to each request; None as a value leaves that field out.
    """

    url: str
    model: str
    _: KW_ONLY
    key_env: str | None = None
    concurrency: int = 8
    timeout: float = 300
    retries: int = 6
    on_failure: Literal["stop", "drop"] = "stop"
    extra: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        # The errors about these two do not quote them, since the mistake may be that they hold the key.
        if self.key_env is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", str(self.key_env)):
            raise SettingError(f"Endpoint: key_env must be a variable's name, in capitals. {_USE_KEY_ENV}")
        object.__setattr__(self, "url", _checked_url(self.url))
        key = os.environ.get(self.key_env or "", "").strip()
        if len(key) >= SHORTEST_SECRET and key in f"{unquote(self.url)} {self.model} {self.extra}":
            raise SettingError("Endpoint: url, model and extra are recorded in the manifest, and one holds the key.")
        if not isinstance(self.model, str) or not self.model.strip():
            refuse(self, "model", "the name that the server has for it")
        check_number(self, "concurrency", low=1, high=256, whole=True)
        check_number(self, "retries", whole=True)
        check_positive(self, "timeout")
        check_choice(self, "on_failure", ("stop", "drop"))
        if self.extra is not None:
            self._check_extra()

    def _check_extra(self) -> None:
        try:
            extra = json.loads(json.dumps({**self.extra}, allow_nan=False))  # type: ignore[dict-item]
        except (TypeError, ValueError):
            refuse(self, "extra", "a dict of JSON data")
        for name, value in extra.items():
            if name in _OURS or (name in _SAMPLING and value is not None):
                raise SettingError(f"Endpoint: extra cannot set {name!r}, which comes from Generate's settings.")
        object.__setattr__(self, "extra", extra)

    def _key(self) -> str | None:
        """The value of the variable `key_env`, or None if none is named. An unset or malformed key is an error."""
        if self.key_env is None:
            return None
        key = os.environ.get(self.key_env, "").strip()
        if not key:
            raise SettingError(f"Endpoint: the variable {self.key_env} is not set. On Ray, set it on every node.")
        if not re.fullmatch(r"[!-~]+", key):
            raise SettingError(f"Endpoint: the key in {self.key_env} has a space or a character that is not ASCII.")
        return key


def _checked_url(url: object) -> str:
    try:
        parts = urlsplit(url) if isinstance(url, str) and not re.search(r"[\x00-\x20\x7f]", url) else None
        usable = parts is not None and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not isinstance(url, str):
        raise SettingError("Endpoint: url must be like https://HOST/v1 or http://HOST:PORT/v1.")
    if re.search(r"//[^/]*@|[?#]|/sk-[\w-]{16}", url):
        raise SettingError(f"Endpoint: url is recorded, so it cannot hold a password, a query or a key. {_USE_KEY_ENV}")
    return url.rstrip("/").removesuffix("/chat/completions")


def without_key(text: str, key: str | None) -> str:
    """Servers echo a key whole, escaped, or with its middle starred out, so any word with a piece of it goes."""
    if not key:
        return text
    if len(key) < 8:
        return re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", "[key]", text)
    pieces = {key[start : start + 8] for start in range(len(key) - 7)}

    def masked(word: re.Match[str]) -> str:
        return "[key]" if "***" in word[0] or any(piece in unquote(word[0]) for piece in pieces) else word[0]

    return re.sub(r"\S+", masked, text)
