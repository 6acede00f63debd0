"""The terms that a next-pick model adds to a ranking model: recent taste, trends and repeats.

A score is a weighted sum of terms, which `docs/next.md` lists. The terms of taste together make
one query, those of popularity one bias for each item, and those of repeats a boost for each item
that the user has had.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mf_triton.data.timelines import LATEST, RECENT, Period, Timelines
from mf_triton.scoring.lists import Boosts, Positions
from mf_triton.storage.matrices import Floats, Matrix

# With each later event, an event keeps this share of its weight in a user's recent taste. With
# each later visit, it keeps the second share in the term for the latest repeats.
TASTE_FADE, REPEAT_FADE = 0.5, 0.7
NEGLIGIBLE = 0.001  # Events whose weight has faded below this are not read.

TASTES = ("lasting_taste", "recent_taste", "recent_likeness")
POPULARITIES = ("popularity", "recent_popularity", "latest_popularity")
REPEATS = ("had_before", "times_had", "had_recently", "had_lately")
NEED_TIMES = ("recent_popularity", "had_recently")


class Latest(NamedTuple):
    """Each user's latest events, newest first. A user who has fewer is padded with weights of 0."""

    items: Positions  # (users, events)
    weights: Floats  # (users, events)

    @classmethod
    def of(cls, events: Timelines, fade: float) -> "Latest":
        """Weigh each event by its strength, and by `fade` for each later event of its user."""
        most = int(np.log(NEGLIGIBLE) / np.log(fade)) + 1
        back = np.arange(min(most, events.lengths.max(initial=0)))
        at = events.offsets[1:, None] - 1 - back
        weights = (at >= events.offsets[:-1, None]) * fade**back
        weights *= np.log2(1 + events.counts.take(at, mode="clip"))
        return cls(events.items.take(at, mode="clip"), weights.astype(np.float32))

    def rows(self, matrix: Matrix) -> Floats:
        """Return the events' rows of `matrix` times their weights, as (users, events, k)."""
        rows = matrix[self.items.ravel()].reshape(*self.items.shape, matrix.shape[1])
        return rows * self.weights[:, :, None]


def term_names(*, has_times: bool, has_repeats: bool) -> list[str]:
    """Return the names of the terms that a log supports, in the order of their columns."""
    names = TASTES + POPULARITIES + REPEATS * has_repeats
    return [name for name in names if has_times or name not in NEED_TIMES]


def popularity_terms(events: Timelines, period: Period | None, items: int) -> Floats:
    """Return the (terms, items) popularities: over all time, recently and most lately.

    Without times there is no second, and the third counts the events that end the users' timelines.
    """
    if period is None or events.times is None:
        fades = [TASTE_FADE ** events.since()]
    else:
        fades = [period.faded(events.times, half_life) for half_life in (RECENT, LATEST)]
    strengths = events.strengths()
    faded = [strengths, *(strengths * fade for fade in fades)]
    counts = [np.bincount(events.items, weights, items) for weights in faded]
    return np.log1p(np.array(counts, np.float32))


def repeat_terms(events: Timelines, period: Period | None) -> Boosts:
    """Return each user's distinct items, with a (pairs, terms) array of their terms of repeats."""
    keys, pairs = np.unique(Boosts.keys_of(events.owners(), events.items), return_inverse=True)
    if period is None or events.times is None:
        fades = [REPEAT_FADE ** events.since()]
    else:
        # A visit is the events that share a time. Each event since training is a visit of its own.
        starts_visit = np.isinf(events.times)
        starts_visit[1:] |= events.times[1:] != events.times[:-1]
        visits = starts_visit.cumsum()
        visits_since = visits[np.arange(len(visits)) + events.since()] - visits
        fades = [period.faded(events.times, RECENT), REPEAT_FADE**visits_since]
    strengths = events.strengths()
    faded = [strengths, *(strengths * fade for fade in fades)]
    counts = (np.bincount(pairs, weights, len(keys)) for weights in faded)
    terms = np.array([np.ones(len(keys)), *map(np.log1p, counts)], np.float32)
    return Boosts(keys, terms.T)


@dataclass(frozen=True, eq=False)
class Recency:
    """What a next-pick model has beside its users' and items' rows.

    Attributes:
        timelines: every user's training events.
        period: the time that they cover, if they have times.
        contexts: for each item that was ever followed by another, a row that predicts what follows.
        context_rows: each item's row in `contexts`, or -1. It ends with a -1 for any later item.
        popularity: the result of `popularity_terms`. Items that were added later have no column.
        weights: each term's weight, under the names of `term_names`.
    """

    timelines: Timelines
    period: Period | None
    contexts: Matrix
    context_rows: NDArray[np.int32]
    popularity: Floats
    weights: dict[str, float]

    @property
    def has_repeats(self) -> bool:
        return REPEATS[0] in self.weights

    def weights_of(self, names: tuple[str, ...]) -> Floats:
        """Return the weights of those of the named terms that this model has."""
        return np.array([self.weights[x] for x in names if x in self.weights], np.float32)

    def biases(self, items: int) -> Floats:
        """Return the weighted sum of the popularities, for a model with this many items."""
        biases = self.weights_of(POPULARITIES) @ self.popularity
        return np.pad(biases, (0, items - len(biases)))

    def recent_terms(self, events: Timelines, items: Matrix) -> tuple[Positions, Floats, Floats]:
        """Return the items of each user's latest events, and their parts of two tastes.

        The parts are (users, events, k). Summed over the events, the first is the mean of their
        context rows, and the second the mean of their own rows in `items`.
        """
        latest = Latest.of(events, TASTE_FADE)
        weights = latest.weights / np.maximum(latest.weights.sum(axis=1, keepdims=True), 1e-30)
        own = Latest(latest.items, weights).rows(items)
        if not len(self.contexts):
            return latest.items, np.zeros_like(own), own
        rows = self.context_rows.take(latest.items, mode="clip")
        return latest.items, Latest(rows, weights * (rows >= 0)).rows(self.contexts), own

    def recent_parts(self, events: Timelines, items: Matrix) -> tuple[Positions, Floats]:
        """Return the items of each user's latest events, and what each adds to the user's query."""
        latest, following, alike = self.recent_terms(events, items)
        _, of_following, of_alike = self.weights_of(TASTES)
        return latest, of_following * following + of_alike * alike

    def boosts(self, events: Timelines) -> Boosts:
        """Return what is added to the scores of the items that each user has had."""
        keys, terms = repeat_terms(events, self.period)
        return Boosts(keys, terms @ self.weights_of(REPEATS))
