"""Continuing to train a ranking model on new pairs, mixed with a replay of its earlier ones."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from mf_triton.data.assembly import assemble
from mf_triton.data.ids import find
from mf_triton.data.ratings import Ratings
from mf_triton.errors import UserError
from mf_triton.model.factors import Factors, Side
from mf_triton.model.params import Callback
from mf_triton.objective.losses import TILT, RankingLoss
from mf_triton.pieces import Arrays
from mf_triton.storage.tables import SIDES
from mf_triton.tasks.fitting import prepared, run
from mf_triton.tasks.ranking.replay import all_pairs, replay
from mf_triton.tasks.training import TaskTraining
from mf_triton.tasks.updating import copy_known_rows, merged_with
from mf_triton.tasks.warm import SQUARES_PER_PAIR
from mf_triton.training.trainer import Record, Trainer

HELD_STILL = 1e20  # an Adagrad accumulator large enough to freeze a row


def with_pairs(
    model: Factors, pairs: Ratings, task: TaskTraining, callback: Callback | None
) -> tuple[Factors, list[Record]]:
    """Train the rows of these pairs' ids, and return the merged model and the history.

    Afterwards, all the item biases are recomputed from the new popularity counts.
    """
    assert model.temperature
    new, counts = assemble(pairs), {side: model.counts(side) for side in SIDES}
    sides, history = trained_further(
        model, all_pairs(model, pairs), new.ids, counts, task, callback
    )
    trained = replace(model, users=sides["user"], items=sides["item"])
    merged = merged_with(model, replace(trained, rated_offsets=new.offsets, rated_items=new.items))
    biases = RankingLoss.at(model.temperature, task.settings.train).biases(merged.item_counts())
    items = replace(merged.items, biases=biases / np.float32(model.trust))
    return replace(merged, items=items), history


def trained_further(
    model: Factors,
    pairs: Ratings,
    changed: dict[str, pa.Array],
    earlier_counts: Arrays,
    task: TaskTraining,
    callback: Callback | None,
) -> tuple[dict[str, Side], list[Record]]:
    """Train the rows of each side's `changed` ids on a replay of `pairs`, which are all there are.

    Return those rows and the history. Rows that appear only in the replay are frozen.
    `earlier_counts` has the number of pairs that each of the model's rows was trained on.
    """
    settings = task.settings
    assert model.temperature
    if settings.train.temperature not in (None, model.temperature):
        raise UserError(f"The model's temperature is {model.temperature}; to change it, call fit.")
    loss = RankingLoss.at(model.temperature, settings.train)
    replayed, counts, estimates = replay(pairs, changed, loss, settings.seed)
    dataset, present = assemble(replayed), estimates > 0
    train = replace(settings.train, temperature=model.temperature, weighting="linear")
    settings = replace(settings, train=train)
    task = task.with_settings(settings)
    shard, timer = prepared(dataset, task)
    assert shard.chances is not None
    chances = shard.chances.new_tensor(estimates[present] * counts[present] ** (TILT - 1))
    shard.chances[shard.rows["item"].of_code] = chances
    trainer = Trainer(shard, task, timer)
    squares = {
        side: np.where(
            find(model.side(side).ids, ids) < 0,
            HELD_STILL,
            SQUARES_PER_PAIR * earlier_counts[side],
        )
        for side, ids in changed.items()
    }
    copy_known_rows(trainer, dataset, model, squares)
    trained, history = run(trainer, dataset, callback)
    return {side: _only(trained.side(side), ids) for side, ids in changed.items()}, history


def _only(side: Side, ids: pa.Array) -> Side:
    """Return the side with only these ids, in this order. It must have them all."""
    positions = find(ids, side.ids)
    return Side(ids, side.factors.take(positions), side.biases[positions])
