"""Keeping a model from doing worse than its baseline, where the data has little to learn from.

With k = 128, SGD fits noise as readily as taste. Where the data looks weak, a second model is
trained without a tenth of the ratings, and judged on them. Unless it clearly beats the baseline,
the real model is drawn towards that baseline by as much as would have suited the second.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mf_triton.data.assembly import assemble
from mf_triton.data.dataset import Dataset
from mf_triton.data.ratings import Ratings, select
from mf_triton.model.factors import Factors
from mf_triton.tasks.training import TaskTraining
from mf_triton.training.trainer import Record

FEWEST_RATINGS, HELD_SHARE, MOST_HELD = 200, 0.1, 2**20
FEWEST_EPOCHS = 5  # A shorter run has not had the time to fit noise.


def needs_checking(
    task: TaskTraining, model: Factors, dataset: Dataset, history: list[Record]
) -> bool:
    """Settings that the user has chosen for the same purpose are left to do their work."""
    train = task.settings.train
    if not train.safeguard or train.patience:
        return False
    if len(dataset.values) < FEWEST_RATINGS or len(history) < FEWEST_EPOCHS:
        return False
    return task.looks_weak(model, dataset, history)


def safeguarded(
    task: TaskTraining, model: Factors, dataset: Dataset, train: Callable[[Dataset], Factors]
) -> Factors:
    """Return the model, trusted as far as one that `train` makes from most of the data deserves."""
    ids = dataset.user_ids, dataset.item_ids
    ratings = Ratings(*dataset.triples(), *ids, implicit=task.task.implicit)
    share = min(HELD_SHARE, MOST_HELD / len(ratings))
    held = np.random.default_rng(task.settings.seed).random(len(ratings), np.float32) < share
    most = assemble(ratings, ~held, test=select(ratings, held))
    return task.trusted(model, dataset, train(replace(most, held_out={})), most)
