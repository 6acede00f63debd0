"""The learning rate of each epoch, and how it is balanced between users and items."""

import math
from collections.abc import Mapping
from typing import Any

from mf_triton.ops.optimisers import SideRates
from mf_triton.settings import WARM_SPEED_UP, TrainSettings

BOLD_RAISE, BOLD_CUT = 1.05, 0.5
# If the largest rating is more than this many deviations out, a decaying rate is lowered in
# proportion.
LARGEST_OUTLIER = 10.0

# Constants of the `balanced` schedule. docs/methods.md gives the reasons.
# Balancing fades in as the sparser side's mean ratings per row go from SPARSE to DENSE.
SPARSE, DENSE = 16, 64
GAIN, MOST_SKEW = 2.0, 2.2
SPEED_UP_PER_GAIN, MOST_SPEED_UP = 1.2, 3.6
LARGEST_STEP = 0.75  # the limit on a raised rate times the largest rating
# A bias's rate is at most BIAS_STEPS / (mean ratings per row), or LEAST_BIAS_LIMIT if that is more.
BIAS_STEPS, LEAST_BIAS_LIMIT = 1.5, 0.0025
# The factors' rate never falls below the plain `decay` rate of epoch max(epoch, LATE).
LATE = 19


class Schedule:
    """Gives the learning rates of each epoch, from 0. `warm` says that the run is a warm start."""

    def __init__(self, settings: TrainSettings, *, warm: bool = False) -> None:
        self._kind, self._decay, self._lr = settings.schedule, settings.decay, settings.lr
        self._speed_up: float = WARM_SPEED_UP if warm else 1
        self._balances = self._kind == "balanced" and self._decay > 0 and not warm
        # For each side: the multiplier of its factors' rate, and the cap on its biases' rate.
        self._sides: dict[str, tuple[float, float]] = {}
        self._calm = 1.0  # multiplies a decaying rate; `allow_for` lowers it
        self._objective: float | None = None
        self.needs_objective = self._kind == "bold_driver"

    def allow_for(self, outlier: float) -> None:
        """Lower a decaying rate if the largest rating is so extreme that SGD would diverge.

        `outlier` is the size of that rating, in deviations.
        """
        self._calm = min(1.0, LARGEST_OUTLIER / max(outlier, 1e-30))

    def balance(self, counts: Mapping[str, float], largest: float) -> None:
        """Fit the `balanced` schedule to the data. Other schedules are left unchanged.

        `counts` is each side's mean number of ratings per row, and `largest` is the largest
        magnitude among the ratings as trained.
        """
        skew = min(max((counts["item"] / counts["user"]) ** 0.25, 1 / MOST_SKEW), MOST_SKEW)
        gains = {"user": GAIN * skew, "item": GAIN / skew}
        density = math.log(min(counts.values()) / SPARSE, DENSE / SPARSE)
        room = -math.log(max(self._lr * largest / LARGEST_STEP, 1e-30), max(gains.values()))
        if self._balances and (strength := min(density, room, 1)) > 0:
            self._speed_up = min(SPEED_UP_PER_GAIN * max(gains.values()), MOST_SPEED_UP) ** strength
            for side, gain in gains.items():
                limit = max(BIAS_STEPS / counts[side], LEAST_BIAS_LIMIT) / strength
                self._sides[side] = gain**strength, limit

    def rate(self, epoch: int) -> float:
        """Return an epoch's learning rate, before it is adjusted for each side."""
        return self._decayed(epoch, self._speed_up)

    def of_side(self, side: str, epoch: int) -> SideRates:
        """Return an epoch's learning rates for the factors and the biases of one side."""
        rate = self.rate(epoch)
        if not self._sides:
            return SideRates(rate, rate)
        gain, limit = self._sides[side]
        return SideRates(max(gain * rate, self._decayed(max(epoch, LATE))), min(rate, limit))

    def _decayed(self, epoch: int, speed_up: float = 1) -> float:
        if self._kind not in ("balanced", "decay"):
            return self._lr
        return self._calm * self._lr / (1 + self._decay * speed_up**1.5 * epoch**1.5)

    def observe(self, objective: float) -> None:
        """Record the objective, before the first epoch and after each one.

        The `bold_driver` schedule cuts its rate if the objective rose, and otherwise raises it.
        """
        if self.needs_objective and self._objective is not None:
            self._lr *= BOLD_RAISE if objective <= self._objective else BOLD_CUT
        self._objective = objective

    def state_dict(self) -> dict[str, Any]:
        return {"lr": self._lr, "objective": self._objective}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._lr, self._objective = state["lr"], state["objective"]
