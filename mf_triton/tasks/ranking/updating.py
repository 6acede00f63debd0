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
from mf_triton.tasks.fitting import prepared, run
from mf_triton.tasks.ranking.replay import replay
from mf_triton.tasks.training import TaskTraining
from mf_triton.tasks.updating import copy_known_rows, merged_with
from mf_triton.tasks.warm import SQUARES_PER_PAIR
from mf_triton.training.trainer import Record, Trainer

HELD_STILL = 1e20  # an Adagrad accumulator large enough to freeze a row


def with_pairs(
    model: Factors, pairs: Ratings, task: TaskTraining, callback: Callback | None
) -> tuple[Factors, list[Record]]:
    """Train the rows of these pairs' ids, and return the merged model and the history.

    Rows that appear only in the replay are frozen. Afterwards, all the item biases are recomputed
    from the new popularity counts.
    """
    settings = task.settings
    assert model.temperature
    if settings.train.temperature not in (None, model.temperature):
        raise UserError(f"The model's temperature is {model.temperature}; to change it, call fit.")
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
            SQUARES_PER_PAIR * model.counts(side),
        )
        for side, ids in new.ids.items()
    }
    copy_known_rows(trainer, dataset, model, squares)
    trained, history = run(trainer, dataset, callback)
    users, items = _only(trained.users, new.user_ids), _only(trained.items, new.item_ids)
    trained = replace(trained, rated_offsets=new.offsets, rated_items=new.items)
    merged = merged_with(model, replace(trained, users=users, items=items))
    items = replace(
        merged.items, biases=loss.biases(merged.item_counts()) / np.float32(model.trust)
    )
    return replace(merged, items=items), history


def _only(side: Side, ids: pa.Array) -> Side:
    """Return the side with only these ids, in this order. It must have them all."""
    positions = find(ids, side.ids)
    return Side(ids, side.factors.take(positions), side.biases[positions])
