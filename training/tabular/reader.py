"""The interface that every table format implements, and chunked reading of text."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from picket.training.core.errors import InputError, LimitError
from picket.training.data.schema import KDD_SCHEMA
from picket.training.tabular.columns import list_headerless_layouts
from picket.training.tabular.converter import (
    Location,
    Matrix,
    ReadWarnings,
    Row,
    RowConverter,
    build_field_count_error,
    build_missing_features_error,
)

SAMPLE_ROW_COUNT = 2000
MAX_LINE_CHARACTERS = 1 << 19
"""Shorter lines and JSON records are always accepted. Those twice as long are always rejected."""
_KDD_PROTOCOLS = ("tcp", "udp", "icmp")


@dataclass(frozen=True)
class ReadLimits:
    """Buffer sizes and thresholds. They affect speed and memory use, not the rows that are read."""

    chunk_size: int = 4 << 20
    """Characters of a table, or bytes of a sensor log, that are parsed in one batch."""
    min_polars_characters: int = 1 << 15
    """The CSV chunk length from which polars is faster than `csv`, despite its call overhead."""
    max_memory_bytes: int = 512 << 20
    """A larger training table is stored in a memory-mapped temporary file."""


DEFAULT_LIMITS = ReadLimits()


@dataclass(frozen=True)
class TableReader:
    """An open table in any format. `file_name` is None for in-memory input."""

    file_name: str | None
    header: tuple[str, ...] | None
    column_count: int
    read_sample: Callable[[], Sequence[Row]]
    """Returns the first rows, each of `column_count` cells, for schema inference."""
    read_matrices: Callable[[RowConverter, tuple[str, ...], ReadWarnings], Iterator[Matrix]]
    """Given the result of `resolve_columns`, yields all rows in batches. Call it only once."""

    @property
    def name(self) -> str:
        return str(Location(self.file_name))

    def resolve_columns(self, converter: RowConverter) -> tuple[str, ...]:
        """Return the header or, without one, the schema's layout with this many columns."""
        schema, layouts = converter.schema, converter.headerless_layouts
        if not self.column_count:
            raise InputError(f"{self.name} contains no records.", code="no_records")
        if self.header:
            return self.header
        if self.column_count in layouts:
            return layouts[self.column_count]
        if schema.source != "kdd" and (kdd_columns := self.detect_kdd_columns()):
            return kdd_columns
        if window_features := [feature for feature in schema.features if feature.windowed]:
            raise build_missing_features_error(Location(self.file_name), window_features)
        location = Location(self.file_name, "line", 1)
        raise build_field_count_error(location, self.column_count, layouts[min(layouts)], layouts)

    def detect_kdd_columns(self) -> tuple[str, ...] | None:
        """Return KDD's column names if the column count matches and column 2 is a protocol."""
        columns = list_headerless_layouts(KDD_SCHEMA).get(self.column_count)
        if columns is None:
            return None
        second_cells = (str(row[1]).strip().lower() for row in self.read_sample())
        return columns if any(cell in _KDD_PROTOCOLS for cell in second_cells) else None


def open_text(stream: IO[bytes]) -> IO[str]:
    """Decode `stream` as UTF-8, skipping a byte-order mark and replacing invalid bytes."""
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace")


def iter_text_chunks(
    text: IO[str], file_name: str | None, chunk_size: int, *, add_final_newline: bool = True
) -> Iterator[str]:
    """Yield chunks of about `chunk_size` characters, each ending with a newline.

    Without `add_final_newline`, the last chunk ends as `text` does.
    """
    while chunk := text.read(chunk_size):
        if not chunk.endswith("\n"):
            chunk += text.readline(2 * MAX_LINE_CHARACTERS)
        # One search per `MAX_LINE_CHARACTERS` is much faster than measuring every line.
        for start in range(0, len(chunk) - MAX_LINE_CHARACTERS, MAX_LINE_CHARACTERS):
            if chunk.find("\n", start, start + MAX_LINE_CHARACTERS) < 0:
                raise LimitError(
                    f"{Location(file_name)} has a line of over {MAX_LINE_CHARACTERS:,} characters.",
                    code="line_too_long",
                    limit=MAX_LINE_CHARACTERS,
                )
        yield chunk + "\n" if add_final_newline and not chunk.endswith("\n") else chunk


def skip_truncated_line(
    chunks: Iterable[str],
    is_truncated: Callable[[str, str], bool],
    on_truncated: Callable[[], None],
) -> Iterator[str]:
    """Yield `chunks`, with an unterminated last line either terminated or removed.

    Args:
        is_truncated: Given the chunk's complete lines and that line, returns whether to remove it.
        on_truncated: Called if the line is removed.
    """
    for chunk in chunks:
        line_start = chunk.rfind("\n") + 1
        if line_start == len(chunk):
            yield chunk
        elif is_truncated(chunk[:line_start], chunk[line_start:]):
            on_truncated()
            yield chunk[:line_start]
        else:
            yield chunk + "\n"
