"""Deciding which column has each role: user, item, rating, time, count, event or label."""

import re
from collections.abc import Sequence
from typing import Protocol

from mf_triton.data.cleaning import DOUBTFUL_LABELS
from mf_triton.data.ratings import Columns
from mf_triton.errors import (
    TRY_RANKING,
    MissingColumnError,
    NoRatingsError,
    UnnamedColumnError,
    UserError,
)
from mf_triton.settings import ReadSettings

PAIR = ("user", "item")
RATED = (*PAIR, "rating")
ROLES = (*RATED, "time", "count", "event")
NO_COLUMN = "none"  # as a time_column or a count_column


class Reading(Protocol):
    """The part of a `Collector` used here: the roles it wants, and its record of the header."""

    settings: ReadSettings
    roles: tuple[str, ...]
    required: list[str]
    columns: Columns
    label: str | None
    offers_times: bool


def _usual(nouns: str, others: str) -> list[str]:
    """Return each of the `nouns` with the usual endings of a column of ids, and then `others`."""
    return [x + end for x in nouns.split() for end in ("id", "", "idx", "s")] + others.split()


# In order of preference, without case, spaces or punctuation.
USUAL_NAMES = {
    "user": _usual(
        "user customer cust reviewer member visitor shopper", "uid username u sessionid session"
    ),
    "item": _usual(
        "item movie product book anime joke song track artist business game recipe film",
        "parentasin asin isbn sku articleid iid i",
    ),
    "rating": _usual("", "rating ratings bookrating userrating overall score stars value r"),
    "time": _usual("", "timestamp time unixreviewtime date datetime ts createdat ratedat")
    + ["eventtime", "eventtimestamp", "eventdate", "invoicedate", "orderdate"],
    "count": _usual("", "count counts plays playcount listens listencount clicks views purchases")
    + ["quantity", "qty", "weight"],
    "event": _usual(
        "", "eventtype event eventname action behavior behaviour behaviortype kind type"
    ),
}

# Names for a label column, which says whether a row's event happened.
_OUTCOMES = "click clicked purchase purchased bought like liked watched converted conversion"
LABEL_NAMES = ["label"]
LABEL_NAMES += [start + x for x in _OUTCOMES.split() for start in ("", "is", "has", "was")]


def names_ids(name: str, side: str | None = None, *, plain_id: bool = True) -> bool:
    """Return whether a name is a usual one for the ids of `side`, or of either side if it is None.

    The names "u" and "i" count only if `side` is given, and "id" only with `plain_id`.
    """
    usual = [x for role in ([side] if side else PAIR) for x in USUAL_NAMES[role] if x[1:] or side]
    return _plain(name) in usual + ["id"] * plain_id


def _plain(name: str) -> str:
    """Return a name in lower case, without punctuation, spaces or RecBole's type suffix."""
    return re.sub(r":(token|float)\w*$|[\W_]", "", name.strip().lower())


def chosen_column(settings: ReadSettings, role: str) -> str | None:
    """Return the name, or the number from 1, that the user gave for a role's column, or None."""
    choice = getattr(settings, f"{role}_column")
    return None if choice is None else str(choice)


def by_name(names: Sequence[str], settings: ReadSettings) -> dict[str, int]:
    """Return the position of each role's column that can be found by name.

    The name is the one that the user chose for the role, or else one of `USUAL_NAMES`.
    """
    plain, found = [_plain(name) for name in names], {}
    for role in ROLES:
        if role == "event" and settings.event_weights is None:
            continue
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
    """Return the position from 0 of each role's column that the user chose by number."""
    choices = {role: chosen_column(settings, role) or "" for role in ROLES}
    return {role: int(choice) - 1 for role, choice in choices.items() if choice.isdecimal()}


def by_position(
    collector: Reading, width: int = 0, where: object = "", *, counted: bool = False
) -> dict[str, int]:
    """Return the position of each wanted role's column, in data that has no header.

    The numbers that the user gave come first, and the other roles take the free columns in the
    order user, item, rating, time. If `width` is given, an optional role past it is left out, and a
    required one is an error.

    With `counted`, the rating's column holds the count whenever no rating is wanted. This also
    records in the collector whether there is a time column.
    """
    columns = by_number(collector.settings)
    if -1 in columns.values() or len(set(columns.values())) < len(columns):
        raise UserError("The dataset.*_column numbers must be different, and count from 1.")
    free = (column for column in range(2 * len(ROLES)) if column not in columns.values())
    # A count has no default column. If the user puts it third, where the rating would be, the time
    # stays fourth.
    order = (*PAIR, "time", "rating") if columns.get("count") == len(PAIR) else (*RATED, "time")
    columns |= {role: next(free) for role in order if role not in columns}
    if counted and "rating" not in collector.roles:
        columns.setdefault("count", columns["rating"])
    else:
        columns["label"] = columns["rating"]
    for role in ("time", "count"):
        if chosen_column(collector.settings, role) == NO_COLUMN:
            columns.pop(role, None)
    collector.offers_times |= columns.get("time", width) < width
    for role in collector.required:
        if columns.get(role, width) >= width > 0:
            advice = TRY_RANKING if role == "rating" else f"Set dataset.{role}_column."
            raise MissingColumnError(
                f"{where} has {width} columns, so it has no {role} column. {advice}", role
            )
    return {x: columns[x] for x in collector.roles if x in columns and not columns[x] >= width > 0}


def from_header(names: Sequence[str], collector: Reading, where: object) -> dict[str, int]:
    """Return the position of each wanted role's column, given a header's names.

    Raise an error unless every required role has exactly one column of its own. This also records
    in the collector the columns used, any label's name, and whether there is a time column.

    A column named "time" may hold only the time of day, or a duration. So where another may have
    the date, that is returned too, as "day".
    """
    settings, required = collector.settings, collector.required
    labels = [name for name in names if _plain(name) in LABEL_NAMES]
    counts = [name for name in names if _plain(name) in USUAL_NAMES["count"]]
    for role, found in (("count", counts), ("label", labels)):
        if role in collector.roles and found[1:] and settings.count_column is None:
            raise UserError(
                f"{where} has {role}s in {' and '.join(found)}. Set dataset.count_column to one of "
                "them, or to none."
            )
    columns = by_name(names, settings) | by_number(settings)
    for role in required:
        setting, chosen = f"dataset.{role}_column", chosen_column(settings, role)
        if not 0 <= columns.get(role, -1) < len(names):
            message = (
                f"{where} has no {role} column {chosen or 'by a usual name'}; its columns are "
                f"{', '.join(names[:20])}."
            )
            remedy = f"Set {setting} to a name, or a number from 1."
            has_others = len(set(columns.values())) < len(names)
            if role != "rating" or chosen or settings.positive_from is not None:
                kind = UnnamedColumnError if has_others else MissingColumnError
                raise kind(f"{message} {remedy}", role)
            if not has_others:
                raise NoRatingsError(f"{message} {TRY_RANKING}")
            raise UnnamedColumnError(f"{message} {remedy} {TRY_RANKING}")
        name = names[columns[role]]
        if chosen is None and list(map(_plain, names)).count(_plain(name)) > 1:
            raise UserError(f"{where} has two columns called {name}. Set {setting} to a number.")
    if len({columns[role] for role in required}) < len(required):
        raise UserError(f"{where}: one column was chosen twice. Set each dataset.*_column.")
    columns = {role: at for role, at in columns.items() if at < len(names)}
    used = {role: names[columns[role]] for role in collector.roles if role in columns}
    rating = names[columns["rating"]] if "rating" in columns else None
    collector.columns = Columns(used, [x for x in names if x], rating)
    collector.offers_times |= "time" in columns
    spare = [name for at, name in enumerate(names) if at not in columns.values()]
    labels = labels or [name for name in spare if name.strip().lower() in DOUBTFUL_LABELS]
    if labels or rating:
        collector.label = labels[0] if labels else None
        columns["label"] = names.index(labels[0]) if labels else columns["rating"]
    wanted = {role: columns[role] for role in collector.roles if role in columns}
    dates = [name for name in spare if _plain(name) in (*USUAL_NAMES["time"], "day")]
    if "time" in wanted and _plain(names[wanted["time"]]) == "time" and dates:
        wanted["day"] = names.index(dates[0])
        collector.columns = collector.columns._replace(used=used | {"day": dates[0]})
    return wanted
