"""Converts a Parquet table of connections, such as an exported conn.log, for the Zeek reader."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO

import polars as pl

from picket.training.data.sources import HEAD_BYTES, Document, check_expansion
from picket.training.sensors.zeek import REQUIRED_COLUMNS, ZeekFormat


@contextmanager
def open_parquet_log(document: Document) -> Iterator[Document]:
    """Yield a Parquet `document` as CSV if it has conn.log's columns, and otherwise unchanged."""
    with tempfile.NamedTemporaryFile() as parquet_file, tempfile.TemporaryFile() as csv_file:
        shutil.copyfileobj(document.stream, parquet_file)
        parquet_file.flush()
        is_log = _convert_log(document.name, parquet_file, csv_file)
        stream: IO[bytes] = csv_file if is_log else parquet_file
        stream.seek(0)
        head = stream.read(HEAD_BYTES)
        stream.seek(0)
        yield replace(document, head=head, stream=stream)


def _convert_log(name: str, parquet_file: IO[bytes], csv_file: IO[bytes]) -> bool:
    """Write the rows to `csv_file`. Return False if `parquet_file` is not a valid conn.log."""
    try:
        frame = pl.scan_parquet(parquet_file.name, glob=False)
        schema = frame.collect_schema()
        names = tuple(key for key, dtype in schema.items() if not dtype.is_nested())
        if not set(REQUIRED_COLUMNS) <= set(ZeekFormat(declared_columns=names).normalise_columns()):
            return False
        row_count = frame.select(pl.len()).collect().item()
        check_expansion(name, row_count * len(names), parquet_file.tell())
        frame.select(names).select(pl.exclude(pl.Binary)).sink_csv(csv_file, null_value="-")
    except pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError:
        # The table reader reports the corrupt file.
        return False
    return True
