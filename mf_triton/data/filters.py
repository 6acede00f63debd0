"""Reading lists of ids, and the `candidates`, `exclude` and `history` arguments."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from mf_triton.data.inputs import as_pairs, as_ratings
from mf_triton.data.ratings import Ratings
from mf_triton.data.readers.columns import PAIR, by_name
from mf_triton.data.readers.tables import column_names, materialised
from mf_triton.data.readers.whole import read_list
from mf_triton.errors import NoEventsError, UserError
from mf_triton.model.events import Events
from mf_triton.model.ids import TEXT, as_ids, find, is_row, pairs_of_lists
from mf_triton.settings import ReadSettings


def as_id_list(values: Any, what: str) -> pa.Array:
    """Return an array of ids from one id, a column, a table, or the `Path` of a file.

    `what` is "users" or "items", and chooses the column of a table.
    """
    role = what.removesuffix("s")
    values = materialised(values)
    if isinstance(values, Path):
        values = read_list(values, role)
    if (names := column_names(values)) is not None:
        found = by_name(list(map(str, names)), ReadSettings())
        if role not in found and (len(names) != 1 or isinstance(values, Mapping)):
            raise UserError(f"The {role}s must be a list, or a table with a column of them.")
        values = values[names[found.get(role, 0)]]
    return as_ids(values, what)


def read_filter(given: Any, items: pa.Array) -> pa.Array | tuple[pa.Array, pa.Array]:
    """Return a filter's item ids, or its pairs of user and item ids. `items` are the model's."""
    given = materialised(given)
    return _pairs_in(given, items) or as_id_list(given, "items")


def _pairs_in(given: Any, items: pa.Array) -> tuple[pa.Array, pa.Array] | None:
    """Return a filter's user and item ids as pairs, or None if it is one list for all users."""
    if isinstance(given, Path):
        listed = read_list(given, "item")
        if isinstance(listed, pa.Table):
            return _pairs_in(listed, items)
        # The file is a table if its first line has a delimiter and no line is a known item.
        rows = any(mark in line for line in listed[:1] for mark in ",;\t|: ")
        return as_pairs(given) if rows and (find(pa.array(listed, TEXT), items) < 0).all() else None
    names = column_names(given)
    roles = by_name(list(map(str, names or ())), ReadSettings()).keys()
    if has_lists(given):
        return pairs_of_lists(given, as_id_list)
    if names is not None:
        if not roles >= set(PAIR):
            return None if len(names) == 1 or roles & set(PAIR) == {"item"} else as_pairs(given)
        found = by_name(list(map(str, names)), ReadSettings())
        return as_pairs(given[names[found["user"]]], given[names[found["item"]]])
    is_rows = isinstance(given, list | tuple | set) and is_row(next(iter(given), None))
    if is_rows or isinstance(given, Ratings) or getattr(given, "shape", ())[1:] > (1,):
        return as_pairs(list(given) if isinstance(given, set) else given)
    return None


def has_lists(given: Any) -> bool:
    """Return whether this has a list for each user: a mapping, or a pandas Series of lists."""
    if isinstance(given, Mapping):
        return not by_name(list(map(str, given)), ReadSettings()).keys() >= set(PAIR)
    return hasattr(given, "iloc") and given.ndim == 1 and len(given) > 0 and is_row(given.iloc[0])


def read_history(given: Any, definition: dict[str, Any], **options: Any) -> Events:
    """Return the events in a mapping from users to lists of items, or in any source of pairs.

    They come oldest first. Pairs are read by a model's `definition` of an event, and `options` are
    those of `read_ratings`.
    """
    given = materialised(given)
    if type(given) is Events:  # It has been read already.
        return given
    if has_lists(given):
        return Events.of_ids(*pairs_of_lists(given, as_id_list))
    if isinstance(given, list | set) and given and not any(map(is_row, given)):
        raise UserError("A history says whose events they are: {user: [item, ...]}, or pairs.")
    if isinstance(given, str | Path | Mapping) or not is_row(given) or len(given):
        with suppress(NoEventsError):
            return as_ratings(given, implicit=True, ordered=True, definition=definition, **options)
    return Events.of_ids(*pairs_of_lists({}))
