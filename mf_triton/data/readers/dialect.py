"""Detecting the delimiter and header of a text file, by the rule in docs/data.md.

`rating_dialect.py` and `table_dialect.py` then decide which of its columns to read.
"""

import csv
import re
from collections.abc import Callable
from functools import cached_property
from statistics import mode
from typing import NamedTuple

from mf_triton.data.readers.numbers import NUMBER
from mf_triton.data.sources import LONGEST_LINE, Source, first_lines
from mf_triton.errors import UserError
from mf_triton.settings import ReadSettings

DELIMITERS = dict(double_colon="::", tab="\t", semicolon=";", comma=",", pipe="|", space=" ")  # noqa: C408
HEAD_LINES = 300
STAND_IN = "\x1f"  # replaces a delimiter of several bytes while the text is parsed
BLANKS = " \t\n\N{NO-BREAK SPACE}\N{ZERO WIDTH NO-BREAK SPACE}"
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


def is_number(field: str) -> bool:
    return bool(re.match(NUMBER, field.strip().replace("\N{MINUS SIGN}", "-")))


def is_words(row: list[str]) -> bool:
    """Return whether none of a row's fields is a number."""
    return not any(map(is_number, row))


def filled_fields(row: list[str]) -> int:
    """Return the number of fields up to the last that is not empty."""
    return max((at + 1 for at, field in enumerate(row) if field), default=0)


def _split(lines: list[str], delimiter: str, *, strict: bool = False) -> tuple[list[str], int]:
    """Return the first row's trimmed fields, and the number of lines that it takes."""
    byte = STAND_IN if delimiter[1:] else delimiter
    tidy = (line.replace("\t", " ").strip() if delimiter == " " else line for line in lines)
    tidy = (line.replace(delimiter, byte) for line in tidy)
    rows = csv.reader(tidy, delimiter=byte, skipinitialspace=True, strict=strict)
    return [field.strip(BLANKS) for field in next(rows)], rows.line_num


def _rows(head: list[str], delimiter: str) -> dict[int, list[str]]:
    """Return each row's fields, by the index of its first line.

    A row spans several lines only if its quotes enclose whole fields, so a stray one hides no rows.
    """
    rows, start = {}, 0
    while start < len(head):
        lines = head[start : start + 1] if COMMENT.match(head[start]) else head[start:]
        try:
            rows[start], taken = _split(lines, delimiter, strict=True)
        except csv.Error:
            rows[start], taken = _split(lines[:1], delimiter)
        start += taken
    return rows


class Opening:
    """A file's first lines, split at one candidate delimiter.

    Attributes:
        needed: the fewest fields that a row of data can have.
        rating: the column that has a number in every row of data, or None.
        rows: the fields of every row, by the index of its first line.
        body: the rows that may be data, which leaves out blank lines and comments, and rows with no
            number if a rating is wanted.
        width: the commonest number of fields in the body.
        filled: the commonest number when empty fields at a row's end are not counted.
        majority: just over half the number of rows that are neither blank nor comments.
    """

    def __init__(self, head: list[str], delimiter: str, needed: int, rating: int | None) -> None:
        self.head, self.delimiter, self.needed, self.rating = head, delimiter, needed, rating
        self.rows = _rows(head, delimiter)
        bare = [x for at, x in self.rows.items() if any(x) and not COMMENT.match(head[at])]
        bare = bare or [x for at, x in self.rows.items() if re.match(r"[#%]\w", head[at])]
        self.body = [row for row in bare if rating is None or not is_words(row)] or bare
        self.width = mode([len(row) for row in self.body] or [0])
        self.filled = mode([filled_fields(row) for row in self.body] or [0])
        self.majority = len(bare) // 2 + 1

    def fit(self) -> tuple[float, bool]:
        """Return a score for this delimiter, where higher is better.

        It is the rows that look like data, as a share of a majority and at most 1, and then whether
        the usual row has enough fields.
        """
        return min(sum(map(self._is_row, self.body)) / self.majority, 1), self.width >= self.needed

    def header(self, names_ids: "HeaderTest") -> int | None:
        """Return the index of the line that `names_ids`, or None.

        A line that has the data's width and is not a comment is preferred.
        """
        found = None
        for at in self.rows:
            if names_ids(self, at):
                names, line = self.names(at), self.head[at]
                is_comment, filled = COMMENT.match(line), filled_fields(names)
                fits = self.filled == filled or self.width in (len(names), filled)
                is_prose = self.delimiter == " " and (not fits or "ratings" in line.lower().split())
                if fits and not is_prose and not is_comment:
                    return at
                found = at if not is_prose and (fits or not is_comment) else found
        return found

    @cached_property
    def first_numbers(self) -> int:
        """Return the index of the first line that is surely data: a full row with a number."""
        full = (at for at, x in self.rows.items() if self._is_row(x) and not is_words(x))
        return next((at for at in full if not COMMENT.match(self.head[at])), len(self.head))

    def first_row(self) -> int | None:
        """Return the index of the first line that is not blank, a comment or a title, or None."""
        return next((at for at in self.rows if not self._is_preamble(at)), None)

    def names(self, at: int) -> list[str]:
        """Return a row's fields without any comment mark, since a header may be a comment."""
        mark = COMMENT.match(self.head[at])
        return _split([self.head[at][mark.end() :]], self.delimiter)[0] if mark else self.rows[at]

    def below(self, at: int) -> list[list[str]]:
        """Return the rows after line `at` that are neither blank nor comments."""
        later = (line for line, row in self.rows.items() if line > at and any(row))
        return [self.rows[line] for line in later if not COMMENT.match(self.head[line])]

    def under_header(self, at: int, columns: dict[str, int]) -> Dialect:
        """Return the dialect that reads these columns, below a header that starts at line `at`."""
        names, skip = self.names(at), next((x for x in self.rows if x > at), len(self.head))
        return Dialect(self.delimiter, skip, columns, filled_fields(names), len(names))

    def _is_row(self, row: list[str]) -> bool:
        """Return whether a row looks like data: of the usual width, with any rating numeric."""
        fits = len(row) == self.width >= self.needed
        return fits and (self.rating is None or is_number(row[self.rating]))

    def _is_preamble(self, at: int) -> bool:
        """Return whether a line is blank, a comment or a title, which may come before the data."""
        line, row = self.head[at], self.rows[at]
        if mark := COMMENT.match(line):  # An id may also start with a comment mark.
            return mark[0] != mark[0].strip() or not self._is_row(row)
        is_title = filled_fields(row) == 1 or (" " in line.strip() and len(row) != self.width)
        return not any(row) or (is_title and is_words(row) and self.filled >= self.needed)


HeaderTest = Callable[[Opening, int], bool]  # whether the row at that line is a header


def detect(
    head: list[str],
    names_ids: HeaderTest,
    needed: int,
    rating: int | None = None,
    delimiter: str | None = None,
) -> tuple[list[Opening], int | None]:
    """Return a file's first lines as the best delimiters split them, and the header's line or None.

    The first delimiter that reveals a header is the only one. With no header, they are all those
    that give the most plausible rows, in the order of `DELIMITERS`.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 4 * LONGEST_LINE))
    openings = []
    for candidate in [delimiter] if delimiter else DELIMITERS.values():
        openings.append(opening := Opening(head, candidate, needed, rating))
        if (at := opening.header(names_ids)) is not None:
            return [opening], at
    best = max(map(Opening.fit, openings))
    return [opening for opening in openings if opening.fit() == best], None
