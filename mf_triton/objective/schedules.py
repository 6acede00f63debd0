"""The learning rate of each epoch, and how it is balanced between users and items."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from mf_triton.settings import TrainSettings

BOLD_RAISE, BOLD_CUT = 1.05, 0.5
WARM_SPEED_UP = 3  # After a warm start, the rate decays so many times as fast.
LARGEST_OUTLIER = 10.0  # in deviations; a decaying rate falls in proportion to any larger rating

# Of `balanced`; docs/methods.md has the reasons.
SPARSE, DENSE = 16, 64  # ratings to a row: it begins at the first, and is in full from the second
GAIN, MOST_SKEW = 2.0, 2.2
SPEED_UP_PER_GAIN, MOST_SPEED_UP = 1.2, 3.6
LARGEST_STEP = 0.75  # a raised rate times the largest rating
BIAS_STEPS, LEAST_BIAS_LIMIT = 1.5, 0.0025  # the first is a rate times a row's ratings
LATE = 19  # an epoch


class SideRates(NamedTuple):
    factors: float
    biases: float


class Schedule:
    def __init__(self, settings: TrainSettings, *, warm: bool = False) -> None:
        self._kind, self._decay, self._lr = settings.schedule, settings.decay, settings.lr
        self._speed_up: float = WARM_SPEED_UP if warm else 1
        self._balances = self._kind == "balanced" and self._decay > 0 and not warm
        self._sides: dict[str, tuple[float, float]] = {}  # the factors' gain, and the biases' limit
        self._calm = 1.0  # what every rate is multiplied by
        self._objective: float | None = None
        self.needs_objective = self._kind == "bold_driver"

    def allow_for(self, outlier: float) -> None:
        """Lower the rates if the largest rating is so many deviations out that SGD diverges."""
        self._calm = min(1.0, LARGEST_OUTLIER / max(outlier, 1e-30))

    def balance(self, counts: Mapping[str, float], largest: float) -> None:
        """Fit `balanced` to each side's mean ratings to a row, and to the largest as trained."""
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
        return self._decayed(epoch, self._speed_up)

    def of_side(self, side: str, epoch: int) -> SideRates:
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
        """Take the objective, as it is before the first epoch and after each."""
        if self.needs_objective and self._objective is not None:
            self._lr *= BOLD_RAISE if objective <= self._objective else BOLD_CUT
        self._objective = objective

    def state_dict(self) -> dict[str, Any]:
        return {"lr": self._lr, "objective": self._objective}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._lr, self._objective = state["lr"], state["objective"]
