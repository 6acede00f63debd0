"""Rewriting loosely quoted text, and its comments, in the strict CSV form that Arrow reads."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from mf_triton.data.sources import LONGEST_LINE, Source
from mf_triton.errors import UserError, warn

QUOTE, NEWLINE = b'"\n'
COMMENT = rb"(?m)^ *(?P<comment># .*)"
# A field that opens with a quote, or has one further on. D stands for the delimiter.
FIELD = rb'(?<![^D\n])(?: *+(?P<quoted>"(?:[^"]++|"")*+"?)|[^D\n"]++")(?P<rest>[^D\n]*)'


def strict_blocks(
    blocks: Iterable[tuple[bytes, range]], delimiter: bytes, width: int, source: Source
) -> Iterator[tuple[bytes, range]]:
    """Yield the blocks with strict quoting, each with the range of its line numbers.

    In the result, quotes enclose whole fields and comments are empty lines. A row whose quoted
    field runs past the end of a block is moved to the next block. A comment that has `width` fields
    causes a warning, since it may be a row of data.
    """
    fields = re.compile(COMMENT + b"|" + FIELD.replace(b"D", re.escape(delimiter)))
    unfinished, stop = b"", 0
    for data, lines in blocks:
        data, start, stop = unfinished + data, lines.start - unfinished.count(NEWLINE), lines.stop
        if b"#" in data and re.search(COMMENT, data):
            comments = (x for x in fields.finditer(data) if x["comment"])
            if row := next((x for x in comments if x[0].count(delimiter) + 1 == width), None):
                where = f"{source}, line {start + data.count(NEWLINE, 0, row.start())}"
                warn(f"{where}: rows that start with '# ' were left out as comments. Quote them.")
            data = fields.sub(_strict, data)
        elif QUOTE in data and _has_loose_quote(data, delimiter[0]):
            data = fields.sub(_strict, data)
        end = len(data)
        if QUOTE in data and np.count_nonzero(np.frombuffer(data, np.uint8) == QUOTE) % 2:
            end = row_starts(data)[0][-1]
        unfinished = data[end:]
        yield data[:end], range(start, stop - unfinished.count(NEWLINE))
        if len(unfinished) > LONGEST_LINE:
            break
    if unfinished:
        raise open_quote(source, stop - unfinished.count(NEWLINE))


def row_starts(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return the byte offset and the line, both from 0, at which each row starts.

    Both arrays have one more entry, for the end of the last whole row. A newline inside quotes does
    not end a row.
    """
    text = np.frombuffer(data, np.uint8)
    breaks = np.flatnonzero(text == NEWLINE)
    ends = np.flatnonzero(np.searchsorted(np.flatnonzero(text == QUOTE), breaks) % 2 == 0)
    return np.append(0, breaks[ends] + 1), np.append(0, ends + 1)


def open_quote(source: Source, line: int) -> UserError:
    """Return the error for a quote that is never closed."""
    return UserError(f"{source}, line {line}: a quote is opened and not closed.")


def _has_loose_quote(data: bytes, delimiter: int) -> bool:
    """Return whether any quote is neither doubled nor opening or closing a whole field."""
    text = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(text == QUOTE)
    outside = np.concatenate([text[quotes[::2] - 1], text[quotes[1::2] + 1]])
    return bool(((outside != QUOTE) & (outside != delimiter) & (outside != NEWLINE)).any())


def _strict(found: re.Match[bytes]) -> bytes:
    """Return the strict form of a match: nothing for a comment, or a properly quoted field."""
    if found["comment"]:
        return b""
    if found["quoted"] and not found["rest"].strip():
        return found["quoted"]
    return b'"' + found[0].replace(b'"', b'""') + b'"'  # as in `"Weird Al" Live` or `5" disk`
