"""A ranking model: rows of unit length, with popularity as the items' biases."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..errors import UserError
from ..pieces import Arrays
from .base import Header, Model
from .events import Events
from .latest import Latest
from .lists import Positions
from .losses import TILT, Options, RankingLoss, unit_length
from .matrices import Floats
from .timelines import Timelines
from .trials import Metrics

# A ranking model's row of a user weighs as much as this many fresh events, and a fresh event keeps
# this share of its weight with each later one.
EVENTS_IN_A_ROW, HISTORY_FADE = 6.0, 0.9
# Solving for a user: the negatives drawn, the Adagrad steps, and their learning rate.
DRAWS, STEPS, RATE = 4096, 10, 0.5
SOLVED_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class RankingModel(Model):
    """Ranks items by the events that users have had with them."""

    recipe = "ranking"
    reads = {"implicit": True, "ordered": False}
    sign = RankingLoss.sign
    learns_biases = False
    rows = "pairs"
    loss = "a ranking loss"
    baseline = "popularity"
    overlap_effect = "makes them misses"

    temperature: float

    def tastes(self, users: Positions, history: Timelines | None) -> dict[str, Floats]:
        """Add the rows of any history's items to the user's, and keep the sum at unit length."""
        own = super().tastes(users, history)
        if history is None:
            return own
        lasting = own["taste"]
        fresh = Latest.of(history, HISTORY_FADE).summed(self.items.factors, len(users))
        lengths: Any = np.linalg.norm(EVENTS_IN_A_ROW * lasting + fresh, axis=1, keepdims=True)
        lengths = np.maximum(lengths, 1e-30)
        lengths[history.lengths == 0] = EVENTS_IN_A_ROW
        return {"taste": lasting * (EVENTS_IN_A_ROW / lengths), "history": fresh / lengths}

    def terms(self, user: Positions, items: Positions, history: Timelines | None) -> Arrays:
        return super().terms(user, items, history) | self.other_terms(user, items, history)

    def other_terms(self, user: Positions, items: Positions, history: Timelines | None) -> Arrays:
        """Return those of `terms` that are not tastes."""
        return {"popularity": self.items.biases[items]}

    def item_parts(
        self, user: Positions, item: int, history: Timelines | None
    ) -> tuple[Positions, Floats]:
        had, parts = self.lasting_parts(user, item)
        if history is None:
            return had, parts
        _, fresh, weights = Latest.of(history, HISTORY_FADE)
        recent = weights * (self.items.factors[fresh] @ self.items.factors.row(item))
        return np.append(had, fresh), np.append(EVENTS_IN_A_ROW * parts, recent)

    def lasting_parts(self, user: Positions, item: int) -> tuple[Positions, Floats]:
        """Return `item_parts` for a user's own row, taken as the sum of their items' rows."""
        had = self.rated_by(user).pairs()[1]
        rows = self.items.factors[had]
        length = max(float(np.linalg.norm(rows.sum(axis=0))), 1e-30)
        return had, rows @ self.items.factors.row(item) / length

    def check_history(self) -> None:
        """Accept a history."""

    def check_batch(self, batch: Events) -> None:
        """Accept any batch: rows keep their unit length, so no count can damage them."""

    def popularity_biases(self, loss: RankingLoss) -> Floats:
        """Return the items' biases as `loss` gave them, which say how often each was a negative."""
        return self.items.biases * np.float32(self.trust)

    def solve_users(self, events: Timelines, train: Options) -> Floats:
        """Take a few steps on the softmax loss, from the weighted mean of each user's items.

        All users share the same negatives. Their rows have unit length, and their biases are 0.
        """
        offsets, items, counts, _ = events
        loss, factors = RankingLoss.at(self.temperature, train), self.items.factors
        logits = self.popularity_biases(loss) / np.float32(loss.temperature)
        if loss.popularity:
            logits *= TILT / loss.popularity
        cumulative = np.exp(logits, dtype=np.float64).cumsum()
        points = (np.arange(DRAWS) + 0.5) / DRAWS * cumulative[-1]
        drawn, times = np.unique(np.searchsorted(cumulative, points), return_counts=True)
        negatives, log_times = factors[drawn], np.log(times, dtype=np.float32)

        weights, solved = (
            loss.as_trained(counts),
            np.zeros((len(offsets) - 1, self.k + 1), np.float32),
        )
        for first in range(0, len(solved), SOLVED_AT_ONCE):
            ends = offsets[first : first + SOLVED_AT_ONCE + 1]
            own, starts = slice(ends[0], ends[-1]), ends[:-1] - ends[0]
            liked = np.add.reduceat(factors[items[own]] * weights[own, None], starts)
            liked /= np.add.reduceat(weights[own], starts)[:, None]
            u, squares = unit_length(liked), np.full((len(liked), 1), 1e-6, np.float32)
            for _ in range(STEPS):
                odds = np.exp(u @ negatives.T / loss.temperature + log_times)
                g = odds @ negatives / odds.sum(axis=1, keepdims=True) - liked
                g -= (g * u).sum(axis=1, keepdims=True) * u
                squares += np.square(g).sum(axis=1, keepdims=True)
                u = unit_length(u - RATE * g / np.sqrt(squares))
            solved[first : first + SOLVED_AT_ONCE, :-1] = u
        return solved

    def recounted(self, earlier: Self, users: Positions, items: Positions) -> Self:
        """Bring the biases, which go by the logarithm of popularity, down to the new counts."""
        now, before = np.log1p(self.popularity), np.log1p(earlier.popularity[items])
        shares = np.divide(now, before, np.ones_like(now), where=before > 0)
        biases = (self.items.biases * shares).astype(np.float32)
        return replace(self, items=replace(self.items, biases=biases))

    def judged(self, given: Events, lists: Callable[[], Metrics]) -> float:
        """Return the NDCG, or raise if the model knows almost none of the users."""
        found, users = lists(), len(np.unique(given.users))
        # A fold of a log that is sorted by user shares at most two users with the others.
        if found["ranked_users"] <= min(2, users // 10):
            raise UserError(
                f"The model knows {found['ranked_users']} of these {users:,} users, so their "
                "lists cannot be judged. If the rows are sorted by user, shuffle them before "
                "splitting, as with cv=KFold(shuffle=True)."
            )
        return found["ndcg"]

    def packed(self) -> tuple[Header, Arrays]:
        return {"temperature": self.temperature}, {}

    @classmethod
    def unpacked(cls, header: Header, arrays: Arrays) -> dict[str, Any]:
        return {"temperature": header["temperature"]}
