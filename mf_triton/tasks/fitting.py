"""Training a model from ratings to `Factors`. Importing this module imports PyTorch."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mf_triton.data.dataset import Dataset
from mf_triton.data.describing import describe
from mf_triton.data.ratings import Ratings
from mf_triton.errors import UserError, warn
from mf_triton.kernels.contract import Shard
from mf_triton.methods.definitions import DEFINITIONS
from mf_triton.model.factors import Factors, Side
from mf_triton.model.params import Callback
from mf_triton.pieces import Arrays
from mf_triton.storage.groups import Rows
from mf_triton.storage.matrices import Snapshot
from mf_triton.tasks.cold import with_cold_rows
from mf_triton.tasks.safeguard import needs_checking, safeguarded
from mf_triton.tasks.training import TaskTraining
from mf_triton.training.backends import choose_backend
from mf_triton.training.preparation import prepare
from mf_triton.training.timers import Timer
from mf_triton.training.trainer import Record, Trainer

_IMPORTED_BY = os.getpid()


def fit(
    ratings: Ratings,
    valid: Ratings | None,
    task: TaskTraining,
    callback: Callback | None,
    features: dict[str, Any],
    encoding: str,
) -> tuple[Factors, list[Record]]:
    """Train a model from scratch, and return it with each epoch's metrics.

    `features` maps "user" and "item" to a table, a file or None.
    """
    dataset = task.assemble(ratings, valid)
    describe(dataset, features, encoding)
    for message in dataset.metadata.warnings:
        warn(message)
    shard, timer = prepared(dataset, task)
    model, history = run(Trainer(shard, task, timer), dataset, callback)
    if model.trust < 1:
        warn(task.task.verdict(model.trust))
    return model, history


def prepared(dataset: Dataset, task: TaskTraining) -> tuple[Shard, Timer]:
    """Return the data set as a shard on the chosen device, and a timer for that device."""
    if os.getpid() != _IMPORTED_BY:  # After a fork, PyTorch would wait on threads that are gone.
        torch.set_num_threads(1)
    device = choose_backend(task.settings.backend)[1]
    timer = Timer(device)
    return prepare(dataset, task, device, timer), timer


def run(
    trainer: Trainer[TaskTraining], dataset: Dataset, callback: Callback | None
) -> tuple[Factors, list[Record]]:
    """Train until the epochs end or `callback` returns False. Return the model and history."""
    history = []
    for record in trainer.epochs():
        history.append(record)
        if callback is not None and _says_stop(callback(dict(record))):
            break
    return as_factors(dataset, trainer.result(orders_of(trainer.rows)), trainer), history


def orders_of(sides: dict[str, Rows]) -> Arrays:
    """Return, for each side, an array that maps an id's code to its row in the training table."""
    return {side: rows.of_code.cpu().numpy() for side, rows in sides.items()}


def _says_stop(answer: object) -> bool:
    """Return whether a callback returned False. Other falsy results, such as None, do not stop."""
    return isinstance(answer, bool | np.bool_) and not answer


def as_factors(
    dataset: Dataset,
    trained: dict[str, Snapshot],
    trainer: Trainer[TaskTraining],
    watch: Callback | None = None,
) -> Factors:
    """Build the finished model from `Trainer.result`, whose rows must be in the order of the ids.

    This also applies the safeguard if the data looks weak, and adds the cold-start rows. If the
    safeguard trains a second model, `watch` is called with the metrics of each of its epochs.
    """
    task = trainer.task
    users, items = (
        Side(ids, trained[side].factors, trained[side].columns[:, 0])
        for side, ids in dataset.ids.items()
    )
    model = task.as_model(dataset, users, items, trainer)
    if needs_checking(task, model, dataset, trainer.history):
        model = _safeguarded(model, dataset, trainer, watch)
    first_tier = DEFINITIONS[trainer.settings.method.name].first_tier
    return with_cold_rows(model, dataset.features, trainer.budget.formats[first_tier])


def _safeguarded(
    model: Factors, dataset: Dataset, trainer: Trainer[TaskTraining], watch: Callback | None
) -> Factors:
    """Run the safeguard and return its model. If it fails, warn and return the model unchanged.

    The second model is trained like the first and for as many epochs, but in one process, and
    without any custom policy, memory budget or warm start.
    """
    given = trainer.settings
    train = replace(given.train, epochs=len(trainer.history), safeguard=False)
    method = replace(given.method, policy=None, budget_bytes=None)
    task = trainer.task.with_settings(replace(given, method=method, train=train, warm_start=None))

    def second_model(most: Dataset) -> Factors:
        shard, timer = prepared(most, task)
        return run(Trainer(shard, task, timer), most, watch)[0]

    try:
        with trainer.timer("safeguard"):
            return safeguarded(task, model, dataset, second_model)
    except UserError as error:  # A lack of memory, say, must not lose the finished model.
        warn(
            f"The data looks weak, and the model could not be checked against its baseline. {error}"
        )
        return model
