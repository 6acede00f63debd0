"""Deciding how to read a text file with arbitrary columns, such as features."""

from collections.abc import Callable
from functools import partial
from itertools import islice

from mf_triton.data.readers.columns import names_ids
from mf_triton.data.readers.dialect import Dialect, Opening, detect, filled_fields, is_number
from mf_triton.data.sources import Source
from mf_triton.errors import UserError

HEADER_WITHIN = 10  # The header must be within this many rows. Any rows before it are titles.


def table_dialect(head: list[str], source: Source, is_id: Callable[[str], bool]) -> Dialect:
    """Return a table's dialect, from its first lines. `is_id` recognises known ids.

    Of delimiters that fit equally, the one whose rows start with known ids is taken. Without a
    header, the columns are named "column 1", "column 2" and so on.
    """
    openings, at = detect(head, partial(_names_ids, is_id), needed=2)
    if openings[1:]:
        openings.sort(key=lambda x: -sum(is_id(row[0]) for row in x.body[-3:]))
    best = openings[0]
    if at is None:
        full = [row for row in best.body if len(row) == best.width and filled_fields(row) > 1]
        if (at := next((line for line, row in best.rows.items() if row in full), None)) is None:
            raise UserError(f"{source} must have ids and features, in two columns or more.")
        if _is_data(best, at, is_id):
            columns = {f"column {n + 1}": n for n in range(best.width)}
            return Dialect(best.delimiter, at, columns, 1, best.width)
    names = best.names(at)[: filled_fields(best.names(at))]
    columns = {name or f"Unnamed: {n}": n for n, name in enumerate(names)}
    if len(columns) < len(names):
        raise UserError(f"The columns of {source} must have different names.")
    return best.under_header(at, columns)


def _column_below(opening: Opening, at: int, column: int) -> list[str]:
    """Return a column's values in the rows that start after line `at`."""
    return [row[column] for row in opening.below(at) if row[column:] and row[1:]]


def _names_ids(is_id: Callable[[str], bool], opening: Opening, at: int) -> bool:
    """Return whether a row is a header that names a column of ids.

    Such a name, like "book", may also be a category. So it must not recur below, and no row up to
    this one may start with a known id.
    """
    early = [*islice((line for line, row in opening.rows.items() if any(row)), HEADER_WITHIN)]
    if at not in early or filled_fields(names := opening.names(at)) < 2 or is_number(names[0]):
        return False
    named = (n for n, name in enumerate(names) if names_ids(name))
    if all(names[n] in _column_below(opening, at, n) for n in named):
        return False
    return not any(is_id(opening.rows[line][0]) for line in early if line <= at)


def _is_data(opening: Opening, at: int, is_id: Callable[[str], bool]) -> bool:
    """Return whether a first row with no usual column name is data, like the rows below it."""
    fields = opening.rows[at]
    numbered = [str(n) for n in range(len(fields))]  # as pandas names columns
    if fields == numbered or not fields[0]:
        return False
    if is_id(fields[0]) or is_number(fields[0]):
        return True
    columns = [_column_below(opening, at, n) for n in range(len(fields))]
    if all(map(is_number, columns[0])) or (fields[2:] and fields[1:] == numbered[:-1]):
        return False
    return any(x in column or is_number(x) for x, column in zip(fields, columns, strict=True) if x)
