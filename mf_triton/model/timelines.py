"""Each user's events in the order in which they happened."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

# Half-lives, as shares of a log's counted events.
RECENT, LATEST = 1 / 8, 1 / 64
# With a smaller share of events that repeat an earlier pair, a log counts as having no repeats.
FEWEST_REPEATS = 0.01
# The busiest users of this share have no more say in what is popular than the next busiest.
BUSIEST = 0.01
MOST_KNOTS = 4096
LATER = 1e200  # The events of a history are at multiples of this time, and so after all others.


def votes_of(sizes: NDArray[np.integer]) -> NDArray[np.float64]:
    """Return how much each of a user's events counts, given every user's number of them.

    It is 1, except for the `BUSIEST`. So a crawler or a shared account cannot outvote the rest.
    """
    most = np.quantile(sizes[sizes > 0], 1 - BUSIEST, method="lower") if sizes.any() else 0
    return np.minimum(1, most / np.maximum(sizes, 1))


class Clock(NamedTuple):
    """Gives each time an age, which is the share of a log's counted events that came later.

    Only the order of the times matters, so neither their unit nor a few stray ones do.
    """

    times: NDArray[np.float64]  # ascending
    ages: NDArray[np.float64]

    @classmethod
    def of(cls, times: NDArray[np.float64], votes: NDArray[np.float64]) -> Self:
        distinct, places = np.unique(times, return_inverse=True)
        earlier = np.bincount(places, votes).cumsum()
        ages = 1 - earlier / earlier[-1]
        knots = np.unique(np.floor(-ages * MOST_KNOTS), return_index=True)[1]
        knots = np.union1d(knots, np.maximum(knots - 1, 0))
        return cls(distinct[knots], ages[knots])

    def age(self, times: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.interp(times, self.times, self.ages)

    def faded(self, times: NDArray[np.float64], half_life: float) -> NDArray[np.float64]:
        """Return a weight for each time: 1 for the latest, and halving with each half-life."""
        return np.exp2(-self.age(times) / half_life)


class Timelines(NamedTuple):
    """Events grouped by user, oldest first. User u has those from `offsets[u]` to the next.

    A user's events that share a time are one *visit*, within which their order means nothing.
    Without times, each event is a visit.
    """

    offsets: NDArray[np.int64]
    items: NDArray[np.int32]
    counts: NDArray[np.float32]
    times: NDArray[np.float64] | None = None

    @classmethod
    def of_events(
        cls,
        users: int,
        owners: NDArray[np.integer],
        items: NDArray[np.integer],
        counts: NDArray[np.float32],
        times: NDArray[np.float64] | None = None,
    ) -> Self:
        """Group events by their owners, of whom there are `users`.

        Events with equal times, or none, stay in the order given. Those with an owner or an item of
        -1 are dropped.
        """
        order = np.flatnonzero((owners >= 0) & (items >= 0))
        if times is not None:
            order = order[np.argsort(times[order], kind="stable")]
        order = order[np.argsort(owners[order], kind="stable")]
        offsets = np.searchsorted(owners[order], np.arange(users + 1))
        columns = items[order].astype(np.int32), counts[order]
        return cls(offsets, *columns, None if times is None else times[order])

    @classmethod
    def unpack(cls, name: str, arrays: dict[str, np.ndarray]) -> Self | None:
        """Rebuild the timelines that `pack` stored under `name`, if there are any."""
        if f"{name}.offsets" not in arrays:
            return None
        required = (arrays[f"{name}.{column}"] for column in ("offsets", "items", "counts"))
        offsets, items, counts = required
        return cls(offsets, items, counts, arrays.get(f"{name}.times"))

    def pack(self, name: str) -> dict[str, np.ndarray]:
        """Return the arrays under keys such as "NAME.items", for storing in a file."""
        return {f"{name}.{key}": x for key, x in self._asdict().items() if x is not None}

    @property
    def users(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.offsets[1:] - self.offsets[:-1]

    def owners(self) -> NDArray[np.int32]:
        """Return each event's user."""
        return np.arange(self.users, dtype=np.int32).repeat(self.lengths)

    def since(self) -> NDArray[np.int64]:
        """Return, for each event, how many later events its user has."""
        return self.offsets[1:].repeat(self.lengths) - np.arange(1, len(self.items) + 1)

    def visits(self) -> NDArray[np.int64]:
        """Return each event's visit. Visits are numbered from 0, through all the users."""
        if self.times is None:
            return np.arange(len(self.items))
        starts = np.isinf(self.times)  # A folded-in model of version 3 has such times.
        starts[1:] |= self.times[1:] != self.times[:-1]
        starts[self.offsets[:-1][self.lengths > 0]] = True
        return starts.cumsum() - 1

    def visits_since(self) -> NDArray[np.int64]:
        """Return, for each event, how many later visits its user has."""
        visits = self.visits()
        return visits[np.arange(len(visits)) + self.since()] - visits

    def in_last_visits(self, count: int) -> NDArray[np.bool_]:
        """Return a mask of each user's `count` last visits, but never of their first."""
        since = self.visits_since()
        return (since < count) & (since < since[self.offsets[:-1].repeat(self.lengths)])

    def fades(self, fade: float, negligible: float = 0) -> NDArray[np.float64]:
        """Return `fade` to the power of each event's later ones, evened out within each visit.

        A visit has weights of 0 if that of its last event would be below `negligible`.
        """
        weights = fade ** self.since()
        if self.times is None:
            return weights * (weights >= negligible)
        visits = self.visits()
        sizes = np.bincount(visits)
        evened = np.bincount(visits, weights) / sizes
        return (evened * (weights[sizes.cumsum() - 1] >= negligible))[visits]

    def latest_of_pairs(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Return the position of each user's latest event with each item, and its vote."""
        owners = self.owners()
        pairs = (owners.astype(np.int64) << 32) + self.items
        latest = len(pairs) - 1 - np.unique(pairs[::-1], return_index=True)[1]
        return latest, votes_of(np.bincount(owners[latest]))[owners[latest]]

    def holds(self, users: NDArray[np.integer], *columns: np.ndarray) -> NDArray[np.bool_]:
        """Return a mask of the events that are here, given their items, times and any counts."""
        asked, owners = np.unique(users, return_inverse=True)
        own = self.take(asked)
        pairs: Iterable[Any] = zip(
            (own.owners(), own.items, own.times, own.counts), (owners, *columns), strict=False
        )
        keys = [np.concatenate(pair) for pair in pairs]
        order = np.lexsort(keys)  # It is stable, so one that is here comes first among its equals.
        starts = np.arange(len(order)) == 0
        for key in keys:
            starts[1:] |= key[order][1:] != key[order][:-1]
        found = np.empty(len(order), bool)
        found[order] = (order[starts] < len(own.items))[starts.cumsum() - 1]
        return found[len(own.items) :]

    def has_repeats(self) -> bool:
        """Return whether users come back to an item in a later visit, more than rarely."""
        owners, visits = self.owners(), self.visits()
        pairs = (owners.astype(np.int64) << 32) + self.items
        _, firsts, places = np.unique(pairs, return_index=True, return_inverse=True)
        is_repeat = visits > visits[firsts][places]
        share = np.average(is_repeat, weights=votes_of(self.lengths)[owners])
        return bool(share >= FEWEST_REPEATS)

    def strengths(self) -> NDArray[np.float32]:
        """Return how much each event weighs: 1 for a count of 1, and 10 for a count of 1,000."""
        return np.log2(1 + self.counts)

    def take(self, users: NDArray[np.integer]) -> "Timelines":
        """Return the timelines of these users. One who is -1, or past the last, has no events."""
        starts = self.offsets.take(users, mode="clip")
        lengths = self.offsets.take(users + 1, mode="clip") - starts
        offsets = np.concatenate([[0], lengths.cumsum()])
        return self._at(offsets, np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(lengths))

    def followed_by(self, later: "Timelines") -> "Timelines":
        """Return the same users' timelines with `later`'s events added, as later than any time."""
        order = np.argsort(np.concatenate([self.owners(), later.owners()]), kind="stable")
        times = None
        if self.times is not None or later.times is not None:
            own = self.visits() if self.times is None else self.times
            times = np.append(own, own.max(initial=0) + LATER * (1 + later.visits()))
        items, counts = np.append(self.items, later.items), np.append(self.counts, later.counts)
        return Timelines(self.offsets, items, counts, times)._at(
            self.offsets + later.offsets, order
        )

    def only(self, kept: NDArray[np.bool_]) -> "Timelines":
        """Return the same users' timelines, with only the events in a mask."""
        events = np.flatnonzero(kept)
        return self._at(np.searchsorted(events, self.offsets), events)

    def _at(self, offsets: NDArray[np.int64], events: NDArray[np.integer]) -> "Timelines":
        """Return timelines with these offsets, of the events at these positions."""
        times = None if self.times is None else self.times[events]
        return Timelines(offsets, self.items[events], self.counts[events], times)
