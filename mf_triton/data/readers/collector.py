"""Collecting the rows of any source: checking them, encoding ids, and building `Ratings`."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_triton.data.cleaning import SUSPICIOUS_COUNT, Cleaner, Collected, TimesNeeded
from mf_triton.data.encoding import Encoder
from mf_triton.data.peers import ALONE, Peers
from mf_triton.data.ratings import MOST_RATINGS, Columns, Ratings
from mf_triton.data.readers.columns import NO_COLUMN, PAIR, RATED, ROLES, chosen_column
from mf_triton.data.readers.kinds import EXAMPLE, parse_weights, weights_of
from mf_triton.data.readers.labels import as_labels
from mf_triton.data.readers.numbers import (
    are_clocks,
    as_numbers,
    as_times,
    days_and_clocks,
    has_unclear_point,
)
from mf_triton.errors import TRY_RANKING, UserError, warn
from mf_triton.machine import require_memory, trim_memory
from mf_triton.model.ids import LONGEST_ID, TEXT, as_ids, lengths
from mf_triton.pieces import Column
from mf_triton.settings import ReadSettings

LARGEST_RATING = 1e18  # its square still fits fp32
LARGEST_COUNT = 1e15  # its square still fits fp32 once repeats are added up
MEMORY_CHECKED_EVERY = 2**22  # ratings
BYTES_TO_FINISH = 16  # bytes per rating that finishing needs, on top of what is collected

KINDS = {"rating": np.float32, "time": np.float64, "count": np.float32, "label": np.uint8}
# Skipping is advised up to this fraction of bad rows. More may mean that a column is misread.
FEW_BAD_ROWS = 0.1
# Beside the columns, these options decide which rows count, and for how much.
DEFINING = ("positive_from", "min_rating", "max_rating", "event_weights", "time_format")

# A batch's good rows, as ids by role and numeric arrays by role, and its size with the bad rows.
Checked = tuple[dict[str, pa.Array], dict[str, Any], int]
Place = Callable[[int], str]  # says where the row at a position came from
Fault = tuple[Any, Callable[[int], str]]  # a mask of rows, and what is wrong with one of them


class Collector:
    """Gathers batches of the columns with the given roles. Those in `optional` may be absent.

    The code for each format passes every batch through `check` and `add`, and `finish` returns the
    ratings. With the role "count" the rows are events, and any ratings only say which to keep.

    Attributes:
        needs_times: whether an unreadable time makes a bad row. It does not where times are read
            only in case they are needed, as to order a repeated pair.
        keeps_log: whether the result keeps the rows from before its repeats were settled.
        defers_repeats: whether to leave repeated pairs for `Ratings.settled` to deal with.

    These attributes are set by the code that reads the source:
        semicolons: whether the delimiter is a semicolon, which suggests a decimal comma.
        has_text_ids: whether the ids are text, though some batches may give them as integers.
        note: how a file without a header was interpreted.
        columns: which of the header's columns were used.
        label: the name of the label column, if the header has one.
        offers_times: whether the source has a time column, wanted or not.
    """

    def __init__(
        self,
        settings: ReadSettings,
        roles: tuple[str, ...],
        optional: tuple[str, ...] = (),
        peers: Peers = ALONE,
    ) -> None:
        self.settings, self.roles, self.peers = settings, roles, peers
        self._optional = optional
        self.required = [role for role in roles if role not in optional]
        self.semicolons, self.offers_times = False, False
        self.note, self.columns = "", Columns()
        self.label: str | None = None
        self.has_text_ids = False
        self.needs_times = True
        self.keeps_log = self.defers_repeats = False
        self._weights = parse_weights(str(settings.event_weights)) if "event" in roles else {}
        self._ids = {role: Encoder() for role in PAIR}
        self._numbers = {role: Column(kind) for role, kind in KINDS.items()}
        self.rows = self._count = 0  # rows read, with and without the bad ones

    def run(self, read: Callable[["Collector"], Ratings]) -> Ratings:
        """Return `read(self)`, but read again with the times if repeated pairs need them.

        Times are slow to parse, so they are not read unless they are wanted or a pair repeats.
        """

        def settled() -> Ratings:
            if "time" in self.roles:
                return read(Collector(self.settings, self.roles, self._optional, self.peers))
            return replace(read(self.with_any_times()), times=None)

        with suppress(TimesNeeded):
            ratings = read(self)
            return replace(ratings, settled=settled) if self.defers_repeats else ratings
        return settled()

    def with_any_times(self) -> "Collector":
        """Return a new collector that also reads the times, as far as there are readable ones."""
        timed = Collector(
            self.settings, (*self.roles, "time"), (*self._optional, "time"), self.peers
        )
        timed.needs_times = False
        return timed

    def check(self, columns: dict[str, pa.Array], place: Place, *known_faults: Fault) -> Checked:
        """Convert and validate a batch that has a column for each role.

        Bad rows, including those in `known_faults`, are dropped or refused as `dataset.bad_rows`
        says. This does not change the collector, so any thread may call it.
        """
        ids = {role: as_ids(columns[role], f"{role} ids") for role in PAIR}
        faults = [*known_faults, *(fault for role in PAIR for fault in _id_faults(role, ids[role]))]
        numbers = {}
        if "rating" in self.roles:
            numbers["rating"] = self._as_numbers("rating", columns["rating"], place)
            faults += self._rating_faults(numbers["rating"], columns["rating"])
        if "count" in self.roles:
            counts = columns.get("count", pa.array(np.ones(len(ids["user"]), np.float32)))
            numbers["count"] = self._as_numbers("count", counts, place)
            fair = (numbers["count"] >= 0) & (numbers["count"] <= LARGEST_COUNT)
            wanted = f"from 0 to {LARGEST_COUNT:g} (for ratings, see dataset.positive_from)"
            faults.append((~fair, _unreadable("count", counts, wanted)))
        if "event" in self.roles:
            weights = weights_of(columns["event"], self._weights)
            numbers["count"] = numbers["count"] * np.nan_to_num(weights)
            wanted = "in dataset.event_weights, where a weight of 0 leaves a kind out"
            faults.append((np.isnan(weights), _unreadable("event", columns["event"], wanted)))
        if "time" in self.roles and "time" in columns:
            numbers["time"] = self._as_times(columns, place)
            wanted = self.settings.time_format or "a number or an ISO date"
            if self.needs_times:
                written = columns["time"]
                if "day" in columns:
                    both = (columns[role].cast(TEXT) for role in ("day", "time"))
                    written = pc.binary_join_element_wise(*both, pa.scalar(" ", TEXT))
                describe = _unreadable("time", written, wanted)
                faults.append((~np.isfinite(numbers["time"]), describe))
        if "label" in columns:
            numbers["label"] = as_labels(columns["label"])

        bad = reduce(np.logical_or, (mask for mask, _ in faults), np.zeros(len(ids["user"]), bool))
        if bad.any():
            if self.settings.bad_rows == "error":
                row = int(bad.argmax())
                cause = next(describe(row) for mask, describe in faults if mask[row])
                raise UserError(f"{place(row)}: {cause}. {_remedy(bad, numbers)}")
            ids = {role: column.filter(~bad) for role, column in ids.items()}
            numbers = {role: column[~bad] for role, column in numbers.items()}
        return ids, {role: x.astype(KINDS[role]) for role, x in numbers.items()}, len(bad)

    def expect(self, rows: int, roles: Collection[str]) -> None:
        """Make room for this many more rows, which have columns with these roles."""
        columns = {role: encoder.codes for role, encoder in self._ids.items()} | self._numbers
        for role in columns.keys() & roles:
            columns[role].room_for(rows)

    def add(self, checked: Checked) -> None:
        """Append a batch that `check` returned. Batches must be added in the source's order."""
        ids, numbers, rows = checked
        before = self._count
        self.rows += rows
        self._count += len(ids["user"])
        if self._count > MOST_RATINGS:
            raise UserError(f"The data is past the limit of {MOST_RATINGS:,} ratings.")
        if self._count // MEMORY_CHECKED_EVERY > before // MEMORY_CHECKED_EVERY:
            what = f"Preparing the {self._count:,} ratings read so far"
            require_memory(self._count * BYTES_TO_FINISH, what, "Use fewer, or a larger machine.")
        for role, column in ids.items():
            self._ids[role].add(column)
        for role, column in numbers.items():
            self._numbers[role].append(column)

    def finish(self, source: object) -> Ratings:
        """Join and clean the batches, and return the ratings. `source` is named in messages."""
        unread = "time" not in self.roles and any(self.peers.gather(self.offers_times))
        label = next(filter(None, self.peers.gather(self.label)), None)
        cleaner = Cleaner(self.settings, self.peers, source, label, unread, self.keeps_log)
        ratings = cleaner.clean(partial(self._joined, source))
        has_values = "rating" in self.roles or "count" in self.roles
        return cleaner.settled(ratings) if has_values and not self.defers_repeats else ratings

    def _as_numbers(self, role: str, column: pa.Array, place: Place) -> np.ndarray:
        """Parse ratings or counts to float64, and refuse a point that may separate thousands."""
        decimal, semicolons = self.settings.decimal, self.semicolons
        numbers = as_numbers(column, decimal, semicolons=semicolons)
        if decimal is None and semicolons and column.type == TEXT:
            unclear = has_unclear_point(column, counts=role == "count")
            if unclear.any():
                row = int(unclear.argmax())
                raise UserError(
                    f"{place(row)}: the {role} field is '{column[row]}', which is ambiguous. "
                    "Set dataset.decimal to point or comma, whichever is the decimal mark."
                )
        return numbers

    def _as_times(self, columns: dict[str, pa.Array], place: Place) -> np.ndarray:
        """Parse the times, with their days if those stand apart, and refuse what may be neither."""
        column, time_format = columns["time"], self.settings.time_format
        if "day" in columns and are_clocks(column):
            return days_and_clocks(columns["day"], column, time_format)
        times = as_times(column, time_format)
        is_doubtful = "day" in columns and self.settings.time_column is None and len(times)
        if not is_doubtful or (times > SUSPICIOUS_COUNT).any():  # Those are dates or Unix times.
            return times
        if not self.needs_times:
            return np.full(len(times), np.nan)
        raise UserError(
            f"{place(0)}: time is {column[0].as_py()!r}, which may be a duration, and there is "
            f"also {self.columns.used['day']}. Set dataset.time_column to the one that says when."
        )

    def _joined(self, source: object) -> Collected:
        """Return the collected rows as whole columns, and drop this collector's hold on them."""
        peers = self.peers
        skipped, count = peers.sum(np.array([self.rows - self._count, self._count])).tolist()
        if not count:
            what = "ratings" if "rating" in self.roles else "pairs"
            bad = f" but {skipped:,} bad rows" if skipped else ""
            raise UserError(f"{source} has no {what}{bad}.")
        if skipped:
            warn(f"Skipped {skipped:,} bad rows of {source}.")
        (users, user_ids), (items, item_ids) = (self._ids.pop(role).finish() for role in PAIR)
        if self.has_text_ids:
            user_ids, item_ids = user_ids.cast(TEXT), item_ids.cast(TEXT)
        values, times, counts, labels = (self._column(role, count, source) for role in KINDS)
        self._numbers.clear()
        trim_memory()
        note = next(filter(None, peers.gather(self.note)), "")
        ratings = Ratings(users, items, values, user_ids, item_ids, times, 0, skipped, note=note)
        columns = next((x for x in peers.gather(self.columns) if x.used), Columns())
        definition = self._definition(columns)
        return Collected(replace(ratings, columns=columns, definition=definition), counts, labels)

    def _definition(self, columns: Columns) -> dict[str, Any]:
        """Return the options that the user set which a model keeps, for `data/later.py`."""
        settings = self.settings
        given = {name: x for name in DEFINING if (x := getattr(settings, name)) is not None}
        if given.keys() & {"min_rating", "max_rating"}:
            given["bad_rows"] = settings.bad_rows
        if settings.layout == "sequences":
            return given | {
                "headerless": True,
                "layout": "sequences",
                "delimiter": settings.delimiter,
            }
        for role in ROLES:
            if (chosen := chosen_column(settings, role)) is None:
                continue
            if not chosen.isdecimal():
                given[f"{role}_column"] = chosen
            elif not columns.header:
                given |= {"headerless": True, f"{role}_column": chosen}
            elif columns.header.count(name := columns.used.get(role, "")) == 1:
                given[f"{role}_column"] = name  # Its number may be another in later data.
        return given

    def _column(self, role: str, count: int, source: object) -> Any:
        """Return the values collected for a role, or None if no share has any.

        `count` is the number of good rows in all shares, and each of them must have a value.
        """
        column = self._numbers[role].finish()
        if (found := self.peers.sum(len(column))) not in (0, count):
            if role == "time" and not self.needs_times:
                return None  # The order of the rows is then all that there is to go by.
            raise UserError(f"Only some parts of {source} have a {role} column.")
        return column if found else None

    def _rating_faults(self, values: np.ndarray, written: pa.Array) -> list[Fault]:
        """Return the faults for ratings that are not finite, and for those outside the bounds."""
        low = -LARGEST_RATING if self.settings.min_rating is None else self.settings.min_rating
        high = LARGEST_RATING if self.settings.max_rating is None else self.settings.max_rating
        if pa.types.is_float32(written.type):  # so that 0.1 in fp32 is within a bound of 0.1
            low, high = float(np.float32(low)), float(np.float32(high))
        is_not = partial(_unreadable, "rating", written)
        return [
            (~np.isfinite(values), is_not("a finite number such as 4.5")),
            ((values < low) | (values > high), is_not(f"within {low:g} to {high:g}")),
        ]


def collector_for(
    settings: ReadSettings,
    *,
    implicit: bool,
    timed: bool = False,
    time_optional: bool = False,
    peers: Peers = ALONE,
    to_assemble: bool = False,
) -> Collector:
    """Return a collector for ratings, or for events if `implicit`, with their times if `timed`.

    `to_assemble` says that the rows are for a data set, which groups them by user. That shows any
    repeated pair, so a lone reader of ratings, which seldom repeat, need not look for them.
    """
    roles: tuple[str, ...] = RATED
    optional = ("time",) * time_optional
    if settings.event_column is not None and settings.event_weights is None:
        raise UserError(f"dataset.event_column needs a weight for each kind, as in {EXAMPLE}.")
    if implicit:
        judged = (settings.positive_from, settings.min_rating, settings.max_rating) != (None,) * 3
        if not judged and settings.rating_column is not None:  # Its only use is then as a count.
            if settings.count_column is not None:
                raise UserError(
                    "Beside dataset.count_column, dataset.rating_column needs positive_from."
                )
            settings = replace(settings, count_column=settings.rating_column, rating_column=None)
        roles = (*(RATED if judged else PAIR), "count")
        roles += ("event",) * (settings.event_weights is not None)
        optional += ("count",) * (settings.count_column in (None, NO_COLUMN))
        if not judged and settings.count_column is None:
            roles, optional = (*roles, "label"), (*optional, "label")
    collector = Collector(settings, roles + ("time",) * timed, optional, peers)
    collector.defers_repeats = to_assemble and peers.is_alone and not implicit
    return collector


def _remedy(bad: np.ndarray, numbers: dict[str, Any]) -> str:
    """Return advice on a batch's bad rows. Skipping is advised only where few rows are bad."""
    count = np.count_nonzero(bad)
    unread = {role for role, column in numbers.items() if 2 * np.isnan(column).sum() > count > 1}
    if "rating" in unread and np.isnan(numbers["rating"]).all():
        return f"Set dataset.rating_column if the ratings are elsewhere. {TRY_RANKING}"
    if count <= max(FEW_BAD_ROWS * len(bad), 1):
        return "Mend it, or set dataset.bad_rows=skip."
    if "time" in unread:
        return "Set dataset.time_format, such as %d/%m/%Y; or dataset.time_column if it is another."
    return (
        f"So it is with {count:,} of the {len(bad):,} rows there: mend them, or check the columns."
    )


def _id_faults(role: str, ids: pa.Array) -> list[Fault]:
    """Return the faults for ids that are empty, and for those that are too long."""
    if ids.type != TEXT and not ids.null_count:
        return []
    sizes = lengths(ids) if ids.type == TEXT else ids.is_valid().to_numpy(zero_copy_only=False)
    limit = f"past the limit of {LONGEST_ID:,}"
    return [
        (sizes == 0, lambda row: f"the {role} field is empty"),
        (sizes > LONGEST_ID, lambda row: f"the {role} id has {sizes[row]:,} bytes, {limit}"),
    ]


def _unreadable(role: str, written: pa.Array, wanted: str) -> Callable[[int], str]:
    """Return a function that says of a row that its field is empty, or is not as `wanted`."""

    def describe(row: int) -> str:
        value = written[row].as_py()
        if value is None or value == "":
            return f"the {role} field is empty"
        hint = ", unless dataset.decimal is set" * bool(
            re.fullmatch(r"[-+\d.]+,[\d,.]+", str(value))
        )
        return f"the {role} field is {str(value)[:60]!r}, which is not {wanted}{hint}"

    return describe
