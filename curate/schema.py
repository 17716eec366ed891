"""Column types, and how batches that disagree on them come together without changing a value.

What fits no Arrow type exactly becomes Arrow's JSON type, always for the whole column. Objects with different keys
count as not fitting, since a struct would add null keys to them. Chat messages are the exception: in them a null
field means an absent one.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from curate.errors import SchemaError

SOURCE, LINE, SPLIT = "_source", "_line", "_split"
ORIGIN = (SOURCE, LINE)
RESERVED = (SOURCE, LINE, SPLIT)
TOKEN_COLUMNS = ("input_ids", "prompt_ids", "chosen_ids", "rejected_ids", "completion_ids")
# It has an item for each of `input_ids`, and is cut and packed with them.
TEACHER_TARGETS = "teacher_targets"
JSON = pa.json_()
TOKEN_IDS = pa.list_(pa.int32())
LOSS_MASK = pa.list_(pa.bool_())
# Field metadata on a `text` column that is a rendering of the row's messages.
RENDERED = {b"curate.rendered": b"true"}

# Field metadata on `input_ids`. Rows that disagree on one of these give it the value `_SEVERAL`.
_VOCABULARY, _TEMPLATE, _SEVERAL = b"curate.vocabulary", b"curate.chat_template", b"several"
_MESSAGE_FIELD_ORDER = ("role", "from", "content", "value")


def is_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.JsonType)


def is_text(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def _is_bytes(kind: pa.DataType) -> bool:
    return bool(pa.types.is_fixed_size_binary(kind) or kind in (pa.binary(), pa.large_binary(), pa.binary_view()))


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def names_a_message(keys: Iterable[str]) -> bool:
    keys = set(keys)
    return "role" in keys or {"from", "value"} <= keys


def is_message(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and names_a_message(kind.names)


def message_field_order(names: Iterable[str]) -> list[str]:
    names = set(names)
    return [name for name in _MESSAGE_FIELD_ORDER if name in names] + sorted(names - set(_MESSAGE_FIELD_ORDER))


def vocabulary_note(facts: Mapping[str, Any]) -> dict[bytes, str]:
    """Field metadata for `input_ids`, with which later stages and pipelines can tell whose ids they are."""
    note = {_VOCABULARY: json.dumps({name: facts[name] for name in ("vocabulary_sha256", "vocab_size")})}
    return note | ({_TEMPLATE: facts["chat_template"]} if facts.get("chat_template") else {})


def vocabulary_of(schema: pa.Schema, owner: str) -> dict[str, Any] | None:
    """The facts in the note of `input_ids`, if it has one. `owner` starts the error for ids of several."""
    notes = schema.field("input_ids").metadata if "input_ids" in schema.names else None
    if not notes or _VOCABULARY not in notes:
        return None
    if notes[_VOCABULARY] == _SEVERAL:
        raise SchemaError(
            f"{owner}: the rows were tokenised with different vocabularies, so the same id means different tokens. "
            "Tokenise all of them with the model's tokenizer."
        )
    facts: dict[str, Any] = json.loads(notes[_VOCABULARY])
    template = notes.get(_TEMPLATE, _SEVERAL)
    return facts if template == _SEVERAL else facts | {"chat_template": template.decode()}


def user_columns(schema: pa.Schema) -> list[str]:
    return [name for name in schema.names if name not in RESERVED]


def require_columns(owner: object, schema: pa.Schema, names: Iterable[str], advice: str = "") -> None:
    for name in names:
        if name not in schema.names:
            present = ", ".join(user_columns(schema)) or "none"
            raise SchemaError(
                f"{type(owner).__name__} needs a column {name!r}. The columns present are: {present}. {advice}".strip()
            )


def with_column(batch: pa.RecordBatch, field: str | pa.Field, values: pa.Array) -> pa.RecordBatch:
    """Replace the column in place, or append it."""
    index = batch.schema.get_field_index(field if isinstance(field, str) else field.name)
    return batch.append_column(field, values) if index < 0 else batch.set_column(index, field, values)


def reserved_last(batch: pa.RecordBatch) -> pa.RecordBatch:
    return batch.select(sorted(batch.schema.names, key=RESERVED.__contains__))


def common_type(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """The Arrow type that can hold values of both, or None. Whether large integers fit shows only when casting."""
    if a == b or pa.types.is_null(b):
        return a
    if pa.types.is_null(a):
        return b
    if pa.types.is_dictionary(a) or pa.types.is_dictionary(b):
        return common_type(*(kind.value_type if pa.types.is_dictionary(kind) else kind for kind in (a, b)))
    if is_text(a) and is_text(b):
        return pa.large_string()
    if _is_bytes(a) and _is_bytes(b):
        return pa.large_binary()
    if is_list(a) and is_list(b):
        item = common_type(a.value_type, b.value_type)
        return None if item is None else pa.list_(item)
    if pa.types.is_struct(a) and pa.types.is_struct(b):
        return _common_struct(a, b)
    if pa.types.is_integer(a) and pa.types.is_integer(b):
        return pa.uint64() if pa.uint64() in (a, b) else pa.int64()
    if all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in (a, b)):
        return pa.float64()
    if pa.types.is_map(a) and pa.types.is_nested(a.item_type):  # Arrow's own merging would add null keys.
        return None
    if a.id == b.id and not isinstance(a, pa.BaseExtensionType):
        try:
            both = [pa.schema([("x", a)]), pa.schema([("x", b)])]
            return pa.unify_schemas(both, promote_options="permissive").field(0).type
        except pa.ArrowException:
            return None
    return None


def _common_struct(a: pa.StructType, b: pa.StructType) -> pa.DataType | None:
    if is_message(a) and is_message(b):
        names = message_field_order([*a.names, *b.names])
    elif set(a.names) == set(b.names):
        names = a.names if a.names == b.names else sorted(a.names)
    else:
        return None
    kinds = [common_type(*(s.field(name).type if name in s.names else pa.null() for s in (a, b))) for name in names]
    return None if any(kind is None for kind in kinds) else pa.struct(zip(names, kinds, strict=True))


def _common_notes(a: dict[bytes, bytes] | None, b: dict[bytes, bytes] | None) -> dict[bytes, bytes] | None:
    """Ids keep their note beside ids that have none, since a model must still suit them."""
    if a == b:
        return a
    found = {key: {each[key] for each in (a, b) if each and key in each} for key in (_VOCABULARY, _TEMPLATE)}
    return {key: values.pop() if len(values) == 1 else _SEVERAL for key, values in found.items() if values} or None


def unify(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """One schema for all, whatever their order. A field keeps its metadata if all agree on it."""
    schemas = list(schemas)
    first_notes = [field.metadata for field in schemas[0]]
    if all(schema.equals(schemas[0]) and [field.metadata for field in schema] == first_notes for schema in schemas):
        return schemas[0]
    kinds: dict[str, pa.DataType] = {}
    places: dict[str, int] = {}
    notes: dict[str, dict[bytes, bytes] | None] = {}
    for schema in schemas:
        for place, field in enumerate(schema):
            kind = common_type(kinds.get(field.name, pa.null()), field.type)
            kinds[field.name] = JSON if kind is None else kind
            places[field.name] = max(places.get(field.name, 0), place)
            notes[field.name] = _common_notes(notes.get(field.name, field.metadata), field.metadata)
    names = sorted(kinds, key=lambda name: (RESERVED.index(name) if name in RESERVED else -1, places[name], name))
    return pa.schema([pa.field(name, kinds[name], metadata=notes[name]) for name in names])
