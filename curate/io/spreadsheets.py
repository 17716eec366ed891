"""Excel workbooks. Cells become the text that a CSV file would hold, but numbers keep all their digits."""

import datetime
import re
import warnings
import zipfile
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from curate.errors import InputError, install_hint
from curate.io.files import File, Piece, check_expansion, open_seekable
from curate.io.options import ReadOptions
from curate.io.origins import Record
from curate.io.rejects import Rejects
from curate.io.tables import SAMPLE_ROWS, Header, Row, table_batches

# Stands for a formula that was saved without its result. XML cannot hold this character.
_NO_RESULT = "\ufffe"
_ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f])_")


def read_spreadsheets(pieces: Sequence[Piece], options: ReadOptions, rejects: Rejects) -> Iterator[pa.RecordBatch]:
    return table_batches(chain.from_iterable(_records(piece.file, options, rejects) for piece in pieces))


def first_rows(file: File, options: ReadOptions) -> list[Row]:
    with closing(_rows(file, options)) as rows:
        sample = list(islice(rows, SAMPLE_ROWS))
    width = max((len(cells) for _, cells in sample), default=0)
    return [(line, _padded(cells, width)) for line, cells in sample]


def _padded(cells: list[str], width: int) -> list[str]:
    return cells + [""] * (width - len(cells))


def _records(file: File, options: ReadOptions, rejects: Rejects) -> Iterator[tuple[list[str], Record]]:
    header = None
    for line, cells in _rows(file, options):
        if header is None:
            header = Header(file, (line, cells), options)
            if options.has_header:
                continue
        try:
            if _NO_RESULT in cells:
                place = cells.index(_NO_RESULT) + 1
                raise ValueError(f"the formula in column {place} has no saved result. Open the file and save it again.")
            if len(cells) > header.width:
                raise ValueError(f"column {len(cells)} has no name but has a value. Name it, or pass columns=[...].")
            fitted = header.fit(_padded(cells, header.width))
        except ValueError as error:
            rejects.unreadable(file.name, line, str(error), "\t".join(cells).replace(_NO_RESULT, "=").encode())
        else:
            yield header.names, Record(fitted, file.name, line, sum(map(len, cells)) + 8 * len(cells))


def _rows(file: File, options: ReadOptions) -> Generator[Row, None, None]:
    """The rows that are not empty, without the empty cells at their ends."""
    with ExitStack() as stack:
        sheet = _chosen(file, stack.enter_context(_workbook(file, results=True)), options.sheet)
        formulas, formula_line = None, 0
        for line, row in enumerate(_cells(sheet), 1):
            cells = [_text(cell) for cell in row]
            # A blank cell with a style reads just as a formula without a result does, unless formulas are asked for.
            blanks = [place for place, cell in enumerate(row) if cell.value is None and hasattr(cell, "row")]
            if blanks := [place for place in blanks if row[place].data_type != "str"]:
                formulas = formulas or _cells(stack.enter_context(_workbook(file, results=False))[sheet.title])
                written, formula_line = next(islice(formulas, line - formula_line - 1, None)), line
                for place in blanks:
                    cells[place] = _NO_RESULT * (written[place].data_type == "f")
            while cells and not cells[-1]:
                cells.pop()
            if line > file.skip_rows and any(map(str.strip, cells)):
                yield line, cells


def _cells(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some programs write wrong ones, which would cut the table short.
    yield from sheet.iter_rows()


@contextmanager
def _workbook(file: File, results: bool) -> Iterator[Any]:
    try:
        import openpyxl
    except ImportError:
        raise InputError(f"{file.name}: reading spreadsheets needs openpyxl. {install_hint('xlsx')}") from None
    with open_seekable(file) as stream:
        try:
            for member in zipfile.ZipFile(stream).infolist():
                check_expansion(file, member.file_size, member.compress_size)
            with warnings.catch_warnings(action="ignore"):  # They are about styles and other things not read here.
                book = openpyxl.load_workbook(stream, read_only=True, data_only=results, keep_links=False)
            with closing(book):
                yield book
        except (zipfile.BadZipFile, zlib.error, SyntaxError, LookupError, ValueError, TypeError, EOFError) as error:
            cause = f"not an xlsx workbook, or protected by a password, cut short or damaged ({error})."
            raise InputError(f"{file.name}: {cause}") from None


def _chosen(file: File, book: Any, wanted: str | None) -> Any:
    sheets = book.worksheets
    if wanted is not None:
        found = [sheet for sheet in sheets if sheet.title.strip().casefold() == wanted.strip().casefold()]
    else:
        visible = (sheet for sheet in sheets if sheet.sheet_state == "visible")
        found = [sheet for sheet in visible if any(cell.value is not None for row in _cells(sheet) for cell in row)]
        found = found or sheets[:1]
    if len(found) != 1:
        problem = "has several sheets with data" if found else f"has no sheet {wanted!r}"
        titles = ", ".join(repr(sheet.title) for sheet in found or sheets)
        raise InputError(f"{file.name}: {problem}. Pass sheet= as one of {titles}.")
    return found[0]


def _text(cell: Any) -> str:
    value = cell.value
    if value is None or isinstance(value, str):
        return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value or "")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return value.date().isoformat() if value.time() == datetime.time() else value.isoformat(" ")
    if isinstance(value, int | float) and abs(value) < 2**53 and value == int(value):
        shown = cell.number_format or ""  # A postcode is often a number, shown with its zeros.
        return str(int(value)).zfill(0 if shown.strip("0") else len(shown))
    return str(value)
