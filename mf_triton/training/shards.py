"""What a process trains on: its ratings, and what the prior and the evaluator need beside them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mf_triton.model.matrices import Matrix
from mf_triton.ops.contract import Shard
from mf_triton.ops.split import Split


class Sample(NamedTuple):
    """The users whose recommendation lists are evaluated after each epoch."""

    ratings: Split  # only these users' ratings; a user's code is its position in the sample
    user_rows: NDArray[np.int32]
    item_rows: NDArray[np.int32]  # the table row of each item code
    item_counts: NDArray[np.int64]  # the number of ratings of each item code


class Predictors(NamedTuple):
    """The inputs on which the prior regresses one side's factors, each indexed by table row."""

    counts: NDArray[np.float32]  # each row's number of training ratings, over all workers
    patterns: NDArray[np.float16]  # (rows, rank)
    columns: NDArray[np.int16]  # (rows, entries), as in `Features`; there may be no entries
    values: NDArray[np.float16]
    width: int  # the number of feature columns

    def take(self, rows: NDArray[np.integer]) -> "Predictors":
        """Return the predictors of only the given rows."""
        return Predictors(
            self.counts[rows],
            self.patterns[rows],
            self.columns[rows],
            self.values[rows],
            self.width,
        )


@dataclass
class TrainingShard(Shard):
    """A shard with what the epoch loop needs beyond the kernels.

    Attributes:
        sample: for a ranking model, on the first worker.
        predictors: by side, for the prior.
        basis: `Patterns.basis`, on the first worker.
        cold_rows: how many rows with no training ratings the model will get, on the first worker.
    """

    sample: Sample | None = None
    predictors: dict[str, Predictors] = field(default_factory=dict)
    basis: Matrix | None = None
    cold_rows: int = 0
