"""Columns of text or numbers as ratings and times. What cannot be read becomes NaN or null."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_triton.data.ids import TEXT
from mf_triton.errors import UserError

NUMBER = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"
# Whether the mark in such a number parts its thousands or its decimals, the number cannot say.
AMBIGUOUS = r"^[+-]?[1-9]\d{0,2}MARK\d{3}$"
GROUPED = r"^[+-]?[1-9]\d{0,2}(MARK\d{3})+([.,]\d*)?$"
ISO_DATE = r"^\d{4}-\d\d-\d\d([T ]\d\d(:\d\d(:\d\d(\.\d{1,6})?)?)?)?$"
UTC_OFFSET = r"(Z|[+-]\d\d:?\d\d)$"
# Other ways to write what ISO does: a zone's name, a space before the zone, nanoseconds, slashes.
RESPELLINGS = {
    r" ?(UTC|GMT)$": "Z",
    r" ([+-]\d\d:?\d\d)$": r"\1",
    r"(:\d\d(\.\d+)?[+-]\d\d)$": r"\1:00",
    r"(\.\d{6})\d+": r"\1",
    r"^(\d{4})/(\d\d)/(\d\d)": r"\1-\2-\3",
}


def as_numbers(column: pa.Array, decimal: str | None = None, *, semicolons: bool = False) -> Any:
    """Float64. `1,234` is read only where the `decimal` mark is given, or `semicolons` imply it."""
    if decimal and column.type == TEXT:
        thousands = "," if decimal == "point" else "."
        is_grouped = _matches(column, GROUPED, thousands)
        is_plain = pc.invert(pc.match_substring(column, thousands))
        column = pc.if_else(pc.or_(is_grouped, is_plain), column, None)
        column = pc.replace_substring(pc.replace_substring(column, thousands, ""), ",", ".")
    try:
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowNotImplementedError:
        return np.full(len(column), np.nan)
    except pa.ArrowInvalid:
        text = pc.replace_substring(column.cast(TEXT), "\N{MINUS SIGN}", "-")
    readable = pc.match_substring_regex(text, NUMBER)
    if not semicolons or pc.any(pc.match_substring(text, ".")).as_py():
        readable = pc.and_not(readable, _matches(text, AMBIGUOUS, ","))
    return as_numbers(pc.if_else(readable, pc.replace_substring(text, ",", "."), None))


def has_unclear_point(column: pa.Array, *, counts: bool) -> Any:
    """Which values of a file with semicolons are such as 1.200, whose point may part thousands.

    A point is decimal if another value shows it, or if every rating has three decimals.
    """
    if points := pc.sum(pc.match_substring(column, ".")).as_py():
        grouped = _matches(column, GROUPED, ".").fill_null(False).to_numpy(False)
        if grouped.sum() == points and (counts or points < len(column)):
            return grouped
    return np.zeros(len(column), bool)


def _matches(text: pa.Array, pattern: str, mark: str) -> pa.Array:
    return pc.match_substring_regex(text, pattern.replace("MARK", f"[{mark}]"))


def as_times(column: pa.Array, time_format: str | None = None) -> Any:
    """Float64 in the order of the times: numbers as they are, dates as seconds."""
    if pa.types.is_temporal(column.type):
        return as_numbers(column.cast(pa.timestamp("us"), safe=False).cast(pa.int64())) / 1e6
    if time_format is not None:
        return _by_format(column.cast(TEXT), time_format)
    times = as_numbers(column)
    if not np.isnan(times).any():
        return times
    text = column.cast(TEXT)
    times = _with_iso_dates(text, times)
    if np.isnan(times).any():
        for pattern, spelling in RESPELLINGS.items():
            text = pc.replace_substring_regex(text, pattern, spelling)
        times = _with_iso_dates(text, times)
    return times


def _by_format(text: pa.Array, time_format: str) -> Any:
    import pandas as pd  # Arrow's own `strptime` lacks fractions of a second.

    try:
        dates = pd.to_datetime(text.to_pandas(), format=time_format, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise UserError(f"dataset.time_format={time_format} is not valid: {error}.") from error
    return as_times(pa.array(dates))


def _with_iso_dates(text: pa.Array, times: Any) -> Any:
    """The times, with those that are NaN read from the text if they can be."""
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
