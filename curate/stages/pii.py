"""Takes personal data out of every string of a row."""

import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import phonenumbers
import pyarrow as pa
import pyarrow.compute as pc

from curate.buffers import to_arrow
from curate.errors import SchemaError, SettingError
from curate.ledger import Ledger
from curate.models.loading import ModelName, check_model_settings
from curate.models.ner import NameModel
from curate.pii.context import NAMED, STRUCTURED
from curate.pii.finder import Finder, Found, Strings
from curate.pii.leaves import Leaves, is_searched
from curate.pii.rewrite import Secret, mask, rewritten
from curate.schema import RENDERED, RESERVED, TOKEN_COLUMNS, require_columns, user_columns, with_column
from curate.settings import as_names, check_choice, check_columns, check_flags, refuse
from curate.stage import Stage
from curate.text.editing import IDENTICAL, made_identical
from curate.text.verdicts import annotated, flagged
from curate.text.view import Columns
from curate_kernels.cpu.compiled import I64

PII = "pii"


@dataclass(frozen=True, kw_only=True)
class PiiRedactor(Stage):
    """Masks email addresses, phone numbers, cards, IBANs, SSNs, IP addresses and API keys, in all columns.

    With a `model` for named entities it also masks people and places; a close call may then go either way in another
    batch. `regions` are those whose national phone numbers count. `action="replace"` writes the same stand-in for the
    same value, under a random key unless `key` is given. With `annotate`, rows stay as they are and get counts.
    """

    action: Literal["mask", "replace", "drop"] = "mask"
    types: str | Sequence[str] | None = None
    regions: str | Sequence[str] = ("US",)
    key: str | bytes | Secret | None = None
    model: ModelName | None = None
    device: str = "auto"
    columns: Columns = None
    annotate: bool = False

    def __post_init__(self) -> None:
        check_choice(self, "action", ("mask", "replace", "drop"))
        check_columns(self, "columns")
        check_flags(self, "annotate")
        if set(as_names(self.columns)) & set(RESERVED):
            refuse(self, "columns", f"columns other than {', '.join(RESERVED)}")
        if self.annotate and self.action == "replace":
            refuse(self, "annotate", 'False with action="replace", since it leaves the text as it is')
        if not _all_among(self.regions, phonenumbers.SUPPORTED_REGIONS):
            refuse(self, "regions", "a list of ISO 3166 codes, such as ['US', 'GB']")
        self._check_types()
        self._keep_key()

    def _check_types(self) -> None:
        if self.types is not None and not (self.types and _all_among(self.types, STRUCTURED + NAMED)):
            refuse(self, "types", f"a list of some of {', '.join(STRUCTURED + NAMED)}")
        named = bool(set(self._types) & set(NAMED))
        if self.model is not None:
            check_model_settings(self)
            if not named:
                refuse(self, "types", "a list with person or place when there is a model")
        elif named:
            refuse(self, "model", 'a model such as "dslim/bert-base-NER" to find people and places')
        elif self.device != "auto":
            refuse(self, "device", '"auto" when there is no model')
        if "phone" not in self._types and as_names(self.regions) not in ((), ("US",)):
            refuse(self, "types", "a list with phone when there are regions")

    def _keep_key(self) -> None:
        """No message here shows the key."""
        key = self.key
        if key is not None and self.action != "replace":
            raise SettingError('PiiRedactor: key is only for action="replace".')
        if key is not None and not isinstance(key, Secret):
            if not isinstance(key, str | bytes) or not key:
                raise SettingError("PiiRedactor: key must be a string or bytes, and not empty.")
            key = Secret(key.encode(errors="surrogatepass") if isinstance(key, str) else key)
            object.__setattr__(self, "key", key)
        if self.action == "replace":  # Drawn now, so that all workers have the same.
            object.__setattr__(self, "_write", (key or Secret(secrets.token_bytes(32))).stand_in)

    @property
    def _types(self) -> tuple[str, ...]:
        chosen = as_names(self.types) or STRUCTURED + NAMED * (self.model is not None)
        return tuple(kind for kind in STRUCTURED + NAMED if kind in chosen)

    @cached_property
    def _names(self) -> NameModel | None:
        types = [kind for kind in self._types if kind in NAMED]
        return None if self.model is None else NameModel(self.model, self.device, types)

    @cached_property
    def _finder(self) -> Finder:
        return Finder(self._types, as_names(self.regions), self._names)

    @property
    def wants_gpu(self) -> bool:
        return self.model is not None and self.device != "cpu"

    def facts(self) -> dict[str, Any]:
        return {"phonenumbers": phonenumbers.__version__, **(self._names.model.facts() if self._names else {})}

    def check(self, schema: pa.Schema) -> None:
        named = as_names(self.columns)
        require_columns(self, schema, named)
        self._check_copies(schema)
        for name in named:
            kind = schema.field(name).type
            if not is_searched(kind, name) and not pa.types.is_null(kind):
                raise SchemaError(f"PiiRedactor needs text in the column {name!r}, which holds {kind}.")
        if self._names:
            self._names.tags  # noqa: B018

    def _check_copies(self, schema: pa.Schema) -> None:
        if self.annotate:
            return
        if set(TOKEN_COLUMNS) & set(schema.names):
            raise SchemaError("PiiRedactor works on text, and token ids would keep the values. Put it before Tokenize.")
        named = as_names(self.columns)
        rendered = "text" in schema.names and schema.field("text").metadata == RENDERED
        if rendered and self.action != "drop" and ("messages" in named) != ("text" in named):
            raise SchemaError(
                "PiiRedactor: text is rendered from messages, so either would keep what is taken out of the other. "
                "Name both in columns=."
            )

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        self._check_copies(batch.schema)
        leaves, rows = Leaves(names=self.model is not None), np.arange(len(batch))
        names = [name for name in user_columns(batch.schema) if self.columns is None or name in as_names(self.columns)]
        rebuilds = {name: leaves.open(batch.column(name), rows, name) for name in names}
        strings = leaves.strings()
        found = self._finder.find(strings)
        counts = self._counts(found, strings.rows, len(batch))
        for kind, values in counts.items():
            ledger.count(kind, int(values.sum()))
        if self.annotate:
            return self._judged(batch, counts, ledger)
        edits = {} if self.action == "drop" else found
        texts = rewritten(strings.texts, edits, getattr(self, "_write", mask))
        changed = np.zeros(len(texts), bool)
        changed[list(edits)] = True
        edited = batch
        for name, rebuild in rebuilds.items():
            column = rebuild(texts, changed)
            edited = with_column(edited, batch.schema.field(name).with_type(column.type), column)
        if self.action == "drop":
            return self._judged(edited, counts, ledger)
        return ledger.drop(edited, made_identical(batch, edited), IDENTICAL) if edits else edited

    def _counts(self, found: Found, owners: I64, length: int) -> dict[str, I64]:
        counts = {kind: np.zeros(length, np.int64) for kind in self._types}
        for (kind, row), times in Counter((hit.type, owners[i]) for i, hits in found.items() for hit in hits).items():
            counts[kind][row] = times
        return counts

    def _judged(self, batch: pa.RecordBatch, counts: dict[str, I64], ledger: Ledger) -> pa.RecordBatch:
        total = np.sum(list(counts.values()), axis=0)
        ledger.measure("pii_values", total, high=0, reason=PII)
        if not self.annotate:
            return ledger.drop(batch, total > 0, PII, pii_values=total, **counts)
        columns = {f"pii_{kind}": values for kind, values in counts.items()}
        return annotated(self, batch, pii_reason=flagged({PII: total > 0}, ledger), **columns)

    def scrubber(self) -> Callable[[pa.Array], pa.Array] | None:
        return None if self.annotate else self._scrub

    def _scrub(self, texts: pa.Array) -> pa.Array:
        """A string comes without its row, which may have shown a plain number to be personal. So those go too."""
        plain = to_arrow(texts).cast(pa.large_string())
        present = plain.drop_null()
        found = self._finder.find(Strings.alone(present), unsure=True)
        if not found:
            return texts
        return pc.replace_with_mask(plain, plain.is_valid(), rewritten(present, found, mask)).cast(texts.type)


def _all_among(value: Any, known: Any) -> bool:
    return isinstance(value, Sequence) and all(isinstance(name, str) and name in known for name in as_names(value))
