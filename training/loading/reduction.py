"""Reduces sensor data to connections and names, so that no URL, credential or payload is stored.

The result is a zstd-compressed Zeek log that declares the original kind of sensor. Reading it gives
the same connections and events as reading the original.
"""

import io
import tempfile
from collections.abc import Iterable, Iterator
from compression import zstd
from contextlib import closing
from functools import partial
from itertools import chain
from typing import IO, Any

lazy import polars as pl

from picket.training.core.errors import InputError
from picket.training.data.sources import Source
from picket.training.loading.inputs import Inputs, open_inputs
lazy from picket.training.loading.sensor_data import ReadReport, SensorData, read_sensor_parts
lazy from picket.training.sensors.zeek import create_zeek_format
lazy from picket.training.sensors.zeek_export import CHUNK_ROW_COUNT, iter_zeek_chunks

CHUNK_BYTES = 2**20


def reduce_file(file: IO[bytes], name: str, label_column: str | None = None) -> Iterator[bytes]:
    """Return the chunks of `file`: reduced if it contains sensor data, and otherwise unchanged.

    Sensor data is read to its end before this function returns. `file` need not be seekable.
    """
    chunks = _iter_file_chunks(file, name, label_column)
    return chain([next(chunks, b"")], chunks)


def reduce_sensor_data(
    inputs: Inputs, report: ReadReport, label_column: str | None = None
) -> Iterator[bytes]:
    """Read `inputs` into `report`, and return the chunks of the reduced log.

    Args:
        label_column: The column that contains the labels, if it is not `label`.
    """
    parts = read_sensor_parts(inputs, report, label_column=label_column)
    if not report.row_count:
        raise InputError(f"{inputs.name} contains no connections or names.", code="no_records")
    encode_part = partial(_encode_part, label_column=create_zeek_format(label_column).label_column)
    return _compress_chunks(chain.from_iterable(map(encode_part, parts)))


def _iter_file_chunks(file: IO[bytes], name: str, label_column: str | None) -> Iterator[bytes]:
    with tempfile.SpooledTemporaryFile(CHUNK_BYTES) as prefix:
        reader = _CopyingReader(file, prefix)
        with closing(open_inputs([Source(name, lambda: io.BufferedReader(reader))])) as inputs:
            if inputs.kind:
                reader.copy = None
                yield from reduce_sensor_data(inputs, ReadReport(), label_column)
                return
        prefix.seek(0)
        for stream in (prefix, file):
            yield from iter(partial(stream.read, CHUNK_BYTES), b"")


def _encode_part(part: SensorData, label_column: str) -> Iterator[bytes]:
    """Yield connections as TSV, whose header preserves the absent columns, and events as JSON."""
    yield f"#source\t{part.kind}\n".encode()
    for log_name, batch in (("conn", part.connections), ("open_conn", part.open_connections)):
        for start in range(0, len(batch), CHUNK_ROW_COUNT):
            frame = batch.take_rows(slice(start, start + CHUNK_ROW_COUNT)).to_frame()
            frame = frame.drop(batch.absent_columns, strict=False).with_columns(
                pl.col(pl.String).str.replace_all(r"[\t\r\n]", " "),
                pl.col(pl.Boolean).cast(pl.UInt8),
            )
            names = {"label": label_column, "detail": "detailedlabel"}
            header = "\t".join(names.get(name, name) for name in frame.columns)
            rows = frame.write_csv(
                include_header=False, separator="\t", null_value="-", quote_style="never"
            )
            yield f"#path\t{log_name}\n#fields\t{header}\n{rows}".encode()
    no_connections = part.connections.take_rows(slice(0)).to_frame()
    for lines, _ in iter_zeek_chunks(part.kind, no_connections, no_connections, part.events):
        yield lines


def _compress_chunks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    compressor = zstd.ZstdCompressor()
    yield from filter(None, map(compressor.compress, chunks))
    yield compressor.flush()


class _CopyingReader(io.RawIOBase):
    """Reads `file`, and writes the same bytes to `copy` until that attribute is set to None."""

    def __init__(self, file: IO[bytes], copy: IO[bytes]) -> None:
        self._file = file
        self.copy: IO[bytes] | None = copy

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        if self.copy is not None:
            self.copy.write(data)
        buffer[: len(data)] = data
        return len(data)
