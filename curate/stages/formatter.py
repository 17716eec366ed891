"""Instruction, chat and preference data of many shapes, as message lists."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from curate.chat import columnar
from curate.chat.columns import take, tidied, with_results
from curate.chat.drops import Drops
from curate.chat.mapping import ColumnMap, mapped, restored, spellings
from curate.chat.names import SOURCE_COLUMNS, clean
from curate.chat.row import Row
from curate.chat.shapes import Shaper, could_be_recognised
from curate.errors import SchemaError
from curate.ledger import Ledger
from curate.schema import RENDERED, RESERVED, require_columns, user_columns, with_column
from curate.settings import check_choice, check_flags, refuse
from curate.stage import Stage
from curate.tokens.template import TOOLS_LEFT_OUT, ChatTemplate, as_template
from curate.values import concat, to_rows


@dataclass(frozen=True)
class InstructionDataFormatter(Stage):
    """Give every row one of our kinds: conversation, preference pair, unpaired preference or prompt.

    The shape is recognised row by row. `columns` maps the names that shapes use to yours, as in
    `{"prompt": "question", "completion": "answer"}`, or to None for a column that is not what its name suggests.
    `system_prompt` opens the rows that have none. With a `chat_template`, conversations are also rendered to
    `text`. `alternate=False` keeps rows where user and assistant do not take turns.
    An Open Assistant tree gives its best-ranked conversation, or with `tree_paths="all"` one for each branch.
    """

    chat_template: ChatTemplate | str | None = None
    _: KW_ONLY
    system_prompt: str | None = None
    columns: ColumnMap | None = None
    alternate: bool = True
    tree_paths: Literal["best", "all"] = "best"

    def __post_init__(self) -> None:
        object.__setattr__(self, "chat_template", as_template(self, "chat_template"))
        if self.system_prompt is not None and not (isinstance(self.system_prompt, str) and self.system_prompt.strip()):
            refuse(self, "system_prompt", "some text, or None")
        if self.columns is not None and not (
            isinstance(self.columns, Mapping)
            and set(self.columns) <= SOURCE_COLUMNS
            and all(isinstance(name, str | None) and name not in RESERVED for name in self.columns.values())
        ):
            refuse(
                self, "columns", f"a dict from any of {', '.join(sorted(SOURCE_COLUMNS))} to a column's name or None"
            )
        check_flags(self, "alternate")
        check_choice(self, "tree_paths", ("best", "all"))

    def check(self, schema: pa.Schema) -> None:
        mapping = self.columns or {}
        wanted = {ours: theirs for ours, theirs in mapping.items() if theirs is not None}
        require_columns(self, schema, [name for name in wanted.values() if not spellings(name, schema.names)])
        others = set(map(clean, schema.names)) - set(map(clean, wanted.values())) - set(mapping)
        if not could_be_recognised(others | set(wanted)):
            raise SchemaError(
                f"InstructionDataFormatter knows no shape with the columns {', '.join(user_columns(schema))}. "
                "It looks for messages, conversations, instruction and output, prompt and completion, or chosen and "
                'rejected. Say which is which, as in columns={"prompt": "question", "completion": "answer"}.'
            )

    def facts(self) -> dict[str, Any]:
        return self.chat_template.facts() if isinstance(self.chat_template, ChatTemplate) else {}

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        batch = mapped(batch, self.columns or {})
        others = batch.drop_columns(list(SOURCE_COLUMNS.intersection(batch.schema.names)))
        parts, parents, left = [], [], np.ones(len(batch), bool)
        for rows, messages in columnar.formatted(batch, self.system_prompt):
            parents.append(np.flatnonzero(rows))
            parts.append(take(others, parents[-1]).append_column("messages", messages))
            left &= ~rows
        if left.any():
            part, places = self._by_row(take(batch, np.flatnonzero(left)), ledger)
            parts.append(tidied(part))
            parents.append(np.flatnonzero(left)[places])
        result = concat(parts)
        if sum(len(part) > 0 for part in parts) > 1:
            result = take(result, np.argsort(np.concatenate(parents), kind="stable"))
        if isinstance(self.chat_template, ChatTemplate) and len(result):
            result = _rendered(result, self.chat_template, ledger)
        return tidied(restored(result))

    def _by_row(self, batch: pa.RecordBatch, ledger: Ledger) -> tuple[pa.RecordBatch, list[int]]:
        named = frozenset(ours for ours, theirs in (self.columns or {}).items() if theirs is not None)
        shaper, drops = Shaper(self.system_prompt, self.alternate, self.tree_paths == "all", named), Drops(batch)
        results, parents, used = [], [], []
        for place, values in enumerate(to_rows(batch.select(sorted(SOURCE_COLUMNS.intersection(batch.schema.names))))):
            with drops.catching(place):
                row = Row(values)
                for result in shaper.shape(row):
                    results.append(result)
                    parents.append(place)
                    used.append(row.used)
        drops.record(ledger)
        return with_results(take(batch, parents), results, used) if results else batch[:0], parents


def _rendered(batch: pa.RecordBatch, template: ChatTemplate, ledger: Ledger) -> pa.RecordBatch:
    drops = Drops(batch)
    texts: dict[int, str | None] = {}
    for place, row in enumerate(to_rows(batch.select([n for n in ("messages", "tools") if n in batch.schema.names]))):
        with drops.catching(place):
            messages, tools = row.get("messages"), row.get("tools")
            texts[place] = text = template._renderer(messages, tools) if messages else None
            if messages and text is not None:
                ledger.count(TOOLS_LEFT_OUT, template._renderer.ignores(tools, messages, text))
    drops.record(ledger)
    field = pa.field("text", pa.string(), metadata=RENDERED)
    return with_column(take(batch, list(texts)), field, pa.array(list(texts.values()), pa.string()))
