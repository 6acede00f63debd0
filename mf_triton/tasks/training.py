"""What each kind of model supplies around the epoch loop: to start, to finish and to train on."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

from mf_triton.data.dataset import Dataset
from mf_triton.data.ratings import Ratings
from mf_triton.model.factors import Factors, Side
from mf_triton.model.params import Callback
from mf_triton.objective.losses import Loss
from mf_triton.pieces import Arrays
from mf_triton.settings import Settings
from mf_triton.storage.matrices import Piece
from mf_triton.tasks.task import Metrics, Task
from mf_triton.training.task import LoopTask
from mf_triton.training.trainer import Record, Trainer

Progress = Callable[[int, int], None]  # so many users of so many have their lists


class TaskTraining(LoopTask):
    """
    Attributes:
        task: the same kind of model, as it is used after training.
    """

    task: ClassVar[Task]

    def with_settings(self, settings: Settings) -> Self:
        return type(self)(settings)

    @abstractmethod
    def warm_rows(
        self, model: Factors, dataset: Dataset, loss: Loss, orders: Arrays
    ) -> Iterator[Piece]:
        """Yield an earlier model's rows, to train on all the data again.

        `orders` has the row of each id, by side.
        """

    @abstractmethod
    def as_model(
        self, dataset: Dataset, users: Side, items: Side, trainer: "Trainer[Any]"
    ) -> Factors:
        """Make a model of trained rows, whose `biases` are still the tables' first column."""

    @abstractmethod
    def looks_weak(self, model: Factors, dataset: Dataset, history: list[Record]) -> bool:
        """Tell whether the data may hold too little for the model to beat its baseline."""

    @abstractmethod
    def trusted(self, model: Factors, dataset: Dataset, probe: Factors, most: Dataset) -> Factors:
        """Draw the model towards its baseline by as much as suits `probe`.

        `probe` was trained on `most` of the data set, whose test part has the rest.
        """

    @abstractmethod
    def closing_metrics(
        self, model: Factors, dataset: Dataset, trainer: "Trainer[Any]", progress: Progress
    ) -> Metrics:
        """Measure a finished model, wherever it differs from its last epoch."""

    @abstractmethod
    def train_on(
        self, model: Factors, batch: Ratings, callback: Callback | None
    ) -> tuple[Factors, list[Record]]:
        """Return the model with the rows of a batch's users and items trained further, or added."""
