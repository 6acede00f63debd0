"""Checks and repairs that need all the rows at once: repeated pairs, events and odd values."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_triton.data.peers import Peers
from mf_triton.data.ratings import Ratings, positives, select, without_unused_ids
from mf_triton.errors import TRY_RANKING, NoEventsError, UserError, warn
from mf_triton.machine import trim_memory
from mf_triton.model.ids import TEXT, is_missing
from mf_triton.settings import ReadSettings

SUSPICIOUS_RATING = 1000  # whole numbers past this look more like ids or times
SUSPICIOUS_COUNT = 1e8
# An id such as NA is refused as "missing" if it has at least FEWEST_MISSING rows, and more than
# TIMES_THE_BUSIEST times as many as the busiest ordinary id.
FEWEST_MISSING, TIMES_THE_BUSIEST = 5, 3
DOUBTFUL_LABELS = ("target", "y")  # A column of such a name may as well be a coordinate or an item.
TOTALS = ("total", "totals", "grand total", "sum")
# What data sets write for "not rated", below a scale of stars and above it.
UNRATED_BELOW, UNRATED_ABOVE = (-1, -9, -99, -999), (99, 999, 9999)
FEWEST_STARS, MOST_STARS, MOST_GRADES = 4, 20, 128


class Label(IntEnum):
    """What a value says in a column that may record whether each row's event happened."""

    NO = 0
    YES = 1
    GRADE = 2  # a positive number other than 1
    MISSING = 3
    OTHER = 4


class Collected(NamedTuple):
    """The rows as they were read, before cleaning.

    `ratings.values` is None if no rating column was read.
    """

    ratings: Ratings
    counts: np.ndarray | None = None  # (rows,) float32, if the rows are events
    labels: np.ndarray | None = None  # (rows,) uint8, each a `Label`, if a column may hold labels


class TimesNeeded(Exception):
    """Raised when pairs repeat and the times, which say which is later, were not read.

    `Collector.run` catches it, and reads the source again with its times.
    """


@dataclass(frozen=True)
class Cleaner:
    """Turns the rows collected from one source into finished `Ratings`.

    Attributes:
        source: what the source is called in messages.
        label: the name of the label column, if the header has one that may be. If it is None,
            any labels come from the rating column.
        has_unread_times: whether the source has a time column that was not read.
        keeps_log: whether to keep the rows from before repeats are settled, as `Ratings.log`.
    """

    settings: ReadSettings
    peers: Peers
    source: object
    label: str | None = None
    has_unread_times: bool = False
    keeps_log: bool = False

    def clean(self, collect: Callable[[], Collected]) -> Ratings:
        """Check the rows, and drop those that are not data.

        The rows come from calling `collect`, so that the caller holds no reference to them and each
        stage can free the arrays of the stage before.
        """
        ratings, counts, labels = collect()
        self._check_ids(ratings.user_ids, "user")
        self._check_ids(ratings.item_ids, "item")
        if ratings.values is None and counts is None:
            return replace(ratings, values=np.zeros(len(ratings.users), np.float32))
        judged, read = None, len(ratings.users)
        if labels is not None:
            ratings, counts = self._labelled(ratings, counts, labels)
        if counts is not None:
            ratings, judged = replace(ratings, values=counts, implicit=True), ratings.values
        del counts, labels
        if not self.peers.is_alone:
            ratings, judged = self.peers.by_user(ratings, judged)
            trim_memory()
        if ratings.implicit:
            ratings = self._events(ratings, judged)
        else:
            self._check_ratings(ratings.values)
        ratings = self._without_missing_ids(self._without_total(ratings))
        if self.peers.is_alone and len(ratings) < read:
            ratings = without_unused_ids(ratings)
        return ratings

    def settled(self, ratings: Ratings) -> Ratings:
        """Treat repeated pairs as `dataset.duplicates` says."""
        from mf_triton.data.ordering import settle_repeats  # Pairs alone need not wait for Numba.

        settled = settle_repeats(ratings, self.settings.duplicates, self.peers)
        if settled.duplicates and not ratings.implicit:
            self._require_times(ratings)
        if self.keeps_log and len(settled) < len(ratings):
            return replace(settled, log=replace(ratings, duplicates=settled.duplicates))
        return settled

    def _labelled(
        self, rows: Ratings, counts: np.ndarray | None, labels: np.ndarray
    ) -> tuple[Ratings, np.ndarray | None]:
        """Return the rows and their counts, with 0 where a label says that nothing happened.

        Both are returned unchanged if the column turns out not to hold labels.
        """
        found = self.peers.sum(np.bincount(labels, minlength=len(Label)))
        is_binary = found[Label.NO] and found[Label.YES] and not found[Label.GRADE]
        if self.label and self.label.strip().lower() in DOUBTFUL_LABELS:
            if is_binary and not found[Label.OTHER]:
                raise UserError(
                    f"{self.source}: {self.label} has only 0 and 1, so it may say which rows are "
                    f"events. If so, set dataset.count_column={self.label}; to take every row, "
                    "set dataset.count_column=none."
                )
            return rows, counts
        if 2 * found[Label.OTHER] > found.sum() or not (self.label or is_binary):
            return rows, counts  # The column holds ratings or something else, not labels.
        name = self.label or "rating"
        unread = found[Label.MISSING] + found[Label.OTHER]
        if unread and self.settings.bad_rows == "error":
            raise UserError(
                f"{self.source}: in {unread:,} rows {name} is neither 0 nor 1, so they may or "
                "may not be events. Set dataset.bad_rows=skip to leave them out, or "
                "dataset.count_column=none to take every row as an event."
            )
        used = rows.columns._replace(used=rows.columns.used | {"label": self.label or ""})
        happened = (labels == Label.YES) | (labels == Label.GRADE)
        # Record the threshold, since a later batch of such ratings may be all zeros, and would
        # then not be recognised as labels.
        definition = rows.definition | ({} if self.label else {"positive_from": 1})
        return replace(rows, columns=used, definition=definition), counts * happened

    def _events(self, rows: Ratings, ratings: np.ndarray | None) -> Ratings:
        """Return the rows that are events: their count is above 0, and they pass any threshold.

        `ratings` is a (rows,) float32 array, or None if none was read. `positive_from` is tested on
        the rating that `dataset.duplicates` keeps for each row's pair.
        """
        from mf_triton.data.ordering import deciding_rows

        settings, peers, source = self.settings, self.peers, self.source
        if settings.positive_from is not None:
            assert ratings is not None
            deciding = deciding_rows(rows, settings.duplicates)
            if peers.sum((deciding != np.arange(len(rows))).any()):
                self._require_times(rows)
            rows = positives(rows, ratings[deciding], settings.positive_from, peers)
        what = "count" if settings.event_weights is None else "weight"
        what = "label" if "label" in rows.columns.used else what
        if not peers.sum(rows.values.any()):
            raise NoEventsError(f"{source} has no events: every {what} is 0.")
        if np.median(sample := self._sample(rows.values, 1000)) > SUSPICIOUS_COUNT:
            warn(f"{source}: counts such as {sample.max():.0f} look like timestamps.")
        if zeros := peers.sum(len(rows) - np.count_nonzero(rows.values)):
            remedy = " To keep them, set dataset.count_column to the counts, or to none."
            said = f"{source}: {zeros:,} rows have a {what} of 0, and were left out."
            warn(said + remedy * (what == "label"))
            return select(rows, rows.values > 0)
        return rows

    def _require_times(self, rows: Ratings) -> None:
        """Check that the times can tell which rating of a repeated pair is the later.

        Raise `TimesNeeded` if the source has times that were not read, and `UserError` if a
        repeated pair has an unreadable time. With no times at all, the order of the rows decides.
        """
        from mf_triton.data.ordering import pair_numbers

        if self.settings.duplicates == "keep":
            return
        if self.has_unread_times:
            raise TimesNeeded
        if rows.times is not None and self.peers.sum(np.isnan(rows.times).any()):
            pairs = pair_numbers(rows)
            if self.peers.sum((np.bincount(pairs)[pairs[np.isnan(rows.times)]] > 1).any()):
                raise UserError(
                    f"{self.source} rates some pairs twice, at times that are not numbers or ISO "
                    "dates. Set dataset.time_format, such as %d/%m/%Y; or dataset.time_column=none "
                    "to go by the order of the rows."
                )

    def _without_missing_ids(self, ratings: Ratings) -> Ratings:
        """Drop or refuse the rows whose id is a placeholder for "missing", such as NA or -1.

        With `dataset.bad_rows=skip` they are all dropped. Otherwise such an id is taken as real,
        unless it has far more rows than any other.
        """
        peers = self.peers
        for role in ("user", "item"):
            ids = getattr(ratings, f"{role}_ids")
            is_mark = is_missing(ids) | pc.equal(ids, pa.scalar(-1).cast(ids.type)).to_numpy(False)
            if not peers.sum(is_mark.any()):
                continue
            codes = getattr(ratings, f"{role}s")
            if self.settings.bad_rows == "error":
                counts = np.bincount(codes, minlength=len(ids))
                counts = peers.sum(counts) if role == "item" else counts  # A user is in one share.
                busiest = max(peers.gather(counts[~is_mark].max(initial=0)))
                is_mark &= (counts >= FEWEST_MISSING) & (counts > TIMES_THE_BUSIEST * busiest)
                is_mark &= busiest > 0
            if not (bad := int(peers.sum(np.count_nonzero(is_mark[codes])))):
                continue
            mark = next(x for own in peers.gather(ids.filter(is_mark).to_pylist()) for x in own)
            if self.settings.bad_rows == "error":
                raise UserError(
                    f"{self.source}: the {role} is {mark} in {bad:,} rows, where no other has over "
                    f"{busiest:,}, so it stands for a missing id. Set dataset.bad_rows=skip to "
                    f"leave them out, or dataset.{role}_column if another column has the ids."
                )
            warn(f"Skipped {bad:,} rows of {self.source} whose {role} is {mark}.")
            ratings = replace(select(ratings, ~is_mark[codes]), skipped=ratings.skipped + bad)
        return ratings

    def _without_total(self, ratings: Ratings) -> Ratings:
        """Drop or refuse a last row of totals, which a spreadsheet may have added."""
        ids = ratings.user_ids
        is_total = len(ids) > 1 and str(ids[-1]).lower() in TOTALS
        is_total = (
            is_total and ratings.users.argmax() == len(ratings) - 1
        )  # first seen in the last row
        if not self.peers.sum(is_total):
            return ratings
        if self.settings.bad_rows == "error":
            raise UserError(
                f"{self.source} ends in a row of totals. Delete it, or set dataset.bad_rows=skip."
            )
        kept = select(ratings, np.arange(len(ratings) - is_total))
        return replace(kept, skipped=ratings.skipped + 1)

    def _sample(self, values: np.ndarray, size: int) -> np.ndarray:
        """Return about `size` values, evenly spaced over all shares. Each gets the same sample."""
        step = self.peers.sum(len(values)) // size + 1
        return np.concatenate(self.peers.gather(values[::step].copy()))

    def _check_ids(self, ids: pa.Array, role: str) -> None:
        """Warn if every id ends in ".0", which suggests integers that were saved as floats."""
        floats = ids.type == TEXT and pc.all(pc.match_substring_regex(ids, r"^-?\d+\.0$")).as_py()
        if all(self.peers.gather(floats or not len(ids))):
            example = next(x for own in self.peers.gather(ids[:1].to_pylist()) for x in own)
            warn(
                f"{self.source}: every {role} id ends in .0, such as {example}, as when a data "
                "frame has made floats of them. They are kept as written, so 7 will not find 7.0."
            )

    def _check_ratings(self, values: np.ndarray) -> None:
        """Refuse ratings that seem to mean "not rated", and warn if they look like ids or times."""
        sample = self._sample(values, 100_000)
        distinct = np.unique(sample)
        if len(distinct) > 2:
            self._refuse_unrated(distinct)
        is_whole = self.settings.max_rating is None and (distinct == np.floor(distinct)).all()
        if is_whole and (np.median(sample) > SUSPICIOUS_RATING or len(distinct) > 200):
            warn(
                f"{self.source}: the ratings are whole numbers up to {sample.max():.0f}, which "
                "look like ids or timestamps. Set dataset.rating_column, or dataset.max_rating if "
                f"not. {TRY_RANKING}"
            )

    def _refuse_unrated(self, distinct: np.ndarray) -> None:
        """Raise an error if the lowest or highest rating looks like a code for "not rated".

        An isolated -1 below a scale of stars, or 99 above it, may be a rating or the lack of one,
        so the user must decide by setting a bound. `distinct` holds the sorted distinct ratings.
        """
        low, high, settings = distinct[0], distinct[-1], self.settings
        is_below = (
            low in UNRATED_BELOW and distinct[1] >= 0 and FEWEST_STARS < len(distinct) < MOST_GRADES
        )
        is_above = high in UNRATED_ABOVE and distinct[-2] <= MOST_STARS
        if is_below and settings.min_rating is None:
            odd, nearest, bound = low, distinct[1], "dataset.min_rating"
        elif is_above and settings.max_rating is None:
            odd, nearest, bound = high, distinct[-2], "dataset.max_rating"
        else:
            return
        raise UserError(
            f'{self.source} has ratings of {odd:g}, apart from the rest, which often means "not '
            f'rated". To leave them out, set {bound}={nearest:g} and dataset.bad_rows=skip; to '
            f"train on them, set {bound}={odd:g}."
        )
