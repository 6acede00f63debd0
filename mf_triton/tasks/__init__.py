"""The two tasks that a model can be trained for: rating prediction and ranking.

Each task holds the behaviour that is particular to it, so no other code needs to test which kind of
model it has. A `Task` works with a finished model, and needs neither PyTorch nor Numba. Its
`TaskTraining` trains one.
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
    """Return the `TaskTraining` for these settings. This imports PyTorch."""
    return task_for(settings.train).training(settings)
