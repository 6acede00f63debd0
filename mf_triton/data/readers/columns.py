"""Telling which column is which."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mf_triton.errors import TRY_RANKING, NoRatingsError, UserError
from mf_triton.settings import ReadSettings

if TYPE_CHECKING:
    from mf_triton.data.readers.collector import Collector

PAIR = ("user", "item")
RATED = (*PAIR, "rating")
ROLES = (*RATED, "time", "count")


def _with_ids(nouns: str) -> list[str]:
    return [noun + ending for noun in nouns.split() for ending in ("id", "", "idx", "s")]


# In order of preference, without case, spaces or punctuation.
USUAL_NAMES = {
    "user": [
        *_with_ids("user customer cust reviewer member visitor shopper"),
        "uid",
        "username",
        "u",
    ],
    "item": [
        *_with_ids(
            "item movie product book anime joke song track artist business game recipe film"
        ),
        *("parentasin", "asin", "isbn", "sku", "articleid", "iid", "i"),
    ],
    "rating": [
        "rating",
        "ratings",
        "bookrating",
        "userrating",
        "overall",
        "score",
        "stars",
        "value",
        "r",
    ],
    "time": [
        "timestamp",
        "time",
        "unixreviewtime",
        "date",
        "datetime",
        "ts",
        "createdat",
        "ratedat",
        "eventtime",
        "eventtimestamp",
    ],
    "count": [
        *("count", "counts", "plays", "playcount", "listens", "listencount", "clicks", "views"),
        *("purchases", "quantity", "qty", "weight"),
    ],
}


def _plain(name: str) -> str:
    """A name without its case, its punctuation, or a type that RecBole has put after it."""
    return re.sub(r":(token|float)\w*$|[\W_]", "", name.strip().lower())


def chosen_column(settings: ReadSettings, role: str) -> str | None:
    """The name, or the number from 1, that the user gave for a role's column."""
    choice = getattr(settings, f"{role}_column")
    return None if choice is None else str(choice)


def by_name(names: Sequence[str], settings: ReadSettings) -> dict[str, int]:
    """The columns of those roles that the names reveal."""
    plain, found = [_plain(name) for name in names], {}
    for role in ROLES:
        if (choice := chosen_column(settings, role)) is not None:
            if choice in names:
                found[role] = names.index(choice)
            elif _plain(choice) in plain and not choice.isdecimal():
                found[role] = plain.index(_plain(choice))
            continue
        if name := next((name for name in USUAL_NAMES[role] if name in plain), None):
            found[role] = plain.index(name)
    return found


def by_number(settings: ReadSettings) -> dict[str, int]:
    choices = {role: chosen_column(settings, role) or "" for role in ROLES}
    return {role: int(choice) - 1 for role, choice in choices.items() if choice.isdecimal()}


def by_position(settings: ReadSettings) -> dict[str, int]:
    """The columns of a file without a header: as the user numbered them, the rest in order."""
    columns = by_number(settings)
    free = (column for column in range(2 * len(ROLES)) if column not in columns.values())
    # A count is never assumed. One that is given in the rating's place leaves the time in its own.
    order = (*PAIR, "time", "rating") if columns.get("count") == len(PAIR) else (*RATED, "time")
    return columns | {role: next(free) for role in order if role not in columns}


def _check_one_count(names: Sequence[str], settings: ReadSettings, where: object) -> None:
    counts = [name for name in names if _plain(name) in USUAL_NAMES["count"]]
    if len(counts) > 1 and settings.count_column is None:
        raise UserError(f"{where} has counts in {' and '.join(counts)}. Set dataset.count_column.")


def from_header(names: Sequence[str], collector: "Collector", where: object) -> dict[str, int]:
    """The columns under a header, which must reveal every required role once."""
    settings, required = collector.settings, collector.required
    if "count" in collector.roles:
        _check_one_count(names, settings, where)
    named = by_name(names, settings)
    columns = named | by_number(settings)
    for role in required:
        setting = f"dataset.{role}_column"
        if not 0 <= columns.get(role, -1) < len(names):
            chosen = chosen_column(settings, role)
            message = (
                f"{where} has no {role} column {chosen or 'by a usual name'}; its columns are "
                f"{', '.join(names[:20])}."
            )
            remedy = f"Set {setting} to a name, or a number from 1."
            if role != "rating" or chosen or settings.positive_from is not None:
                raise UserError(f"{message} {remedy}")
            if len(set(columns.values())) == len(names):
                raise NoRatingsError(f"{message} {TRY_RANKING}")
            raise UserError(f"{message} {remedy} {TRY_RANKING}")
        name = names[columns[role]]
        if (
            chosen_column(settings, role) is None
            and list(map(_plain, names)).count(_plain(name)) > 1
        ):
            raise UserError(f"{where} has two columns called {name}. Set {setting} to a number.")
    if len({columns[role] for role in required}) < len(required):
        raise UserError(
            f"{where}: one column was chosen twice. Set dataset.*_column for each role."
        )
    return columns
