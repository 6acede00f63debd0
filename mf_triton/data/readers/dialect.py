"""Working out a delimited file's delimiter, header and columns from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mf_triton.data.readers.collector import Collector
from mf_triton.data.readers.columns import by_name, by_position, chosen_column, from_header
from mf_triton.data.readers.numbers import NUMBER
from mf_triton.data.readers.text import BLANKS, LONGEST_LINE, Source
from mf_triton.errors import UserError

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
    return max(readings, key=_Reading.merit).dialect()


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
        self.needed = 1 + max(self.positions[role] for role in collector.required if role != "time")
        bare = [
            row
            for line, row in zip(head, self.rows, strict=True)
            if any(row) and not COMMENT.match(line)
        ]
        self.width = _usual([len(row) for row in bare])
        self.filled = _usual([_filled(row) for row in bare])
        self.header = self._find_header()

    def merit(self) -> tuple[bool, int, bool]:
        if self.header is not None:
            width = len(self._names(self.header))
            return True, sum(len(row) == width for row in self.rows[self.header :]), True
        return False, sum(map(self._is_data, self.rows)), self.width >= self.needed

    def dialect(self) -> Dialect:
        settings, required = self.collector.settings, self.collector.required
        at = self._first_row() if self.header is None else self.header
        if at is None:
            return Dialect(
                self.delimiter, len(self.head), self.positions, (self.needed, self.needed)
            )
        row, named = (
            self._names(at),
            any(not (chosen_column(settings, role) or "0").isdecimal() for role in required),
        )
        is_wordy = (
            len(row) >= self.needed and not self._is_data(row) and not any(map(is_number, row))
        )
        if self.header is not None or named or is_wordy:
            columns = from_header(row, settings, required, f"{self.source}, line {at + 1},")
            return Dialect(self.delimiter, at + 1, columns, (_filled(row), len(row)))
        if min(self.positions.values()) < 0 or len(set(self.positions.values())) < len(
            self.positions
        ):
            raise UserError("The dataset.*_column numbers must be different, and count from 1.")
        columns = {
            role: at for role, at in self.positions.items() if role in required or at < self.filled
        }
        least = 1 + max(columns.values())
        widths = max(self.filled, least), max(self.width, least)
        return Dialect(self.delimiter, at, columns, widths)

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
        rated = "rating" in self.collector.roles
        return len(row) >= self.needed and (not rated or is_number(row[self.positions["rating"]]))

    def _find_header(self) -> int | None:
        """The last line that names two of the roles, before any line that is plainly data."""
        found = None
        for at, line in enumerate(self.head[:LATEST_HEADER]):
            names, is_comment = self._names(at), bool(COMMENT.match(line))
            roles = by_name(names, self.collector.settings)
            has_number = any(map(is_number, names))
            if len(set(roles.values())) >= 2 and not has_number:
                if len(names) == self.width or not (is_comment or (found is not None)):
                    found = at
                if len(names) == self.width and not is_comment:
                    break
            elif (
                has_number
                and not is_comment
                and _filled(names) >= max(self.filled, self.needed)
                and self._is_data(names)
            ):
                break
        return found

    def _first_row(self) -> int | None:
        """The first line that is not empty, a comment or a title."""
        for at, (line, row) in enumerate(zip(self.head, self.rows, strict=True)):
            if mark := COMMENT.match(line):
                # An id may start with the mark, too.
                if (
                    len(row) == self.width
                    and self._is_data(row)
                    and mark[0] == mark[0].strip()
                    and "rating" in self.collector.roles
                ):
                    return at
            elif any(row):
                is_title = _filled(row) == 1 < self.filled and " " in row[0]
                if not (is_title or (self.filled > 1 and line.lower().startswith("sep="))):
                    return at
        return None


def _usual(counts: list[int]) -> int:
    """The commonest count; of equally common ones, that which comes first."""
    return Counter(counts).most_common(1)[0][0] if counts else 0
