"""A loss says how values are scaled, which metric judges a model, and what divergence is."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self, TypeVar

import numpy as np

from mf_triton.settings import Settings, TrainSettings

if TYPE_CHECKING:  # A saved model is scored without PyTorch or Numba.
    from torch import Tensor

    from mf_triton.data.dataset import Metadata

Number = TypeVar("Number", float, "Tensor")
Array = TypeVar("Array", np.ndarray, "Tensor")
RUNAWAY = 100  # An error this many times the size of the ratings is divergence, finite or not.


@dataclass(frozen=True)
class SquaredLoss:
    """(r - p.q - b_u - b_i)^2, where r is (rating - offset) / unit."""

    metric: ClassVar[str] = "rmse"
    sign: ClassVar[int] = 1  # The metric times this is lower for a better model.

    offset: float = 0.0
    unit: float = 1.0
    mean: float = 0.0
    rms: float = 1.0  # of the ratings as trained
    low: float = -math.inf  # predictions are clipped to low..high
    high: float = math.inf
    metric_unit: float = 1.0  # the metric is that of the ratings as trained, times this

    @classmethod
    def calibrate(cls, data: "Metadata", settings: Settings) -> Self:
        train = settings.train
        published = settings.dataset.published.scale if train.scale == "published" else None
        offset, unit = published or (0.0, 1.0)
        if train.scale == "standard":
            offset, unit = data.mean, data.deviation or 1.0
        elif train.biases:  # Biases are deviations from the mean, or they could not answer alone.
            offset = data.mean
        low, high = (data.low, data.high) if train.clip else (-math.inf, math.inf)
        rms = float(np.hypot(data.mean - offset, data.deviation)) / unit
        return cls(offset, unit, data.mean, rms, low, high, 1.0 if published else unit)

    def as_trained(self, rating: Number) -> Number:
        return (rating - self.offset) / self.unit

    @property
    def curvature(self) -> float:
        """A step moves a row about lr times this of the way to its target."""
        return max(1.0, self.rms)

    def measure(self, total: float, count: float) -> float | None:
        """The metric, from the loss summed over so many ratings."""
        return math.sqrt(total / count) * self.metric_unit if count else None

    def has_diverged(self, measured: float, train: TrainSettings) -> bool:
        at_the_start = train.init_scale**2 * train.factors
        return measured > RUNAWAY * max(self.curvature, at_the_start) * self.metric_unit


def add_biases(scores: Array, rows: tuple[Array, Array], biases: tuple[Array, Array]) -> Array:
    """Add each pair's item bias and user bias, in place, leaving out those of unknown ids (-1).

    A pair with an unknown id comes here with the mean rating in place of p.q.
    """
    for side in (1, 0):
        known = rows[side] >= 0
        scores[known] += biases[side][rows[side][known]]
    return scores
