"""The users or the items of a model: their rows, and the regressions that predict rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .formats import Format
from .host import HostScorer
from .lists import Positions, Scorer, ScorerMaker
from .matrices import Matrix


class Vocabulary(NamedTuple):
    """What the columns of the feature matrix stand for.

    Attributes:
        terms: for each column of the matrix, the name of the table's column that it came from, and
            either a category or a knot's index.
        knots: for each numeric column of the table, the values between which it is interpolated.
        spellings: for each numeric column of the table, how its numbers or dates are written.
    """

    terms: list[tuple[str, str]]
    knots: dict[str, list[float]]
    spellings: dict[str, str]


@dataclass(frozen=True, eq=False)
class Side:
    """The ids, factors and biases of the users or of the items, all in the same order."""

    ids: pa.Array
    factors: Matrix  # (ids, k)
    biases: NDArray[np.float32]

    @property
    def narrowest(self) -> Format:
        """Return the format with the fewest bits that any row has."""
        return min(map(Format, np.unique(self.factors.formats)), key=lambda format: format.bits)

    def take(self, rows: Positions) -> "Side":
        return Side(self.ids.take(rows), self.factors.take(rows), self.biases[rows])

    def scorer(self, make: ScorerMaker, *, cosine: bool = False) -> Scorer:
        """Return a scorer that ranks these rows, cached for later calls.

        With `cosine`, the biases are ignored.
        """
        if (make, cosine) not in self._scorers:
            biases = np.zeros_like(self.biases) if cosine else self.biases
            self._scorers[make, cosine] = make(self.factors, biases, cosine=cosine)
        return self._scorers[make, cosine]

    def host_scorer(self, *, cosine: bool) -> HostScorer:
        return cast(HostScorer, self.scorer(HostScorer, cosine=cosine))

    @cached_property
    def _scorers(self) -> dict[tuple[object, bool], Scorer]:
        return {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, factors=Matrix.of(state["factors"]))  # Early pickles have arrays.


@dataclass(frozen=True, eq=False)
class FeatureModel:
    """A linear regression from an id's features to its factors and bias."""

    vocabulary: Vocabulary
    weights: NDArray[np.float32]  # (terms + 1, k + 1); the intercept and the bias come last


@dataclass(frozen=True, eq=False)
class UserPrior:
    """A linear model that predicts a user's factors from which items they rated."""

    basis: Matrix  # (items, rank); items that were added after training have no row
    weights: NDArray[np.float32]  # (rank, k)

    def of(self, items: NDArray[np.int32]) -> NDArray[np.float32]:
        """Return the (k,) factors predicted for a user who rated the items at these positions."""
        pattern = self.basis[items[items < len(self.basis)]].sum(axis=0) / max(len(items), 1) ** 0.5
        return pattern @ self.weights
