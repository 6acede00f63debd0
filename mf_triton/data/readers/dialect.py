"""Working out a delimited file's delimiter, header and columns from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mf_triton.data.readers.collector import Collector
from mf_triton.data.readers.columns import (
    by_name,
    by_number,
    by_position,
    chosen_column,
    from_header,
)
from mf_triton.data.readers.numbers import NUMBER
from mf_triton.data.readers.text import BLANKS, LONGEST_LINE, Source
from mf_triton.errors import TRY_RANKING, UserError, warn

# In order of precedence: a file with semicolons may have commas in its numbers, and so on.
DELIMITERS = {
    "double_colon": "::",
    "tab": "\t",
    "semicolon": ";",
    "comma": ",",
    "pipe": "|",
    "space": " ",
}
STAND_IN = "\x1f"  # for a delimiter of several characters, which the csv module cannot take
COMMENT = re.compile(r"\s*(#+|%+|//)\s*")
LATEST_HEADER = 100  # lines


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    skip: int  # lines before the first row of data
    columns: dict[str, int]
    widths: tuple[int, int]  # a row's fields, without and with empty ones at its end


def records(lines: Iterable[str], delimiter: str) -> Any:
    """A `csv.reader`, for lines that may have quoted fields."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    elif len(delimiter) > 1:
        lines = (line.replace(delimiter, STAND_IN) for line in lines)
    return csv.reader(
        lines, delimiter=STAND_IN if delimiter[1:] else delimiter, skipinitialspace=True
    )


def detect(head: list[str], source: Source, collector: Collector) -> Dialect:
    chosen = (collector.settings.delimiter or "").replace("\\t", "\t")
    delimiters = [DELIMITERS.get(chosen, chosen)] if chosen else DELIMITERS.values()
    readings = [_Reading(head, delimiter, source, collector) for delimiter in delimiters]
    best = max(readings, key=_Reading.merit)
    if best.rated and not best.merit()[1] and any(each.filled == 2 for each in readings):
        raise UserError(f"{source} has two columns, so it has no rating column. {TRY_RANKING}")
    return best.dialect()


def is_number(field: str) -> bool:
    return bool(re.match(NUMBER, field.replace("\N{MINUS SIGN}", "-")))


def _filled(row: list[str]) -> int:
    """The number of fields up to the last that is not empty."""
    return max((at + 1 for at, field in enumerate(row) if field), default=0)


class _Reading:
    """The first lines, as they look if they have one particular delimiter."""

    def __init__(
        self, head: list[str], delimiter: str, source: Source, collector: Collector
    ) -> None:
        self.head, self.delimiter, self.source, self.collector = head, delimiter, source, collector
        self.rows = [self._split(line) for line in head]
        self.positions = by_position(collector.settings)
        wanted = (role for role in collector.required if role != "time")
        self.needed = 1 + max(self.positions.get(role, 0) for role in wanted)
        self.rated = "rating" in collector.roles
        self.bare = [
            row
            for line, row in zip(head, self.rows, strict=True)
            if any(row) and not COMMENT.match(line)
        ]
        self.body = [row for row in self.bare if not _is_wordy(row)] or self.bare
        self.width = _usual([len(row) for row in self.body])
        self.filled = _usual([_filled(row) for row in self.body])
        self.header = self._find_header()

    def merit(self) -> tuple[bool, int, bool]:
        """A header that names the columns settles it. Otherwise, how many lines make sense."""
        fitting = (row for row in self.bare if len(row) == self.width >= self.needed)
        good = sum(not (self.rated and _is_wordy(row)) for row in fitting)
        if not self.rated:  # Any line with a space could be a pair, so a majority is enough.
            good = min(good, len(self.bare) // 2 + 1)
        named = self.header is not None
        return named and self.delimiter != " ", good + named, self.width >= self.needed

    def dialect(self) -> Dialect:
        settings, required = self.collector.settings, self.collector.required
        at = self._first_row() if self.header is None else self.header
        if at is None:
            return Dialect(
                self.delimiter, len(self.head), self.positions, (self.needed, self.needed)
            )
        names = self._names(at)
        is_named = any(not (chosen_column(settings, role) or "0").isdecimal() for role in required)
        if self.header is not None or is_named or self._is_strange_header(names):
            columns = from_header(names, self.collector, f"{self.source}, line {at + 1},")
            return Dialect(self.delimiter, at + 1, columns, (_filled(names), len(names)))
        numbers = list(self.positions.values())
        if min(numbers) < 0 or len(set(numbers)) < len(numbers):
            raise UserError("The dataset.*_column numbers must be different, and count from 1.")
        if "time" in required and self.positions["time"] >= self.width:
            raise UserError(
                f"{self.source} has {self.width} columns and no header, so the time field is "
                f"missing from column {self.positions['time'] + 1}. Set dataset.time_column."
            )
        columns = {
            role: at for role, at in self.positions.items() if role in required or at < self.filled
        }
        least = 1 + max(columns.values())
        self._show(self.rows[at], columns)
        return Dialect(
            self.delimiter, at, columns, (max(self.filled, least), max(self.width, least))
        )

    def _show(self, first: list[str], columns: dict[str, int]) -> None:
        """With no header to go by, tell how the first row was understood."""
        read = [x for x in sorted(columns, key=columns.__getitem__) if x in self.collector.roles]
        fields = ", ".join(f"{x} {first[columns[x]]:.40}" for x in read if columns[x] < len(first))
        self.collector.note = f"{self.source} has no header. Its first row was read as: {fields}."
        settings = ", ".join(f"dataset.{role}_column" for role in read)
        if self.filled > 4 and not by_number(self.collector.settings):
            doubt = f"It has {self.filled} columns; if others are meant, set {settings}."
            warn(f"{self.collector.note} {doubt}")
        elif first == [str(n) for n in range(len(first))] and self.delimiter != " ":
            warn(f"{self.collector.note} If that is pandas' numbers for the columns, delete it.")

    def _split(self, line: str) -> list[str]:
        return [
            field.strip(BLANKS)
            for field in next(records([line[:LONGEST_LINE]], self.delimiter), [])
        ]

    def _names(self, at: int) -> list[str]:
        """A line's fields as a header, which some programs write as a comment."""
        mark = COMMENT.match(self.head[at])
        return self._split(self.head[at][mark.end() :]) if mark else self.rows[at]

    def _is_data(self, row: list[str]) -> bool:
        """Whether a row could be data in a file without a header."""
        return len(row) == self.width >= self.needed and (
            not self.rated or is_number(row[self.positions["rating"]])
        )

    def _is_strange_header(self, row: list[str]) -> bool:
        """Whether a first row is names that we do not know, as opposed to data, good or bad."""
        if _filled(row) < self.needed or not _is_wordy(row):
            return False
        if self.rated:
            return row[self.positions["rating"]].lower() not in ("nan", "inf", "na", "null", "")
        others = [other for other in self.bare if other != row and len(other) == len(row)]
        in_digits = (
            all(other[at][:1].isdigit() for other in others) and not row[at][:1].isdigit()
            for at in range(len(row) if others else 0)
            if at != self.positions["item"] or len(others) >= 10  # A title may well be a number.
        )
        names = by_name([name for name in row if len(name) > 1], self.collector.settings)
        is_named = "user" in names or "item" in names
        return is_named or any(in_digits) or all(is_number(other[0]) for other in self.body)

    def _find_header(self) -> int | None:
        """The line, before any data, that names the columns and is as wide as the data."""
        found, required = None, self.collector.required
        for at, line in enumerate(self.head[:LATEST_HEADER]):
            names, is_comment = self._names(at), COMMENT.match(line)
            if not is_comment and not _is_wordy(names) and self._is_data(names):
                break
            roles = by_name(names, self.collector.settings) if _is_wordy(names) else {}
            fits, is_whole = (
                self.width in (len(names), _filled(names)) or self.filled == _filled(names),
                roles.keys() >= set(required),
            )
            is_prose = self.delimiter == " " and "ratings" in line.lower().split()
            if not is_comment and fits and len(roles) >= 2:
                return at
            if is_whole and not is_prose and (fits or not is_comment):
                found = at
        return found

    def _first_row(self) -> int | None:
        """The first line that is not empty, a comment or a title."""
        for at, (line, row) in enumerate(zip(self.head, self.rows, strict=True)):
            if mark := COMMENT.match(line):
                if mark[0] == mark[0].strip() and self._is_data(row):  # An id may start so, too.
                    return at
            elif any(row) and not self._is_title(line, row):
                return at
        return None

    def _is_title(self, line: str, row: list[str]) -> bool:
        is_prose = " " in line.strip() and len(row) != self.width and not is_number(row[0])
        is_alone = _filled(row) == 1 and _is_wordy(row)
        return self.filled >= self.needed and (is_alone or (is_prose and _is_wordy(row)))


def _is_wordy(row: list[str]) -> bool:
    return not any(map(is_number, row))


def _usual(counts: list[int]) -> int:
    """The commonest count; of equally common ones, that which comes first."""
    return Counter(counts).most_common(1)[0][0] if counts else 0
