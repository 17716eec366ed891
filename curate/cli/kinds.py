"""What `curate clean` takes its rows to be, from a look at the first of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from curate.io.source import Source

_ROWS_TO_LOOK_AT = 64


class Kind(NamedTuple):
    """Documents, unless `chat`. `text_column` is set where the stages would not find the text by themselves."""

    chat: bool = False
    text_column: str | None = None


def excluded(out: str | None) -> str | None:
    """The output folder, as a source must be told it to leave it out."""
    return out if out is None or "://" in out else str(Path(out).expanduser().resolve())


def kind_of(source: "Source", out: str | None, chat: bool | None) -> Kind:
    """`chat` is the user's word on it, if any."""
    from curate.engine.trial import first_rows
    from curate.values import to_values

    sample = first_rows(source.head(excluded(out)), _ROWS_TO_LOOK_AT)
    if sample is None:
        return Kind(chat is not False)
    columns = {name: to_values(sample.column(name)) for name in sample.schema.names}
    if chat or (chat is None and _is_chat(columns)):
        return Kind(True)
    # The stages would take any of these before `text`.
    rivals = (value for name in ("messages", "chosen", "completion") for value in columns.get(name, ()))
    return Kind(text_column="text" if "text" in columns and any(isinstance(value, str) for value in rivals) else None)


def _is_chat(columns: dict[str, list[Any]]) -> bool:
    from curate.chat.names import DIALOGUE, clean
    from curate.chat.shapes import could_be_recognised

    if "text" not in columns:
        return True
    columns = {clean(name): values for name, values in columns.items()}
    # Alpaca files may carry a rendered `text`, and documents the `prompt` or `conversation` that they came from.
    names = {name for name, values in columns.items() if any(isinstance(value, str | list | dict) for value in values)}
    names -= {name for name in names & set(DIALOGUE) if not _holds_turns(columns[name])}
    return could_be_recognised(names if "completion" in names else names - {"prompt"})


def _holds_turns(values: Sequence[Any]) -> bool:
    from curate.chat.messages import is_transcript

    texts = (value for value in values if isinstance(value, str))
    in_text = any(is_transcript(text) or "".join(text[:40].split()).startswith("[{") for text in texts)
    return in_text or any(isinstance(value, list | dict) for value in values)
