"""What all kinds of trained model have in common, and what each kind must supply.

Throughout, `users` and `items` are positions in the model, with -1 for an unknown id. `history` has
each of those users' events since training, or is None.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, reduce
from itertools import pairwise
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError
from ..pieces import Arrays, pieces
from .events import Events
from .formats import Format, padded_width
from .ids import TEXT, IdIndex, find
from .lists import Boosts, ItemSets, Lists, Positions
from .losses import Options, add_biases
from .matrices import Floats, Matrix
from .sides import FeatureModel, Side
from .timelines import Timelines
from .trials import Metrics, Trial

PAIRS_AT_ONCE = 2**21  # `predict` gathers this many factor values from each side at a time.
# Queries are built for at most this many users at a time, and for fewer if they have many events.
USERS_AT_ONCE, EVENTS_AT_ONCE = 2**14, 2**18
SAMPLED_ROWS, BLANK_PENALTY = 2**12, 0.01  # of the ridge regression in `blank_row`
NEXT_TO_NOTHING = 0.1  # Below this trust, the user is told that nothing was learnt.

Header = dict[str, Any]  # the plain values of a model file


@dataclass(frozen=True, eq=False)
class Model(ABC):
    """A trained model: both sides' rows, and the pairs that it was trained on.

    A pair of known ids scores offset + unit * (query.q + b_u + b_i), clipped to low..high. Only a
    model of ratings has a scale, so for the others that is the bracket alone.

    Attributes:
        definition: the options with which its data was read that also apply to later data.
        folded: whether its users were folded in, and not trained with its items.
        feature_models: under "user" or "item", for the sides that have features.
        trust: the factors' weight against the baseline, which the safeguard may lower.
        earlier_popularity: for a folded-in model, the `popularity` of the one that it came from.
        held: the pairs that a run held out to judge the model, as offsets by user and items. Lists
            leave them out as they do the rated ones. Users who were added later have no offset.
    """

    recipe: ClassVar[str]  # the value of `train=`, or of `recipe`, that trains this kind
    reads: ClassVar[dict[str, Any]]  # how its input is read, as options of `as_ratings`
    sign: ClassVar[int]  # 1 if a lower metric is better, and -1 if a higher one is
    learns_biases: ClassVar[bool]  # whether they are trained, and not derived from popularity
    rows_are_queries: ClassVar[bool] = True  # for a user who has no history
    judges_newcomers: ClassVar[bool] = False  # whether users whom it does not know count in a trial
    # The words of its messages: for the data's rows, the loss, the baseline, and what evaluating on
    # training pairs does to the metrics.
    rows: ClassVar[str]
    loss: ClassVar[str]
    baseline: ClassVar[str]
    overlap_effect: ClassVar[str]

    users: Side
    items: Side
    rated_offsets: NDArray[np.int64]  # user u rated rated_items[offsets[u] : offsets[u + 1]]
    rated_items: NDArray[np.integer]
    _: KW_ONLY
    definition: dict[str, Any] = field(default_factory=dict)
    folded: bool = False
    feature_models: dict[str, FeatureModel] = field(default_factory=dict)
    trust: float = 1.0
    earlier_popularity: NDArray[np.int64] | None = None
    held: tuple[NDArray[np.int64], NDArray[np.integer]] | None = None

    offset, unit, mean, low, high = 0.0, 1.0, 0.0, -math.inf, math.inf

    # Sizes and counts

    @property
    def k(self) -> int:
        return self.items.factors.shape[1]

    @property
    def fallback(self) -> float:
        """Return the value that replaces p.q for an unknown id: the mean, on the training scale."""
        return (self.mean - self.offset) / self.unit

    def side(self, name: str) -> Side:
        return self.users if name == "user" else self.items

    def counts(self, side: str) -> NDArray[np.int64]:
        """Return the number of training ratings of each id on the "user" or "item" side."""
        return np.diff(self.rated_offsets) if side == "user" else self.item_counts()

    def grouping_counts(self, side: str) -> NDArray[np.int64]:
        """Return the counts by which a side's rows were grouped in training."""
        return self.counts(side)

    def item_counts(self) -> NDArray[np.int64]:
        counts = np.zeros(len(self.items.ids), np.int64)
        for part in pieces(self.rated_items):
            np.add.at(counts, self.rated_items[part], 1)
        return counts

    @cached_property
    def popularity(self) -> NDArray[np.int64]:
        """Return each item's number of training pairs, including those from before a fold-in."""
        counts = self.item_counts()
        if self.earlier_popularity is not None:
            earlier = counts[: len(self.earlier_popularity)]
            np.maximum(earlier, self.earlier_popularity, out=earlier)
        return counts

    @cached_property
    def user_index(self) -> IdIndex:
        return IdIndex(self.users.ids)

    @cached_property
    def item_positions(self) -> dict[str, int]:
        """Return each item's position by its id as text. This is quick, but takes much memory."""
        return {id: at for at, id in enumerate(self.items.ids.cast(TEXT).to_pylist())}

    def matrices(self) -> list[Matrix]:
        """Return all the rows that are trained: the users', the items', and any others."""
        return [self.users.factors, self.items.factors]

    def with_matrices(self, matrices: Sequence[Matrix]) -> Self:
        """Return the model with these rows in place of those of `matrices`."""
        users = replace(self.users, factors=matrices[0])
        return replace(self, users=users, items=replace(self.items, factors=matrices[1]))

    def factor_bytes(self) -> int:
        """Return the bytes that the factors take in training, where each row is padded."""
        formats = np.concatenate([matrix.formats for matrix in self.matrices()])
        counts = np.bincount(formats, minlength=len(Format)).tolist()
        return sum(counts[x] * x.row_bytes(padded_width(self.k)) for x in Format)

    # What users have had

    def rated_by(self, users: Positions) -> ItemSets:
        """Return the items that each of these users has rated. An unknown user, -1, has none."""
        return ItemSets.of_rows(self.rated_offsets, self.rated_items, users)

    def seen_by(self, users: Positions, history: Timelines | None = None) -> list[ItemSets]:
        """Return the items that these users have had: rated, held out, and since training."""
        sets = [self.rated_by(users)]
        if self.held:
            offsets, items = self.held
            bounds = (offsets.take(users + step, mode="clip") for step in (0, 1))
            sets.append(ItemSets(items, *bounds))
        if history:
            sets.append(ItemSets(history.items, history.offsets[:-1], history.offsets[1:]))
        return sets

    def with_rated(self, users: Positions, items: Positions) -> Self:
        """Return the model with its rated pairs replaced by these, with duplicates removed."""
        width = len(self.items.ids)
        pairs = np.sort(users.astype(np.int64) * width + items)
        pairs = pairs[np.diff(pairs, prepend=-1) != 0]
        offsets = np.searchsorted(pairs, np.arange(len(self.users.ids) + 1) * width)
        return replace(self, rated_offsets=offsets, rated_items=(pairs % width).astype(np.int32))

    def overlap(self, users: Positions, items: Positions, *, held: bool = False) -> int:
        """Return how many of these pairs it was trained on or, with `held`, knows at all."""
        known, width = (users >= 0) & (items >= 0), len(self.items.ids)
        asked, owners = np.unique(users[known], return_inverse=True)
        pairs = (sets.pairs() for sets in (self.seen_by(asked) if held else [self.rated_by(asked)]))
        keys = np.concatenate([owner * width + item for owner, item in pairs])
        return int(np.isin(owners * width + items[known], keys).sum())

    def positions_of(self, given: Events) -> tuple[Positions, Positions]:
        """Return the position of each row's user and item."""
        users = find(given.user_ids, self.users.ids)[given.users]
        return users, find(given.item_ids, self.items.ids)[given.items]

    def knows(self, given: Events) -> int:
        """Return how many of these rows the model has already."""
        return self.overlap(*self.positions_of(given), held=True)

    @property
    def offers_repeats(self) -> bool:
        """Return whether a user's list may, by default, have items that they have had."""
        return False

    def leaves_out_rated(self, exclude_rated: bool | None) -> bool:
        """Return `exclude_rated`, or the model's own rule if it is None."""
        if exclude_rated is None:
            return not self.offers_repeats
        if np.ndim(exclude_rated) or exclude_rated not in (True, False):
            raise UserError(f"exclude_rated must be true or false, not {exclude_rated!r:.60}.")
        return exclude_rated

    # Scores

    def predict(self, users: Positions, items: Positions) -> NDArray[np.float32]:
        """Return each pair's score. With an unknown id it is the mean, plus the other's bias."""
        scores = np.full(len(users), self.fallback, np.float32)
        known, batch = np.flatnonzero((users >= 0) & (items >= 0)), PAIRS_AT_ONCE // self.k
        for pairs in np.split(known, range(batch, len(known), batch)):
            p, q = self.users.factors[users[pairs]], self.items.factors[items[pairs]]
            scores[pairs] = np.einsum("ij,ij->i", p, q)
        biases = self.users.biases, self.items.biases
        return self.in_units(add_biases(scores, (users, items), biases))

    def in_units(self, scores: np.ndarray) -> NDArray[np.float32]:
        """Convert an array of scores from the training scale to the ratings' units, and clip it."""
        scores = self.offset + self.unit * scores.astype(np.float64)
        return np.minimum(np.maximum(scores, self.low), self.high).astype(np.float32)

    def tastes(self, users: Positions, history: Timelines | None) -> dict[str, Floats]:
        """Return the (users, k) parts of the queries, by the names of their terms."""
        return {"taste": self.users.factors[users] * (users >= 0)[:, None]}

    def boosts(self, users: Positions, history: Timelines | None = None) -> Boosts | None:
        """Return what repeats add to the users' scores, or None if there are no such terms."""
        return None

    def terms(self, user: Positions, items: Positions, history: Timelines | None) -> Arrays:
        """Return, by name, the parts that add up to one user's scores of some known items."""
        rows = self.items.factors[items].astype(np.float64)
        return {name: rows @ taste[0] for name, taste in self.tastes(user, history).items()}

    def queries(self, users: Positions, history: Timelines | None = None) -> Floats:
        """Return the (users, k) rows whose products with the items' rows are the users' tastes."""
        if len(users) == 1:
            return reduce(np.add, self.tastes(users, history).values()).astype(
                np.float32, copy=False
            )
        found = np.empty((len(users), self.k), np.float32)
        for part in self.batches(users):
            own = history and history.take(np.arange(part.start, part.stop))
            found[part] = reduce(np.add, self.tastes(users[part], own).values())
        return found

    def batches(self, users: Positions) -> list[slice]:
        """Return slices of the users, each small enough to build its queries at once."""
        sizes = self.events_read(users) + EVENTS_AT_ONCE // USERS_AT_ONCE
        firsts = np.flatnonzero(np.diff((sizes.cumsum() - sizes) // EVENTS_AT_ONCE, prepend=-1))
        return [slice(*bounds) for bounds in pairwise([*firsts.tolist(), len(users)])]

    def events_read(self, users: Positions) -> Positions:
        """Return how many stored events each user's query is built from."""
        return np.zeros(len(users), np.int64)

    def vector_ends(self, users: Positions) -> list[np.ndarray]:
        """Return any columns that end the users' vectors, against which the items' have a 1."""
        return []

    @abstractmethod
    def item_parts(
        self, user: Positions, item: int, history: Timelines | None
    ) -> tuple[Positions, Floats]:
        """Return the items that one user has had, and what each adds to the score of `item`.

        An item may come several times, and the parts need only be in proportion.
        """

    @abstractmethod
    def check_history(self) -> None:
        """Raise if this kind of model takes no history."""

    # Later data

    def blank_row(self, side: str) -> Floats:
        """Return (k,) factors with which an id of this side scores about as an unknown one does.

        They are zeros unless the factors carry the ratings' mean, as they do without biases. Then
        they are fitted to give that mean with a sample of the other side's rows.
        """
        if not self.fallback:
            return np.zeros(self.k, np.float32)
        other = self.side("item" if side == "user" else "user").factors
        rows = other[np.arange(0, len(other), -(-len(other) // SAMPLED_ROWS))].astype(np.float64)
        gram = rows.T @ rows + len(rows) * BLANK_PENALTY * abs(self.fallback) * np.eye(self.k)
        return np.linalg.solve(gram, self.fallback * rows.sum(axis=0)).astype(np.float32)

    @property
    def reading(self) -> dict[str, Any]:
        """Return the options of `as_ratings` with which later data is read for this model."""
        return {**self.reads, "definition": self.definition}

    @abstractmethod
    def check_batch(self, batch: Events) -> None:
        """Raise if training on this batch, or folding it in, would damage the model."""

    @abstractmethod
    def solve_users(self, events: Timelines, train: Options) -> Floats:
        """Return (users, k + 1) factors and biases for some events, with the items held fixed."""

    def with_folded_events(self, earlier: Self, events: Timelines) -> Self:
        """Return this folded-in model, with whatever it must keep of its users' events."""
        return self

    @abstractmethod
    def recounted(self, earlier: Self, users: Positions, items: Positions) -> Self:
        """Return the model with this kind's own parts cut down, as its rows and pairs have been.

        `users` and `items` are the positions in the `earlier` model of the ids that remain.
        """

    # Judging

    @abstractmethod
    def judged(self, given: Events, lists: Callable[[], Metrics]) -> float:
        """Return one score that is higher for a better model. `lists` evaluates its lists."""

    def default_length(self, top_n: Callable[[], int]) -> int:
        """Return the length of the lists that are judged. `top_n` returns `train.top_n`."""
        return top_n()

    @property
    def lowest_relevant(self) -> float | None:
        """Return the rating from which a pair counts as relevant, or None if any does."""
        return None

    def prediction_errors(self, users: Positions, items: Positions, values: Floats) -> Metrics:
        """Return the errors of the model and of its baseline, if it predicts ratings."""
        return {}

    def leading_up(self, pairs: Events) -> NDArray[np.bool_]:
        """Return a mask of the held-out events that count as history, and are not judged."""
        return np.zeros(len(pairs), bool)

    def rules(self, trial: Trial, n: int) -> dict[str, Lists]:
        """Return the lists of any baselines beside the most popular items, by their prefixes."""
        return {}

    def left_out(self, trial: Trial, *, repeats: bool) -> list[ItemSets]:
        """Return what each user's list may not have. With `repeats` it may have their own items."""
        nobody = np.full(len(trial.users), -1)
        own = [self.rated_by(nobody)] if repeats else self.seen_by(trial.users, trial.history)
        return [*own, trial.banned] if trial.banned else own

    @classmethod
    def verdict(cls, trust: float) -> str:
        """Return the warning for a model whose trust the safeguard has lowered."""
        if trust < NEXT_TO_NOTHING:
            return f"Nothing was learnt beyond {cls.baseline}, so the model goes by that."
        return (
            f"Little was learnt beyond {cls.baseline}, so the factors keep {trust:.0%} of their "
            "weight."
        )

    # The model file

    @abstractmethod
    def packed(self) -> tuple[Header, Arrays]:
        """Return the entries of a model file that are particular to this kind."""

    @classmethod
    @abstractmethod
    def unpacked(cls, header: Header, arrays: Arrays) -> dict[str, Any]:
        """Return the fields that are particular to this kind, from a file of any version."""


M = TypeVar("M", bound=Model)  # a model of one kind
