"""The tasks that a model can be trained for: rating prediction, ranking, and the next pick.

Each task holds the behaviour that is particular to it, so no other code needs to test which kind of
model it has. A `Task` works with a finished model, and needs neither PyTorch nor Numba. Its
`TaskTraining` trains one.
"""

from typing import TYPE_CHECKING

from mf_triton.model.factors import Factors
from mf_triton.settings import Settings, TrainSettings
from mf_triton.tasks.next.task import NextTask
from mf_triton.tasks.ranking.task import RankingTask
from mf_triton.tasks.rating.task import RatingTask
from mf_triton.tasks.task import Task

if TYPE_CHECKING:
    from mf_triton.tasks.training import TaskTraining

TASKS = {task.recipe: task for task in (RatingTask(), RankingTask(), NextTask())}


def task_for(train: TrainSettings) -> Task:
    """Return the task that these settings train."""
    return TASKS[train.recipe]


def task_of(model: Factors) -> Task:
    """Return the task that a model was trained for."""
    if model.recency:
        return TASKS["next"]
    return TASKS["ranking" if model.of_events else "default"]


def training_for(settings: Settings) -> "TaskTraining":
    """Return the `TaskTraining` for these settings. This imports PyTorch."""
    return task_for(settings.train).training(settings)
