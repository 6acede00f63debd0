"""Each user's events in the order in which they happened."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mf_triton.data.peers import ALONE, Peers

# The share of a log's times at each end that `Period` ignores, since they may be mistakes.
STRAY_TIMES = 0.001
# Half-lives, as shares of a log's span.
RECENT, LATEST = 1 / 8, 1 / 64
# With a smaller share of events that repeat an earlier pair, a log counts as having no repeats.
FEWEST_REPEATS = 0.01


class Period(NamedTuple):
    """The time that a log covers, in the log's own unit."""

    end: float
    span: float

    @classmethod
    def of(cls, times: NDArray[np.float64], peers: Peers = ALONE) -> Self:
        """Return the period of all the shares' times, without the few earliest and latest."""
        strays = 1 + int(STRAY_TIMES * peers.sum(len(times)))
        ascending = np.sort(times)
        earliest = np.sort(np.concatenate(peers.gather(ascending[:strays])))
        latest = np.sort(np.concatenate(peers.gather(ascending[-strays:])))
        return cls(float(latest[-strays]), float(latest[-strays] - earliest[strays - 1]) or 1.0)

    def faded(self, times: NDArray[np.float64], half_life: float) -> NDArray[np.float64]:
        """Return a weight for each time: 1 from the period's end on, and halving before it."""
        return np.exp2(np.minimum(times - self.end, 0) / (half_life * self.span))


class Timelines(NamedTuple):
    """Events grouped by user, oldest first. User u has those from `offsets[u]` to the next."""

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
        both = Timelines(
            self.offsets,
            np.concatenate([self.items, later.items]),
            np.concatenate([self.counts, later.counts]),
            None
            if self.times is None
            else np.append(self.times, np.full(len(later.items), np.inf)),
        )
        return both._at(self.offsets + later.offsets, order)

    def _at(self, offsets: NDArray[np.int64], events: NDArray[np.integer]) -> "Timelines":
        """Return timelines with these offsets, of the events at these positions."""
        times = None if self.times is None else self.times[events]
        return Timelines(offsets, self.items[events], self.counts[events], times)
