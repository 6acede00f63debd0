"""From ratings to `Factors`, through the trainer. Importing this imports PyTorch."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from mf_triton.data.dataset import Dataset, Metadata, assemble
from mf_triton.data.ids import alike, find
from mf_triton.data.ratings import Ratings
from mf_triton.errors import warn
from mf_triton.model.factors import Factors, Side
from mf_triton.model.params import Callback
from mf_triton.objective.losses import SquaredLoss
from mf_triton.settings import Settings
from mf_triton.tensor_files import Arrays
from mf_triton.training.backends import choose_backend
from mf_triton.training.preparation import prepare
from mf_triton.training.timers import Timer
from mf_triton.training.trainer import Record, Trainer

MOST_DEVIATION = 2  # of new ratings as trained; past this the usual rate is too high


def fit(
    ratings: Ratings,
    valid: Ratings | None,
    settings: Settings,
    callback: Callback | None,
    start: Factors | None = None,
) -> tuple[Factors, list[Record]]:
    """Train a model, or carry on training `start` with more ratings."""
    device = choose_backend(settings.backend)[1]
    timer, dataset = Timer(device), assemble(ratings, valid=valid)
    for message in dataset.metadata.warnings:
        warn(message)
    shard = prepare(dataset, settings, device, timer)
    if start is not None:
        start = _rescaled(start, dataset) if settings.train.scale == "standard" else start
        shard.loss = _continued(shard.loss, start, dataset.metadata)
    trainer = Trainer(shard, settings, timer)
    if start is not None:
        _copy_known_rows(trainer, dataset, start)
    history = []
    for record in trainer.epochs():
        history.append(record)
        if callback is not None and _says_stop(callback(dict(record))):
            break
    rows = {side: rows.of_code.cpu().numpy() for side, rows in trainer.rows.items()}
    model = as_factors(dataset, trainer.result(), rows, trainer)
    return model if start is None else _merge(start, model), history


def _says_stop(answer: object) -> bool:
    return isinstance(answer, bool | np.bool_) and not answer


def as_factors(dataset: Dataset, trained: Arrays, rows: Arrays, trainer: Trainer) -> Factors:
    """A model from `Trainer.result` and, for each side, the row of each id."""
    k, loss = trainer.settings.train.factors, trainer.loss
    users, items = (
        Side(ids, trained[side][rows[side], :k], trained[side][rows[side], k])
        for side, ids in (("user", dataset.user_ids), ("item", dataset.item_ids))
    )
    scale = loss.offset, loss.unit, loss.mean, loss.low, loss.high
    return Factors(users, items, dataset.offsets, dataset.items, *scale)


def _rescaled(model: Factors, dataset: Dataset) -> Factors:
    """The same model on the new ratings' scale, if they vary far more than its first did."""
    mean, deviation = dataset.metadata.mean, dataset.metadata.deviation
    if deviation < MOST_DEVIATION * model.unit:
        return model
    ratio, shift = deviation / model.unit, (model.offset - mean) / deviation
    users, items = (
        Side(side.ids, side.factors / ratio**0.5, side.biases / ratio + shift / 2)
        for side in (model.users, model.items)
    )
    return replace(model, users=users, items=items, offset=mean, unit=deviation, mean=mean)


def _continued(fresh: SquaredLoss, model: Factors, new: Metadata) -> SquaredLoss:
    """The model's own scale and mean, with a range that covers the new ratings too."""
    low, high = min(fresh.low, model.low), max(fresh.high, model.high)
    rms = float(np.hypot(new.mean - model.offset, new.deviation)) / model.unit
    return SquaredLoss(model.offset, model.unit, model.mean, rms, low, high, model.unit)


def _copy_known_rows(trainer: Trainer, dataset: Dataset, model: Factors) -> None:
    for name, ids, side in (
        ("user", dataset.user_ids, model.users),
        ("item", dataset.item_ids, model.items),
    ):
        table, positions = trainer.tables[name], find(ids, side.ids)
        known = positions >= 0
        rows = trainer.rows[name].of_code[np.flatnonzero(known)]
        learnt = np.column_stack([side.factors[positions[known]], side.biases[positions[known]]])
        values = table.read(rows)
        values[:, : model.k + 1] = values.new_tensor(learnt)
        table.write(rows, values)


def _merge(old: Factors, new: Factors) -> Factors:
    """`old` with the rows of `new` in place of its own, or after them."""
    (users, user_at), (items, item_at) = (
        _merge_side(old.users, new.users),
        _merge_side(old.items, new.items),
    )
    old_users = np.repeat(np.arange(len(old.users.ids)), np.diff(old.rated_offsets))
    new_users = np.repeat(user_at, np.diff(new.rated_offsets))
    width = len(items.ids)
    pairs = np.sort(
        np.concatenate(
            [old_users * width + old.rated_items, new_users * width + item_at[new.rated_items]]
        )
    )
    pairs = pairs[np.diff(pairs, prepend=-1) != 0]
    offsets = np.searchsorted(pairs, np.arange(len(users.ids) + 1) * width)
    return replace(
        new,
        users=users,
        items=items,
        rated_offsets=offsets,
        rated_items=(pairs % width).astype(np.int32),
    )


def _merge_side(old: Side, new: Side) -> tuple[Side, Any]:
    positions = find(new.ids, old.ids).astype(np.int64)
    added = positions < 0
    positions[added] = len(old.ids) + np.arange(added.sum())
    factors, biases = (
        np.concatenate([old.factors, new.factors[added]]),
        np.concatenate([old.biases, new.biases[added]]),
    )
    factors[positions], biases[positions] = new.factors, new.biases
    return Side(pa.concat_arrays(alike(old.ids, new.ids.filter(added))), factors, biases), positions
