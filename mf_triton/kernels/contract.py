"""What a back end must do: what the epoch loop hands it, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mf_triton.data.dataset import Split
from mf_triton.objective.arithmetics import Arithmetic, Plain
from mf_triton.objective.losses import Loss, SquaredLoss
from mf_triton.objective.optimisers import Optimiser
from mf_triton.storage.groups import Rows
from mf_triton.storage.matrices import Matrix
from mf_triton.storage.tables import SIDES

Sums = NDArray[np.float64]
# What an SGD kernel adds up, and where in the array that it is given for them.
TOTALS = ("loss", "overflows", "8bit/user", "8bit/item", "8bit/backward")
LOSS, OVERFLOWS, USER_8BIT, ITEM_8BIT, BACKWARD_8BIT = range(len(TOTALS))


class Sample(NamedTuple):
    """The users whose lists are judged after each epoch."""

    ratings: Split  # theirs alone, with their positions here as their codes
    user_rows: NDArray[np.int32]
    item_rows: NDArray[np.int32]  # of each item code
    item_counts: NDArray[np.int64]  # likewise


class Predictors(NamedTuple):
    """What the prior regresses one side's rows on. Each is by row."""

    counts: NDArray[np.float32]  # of all its training ratings, on any worker
    patterns: NDArray[np.float16]  # (rows, rank)
    columns: NDArray[np.int16]  # (rows, entries), as in `Features`; there may be no entries
    values: NDArray[np.float16]
    width: int  # of the features

    def take(self, rows: NDArray[np.integer]) -> "Predictors":
        return Predictors(
            self.counts[rows],
            self.patterns[rows],
            self.columns[rows],
            self.values[rows],
            self.width,
        )


@dataclass
class Shard:
    """What one process trains on: all the ratings, or one worker's part."""

    ratings: Split
    rows: dict[str, Rows]  # by side
    loss: Loss
    # For a ranking loss:
    chances: Tensor | None = None  # (item rows,) float64: in proportion to which they are drawn
    sample: Sample | None = None  # on the first worker
    # For the prior:
    predictors: dict[str, Predictors] = field(default_factory=dict)
    basis: Matrix | None = None  # `Patterns.basis`, on the first worker


class Pairs(NamedTuple):
    """Ratings to score: int32 rows, and fp32 ratings as trained."""

    users: Tensor
    items: Tensor
    ratings: Tensor
    low: float = -np.inf  # predictions are clipped to low..high
    high: float = np.inf


@dataclass(frozen=True)
class Step:
    """Everything about the step that holds for one epoch."""

    optimiser: Optimiser
    loss: Loss = SquaredLoss()
    arithmetic: Arithmetic = Plain()
    epoch: int = 0
    key: int = 0  # 31 bits that decide the epoch's order and rounding noise
    sample_every: int = 0  # sum the gradients of every nth chunk; 0 sums none
    counted: Sequence[str] = ()  # the sides whose rows' steps are wanted

    @property
    def pace(self) -> float:
        """The constant of the damping."""
        return self.optimiser.lr * self.loss.curvature


class Span(NamedTuple):
    """One of `parts` equal parts of an epoch."""

    part: int = 0
    parts: int = 1

    def of(self, length: int) -> slice:
        return slice(length * self.part // self.parts, length * (self.part + 1) // self.parts)


@dataclass
class Statistics:
    """What the kernels added up over some ratings.

    Attributes:
        totals: by the names in `TOTALS`.
        gradients: by side, (groups, width + 1): over the sampled steps, the sum of each group's
            gradients, and in the last column the sum of their squared norms.
        steps: for each side in `Step.counted`, how many steps each row took.
        rounding: by side, (groups,), added by the loop where there are int8 rows: the squared
            norm of an epoch's rounding errors, as that of gradients whose steps would be as large.
    """

    totals: dict[str, float]
    gradients: dict[str, Sums]
    steps: dict[str, Tensor] = field(default_factory=dict)
    rounding: dict[str, Sums] = field(default_factory=dict)

    @classmethod
    def of_all(cls, parts: list[Self], all_reduce: Callable[[Sums], Sums]) -> Self:
        """The sum over some spans, and then over the workers."""
        totals = all_reduce(np.sum([[*part.totals.values()] for part in parts], axis=0))
        sums = {x: all_reduce(np.sum([part.gradients[x] for part in parts], axis=0)) for x in SIDES}
        return cls(dict(zip(TOTALS, totals.tolist(), strict=True)), sums)


class Backend(Protocol):
    """Is made from a table for each side and a shard, whose ratings it lays out for itself."""

    name: str
    details: dict[str, int]  # how it runs, for the results

    def compile(self, step: Step) -> None:
        """Make ready the kernels for a step on the tables as they are."""

    def train(self, step: Step, span: Span) -> Statistics:
        """Take one step on each rating of a span."""


class PointwiseBackend(Backend, Protocol):
    """One for the squared loss, which can score a rating by itself."""

    def evaluate(self, pairs: Pairs) -> tuple[float, float]:
        """The pairs' summed loss, and the sum of their rows' squared norms."""
