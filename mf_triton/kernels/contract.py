"""What a back end must do: what the epoch loop hands it, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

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
STRIPES = 64  # in a section; with fewer, a section of an ordered file is no fair sample of users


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
    cold_rows: int = 0  # that features will add to the model, on the first worker
    sections: int = 1  # in which the ratings are streamed, if there are more than one

    def section(self, n: int) -> "Shard":
        """With the ratings of only some users, taken in stripes from all over their codes."""
        if self.sections == 1:
            return self
        cuts, users = self.ratings.cuts(self.sections * STRIPES), self.rows["user"]
        stripes = range(n, len(cuts) - 1, self.sections)
        codes = np.concatenate([np.arange(cuts[at], cuts[at + 1]) for at in stripes])
        rows = self.rows | {"user": users._replace(of_code=users.of_code[codes])}
        return replace(self, ratings=self.ratings.of_users(codes), rows=rows, sections=1)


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

    def pace(self, side: str) -> float:
        """The constant of the damping."""
        return self.optimiser.highest_lr(side) * self.loss.curvature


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

    def __add__(self, other: "Statistics") -> "Statistics":
        pairs = (
            (self.totals, other.totals),
            (self.gradients, other.gradients),
            (self.steps, other.steps),
        )
        sums: list[Any] = [
            {key: ours[key] + x for key, x in theirs.items()} for ours, theirs in pairs
        ]
        return Statistics(*sums)

    @classmethod
    def of_all(cls, parts: list[Self], all_reduce: Callable[[Sums], Sums]) -> Self:
        """The sum over some spans, and then over the workers."""
        totals = all_reduce(np.sum([[*part.totals.values()] for part in parts], axis=0))
        sums = {x: all_reduce(np.sum([part.gradients[x] for part in parts], axis=0)) for x in SIDES}
        return cls(dict(zip(TOTALS, totals.tolist(), strict=True)), sums)


class Backend(Protocol):
    """Is made from a table for each side and a shard, whose first section it lays out."""

    name: str
    details: dict[str, int]  # how it runs, for the results
    layout: Any  # the ratings that it trains on, as arrays that can be put away and brought back

    def use(self, section: Shard) -> None:
        """Lay out a section of the shard, in place of the one before."""

    def compile(self, step: Step) -> None:
        """Make ready the kernels for a step on the tables as they are."""

    def train(self, step: Step, span: Span) -> Statistics:
        """Take one step on each rating of a span."""


class PointwiseBackend(Backend, Protocol):
    """One for the squared loss, which can score a rating by itself."""

    def evaluate(self, pairs: Pairs) -> tuple[float, float]:
        """The pairs' summed loss, and the sum of their rows' squared norms."""

    def evaluate_training(self) -> tuple[float, float]:
        """The same for the ratings in the layout, with no clipping."""
