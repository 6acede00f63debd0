"""A loss says how values are scaled, which metric judges a model, and what divergence is."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self, TypeVar

import numpy as np

Number = TypeVar("Number", bound=Any)  # a float, an array or a tensor
Array = TypeVar("Array", bound=Any)  # an array or a tensor

RUNAWAY = 100  # An error this many times the size of the ratings is divergence, finite or not.
# An item is drawn as a negative in proportion to its count to this power.
TILT = 0.5


class Options(Protocol):
    """The `train.*` settings that a loss, or solving for a new user, depends on."""

    factors: int
    init_scale: float
    reg: float
    biases: bool
    loss: str
    negatives: int
    weighting: str
    popularity: float


@dataclass(frozen=True)
class SquaredLoss:
    """The loss (r - p.q - b_u - b_i)^2, where r is (rating - offset) / unit.

    A rating "as trained" is r, the value that the kernels fit.
    """

    metric: ClassVar[str] = "rmse"
    sign: ClassVar[int] = 1  # The metric times this is lower for a better model.
    running: ClassVar[str] = "rmse"  # the name of the training metric that `measure` returns

    offset: float = 0.0
    unit: float = 1.0
    mean: float = 0.0
    rms: float = 1.0  # the root mean square of the ratings as trained
    low: float = -math.inf  # predictions are clipped to low..high
    high: float = math.inf
    metric_unit: float = 1.0  # converts an RMSE on the ratings as trained to the reported one
    hint: str = ""  # a remark about the data, added to the error message if training diverges
    largest: float = 1.0  # the largest magnitude among the ratings as trained

    def as_trained(self, rating: Number) -> Number:
        """Convert ratings to the scale on which they are trained."""
        return (rating - self.offset) / self.unit

    @property
    def scaling(self) -> tuple[object, ...]:
        """Return all that `as_trained` depends on."""
        return self.offset, self.unit

    @property
    def curvature(self) -> float:
        """Return c such that one step moves a row about lr * c of the way to its target."""
        return max(1.0, self.rms)

    def measure(self, total: float, count: float) -> float | None:
        """Return the RMSE from the loss summed over `count` ratings, or None if there are none."""
        return math.sqrt(total / count) * self.metric_unit if count else None

    def has_diverged(self, measured: float, train: Options) -> bool:
        """Return whether an RMSE is far larger than the ratings or initial factors can explain."""
        at_the_start = train.init_scale**2 * train.factors
        return measured > RUNAWAY * max(self.curvature, at_the_start) * self.metric_unit


@dataclass(frozen=True)
class RankingLoss:
    """A loss that ranks a user's item i above negative items j, which are drawn at random.

    With x_j = (u.j - u.i) / temperature for rows of unit length, `softmax` is
    log(1 + sum_j exp(x_j)), and `bpr` is mean_j log(1 + exp(x_j)).
    """

    metric: ClassVar[str] = "ndcg"
    sign: ClassVar[int] = -1
    running: ClassVar[str] = "loss"
    hint: ClassVar[str] = ""
    curvature: ClassVar[float] = 0.1  # an Adagrad step moves a row about lr times this far

    name: str = "softmax"
    temperature: float = 0.2
    negatives: int = 256  # per training pair; the pairs of one tile share their negatives
    weighting: str = "log"
    popularity: float = TILT

    @classmethod
    def at(cls, temperature: float, train: Options) -> Self:
        """Return the loss that the settings describe, with the given temperature."""
        return cls(train.loss, temperature, train.negatives, train.weighting, train.popularity)

    def as_trained(self, counts: Array) -> Array:
        """Return each pair's training weight, given the number of times that it occurred."""
        if self.weighting == "log":
            more: Any = 1 + counts
            return more.log2() if hasattr(more, "log2") else np.log2(more)
        return counts if self.weighting == "linear" else counts**0

    @property
    def scaling(self) -> tuple[object, ...]:
        return (self.weighting,)

    def biases(self, item_counts: np.ndarray) -> np.ndarray:
        """Return each item's popularity bias, which is added to its score.

        Drawing popular items as negatives more often removes popularity from their rows, and this
        bias puts it back.
        """
        return (self.popularity * self.temperature * np.log1p(item_counts)).astype(np.float32)

    def measure(self, total: float, count: float) -> float | None:
        """Return the mean loss from its sum over `count` pairs, or None if there are none."""
        return total / count if count else None

    def has_diverged(self, measured: float, train: Options) -> bool:
        return False  # Rows of unit length bound the loss.


Loss = SquaredLoss | RankingLoss


def unit_length(rows: np.ndarray) -> np.ndarray:
    """Return the rows scaled to unit length. A row of zeros stays zero."""
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)


def add_biases(scores: Array, rows: tuple[Array, Array], biases: tuple[Array, Array]) -> Array:
    """Add each pair's item bias and user bias, in place, leaving out those of unknown ids (-1).

    A pair with an unknown id comes here with the mean rating in place of p.q.
    """
    for side in (1, 0):
        if len(biases[side]):  # Selecting the known pairs instead would make the host wait.
            scores += biases[side][rows[side]] * (rows[side] >= 0)
    return scores
