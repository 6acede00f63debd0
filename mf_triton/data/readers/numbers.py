"""Parsing columns of text or numbers as ratings and times. Unreadable values become NaN."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_triton.errors import UserError
from mf_triton.model.ids import TEXT

NUMBER = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"
# In a number such as 1,234 the mark may separate either thousands or decimals.
AMBIGUOUS = r"^[+-]?[1-9]\d{0,2}MARK\d{3}$"
GROUPED = r"^[+-]?[1-9]\d{0,2}(MARK\d{3})+([.,]\d*)?$"
ISO_DATE = r"^\d{4}-\d\d-\d\d([T ]\d\d(:\d\d(:\d\d(\.\d{1,6})?)?)?)?$"
DAY_CODES, HOUR_CODES = "%[djmbByYcxUWVGDF]", "%[HIXTR]"  # in a format for `strptime`
UTC_OFFSET = r"(Z|[+-]\d\d:?\d\d)$"
# Rewrites of nearly ISO dates, which have a zone's name, a space before the zone, an offset with
# no minutes, nanoseconds or slashes.
RESPELLINGS = {
    r" ?(UTC|GMT)$": "Z",
    r" ([+-]\d\d:?\d\d)$": r"\1",
    r"(:\d\d(\.\d+)?[+-]\d\d)$": r"\1:00",
    r"(\.\d{6})\d+": r"\1",
    r"^(\d{4})/(\d\d)/(\d\d)": r"\1-\2-\3",
}


def as_numbers(
    column: pa.Array, decimal: str | None = None, *, semicolons: bool = False
) -> np.ndarray:
    """Parse a column to a float64 array, with NaN for what is unreadable.

    A value such as `1,234` is ambiguous. It is read only if `decimal` is "point" or "comma", or if
    the file is delimited by `semicolons`, which imply a decimal comma unless a value has a point.
    """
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


def has_unclear_point(column: pa.Array, *, counts: bool) -> np.ndarray:
    """Return a mask of the values, such as 1.200, whose point may separate thousands.

    This is for files delimited by semicolons. Points are taken as decimal if another value has a
    point that must be, or if every rating has three decimals. The latter does not apply to
    `counts`.
    """
    if points := pc.sum(pc.match_substring(column, ".")).as_py():
        grouped = _matches(column, GROUPED, ".").fill_null(False).to_numpy(False)
        if grouped.sum() == points and (counts or points < len(column)):
            return grouped
    return np.zeros(len(column), bool)


def _matches(text: pa.Array, pattern: str, mark: str) -> pa.Array:
    """Return which strings match a pattern, with `mark` in the place of its MARK."""
    return pc.match_substring_regex(text, pattern.replace("MARK", f"[{mark}]"))


def as_times(column: pa.Array, time_format: str | None = None) -> np.ndarray:
    """Parse a column of times to float64: numbers as they are, and dates as Unix seconds.

    Text dates must be in `time_format` if it is given, or else close to ISO 8601. An unreadable
    time becomes NaN.
    """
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


def are_clocks(column: pa.Array) -> bool:
    """Return whether a column has times of day, with no date."""
    if column.type not in (TEXT, pa.string()):
        return pa.types.is_time(column.type)
    return bool(
        pc.any(pc.match_substring_regex(column, r"(?i)^\d\d?:\d\d[:.\d]* ?([ap]m)?$")).as_py()
    )


def days_and_clocks(days: pa.Array, clocks: pa.Array, time_format: str | None) -> np.ndarray:
    """Parse a column of dates and one of times of day to float64 Unix seconds.

    `time_format` may be that of either, or of both with a space between them.
    """
    has_day, has_hour = (bool(re.search(x, time_format or "")) for x in (DAY_CODES, HOUR_CODES))
    clocks = pc.replace_substring_regex(clocks.cast(TEXT), r"^\d:", r"0\0")
    space, first_day = pa.scalar(" ", TEXT), pa.scalar("1970-01-01", TEXT)
    if has_day and has_hour:
        return as_times(pc.binary_join_element_wise(days.cast(TEXT), clocks, space), time_format)
    clocks = pc.binary_join_element_wise(first_day, clocks, space)
    seconds = as_times(clocks, f"%Y-%m-%d {time_format}" if has_hour else None)
    return as_times(days, time_format if has_day else None) + seconds


def _by_format(text: pa.Array, time_format: str) -> np.ndarray:
    """Parse dates in a `strptime` format to float64 Unix seconds, with NaN for the unreadable."""
    import pandas as pd  # Arrow's own `strptime` lacks fractions of a second.

    if re.search(HOUR_CODES, time_format) and not re.search(DAY_CODES, time_format):
        raise UserError(
            f"dataset.time_format={time_format} has no date, so all days would be mixed. Put the "
            "date and the time in one column, or in two with the headers date and time."
        )
    try:
        dates = pd.to_datetime(text.to_pandas(), format=time_format, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise UserError(f"dataset.time_format={time_format} is not valid: {error}.") from error
    return as_times(pa.array(dates))


def _with_iso_dates(text: pa.Array, times: np.ndarray) -> np.ndarray:
    """Return `times`, with each NaN replaced by Unix seconds where its text is an ISO date."""
    local = pc.replace_substring_regex(text, UTC_OFFSET, "")
    zoned = pc.if_else(pc.equal(local, text), None, text)
    for dates, kind in ((zoned, pa.timestamp("us", "UTC")), (text, pa.timestamp("us"))):
        wanted = pc.and_(pc.match_substring_regex(local, ISO_DATE), np.isnan(times))
        times = np.fmax(times, _seconds(pc.if_else(wanted, dates, None), kind))
    return times


def _seconds(dates: pa.Array, kind: pa.DataType) -> np.ndarray:
    """Convert ISO dates to float64 Unix seconds, with NaN for an impossible date.

    Arrow refuses a whole column for one such date, so they are found by bisection.
    """
    try:
        return as_numbers(dates.cast(kind).cast(pa.int64())) / 1e6
    except pa.ArrowInvalid:
        if half := len(dates) // 2:
            return np.concatenate([_seconds(dates[:half], kind), _seconds(dates[half:], kind)])
        return np.array([np.nan])
