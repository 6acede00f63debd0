"""Detecting a text file's delimiter, header and columns, by the rule in docs/data.md."""

import csv
import re
from collections.abc import Iterable, Iterator
from statistics import mode
from typing import NamedTuple

from mf_triton.data.readers.collector import Collector
from mf_triton.data.readers.columns import PAIR, by_name, by_number, by_position, from_header
from mf_triton.data.readers.numbers import NUMBER
from mf_triton.data.sources import LONGEST_LINE, Source, first_lines
from mf_triton.errors import TRY_RANKING, MissingColumnError, UserError, warn
from mf_triton.settings import ReadSettings

DELIMITERS = dict(double_colon="::", tab="\t", semicolon=";", comma=",", pipe="|", space=" ")  # noqa: C408
HEAD_LINES = 300
STAND_IN = "\x1f"  # replaces a delimiter of several bytes while the text is parsed
BLANKS = " \t\n\N{NO-BREAK SPACE}\N{ZERO WIDTH NO-BREAK SPACE}"
DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?|\d\d?[./]\d\d?[./]\d{4}( .*)?")
UNIX_TIME = re.compile(r"\d{9,}(\.\d*)?")
COMMENT = re.compile(r"\s*(#+|%+|//)\s*")


class Dialect(NamedTuple):
    """How to split a delimited file, and which of its columns to read."""

    delimiter: str
    skip: int  # lines before the first row of data
    columns: dict[str, int]  # the position from 0 of each column to read, by role or name
    least: int  # the fewest fields that a row may have, since empty ones at its end may be left off
    width: int  # the number of fields in a full row

    @property
    def byte(self) -> str:
        """Return the one-byte delimiter that Arrow is given."""
        return STAND_IN if self.delimiter.encode()[1:] else self.delimiter


def opening_lines(source: Source, encoding: str) -> list[str]:
    """Return the first lines of a file, from which its format is detected. Refuse binary data."""
    head = first_lines(source, encoding, HEAD_LINES)
    if "\0" in "".join(head).lstrip()[:1024]:
        raise UserError(
            f"{source} is not {encoding} text. If it is text in another encoding, such as utf-16, "
            "set dataset.encoding."
        )
    return head


def is_json(head: list[str]) -> bool:
    """Return whether the lines start with a JSON object, or with an array of objects."""
    return "\n".join(head).lstrip().removeprefix("[").lstrip().startswith(('{"', "{ ", "{\n"))


def chosen_delimiter(settings: ReadSettings) -> str | None:
    """Return the delimiter that `dataset.delimiter` gives or names, or None if it is not set."""
    chosen = (settings.delimiter or "").replace("\\t", "\t")
    if set(chosen) & set('"\r\n\0'):
        raise UserError("dataset.delimiter cannot be a quote or a line end.")
    return DELIMITERS.get(chosen, chosen) or None


def split_lines(lines: Iterable[str], delimiter: str) -> Iterator[tuple[list[str], int]]:
    """Yield each row's trimmed fields, and how many lines have been read by the row's end."""
    byte = STAND_IN if delimiter[1:] else delimiter
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    rows = csv.reader(
        (line.replace(delimiter, byte) for line in lines), delimiter=byte, skipinitialspace=True
    )
    return (([field.strip(BLANKS) for field in row], rows.line_num) for row in rows)


def detect(head: list[str], source: Source, collector: Collector) -> Dialect:
    """Detect the dialect of a file of ratings from its first lines, `head`.

    The first delimiter that reveals a header is taken. With no header, the one that gives the most
    plausible rows is taken, and a tie may cause an error or a warning.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 4 * LONGEST_LINE))
    chosen = chosen_delimiter(collector.settings)
    delimiters = [chosen] if chosen else DELIMITERS.values()
    readings = [_Reading(head, delimiter, source, collector) for delimiter in delimiters]
    for reading in readings:
        if (at := reading.header()) is not None:
            return reading.under_header(at)
    best, *others = sorted(readings, key=_Reading.fit, reverse=True)
    if best.width < best.needed and best.rated and any(x.filled == 2 for x in readings):
        raise MissingColumnError(
            f"{source} has two columns, so it has no rating column. {TRY_RANKING}"
        )
    ids = [row[best.places[x]] for row in best.body for x in PAIR if row[best.places[x] :]]
    for other in others:
        is_rival = other.fit() == best.fit() > (0, True) and other.delimiter in "\n".join(ids)
        if is_rival and best.delimiter != "\t":
            doubt = f"{source} can be split at both '{best.delimiter}' and '{other.delimiter}'."
            if other.delimiter != " ":
                raise UserError(f"{doubt} Set dataset.delimiter.")
            warn(f"{doubt} The first was taken; set dataset.delimiter to be sure.")
    return best.without_header()


def matrix_market(head: list[str], source: Source, collector: Collector) -> tuple[Dialect, int]:
    """Return a Matrix Market file's dialect, and the number of entries that its header states."""
    rated = "rating" in collector.roles
    kinds = "real|integer|double" + "|pattern" * (not rated)
    if not (kind := re.search(rf"matrix\W+coordinate\W+({kinds})\W+general", head[0].lower())):
        raise UserError(
            f"{source} is '{head[0]}'; ratings need a coordinate, real or integer, general matrix."
            + f" {TRY_RANKING}" * ("pattern" in head[0].lower())
        )
    at = next((at for at, line in enumerate(head) if line.strip() and line.strip()[0] != "%"), 0)
    if not (size := re.fullmatch(r"\s*\d+[\s,]+\d+[\s,]+(\d{1,18})\s*", head[at])):
        raise UserError(f"{source}, line {at + 1}: expected numbers of rows, columns and entries.")
    width = 2 if kind[1] == "pattern" else 3
    columns = by_position(collector, width, source, counted=True)
    delimiter = "," if "," in "".join(head[at + 1 : at + 3]) else " "
    return Dialect(delimiter, at + 1, columns, width, width), int(size[1])


def is_number(field: str) -> bool:
    return bool(re.match(NUMBER, field.strip().replace("\N{MINUS SIGN}", "-")))


class _Reading:
    """A file's first lines, split at one candidate delimiter.

    Attributes:
        places: each role's column if there is no header.
        rated: whether a rating column is wanted.
        needed: the fewest fields that hold every required role except the time.
        rows: the fields of every line.
        body: the rows that may be data, which leaves out blank lines and comments, and rows with no
            number if a rating is wanted.
        width: the commonest number of fields in the body.
        filled: the commonest number when empty fields at a row's end are not counted.
        majority: just over half the number of lines that are neither blank nor comments.
    """

    def __init__(self, head: list[str], delimiter: str, source: Source, reader: Collector) -> None:
        self.head, self.delimiter, self.source, self.collector = head, delimiter, source, reader
        self.places, self.rated = by_position(reader), "rating" in reader.roles
        self.needed = 1 + max(self.places.get(x, 0) for x in reader.required if x != "time")
        self.rows = [self._split(line) for line in head]
        bare = [x for at, x in enumerate(self.rows) if any(x) and not COMMENT.match(head[at])]
        bare = bare or [x for at, x in enumerate(self.rows) if re.match(r"[#%]\w", head[at])]
        self.body = [row for row in bare if not (self.rated and _is_words(row))] or bare
        self.width = mode([len(row) for row in self.body] or [0])
        self.filled = mode([filled_fields(row) for row in self.body] or [0])
        self.majority = len(bare) // 2 + 1

    def fit(self) -> tuple[int, bool]:
        """Return a score for this delimiter, where higher is better.

        It is the number of lines that look like data, capped at a majority, and then whether the
        usual row has enough fields.
        """
        return min(sum(map(self._is_row, self.body)), self.majority), self.width >= self.needed

    def header(self) -> int | None:
        """Return the index of the line before the data that names the user and item, or None.

        A line that has the data's width and is not a comment is preferred.
        """
        found = None
        for at, line in enumerate(self.head):
            names, is_comment = self._names(at), COMMENT.match(line)
            if not _is_words(names):
                if not is_comment and self._is_row(names):
                    break
            elif by_name(names, self.collector.settings).keys() >= set(PAIR):
                fits = self.filled == filled_fields(names) or self.width in (
                    len(names),
                    filled_fields(names),
                )
                is_prose = self.delimiter == " " and (not fits or "ratings" in line.lower().split())
                if fits and not is_prose and not is_comment:
                    return at
                found = at if not is_prose and (fits or not is_comment) else found
        return found

    def under_header(self, at: int) -> Dialect:
        """Return the dialect of the file, given that its header is the line at index `at`."""
        names = self._names(at)
        columns = from_header(names, self.collector, f"{self.source}, line {at + 1},")
        return Dialect(self.delimiter, at + 1, columns, filled_fields(names), len(names))

    def without_header(self) -> Dialect:
        """Return the dialect of a file in which `header` found nothing.

        Columns are assigned by position, and the collector gets a note of how the first row was
        read. That row is still treated as a header if the user chose a column by name, or if it
        looks like unfamiliar names.
        """
        at = next((at for at in range(len(self.head)) if not self._is_preamble(at)), None)
        if at is None:
            return Dialect(self.delimiter, len(self.head), self.places, self.needed, self.needed)
        collector, first = self.collector, self.rows[at]
        chosen = (getattr(collector.settings, f"{role}_column") for role in collector.required)
        if any(not str(x or 0).isdecimal() for x in chosen) or self._is_other_header(first):
            return self.under_header(at)
        least = max(self.filled, self.needed)
        columns = by_position(collector, least, self.source)
        read = (f"{role} {first[n]:.40}" for role, n in columns.items() if first[n:])
        skipped = f" Line {at + 1}, its" if at else " Its"
        note = f"{self.source} has no header.{skipped} first row was read as: {', '.join(read)}."
        collector.note = note
        self._refuse_other_layouts(columns)
        if self.filled > 4 and not by_number(collector.settings):
            settings = ", ".join(f"dataset.{role}_column" for role in columns)
            warn(
                f"{note} It has {self.filled} columns; if others are meant, set {settings}. If "
                "each line is a user and their items, set dataset.layout=sequences."
            )
        elif first == [str(n) for n in range(len(first))] and self.delimiter != " ":
            warn(f"{note} If that is pandas' numbers for the columns, delete it.")
        return Dialect(self.delimiter, at, columns, least, max(self.width, least))

    def _split(self, line: str) -> list[str]:
        return next(split_lines([line], self.delimiter), ([], 0))[0]

    def _refuse_other_layouts(self, columns: dict[str, int]) -> None:
        """Refuse a file with no header that the order user, item, rating, time would misread.

        The signs are lines of many lengths, as in sequences, dates in a column of ids, and times
        in the rating's column when times are wanted.
        """
        widths = [filled_fields(row) for row in self.body]
        is_ragged = len({*widths} - {1}) > 2 and 3 * widths.count(self.filled) < 2 * len(widths)
        if is_ragged and max(widths) > 4 and not by_number(self.collector.settings):
            raise UserError(
                f"{self.source} has lines of {min(widths)} to {max(widths)} fields. If each is a "
                "user and their items, set dataset.layout=sequences and train=next. If not, "
                "give the columns' numbers, as in dataset.item_column=2."
            )
        for role in (x for x in PAIR if x not in by_number(self.collector.settings)):
            values = [row[columns[role]] for row in self.body if row[columns[role] :]]
            if 2 * sum(bool(DATE.fullmatch(value)) for value in values) > len(values):
                raise UserError(
                    f"{self.source} has no header, and column {columns[role] + 1} has dates where "
                    f"the {role}s usually are. Set dataset.{role}_column to their column's number."
                )
        has_no_times = "time" in self.collector.roles and "time" not in columns
        is_unsaid = self.collector.settings.time_column is None
        if has_no_times and is_unsaid and self.collector.needs_times:
            third = [row[2] for row in self.body if row[2:]]
            if 2 * sum(bool(DATE.fullmatch(x) or UNIX_TIME.fullmatch(x)) for x in third) > len(
                third
            ):
                raise UserError(
                    f"{self.source} has no header, and column 3 looks like times. Set "
                    "dataset.time_column=3."
                )

    def _names(self, at: int) -> list[str]:
        """Return a line's fields without any comment mark, since a header may be a comment."""
        mark = COMMENT.match(self.head[at])
        return self._split(self.head[at][mark.end() :]) if mark else self.rows[at]

    def _is_row(self, row: list[str]) -> bool:
        """Return whether a row looks like data: of the usual width, with any rating numeric."""
        fits = len(row) == self.width >= self.needed
        return fits and (not self.rated or is_number(row[self.places["rating"]]))

    def _is_preamble(self, at: int) -> bool:
        """Return whether a line is blank, a comment or a title, which may come before the data."""
        line, row = self.head[at], self.rows[at]
        if mark := COMMENT.match(line):  # An id may also start with a comment mark.
            return mark[0] != mark[0].strip() or not self._is_row(row)
        is_title = filled_fields(row) == 1 or (" " in line.strip() and len(row) != self.width)
        return not any(row) or (is_title and _is_words(row) and self.filled >= self.needed)

    def _is_other_header(self, row: list[str]) -> bool:
        """Return whether a first row is a header of unfamiliar names, and not good or bad data."""
        if filled_fields(row) < self.needed or not _is_words(row):
            return False
        if self.rated:
            return row[self.places["rating"]].lower() not in ("nan", "inf", "na", "null", "")
        below = [other for other in self.body[1:] if len(other) == len(row)]
        return bool(
            set(PAIR) & by_name([x for x in row if x[1:]], self.collector.settings).keys()
        ) or any(
            all(other[at][:1].isdigit() for other in below) and not row[at][:1].isdigit()
            for at in range(len(row) if below else 0)
            if at != self.places["item"] or len(below) >= 10  # A title may well be a number.
        )


def filled_fields(row: list[str]) -> int:
    """Return the number of fields up to the last that is not empty."""
    return max((at + 1 for at, field in enumerate(row) if field), default=0)


def _is_words(row: list[str]) -> bool:
    """Return whether none of a row's fields is a number."""
    return not any(map(is_number, row))
