"""What the epoch loop hands to a back end, and what it gets back."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mf_triton.precision.formats import Arithmetic, Plain

# The figures that an SGD kernel adds up, as positions in `Tally.totals`.
SQUARED_ERROR, OVERFLOWS, USER_8BIT, ITEM_8BIT, BACKWARD_8BIT = range(5)
TOTALS = 8


class Scale(NamedTuple):
    """Ratings are trained as (rating - offset) / unit."""

    offset: float = 0.0
    unit: float = 1.0


@dataclass(frozen=True)
class Workload:
    """The training ratings of one process, grouped by user, in the ids' own order."""

    offsets: NDArray[np.int64]  # user u has ratings offsets[u] to offsets[u + 1]
    items: NDArray[np.int32]
    values: NDArray[np.float32]
    user_rows: Tensor  # each user's row in the table, int32
    item_rows: Tensor
    user_counts: Tensor  # each row's number of ratings here
    item_counts: Tensor
    scale: Scale = Scale()
    rms: float = 1.0  # of the ratings as trained


@dataclass(frozen=True)
class Pairs:
    """Ratings to score: int32 rows, -1 for an unknown id, and fp32 values as trained."""

    users: Tensor
    items: Tensor
    values: Tensor
    fallback: float = 0.0  # stands in for p.q where an id is unknown
    low: float = -np.inf  # predictions are clipped to low..high
    high: float = np.inf


@dataclass(frozen=True)
class Step:
    """Everything about the SGD step that holds for one epoch."""

    lr: float
    reg: float
    biases: bool = True
    epoch: int = 0
    key: int = 0  # 31 bits that decide the epoch's order and rounding noise
    arithmetic: Arithmetic = field(default_factory=Plain)
    sample_every: int = 0  # gather statistics on every nth chunk; 0 gathers none


@dataclass(frozen=True)
class Span:
    """One of `count` equal parts of an epoch."""

    index: int = 0
    count: int = 1

    def of(self, length: int) -> slice:
        return slice(length * self.index // self.count, length * (self.index + 1) // self.count)


@dataclass
class Tally:
    """What the kernels added up over some ratings, in float64.

    `users` and `items` are (groups, width + 1): over the sampled steps, the sum of each group's
    gradients, and in the last column the sum of their squared norms.
    """

    totals: NDArray[np.float64]
    users: NDArray[np.float64]
    items: NDArray[np.float64]

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.totals + other.totals, self.users + other.users, self.items + other.items)
