"""Training a model on, with more ratings or more pairs."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from mf_triton.data.dataset import Dataset, Metadata, assemble
from mf_triton.data.ids import alike, find
from mf_triton.data.ratings import Ratings
from mf_triton.errors import UserError
from mf_triton.model.factors import Factors, Side, with_rated
from mf_triton.model.fitting import prepared, run
from mf_triton.model.params import Callback
from mf_triton.model.replay import replay
from mf_triton.objective.losses import TILT, RankingLoss, SquaredLoss
from mf_triton.settings import Settings
from mf_triton.storage.matrices import BATCH, Matrix
from mf_triton.storage.tables import SIDES
from mf_triton.training.trainer import Record, Trainer

MOST_DEVIATION = 2  # of new ratings as trained; past this the usual rate is too high
# The model keeps no Adagrad sums. This is about what training leaves in one, for each of its pairs.
SQUARES_PER_PAIR = 4.0
HELD_STILL = 1e20  # as a row's sum


def update(
    model: Factors, ratings: Ratings, settings: Settings, callback: Callback | None
) -> tuple[Factors, list[Record]]:
    """The model with the rows of these ratings' users and items trained on, or added."""
    return (_with_pairs if model.ranks else _with_ratings)(model, ratings, settings, callback)


def _with_ratings(
    model: Factors, ratings: Ratings, settings: Settings, callback: Callback | None
) -> tuple[Factors, list[Record]]:
    dataset = assemble(ratings)
    shard, timer = prepared(dataset, settings)
    assert isinstance(shard.loss, SquaredLoss)
    model = _rescaled(model, dataset) if settings.train.scale == "standard" else model
    shard.loss = _continued(shard.loss, model, dataset.metadata)
    trainer = Trainer(shard, settings, timer)
    _copy_known_rows(trainer, dataset, model, (model.users.biases, model.items.biases))
    trained, history = run(trainer, dataset, callback)
    return _merge(model, trained), history


def _with_pairs(
    model: Factors, pairs: Ratings, settings: Settings, callback: Callback | None
) -> tuple[Factors, list[Record]]:
    assert model.temperature
    if not model.item_counts().all():
        raise UserError(
            "A folded-in model lacks the pairs that its items were trained on. Call partial_fit on "
            "the model that it came from."
        )
    loss, new = RankingLoss.at(model.temperature, settings.train), assemble(pairs)
    replayed, counts, estimates = replay(model, pairs, loss, settings.seed)
    dataset, present = assemble(replayed), estimates > 0
    train = replace(settings.train, temperature=model.temperature, weighting="linear")
    settings = replace(settings, train=train)
    shard, timer = prepared(dataset, settings)
    assert shard.chances is not None
    chances = shard.chances.new_tensor(estimates[present] * counts[present] ** (TILT - 1))
    shard.chances[shard.rows["item"].of_code] = chances
    trainer = Trainer(shard, settings, timer)
    squares = [
        np.where(find(side.ids, fresh) < 0, HELD_STILL, SQUARES_PER_PAIR * own)
        for side, fresh, own in (
            (model.users, new.user_ids, np.diff(model.rated_offsets)),
            (model.items, new.item_ids, model.item_counts()),
        )
    ]
    _copy_known_rows(trainer, dataset, model, squares)
    trained, history = run(trainer, dataset, callback)
    users, items = _only(trained.users, new.user_ids), _only(trained.items, new.item_ids)
    trained = replace(trained, rated_offsets=new.offsets, rated_items=new.items)
    merged = _merge(model, replace(trained, users=users, items=items))
    items = replace(merged.items, biases=loss.biases(merged.item_counts()))
    return replace(merged, items=items), history


def _only(side: Side, ids: pa.Array) -> Side:
    positions = find(ids, side.ids)
    return Side(ids, side.factors.take(positions), side.biases[positions])


def _rescaled(model: Factors, dataset: Dataset) -> Factors:
    """The same model on the new ratings' scale, if they vary far more than its first did."""
    mean, deviation = dataset.metadata.mean, dataset.metadata.deviation
    if deviation < MOST_DEVIATION * model.unit:
        return model
    ratio, shift = deviation / model.unit, (model.offset - mean) / deviation
    users, items = (
        Side(
            side.ids, side.factors.mapped(lambda x: x / ratio**0.5), side.biases / ratio + shift / 2
        )
        for side in (model.users, model.items)
    )
    return replace(model, users=users, items=items, offset=mean, unit=deviation, mean=mean)


def _continued(fresh: SquaredLoss, model: Factors, new: Metadata) -> SquaredLoss:
    """The model's own scale and mean, with a range that covers the new ratings too."""
    low, high = min(fresh.low, model.low), max(fresh.high, model.high)
    rms = float(np.hypot(new.mean - model.offset, new.deviation)) / model.unit
    return SquaredLoss(model.offset, model.unit, model.mean, rms, low, high, model.unit)


def _copy_known_rows(trainer: Trainer, dataset: Dataset, model: Factors, columns: Any) -> None:
    """Start the model's rows from its factors, and from a column for each side of it."""
    sides = (dataset.user_ids, model.users), (dataset.item_ids, model.items)
    for name, (ids, side), column in zip(SIDES, sides, columns, strict=True):
        table, positions = trainer.tables[name], find(ids, side.ids)
        known, size = np.flatnonzero(positions >= 0), BATCH // table.width
        for part in np.split(known, range(size, len(known), size)):
            learnt = np.column_stack([side.factors[positions[part]], column[positions[part]]])
            values = torch.tensor(learnt, dtype=torch.float32, device=table.device)
            table.write(trainer.rows[name].of_code[part], values)


def _merge(old: Factors, new: Factors) -> Factors:
    """`old` with the rows of `new` in place of its own, or after them."""
    (users, user_at), (items, item_at) = (
        _merge_side(old.users, new.users),
        _merge_side(old.items, new.items),
    )
    old_users = np.repeat(np.arange(len(old.users.ids)), np.diff(old.rated_offsets))
    new_users = np.repeat(user_at, np.diff(new.rated_offsets))
    rated = np.append(old_users, new_users), np.append(old.rated_items, item_at[new.rated_items])
    return with_rated(replace(new, users=users, items=items), *rated)


def _merge_side(old: Side, new: Side) -> tuple[Side, Any]:
    positions = find(new.ids, old.ids).astype(np.int64)
    added = positions < 0
    positions[added] = len(old.ids) + np.arange(added.sum())
    sources = np.arange(len(old.ids) + added.sum())
    sources[positions] = len(old.ids) + np.arange(len(new.ids))
    factors = Matrix.joined([old.factors, new.factors]).take(sources)
    biases = np.concatenate([old.biases, new.biases])[sources]
    return Side(pa.concat_arrays(alike(old.ids, new.ids.filter(added))), factors, biases), positions
