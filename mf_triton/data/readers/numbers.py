"""Columns of text or numbers as ratings and times. What cannot be read becomes NaN or null."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_triton.data.ids import TEXT

NUMBER = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"
THOUSANDS_OR_DECIMALS = r"^[+-]?[1-9]\d{0,2},\d{3}$"
ISO_DATE = r"^\d{4}-\d\d-\d\d([T ]\d\d(:\d\d(:\d\d(\.\d{1,6})?)?)?)?$"
UTC_OFFSET = r"(Z|[+-]\d\d:?\d\d)$"


def as_numbers(column: pa.Array, decimal_commas: bool = False) -> Any:
    """Float64. `1,234` is read only where commas are known to be decimal."""
    try:
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowNotImplementedError:
        return np.full(len(column), np.nan)
    except pa.ArrowInvalid:
        text = pc.replace_substring(column.cast(TEXT), "\N{MINUS SIGN}", "-")
    readable = pc.match_substring_regex(text, NUMBER)
    if not decimal_commas or pc.any(pc.match_substring(text, ".")).as_py():
        readable = pc.and_not(readable, pc.match_substring_regex(text, THOUSANDS_OR_DECIMALS))
    return as_numbers(pc.if_else(readable, pc.replace_substring(text, ",", "."), None))


def as_times(column: pa.Array) -> Any:
    """Float64 in the order of the times: numbers as they are, dates as seconds."""
    if pa.types.is_temporal(column.type):
        return as_numbers(column.cast(pa.timestamp("us"), safe=False).cast(pa.int64())) / 1e6
    times = as_numbers(column)
    if not np.isnan(times).any():
        return times
    text = column.cast(TEXT)
    local = pc.replace_substring_regex(text, UTC_OFFSET, "")
    zoned = pc.if_else(pc.equal(local, text), None, text)
    for dates, kind in ((zoned, pa.timestamp("us", "UTC")), (text, pa.timestamp("us"))):
        wanted = pc.and_(pc.match_substring_regex(local, ISO_DATE), np.isnan(times))
        times = np.fmax(times, _seconds(pc.if_else(wanted, dates, None), kind))
    return times


def _seconds(dates: pa.Array, kind: pa.DataType) -> Any:
    """Arrow refuses a whole column for one impossible date, so find those by halving."""
    try:
        return as_numbers(dates.cast(kind).cast(pa.int64())) / 1e6
    except pa.ArrowInvalid:
        if half := len(dates) // 2:
            return np.concatenate([_seconds(dates[:half], kind), _seconds(dates[half:], kind)])
        return np.array([np.nan])
