"""Parsing a block of text whose wanted fields are all plain numbers, in one compiled pass.

Large files of ratings are nearly always like that. Arrow cannot parse their ids as integers, since
it would take `007` for 7, and making strings of the fields first takes three times as long.
"""

import numpy as np
import pyarrow as pa

from mf_triton.compiled import compiled
from mf_triton.data.readers.columns import PAIR

# What a field is read as. An id has up to nine digits, of which the first is not a needless 0. A
# number has up to 15 digits, and so is exact in float64 before it is divided by a power of ten.
SKIPPED, ID, NUMBER = range(3)
ID_DIGITS, NUMBER_DIGITS = 9, 15
POWERS = 10.0 ** np.arange(NUMBER_DIGITS + 1)
ZERO, POINT, MINUS, QUOTE, NEWLINE = b'0.-"\n'
HEAD = "head"


def plain_columns(
    data: bytes, lines: int, delimiter: str, width: int, fields: dict[str, int], mark: str = ""
) -> dict[str, pa.Array] | None:
    """Return a block's columns by role, or None if any line is not a plain row of `width` fields.

    `fields` has each role's position. With `mark`, a line may instead be an id followed by that
    character, which heads the rows below it. The column `HEAD` then has each row's head, or -1
    above the first.
    """
    kinds = np.full(width, SKIPPED, np.uint8)
    for role, at in sorted(fields.items(), key=lambda field: field[0] in PAIR):
        kinds[at] = ID if role in PAIR else NUMBER
    values = np.empty((np.count_nonzero(kinds) + bool(mark), lines), np.int64)
    text, ending = np.frombuffer(data, np.uint8), ord(mark) if mark else -1
    rows = _parse(text, ord(delimiter), ending, kinds, values, values.view(np.float64))
    if rows < 0:
        return None
    columns = {HEAD: values[-1]} if mark else {}
    for role, at in fields.items():
        column = values[np.count_nonzero(kinds[:at])]
        columns[role] = column if kinds[at] == ID else column.view(np.float64)
    return {role: pa.array(column[:rows]) for role, column in columns.items()}


@compiled
def _parse(
    text: np.ndarray,
    delimiter: int,
    mark: int,
    kinds: np.ndarray,
    ids: np.ndarray,
    numbers: np.ndarray,
) -> int:
    """Parse lines that each end in a newline. Return the number of rows, or -1 if one is not plain.

    `ids` and `numbers` are one (wanted fields, lines) array, as int64 and as float64. Unless `mark`
    is -1, it has a last row for the heads.
    """
    index, one = np.uint64, np.uint64(1)  # Numba tests signed indices for being negative.
    at, row, head, last = index(0), 0, -1, len(kinds) - 1
    while at < len(text):
        column = 0
        for field, kind in enumerate(kinds):
            end = NEWLINE if field == last else delimiter
            if kind == SKIPPED:
                while text[at] != delimiter and text[at] != NEWLINE and text[at] != QUOTE:
                    at += one
            else:
                is_negative = kind == NUMBER and text[at] == MINUS
                at += index(is_negative)
                first, value = at, 0
                while np.uint8(text[at] - ZERO) < 10:
                    value = 10 * value + (text[at] - ZERO)
                    at += one
                digits, decimals = np.int64(at - first), 0
                if digits == 0:
                    return -1
                if kind == ID:
                    if digits > ID_DIGITS or (text[first] == ZERO and digits > 1):
                        return -1
                    if text[at] == mark and field == 0 and text[at + one] == NEWLINE:
                        head, at = value, at + index(2)
                        break
                    ids[index(column), index(row)] = value
                else:
                    if text[at] == POINT:
                        at += one
                        while np.uint8(text[at] - ZERO) < 10:
                            value = 10 * value + (text[at] - ZERO)
                            decimals += 1
                            at += one
                    if digits + decimals > NUMBER_DIGITS:
                        return -1
                    number = value / POWERS[index(decimals)]
                    numbers[index(column), index(row)] = -number if is_negative else number
                column += 1
            if text[at] != end:
                return -1
            at += one
        else:
            if mark >= 0:
                ids[-1, index(row)] = head
            row += 1
    return row
