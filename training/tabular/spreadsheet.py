"""The reader of Excel workbooks (.xlsx)."""

import csv
import io
import re
import zipfile
import zlib

from python_calamine import CalamineError, CalamineWorkbook

from picket.training.core.errors import LimitError
from picket.training.data.sources import Document, check_expansion
from picket.training.tabular.converter import Location, format_names
from picket.training.tabular.delimited import open_csv
from picket.training.tabular.reader import ReadLimits, TableReader, iter_text_chunks

MAX_SHEET_CELLS = 50_000_000
"""A sheet is loaded as a dense matrix, so its size is the last row times the last column."""

_CELL_REFERENCE = re.compile(rb"""\br=["']([A-Za-z]*)(\d+)["']""")


def open_spreadsheet(document: Document, limits: ReadLimits) -> TableReader:
    """Open the only non-empty sheet of a workbook. Its cells follow the rules for CSV."""
    name, content = document.name, document.stream.read()
    try:
        _check_size(name, content)
        with CalamineWorkbook.from_filelike(io.BytesIO(content)) as workbook:
            sheets = {}
            for title in workbook.sheet_names:
                sheet = workbook.get_sheet_by_name(title, load_merged_cells=False)
                if rows := sheet.to_python(skip_empty_area=False):
                    sheets[title] = rows
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        reason = "the workbook is corrupt or truncated"
        raise Location(name).build_error(reason, "invalid_spreadsheet") from error
    if len(sheets) > 1:
        reason = f"the workbook has several sheets ({format_names(sheets)}). Save each as a file"
        raise Location(name).build_error(reason, "several_sheets", sheets=list(sheets))
    text = io.StringIO()
    for rows in sheets.values():
        csv.writer(text, lineterminator="\n").writerows(rows)
    text.seek(0)
    return open_csv(iter_text_chunks(text, name, limits.chunk_size), name, limits)


def _check_size(name: str, content: bytes) -> None:
    archive = zipfile.ZipFile(io.BytesIO(content))
    check_expansion(name, sum(member.file_size for member in archive.infolist()), len(content))
    for member in archive.namelist():
        columns, row_count = set(), 0
        for match in _CELL_REFERENCE.finditer(archive.read(member)):
            columns.add(match[1].upper())
            row_count = max(row_count, int(match[2][:12]))
        if row_count * max(map(_get_column_number, columns), default=0) > MAX_SHEET_CELLS:
            message = f"{name} has a sheet of over {MAX_SHEET_CELLS:,} cells. Save it as CSV."
            raise LimitError(message, code="sheet_too_large", limit=MAX_SHEET_CELLS)


def _get_column_number(letters: bytes) -> int:
    """Return 1 for column A, and 27 for column AA."""
    return sum(26**power * (letter - 64) for power, letter in enumerate(letters[:8][::-1]))
