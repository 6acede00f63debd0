"""Training a model from ratings to a `Model`. Importing this module imports PyTorch."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mf_triton.data.dataset import Dataset
from mf_triton.data.describing import describe
from mf_triton.data.ratings import Ratings
from mf_triton.errors import UserError, warn
from mf_triton.model.base import Model
from mf_triton.model.matrices import Snapshot
from mf_triton.model.sides import Side, UserPrior
from mf_triton.ops.groups import Rows
from mf_triton.pieces import Arrays
from mf_triton.training.backends import choose_backend
from mf_triton.training.cold import with_cold_rows
from mf_triton.training.kind import Callback, Kind, Record, Trained
from mf_triton.training.methods.definitions import DEFINITIONS
from mf_triton.training.preparation import prepare
from mf_triton.training.safeguard import needs_checking, safeguarded
from mf_triton.training.shards import TrainingShard
from mf_triton.training.timers import Timer
from mf_triton.training.trainer import Trainer

_IMPORTED_BY = os.getpid()


def fit(
    ratings: Ratings,
    valid: Ratings | None,
    kind: Kind,
    callback: Callback | None,
    features: dict[str, Any],
    encoding: str,
) -> tuple[Model, list[Record]]:
    """Train a model from scratch, and return it with each epoch's metrics.

    `features` maps "user" and "item" to a table, a file or None.
    """
    dataset = kind.assemble(ratings, valid)
    describe(dataset, features, encoding)
    for message in dataset.metadata.warnings:
        warn(message)
    shard, timer = prepared(dataset, kind)
    model, history = run(Trainer(shard, kind, timer), dataset, callback)
    if model.trust < 1:
        warn(model.verdict(model.trust))
    return model, history


def prepared(dataset: Dataset, kind: Kind) -> tuple[TrainingShard, Timer]:
    """Return the data set as a shard on the chosen device, and a timer for that device."""
    if os.getpid() != _IMPORTED_BY:  # After a fork, PyTorch would wait on threads that are gone.
        torch.set_num_threads(1)
    device = choose_backend(kind.settings.backend)[1]
    timer = Timer(device)
    return prepare(dataset, kind, device, timer), timer


def run(
    trainer: Trainer, dataset: Dataset, callback: Callback | None
) -> tuple[Model, list[Record]]:
    """Train until the epochs end or `callback` returns False. Return the model and history."""
    history = []
    for record in trainer.epochs():
        history.append(record)
        if callback is not None and _says_stop(callback(dict(record))):
            break
    return finished_model(dataset, trainer.result(orders_of(trainer.rows)), trainer), history


def orders_of(sides: dict[str, Rows]) -> Arrays:
    """Return, for each side, an array that maps an id's code to its row in the training table."""
    return {side: rows.of_code.cpu().numpy() for side, rows in sides.items()}


def _says_stop(answer: object) -> bool:
    """Return whether a callback returned False. Other falsy results, such as None, do not stop."""
    return isinstance(answer, bool | np.bool_) and not answer


def finished_model(
    dataset: Dataset,
    trained: dict[str, Snapshot],
    trainer: Trainer,
    watch: Callback | None = None,
) -> Model:
    """Build the finished model from `Trainer.result`, whose rows must be in the order of the ids.

    This also applies the safeguard if the data looks weak, and adds the cold-start rows. If the
    safeguard trains a second model, `watch` is called with the metrics of each of its epochs.
    """
    kind = trainer.kind
    users, items = (
        Side(ids, trained[side].factors, trained[side].columns[:, 0])
        for side, ids in dataset.ids.items()
    )
    model = kind.as_model(dataset, Trained(users, items, trainer.loss, _user_prior(trainer)))
    if needs_checking(kind, model, dataset, trainer.history):
        model = _safeguarded(model, dataset, trainer, watch)
    format = DEFINITIONS[kind.settings.method.name].first_format(kind.settings.precision)
    return with_cold_rows(model, dataset.features, format)


def _safeguarded(model: Model, dataset: Dataset, trainer: Trainer, watch: Callback | None) -> Model:
    """Run the safeguard and return its model. If it fails, warn and return the model unchanged.

    The second model is trained like the first and for as many epochs, but in one process, and
    without any custom policy, memory budget or warm start.
    """
    given = trainer.settings
    train = replace(given.train, epochs=len(trainer.history), safeguard=False)
    method = replace(given.method, policy=None, budget_bytes=None)
    kind = trainer.kind.with_settings(replace(given, method=method, train=train, warm_start=None))

    def second_model(most: Dataset) -> Model:
        shard, timer = prepared(most, kind)
        return run(Trainer(shard, kind, timer), most, watch)[0]

    try:
        with trainer.timer("safeguard"):
            return safeguarded(kind, model, dataset, second_model)
    except UserError as error:  # A lack of memory, say, must not lose the finished model.
        warn(
            f"The data looks weak, and the model could not be checked against its baseline. {error}"
        )
        return model


def _user_prior(trainer: Trainer) -> UserPrior | None:
    """Return the part of the users' prior that fold-in needs, or None if there is none."""
    if trainer.basis is None or not (prior := trainer.priors["user"]).rank:
        return None
    weights = prior.weights[: prior.rank, : trainer.settings.train.factors]
    return UserPrior(trainer.basis, weights.cpu().numpy().copy())
