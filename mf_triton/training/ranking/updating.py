"""Continuing to train a ranking model on new pairs, mixed with a replay of its earlier ones."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from mf_triton.data.assembly import assemble
from mf_triton.data.ratings import Ratings
from mf_triton.errors import UserError
from mf_triton.model.formats import SIDES
from mf_triton.model.ids import find
from mf_triton.model.losses import TILT, RankingLoss
from mf_triton.model.ranking import RankingModel
from mf_triton.model.sides import Side
from mf_triton.pieces import Arrays
from mf_triton.training.fitting import prepared, run
from mf_triton.training.kind import Callback, Kind, Record
from mf_triton.training.ranking.replay import Replay, all_pairs, replay
from mf_triton.training.trainer import Trainer
from mf_triton.training.updating import copy_known_rows, merged_with
from mf_triton.training.warm import SQUARES_PER_PAIR

HELD_STILL = 1e20  # an Adagrad accumulator large enough to freeze a row
# The smaller a batch is beside the model, the shorter a known row's steps, or the row would fit
# the small replay alone. It steps as if it had up to this many times its pairs.
MOST_STEADIED = 100


def with_pairs(
    model: RankingModel, pairs: Ratings, kind: Kind, callback: Callback | None
) -> tuple[RankingModel, list[Record]]:
    """Train the rows of these pairs' ids, and return the merged model and the history.

    Afterwards, all the item biases are recomputed from the new popularity counts.
    """
    new = assemble(pairs)
    steadied = np.clip(len(model.rated_items) / len(pairs), 1, MOST_STEADIED)
    counts = {side: steadied * model.counts(side) for side in SIDES}
    loss = RankingLoss.at(model.temperature, kind.settings.train)
    replayed = replay(all_pairs(model, pairs), new.ids["user"], loss, kind.settings.seed)
    sides, history = trained_further(model, replayed, new.ids, counts, kind, callback)
    trained = replace(model, users=sides["user"], items=sides["item"])
    merged = merged_with(model, replace(trained, rated_offsets=new.offsets, rated_items=new.items))
    biases = loss.biases(merged.item_counts())
    items = replace(merged.items, biases=biases / np.float32(model.trust))
    return replace(merged, items=items), history


def trained_further(
    model: RankingModel,
    pairs: Replay,
    changed: dict[str, pa.Array],
    earlier_counts: Arrays,
    kind: Kind,
    callback: Callback | None,
) -> tuple[dict[str, Side], list[Record]]:
    """Train the rows of each side's `changed` ids on the new and the replayed `pairs`.

    Return those rows and the history. Rows that appear only in the replay are frozen.
    `earlier_counts` has the number of pairs that each of the model's rows was trained on.
    """
    settings = kind.settings
    if settings.train.temperature not in (None, model.temperature):
        raise UserError(f"The model's temperature is {model.temperature}; to change it, call fit.")
    replayed, counts, in_replay = pairs
    dataset, present = assemble(replayed), in_replay > 0
    train = replace(settings.train, temperature=model.temperature, weighting="linear")
    settings = replace(settings, train=train)
    kind = kind.with_settings(settings)
    shard, timer = prepared(dataset, kind)
    assert shard.chances is not None
    chances = shard.chances.new_tensor(in_replay[present] * counts[present] ** (TILT - 1))
    shard.chances[shard.rows["item"].of_code] = chances
    trainer = Trainer(shard, kind, timer)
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
    sides = {side: trained.side(side) for side in SIDES}
    return {side: x.take(find(changed[side], x.ids)) for side, x in sides.items()}, history
