"""A next-pick model: a ranking model with recent taste, trends and repeats."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError
from ..pieces import Arrays
from .base import USERS_AT_ONCE, Header
from .baselines import FOLLOWED, most_often_followed, rules_for_a_log
from .events import Events
from .ids import find
from .lists import Boosts, Lists, Positions, places_of
from .losses import RankingLoss
from .matrices import Floats, Matrix, pack_matrix, unpack_matrix
from .ranking import RankingModel
from .recency import REPEATS, TASTES, Demand, Recency, repeat_terms
from .timelines import LATER, Clock, Timelines
from .trials import Trial

# Times that are this many times larger or smaller than Unix times are in another unit. The nearest
# such are minutes, and dates written as numbers such as 20240601.
OTHER_UNIT = 30
UNIX_TIMES_FROM = 1e8
FEWEST_TELLING = 20  # Fewer later events may well all be repeats.
_FITTED = ("weights", "mix", "horizon", "fitted_events")  # the fields of `Recency` in the header


@dataclass(frozen=True, eq=False)
class NextModel(RankingModel):
    """Predicts what each user picks next, from the order of their events."""

    recipe = "next"
    reads = {"implicit": True, "ordered": True}
    rows_are_queries = False
    judges_newcomers = True
    loss = 'recipe="next"'

    recency: Recency

    def matrices(self) -> list[Matrix]:
        return [*super().matrices(), self.recency.contexts]

    def with_matrices(self, matrices: Sequence[Matrix]) -> Self:
        recency = replace(self.recency, contexts=matrices[2])
        return replace(super().with_matrices(matrices), recency=recency)

    def grouping_counts(self, side: str) -> NDArray[np.int64]:
        if side == "item":
            raise UserError(
                "Under train=next an item's group also goes by its pairs with context rows, which "
                "the model does not keep. Leave out --item to list all the groups."
            )
        return super().grouping_counts(side)

    def events_of(self, users: Positions, history: Timelines | None) -> Timelines:
        """Return the users' training events, followed by their history."""
        events = self.recency.timelines.take(users)
        return events.followed_by(history) if history else events

    def events_read(self, users: Positions) -> Positions:
        offsets = self.recency.timelines.offsets
        return offsets.take(users + 1, mode="clip") - offsets.take(users, mode="clip")

    def knows(self, given: Events) -> int:
        """Count the events that the model has. With repeats, a known pair may be a new event.

        Their times tell them apart. Without times, it is only telling if every pair is known.
        """
        count, events = super().knows(given), self.recency.timelines
        if not self.offers_repeats:
            return count
        if events.times is None or given.times is None:
            return count if count == len(given) >= FEWEST_TELLING else 0
        return int(np.count_nonzero(events.holds(*self.positions_of(given), given.times)))

    @property
    def offers_repeats(self) -> bool:
        return self.recency.has_repeats

    def predict(self, users: Positions, items: Positions) -> Floats:
        """Return the score of each pair, as the user's list would give it."""
        found, order = np.empty(len(users), np.float32), np.argsort(users, kind="stable")
        least = min(self.items.biases.min(), 0)
        for pairs in np.split(order, range(USERS_AT_ONCE, len(order), USERS_AT_ONCE)):
            (asked, owners), own = np.unique(users[pairs], return_inverse=True), items[pairs]
            rows = self.queries(asked)[owners]
            products = np.einsum("ij,ij->i", rows, self.items.factors[own])
            repeats = self.boosts(asked)
            products += self.items.biases[own] + (repeats.at(owners, own) if repeats else 0)
            # An unknown item gets the least that any could, since no item's row is longer than 1.
            found[pairs] = np.where(own >= 0, products, least - np.linalg.norm(rows, axis=1))
        return found

    def tastes(self, users: Positions, history: Timelines | None) -> dict[str, Floats]:
        recency, events = self.recency, self.events_of(users, history)
        following, alike = recency.recent_tastes(events, self.items.factors)
        _, of_following, of_alike = recency.weights_of(TASTES)
        lasting = recency.lasting_weights(events)[:, None] * super().tastes(users, None)["taste"]
        return dict(zip(TASTES, (lasting, of_following * following, of_alike * alike), strict=True))

    def boosts(self, users: Positions, history: Timelines | None = None) -> Boosts | None:
        return self.recency.boosts(self.events_of(users, history)) if self.offers_repeats else None

    def other_terms(self, user: Positions, items: Positions, history: Timelines | None) -> Arrays:
        recency = self.recency
        trends = recency.trends_of(items)
        terms = {name: x * trends[n] for n, (name, x) in enumerate(recency.of_popularity.items())}
        if self.offers_repeats:
            repeats = repeat_terms(self.events_of(user, history), recency.clock)
            parts = repeats.at(np.zeros_like(items), items) * recency.weights_of(REPEATS)
            terms |= zip((x for x in REPEATS if x in recency.weights), parts.T, strict=True)
        return terms

    def item_parts(
        self, user: Positions, item: int, history: Timelines | None
    ) -> tuple[Positions, Floats]:
        """Return the parts of lasting taste, and the exact ones of recent taste and of repeats."""
        recency, target = self.recency, self.items.factors.row(item)
        of_lasting, of_following, of_alike = recency.weights_of(TASTES)
        had, lasting = self.lasting_parts(user, item)
        following, alike = recency.latest(self.events_of(user, history))
        recent = of_alike * alike.weights * (self.items.factors[alike.items] @ target)
        has_context = recency.context_rows.take(alike.items, mode="clip") >= 0
        products = recency.contexts[following.items] @ target
        recent[has_context] += of_following * following.weights * products
        repeats = self.boosts(user, history)
        repeat = repeats.at(np.array([0]), np.array([item])) if repeats else [0.0]
        parts = of_lasting * lasting, recent, repeat
        return np.concatenate([had, alike.items, [item]]), np.concatenate(parts)

    def check_batch(self, batch: Events) -> None:
        """Raise if the batch's times cannot be on the clock of the model's.

        A few that are too early only count as old, but one that is too late would stay the latest.
        """
        if (times := self.recency.timelines.times) is None or batch.times is None:
            return
        usual, middle, last = np.median(times), np.median(batch.times), batch.times.max()
        for odd, low, high in ((last, usual, last), (middle, middle, usual)):
            if high > max(OTHER_UNIT * low, UNIX_TIMES_FROM) and high < LATER:
                raise UserError(
                    f"These events have times such as {odd:.0f}, and the model's are around "
                    f"{usual:.0f}, so they are in another unit. Convert them, or leave them out."
                )

    def popularity_biases(self, loss: RankingLoss) -> Floats:
        return loss.biases(self.popularity)

    def with_folded_events(self, earlier: Self, events: Timelines) -> Self:
        known = earlier.recency.timelines.take(find(self.users.ids, earlier.users.ids))
        return replace(self, recency=replace(self.recency, timelines=known.followed_by(events)))

    def recounted(self, earlier: Self, users: Positions, items: Positions) -> Self:
        """Drop the other ids' events and context rows, and count what is popular without them."""
        old, places = self.recency, places_of(items, len(earlier.items.ids))
        events = old.timelines.take(users)
        events = events._replace(items=places[events.items]).only(places[events.items] >= 0)
        rows = old.context_rows.take(items, mode="clip")
        context_rows = np.append(np.where(rows >= 0, (rows >= 0).cumsum() - 1, -1), -1)
        recency = replace(
            old,
            timelines=events,
            contexts=old.contexts.take(rows[rows >= 0]),
            context_rows=context_rows.astype(np.int32),
            popularity=old.trends_of(items),
        )
        if not self.folded:  # Such a model has only a few of the events that its trends count.
            recency = recency.with_demand(Demand.of(events, len(items)))
        biases = recency.biases(len(items))
        return replace(self, items=replace(self.items, biases=biases), recency=recency)

    def leading_up(self, pairs: Events) -> NDArray[np.bool_]:
        """For the next event, judge a new user on their last visit, given their earlier ones."""
        if self.recency.horizon != "event":
            return super().leading_up(pairs)
        is_last, is_new = pairs.in_last_visits(), find(pairs.user_ids, self.users.ids) < 0
        goes_on = np.bincount(pairs.users, is_last, len(is_new)) > 0
        return (is_new & goes_on)[pairs.users] & ~is_last

    def rules(self, trial: Trial, n: int) -> dict[str, Lists]:
        recency, own = self.recency, self.events_of(trial.users, trial.history)
        left_out = self.left_out(trial, repeats=self.offers_repeats)
        trend = None if recency.clock is None else np.expm1(recency.popularity[-1])
        found = rules_for_a_log(
            self.popularity, trend, own if self.offers_repeats else None, left_out, n
        )
        if recency.horizon == "event":
            found[FOLLOWED] = most_often_followed(
                recency.timelines, own, self.popularity, left_out, n
            )
        return found

    def packed(self) -> tuple[Header, Arrays]:
        (header, arrays), recency = super().packed(), self.recency
        header["next"] = {name: getattr(recency, name) for name in _FITTED}
        if recency.clock:
            arrays |= {"clock.times": recency.clock.times, "clock.ages": recency.clock.ages}
        arrays |= recency.timelines.pack("events") | pack_matrix(
            "context.factors", recency.contexts
        )
        return header, arrays | {
            "context.rows": recency.context_rows,
            "item.trends": recency.popularity,
        }

    @classmethod
    def unpacked(cls, header: Header, arrays: Arrays) -> dict[str, Any]:
        if (events := Timelines.unpack("events", arrays)) is None:
            raise KeyError("events")
        clock = (
            Clock(arrays["clock.times"], arrays["clock.ages"]) if "clock.times" in arrays else None
        )
        if period := header["next"].get("period"):  # Version 3's ages are shares of this span.
            end, span = period
            ages = np.array([64.0, 0.0])
            clock = Clock(end - span * ages, ages)
        contexts = unpack_matrix("context.factors", arrays)
        fitted = {name: value for name, value in header["next"].items() if name in _FITTED}
        recency = Recency(
            events, clock, contexts, arrays["context.rows"], arrays["item.trends"], **fitted
        )
        return super().unpacked(header, arrays) | {"recency": recency}
