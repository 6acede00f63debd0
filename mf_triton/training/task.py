"""What the epoch loop asks of the kind of model that it trains. `tasks` has the answers."""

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
    """Judges the tables during a run."""

    measures_objective: bool

    def measure(self) -> dict[str, float | None]:
        """Return the metrics of the tables as they are now."""

    def closing(self) -> dict[str, float | None]:
        """Return the metrics that are measured once, after the last epoch."""


class LoopTask(ABC):
    """
    Attributes:
        columns: the names of what each row trains beside its factors.
        normalised: whether rows are kept at unit length.
    """

    columns: ClassVar[tuple[str, ...]]
    normalised: ClassVar[bool]

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @property
    @abstractmethod
    def run_length(self) -> int:
        """The most of one user's ratings that a kernel trains in a row, writing the user once."""

    @property
    @abstractmethod
    def cpu_bytes_per_rating(self) -> float:
        """What the CPU back end's layout takes for each rating, at its peak."""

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
        """Return what judges the tables after each epoch."""

    @abstractmethod
    def make_schedule(self, shard: Shard, ratings: int) -> Schedule:
        """Return the learning rates, for so many ratings among all the workers."""

    @abstractmethod
    def optimiser(self, schedule: Schedule, epoch: int) -> Optimiser:
        """Return the optimiser with an epoch's rates."""
