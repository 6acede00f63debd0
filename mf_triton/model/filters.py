"""Parsing lists of ids, and the `candidates` and `exclude` arguments of `recommend`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mf_triton.data.ids import TEXT, as_ids, find
from mf_triton.data.ratings import Ratings
from mf_triton.data.readers.columns import PAIR, by_name
from mf_triton.data.readers.tables import column_names, materialised
from mf_triton.data.readers.whole import read_list
from mf_triton.errors import UserError, warn
from mf_triton.model.inputs import as_pairs, is_row, positions
from mf_triton.scoring.lists import ItemSets, Positions
from mf_triton.settings import ReadSettings

# Items by their position in the model: one ascending array for all users, or a set for each user.
Filter = Positions | ItemSets


def as_id_list(values: Any, role: str) -> pa.Array:
    """Return an array of ids from one id, a column, a table, or the `Path` of a file.

    `role` is "user" or "item", and chooses the column of a table.
    """
    values = materialised(values)
    if isinstance(values, Path):
        values = read_list(values, role)
    if (names := column_names(values)) is not None:
        found = by_name(list(map(str, names)), ReadSettings())
        if role not in found and (len(names) != 1 or isinstance(values, Mapping)):
            raise UserError(f"The {role}s must be a list, or a table with a column of them.")
        values = values[names[found.get(role, 0)]]
    return as_ids(values, f"{role}s")


def as_filter(given: Any, users: pa.Array, items: pa.Array, what: str) -> Filter:
    """Convert a `candidates` or `exclude` argument to positions among the model's `items`.

    A list of items gives one ascending array. Pairs, or a mapping from users to lists, give a set
    for each of `users`. Unknown items are dropped. `what` names the argument in warnings.
    """
    given = materialised(given)
    pairs = _pairs_in(given, items)
    named = as_id_list(given, "item") if pairs is None else pairs[1]
    found = positions(named, items, what)
    if pairs is None:
        return np.unique(found[found >= 0])
    if len(pairs[0]) and len(users) and (find(pairs[0], users) < 0).all():
        warn(f"The {what} are all for other users, such as {pairs[0][0].as_py()!r}.")
    firsts = find(users, users)  # A user may be asked about twice.
    keys = find(pairs[0], users).astype(np.int64)
    keys = np.unique((keys * len(items) + found)[(keys >= 0) & (found >= 0)])
    starts, ends = (np.searchsorted(keys // len(items), firsts, side) for side in ("left", "right"))
    return ItemSets(keys % len(items), starts, ends)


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
        return pairs_of_lists(given)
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


def pairs_of_lists(given: Any) -> tuple[pa.Array, pa.Array]:
    """Return the user and item ids of each entry, in order, of what `has_lists` accepts."""
    keys, lists = [], [pa.array([], TEXT)]
    for user, own in given.items():
        keys.append(user)
        lists.append(as_id_list(own, "item").cast(TEXT))
    owners = np.repeat(np.arange(len(keys)), np.array([len(x) for x in lists[1:]], int))
    return as_ids(keys, "users").take(owners), pa.concat_arrays(lists)
