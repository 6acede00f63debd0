"""Training a model on, with more ratings or more pairs."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from mf_triton.data.assembly import assemble
from mf_triton.data.dataset import Dataset, Metadata
from mf_triton.data.ids import appended, find
from mf_triton.data.ratings import Ratings
from mf_triton.errors import UserError
from mf_triton.model.factors import Factors, Side, with_rated
from mf_triton.model.fitting import orders_of, prepared, run
from mf_triton.model.inputs import refuse_far_ratings
from mf_triton.model.params import Callback
from mf_triton.model.replay import replay
from mf_triton.model.warm import SQUARES_PER_PAIR, known_rows, rescaled
from mf_triton.objective.losses import TILT, RankingLoss, SquaredLoss, unit_length
from mf_triton.settings import Settings
from mf_triton.storage.formats import Format
from mf_triton.storage.matrices import Matrix, Piece, Snapshot
from mf_triton.storage.tables import SIDES
from mf_triton.training.trainer import Record, Trainer

MOST_DEVIATION = 2  # of all the ratings as trained; past this the usual rate is too high
# How much a rating says of its row along an average direction, where it says 1 of the bias.
CURVATURE = 0.5
HELD_STILL = 1e20  # an Adagrad sum that is large enough to freeze a row


def update(
    model: Factors, ratings: Ratings, settings: Settings, callback: Callback | None
) -> tuple[Factors, list[Record]]:
    """The model with the rows of these ratings' users and items trained on, or added."""
    if model.k != settings.train.factors:
        raise UserError(f"The model has {model.k} factors; to change that, call fit.")
    if model.ranks and settings.train.temperature not in (None, model.temperature):
        raise UserError(f"The model's temperature is {model.temperature}; to change it, call fit.")
    stored = {Format(x) for side in SIDES for x in np.unique(model.side(side).factors.formats)}
    refuse_far_ratings(model, ratings)
    settings = replace(settings, train=replace(settings.train, safeguard=False))
    is_fixed = settings.method.budget_bytes or settings.precision == "int8" or Format.INT8 in stored
    if is_fixed:  # A budget is the whole model's, and these are only some of its rows.
        method = replace(settings.method, budget_bytes=None)
        settings = replace(
            settings, method=method, precision=settings.precision.replace("int8", "fp16_sr")
        )
    new, history = (_with_pairs if model.ranks else _with_ratings)(
        model, ratings, settings, callback
    )
    narrowest = min(stored, key=lambda x: x.bits) if is_fixed else None
    users, items = (
        _stored_as(model.side(side), new.side(side), narrowest, model.ranks) for side in SIDES
    )
    return replace(new, users=users, items=items), history


def _stored_as(old: Side, new: Side, narrowest: Format | None, unit: bool) -> Side:
    """No row loses its precision. Given a format for the added rows, none gains any either."""
    formats, known = new.factors.formats.copy(), slice(len(old.ids))
    if narrowest is None:
        formats[known][old.factors.formats == Format.FP32] = Format.FP32
    else:
        formats[:], formats[known] = narrowest, old.factors.formats
    changed, sources = np.flatnonzero(formats != new.factors.formats), np.arange(len(formats))
    if not len(changed):
        return new
    rows = (
        new.factors.take(changed).mapped(to=formats[changed]).mapped(unit_length if unit else None)
    )
    sources[changed] = len(formats) + np.arange(len(changed))
    return Side(new.ids, Matrix.joined([new.factors, rows]).take(sources), new.biases)


def _with_ratings(
    model: Factors, ratings: Ratings, settings: Settings, callback: Callback | None
) -> tuple[Factors, list[Record]]:
    dataset = assemble(ratings)
    # The prior needs all the pairs, and the balance is for rows that start from nothing.
    schedule = settings.train.schedule.replace("balanced", "decay")
    settings = replace(settings, train=replace(settings.train, prior=0.0, schedule=schedule))
    shard, timer = prepared(dataset, settings)
    assert isinstance(shard.loss, SquaredLoss)
    model = _rescaled(model, dataset) if settings.train.scale == "standard" else model
    shard.loss = _continued(shard.loss, model, dataset.metadata)
    trainer = Trainer(shard, settings, timer)
    _copy_known_rows(trainer, dataset, model, {side: model.side(side).biases for side in SIDES})
    anchors = [_Anchor(trainer, dataset, model, side) for side in SIDES]

    def after_epoch(record: Record) -> object:
        for anchor in anchors:
            anchor.pull(record["lr"])
        return callback and callback(record)

    trained, history = run(trainer, dataset, after_epoch)
    return _merge(model, trained), history


class _Anchor:
    """Stands in for the ratings that rows had before, by pulling them back after each epoch.

    An epoch of n new ratings takes a row f = 1 - exp(-lr n) of the way to what they alone say.
    Keeping 1 / (1 + f m / n) of its change, it settles at n / (n + m) of the way, where m is its
    number of earlier ratings.
    """

    def __init__(self, trainer: Trainer, dataset: Dataset, model: Factors, side: str) -> None:
        self._table, rows = trainer.tables[side], trainer.rows[side]
        self._start, self._new = (
            self._table.subset(torch.arange(len(self._table), device=self._table.device)),
            rows.counts.float(),
        )
        earlier = np.append(model.counts(side), 0)[find(dataset.ids[side], model.side(side).ids)]
        self._earlier = torch.empty_like(self._new)
        self._earlier[rows.of_code] = self._new.new_tensor(earlier)

    def pull(self, lr: float) -> None:
        table = self._table
        paces = self._new.new_tensor([CURVATURE] * table.factors + [1]) * lr
        for rows in table.batches():
            new, earlier = self._new[rows, None], self._earlier[rows, None]
            kept = 1 / (1 - torch.expm1(-paces * new) * earlier / new)
            table.write(rows, torch.lerp(self._start.read(rows), table.read(rows), kept))


def _with_pairs(
    model: Factors, pairs: Ratings, settings: Settings, callback: Callback | None
) -> tuple[Factors, list[Record]]:
    assert model.temperature
    if model.folded:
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
    squares = {
        side: np.where(
            find(model.side(side).ids, ids) < 0,
            HELD_STILL,
            SQUARES_PER_PAIR * model.counts(side),
        )
        for side, ids in new.ids.items()
    }
    _copy_known_rows(trainer, dataset, model, squares)
    trained, history = run(trainer, dataset, callback)
    users, items = _only(trained.users, new.user_ids), _only(trained.items, new.item_ids)
    trained = replace(trained, rated_offsets=new.offsets, rated_items=new.items)
    merged = _merge(model, replace(trained, users=users, items=items))
    items = replace(
        merged.items, biases=loss.biases(merged.item_counts()) / np.float32(model.trust)
    )
    return replace(merged, items=items), history


def _only(side: Side, ids: pa.Array) -> Side:
    positions = find(ids, side.ids)
    return Side(ids, side.factors.take(positions), side.biases[positions])


def _rescaled(model: Factors, dataset: Dataset) -> Factors:
    """The same model on the scale of all its ratings, if they now vary far more than at first."""
    new, share = (
        dataset.metadata,
        len(dataset.values) / (len(dataset.values) + len(model.rated_items)),
    )
    before = model.unit if model.low != model.high else 0.0  # Equal ratings were given a unit of 1.
    mean = model.mean + share * (new.mean - model.mean)
    variance = (1 - share) * (before**2 + share * (new.mean - model.mean) ** 2)
    deviation = (variance + share * new.deviation**2) ** 0.5
    if deviation < MOST_DEVIATION * model.unit:
        return model
    users, items = (rescaled(model.side(side), model, mean, deviation) for side in SIDES)
    shrink = (model.unit / deviation) ** 0.5
    prior = model.prior and replace(model.prior, weights=model.prior.weights * shrink)
    by_column = np.append(np.full(model.k, shrink), shrink**2).astype(np.float32)
    regressions = {
        side: replace(x, weights=x.weights * by_column)
        for side, x in (model.feature_models or {}).items()
    }
    model = replace(model, users=users, items=items, prior=prior, feature_models=regressions)
    return replace(model, offset=mean, unit=deviation, mean=mean)


def _continued(fresh: SquaredLoss, model: Factors, new: Metadata) -> SquaredLoss:
    """The model's own scale and mean, with a range that covers the new ratings too."""
    low, high = min(fresh.low, model.low), max(fresh.high, model.high)
    rms = float(np.hypot(new.mean - model.offset, new.deviation)) / model.unit
    largest = max(new.high - model.offset, model.offset - new.low) / model.unit
    return SquaredLoss(
        model.offset, model.unit, model.mean, rms, low, high, model.unit, largest=largest
    )


def _copy_known_rows(trainer: Trainer, dataset: Dataset, model: Factors, columns: Any) -> None:
    """Start the model's rows from its factors, and from a column for each side of it."""
    trainer.start_from(
        Piece(side, rows, Snapshot(known.factors, known.biases[:, None]))
        for side, order in orders_of(trainer.rows).items()
        for _, rows, known in known_rows(model.side(side), dataset.ids[side], order, columns[side])
    )


def _merge(old: Factors, new: Factors) -> Factors:
    """`old` with the rows of `new` in place of its own, or after them."""
    (users, user_at), (items, item_at) = (
        _merge_side(old.users, new.users),
        _merge_side(old.items, new.items),
    )
    old_users = np.repeat(np.arange(len(old.users.ids)), np.diff(old.rated_offsets))
    new_users = np.repeat(user_at, np.diff(new.rated_offsets))
    rated = np.append(old_users, new_users), np.append(old.rated_items, item_at[new.rated_items])
    return with_rated(replace(old, users=users, items=items, low=new.low, high=new.high), *rated)


def _merge_side(old: Side, new: Side) -> tuple[Side, Any]:
    positions = find(new.ids, old.ids).astype(np.int64)
    added = positions < 0
    positions[added] = len(old.ids) + np.arange(added.sum())
    sources = np.arange(len(old.ids) + added.sum())
    sources[positions] = len(old.ids) + np.arange(len(new.ids))
    factors = Matrix.joined([old.factors, new.factors]).take(sources)
    biases = np.concatenate([old.biases, new.biases])[sources]
    return Side(appended(old.ids, new.ids.filter(added)), factors, biases), positions
