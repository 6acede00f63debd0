"""Detecting the delimiter and header of a table with arbitrary columns, such as features."""

import csv
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from mf_triton.data.readers.columns import names_ids
from mf_triton.data.readers.dialect import (
    COMMENT,
    DELIMITERS,
    Dialect,
    filled_fields,
    is_number,
    split_lines,
)
from mf_triton.data.sources import LONGEST_LINE, Source
from mf_triton.errors import UserError

HEADER_WITHIN = 10  # The header must be within this many rows. Any rows before it are titles.


class _Row(NamedTuple):
    fields: list[str]
    first_line: int  # from 0
    end_line: int
    is_comment: bool


def detect_table(head: list[str], source: Source, is_id: Callable[[str], bool]) -> Dialect:
    """Detect a table's dialect from its first lines. `is_id` recognises known ids.

    The delimiter is the one that gives the most rows the same width, and a tie goes to the first in
    `DELIMITERS`. Without a header, the columns are named "column 1", "column 2" and so on.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 4 * LONGEST_LINE))
    readings = {delimiter: _rows(head, delimiter) for delimiter in DELIMITERS.values()}
    shapes = {delimiter: _usual_width(rows) for delimiter, rows in readings.items()}
    if any(count for delimiter, (_, count) in shapes.items() if delimiter != " " and count > 1):
        del shapes[" "]  # Any text has spaces in it.
    delimiter = max(shapes, key=lambda delimiter: shapes[delimiter][1])
    rows, width = readings[delimiter], shapes[delimiter][0]
    body = [row for row in rows if not row.is_comment and filled_fields(row.fields) > 1]
    if not body:
        raise UserError(f"{source} must have ids and features, in two columns or more.")
    first = next((row for row in body if len(row.fields) == width), body[0])
    header = next((row for row in rows[:HEADER_WITHIN] if _names_ids(row, body)), None)
    if header is None and not _is_data(first, body, is_id):
        header = first
    if header is None:
        columns = {f"column {at + 1}": at for at in range(width)}
        return Dialect(delimiter, first.first_line, columns, 1, width)
    names = header.fields[: filled_fields(header.fields)]
    columns = {name or f"Unnamed: {at}": at for at, name in enumerate(names)}
    if len(columns) < len(names):
        raise UserError(f"The columns of {source} must have different names.")
    return Dialect(delimiter, header.end_line, columns, len(names), len(header.fields))


def _rows(head: list[str], delimiter: str) -> list[_Row]:
    """Split lines into rows, and leave out the empty ones.

    A comment is split without its mark, since it may be the header.
    """
    marks = [COMMENT.match(line) for line in head]
    marks = [mark if mark and mark[0] != mark[0].rstrip() else None for mark in marks]
    lines = (line[mark.end() :] if mark else line for line, mark in zip(head, marks, strict=True))
    rows, start = [], 0
    for fields, end in split_lines(lines, delimiter):
        if any(fields):
            rows.append(_Row(fields, start, end, bool(marks[start])))
        start = end
    return rows


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """Return the commonest number of fields, and how many rows have it (0 if it is one field)."""
    widths = Counter(len(row.fields) for row in rows if not row.is_comment)
    width, count = max(widths.items(), key=lambda pair: pair[::-1], default=(1, 0))
    return width, count if width > 1 else 0


def _column_below(row: _Row, at: int, body: list[_Row]) -> list[str]:
    """Return the values in column `at` of the rows that come after `row`."""
    return [x.fields[at] for x in body if x.first_line > row.first_line and at < len(x.fields)]


def _names_ids(row: _Row, body: list[_Row]) -> bool:
    """Return whether a row is a header that names a column of ids.

    The name must not recur as a value below it. A comment must also be as wide as a row below it.
    """
    below = [len(x.fields) for x in body if x.first_line > row.first_line]
    fits = not below or len(row.fields) in below or filled_fields(row.fields) in below
    names = (at for at, name in enumerate(row.fields) if names_ids(name))
    is_named = any(row.fields[at] not in _column_below(row, at, body) for at in names)
    return (
        (fits or not row.is_comment)
        and is_named
        and filled_fields(row.fields) > 1
        and not is_number(row.fields[0])
    )


def _is_data(row: _Row, body: list[_Row], is_id: Callable[[str], bool]) -> bool:
    """Return whether a first row with no usual column name is data, like the rows below it."""
    fields = row.fields
    if fields == [str(at) for at in range(len(fields))] or not fields[0]:  # as pandas writes
        return False
    if is_id(fields[0]) or is_number(fields[0]):
        return True
    columns = [_column_below(row, at, body) for at in range(len(fields))]
    if all(map(is_number, columns[0])):
        return False
    return any(x in column or is_number(x) for x, column in zip(fields, columns, strict=True) if x)
