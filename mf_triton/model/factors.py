"""A trained model as plain arrays, and its predictions. Needs neither PyTorch nor Numba."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mf_triton.data.features import Vocabulary
from mf_triton.data.ids import TEXT, IdIndex
from mf_triton.errors import UserError
from mf_triton.model.recency import Recency
from mf_triton.objective.losses import add_biases
from mf_triton.pieces import pieces
from mf_triton.scoring.host import HostScorer
from mf_triton.scoring.lists import ItemSets, Positions
from mf_triton.scoring.scorer import Scorer, make_scorer
from mf_triton.storage.formats import Format, padded_width
from mf_triton.storage.matrices import Matrix

if TYPE_CHECKING:
    import torch

PAIRS_AT_ONCE = 2**21  # `predict` gathers this many factor values from each side at a time.


@dataclass(frozen=True, eq=False)
class Side:
    """The ids, factors and biases of the users or of the items, all in the same order."""

    ids: pa.Array
    factors: Matrix  # (ids, k)
    biases: NDArray[np.float32]

    def scorer(self, device: "torch.device | None", *, cosine: bool = False) -> Scorer:
        """Return a scorer that ranks these rows, cached for later calls.

        With `cosine`, the biases are ignored.
        """
        if (device, cosine) not in self._scorers:
            biases = np.zeros_like(self.biases) if cosine else self.biases
            self._scorers[device, cosine] = make_scorer(self.factors, biases, device, cosine=cosine)
        return self._scorers[device, cosine]

    def host_scorer(self, *, cosine: bool) -> HostScorer:
        return cast(HostScorer, self.scorer(None, cosine=cosine))

    @cached_property
    def _scorers(self) -> dict[tuple[object, bool], Scorer]:
        return {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, factors=Matrix.of(state["factors"]))  # Early pickles have arrays.


@dataclass(frozen=True, eq=False)
class UserPrior:
    """A linear model that predicts a user's factors from which items they rated."""

    basis: Matrix  # (items, rank); items that were added after training have no row
    weights: NDArray[np.float32]  # (rank, k)

    def of(self, items: NDArray[np.int32]) -> NDArray[np.float32]:
        """Return the (k,) factors predicted for a user who rated the items at these positions."""
        pattern = self.basis[items[items < len(self.basis)]].sum(axis=0) / max(len(items), 1) ** 0.5
        return pattern @ self.weights


@dataclass(frozen=True, eq=False)
class FeatureModel:
    """A linear regression from an id's features to its factors and bias."""

    vocabulary: Vocabulary
    weights: NDArray[np.float32]  # (terms + 1, k + 1); the intercept and the bias come last


@dataclass(frozen=True, eq=False)
class Factors:
    """A trained model: both sides' rows, the pairs it was trained on, and the ratings' scale.

    A pair of known ids scores offset + unit * (p.q + b_u + b_i). Any other pair scores the mean
    plus `unit` times whichever bias is known. Scores are clipped to low..high.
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
    temperature: float | None = None  # set only for a ranking model, whose rows have unit length
    prior: UserPrior | None = None
    folded: bool = False  # whether its users were folded in, and not trained with its items
    definition: dict[str, Any] | None = None  # which input rows count as events, as in `Ratings`
    feature_models: dict[str, FeatureModel] | None = None  # keyed by "user" or "item"
    trust: float = 1.0  # the factors' weight against the baseline; the safeguard may lower it
    recency: Recency | None = None  # set only for a next-pick model
    # For a folded-in model, the `popularity` of the model that its items came from.
    earlier_popularity: NDArray[np.int64] | None = None

    def predict(self, users: Positions, items: Positions) -> NDArray[np.float32]:
        """Return a score for each pair of user and item positions, where -1 is an unknown id.

        It comes from the rows and biases alone. `tastes.scores` adds the terms of a `recency`.
        """
        scores = np.full(len(users), self.fallback, np.float32)
        known, batch = np.flatnonzero((users >= 0) & (items >= 0)), PAIRS_AT_ONCE // self.k
        for pairs in np.split(known, range(batch, len(known), batch)):
            p, q = self.users.factors[users[pairs]], self.items.factors[items[pairs]]
            scores[pairs] = np.einsum("ij,ij->i", p, q)
        biases = self.users.biases, self.items.biases
        return self.in_units(add_biases(scores, (users, items), biases))

    def in_units(self, scores: Any) -> NDArray[np.float32]:
        """Convert an array of scores from the training scale to the ratings' units, and clip it."""
        scores = self.offset + self.unit * scores.astype(np.float64)
        return np.minimum(np.maximum(scores, self.low), self.high).astype(np.float32)

    def rated_by(self, users: Positions) -> ItemSets:
        """Return the items that each of these users has rated. An unknown user, -1, has none."""
        return ItemSets.of_rows(self.rated_offsets, self.rated_items, users)

    @cached_property
    def user_index(self) -> IdIndex:
        return IdIndex(self.users.ids)

    @cached_property
    def item_positions(self) -> dict[str, int]:
        """Return each item's position by its id as text. This is quick, but takes much memory."""
        return {id: at for at, id in enumerate(self.items.ids.cast(TEXT).to_pylist())}

    @cached_property
    def popularity(self) -> NDArray[np.int64]:
        """Return each item's number of training pairs, including those from before a fold-in."""
        counts = self.item_counts()
        if self.earlier_popularity is not None:
            earlier = counts[: len(self.earlier_popularity)]
            np.maximum(earlier, self.earlier_popularity, out=earlier)
        return counts

    @property
    def of_events(self) -> bool:
        """Return whether the training pairs are picks, as opposed to ratings that may be low."""
        return self.temperature is not None

    @property
    def offers_repeats(self) -> bool:
        """Return whether a user's list may, by default, have items that they have had."""
        return self.recency is not None and self.recency.has_repeats

    def leaves_out_rated(self, exclude_rated: bool | None) -> bool:
        """Return `exclude_rated`, or the model's own rule if it is None."""
        if exclude_rated is None:
            return not self.offers_repeats
        if np.ndim(exclude_rated) or exclude_rated not in (True, False):
            raise UserError(f"exclude_rated must be true or false, not {exclude_rated!r:.60}.")
        return exclude_rated

    def side(self, name: str) -> Side:
        return self.users if name == "user" else self.items

    def counts(self, side: str) -> NDArray[np.int64]:
        """Return the number of training ratings of each id on the "user" or "item" side."""
        return np.diff(self.rated_offsets) if side == "user" else self.item_counts()

    def item_counts(self) -> NDArray[np.int64]:
        counts = np.zeros(len(self.items.ids), np.int64)
        for part in pieces(self.rated_items):
            np.add.at(counts, self.rated_items[part], 1)
        return counts

    def factor_bytes(self) -> int:
        """Return the bytes that the factors take in training, where each row is padded."""
        formats = np.append(self.users.factors.formats, self.items.factors.formats)
        if self.recency:
            formats = np.append(formats, self.recency.contexts.formats)
        counts = np.bincount(formats, minlength=len(Format)).tolist()
        return sum(counts[x] * x.row_bytes(padded_width(self.k)) for x in Format)

    @property
    def k(self) -> int:
        return self.items.factors.shape[1]

    @property
    def fallback(self) -> float:
        """Return the value that replaces p.q for an unknown id: the mean, on the training scale."""
        return (self.mean - self.offset) / self.unit


def with_rated(model: Factors, users: Any, items: Any) -> Factors:
    """Return the model with its rated pairs replaced by these, with duplicates removed.

    `users` and `items` are parallel integer arrays of positions in the model.
    """
    width = len(model.items.ids)
    pairs = np.sort(users.astype(np.int64) * width + items)
    pairs = pairs[np.diff(pairs, prepend=-1) != 0]
    offsets = np.searchsorted(pairs, np.arange(len(model.users.ids) + 1) * width)
    return replace(model, rated_offsets=offsets, rated_items=(pairs % width).astype(np.int32))
