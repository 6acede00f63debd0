"""Continuing to train a rating model on more ratings, without losing what its rows had learnt."""

from dataclasses import replace

import numpy as np
import torch

from mf_triton.data.assembly import assemble
from mf_triton.data.dataset import Dataset, Metadata
from mf_triton.data.ratings import Ratings
from mf_triton.model.formats import SIDES
from mf_triton.model.ids import find
from mf_triton.model.losses import SquaredLoss
from mf_triton.model.rating import RatingModel
from mf_triton.ops.changes import Term, add
from mf_triton.ops.tables import BIAS, Packed
from mf_triton.training.fitting import prepared, run
from mf_triton.training.kind import Callback, Kind, Record
from mf_triton.training.trainer import Trainer
from mf_triton.training.updating import copy_known_rows, merged_with
from mf_triton.training.warm import rescaled

# If the standard deviation of all ratings reaches this on the training scale, the usual learning
# rate is too high, so the model is rescaled.
MOST_DEVIATION = 2
# The curvature of one rating's loss along an average direction of the factors. The bias's is 1.
CURVATURE = 0.5


def with_ratings(
    model: RatingModel, ratings: Ratings, kind: Kind, callback: Callback | None
) -> tuple[RatingModel, list[Record]]:
    """Train the rows of these ratings' ids, and return the merged model and the history."""
    settings = kind.settings
    dataset = assemble(ratings)
    # The prior needs all the pairs, and the balanced schedule is meant for untrained rows.
    schedule = settings.train.schedule.replace("balanced", "decay")
    settings = replace(settings, train=replace(settings.train, prior=0.0, schedule=schedule))
    kind = kind.with_settings(settings)
    shard, timer = prepared(dataset, kind)
    assert isinstance(shard.loss, SquaredLoss)
    model = _rescaled(model, dataset) if settings.train.scale == "standard" else model
    shard.loss = _continued(shard.loss, model, dataset.metadata)
    trainer = Trainer(shard, kind, timer)
    copy_known_rows(trainer, dataset, model, {side: model.side(side).biases for side in SIDES})
    anchors = [_Anchor(trainer, dataset, model, side) for side in SIDES]

    def after_epoch(record: Record) -> object:
        for anchor in anchors:
            anchor.pull(record["lr"])
        return callback and callback(record)

    trained, history = run(trainer, dataset, after_epoch)
    return replace(merged_with(model, trained), low=shard.loss.low, high=shard.loss.high), history


class _Anchor:
    """Stands in for one side's earlier ratings, by pulling its rows back after each epoch.

    An epoch of n new ratings moves a row f = 1 - exp(-lr n) of the way to the best fit to them
    alone. If the row keeps 1 / (1 + f m / n) of its change, where m is its number of earlier
    ratings, it settles at n / (n + m) of the way.
    """

    def __init__(self, trainer: Trainer, dataset: Dataset, model: RatingModel, side: str) -> None:
        table, rows = trainer.tables[side], trainer.rows[side]
        self._table, self._new = table, rows.counts.float()
        self._rows = torch.arange(len(table), device=table.device)
        factors = table.pools[-1].new_zeros(len(table), table.width)
        for batch in table.batches():
            factors[batch, : table.factors] = table.read(batch)[:, : table.factors]
        narrow = [pool[:0] for pool in table.pools[:-1]]
        self._start = Packed([*narrow, factors], [table.columns[BIAS].clone()])
        self._random = torch.Generator(table.device).manual_seed(trainer.settings.seed)
        earlier = np.append(model.counts(side), 0)[find(dataset.ids[side], model.side(side).ids)]
        self._earlier = torch.empty_like(self._new)
        self._earlier[rows.of_code] = self._new.new_tensor(earlier)

    def pull(self, lr: float) -> None:
        """Move each row part of the way back to its start, after an epoch at this learning rate."""
        biases = self._table.columns[BIAS]
        pulled = torch.lerp(biases, self._start.columns[0], self._undone(lr))
        start = Term(self._rows, self._start, self._undone(CURVATURE * lr))
        add(self._table, [start], self._random, moved=True)
        biases.copy_(pulled)

    def _undone(self, pace: float) -> torch.Tensor:
        """Return the share of its change that each row gives up."""
        return 1 - 1 / (1 - torch.expm1(-pace * self._new) * self._earlier / self._new)


def _rescaled(model: RatingModel, dataset: Dataset) -> RatingModel:
    """Return the model restandardised over its old and new ratings, if their spread has grown.

    The model is returned unchanged unless their standard deviation reaches `MOST_DEVIATION` times
    its unit.
    """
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
        side: replace(x, weights=x.weights * by_column) for side, x in model.feature_models.items()
    }
    model = replace(model, users=users, items=items, prior=prior, feature_models=regressions)
    return replace(model, offset=mean, unit=deviation, mean=mean)


def _continued(fresh: SquaredLoss, model: RatingModel, new: Metadata) -> SquaredLoss:
    """Return a loss with the model's scale and mean, and a range that covers the new ratings."""
    low, high = min(fresh.low, model.low), max(fresh.high, model.high)
    rms = float(np.hypot(new.mean - model.offset, new.deviation)) / model.unit
    largest = max(new.high - model.offset, model.offset - new.low) / model.unit
    return SquaredLoss(
        model.offset, model.unit, model.mean, rms, low, high, model.unit, largest=largest
    )
