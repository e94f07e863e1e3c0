"""The columnar batch of connections that sensor readers produce, with Zeek's column names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
lazy import polars as pl

from picket.training.data.addresses import format_address, pack_address
from picket.training.data.table import Labels, RowSelector

NUMERIC_COLUMNS = (
    *("ts", "id.orig_p", "id.resp_p", "duration", "orig_bytes", "resp_bytes"),
    *("orig_pkts", "orig_ip_bytes", "resp_pkts", "resp_ip_bytes", "missed_bytes"),
)
STRING_COLUMNS = (
    *("id.orig_h", "id.resp_h", "proto", "service", "conn_state", "history", "label", "detail"),
    *("local_orig", "local_resp"),
)
LABEL_COLUMNS = ("label", "detail")
LOCALITY_COLUMNS = STRING_COLUMNS[-2:]
"""Booleans, stored as text: the sensor's opinion of whether each address is internal."""
FRAME_COLUMNS = (
    *("ts", "uid", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto", "service"),
    *("duration", "orig_bytes", "resp_bytes", "conn_state", "local_orig", "local_resp"),
    *("missed_bytes", "history", "orig_pkts", "orig_ip_bytes", "resp_pkts", "resp_ip_bytes"),
    *("label", "detail"),
)
UID_BYTES = 24

ANSWERED, SYN_ERROR, REJECTED = range(3)
"""Connection outcomes, from which KDD's SYN-error and REJ-error rates are computed."""
_OUTCOME_BY_STATE = {"s0": SYN_ERROR, "sh": SYN_ERROR, "rstos0": SYN_ERROR, "rej": REJECTED}

_BOOLEAN_BY_TEXT = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}


@dataclass(frozen=True, slots=True)
class MalformedLine:
    """A log line that could not be parsed."""

    line_number: int
    message: str


@dataclass(frozen=True, slots=True)
class ConnectionBatch:
    """Connections in columnar form. The last axis of every array indexes the connections."""

    line_numbers: NDArray[np.intp]
    """The 1-based line number of each connection within its chunk of the log."""
    uids: NDArray[np.bytes_]
    numeric_values: NDArray[np.float64]
    """Shape (NUMERIC_COLUMNS, connections). A missing value is NaN."""
    string_codes: NDArray[np.int32]
    """Shape (STRING_COLUMNS, connections): indices into `vocabulary`. Unset values are empty.

    The two address rows are used only during parsing: read `sources` and `targets` instead.
    """
    vocabulary: list[str]
    sources: NDArray[np.void]
    """Packed source addresses, 16 bytes each. `targets` has the same form."""
    targets: NDArray[np.void]
    absent_columns: frozenset[str]
    """The columns that the log does not have."""

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any] | pl.DataFrame) -> ConnectionBatch:
        """Build a batch from valid, equally long columns with the names in FRAME_COLUMNS.

        An address column is text or a packed array, and a string column is text or `Labels`. An
        omitted or entirely null numeric column is absent.
        """
        if isinstance(columns, pl.DataFrame):
            columns = columns.to_dict()
        row_count = len(columns["ts"])
        numeric_values = np.full((len(NUMERIC_COLUMNS), row_count), np.nan)
        for values, name in zip(numeric_values, NUMERIC_COLUMNS, strict=True):
            if name in columns:
                values[:] = np.asarray(columns[name], np.float64)
        string_codes, vocabulary = np.zeros((len(STRING_COLUMNS), row_count), np.int32), [""]
        for codes, name in zip(string_codes[2:], STRING_COLUMNS[2:], strict=True):
            if name in columns:
                strings = _encode_strings(columns[name])
                codes[:] = strings.codes + len(vocabulary)
                vocabulary += strings.names
        is_absent = np.isnan(numeric_values).all(axis=1)
        return cls(
            line_numbers=np.arange(1, row_count + 1),
            uids=_encode_uids(columns.get("uid", [""] * row_count)),
            numeric_values=numeric_values,
            string_codes=string_codes,
            vocabulary=vocabulary,
            sources=_encode_addresses(columns["id.orig_h"]),
            targets=_encode_addresses(columns["id.resp_h"]),
            absent_columns=frozenset(compress(NUMERIC_COLUMNS, is_absent)),
        )

    @classmethod
    def concatenate(cls, batches: Sequence[ConnectionBatch]) -> ConnectionBatch:
        """Join `batches`, with one code for each distinct string and none for addresses."""
        batches = [batch for batch in batches if len(batch)]
        if not batches:
            empty = cls.from_columns({"ts": [], "id.orig_h": [], "id.resp_h": []})
            return replace(empty, absent_columns=frozenset())
        code_by_string, start = {"": 0}, 0
        string_codes = np.zeros((len(STRING_COLUMNS), sum(map(len, batches))), np.int32)
        for batch in batches:
            new_codes = np.zeros(len(batch.vocabulary), np.int32)
            for old, new in zip(batch.string_codes[2:], string_codes[2:], strict=True):
                for code in np.flatnonzero(np.bincount(old)).tolist():
                    text = batch.vocabulary[code]
                    new_codes[code] = code_by_string.setdefault(text, len(code_by_string))
                new[start : start + len(batch)] = new_codes.take(old)
            start += len(batch)
        return cls(
            line_numbers=np.concatenate([batch.line_numbers for batch in batches]),
            uids=np.concatenate([batch.uids for batch in batches]),
            numeric_values=np.hstack([batch.numeric_values for batch in batches]),
            string_codes=string_codes,
            vocabulary=list(code_by_string),
            sources=np.concatenate([batch.sources for batch in batches]),
            targets=np.concatenate([batch.targets for batch in batches]),
            absent_columns=frozenset().union(*(batch.absent_columns for batch in batches)),
        )

    def to_frame(self, columns: Sequence[str] = FRAME_COLUMNS) -> pl.DataFrame:
        """Return a frame of `columns`, with canonical addresses and null for unset values."""
        return pl.DataFrame({name: self._build_series(name) for name in columns})

    def to_categorical(self, column: str, function: Callable[[str], str] = str) -> pl.Series:
        """Return `function(value)` for a string column, or null where the result is empty."""
        strings = self.get_string_column(column)
        texts = [function(text) or None for text in strings.names]
        return pl.Series(texts, dtype=pl.Categorical).gather(strings.codes)

    def _build_series(self, column: str) -> pl.Series:
        if column == "uid":
            return _decode_uids(self.uids)
        if column in STRING_COLUMNS[:2]:
            return format_addresses(self.sources if column == "id.orig_h" else self.targets)
        if column in NUMERIC_COLUMNS:
            # Without the copy, the series would keep all of `numeric_values` in memory.
            series = pl.Series(self.get_numeric_column(column).copy(), nan_to_null=True)
            return series if column in ("ts", "duration") else series.cast(pl.Int64, strict=False)
        strings = self.get_string_column(column)
        if column in LOCALITY_COLUMNS:
            flags = [_BOOLEAN_BY_TEXT.get(text.lower()) for text in strings.names]
            series = pl.Series(flags, dtype=pl.Boolean)
        else:
            series = pl.Series([text or None for text in strings.names], dtype=pl.String)
        return series.gather(strings.codes)

    def __len__(self) -> int:
        return len(self.line_numbers)

    def take_rows(self, rows: RowSelector) -> ConnectionBatch:
        if isinstance(rows, np.ndarray) and rows.dtype == np.bool_:
            rows = np.flatnonzero(rows)
        return replace(
            self,
            line_numbers=self.line_numbers[rows],
            uids=self.uids[rows],
            numeric_values=_take_columns(self.numeric_values, rows),
            string_codes=_take_columns(self.string_codes, rows),
            sources=self.sources[rows],
            targets=self.targets[rows],
        )

    def find_unset_columns(self) -> set[str]:
        """Return the numeric and label columns in which no connection has a value."""
        is_unset = np.isnan(self.numeric_values).all(axis=1)
        labels = (name for name in LABEL_COLUMNS if not any(self.get_string_column(name).names))
        return {*compress(NUMERIC_COLUMNS, is_unset), *labels}

    def get_numeric_column(self, column: str) -> NDArray[np.float64]:
        values: NDArray[np.float64] = self.numeric_values[NUMERIC_COLUMNS.index(column)]
        return values

    def get_string_column(self, column: str) -> Labels:
        used_codes, codes = compact_codes(
            self.string_codes[STRING_COLUMNS.index(column)], len(self.vocabulary)
        )
        return Labels(tuple(self.vocabulary[code] for code in used_codes), codes)

    def map_string_column(
        self, column: str, function: Callable[[str], object], dtype: DTypeLike
    ) -> NDArray[Any]:
        """Return `function(value)` for each connection, calling it once per distinct value."""
        strings = self.get_string_column(column)
        return np.array([function(name) for name in strings.names], dtype)[strings.codes]


def compact_codes(codes: NDArray[np.int32], size: int) -> tuple[list[int], NDArray[np.int32]]:
    """Return the distinct values of `codes` and the index of each code among them.

    Equivalent to `np.unique(codes, return_inverse=True)` for codes below `size`, without sorting.
    """
    is_used = np.zeros(size, np.bool_)
    is_used[codes] = True
    return np.flatnonzero(is_used).tolist(), (is_used.cumsum(dtype=np.int32) - 1).take(codes)


def hash_addresses(addresses: NDArray[np.void]) -> NDArray[np.uint64]:
    """Hash packed addresses to 64 bits, with no collision within IPv4 or within one /64."""
    halves = np.ascontiguousarray(addresses).view("<u8")
    return mix_hash64(mix_hash64(halves[::2]) ^ halves[1::2])


def mix_hash64(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply a bijective hash finaliser, so that any subset of bits can index a hash table."""
    for _ in range(2):
        keys = (keys ^ (keys >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return keys ^ (keys >> np.uint64(32))


def classify_outcomes(connections: ConnectionBatch) -> NDArray[np.uint8]:
    """Return `ANSWERED`, `SYN_ERROR` or `REJECTED` for each connection."""
    state_outcomes = connections.map_string_column("conn_state", _get_state_outcome, np.uint8)
    # For ICMP or a lone ACK, conn_state does not show whether the target replied.
    has_no_reply = connections.get_numeric_column("resp_pkts") == 0
    is_incomplete = has_no_reply | connections.map_string_column("history", _is_half_open, np.bool_)
    return np.where(
        is_incomplete & (state_outcomes == ANSWERED), np.uint8(SYN_ERROR), state_outcomes
    )


def _take_columns(matrix: NDArray[Any], columns: RowSelector) -> NDArray[Any]:
    # Unlike indexing with an array, `take` keeps each row of the result contiguous.
    return matrix[:, columns] if isinstance(columns, slice) else matrix.take(columns, axis=1)


def _encode_strings(column: Any) -> Labels:
    if isinstance(column, Labels):
        return column
    strings = pl.Series(column).cast(pl.String).fill_null("")
    names = strings.unique(maintain_order=True)
    codes = strings.cast(pl.Enum(names)).to_physical().to_numpy().astype(np.int32)
    return Labels(tuple(names), codes)


def _encode_uids(column: Any) -> NDArray[np.bytes_]:
    if not isinstance(column, np.ndarray):
        column = pl.Series(column).cast(pl.String).fill_null("").cast(pl.Binary).to_list()
    return np.asarray(column, f"S{UID_BYTES}")


def _decode_uids(uids: NDArray[np.bytes_]) -> pl.Series:
    values = uids.tolist()
    try:
        return pl.Series(values, dtype=pl.Binary).cast(pl.String)
    except pl.exceptions.PolarsError:
        return pl.Series([uid.decode(errors="replace") for uid in values], dtype=pl.String)


def _encode_addresses(column: Any) -> NDArray[np.void]:
    if isinstance(column, np.ndarray) and column.dtype.kind == "V":
        return column
    strings = _encode_strings(column)
    packed = b"".join(pack_address(text) or bytes(16) for text in strings.names)
    return np.frombuffer(packed, "V16").take(strings.codes)


def format_addresses(addresses: NDArray[np.void], *, categorical: bool = False) -> pl.Series:
    """Return the text of packed addresses, formatting each distinct address once."""
    halves = np.ascontiguousarray(addresses).view("<u8")
    keys = pl.DataFrame({"high": halves[::2], "low": halves[1::2]}).with_row_index("row")
    first_rows = keys.select(pl.first("row").over("high", "low")).to_series().to_numpy()
    distinct_rows, indices = compact_codes(first_rows.astype(np.int32), len(addresses))
    texts = list(map(format_address, addresses[distinct_rows].tolist()))
    return pl.Series(texts, dtype=pl.Categorical if categorical else pl.String).gather(indices)


def _get_state_outcome(state: str) -> int:
    return _OUTCOME_BY_STATE.get(state.lower(), ANSWERED)


def _is_half_open(history: str) -> bool:
    """Return whether Zeek's `history` shows a SYN from the source but no ACK or data."""
    return "S" in history and "A" not in history and "D" not in history
