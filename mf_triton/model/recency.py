"""The terms that a next-pick model adds to a ranking model: recent taste, trends and repeats.

A score is a weighted sum of terms, which `docs/next.md` lists. The terms of taste together make
one query, those of popularity one bias for each item, and those of repeats a boost for each item
that the user has had.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .latest import Latest
from .lists import Boosts, Positions
from .matrices import Floats, Matrix
from .timelines import LATEST, RECENT, Clock, Timelines

# With each later event, an event keeps this share of its weight in a user's recent taste. With
# each later visit, it keeps the second share in the term for the latest repeats.
TASTE_FADE, REPEAT_FADE = 0.5, 0.7
# The standard deviations by which an item's latest count may be high by chance. By time the latest
# span is a sliver of the log, in which some item of a long tail is always lucky.
CHANCE_BY_TIME, CHANCE_BY_ORDER = 2, 1

TASTES = ("lasting_taste", "recent_taste", "recent_likeness")
POPULARITIES = ("popularity", "recent_popularity", "rising")
REPEATS = ("had_before", "times_had", "had_recently", "had_lately")


def term_names(*, has_times: bool, has_repeats: bool) -> list[str]:
    """Return the names of the terms that a log supports, in the order of their columns."""
    names = TASTES + POPULARITIES + REPEATS * has_repeats
    return [name for name in names if has_times or name != "had_recently"]


class Demand(NamedTuple):
    """How many users have picked each item. A user counts once, at their latest event with it.

    Attributes:
        counts: (spans, items): over all time, recently and most lately. Without times there is no
            second, and the third counts the events that end the users' timelines.
    """

    clock: Clock | None
    counts: NDArray[np.float64]

    @classmethod
    def of(cls, events: Timelines, items: int) -> "Demand":
        latest, votes = events.latest_of_pairs()
        if events.times is None:
            clock, fades = None, [events.fades(TASTE_FADE)[latest]]
        else:
            clock = Clock.of(times := events.times[latest], votes)
            fades = [clock.faded(times, half_life) for half_life in (RECENT, LATEST)]
        counts = [np.bincount(events.items[latest], x, items) for x in (votes, *(votes * fades))]
        return cls(clock, np.array(counts))

    @property
    def shares(self) -> NDArray[np.float64]:
        return self.counts / self.counts.sum(axis=1, keepdims=True)

    def terms(self, mix: list[float]) -> Floats:
        """Return the (4, items) logarithms: of `POPULARITIES`, and of the most lately picked.

        Recent popularity is a forecast, which mixes the items' shares in each span. An item rises
        by as many latest users as neither its share of all time nor chance explains, so that is 0
        for one user. Every term is 0 for an item that has none.
        """
        ever, latest = self.counts[0], self.counts[-1]
        forecast = np.array(mix) @ self.shares * self.counts[1].sum()
        chance = (CHANCE_BY_TIME if self.clock else CHANCE_BY_ORDER) * np.sqrt(latest)
        rise = np.maximum(latest - self.shares[0] * latest.sum() - chance, 0)
        return np.log1p(np.array([ever, forecast, rise, latest], np.float32))


def repeat_terms(events: Timelines, clock: Clock | None) -> Boosts:
    """Return each user's distinct items, with a (pairs, terms) array of their terms of repeats."""
    keys, pairs = np.unique(Boosts.keys_of(events.owners(), events.items), return_inverse=True)
    fades = [REPEAT_FADE ** events.visits_since()]
    if clock and events.times is not None:
        fades.insert(0, clock.faded(events.times, RECENT))
    strengths = events.strengths()
    faded = [strengths, *(strengths * fade for fade in fades)]
    counts = (np.bincount(pairs, weights, len(keys)) for weights in faded)
    terms = np.array([np.ones(len(keys)), *map(np.log1p, counts)], np.float32)
    return Boosts(keys, terms.T)


@dataclass(frozen=True, eq=False)
class Recency:
    """What a next-pick model has beside its users' and items' rows.

    Attributes:
        timelines: every user's events.
        clock: the age of each time, if the events have times.
        contexts: for each item that was ever followed by another, a row that predicts what follows.
        context_rows: each item's row in `contexts`, or -1. It ends with a -1 for any later item.
        popularity: the result of `Demand.terms`. Items that were added later have no column.
        weights: each term's weight, under the names of `term_names`.
        mix: each span's weight in the forecast of `Demand.terms`.
        horizon: what the weights were fitted to predict, as `train.horizon` says it.
        fitted_events: how many events the log had then.

    A model that was stored in version 3 has none of the last three.
    """

    timelines: Timelines
    clock: Clock | None
    contexts: Matrix
    context_rows: NDArray[np.int32]
    popularity: Floats
    weights: dict[str, float]
    mix: list[float] = field(default_factory=list)
    horizon: str = ""
    fitted_events: int = 0

    @property
    def has_repeats(self) -> bool:
        return REPEATS[0] in self.weights

    @property
    def is_of_version_3(self) -> bool:
        """Return whether the weights were fitted for a taste that knew nothing of visits."""
        return not self.mix

    def weights_of(self, names: tuple[str, ...]) -> Floats:
        """Return the weights of those of the named terms that this model has."""
        return np.array([self.weights[x] for x in names if x in self.weights], np.float32)

    @property
    def of_popularity(self) -> dict[str, float]:
        """Return the weights of the first rows of `popularity`. Version 3 has other names."""
        return {name: x for name, x in self.weights.items() if name not in TASTES + REPEATS}

    def biases(self, items: int) -> Floats:
        """Return the weighted sum of the popularities, for a model with this many items."""
        weights = np.array([*self.of_popularity.values()], np.float32)
        biases = weights @ self.popularity[: len(weights)]
        return np.pad(biases, (0, items - len(biases)))

    def trends_of(self, items: Positions) -> Floats:
        """Return these items' columns of `popularity`, with zeros for those that have none."""
        return self.popularity.take(items, 1, mode="clip") * (items < self.popularity.shape[1])

    def with_demand(self, demand: Demand) -> Self:
        """Return the same weights, on what is popular now."""
        if self.is_of_version_3:
            return replace(self, popularity=np.log1p(demand.counts, dtype=np.float32))
        return replace(self, clock=demand.clock, popularity=demand.terms(self.mix))

    def lasting_weights(self, events: Timelines) -> Floats:
        """Return the weight of each user's own row. Without events, it stands for all taste."""
        weights = self.weights_of(TASTES)
        alone = weights[0] if self.is_of_version_3 else weights.sum()
        return np.where(events.lengths > 0, weights[0], alone)

    def latest(self, events: Timelines) -> tuple[Latest, Latest]:
        """Return the users' latest events as rows of `contexts`, and as items.

        The weights of each user's items add up to 1.
        """
        own = Latest.of(events._replace(times=None) if self.is_of_version_3 else events, TASTE_FADE)
        totals = np.bincount(own.owners, own.weights).astype(np.float32)
        own = own._replace(weights=own.weights / totals[own.owners])
        rows = self.context_rows.take(own.items, mode="clip")
        return Latest(own.owners[rows >= 0], rows[rows >= 0], own.weights[rows >= 0]), own

    def recent_tastes(self, events: Timelines, items: Matrix) -> tuple[Floats, Floats]:
        """Return the (users, k) means of the latest events' context rows, and of their `items`."""
        following, alike = self.latest(events)
        return following.summed(self.contexts, events.users), alike.summed(items, events.users)

    def boosts(self, events: Timelines) -> Boosts:
        """Return what is added to the scores of the items that each user has had."""
        keys, terms = repeat_terms(events, self.clock)
        return Boosts(keys, terms @ self.weights_of(REPEATS))
