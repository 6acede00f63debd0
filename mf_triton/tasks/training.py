"""The interface for a task's work around the epoch loop: warm starts, finishing and updates."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

from mf_triton.data.assembly import assemble
from mf_triton.data.dataset import Dataset
from mf_triton.data.ratings import Ratings
from mf_triton.model.factors import Factors, Side
from mf_triton.model.params import Callback
from mf_triton.objective.losses import Loss
from mf_triton.pieces import Arrays
from mf_triton.settings import Settings
from mf_triton.storage.matrices import Piece
from mf_triton.storage.tables import SIDES
from mf_triton.tasks.task import Metrics, Task
from mf_triton.training.task import LoopTask
from mf_triton.training.trainer import Record, Trainer

Progress = Callable[[int, int], None]  # It is called with the users scored so far, and the total.


class TaskTraining(LoopTask):
    """The behaviour that differs between training one kind of model and another.

    Attributes:
        task: the `Task` that works with the model after training.
    """

    task: ClassVar[Task]

    def with_settings(self, settings: Settings) -> Self:
        return type(self)(settings)

    def assemble(self, ratings: Ratings, valid: Ratings | None) -> Dataset:
        """Return the data set that trains on all these ratings, with any validation part."""
        return assemble(ratings, valid=valid)

    def row_counts(self, model: Factors) -> Arrays:
        """Return, for each side, how many pairs each row of its table was trained on."""
        return {side: model.counts(side) for side in SIDES}

    @abstractmethod
    def warm_rows(
        self, model: Factors, dataset: Dataset, loss: Loss, orders: Arrays
    ) -> Iterator[Piece]:
        """Yield an earlier model's rows in batches, as starting values for a run on `dataset`.

        `orders` maps each id's code to its row in the training table, for each side.
        """

    @abstractmethod
    def as_model(
        self, dataset: Dataset, users: Side, items: Side, trainer: "Trainer[Any]"
    ) -> Factors:
        """Build a model from the trained rows.

        On entry, each side's `biases` holds its table's first extra column, whatever that is.
        """

    @abstractmethod
    def looks_weak(self, model: Factors, dataset: Dataset, history: list[Record]) -> bool:
        """Return whether the data may have too little signal for the model to beat its baseline."""

    @abstractmethod
    def trusted(self, model: Factors, dataset: Dataset, probe: Factors, most: Dataset) -> Factors:
        """Return the model, shrunk towards its baseline by the amount that is best for `probe`.

        `probe` is the safeguard's second model. It was trained on `most`, which is `dataset` with
        some of its ratings moved to the test part.
        """

    @abstractmethod
    def closing_metrics(
        self, model: Factors, dataset: Dataset, trainer: "Trainer[Any]", progress: Progress
    ) -> Metrics:
        """Return those metrics of the finished model that may differ from its last epoch's."""

    @abstractmethod
    def train_on(
        self, model: Factors, batch: Ratings, callback: Callback | None
    ) -> tuple[Factors, list[Record]]:
        """Return the model with the rows of a batch's users and items trained further, or added."""
