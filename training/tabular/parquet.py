"""The Parquet reader."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl

from picket.training.data.sources import Document, check_expansion
from picket.training.tabular.columns import deduplicate_names
from picket.training.tabular.converter import Location, Matrix, ReadWarnings, Row, RowConverter
from picket.training.tabular.reader import SAMPLE_ROW_COUNT, TableReader

_BATCH_CELL_COUNT = 4_000_000


@contextmanager
def open_parquet(document: Document) -> Iterator[TableReader]:
    """Open a Parquet table through a temporary copy, because the format needs random access."""
    name = document.name
    with tempfile.NamedTemporaryFile(suffix=".parquet") as temporary_file:
        shutil.copyfileobj(document.stream, temporary_file)
        temporary_file.flush()
        lazy_frame = pl.scan_parquet(temporary_file.name, glob=False)
        with _translate_errors(name):
            column_names = lazy_frame.collect_schema().names()
            row_count = lazy_frame.select(pl.len()).collect().item()
        header = deduplicate_names(tuple(column_names))
        check_expansion(name, row_count * len(header), temporary_file.tell())

        def read_slice(offset: int, length: int) -> pl.DataFrame:
            with _translate_errors(name):
                frame = lazy_frame.slice(offset, length).collect()
                return pl.DataFrame([_cast_column(column) for column in frame])

        def read_sample() -> list[Row]:
            return list(read_slice(0, SAMPLE_ROW_COUNT).rows())

        def read_matrices(
            converter: RowConverter, columns: tuple[str, ...], warnings: ReadWarnings
        ) -> Iterator[Matrix]:
            indices = converter.locate_features(columns, name, warnings)
            batch_size = _BATCH_CELL_COUNT // len(header)
            for offset in range(0, row_count, batch_size):
                frame = read_slice(offset, batch_size)[:, indices]
                values = converter.convert_series(frame.get_columns(), warnings)
                if values is None:
                    record_numbers = range(offset + 1, offset + 1 + len(frame))
                    values = converter.convert_rows(
                        frame.rows(), warnings, name, "record", record_numbers, strict_types=False
                    )
                yield values

        yield TableReader(name, header, len(header), read_sample, read_matrices)


def _cast_column(column: pl.Series) -> pl.Series:
    """Cast numbers and booleans to floats, nested and binary values to null, others to strings."""
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column.cast(pl.Float64)
    if column.dtype.is_nested() or column.dtype == pl.Binary:
        return pl.Series(column.name, [None] * len(column), pl.String)
    return column.dt.to_string() if column.dtype.is_temporal() else column.cast(pl.String)


@contextmanager
def _translate_errors(file_name: str) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        reason = "the Parquet file is corrupt or truncated"
        raise Location(file_name).build_error(reason, "invalid_parquet") from error
