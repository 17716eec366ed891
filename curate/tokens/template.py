"""A model's way of writing a conversation as text."""

import datetime
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from curate.chat.messages import Unusable, link_calls, read_messages, read_tools
from curate.errors import CurateError, InputError, SettingError
from curate.settings import refuse
from curate.tokens.config import named_tokens, read_config, template_source
from curate.tokens.files import ModelFiles

if TYPE_CHECKING:
    from curate.tokens.renderer import Renderer

# Each has a file in families/. These tokens stand in until a tokenizer gives its own.
FAMILIES = {
    "llama-3": {"bos_token": "<|begin_of_text|>"},
    "chatml": {},
    "mistral": {"bos_token": "<s>", "eos_token": "</s>"},
    "gemma": {"bos_token": "<bos>"},
    "phi": {"eos_token": "<|endoftext|>"},
    "alpaca": {"eos_token": "</s>"},
}
TOOLS_LEFT_OUT = "tools not rendered"
_GIVEN = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True, repr=False)
class ChatTemplate:
    """Jinja text as transformers reads it, with the values that it refers to.

    `tokens` holds `bos_token`, `eos_token` and the like; `Tokenize` replaces them with its tokenizer's. `variables`
    holds the template's switches, such as `enable_thinking`. `date` is for templates that print one: today by default.
    """

    source: str
    _: KW_ONLY
    tokens: Mapping[str, str] = field(default_factory=dict)
    variables: Mapping[str, Any] = field(default_factory=dict)
    date: datetime.date | None = None

    def __post_init__(self) -> None:
        from jinja2 import TemplateSyntaxError

        from curate.tokens.sandbox import compile_template

        if not _is_jinja(self.source):
            raise SettingError(f"{self.source!r:.80} is not Jinja text. For a name, use ChatTemplate.for_model(name).")
        if not isinstance(self.tokens, Mapping) or not all(isinstance(text, str) for text in self.tokens.values()):
            refuse(self, "tokens", 'a dict such as {"eos_token": "</s>"}')
        if not isinstance(self.variables, Mapping) or any(name in self.variables for name in _GIVEN):
            refuse(self, "variables", f"a dict without {', '.join(_GIVEN)}")
        if not isinstance(self.date, datetime.date | None):
            refuse(self, "date", "a datetime.date, or None")
        if self.date is None and "strftime_now" in self.source:  # Fixed here, so that all workers print the same.
            object.__setattr__(self, "date", datetime.date.today())
        try:
            compile_template(self.source)
        except TemplateSyntaxError as error:
            raise SettingError(f"The chat template, line {error.lineno}: {error.message}") from None

    @classmethod
    def for_model(cls, name: str | os.PathLike[str], **variables: Any) -> "ChatTemplate":
        """The template of a family, of a model on the hub, or of a model's folder. A family's name comes first."""
        if not isinstance(name, str | os.PathLike):
            raise SettingError(f"ChatTemplate.for_model takes a family, a hub name or a folder, not {name!r:.80}.")
        if isinstance(name, str) and (family := name.lower()) in FAMILIES:
            source = (Path(__file__).parent / "families" / f"{family}.jinja").read_text(encoding="utf-8")
            return cls(source, tokens=dict(FAMILIES[family]), variables=variables)
        advice = f"The families are: {', '.join(FAMILIES)}."
        try:
            config = read_config(ModelFiles(name))
        except InputError as error:
            raise InputError(f"{error} {advice}") from error
        if (found := template_source(config["chat_template"])) is None:
            raise InputError(f"{name}: this model has no chat template. Name an instruct model or a family. {advice}")
        return cls(found, tokens=named_tokens(config, {}), variables=variables)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = False,
    ) -> str:
        """The conversation as the model reads it. Raises `CurateError` if the template refuses it or omits a part."""
        try:
            turns = read_messages(list(messages), [])
            link_calls(turns)
            text = self._renderer(turns, read_tools(tools), add_generation_prompt)
            if self._renderer.ignores(tools, turns, text, add_generation_prompt):
                raise Unusable("template_refused", "the template leaves tool definitions out")
            return text
        except Unusable as error:
            raise CurateError(f"Cannot render this conversation: {error}") from error

    @cached_property
    def _renderer(self) -> "Renderer":
        from curate.tokens.renderer import Renderer

        clock = {"strftime_now": self.date.strftime} if self.date else {}
        return Renderer(self.source, {**clock, **self.tokens, **self.variables})

    def _with_tokens(self, tokens: Mapping[str, str]) -> "ChatTemplate":
        return replace(self, tokens=dict(tokens))

    def facts(self) -> dict[str, Any]:
        """`chat_template_sha256` hashes the Jinja text alone, so that it can be compared with a model's."""
        values = {**self.tokens, **self.variables, **({"date": self.date} if self.date else {})}
        return {
            "chat_template": self.source,
            "chat_template_sha256": hashlib.sha256(self.source.encode()).hexdigest(),
            "chat_template_values": json.loads(json.dumps(values, default=str, sort_keys=True)),
        }

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    def __repr__(self) -> str:
        return f"ChatTemplate(sha256 {hashlib.sha256(str(self.source).encode()).hexdigest()[:12]})"


def _is_jinja(text: Any) -> bool:
    return isinstance(text, str) and ("{{" in text or "{%" in text)


def as_template(owner: object, name: str) -> ChatTemplate | None:
    """A stage's setting, which may also be Jinja text or what `for_model` takes."""
    value = getattr(owner, name)
    if value is None or isinstance(value, ChatTemplate):
        return value
    if not isinstance(value, str | os.PathLike):
        refuse(owner, name, "a ChatTemplate, Jinja text, a family, a hub name, a folder or None")
    return ChatTemplate(str(value)) if _is_jinja(value) else ChatTemplate.for_model(value)
