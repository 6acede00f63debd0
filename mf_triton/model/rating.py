"""A model of ratings: factors and biases on a scale, with a prior for new users."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from ..errors import UserError
from ..pieces import Arrays
from .base import Header, Model
from .events import Events
from .ids import positions
from .lists import Positions
from .losses import Options, SquaredLoss
from .matrices import Floats, pack_matrix, unpack_matrix
from .sides import UserPrior
from .timelines import Timelines
from .trials import Metrics

SETTLED_SCALE = 100  # A model with fewer ratings than this may not have seen their whole range.
FAR = 10  # With no known range, a rating is refused this many typical sizes away from the mean.
JUDGED_LENGTH = 10  # the default length of the lists that `evaluate` makes
# SGD's L2 penalty grows with a user's number of ratings. This constant is added so that a user with
# few ratings is not fitted exactly. In training, the limited number of epochs has that effect.
PRIOR = 3.0


@dataclass(frozen=True, eq=False)
class RatingModel(Model):
    """Predicts ratings. A pair with an unknown id gets the mean, plus whichever bias is known."""

    recipe = "default"
    reads = {"implicit": False, "ordered": False}
    sign = SquaredLoss.sign
    learns_biases = True
    rows = "ratings"
    loss = "the squared loss"
    baseline = "the users' and items' biases"
    overlap_effect = "flatters the RMSE, and makes them misses"

    offset: float = 0.0
    unit: float = 1.0
    mean: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    prior: UserPrior | None = None

    def vector_ends(self, users: Positions) -> list[np.ndarray]:
        """Return the offset plus each user's own bias."""
        biases = np.where(users >= 0, self.users.biases[users], self.fallback)
        return [self.offset + self.unit * biases]

    def terms(self, user: Positions, items: Positions, history: Timelines | None) -> Arrays:
        """Add the biases, in the ratings' units, and whatever clipping to their range changes."""
        is_known, ones = user[0] >= 0, np.ones(len(items))
        terms = {
            "average": ones * (self.offset if is_known else self.mean),
            "user_bias": ones * self.unit * (self.users.biases[user[0]] if is_known else 0),
            "item_bias": ones * self.unit * self.items.biases[items],
            "taste": self.unit * super().terms(user, items, history)["taste"],
        }
        total = np.sum([*terms.values()], axis=0)
        return terms | {"clipping": total.clip(self.low, self.high) - total}

    def item_parts(
        self, user: Positions, item: int, history: Timelines | None
    ) -> tuple[Positions, Floats]:
        """Count each item as far as the model thinks that the user liked it more than others."""
        had = self.rated_by(user).pairs()[1]
        rows = self.items.factors[had]
        return had, (rows @ self.users.factors[user][0]) * (rows @ self.items.factors.row(item))

    def check_history(self) -> None:
        raise UserError(
            "A history is for models of train=ranking and train=next. Give a model of ratings its "
            "users' new ratings through fold_in or partial_fit."
        )

    @property
    def reading(self) -> dict[str, Any]:
        """Add the range of the ratings, if it is finite and there were enough to rely on it."""
        is_settled = len(self.rated_items) >= SETTLED_SCALE and 0 < self.high - self.low < math.inf
        return super().reading | ({"scale": (self.low, self.high)} if is_settled else {})

    def check_batch(self, batch: Events) -> None:
        """Raise if a rating lies outside the model's range by more than the range's width.

        Such a rating is a mistake, or is on another scale.
        """
        if len(self.rated_items) < SETTLED_SCALE or self.low == self.high:
            return
        low, high, margin = self.low, self.high, self.high - self.low
        if math.isinf(margin):  # Without clipping, the model has not kept its range.
            low, high, margin = self.mean, self.mean, FAR * max(abs(self.mean), self.unit)
        for value in (batch.values.min(), batch.values.max()):
            if not low - margin <= value <= high + margin:
                scale = f"{low:g} to {high:g}" if low < high else f"around {low:g}"
                raise UserError(
                    f"A rating of {value:g} is far off the model's scale, which is {scale}, so the "
                    "model was not changed. Mend it or, if the scale has changed, call fit."
                )

    def solve_users(self, events: Timelines, train: Options) -> Floats:
        """Solve by ridge regression, towards the prior's prediction or else towards a blank row."""
        offsets, items, values, _ = events
        targets = (values.astype(np.float64) - self.offset) / self.unit - self.items.biases[items]
        solved = np.empty((len(offsets) - 1, self.k + 1), np.float32)
        blank = self.blank_row("user")
        for user, (first, end) in enumerate(pairwise(offsets)):
            design = np.column_stack(
                [self.items.factors[items[first:end]], np.full(end - first, float(train.biases))]
            )
            penalty, wanted = train.reg * (end - first) + PRIOR, targets[first:end]
            start = np.append(blank, 0.0)
            if self.prior:
                start[:-1] = self.prior.of(items[first:end])
            wanted = wanted - design @ start
            if end - first <= self.k:  # The dual form has the same solution, and is smaller.
                gram = design @ design.T + penalty * np.eye(end - first)
                solved[user] = start + design.T @ np.linalg.solve(gram, wanted)
            else:
                gram = design.T @ design + penalty * np.eye(self.k + 1)
                solved[user] = start + np.linalg.solve(gram, design.T @ wanted)
        return solved

    def recounted(self, earlier: Self, users: Positions, items: Positions) -> Self:
        if not self.prior:
            return self
        basis = self.prior.basis.take(items[items < len(self.prior.basis)])
        return replace(self, prior=replace(self.prior, basis=basis))

    def judged(self, given: Events, lists: Callable[[], Metrics]) -> float:
        """Return the negated RMSE."""
        users = positions(given.user_ids, self.users.ids, "users")[given.users]
        items = positions(given.item_ids, self.items.ids, "items")[given.items]
        return -self.prediction_errors(users, items, given.values)["rmse"]

    def default_length(self, top_n: Callable[[], int]) -> int:
        return JUDGED_LENGTH

    @property
    def lowest_relevant(self) -> float | None:
        return self.mean

    def prediction_errors(self, users: Positions, items: Positions, values: Floats) -> Metrics:
        """Return the RMSE and MAE of the model, and of predicting the mean."""
        metrics = {}
        for prefix, guesses in (("", self.predict(users, items)), ("mean_baseline_", self.mean)):
            errors = values.astype(np.float64) - guesses
            metrics[f"{prefix}rmse"] = float(np.sqrt(np.mean(errors**2)))
            metrics[f"{prefix}mae"] = float(np.mean(np.abs(errors)))
        return metrics

    def packed(self) -> tuple[Header, Arrays]:
        clip = [self.low, self.high] if math.isfinite(self.low) else None
        header = {"offset": self.offset, "unit": self.unit, "mean": self.mean, "clip": clip}
        if not self.prior:
            return header, {}
        basis = pack_matrix("prior.basis", self.prior.basis)
        return header, basis | {"prior.weights": self.prior.weights}

    @classmethod
    def unpacked(cls, header: Header, arrays: Arrays) -> dict[str, Any]:
        own = {name: header[name] for name in ("offset", "unit", "mean")}
        if header["clip"]:
            own["low"], own["high"] = header["clip"]
        if "prior.weights" in arrays:
            own["prior"] = UserPrior(unpack_matrix("prior.basis", arrays), arrays["prior.weights"])
        return own
