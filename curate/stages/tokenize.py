"""Token ids and loss masks for every kind of row."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from curate.buffers import list_parts, lists, offsets_of, to_arrow, to_numpy
from curate.chat.columns import take
from curate.chat.drops import Drops
from curate.chat.names import MESSAGE_COLUMNS
from curate.chat.plain import byte_lengths
from curate.errors import SchemaError, SettingError
from curate.ledger import Ledger, origin_of
from curate.schema import (
    RENDERED,
    TEACHER_TARGETS,
    is_json,
    is_list,
    is_text,
    require_columns,
    reserved_last,
    user_columns,
    vocabulary_note,
)
from curate.settings import check_choice, check_number, refuse
from curate.stage import Stage
from curate.tokens import Tokenizer, load_tokenizer
from curate.tokens.chat_encoder import ChatEncoder
from curate.tokens.chat_rows import KINDS, ChatRows, kind_of
from curate.tokens.documents import encode_documents
from curate.tokens.template import FAMILIES, ChatTemplate, as_template
from curate.tokens.usual_rows import UsualRows, usual_kinds
from curate.values import concat, to_rows, to_values

_OUTPUTS = ("input_ids", "loss_mask", "prompt_ids", "chosen_ids", "rejected_ids", "completion_ids")
Part = tuple[NDArray[np.int64], pa.RecordBatch]  # Rows of a batch, and their token columns.
_REPLIES = ("chosen", "rejected", "completion")


@dataclass(frozen=True)
class Tokenize(Stage):
    """Add token ids: `input_ids` and `loss_mask` to documents and conversations, `prompt_ids` and so on to the others.

    `tokenizer` is a hub name, a folder or a loaded tokenizer. `chat_template` takes the place of its own. A row over
    `max_length` tokens is dropped, or cut with `overflow="truncate"`. `column` names a text to tokenise as a document,
    whatever else the row holds.
    """

    tokenizer: Any
    _: KW_ONLY
    chat_template: ChatTemplate | str | None = None
    max_length: int | None = None
    overflow: Literal["drop", "truncate"] = "drop"
    column: str | None = None

    def __post_init__(self) -> None:
        check_number(self, "max_length", low=2, whole=True, optional=True)
        check_choice(self, "overflow", ("drop", "truncate"))
        if self.overflow == "truncate" and self.max_length is None:
            refuse(self, "max_length", 'a number when overflow is "truncate"')
        if not isinstance(self.column, str | None):
            refuse(self, "column", "a column name, or None")
        if self.column is not None and self.chat_template is not None:
            refuse(self, "chat_template", "None when `column` makes every row a document")
        object.__setattr__(self, "chat_template", as_template(self, "chat_template"))

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer)

    @cached_property
    def _template(self) -> ChatTemplate | None:
        tokens, own = self._tokenizer.tokens, self._tokenizer.chat_template
        if isinstance(self.chat_template, ChatTemplate):
            return self.chat_template._with_tokens(tokens)
        return ChatTemplate(own, tokens=tokens) if own else None

    @cached_property
    def _chat(self) -> ChatEncoder:
        if self._template is None:
            raise SettingError(
                f"Tokenize: the rows hold conversations, but {self._tokenizer.name} has no chat template. "
                f"Pass chat_template=, with Jinja text, another model's name or a family: {', '.join(FAMILIES)}."
            )
        return ChatEncoder(self._tokenizer, self._template)

    def facts(self) -> dict[str, Any]:
        return self._tokenizer.facts() | (self._template.facts() if self._template else {})

    @cached_property
    def _note(self) -> dict[bytes, str]:
        # From the template's text, which documents do not need to compile.
        given = self.chat_template
        template = given.source if isinstance(given, ChatTemplate) else self._tokenizer.chat_template
        return vocabulary_note(self._tokenizer.facts() | {"chat_template": template})

    def _spell_ids(self, ids: Sequence[int]) -> str:
        """The text of these ids, for the report."""
        spellings = self._tokenizer.encoder.spellings
        known = spellings.view(pa.binary()).take(to_arrow(np.clip(ids, 0, len(spellings) - 1)))
        return b"".join(known.to_pylist()).decode(errors="replace")

    def check(self, schema: pa.Schema) -> None:
        if self.column is not None:
            require_columns(self, schema, [self.column])
        elif any(set(kind) <= set(_message_columns(schema)) for kind in KINDS):
            return
        name = self.column or "text"
        if name not in schema.names:
            raise SchemaError(
                "Tokenize needs `text`, or lists of messages in `messages` or `prompt`. The columns present are: "
                f"{', '.join(user_columns(schema))}. Put InstructionDataFormatter() before it, or pass column=."
            )
        if not (is_text(kind := schema.field(name).type) or is_json(kind) or pa.types.is_null(kind)):
            raise SchemaError(f"Tokenize needs text in the column {name!r}, which holds {kind}.")

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        batch = batch.drop_columns([name for name in (*_OUTPUTS, TEACHER_TARGETS) if name in batch.schema.names])
        parts, left = [], np.ones(len(batch), bool)
        if not self.column and _message_columns(batch.schema):
            parts = [*self._usual_chats(batch, left, ledger), *self._other_chats(batch, left, ledger)]
            if parts and "images" in batch.schema.names:
                images = take(batch.select(["images"]), np.concatenate([places for places, _ in parts])).column(0)
                ledger.count("images not tokenised", sum(map(bool, to_values(images))))
        if left.any():
            parts.append(self._documents(batch, np.flatnonzero(left), ledger))
        parts = [(places, columns) for places, columns in parts if len(places)]
        if not parts:
            return batch[:0]
        places = np.concatenate([places for places, _ in parts])
        tokens = concat([columns for _, columns in parts])
        if len(parts) > 1:
            tokens, places = take(tokens, np.argsort(places)), np.sort(places)
        sizes = {name: np.diff(list_parts(tokens[name])[1]) for name in tokens.schema.names if name != "loss_mask"}
        opening = sizes.pop("prompt_ids", 0)
        self._measure(opening + np.max([np.zeros(len(tokens), int), *sizes.values()], axis=0), ledger)
        result = batch if len(places) == len(batch) else take(batch, places)
        for name in _OUTPUTS:
            if name in tokens.schema.names:
                notes = self._note if name == "input_ids" else None
                result = result.append_column(pa.field(name, tokens[name].type, metadata=notes), tokens[name])
        return reserved_last(result)

    def _measure(self, lengths: NDArray[Any], ledger: Ledger) -> None:
        ledger.measure("token_count", lengths, high=self.max_length, reason="too_long" if self.max_length else None)

    def _usual_chats(self, batch: pa.RecordBatch, left: NDArray[np.bool_], ledger: Ledger) -> Iterator[Part]:
        """The rows that it deals with are taken out of `left`."""
        for kind, rows, turns in usual_kinds(batch):
            maker = UsualRows(self._chat.columns, self.max_length, self.overflow == "truncate", ledger)
            done, kept, columns = maker.tokenize(batch, kind, rows, turns)
            left &= ~done
            yield np.flatnonzero(kept), pa.RecordBatch.from_pydict(columns)

    def _other_chats(self, batch: pa.RecordBatch, left: NDArray[np.bool_], ledger: Ledger) -> Iterator[Part]:
        """Likewise, one by one."""
        wanted = batch.select([name for name in (*MESSAGE_COLUMNS, "tools") if name in batch.schema.names])
        numbers = np.flatnonzero(left & np.any([to_numpy(column.is_valid()) for column in wanted.columns], axis=0))
        rows = {n: row for n, row in zip(numbers.tolist(), to_rows(take(wanted, numbers)), strict=True) if kind_of(row)}
        if not rows:
            return
        if not set(wanted.schema.names).isdisjoint(_REPLIES):
            _check_formatted(batch, rows)
        left[list(rows)] = False
        yield self._chats(batch, rows, ledger)

    def _chats(self, batch: pa.RecordBatch, rows: dict[int, dict[str, Any]], ledger: Ledger) -> Part:
        drops = Drops(batch)
        results = ChatRows(self._chat, self.max_length, self.overflow == "truncate", ledger).tokenize(rows, drops)
        drops.record(ledger)
        columns = {}
        for name in _OUTPUTS:
            if present := [result[name] for result in results.values() if name in result]:
                column = lists(np.concatenate(present), offsets_of(np.array(list(map(len, present)))))
                if len(present) < len(results):
                    has = np.array([name in result for result in results.values()])
                    column = column.take(pa.array(np.cumsum(has) - 1, mask=~has))
                columns[name] = column
        return np.array(list(results), np.int64), pa.RecordBatch.from_pydict(columns)

    def _documents(self, batch: pa.RecordBatch, places: NDArray[np.int64], ledger: Ledger) -> Part:
        name = self.column or "text"
        texts = _texts(batch if len(places) == len(batch) else take(batch, places), name)
        notes = batch.schema.field(name).metadata if name in batch.schema.names else None
        rendered = RENDERED.items() <= (notes or {}).items()
        ids = encode_documents(self._tokenizer, texts, rendered)
        lengths = to_numpy(ids.value_lengths())
        empty = (byte_lengths(texts) == 0) | (lengths < 2)
        long = ~empty & (lengths > (self.max_length or np.inf))
        ledger.record(batch, places[empty], "no_targets", problem="the row has neither text nor messages")
        if self.overflow == "truncate":
            ledger.count("truncated", long.sum())
            ids, keep = pc.list_slice(ids, 0, self.max_length), ~empty
        else:
            ledger.record(batch, places[long], "too_long", tokens=lengths[long], max_length=self.max_length)
            self._measure(lengths[long], ledger)
            keep = ~empty & ~long
        ids = ids if keep.all() else ids.filter(to_arrow(keep))
        values, offsets = list_parts(ids)
        mask = lists(np.ones(len(values), bool), offsets)
        return places[keep], pa.RecordBatch.from_pydict({"input_ids": ids, "loss_mask": mask})


def _texts(batch: pa.RecordBatch, name: str) -> pa.Array:
    column = batch.column(name) if name in batch.schema.names else pa.nulls(len(batch))
    if is_text(column.type):
        return (column.fill_null("") if column.null_count else column).cast(pa.string())
    texts = to_values(column)
    for place, text in enumerate(texts):
        if not isinstance(text, str | None):
            raise SchemaError(f"{origin_of(batch, place)}: Tokenize needs text in {name!r}, not {text!r:.60}.")
    return to_arrow([text or "" for text in texts])


def _check_formatted(batch: pa.RecordBatch, chats: dict[int, dict[str, Any]]) -> None:
    """A reply that is not in the form of a row's kind would be left out of its ids."""
    for place, row in chats.items():
        kind = kind_of(row) or ()
        for name in _REPLIES:
            is_half_a_pair = kind == ("prompt",) and isinstance(row.get(name), list)
            if name not in kind and isinstance(row.get(name), str | list | dict) and not is_half_a_pair:
                raise SchemaError(
                    f"{origin_of(batch, place)}: Tokenize would leave out {name!r}, since it and the prompt are not "
                    "both lists of messages. Put InstructionDataFormatter() before it."
                )


def _message_columns(schema: pa.Schema) -> list[str]:
    kinds = {name: schema.field(name).type for name in MESSAGE_COLUMNS if name in schema.names}
    return [name for name, kind in kinds.items() if is_list(kind) or is_json(kind)]
