"""The interface for using a trained model: reading new data, evaluating, and folding in users."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from mf_triton.data.ratings import Ratings
from mf_triton.data.timelines import Timelines
from mf_triton.model.factors import Factors
from mf_triton.model.metrics import Trial
from mf_triton.scoring.lists import Positions
from mf_triton.settings import Settings, TrainSettings

if TYPE_CHECKING:
    from mf_triton.tasks.training import TaskTraining

Metrics = dict[str, Any]
NEXT_TO_NOTHING = 0.1  # Below this trust, the user is told that nothing was learnt.


class Task(ABC):
    """The behaviour that differs between the kinds of trained model.

    Attributes:
        recipe: the value of `train=`, or of the estimator's `recipe`, that chooses this task.
        implicit: whether the data is read as events, as opposed to ratings.
        ordered: whether the order of events is modelled. Every user of held-out data then counts,
            whether the model knows them or not.
        learns_biases: whether biases are trained, as opposed to derived from popularity.
        sign: 1 if a lower metric is better, and -1 if a higher one is.
        rows, loss, baseline: the words that messages use for the data's rows, the loss and the
            baseline.
        overlap_effect: the words for what evaluating on training pairs does to the metrics.
        speed_digits: the decimal places shown for the speed, in millions of updates a second.
    """

    recipe: ClassVar[str]
    implicit: ClassVar[bool]
    ordered: ClassVar[bool] = False
    learns_biases: ClassVar[bool]
    sign: ClassVar[int]
    rows: ClassVar[str]
    loss: ClassVar[str]
    baseline: ClassVar[str]
    overlap_effect: ClassVar[str]
    speed_digits: ClassVar[int]

    @abstractmethod
    def training(self, settings: Settings) -> "TaskTraining":
        """Return the `TaskTraining` that trains this kind of model."""

    @abstractmethod
    def read_later(self, model: Factors, *given: Any, **options: Any) -> Ratings:
        """Read data for a fitted model, in any form that `as_ratings` takes."""

    @abstractmethod
    def read_judged(
        self, model: Factors, *given: Any, relevant_from: float | None, **options: Any
    ) -> Ratings:
        """Read the data that a model is evaluated on."""

    @abstractmethod
    def check_batch(self, model: Factors, batch: Ratings) -> None:
        """Raise if training on this batch, or folding it in, would damage the model."""

    @abstractmethod
    def default_length(self, settings: Callable[[], Settings]) -> int:
        """Return the length of the lists that `evaluate` makes, reading settings only if needed."""

    @abstractmethod
    def lowest_relevant(self, model: Factors) -> float | None:
        """Return the rating from which `evaluate` counts a pair as relevant; None means any."""

    @abstractmethod
    def prediction_errors(
        self, model: Factors, users: Positions, items: Positions, values: Any
    ) -> Metrics:
        """Return the prediction errors of the model and its baseline, if the task has any.

        `users`, `items` and the ratings in `values` are parallel arrays.
        """

    @abstractmethod
    def score(
        self, model: Factors, given: Ratings, evaluate: Callable[[Ratings], Metrics]
    ) -> float:
        """Return one score that is higher for a better model, as scikit-learn expects."""

    @abstractmethod
    def solve_users(
        self, model: Factors, offsets: Any, items: Any, values: Any, train: TrainSettings
    ) -> NDArray[np.float32]:
        """Return (users, k + 1) factors and biases, solved with the model's items held fixed.

        The arrays are a CSR matrix: user u has the item positions in `items`, and the ratings or
        counts in `values`, from `offsets[u]` to `offsets[u + 1]`.
        """

    @abstractmethod
    def describe_epoch(self, record: Metrics, train: TrainSettings) -> list[str]:
        """Return an epoch's metrics as phrases, to be joined into one line."""

    @abstractmethod
    def describe_accuracy(self, metrics: Metrics) -> str:
        """Return a summary of a finished run's accuracy, compared with its baseline's."""

    def other_baselines(self, model: Factors, trial: Trial, n: int) -> Metrics:
        """Return the metrics of any baselines for lists beside the most popular items."""
        return {}

    def with_folded_events(self, model: Factors, folded: Factors, events: Timelines) -> Factors:
        """Return `folded`, with whatever it must keep of the events that it was solved from."""
        return folded

    def describe_lists(self, metrics: Metrics) -> dict[str, str]:
        """Return any further lines of a finished run's summary, by their labels."""
        return {}

    def describe_loss(self, metrics: Metrics, train: TrainSettings) -> str:
        """Return the text about the loss that follows the method's name in a run's summary."""
        return ""

    def verdict(self, trust: float) -> str:
        """Return the warning for a model whose trust the safeguard has lowered."""
        if trust < NEXT_TO_NOTHING:
            return f"Nothing was learnt beyond {self.baseline}, so the model goes by that."
        return (
            f"Little was learnt beyond {self.baseline}, so the factors keep {trust:.0%} of their "
            "weight."
        )
