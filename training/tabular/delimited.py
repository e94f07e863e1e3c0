"""Readers for CSV and ARFF, with detection of the separator, title lines and header.

polars parses large, well-formed chunks. The `csv` module parses all others and locates errors.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain, islice
from typing import Protocol, Self

lazy import polars as pl

from picket.training.core.errors import InputError
from picket.training.tabular.cells import format_value
from picket.training.tabular.columns import check_column_count, deduplicate_names
from picket.training.tabular.converter import (
    CONVERSION_BATCH_ROWS,
    Location,
    Matrix,
    ReadWarnings,
    Row,
    RowConverter,
    build_field_count_error,
)
from picket.training.tabular.reader import (
    DEFAULT_LIMITS,
    SAMPLE_ROW_COUNT,
    ReadLimits,
    TableReader,
    skip_truncated_line,
)

type NumberedRow = tuple[int, list[str]]
"""A row's line number and its cells."""

_DIALECT_SAMPLE_CHARACTERS = 1 << 14
_HEADER_SAMPLE_ROWS = 12
_MAX_CARRY_OVER_CHARACTERS = 1 << 15
_ALTERNATIVE_SEPARATORS = ";\t|"
# These match a whole cell such as 0,05, but not 1,234, whose comma may separate thousands.
_DECIMAL_COMMA_TEMPLATE = r'(?:^|[{0}])"?-?(?![1-9]\d{{0,2}},\d{{3}}\b)\d+,\d+"?(?:$|[{0}])'
_QUOTED_DECIMAL_COMMA = re.compile(r'"-?(?![1-9]\d{0,2},\d{3}")\d+,\d+"')
_NUMERIC_CELL = re.compile(r"\s*+[+-]?[.,]?\d[\d.,]*+(?:[eE][+-]?\d++)?\s*+")
_NFDUMP_SUMMARY = re.compile(r"\nSummary\nflows,bytes,packets,.*\n.*")
_ARFF_ATTRIBUTE = re.compile(
    r"""^[ \t]*@attribute\s+(?:'([^'\n]*)'|"([^"\n]*)"|(\S+))""", re.I | re.M
)
_ARFF_DATA = re.compile(r"^[ \t]*@data[ \t]*\n", re.I | re.M)
_ARFF_COMMENT = re.compile(r"^%.*", re.M)


class CsvReader(Iterator[list[str]], Protocol):
    """The result of `csv.reader`, for which the `csv` module exports no type."""

    @property
    def line_num(self) -> int: ...


@dataclass(frozen=True)
class Dialect:
    """The separator, quote character and decimal mark of a delimited table."""

    separator: str = ","
    quote: str = '"'
    decimal_comma: bool = False

    @classmethod
    def from_sample(cls, text: str) -> Self:
        """Detect the separator and the decimal mark from the start of a table."""
        head = text[:_DIALECT_SAMPLE_CHARACTERS]
        separator = max(_ALTERNATIVE_SEPARATORS, key=head.count)
        # A table with decimal commas can have about as many commas as separators.
        if 2 * head.count(separator) > head.count(","):
            pattern = _DECIMAL_COMMA_TEMPLATE.format(separator)
            match = "," in text and re.search(pattern, text, re.MULTILINE)
            return cls(separator, decimal_comma=bool(match))
        return cls(decimal_comma='"' in head and bool(_QUOTED_DECIMAL_COMMA.search(head)))

    def create_reader(self, text: str) -> CsvReader:
        """Return a reader of `text`. It is strict, so that an unclosed quote raises csv.Error."""
        return csv.reader(
            _iter_lines(text),
            delimiter=self.separator,
            quotechar=self.quote,
            skipinitialspace=True,
            strict=True,
        )


@dataclass(frozen=True)
class HeaderInfo:
    """The header of a table, if it has one, and the position of its first record."""

    column_names: list[str] | None
    column_count: int
    line_count: int
    """The number of lines before the first record."""

    @classmethod
    def detect_header(cls, text: str, dialect: Dialect) -> Self:
        """Skip title rows; the next row is the header if none of its cells is a number."""
        reader = dialect.create_reader(text)
        numbered_rows = ((reader.line_num, row) for row in reader if not _is_blank(row))
        sample = list(islice(numbered_rows, _HEADER_SAMPLE_ROWS))
        if not sample:
            return cls(None, 0, 0)
        line_numbers, rows = zip(*sample, strict=True)
        check_column_count(max(map(len, rows)))
        max_non_empty_count = max(map(_count_non_empty_cells, rows))
        title_count = 0
        while _is_title_row(rows[title_count], max_non_empty_count):
            title_count += 1
        line_number, first_row = sample[title_count]
        if not any(map(_NUMERIC_CELL.fullmatch, first_row)):
            return cls(first_row, len(first_row), line_number)
        # pandas writes 0, 1, 2, ... as the header of unnamed columns.
        if len(first_row) > 2 and first_row == list(map(str, range(len(first_row)))):
            return cls(None, len(first_row), line_number)
        # Without a header, only single-cell rows are titles: others may be truncated records.
        skipped_count = 0
        while skipped_count < title_count and _count_non_empty_cells(rows[skipped_count]) == 1:
            skipped_count += 1
        row_lengths = list(map(len, rows[skipped_count:]))
        line_count = line_numbers[skipped_count - 1] if skipped_count else 0
        return cls(None, max(row_lengths, key=row_lengths.count), line_count)


def open_csv(
    chunks: Iterator[str],
    file_name: str | None,
    limits: ReadLimits = DEFAULT_LIMITS,
    on_truncated: Callable[[], None] = lambda: None,
) -> TableReader:
    """Open a CSV table from chunks of whole lines.

    If the last line has no newline and is incomplete, it is skipped and `on_truncated` is called.
    """
    chunks = (_NFDUMP_SUMMARY.sub("\n\n\n", chunk) for chunk in chunks)
    first_chunk = next(chunks, "")
    if "\n" not in first_chunk.lstrip():
        # The only line determines the column count, so it is treated as complete.
        first_chunk += "\n"
    dialect = Dialect.from_sample(first_chunk)
    try:
        header = HeaderInfo.detect_header(first_chunk, dialect)
    except csv.Error as error:
        raise _build_syntax_error(Location(file_name), error) from None
    records = first_chunk.split("\n", header.line_count)[-1]
    return _open_records(chain([records], chunks), file_name, dialect, header, limits, on_truncated)


def open_arff(
    chunks: Iterator[str], file_name: str, limits: ReadLimits, on_truncated: Callable[[], None]
) -> TableReader:
    """Open a dense ARFF table. The attribute names are the header; their types are ignored."""
    chunks = (_ARFF_COMMENT.sub("", chunk) if "%" in chunk else chunk for chunk in chunks)
    first_chunk = next(chunks, "")
    data_marker = _ARFF_DATA.search(first_chunk)
    if not data_marker:
        raise Location(file_name).build_error("the ARFF header has no @data line", "invalid_arff")
    attributes = _ARFF_ATTRIBUTE.findall(first_chunk, 0, data_marker.start())
    names = ["".join(groups) for groups in attributes]
    header = HeaderInfo(names, len(names), first_chunk.count("\n", 0, data_marker.end()))
    records = first_chunk[data_marker.end() :]
    dialect = Dialect(quote='"' if '"' in records else "'")
    return _open_records(chain([records], chunks), file_name, dialect, header, limits, on_truncated)


def _open_records(
    chunks: Iterator[str],
    file_name: str | None,
    dialect: Dialect,
    header: HeaderInfo,
    limits: ReadLimits,
    on_truncated: Callable[[], None],
) -> TableReader:
    is_truncated = partial(_is_truncated_row, dialect, header.column_count)
    chunks = skip_truncated_line(chunks, is_truncated, on_truncated)
    return _DelimitedParser(file_name, dialect, header, next(chunks), chunks, limits).to_reader()


def _is_truncated_row(dialect: Dialect, column_count: int, preceding_text: str, line: str) -> bool:
    """Return whether `line` ends inside a quoted cell or before its last cell."""
    if preceding_text.count(dialect.quote) % 2:
        return False  # `line` continues a quoted cell.
    try:
        row = next(dialect.create_reader(f"{line}\n"))
    except csv.Error:
        return line.count(dialect.quote) % 2 == 1
    if _is_blank(row):
        return False
    if len(row) == column_count and preceding_text and line.endswith(dialect.separator):
        # The last cell is a missing value only if other rows also have none.
        return f"{dialect.separator}\n" not in preceding_text
    return len(row) < column_count


@dataclass(frozen=True)
class _DelimitedParser:
    file_name: str | None
    dialect: Dialect
    header: HeaderInfo
    first_chunk: str
    remaining_chunks: Iterator[str]
    limits: ReadLimits

    def to_reader(self) -> TableReader:
        names = self.header.column_names
        header = deduplicate_names(tuple(names)) if names else None
        return TableReader(
            self.file_name, header, self.header.column_count, self.read_sample, self.read_matrices
        )

    def read_sample(self) -> list[Row]:
        numbered_rows = self._iter_rows(self.first_chunk, self.header.line_count)
        rows = (row for _, row in islice(numbered_rows, SAMPLE_ROW_COUNT))
        if self.dialect.decimal_comma:
            rows = (list(map(_replace_decimal_comma, row)) for row in rows)
        return [row for row in rows if len(row) == self.header.column_count]

    def read_matrices(
        self, converter: RowConverter, columns: tuple[str, ...], warnings: ReadWarnings
    ) -> Iterator[Matrix]:
        indices = converter.locate_features(columns, self.file_name, warnings)
        line_offset = self.header.line_count
        chunks = chain([self.first_chunk], self.remaining_chunks)
        for chunk in _align_chunks_to_records(chunks, self.dialect.quote):
            values = None
            if len(chunk) >= self.limits.min_polars_characters and not chunk.isspace():
                values = self._parse_with_polars(chunk, len(columns), indices, converter, warnings)
            if values is not None:
                yield values
            elif not chunk.isspace():
                rows = self._iter_rows(chunk, line_offset)
                for batch in batched(rows, CONVERSION_BATCH_ROWS, strict=False):
                    yield self._convert_rows(batch, columns, indices, converter, warnings)
            line_offset += chunk.count("\n")

    def _iter_rows(self, chunk: str, line_offset: int) -> Iterator[NumberedRow]:
        """Yield the records, skipping blank rows and the headers of concatenated files."""
        reader, names = self.dialect.create_reader(chunk), self.header.column_names
        line_number = line_offset
        try:
            for row in reader:
                line_number = line_offset + reader.line_num
                if not _is_blank(row) and not (names and _is_repeated_header(row, names)):
                    yield line_number, row
        except csv.Error as error:
            location = Location(self.file_name, "line", line_number + 1)
            raise _build_syntax_error(location, error) from None

    def _convert_rows(
        self,
        numbered_rows: Sequence[NumberedRow],
        columns: tuple[str, ...],
        indices: list[int],
        converter: RowConverter,
        warnings: ReadWarnings,
    ) -> Matrix:
        column_count, rows = len(columns), []
        is_prefix = indices == list(range(len(indices)))
        for line_number, row in numbered_rows:
            has_extra_cells = len(row) > column_count and not _is_blank(row[column_count:])
            if len(row) < column_count or has_extra_cells:
                location = Location(self.file_name, "line", line_number)
                raise build_field_count_error(location, len(row), columns, [column_count])
            rows.append(row[: len(indices)] if is_prefix else [row[index] for index in indices])
        line_numbers = [line_number for line_number, _ in numbered_rows]
        if self.dialect.decimal_comma:
            for line_number, row in zip(line_numbers, rows, strict=True):
                self._normalise_decimal_marks(row, line_number, converter)
        return converter.convert_rows(
            rows, warnings, self.file_name, "line", line_numbers, strict_types=False
        )

    def _normalise_decimal_marks(
        self, row: list[str], line_number: int, converter: RowConverter
    ) -> None:
        """Replace decimal commas in place. A point is rejected: it may separate thousands."""
        for index, feature in enumerate(converter.schema.features):
            if feature.kind == "category":
                continue
            if "." in row[index]:
                value = format_value(row[index])
                raise Location(self.file_name, "line", line_number).build_error(
                    f"{format_value(feature.name)} is {value}, but other numbers have decimal"
                    " commas. Save the table without thousands separators",
                    "ambiguous_number",
                    column=feature.name,
                    value=value,
                )
            row[index] = _replace_decimal_comma(row[index])

    def _parse_with_polars(
        self,
        chunk: str,
        column_count: int,
        indices: list[int],
        converter: RowConverter,
        warnings: ReadWarnings,
    ) -> Matrix | None:
        """Parse `chunk`, or return None if the result could differ from the `csv` module's."""
        separator, quote = self.dialect.separator, self.dialect.quote
        features = zip(indices, converter.schema.features, strict=True)
        numeric_indices = {index for index, feature in features if feature.kind == "number"}
        # Without a numeric column, polars would parse a repeated header as a record.
        if not numeric_indices:
            return None
        has_quotes = quote in chunk
        # polars expands each blank line to a row of nulls, and reads a quote after a space as text.
        if chunk.count("\n") * column_count > len(chunk) or (has_quotes and f" {quote}" in chunk):
            return None
        data = chunk.encode()
        string_schema = {str(index): pl.String for index in range(column_count)}
        try:
            frame = pl.read_csv(
                data,
                has_header=False,
                separator=separator,
                quote_char=quote if has_quotes else None,
                decimal_comma=self.dialect.decimal_comma,
                schema=string_schema | {str(index): pl.Float64 for index in numeric_indices},
            )
        except pl.exceptions.PolarsError, pl.exceptions.PanicException:
            return None
        # polars pads a short row with nulls, which look like missing values.
        if frame.to_series(column_count - 1).has_nulls():
            if has_quotes or chunk.count(separator) != len(frame) * (column_count - 1):
                return None
            if frame.select(pl.all_horizontal(pl.all().is_null()).any()).item():
                return None
        # polars accepts both decimal marks, so search the unparsed cells for a point.
        if self.dialect.decimal_comma:
            strings = pl.read_csv(data, has_header=False, separator=separator, schema=string_schema)
            numeric_columns = map(strings.to_series, numeric_indices)
            if any(column.str.contains(".", literal=True).any() for column in numeric_columns):
                return None
        return converter.convert_series(list(map(frame.to_series, indices)), warnings)


def _align_chunks_to_records(chunks: Iterable[str], quote: str) -> Iterator[str]:
    """Move a record whose quoted cell spans two chunks into the second chunk."""
    carry_over = ""
    for chunk in chunks:
        chunk, carry_over = carry_over + chunk, ""
        if quote in chunk and chunk.count(quote) % 2:
            min_start = len(chunk) - _MAX_CARRY_OVER_CHARACTERS
            start = chunk.rfind("\n", 0, chunk.rindex(quote)) + 1
            while start and chunk.count(quote, start) % 2 == 0 and start > min_start:
                start = chunk.rfind("\n", 0, start - 1) + 1
            if start > min_start:
                chunk, carry_over = chunk[:start], chunk[start:]
        yield chunk
    if carry_over:
        yield carry_over


def _build_syntax_error(location: Location, error: csv.Error) -> InputError:
    return location.build_error(f"{error}; check for an unclosed quote", "invalid_csv")


def _iter_lines(text: str) -> Iterator[str]:
    start = 0
    while end := text.find("\n", start) + 1:
        yield text[start:end]
        start = end


def _replace_decimal_comma(cell: str) -> str:
    return cell.replace(",", ".") if _NUMERIC_CELL.fullmatch(cell) else cell


def _count_non_empty_cells(row: list[str]) -> int:
    return len(row) - row.count("")


def _is_blank(row: Sequence[str]) -> bool:
    return not any(map(str.strip, row))


def _is_title_row(row: list[str], max_non_empty_count: int) -> bool:
    return 2 * _count_non_empty_cells(row) <= max_non_empty_count and not _NUMERIC_CELL.fullmatch(
        row[0]
    )


def _is_repeated_header(row: list[str], header: list[str]) -> bool:
    return row[0].lstrip("\ufeff ") == header[0] and row[1:] == header[1:]
