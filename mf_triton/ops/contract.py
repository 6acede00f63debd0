"""The interface between the epoch loop and a back end, and the data that passes through it."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mf_triton.model.formats import SIDES
from mf_triton.model.losses import Loss, SquaredLoss
from mf_triton.ops.arithmetics import Arithmetic, Plain
from mf_triton.ops.groups import Rows
from mf_triton.ops.optimisers import Optimiser
from mf_triton.ops.split import Split

Sums = NDArray[np.float64]
# The names of the totals that an SGD kernel accumulates, and their indices in its `totals` array.
TOTALS = ("loss", "overflows", "8bit/user", "8bit/item", "8bit/backward")
LOSS, OVERFLOWS, USER_8BIT, ITEM_8BIT, BACKWARD_8BIT = range(len(TOTALS))
# The number of ranges of user codes in a section. With fewer, a section of an ordered file would
# not be a fair sample of the users.
STRIPES = 64


@dataclass
class Shard:
    """The data that one process trains on: all the ratings, or one worker's share."""

    ratings: Split
    rows: dict[str, Rows]  # by side
    loss: Loss
    # For a ranking loss, (item rows,) float64: the relative chances of being a negative.
    chances: Tensor | None = None
    _: KW_ONLY
    sections: int = 1  # how many sections the ratings are streamed in; 1 means no streaming

    def laid_out(self, key: tuple[Any, ...], build: Callable[[], Any]) -> Any:
        """Return the layout that `build` makes, or an earlier one with the same key and scale."""
        return self.ratings.derive("layout", (key, self.loss.scaling), build)

    def section(self, n: int) -> "Shard":
        """Return a shard that has only the ratings of the nth section's users.

        A section takes `STRIPES` ranges of users, spread evenly over all the user codes.
        """
        if self.sections == 1:
            return self
        cuts, users = self.ratings.cuts(self.sections * STRIPES), self.rows["user"]
        stripes = range(n, len(cuts) - 1, self.sections)
        codes = np.concatenate([np.arange(cuts[at], cuts[at + 1]) for at in stripes])
        rows = self.rows | {"user": users._replace(of_code=users.of_code[codes])}
        return replace(self, ratings=self.ratings.of_users(codes), rows=rows, sections=1)


class Pairs(NamedTuple):
    """Ratings to evaluate: int32 user and item rows, and fp32 ratings on the training scale."""

    users: Tensor
    items: Tensor
    ratings: Tensor
    low: float = -np.inf  # predictions are clipped to low..high
    high: float = np.inf


@dataclass(frozen=True)
class Step:
    """The settings of the training step that stay fixed for one epoch."""

    optimiser: Optimiser
    loss: Loss = SquaredLoss()
    arithmetic: Arithmetic = Plain()
    epoch: int = 0
    key: int = 0  # 31 bits that decide the epoch's order and rounding noise
    sample_every: int = 0  # sum the gradients of every nth chunk; 0 sums none
    counted: Sequence[str] = ()  # the sides for which to count each row's steps

    def pace(self, side: str) -> float:
        """Return the constant a of the damping: a row moves 1 - exp(-a c) of its way in c steps."""
        return self.optimiser.highest_lr(side) * self.loss.curvature


class Span(NamedTuple):
    """One of `parts` equal parts of an epoch."""

    part: int = 0
    parts: int = 1

    def of(self, length: int) -> slice:
        """Return the slice that this span covers in a sequence of the given length."""
        return slice(length * self.part // self.parts, length * (self.part + 1) // self.parts)


@dataclass
class Statistics:
    """The sums that the kernels accumulated while training on some ratings.

    Attributes:
        totals: the scalar sums, keyed by the names in `TOTALS`.
        gradients: for each side, (groups, width + 1). A row is the sum of a group's gradients over
            the sampled steps, and its last column is the sum of their squared norms.
        steps: for each side in `Step.counted`, how many steps each row took.
        rounding: for each side, (groups,). The epoch loop fills this in if there are int8 rows. It
            is the squared norm of an epoch's rounding errors, expressed as that of the gradients
            that would cause steps of the same size.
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
        """Sum the totals and gradients over some spans, and then over all the workers."""
        totals = all_reduce(np.sum([[*part.totals.values()] for part in parts], axis=0))
        sums = {x: all_reduce(np.sum([part.gradients[x] for part in parts], axis=0)) for x in SIDES}
        return cls(dict(zip(TOTALS, totals.tolist(), strict=True)), sums)


class Backend(Protocol):
    """Trains the user and item tables on a shard's ratings.

    A back end is constructed from a table for each side and a shard. It starts with the shard's
    first section laid out.
    """

    name: str
    details: dict[str, int]  # run-time settings, such as the number of threads, for the results
    # The ratings that it trains on, as arrays that a `streaming.SectionStore` can save and restore.
    layout: Any

    def use(self, section: Shard) -> None:
        """Lay out a section of the shard for training, replacing the current layout."""

    def compile(self, step: Step) -> None:
        """Compile the kernels that this step needs, given the tables' current formats."""

    def train(self, step: Step, span: Span) -> Statistics:
        """Take one step on each rating of a span, and return what the kernels summed."""


class PointwiseBackend(Backend, Protocol):
    """A back end for the squared loss, which can evaluate each rating on its own."""

    def evaluate(self, pairs: Pairs) -> tuple[float, float]:
        """Return the pairs' summed loss, and the sum of their rows' squared norms."""

    def evaluate_training(self) -> tuple[float, float]:
        """Return the sums of `evaluate` for the ratings in the layout, with no clipping."""
