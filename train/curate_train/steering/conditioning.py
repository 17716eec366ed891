"""Tokenising conversations with their attributes in the prompt."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from curate.chat.messages import Unusable, read_messages
from curate.ledger import Ledger
from curate.schema import require_columns
from curate.settings import refuse
from curate.stages.tokenize import Part, Tokenize
from curate.tokens.chat_rows import kind_of
from curate.tokens.template import ChatTemplate
from curate_train.steering.attributes import Attribute
from curate_train.steering.template import line_of, role_for, steered, unsteered, with_line

NOT_A_CONVERSATION = "not_a_conversation"


@dataclass(frozen=True, kw_only=True)
class SteerLMTokenize(Tokenize):
    """`Tokenize` for conversations, with each row's level of `attributes` at the start of its prompt.

    A model that is tuned on the result takes a chat template that writes the same line.
    """

    attributes: Sequence[Attribute]

    def __post_init__(self) -> None:
        super().__post_init__()
        given = self.attributes
        is_list = isinstance(given, Sequence) and given and all(isinstance(each, Attribute) for each in given)
        if not is_list or len({each.name for each in given}) < len(given):
            refuse(self, "attributes", 'a list such as [Attribute("quality", default=4)], with each name once')
        if self.column is not None:
            refuse(self, "column", "None, since only conversations have a prompt")
        object.__setattr__(self, "attributes", tuple(given))

    @cached_property
    def _template(self) -> ChatTemplate | None:
        own = super()._template
        return own and replace(own, source=unsteered(own.source))

    @cached_property
    def _placing(self) -> tuple[ChatTemplate, str]:
        _ = self._chat  # It refuses a tokenizer that has no template.
        assert self._template is not None
        return self._template, role_for(self._template)

    def facts(self) -> dict[str, Any]:
        template, role = self._placing
        return super().facts() | replace(template, source=steered(template, self.attributes, role)).facts()

    def check(self, schema: pa.Schema) -> None:
        require_columns(self, schema, ["messages"], "Put InstructionDataFormatter() before it.")
        names = [each.name for each in self.attributes]
        require_columns(self, schema, names, "AttributeAnnotator adds those that a predictor was trained on.")
        super().check(schema)

    def _usual_chats(self, batch: pa.RecordBatch, left: NDArray[np.bool_], ledger: Ledger) -> Iterator[Part]:
        """None are: each row needs its own line."""
        return iter(())

    def _chats(self, batch: pa.RecordBatch, rows: dict[int, dict[str, Any]], ledger: Ledger) -> Part:
        ledger.record(batch, [n for n, row in rows.items() if kind_of(row) != ("messages",)], NOT_A_CONVERSATION)
        places = np.array([n for n, row in rows.items() if kind_of(row) == ("messages",)], np.int64)
        nearest = np.stack([each._nearest(batch) for each in self.attributes], 1)
        for each, found in zip(self.attributes, nearest.T, strict=True):
            ledger.record(batch, places[found[places] < 0], "no_attribute", attribute=each.name)
            places = places[found[places] >= 0]
        for place, own in zip(places.tolist(), nearest[places].tolist(), strict=True):
            line = line_of({each.name: each.levels[n] for each, n in zip(self.attributes, own, strict=True)})
            with suppress(Unusable):  # Tokenize fails on the same message, and drops the row.
                rows[place]["messages"] = with_line(read_messages(rows[place]["messages"], []), line, self._placing[1])
        kept, columns = super()._chats(batch, {place: rows[place] for place in places.tolist()}, ledger)
        for each, found in zip(self.attributes, nearest[kept].T, strict=True):
            for level, count in zip(each.levels, np.bincount(found, minlength=len(each.levels)), strict=True):
                ledger.count(f"with {each.name}={level}", count)
        return kept, columns

    def _documents(self, batch: pa.RecordBatch, places: NDArray[np.int64], ledger: Ledger) -> Part:
        ledger.record(batch, places, NOT_A_CONVERSATION)
        return places[:0], pa.RecordBatch.from_pydict({})
