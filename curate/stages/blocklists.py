"""Filters by the user's lists of words and of domains."""

from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from curate.buffers import constant, to_arrow, to_numpy
from curate.errors import SchemaError
from curate.ledger import Ledger
from curate.schema import is_json, is_text, require_columns
from curate.settings import check_columns, check_flags, check_number, refuse
from curate.stage import Stage
from curate.text.hosts import Domains, canonical, hosts_of
from curate.text.listed import Files, bad_entry, check_list, list_facts, read_list
from curate.text.unicode import normalized
from curate.text.verdicts import annotated, flagged, picked
from curate.text.view import NO_TEXT, Columns, check_text, lacks_text, pieces_of, row_texts
from curate.values import to_values
from curate_kernels.cpu.terms import Terms

BLOCKED_WORD, BLOCKED_DOMAIN, NO_URL = "blocked_word", "blocked_domain", "no_url"
# What lists put around a domain: the address in a hosts file, a wildcard, and a remark.
_AROUND_DOMAIN = r"^(?:(?:0\.0\.0\.0|127\.0\.0\.1|::1?)\s+|\*?\.)|\s+#.*"
_DOMAIN = r"^(?:[a-z0-9_-]+(?:\.[a-z0-9_-]+)*|\[[0-9a-f:.]+\])$"


@dataclass(frozen=True)
class WordBlocklistFilter(Stage):
    """Drop rows that hold a listed word or phrase more than `max_matches` times.

    The entries are `words` and the lines of `files`. They match whole words, in any case and with any spacing.
    `annotate` keeps all rows, and adds `blocklist_reason`, `blocklist_matches` and `blocklist_entry`.
    """

    words: Collection[str] = ()
    _: KW_ONLY
    files: Files = None
    max_matches: int = 0
    columns: Columns = None
    annotate: bool = False

    def __post_init__(self) -> None:
        check_list(self, "words")
        check_number(self, "max_matches", whole=True)
        check_columns(self, "columns")
        check_flags(self, "annotate")

    @property
    def runs_python(self) -> bool:
        return False

    @cached_property
    def _entries(self) -> pa.Array:
        return pa.concat_arrays([batch["text"] for batch in read_list(self, "words", comment=r"^#(?:\s|$)")])

    @cached_property
    def _terms(self) -> tuple[Terms, pa.Array]:
        """Listing both spellings of accented letters spares normalising every row."""
        forms = (normalized(self._entries, "NFC"), normalized(self._entries, "NFD"))
        spellings = pa.concat_arrays([self._entries, *(f.filter(pc.not_equal(f, self._entries)) for f in forms)])
        return Terms(pieces_of(spellings)), spellings

    def facts(self) -> dict[str, Any]:
        return list_facts(self._entries)

    def check(self, schema: pa.Schema) -> None:
        check_text(self, schema, self.columns)

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        terms, spellings = self._terms
        found = map(terms.find, pieces_of(row_texts(batch, self.columns, rejected=False)))
        matches, firsts = map(np.concatenate, zip(*found, strict=True))
        empty, blocked, entries = lacks_text(batch, self.columns), matches > self.max_matches, picked(spellings, firsts)
        ledger.measure("matches", matches[~empty], high=self.max_matches, reason=BLOCKED_WORD)
        if self.annotate:
            reasons = flagged({NO_TEXT: empty, BLOCKED_WORD: blocked}, ledger)
            return annotated(self, batch, blocklist_reason=reasons, blocklist_matches=matches, blocklist_entry=entries)
        batch = ledger.drop(batch, blocked, BLOCKED_WORD, entry=entries, matches=matches, limit=self.max_matches)
        return ledger.drop(batch, empty[~blocked], NO_TEXT)


@dataclass(frozen=True)
class DomainBlocklistFilter(Stage):
    """Drop rows whose URL, in `column`, has a listed domain or one of its subdomains as its host.

    The entries are `domains` and the lines of `files`. A row without a URL is dropped, unless `keep_missing`.
    `annotate` keeps all rows, and adds `domain_reason` and `domain_entry`.
    """

    domains: Collection[str] = ()
    _: KW_ONLY
    files: Files = None
    column: str = "url"
    keep_missing: bool = False
    annotate: bool = False

    def __post_init__(self) -> None:
        check_list(self, "domains")
        check_flags(self, "keep_missing", "annotate")
        if not isinstance(self.column, str):
            refuse(self, "column", "a column name")
        if self.files is None:
            self.facts()  # Reads the entries, which checks them.

    @property
    def runs_python(self) -> bool:
        return False

    @cached_property
    def _entries(self) -> pa.Array:
        parts = []
        for batch in read_list(self, "domains", comment="^#"):
            names = canonical(pc.replace_substring_regex(batch["text"], _AROUND_DOMAIN, ""))
            valid = to_numpy(pc.match_substring_regex(names, _DOMAIN))
            if not valid.all():
                bad_entry(batch, int(valid.argmin()), "is not a domain. Give one name, without scheme, port or path.")
            parts.append(names)
        return pa.concat_arrays(parts)

    @cached_property
    def _domains(self) -> Domains:
        return Domains(self._entries)

    def facts(self) -> dict[str, Any]:
        return list_facts(self._entries)

    def check(self, schema: pa.Schema) -> None:
        require_columns(self, schema, [self.column])
        kind = schema.field(self.column).type
        if not (is_text(kind) or is_json(kind) or pa.types.is_null(kind)):
            raise SchemaError(f"DomainBlocklistFilter needs URLs in the column {self.column!r}, which holds {kind}.")

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        hosts = hosts_of(self._urls(batch))
        places = self._domains.find(hosts)
        blocked, entries = places >= 0, picked(self._entries, places)
        missing = to_numpy(pc.binary_length(hosts)) == 0
        if self.keep_missing:
            ledger.count(NO_URL, missing.sum())
            missing = np.zeros(len(batch), bool)
        if self.annotate:
            reasons = flagged({NO_URL: missing, BLOCKED_DOMAIN: blocked}, ledger)
            return annotated(self, batch, domain_reason=reasons, domain_entry=entries)
        batch = ledger.drop(batch, blocked, BLOCKED_DOMAIN, entry=entries, host=hosts)
        return ledger.drop(batch, missing[~blocked], NO_URL)

    def _urls(self, batch: pa.RecordBatch) -> pa.Array:
        """Empty for a row that has no string there."""
        blank = constant("", len(batch))
        column = batch[self.column] if self.column in batch.schema.names else blank
        if is_json(column.type):
            return to_arrow([url if isinstance(url, str) else "" for url in to_values(column)])
        return pc.coalesce(column.cast(pa.string()), blank) if is_text(column.type) else blank
