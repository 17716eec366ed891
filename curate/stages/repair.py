"""Repair of mojibake, and Unicode normalisation."""

from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from curate.buffers import to_numpy
from curate.ledger import Ledger
from curate.settings import check_choice, check_columns, check_flags, refuse
from curate.stage import Stage
from curate.text.editing import IDENTICAL, Edit, check_editable, edit_text, made_identical
from curate.text.mojibake import Mojibake
from curate.text.unicode import Form, normalized
from curate.text.verdicts import annotated, flagged
from curate.text.view import NO_TEXT, Columns, check_text, lacks_text, row_texts


@dataclass(frozen=True, kw_only=True)
class TextRepairer(Stage):
    """Undo wrong decodings, such as "cafÃ©" for "café", and put the text in Unicode's normal form `normalize`.

    Quotes, white space, entities and control characters stay. With `annotate` all text does, and the columns
    `repair_mojibake` and `repair_normalized` say what would change.
    """

    mojibake: bool = True
    normalize: Form | None = "NFC"
    columns: Columns = None
    annotate: bool = False

    def __post_init__(self) -> None:
        check_flags(self, "mojibake", "annotate")
        check_choice(self, "normalize", (*get_args(Form), None))
        check_columns(self, "columns")
        if not self.mojibake and self.normalize is None:
            refuse(self, "normalize", "a normal form when mojibake is False")

    @cached_property
    def _edits(self) -> dict[str, Edit]:
        """Mojibake comes first: normalising would change the characters that stand for its bytes."""
        edits: dict[str, Edit] = {"mojibake": Mojibake().repair} if self.mojibake else {}
        if self.normalize is not None:
            edits["normalized"] = partial(normalized, form=self.normalize)
        return edits

    def facts(self) -> dict[str, Any]:
        return {"ftfy": version("ftfy")} if self.mojibake else {}

    def check(self, schema: pa.Schema) -> None:
        check_text(self, schema, self.columns)
        if not self.annotate:
            check_editable(self, schema, self.columns)

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        edited, changes = batch, {}
        for name, edit in self._edits.items():
            before, edited = edited, edit_text(edited, self.columns, edit)[0]
            changes[name] = np.zeros(len(batch), bool)
            if not edited.equals(before):
                changes[name] = to_numpy(pc.not_equal(*(row_texts(rows, self.columns) for rows in (before, edited))))
            ledger.count(name, changes[name].sum())
        empty, identical = lacks_text(batch, self.columns), made_identical(batch, edited)
        if self.annotate:
            reasons = flagged({NO_TEXT: empty, IDENTICAL: identical}, ledger)
            return annotated(
                self, batch, repair_reason=reasons, **{f"repair_{name}": rows for name, rows in changes.items()}
            )
        return ledger.drop(ledger.drop(edited, empty, NO_TEXT), identical[~empty], IDENTICAL)
