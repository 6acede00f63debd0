"""Deciding how to read a text file of ratings or events, and refusing other layouts."""

import re
from functools import partial

import pyarrow as pa

from mf_triton.data.readers.collector import Collector
from mf_triton.data.readers.columns import (
    PAIR,
    ROLES,
    by_name,
    by_number,
    by_position,
    from_header,
    names_ids,
)
from mf_triton.data.readers.dialect import (
    Dialect,
    Opening,
    chosen_delimiter,
    detect,
    filled_fields,
    is_number,
    is_words,
)
from mf_triton.data.readers.numbers import as_numbers
from mf_triton.data.sources import Source
from mf_triton.errors import TRY_RANKING, MissingColumnError, UserError, warn
from mf_triton.model.ids import TEXT
from mf_triton.settings import ReadSettings

# A day and a month, in either order, or a month's name; with a year before or after, and any time.
_DAY, _MONTH = r"(0?[1-9]|[12]\d|3[01])", r"(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]*"
_DAYS = rf"({_DAY}[-./]{_DAY}|{_DAY}[-./ ]?{_MONTH}|{_MONTH}[-./ ]{_DAY})"
DATE = re.compile(
    rf"(?i)(\d{{4}}[-./ ]{_DAYS}|{_DAYS}(,? |[-./]|(?<=[a-z]))(\d\d){{1,2}})([T ].*)?"
)
UNIX_TIME = re.compile(r"\d{9,}(\.\d*)?")


def rating_dialect(head: list[str], source: Source, collector: Collector) -> Dialect:
    """Return the dialect of a file of ratings, from its first lines.

    A first row with no usual names is still a header if the user chose a column by name, or if it
    looks like unfamiliar names.
    """
    settings, places = collector.settings, by_position(collector)
    needed = 1 + max(places.get(role, 0) for role in collector.required if role != "time")
    rating = places["rating"] if "rating" in collector.roles else None

    is_header = partial(names_pair, settings)
    (best, *rivals), at = detect(head, is_header, needed, rating, chosen_delimiter(settings))
    if at is None:
        _check_delimiter(best, rivals, places, source)
        if (at := best.first_row()) is None:
            return Dialect(best.delimiter, len(head), places, needed, needed)
        chosen = (getattr(settings, f"{role}_column") for role in collector.required)
        is_named = any(not str(x or 0).isdecimal() for x in chosen)
        if not is_named and not _is_other_header(best, at, places, collector):
            return _without_header(best, at, source, collector)
    return best.under_header(
        at, from_header(best.names(at), collector, f"{source}, line {at + 1},")
    )


def names_pair(settings: ReadSettings, opening: Opening, at: int) -> bool:
    """Return whether a row is a header that names the columns of both users and items."""
    if at >= opening.first_numbers:
        return False
    names = opening.names(at)
    return is_words(names) and by_name(names, settings).keys() >= set(PAIR)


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


def _check_delimiter(
    best: Opening, rivals: list[Opening], places: dict[str, int], source: Source
) -> None:
    """Refuse a file with no header if it lacks ratings, or if another delimiter fits as well."""
    lacks_ratings = best.width < best.needed and best.rating is not None
    if lacks_ratings and any(x.filled == 2 for x in (best, *rivals)):
        raise MissingColumnError(
            f"{source} has two columns, so it has no rating column. {TRY_RANKING}"
        )
    ids = "\n".join(row[places[x]] for row in best.body for x in PAIR if row[places[x] :])
    for other in rivals if best.fit() > (0, True) and best.delimiter != "\t" else ():
        if other.delimiter in ids:
            doubt = f"{source} can be split at both '{best.delimiter}' and '{other.delimiter}'."
            if other.delimiter != " ":
                raise UserError(f"{doubt} Set dataset.delimiter.")
            warn(f"{doubt} The first was taken; set dataset.delimiter to be sure.")


def _without_header(opening: Opening, at: int, source: Source, collector: Collector) -> Dialect:
    """Assign the columns by position, and note in the collector how the row at `at` was read."""
    first = opening.rows[at]
    _refuse_a_matrix(opening, first, source, collector)
    least = max(opening.filled, opening.needed)
    columns = by_position(collector, least, source)
    # Times that only settle repeats go unnamed, so that a second reading says the same.
    roles = [x for x in columns if x in ROLES and (x != "time" or collector.needs_times)]
    read = (f"{role} {first[columns[role]]:.40}" for role in roles if first[columns[role] :])
    skipped = f" Line {at + 1}, its" if at else " Its"
    note = f"{source} has no header.{skipped} first row was read as: {', '.join(read)}."
    collector.note = note
    _refuse_other_layouts(opening, columns, source, collector)
    if opening.filled > 4 and not by_number(collector.settings):
        settings = ", ".join(f"dataset.{role}_column" for role in roles)
        warn(
            f"{note} It has {opening.filled} columns; if others are meant, set {settings}. If "
            "each line is a user and their items, set dataset.layout=sequences."
        )
    elif first == [str(n) for n in range(len(first))] and opening.delimiter != " ":
        warn(f"{note} If that is pandas' numbers for the columns, delete it.")
    return Dialect(opening.delimiter, at, columns, least, max(opening.width, least))


def _is_other_header(
    opening: Opening, at: int, places: dict[str, int], collector: Collector
) -> bool:
    """Return whether a first row is a header of unfamiliar names, and not good or bad data."""
    row = opening.rows[at]
    if filled_fields(row) < opening.needed or not is_words(row):
        return False
    if opening.rating is not None:
        return row[opening.rating].lower() not in ("nan", "inf", "na", "null", "")
    if set(PAIR) & by_name([x for x in row if x[1:]], collector.settings).keys():
        return True
    below = [other for other in opening.below(at) if len(other) == len(row)]
    return any(
        all(other[n][:1].isdigit() for other in below) and not row[n][:1].isdigit()
        for n in range(len(row) if below else 0)
        if n != places["item"] or len(below) >= 10  # A title may well be a number.
    )


def _refuse_a_matrix(
    opening: Opening, first: list[str], source: Source, collector: Collector
) -> None:
    """Refuse a table with a line for each user and a column for each item, under their ids.

    Below such a header, no line starts as another does. And the header either starts with a
    name or with nothing, or has numbers that are all larger than any below.
    """
    below = [row for row in opening.body if row is not first]
    heads, starts = first[1:], [row[0] for row in below]
    if by_number(collector.settings) or len(heads) < 2 or len({*heads}) < len(heads):
        return
    cells = [x for row in below for x in row[1:] if x and x.lower() not in ("na", "nan")]
    if len({*starts}) < max(2, len(starts)) or not all(map(is_number, cells)):
        return
    if first[0]:
        is_only_word = not is_number(first[0]) and all(map(is_number, starts + heads))
        has_corner = names_ids(first[0]) or is_only_word
    else:  # A narrower line is refused later, as a row that lacks its user.
        has_corner = len(first) > 4
    values, ids = (as_numbers(pa.array(x, TEXT)) for x in (cells, heads))
    if has_corner or (cells and ids.min() > values.max()):
        raise UserError(
            f"{source} looks like a table of users by items, with the items in its first "
            "line. Give it a row for each user and item, as pandas' melt does. If it has such "
            "rows and no header, set dataset.user_column=1."
        )


def _refuse_other_layouts(
    opening: Opening, columns: dict[str, int], source: Source, collector: Collector
) -> None:
    """Refuse a file with no header that the order user, item, rating, time would misread.

    The signs are lines of many lengths, as in sequences, dates in a column of ids, and times
    in the rating's column when times are wanted.
    """
    widths = [filled_fields(row) for row in opening.body]
    is_ragged = len({*widths} - {1}) > 2 and 3 * widths.count(opening.filled) < 2 * len(widths)
    if is_ragged and max(widths) > 4 and not by_number(collector.settings):
        raise UserError(
            f"{source} has lines of {min(widths)} to {max(widths)} fields. If each is a "
            "user and their items, set dataset.layout=sequences and train=next. If not, "
            "give the columns' numbers, as in dataset.item_column=2."
        )
    for role in (x for x in PAIR if x not in by_number(collector.settings)):
        values = [row[columns[role]] for row in opening.body if row[columns[role] :]]
        if 2 * sum(bool(DATE.fullmatch(value)) for value in values) > len(values):
            raise UserError(
                f"{source} has no header, and column {columns[role] + 1} has dates where "
                f"the {role}s usually are. Set dataset.{role}_column to their column's number."
            )
    has_no_times = "time" in collector.roles and "time" not in columns
    is_unsaid = collector.settings.time_column is None
    if has_no_times and is_unsaid and collector.needs_times:
        third = [row[2] for row in opening.body if row[2:]]
        if 2 * sum(bool(DATE.fullmatch(x) or UNIX_TIME.fullmatch(x)) for x in third) > len(third):
            raise UserError(
                f"{source} has no header, and column 3 looks like times. Set dataset.time_column=3."
            )
