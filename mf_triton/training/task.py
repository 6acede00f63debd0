"""The interface between the epoch loop and a kind of model. The `tasks` package implements it."""

from abc import ABC, abstractmethod
from typing import ClassVar, Protocol

import numpy as np

from mf_triton.data.dataset import Dataset
from mf_triton.kernels.contract import Backend, Shard
from mf_triton.kernels.streaming import Streamed
from mf_triton.objective.optimisers import Optimiser
from mf_triton.objective.schedules import Schedule
from mf_triton.settings import Settings
from mf_triton.storage.groups import Rows
from mf_triton.storage.tables import Table
from mf_triton.training.exchange import Exchange
from mf_triton.training.timers import Timer


class EpochEvaluator(Protocol):
    """Measures the quality of the tables during a run."""

    measures_objective: bool

    def measure(self) -> dict[str, float | None]:
        """Return the metrics of the tables as they are now."""

    def closing(self) -> dict[str, float | None]:
        """Return the metrics that are measured once, after the last epoch."""


class LoopTask(ABC):
    """The parts of training that depend on the kind of model.

    Attributes:
        columns: the names of the values that each row trains beside its factors.
        normalised: whether rows are kept at unit length.
    """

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

    def training_pairs(self, dataset: Dataset, timer: Timer) -> Dataset:
        """Return the data set whose pairs are trained, which may add rows after the users'."""
        return dataset

    @abstractmethod
    def calibrate(
        self, dataset: Dataset, rows: dict[str, Rows], item_counts: np.ndarray, timer: Timer
    ) -> Shard:
        """Fit the loss to the data, and find whatever else training needs from all of it."""

    @abstractmethod
    def make_backend(self, tables: dict[str, Table], shard: Shard, seed: int) -> Backend:
        """Lay out the ratings for the kernels that the `backend` setting chooses."""

    @abstractmethod
    def make_evaluator(
        self,
        shard: Shard,
        tables: dict[str, Table],
        backend: Backend | Streamed,
        exchange: Exchange,
    ) -> EpochEvaluator:
        """Return the evaluator that measures the tables after each epoch."""

    def make_schedule(self, shard: Shard, ratings: int) -> Schedule:
        """Return the learning-rate schedule. `ratings` is the total over all workers."""
        return Schedule(self.settings.train, warm=bool(self.settings.warm_start))

    @abstractmethod
    def optimiser(self, schedule: Schedule, epoch: int) -> Optimiser:
        """Return the optimiser with an epoch's rates."""
