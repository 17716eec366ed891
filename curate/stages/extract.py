"""The main content of web pages, through trafilatura."""

import warnings
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from curate.buffers import to_arrow, to_numpy
from curate.errors import CurateError, install_hint
from curate.ledger import Ledger
from curate.settings import check_choice, check_columns, check_flags
from curate.stage import Stage
from curate.text.editing import EMPTIED, IDENTICAL, check_editable, edit_text, made_identical
from curate.text.verdicts import annotated, flagged
from curate.text.view import NO_TEXT, Columns, check_text, lacks_text, row_texts

NO_CONTENT = "no_main_content"
_OPENING = r"[\s\x{feff}]*<(?:[!?]|[a-z][a-z0-9]*(?:\s[^<>]*)?/?>)"
# Servers print warnings before a page, and crawlers cut off its end. Prose that quotes a page has words after it.
_WHOLE = r"(?s:.*)<(?:html|body)[\s>](?s:.*)(?:</html\s*>\s*$)"
_CLOSING = (
    r"(?i)</(?:html|head|title|body|main|article|section|div|p|h[1-6]|li|td|pre|script|a)\s*>|<(?:html|body|p|br)[\s/>]"
)


@cache
def _trafilatura() -> Any:
    with warnings.catch_warnings():  # It looks for a SOCKS client, and we fetch nothing.
        warnings.filterwarnings("ignore", "SOCKS support")
        import trafilatura
    return trafilatura


@dataclass(frozen=True, kw_only=True)
class MainContentExtractor(Stage):
    """Replace each HTML page by its article, without menus, sidebars and footers. Read with `keep_html=True`.

    `favor` leans to leaving doubtful text out ("precision") or in ("recall"); `comments` keeps readers' comments. A
    page with nothing left is dropped; with `annotate` it keeps its markup, and `extract_reason` says why. Text that
    is not HTML stays as it is, and is counted. Nothing that a page refers to is fetched.
    """

    favor: Literal["precision", "recall"] | None = None
    comments: bool = False
    tables: bool = True
    columns: Columns = None
    annotate: bool = False

    def __post_init__(self) -> None:
        check_choice(self, "favor", ("precision", "recall", None))
        check_flags(self, "comments", "tables", "annotate")
        check_columns(self, "columns")
        if find_spec("trafilatura") is None:
            raise CurateError(f"MainContentExtractor needs trafilatura. {install_hint('extract')}")

    def facts(self) -> dict[str, Any]:
        return {name: version(name) for name in ("trafilatura", "justext", "lxml") if find_spec(name)}

    def check(self, schema: pa.Schema) -> None:
        check_text(self, schema, self.columns)
        check_editable(self, schema, self.columns)

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        edited, emptied = edit_text(batch, self.columns, partial(self._extract_all, ledger))
        before, after = (to_numpy(pc.utf8_length(row_texts(rows, self.columns))) for rows in (batch, edited))
        empty = lacks_text(batch, self.columns)
        ledger.measure("characters", after[~empty], low=1, reason=NO_CONTENT)
        failures = {NO_TEXT: empty, NO_CONTENT: after == 0, EMPTIED: emptied, IDENTICAL: made_identical(batch, edited)}
        failed = np.logical_or.reduce(list(failures.values()))
        if self.annotate:
            if failed.any():
                places = np.arange(len(batch)) + failed * len(batch)
                both = pa.concat_tables(map(pa.table, (edited, batch)), promote_options="permissive")
                [edited] = both.take(to_arrow(places)).combine_chunks().to_batches()
            return annotated(self, edited, extract_reason=flagged(failures, ledger))
        left = failed.copy()
        for reason, mask in failures.items():
            rows = np.flatnonzero(mask & left)
            ledger.record(batch, rows, reason, html_characters=before[rows], characters=after[rows])
            left[rows] = False
        return edited.filter(to_arrow(~failed))

    def _extract_all(self, ledger: Ledger, texts: pa.Array) -> pa.Array:
        is_html = pc.match_substring_regex(texts, f"(?i)^(?:{_OPENING}|{_WHOLE})")
        is_html = pc.and_(is_html, pc.match_substring_regex(texts, _CLOSING))
        ledger.count("not_html", is_html.false_count)
        if not is_html.true_count:
            return texts
        extracted = to_arrow([self._extract(page, ledger) for page in texts.filter(is_html).to_pylist()])
        return pc.replace_with_mask(texts, is_html, extracted.cast(texts.type))

    def _extract(self, page: str, ledger: Ledger) -> str:
        if "<html" not in page[:4096].lower():  # trafilatura refuses a fragment with one element.
            page = f"<html><body>{page}</body></html>"
        try:
            text = _trafilatura().extract(
                page,
                favor_precision=self.favor == "precision",
                favor_recall=self.favor == "recall",
                include_comments=self.comments,
                include_tables=self.tables,
                deduplicate=False,  # It would remember earlier pages, and so depend on the workers.
            )
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            ledger.count("parser_errors")  # One malformed page must not end a crawl. It is dropped as empty.
            return ""
        return str(text or "")
