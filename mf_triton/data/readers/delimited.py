"""Delimited text, and Matrix Market, which is delimited text under a banner."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, islice, tee
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_triton.data.ids import TEXT
from mf_triton.data.readers.collector import Collector
from mf_triton.data.readers.columns import PAIR, by_position
from mf_triton.data.readers.dialect import Dialect, detect, is_number, records
from mf_triton.data.readers.text import (
    BLANKS,
    Source,
    line_blocks,
    lines_of,
    mask_of,
    only,
    place_in,
    read_ahead,
)
from mf_triton.errors import TRY_RANKING, UserError, warn

HEAD_LINES, HEAD_SIZE = 300, 2**18
END = "\x1e"  # a line put after the last, which only an unclosed quote can swallow


def read_delimited(source: Source, collector: Collector) -> None:
    _read_rows(source, detect(_head(source, collector), source, collector), collector)


def read_matrix_market(source: Source, collector: Collector) -> None:
    head = _head(source, collector)
    kinds = "real|integer|double" + "|pattern" * ("rating" not in collector.roles)
    if not (kind := re.search(rf"matrix\W+coordinate\W+({kinds})\W+general", head[0].lower())):
        raise UserError(
            f"{source} is '{head[0]}'; ratings need a coordinate, real or integer, general matrix."
            + f" {TRY_RANKING}" * ("pattern" in head[0].lower())
        )
    at = next((at for at, line in enumerate(head) if line.strip() and line.strip()[0] != "%"), 0)
    if not (size := re.fullmatch(r"\s*\d+[\s,]+\d+[\s,]+(\d+)\s*", head[at])):
        raise UserError(
            f"{source}, line {at + 1}: expected the numbers of rows, columns and entries."
        )
    delimiter = "," if any("," in line for line in head[at + 1 : at + 3]) else " "
    columns, width = by_position(collector.settings), 2 if kind[1] == "pattern" else 3
    if width == 3 and "rating" not in collector.roles:  # as in any sparse matrix
        columns.setdefault("count", columns["rating"])
    found = _read_rows(source, Dialect(delimiter, at + 1, columns, (width, width)), collector)
    if found != int(size[1]) and collector.settings.bad_rows == "error":
        raise UserError(
            f"{source} promises {int(size[1]):,} entries but has {found:,}. Is it truncated?"
        )


def _head(source: Source, collector: Collector) -> list[str]:
    with source.open(collector.settings.encoding) as stream:
        text, _ = next(line_blocks(stream, source, size=HEAD_SIZE), ("", 1))
    return text.split("\n")[:HEAD_LINES]


def _read_rows(source: Source, dialect: Dialect, collector: Collector) -> int:
    collector.decimal_commas, found = dialect.delimiter == ";", 0
    with source.open(collector.settings.encoding) as stream:
        for _ in islice(stream, dialect.skip):
            pass
        for rows, numbers in read_ahead(_row_blocks(stream, source, dialect)):
            collector.add_rows(rows, dialect.columns, dialect.widths, place_in(source, numbers))
            found += len(rows)
    return found


def _row_blocks(stream: TextIO, source: Source, dialect: Dialect) -> Iterator[tuple[pa.Array, Any]]:
    """Blocks of the rows that are not empty, as lists of fields, with their line numbers."""
    delimiter, overrun = dialect.delimiter, 0
    for text, first in line_blocks(stream, source, dialect.skip + 1):
        lines, numbers = lines_of(text, first + overrun, source, " \t" if delimiter == " " else " ")
        comments = numbers[mask_of(pc.starts_with(lines, "# "))]
        if '"' in text:
            rows, numbers, extra = _quoted_rows(text, stream, first + overrun, dialect, source)
            overrun += extra
        else:
            filled = pc.binary_length(pc.utf8_ltrim(lines, delimiter + BLANKS)).to_numpy() > 0
            lines, numbers = only(filled, lines, numbers)
            rows = (
                pc.ascii_split_whitespace(lines)
                if delimiter == " "
                else pc.split_pattern(lines, delimiter)
            )
        is_comment = np.isin(numbers, comments)
        if is_comment.any():
            _report_rows_among(rows.filter(is_comment), numbers[is_comment], source, dialect)
        yield only(~is_comment, rows, numbers)


def _report_rows_among(comments: pa.Array, numbers: Any, source: Source, dialect: Dialect) -> None:
    sizes = pc.list_value_length(comments).to_numpy()
    if len(rows := numbers[(dialect.widths[0] <= sizes) & (sizes <= dialect.widths[1])]):
        warn(
            f"{source}, line {rows[0]}: this and {len(rows) - 1:,} more lines are shaped like "
            "rows, but start with '# ', and were left out as comments. Quote an id that starts so."
        )


def _quoted_rows(
    text: str, stream: TextIO, first: int, dialect: Dialect, source: Source
) -> tuple[pa.Array, Any, int]:
    """A block with quotes, and how many more lines its last row took from the stream."""
    count = text.count("\n") + (not text.endswith("\n"))
    parsed, raw = tee(chain(io.StringIO(text), stream, [END]))
    reader = records(parsed, dialect.delimiter)
    fields, offsets, numbers = [], [0], []
    while (start := reader.line_num) < count:
        try:
            row = next(reader)
        except csv.Error as error:
            raise UserError(
                f"{source}, line {first + start}: {error}. Is a quote left open?"
            ) from error
        line, *more = islice(raw, reader.line_num - start)
        if more and _swallowed(row, more, dialect):
            raise UserError(f"{source}, line {first + start}: a quote is opened and not closed.")
        if not more and '" ' in line:
            row = _with_inner_quotes(row, line.split(dialect.delimiter))
        if "".join(row).strip(BLANKS):
            fields += row
            offsets.append(len(fields))
            numbers.append(first + start)
    rows = pa.ListArray.from_arrays(np.array(offsets, np.int32), pa.array(fields, TEXT))
    return rows, np.array(numbers, np.int64), reader.line_num - count


def _with_inner_quotes(row: list[str], written: list[str]) -> list[str]:
    """Give a field such as `"Weird Al" Live` back the quotes that are part of it."""
    if len(written) != len(row):
        return row
    return [
        field if raw.rstrip().endswith('"') else raw
        for field, raw in zip(row, written, strict=True)
    ]


def _swallowed(row: list[str], more_lines: list[str], dialect: Dialect) -> bool:
    """Whether a row of several lines is really rows that a stray quote has run together."""
    ids = [row[at] for role, at in dialect.columns.items() if role in PAIR and at < len(row)]
    if dialect.delimiter == " " or more_lines[-1] == END or "\n" in "".join(ids):
        return True
    rating = dialect.columns.get("rating", 0)
    alone = (line.strip().split(dialect.delimiter) for line in more_lines)
    return any(rating < len(x) == dialect.widths[1] and is_number(x[rating]) for x in alone)
