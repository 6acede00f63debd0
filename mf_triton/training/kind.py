"""The interface between training and a kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self

import numpy as np

from mf_triton.data.assembly import RepeatsFound, assemble
from mf_triton.data.dataset import Dataset
from mf_triton.data.ratings import Ratings
from mf_triton.errors import UserError
from mf_triton.model.base import M, Model
from mf_triton.model.formats import SIDES
from mf_triton.model.losses import Loss
from mf_triton.model.matrices import Piece
from mf_triton.model.sides import Side, UserPrior
from mf_triton.model.trials import Metrics
from mf_triton.ops.contract import Backend, Shard
from mf_triton.ops.groups import Rows
from mf_triton.ops.optimisers import Optimiser
from mf_triton.ops.streaming import Streamed
from mf_triton.ops.tables import Table
from mf_triton.pieces import Arrays
from mf_triton.settings import Settings
from mf_triton.training.closing import knowing_held_out
from mf_triton.training.exchange import Exchange
from mf_triton.training.schedules import Schedule
from mf_triton.training.shards import TrainingShard
from mf_triton.training.timers import Timer

Record = dict[str, Any]  # one epoch's metrics
Callback = Callable[[Record], object]  # It is called after each epoch.
Progress = Callable[[int, int], None]  # It is called with the users scored so far, and the total.


class Trained(NamedTuple):
    """What the epoch loop leaves. Each side's `biases` is its table's first extra column."""

    users: Side
    items: Side
    loss: Loss
    prior: UserPrior | None


class EpochEvaluator(Protocol):
    """Measures the quality of the tables during a run."""

    measures_objective: bool

    def measure(self) -> dict[str, float | None]:
        """Return the metrics of the tables as they are now."""

    def closing(self) -> dict[str, float | None]:
        """Return the metrics that are measured once, after the last epoch."""


class Kind(ABC, Generic[M]):
    """The parts of training that depend on the kind of model.

    Attributes:
        model: the class of the finished model.
        speed_digits: the decimal places shown for the speed, in millions of updates a second.
        columns: the names of the values that each row trains beside its factors.
        normalised: whether rows are kept at unit length.
    """

    model: ClassVar[type[Model]]
    speed_digits: ClassVar[int]
    columns: ClassVar[tuple[str, ...]]
    normalised: ClassVar[bool]

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @property
    @abstractmethod
    def run_length(self) -> int:
        """Return the most ratings of a user that a kernel trains before it writes their row."""

    @property
    @abstractmethod
    def cpu_bytes_per_rating(self) -> float:
        """Return the peak bytes per rating of the CPU back end's layout."""

    # Before the first epoch

    def with_settings(self, settings: Settings) -> Self:
        return type(self)(settings)

    def assemble(self, ratings: Ratings, valid: Ratings | None) -> Dataset:
        """Return the data set that trains on all these ratings, with any validation part."""
        try:
            return assemble(ratings, valid=valid)
        except RepeatsFound:
            assert ratings.settled
        return assemble(ratings.settled(), valid=valid)

    def training_pairs(self, dataset: Dataset, timer: Timer) -> Dataset:
        """Return the data set whose pairs are trained, which may add rows after the users'."""
        return dataset

    @abstractmethod
    def calibrate(
        self, dataset: Dataset, rows: dict[str, Rows], item_counts: np.ndarray, timer: Timer
    ) -> TrainingShard:
        """Fit the loss to the data, and find whatever else training needs from all of it."""

    @abstractmethod
    def make_backend(self, tables: dict[str, Table], shard: Shard, seed: int) -> Backend:
        """Lay out the ratings for the kernels that the `backend` setting chooses."""

    @abstractmethod
    def make_evaluator(
        self,
        shard: TrainingShard,
        tables: dict[str, Table],
        backend: Backend | Streamed,
        exchange: Exchange,
    ) -> EpochEvaluator:
        """Return the evaluator that measures the tables after each epoch."""

    def make_schedule(self, shard: TrainingShard, ratings: int) -> Schedule:
        """Return the learning-rate schedule. `ratings` is the total over all workers."""
        return Schedule(self.settings.train, warm=bool(self.settings.warm_start))

    @abstractmethod
    def optimiser(self, schedule: Schedule, epoch: int) -> Optimiser:
        """Return the optimiser with an epoch's rates."""

    @abstractmethod
    def warm_rows(self, model: M, dataset: Dataset, loss: Loss, orders: Arrays) -> Iterator[Piece]:
        """Yield an earlier model's rows in batches, as starting values for a run on `dataset`.

        `orders` maps each id's code to its row in the training table, for each side.
        """

    # After the last epoch

    @abstractmethod
    def as_model(self, dataset: Dataset, trained: Trained) -> M:
        """Build a model from the trained rows."""

    @abstractmethod
    def looks_weak(self, model: M, dataset: Dataset, history: list[Record]) -> bool:
        """Return whether the data may have too little signal for the model to beat its baseline."""

    @abstractmethod
    def trusted(self, model: M, dataset: Dataset, probe: M, most: Dataset) -> M:
        """Return the model, shrunk towards its baseline by the amount that is best for `probe`.

        `probe` is the safeguard's second model. It was trained on `most`, which is `dataset` with
        some of its ratings moved to the test part.
        """

    @abstractmethod
    def closing_metrics(
        self, model: M, dataset: Dataset, loss: Loss, progress: Progress
    ) -> Metrics:
        """Return those metrics of the finished model that may differ from its last epoch's."""

    def with_held_out(self, model: M, dataset: Dataset, folder: Path) -> M:
        """Return the model after it was judged, knowing the rows that were held out for that.

        Temporary files go in `folder`.
        """
        return knowing_held_out(model, dataset, self.settings, folder)

    def held_out_rows(self, dataset: Dataset) -> int:
        """Return the most rows that `with_held_out` can add to the model."""
        return sum(map(dataset.new_held_out_ids, SIDES))

    # Updating a model

    def check_update(self, model: M) -> None:
        """Raise if the model cannot be trained further with these settings."""
        if model.k != self.settings.train.factors:
            raise UserError(f"The model has {model.k} factors; to change that, call fit.")

    def epochs_of_update(self, model: M, batch: Ratings) -> int:
        """Return how long to train on a batch, if the user does not say."""
        return self.settings.train.epochs

    @abstractmethod
    def train_on(
        self, model: M, batch: Ratings, callback: Callback | None
    ) -> tuple[M, list[Record]]:
        """Return the model with the rows of a batch's users and items trained further, or added."""

    def afresh(
        self, model: M, batch: Ratings, callback: Callback | None
    ) -> tuple[M, list[Record]] | None:
        """Return a new fit to all that the model knows and the batch, if that is due."""
        return None

    # The words of a run's progress and summary

    @abstractmethod
    def describe_epoch(self, record: Metrics) -> list[str]:
        """Return an epoch's metrics as phrases, to be joined into one line."""

    @abstractmethod
    def describe_accuracy(self, metrics: Metrics) -> str:
        """Return a summary of a finished run's accuracy, compared with its baseline's."""

    def describe_lists(self, metrics: Metrics) -> dict[str, str]:
        """Return any further lines of a finished run's summary, by their labels."""
        return {}

    def describe_loss(self, metrics: Metrics) -> str:
        """Return the text about the loss that follows the method's name in a run's summary."""
        return ""
