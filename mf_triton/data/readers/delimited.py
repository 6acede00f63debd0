"""Delimited text, split a block at a time on several threads."""

import csv
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mf_triton.data.readers.collector import Checked, Collector, Fault
from mf_triton.data.readers.columns import PAIR
from mf_triton.data.readers.dialect import BLANKS, STAND_IN, Dialect, is_number
from mf_triton.data.readers.quotes import open_quote, row_starts, strict_blocks
from mf_triton.data.sources import Source, line_blocks
from mf_triton.machine import ahead_in_threads
from mf_triton.model.ids import TEXT, lengths
from mf_triton.settings import ReadSettings

PLAIN_FROM = 2**20  # bytes; a smaller block does not repay loading Numba
SPARE_ROOM, MOST_ROOM = 1.25, 2**28  # Room that is not used takes no memory.

Block = tuple[bytes, range]  # whole lines, and their numbers


class Rows(NamedTuple):
    """A block of rows, split into columns of text."""

    columns: dict[str, pa.Array]  # by role; null where a row is too short
    sizes: np.ndarray  # (rows,): the number of fields, less any empty ones past the dialect's width
    lines: np.ndarray  # (rows,): the line of the file on which each row starts

    def only(self, kept: np.ndarray) -> "Rows":
        """Return the rows in the mask `kept`."""
        columns = {role: column.filter(kept) for role, column in self.columns.items()}
        return Rows(columns, self.sizes[kept], self.lines[kept])

    def misshapen(self, dialect: Dialect) -> Fault:
        """Return a mask of the rows with too few or too many fields, and a function to say so."""

        def describe(row: int) -> str:
            lost = [role for role, column in self.columns.items() if not column[row].is_valid]
            missing = f", so the {lost[0]} field is missing" if lost else ""
            return f"it has {self.sizes[row]} fields where others have {dialect.least}{missing}"

        return (self.sizes < dialect.least) | (self.sizes > dialect.width), describe

    def check(self, collector: Collector, source: Source, dialect: Dialect) -> Checked:
        """Convert and validate the rows with `Collector.check`, including their widths."""
        place = partial(source.line, self.lines)
        return collector.check(self.columns, place, self.misshapen(dialect))


def read_delimited(source: Source, dialect: Dialect, collector: Collector) -> None:
    collector.semicolons, collector.has_text_ids = dialect.delimiter == ";", True

    def check(block: Block) -> Checked:
        if (columns := plain(block, dialect, collector.settings)) is not None:
            return collector.check(columns, partial(source.line, block[1]))
        return rows_of(block, source, dialect).check(collector, source, dialect)

    blocks = blocks_of(source, dialect, collector.settings.encoding)
    for checked in ahead_in_threads(check, making_room(blocks, [source.path], collector)):
        collector.add(checked)


def making_room(
    blocks: Iterator[Block], paths: list[Path], collector: Collector
) -> Iterator[Block]:
    """Yield the blocks. Before the first rows, make room for the files' if all are as long."""
    for data, lines in blocks:
        if not collector.rows and len(data) >= PLAIN_FROM:
            rows = len(lines) * sum(path.stat().st_size for path in paths) / len(data)
            collector.expect(min(int(SPARE_ROOM * rows), MOST_ROOM), collector.roles)
        yield data, lines
        yield from blocks


def blocks_of(source: Source, dialect: Dialect, encoding: str) -> Iterator[Block]:
    """Yield a file's rows in blocks, with strict quoting and a delimiter of one byte."""
    blocks = line_blocks(source, encoding, dialect.skip)
    blocks = ((_with_one_byte(data, dialect.delimiter), lines) for data, lines in blocks)
    strict = strict_blocks(blocks, dialect.byte.encode(), dialect.width, source)
    return ((data, lines) for data, lines in strict if data and not data.isspace())


def plain(
    block: Block, dialect: Dialect, settings: ReadSettings, mark: str = ""
) -> dict[str, pa.Array] | None:
    """Return a block's columns as numbers, or None unless they are all plainly written ones.

    `mark` is that of `plain_columns`.
    """
    data, lines = block
    needs_text = {"event", "day"} & dialect.columns.keys() or (
        "time" in dialect.columns and settings.time_format
    )
    may_group = settings.decimal == "comma" or dialect.delimiter == ";"
    if len(data) < PLAIN_FROM or needs_text or (may_group and b"." in data):
        return None
    from mf_triton.data.readers.plain import plain_columns

    return plain_columns(data, len(lines), dialect.byte, dialect.width, dialect.columns, mark)


def _with_one_byte(data: bytes, delimiter: str) -> bytes:
    """Replace the delimiter by a single byte, which is all that Arrow accepts.

    A longer one such as `::` becomes `STAND_IN`. If the delimiter is a space, each run of spaces
    and tabs outside quotes becomes one space.
    """
    if delimiter != " ":
        wide = delimiter.encode()
        return data.replace(wide, STAND_IN.encode()) if wide[1:] else data
    if b'"' in data:
        data = re.sub(rb'(?<!\S)("[^"\n]*")+|([ \t]+)', lambda x: b" " if x[2] else x[0], data)
    else:
        data = data.replace(b"\t", b" ")
        is_blank = np.frombuffer(data, np.uint8) <= ord(" ")
        if not (is_blank[1:] & is_blank[:-1]).any():  # ten times as fast as the searches below
            return data.lstrip(b" ")
        while b"  " in data:
            data = data.replace(b"  ", b" ")
    return data.lstrip(b" ").replace(b"\n ", b"\n")


def rows_of(block: Block, source: Source, dialect: Dialect) -> Rows:
    """Parse a block into `Rows`, with trimmed fields and line numbers, and drop the blank rows."""
    data, lines = block
    columns, sizes = _parse(data, dialect)
    numbers = np.arange(lines.start, lines.stop)
    if len(sizes) < len(lines):  # Some lines are empty, or some rows span several.
        offsets, firsts = row_starts(data)
        numbers = numbers[firsts[:-1][np.diff(offsets) > 1]]
        for row in np.flatnonzero(np.diff(firsts) > 1):
            if _ran_together(data[offsets[row] : offsets[row + 1]].decode(), dialect):
                raise open_quote(source, lines[firsts[row]])
    if dialect.byte != dialect.delimiter and b'"' in data:
        restore = partial(pc.replace_substring, pattern=STAND_IN, replacement=dialect.delimiter)
        columns = {role: restore(column) for role, column in columns.items()}
    if not data.isascii() or any(x in data for x in {b" ", b"\t"} - {dialect.byte.encode()}):
        columns = {role: pc.utf8_trim(column, BLANKS) for role, column in columns.items()}
    rows, filled = Rows(columns, sizes, numbers), lengths(next(iter(columns.values()))) > 0
    if filled.all():
        return rows
    written, nothing = data.decode().split("\n"), BLANKS + dialect.byte + '"'
    filled[~filled] = [bool(written[n - lines.start].strip(nothing)) for n in numbers[~filled]]
    return rows.only(filled)


def _parse(data: bytes, dialect: Dialect) -> tuple[dict[str, Any], np.ndarray]:
    """Return a block's columns by role, and an array of each row's number of fields.

    Arrow reads the rows that have the usual width. The others are parsed by the `csv` module and
    put back in their places.
    """
    records = partial(csv.reader, delimiter=dialect.byte)
    opening = islice(filter(None, records(io.TextIOWrapper(io.BytesIO(data), "utf-8"))), 9)
    width, others = min(mode(map(len, opening)), dialect.width + 1), {}

    def set_aside(row: Any) -> str:
        others[row.number - 1] = next(records([row.text]))
        return "skip"

    names = [str(at) for at in {*dialect.columns.values(), *range(dialect.width, width)}]
    table = pyarrow.csv.read_csv(
        pa.py_buffer(data),
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=len(data) + 1, column_names=list(map(str, range(width)))
        ),
        pyarrow.csv.ParseOptions(delimiter=dialect.byte, invalid_row_handler=set_aside),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, TEXT),
            include_columns=names,
            include_missing_columns=True,
        ),
    )
    columns = {role: table[str(at)].combine_chunks() for role, at in dialect.columns.items()}
    sizes = np.full(len(table), width, np.int32)
    if width > dialect.width:
        sizes -= lengths(pc.utf8_trim(table[str(dialect.width)], BLANKS)) == 0
    if not others:
        return columns, sizes
    places = np.array(list(others)) - np.arange(len(others))
    order = np.insert(np.arange(len(table)), places, len(table) + np.arange(len(others)))
    for role, at in dialect.columns.items():
        more = pa.array([row[at] if at < len(row) else None for row in others.values()], TEXT)
        columns[role] = pa.concat_arrays([columns[role], more]).take(order)
    spare = (len(x) if "".join(x[dialect.width :]).strip(BLANKS) else 0 for x in others.values())
    more = [n or min(len(x), dialect.width) for n, x in zip(spare, others.values(), strict=True)]
    return columns, np.insert(sizes, places, more)


def _ran_together(text: str, dialect: Dialect) -> bool:
    """Return whether a row of several lines is really separate rows joined by a stray quote."""
    row = next(csv.reader([text], delimiter=dialect.byte))
    if any("\n" in row[at] for role, at in dialect.columns.items() if role in PAIR and row[at:]):
        return True
    alone = (x.split(dialect.byte) for x in text.split("\n")[1:])
    rating = dialect.columns.get("rating", 0)
    return any(rating < len(x) == dialect.width and is_number(x[rating].strip('"')) for x in alone)
