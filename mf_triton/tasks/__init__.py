"""The kinds of model. Each owns what is particular to it, so that no other code asks which it has.

A `Task` uses a finished model, and needs neither PyTorch nor Numba. Its `TaskTraining` makes one.
"""

from typing import TYPE_CHECKING

from mf_triton.model.factors import Factors
from mf_triton.settings import Settings, TrainSettings
from mf_triton.tasks.ranking.task import RankingTask
from mf_triton.tasks.rating.task import RatingTask
from mf_triton.tasks.task import Task

if TYPE_CHECKING:
    from mf_triton.tasks.training import TaskTraining

RATING, RANKING = RatingTask(), RankingTask()


def task_for(train: TrainSettings) -> Task:
    """Return the task that these settings train."""
    return RANKING if train.ranks else RATING


def task_of(model: Factors) -> Task:
    """Return the task that a model was trained for."""
    return RATING if model.temperature is None else RANKING


def training_for(settings: Settings) -> "TaskTraining":
    """Return what trains a model with these settings. This imports PyTorch."""
    return task_for(settings.train).training(settings)
