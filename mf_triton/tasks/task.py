"""What each kind of model does once it is trained: read later input, be judged, add users."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from mf_triton.data.ratings import Ratings
from mf_triton.model.factors import Factors
from mf_triton.scoring.lists import Positions
from mf_triton.settings import Settings, TrainSettings

if TYPE_CHECKING:
    from mf_triton.tasks.training import TaskTraining

Metrics = dict[str, Any]
NEXT_TO_NOTHING = 0.1  # of trust


class Task(ABC):
    """
    Attributes:
        recipe: the value of `train=`, or of the estimator's `recipe`, that chooses this task.
        implicit: whether its data is read as events, as opposed to ratings.
        learns_biases: whether biases are trained, as opposed to following from popularity.
        sign: the metric times this is lower for a better model.
        rows, loss, baseline: what messages call its rows of data, its loss and its baseline.
        overlap_effect: what it does to the metrics to judge a model on its own training pairs.
        speed_digits: the decimals of its millions of updates a second.
    """

    recipe: ClassVar[str]
    implicit: ClassVar[bool]
    learns_biases: ClassVar[bool]
    sign: ClassVar[int]
    rows: ClassVar[str]
    loss: ClassVar[str]
    baseline: ClassVar[str]
    overlap_effect: ClassVar[str]
    speed_digits: ClassVar[int]

    @abstractmethod
    def training(self, settings: Settings) -> "TaskTraining":
        """Return what trains such a model."""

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
        """Refuse a batch that would damage the model if it were trained on or folded in."""

    @abstractmethod
    def list_defaults(self, model: Factors, train: TrainSettings) -> tuple[int, float | None]:
        """Return the length of the lists that are judged, and the least relevant rating."""

    @abstractmethod
    def errors(self, model: Factors, users: Positions, items: Positions, values: Any) -> Metrics:
        """Measure any errors of prediction, beside those of the baseline."""

    @abstractmethod
    def score(
        self, model: Factors, given: Ratings, evaluate: Callable[[Ratings], Metrics]
    ) -> float:
        """Return one figure that is higher for a better model, as scikit-learn wants."""

    @abstractmethod
    def solve_users(
        self, model: Factors, offsets: Any, items: Any, values: Any, train: TrainSettings
    ) -> NDArray[np.float32]:
        """Return (users, k + 1) factors and biases, with the model's items held fixed.

        User u has the entries of `items` and `values` from `offsets[u]` to `offsets[u + 1]`.
        """

    @abstractmethod
    def describe_epoch(self, record: Metrics, train: TrainSettings) -> list[str]:
        """Put an epoch's metrics in words, as the parts of one line."""

    @abstractmethod
    def describe_accuracy(self, metrics: Metrics) -> str:
        """Put a finished run's accuracy in words, beside its baseline's."""

    def describe_loss(self, metrics: Metrics, train: TrainSettings) -> str:
        """Return anything that a run's summary adds to the name of its method."""
        return ""

    def verdict(self, trust: float) -> str:
        """Say what it means that the safeguard has lowered a model's trust."""
        if trust < NEXT_TO_NOTHING:
            return f"Nothing was learnt beyond {self.baseline}, so the model goes by that."
        return (
            f"Little was learnt beyond {self.baseline}, so the factors keep {trust:.0%} of their "
            "weight."
        )
