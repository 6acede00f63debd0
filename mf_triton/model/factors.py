"""A trained model as plain arrays, and its predictions. Needs neither PyTorch nor Numba."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mf_triton.data.features import Vocabulary
from mf_triton.data.ids import IdIndex
from mf_triton.objective.losses import add_biases
from mf_triton.pieces import pieces
from mf_triton.scoring.host import HostScorer
from mf_triton.scoring.lists import ItemSets, Positions
from mf_triton.scoring.scorer import Scorer, make_scorer
from mf_triton.storage.formats import Format, padded_width
from mf_triton.storage.matrices import Matrix

if TYPE_CHECKING:
    import torch

PAIRS_AT_ONCE = 2**21  # values gathered from each side


@dataclass(frozen=True, eq=False)
class Side:
    """The users or the items, in the order of their ids."""

    ids: pa.Array
    factors: Matrix  # (ids, k)
    biases: NDArray[np.float32]

    def scorer(self, device: "torch.device | None", *, cosine: bool = False) -> Scorer:
        """One that ranks these rows, and is kept for later calls. A cosine has no bias."""
        if (device, cosine) not in self._scorers:
            biases = np.zeros_like(self.biases) if cosine else self.biases
            self._scorers[device, cosine] = make_scorer(self.factors, biases, device, cosine=cosine)
        return self._scorers[device, cosine]

    @cached_property
    def host_scorer(self) -> HostScorer:
        return cast(HostScorer, self.scorer(None))

    @cached_property
    def _scorers(self) -> dict[tuple[object, bool], Scorer]:
        return {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, factors=Matrix.of(state["factors"]))  # Early pickles have arrays.


@dataclass(frozen=True, eq=False)
class UserPrior:
    """What a user's choice of items alone predicts of their factors."""

    basis: Matrix  # (the first so many items, rank)
    weights: NDArray[np.float32]  # (rank, k)

    def of(self, items: NDArray[np.int32]) -> NDArray[np.float32]:
        pattern = self.basis[items[items < len(self.basis)]].sum(axis=0) / max(len(items), 1) ** 0.5
        return pattern @ self.weights


@dataclass(frozen=True, eq=False)
class FeatureModel:
    """What an id's features predict of its row."""

    vocabulary: Vocabulary
    weights: NDArray[np.float32]  # (terms and a constant, factors and the bias)


@dataclass(frozen=True, eq=False)
class Factors:
    """A known pair scores offset + unit (p.q + b_u + b_i), clipped to low..high.

    Any other pair scores the mean plus unit times whichever bias is known.
    """

    users: Side
    items: Side
    rated_offsets: NDArray[np.int64]  # user u rated rated_items[offsets[u] : offsets[u + 1]]
    rated_items: NDArray[np.int32]
    offset: float
    unit: float
    mean: float
    low: float
    high: float
    temperature: float | None = None  # of a ranking model, whose rows have unit length
    prior: UserPrior | None = None
    folded: bool = False  # whether its users are others than its items were trained with
    definition: dict[str, Any] | None = None  # of its events, as in `Ratings`
    feature_models: dict[str, FeatureModel] | None = None  # by side
    trust: float = 1.0  # the weight that the safeguard has left its factors, beside the baseline

    def predict(self, users: NDArray[np.int32], items: NDArray[np.int32]) -> NDArray[np.float32]:
        """Scores for pairs of positions among the ids, where -1 is an unknown id."""
        scores = np.full(len(users), self.fallback, np.float32)
        known, batch = np.flatnonzero((users >= 0) & (items >= 0)), PAIRS_AT_ONCE // self.k
        for pairs in np.split(known, range(batch, len(known), batch)):
            p, q = self.users.factors[users[pairs]], self.items.factors[items[pairs]]
            scores[pairs] = np.einsum("ij,ij->i", p, q)
        biases = self.users.biases, self.items.biases
        return self.in_units(add_biases(scores, (users, items), biases))

    def in_units(self, scores: Any) -> NDArray[np.float32]:
        """Scores as trained, in the user's units."""
        scores = self.offset + self.unit * scores.astype(np.float64)
        return np.minimum(np.maximum(scores, self.low), self.high).astype(np.float32)

    def rated_by(self, users: Positions) -> ItemSets:
        """The items that each of these users has rated. An unknown user, -1, has none."""
        return ItemSets.of_rows(self.rated_offsets, self.rated_items, users)

    @cached_property
    def user_index(self) -> IdIndex:
        return IdIndex(self.users.ids)

    def side(self, name: str) -> Side:
        return self.users if name == "user" else self.items

    def counts(self, side: str) -> NDArray[np.int64]:
        """Each id's number of training ratings."""
        return np.diff(self.rated_offsets) if side == "user" else self.item_counts()

    def item_counts(self) -> NDArray[np.int64]:
        counts = np.zeros(len(self.items.ids), np.int64)
        for part in pieces(self.rated_items):
            np.add.at(counts, self.rated_items[part], 1)
        return counts

    def factor_bytes(self) -> int:
        """As they are held in training, with each row padded."""
        formats = np.append(self.users.factors.formats, self.items.factors.formats)
        counts = np.bincount(formats, minlength=len(Format)).tolist()
        return sum(counts[x] * x.row_bytes(padded_width(self.k)) for x in Format)

    @property
    def k(self) -> int:
        return self.items.factors.shape[1]

    @property
    def fallback(self) -> float:
        """What stands in for p.q where an id is unknown."""
        return (self.mean - self.offset) / self.unit


def with_rated(model: Factors, users: Any, items: Any) -> Factors:
    """The model with these pairs, once each, as the rated ones."""
    width = len(model.items.ids)
    pairs = np.sort(users.astype(np.int64) * width + items)
    pairs = pairs[np.diff(pairs, prepend=-1) != 0]
    offsets = np.searchsorted(pairs, np.arange(len(model.users.ids) + 1) * width)
    return replace(model, rated_offsets=offsets, rated_items=(pairs % width).astype(np.int32))
