"""What a run does when one of its stages redacts: the same values are masked in all else that it writes."""

import string
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from curate.buffers import to_arrow
from curate.schema import is_text
from curate.values import dump_json, to_values

if TYPE_CHECKING:
    from curate.stage import Stage

# Origins, which stand beside every row anyway.
_NAMES_OF_FILES = ("twin_source", "item_source")
# Of an unreadable line. Values in it may be cut short, or encoded, past recognising.
_RAW = ("bytes", "base64")
_PART_OF_A_VALUE = string.ascii_letters + string.digits + string.punctuation + "".join(map(chr, range(0xC0, 0x530)))
_PART_OF_A_NUMBER = string.digits + " ()+-."


def shortened(text: str, limit: int) -> str:
    """Cut so that no address or number is left half, which a scrubber would not know for one."""
    return text if len(text) <= limit else text[:limit].rstrip(_PART_OF_A_VALUE).rstrip(_PART_OF_A_NUMBER) + " …"


def quoted(value: Any) -> str:
    """The start of a user's value, for the detail of a drop."""
    return shortened(repr(value), 60)


def scrubbed(redactors: Sequence["Stage"], texts: pa.Array) -> pa.Array:
    for stage in redactors:
        scrub = stage.scrubber()
        assert scrub is not None
        texts = scrub(texts)
    return texts


def scrubbed_value(redactors: Sequence["Stage"], value: Any) -> Any:
    """For JSON data. Its keys are scrubbed too."""
    if isinstance(value, str):
        return scrubbed(redactors, to_arrow([value]))[0].as_py()
    if isinstance(value, dict):
        return {scrubbed_value(redactors, key): scrubbed_value(redactors, item) for key, item in value.items()}
    return [scrubbed_value(redactors, item) for item in value] if isinstance(value, list | tuple) else value


def scrubbed_detail(redactors: Sequence["Stage"], detail: dict[str, Any]) -> dict[str, Any]:
    """The detail of drops, whose values are Arrow arrays or single."""
    return {
        name: value if name in _NAMES_OF_FILES else _column(redactors, value)
        for name, value in detail.items()
        if name not in _RAW
    }


def _column(redactors: Sequence["Stage"], value: Any) -> Any:
    if not isinstance(value, pa.Array):
        return scrubbed_value(redactors, value)
    if is_text(value.type):
        coded = value.cast(pa.string()).dictionary_encode()
        return scrubbed(redactors, coded.dictionary).take(coded.indices) if len(coded.dictionary) else value
    if pa.types.is_primitive(value.type):
        return value
    return scrubbed(redactors, to_arrow([dump_json(item) for item in to_values(value)]))
