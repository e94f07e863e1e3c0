"""An external merge sort, which bounds the memory that input of any size needs."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import ceil
from typing import IO, Any
lazy import pickle
lazy import tempfile
lazy from compression import zstd

import numpy as np
from numpy.typing import NDArray
lazy import polars as pl

from picket.training.core.errors import LimitError

BLOCKS_PER_RUN = 128
"""A merge holds one block of each run whose keys overlap the current part."""
_COMPRESSION_LEVEL = -1


@dataclass(frozen=True, slots=True)
class _Block:
    """The location in the temporary file of some rows with consecutive keys."""

    min_key: float
    offset: int
    byte_count: int


class ExternalSorter[Rows]:
    """Divides rows into parts with consecutive key ranges. The rows within a part are not sorted.

    Up to `max_row_count` rows stay in memory, and form one part. More are written as sorted runs
    to a temporary file, which has no name, so that it cannot outlive the process. Rows with equal
    keys are in one part, even if it then exceeds `max_row_count`, and keep their order. The
    boundaries of the parts do not depend on the order in which the rows were added.

    Args:
        get_keys: Returns one key for each row.
        take_rows: Returns the rows at some indices.
        concatenate: Joins any number of collections of rows, including none.
    """

    def __init__(
        self,
        get_keys: Callable[[Rows], NDArray[Any]],
        take_rows: Callable[[Rows, NDArray[np.intp]], Rows],
        concatenate: Callable[[Sequence[Rows]], Rows],
        max_row_count: int,
    ) -> None:
        self._get_keys, self._take_rows, self._concatenate = get_keys, take_rows, concatenate
        self._max_row_count = max_row_count
        self._row_count = self._buffered_count = 0
        self._buffer: list[Rows] = []
        self._blocks: list[_Block] = []
        self._file: IO[bytes] | None = None

    @property
    def has_parts(self) -> bool:
        """Whether `iter_parts` has any rows left to yield."""
        return self._row_count > 0

    def add_rows(self, rows: Rows, row_count: int) -> None:
        """Add `rows`, of which there are `row_count`."""
        if not row_count:
            return
        self._buffer.append(rows)
        self._row_count += row_count
        self._buffered_count += row_count
        if self._buffered_count > self._max_row_count:
            self._write_run()

    def iter_parts(self) -> Iterator[Rows]:
        """Yield at least one part, in ascending order of keys. Call this once, after `add_rows`.

        The parts are of about equal size. The sorter keeps no reference to a part it has yielded.
        """
        if not self._file:
            self._row_count = 0
            yield self._drain_buffer()
            return
        if self._buffer:
            self._write_run()
        part_size = ceil(self._row_count / ceil(self._row_count / self._max_row_count))
        unread = deque(sorted(self._blocks, key=lambda block: block.min_key))
        loaded: dict[int, tuple[NDArray[Any], Rows]] = {}
        with self._file as file:
            while unread or loaded:
                while unread and _count_keys_below(loaded, unread[0].min_key) < part_size:
                    block = unread.popleft()
                    loaded[block.offset] = self._read_block(file, block)
                yield self._remove_lowest_rows(loaded, part_size)

    def _drain_buffer(self) -> Rows:
        buffer, self._buffer, self._buffered_count = self._buffer, [], 0
        return self._concatenate(buffer)

    def _write_run(self) -> None:
        rows = self._drain_buffer()
        keys = self._get_keys(rows)
        order = np.argsort(keys, kind="stable")
        block_size = ceil(self._max_row_count / BLOCKS_PER_RUN)
        try:
            if not self._file:
                self._file = tempfile.TemporaryFile(prefix="picket-")  # noqa: SIM115
                weakref.finalize(self, _discard_file, self._file)
            for start in range(0, len(order), block_size):
                indices = order[start : start + block_size]
                content = pickle.dumps(self._take_rows(rows, indices))
                content = zstd.compress(content, _COMPRESSION_LEVEL)
                self._blocks.append(_Block(keys[indices[0]], self._file.tell(), len(content)))
                self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise LimitError(
                f"Sorting more than {self._max_row_count:,} rows needs a temporary file, which"
                f" cannot be written: {error}. Set TMPDIR to a directory with free space.",
                code="temporary_file_failed",
            ) from error

    def _read_block(self, file: IO[bytes], block: _Block) -> tuple[NDArray[Any], Rows]:
        file.seek(block.offset)
        # Only this object has written to the file.
        rows: Rows = pickle.loads(zstd.decompress(file.read(block.byte_count)))
        return self._get_keys(rows), rows

    def _remove_lowest_rows(
        self, loaded: dict[int, tuple[NDArray[Any], Rows]], row_count: int
    ) -> Rows:
        """Remove from `loaded` the `row_count` rows with the lowest keys, and any that tie."""
        all_keys = np.concatenate([keys for keys, _ in loaded.values()])
        last_index = min(row_count, len(all_keys)) - 1
        max_key = np.partition(all_keys, last_index)[last_index]
        self._row_count -= int(np.count_nonzero(all_keys <= max_key))
        removed = []
        # The order of the offsets is the order in which rows with equal keys were added.
        for offset in sorted(loaded):
            keys, rows = loaded[offset]
            is_removed = keys <= max_key
            if is_removed.all():
                removed.append(loaded.pop(offset)[1])
            elif is_removed.any():
                removed.append(self._take_rows(rows, np.flatnonzero(is_removed)))
                remaining = self._take_rows(rows, np.flatnonzero(~is_removed))
                loaded[offset] = keys[~is_removed], remaining
        return self._concatenate(removed)


def create_group_sorter(key: Sequence[str], max_row_count: int) -> ExternalSorter[pl.DataFrame]:
    """Return a sorter of frames that puts rows with equal values of `key` in the same part."""
    return ExternalSorter(
        # The hash of a categorical value would depend on its code, which can change.
        lambda rows: rows.select(key).cast({pl.Categorical: pl.String}).hash_rows().to_numpy(),
        lambda rows, indices: rows[indices],
        lambda parts: pl.concat(parts) if parts else pl.DataFrame(),
        max_row_count,
    )


def _count_keys_below(loaded: dict[int, tuple[NDArray[Any], Any]], bound: float) -> int:
    return sum(int(np.count_nonzero(keys < bound)) for keys, _ in loaded.values())


def _discard_file(file: IO[bytes]) -> None:
    # On a full disk, closing fails to flush data that is no longer needed.
    with suppress(OSError):
        file.close()
