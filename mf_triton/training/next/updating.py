"""Continuing to train a next-pick model on new events.

An update costs in proportion to its batch, and leaves the weights as they were fitted. Once the log
has doubled since then, the model is fitted afresh, which over time costs about two fits in all.
"""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa
from scipy import sparse

from mf_triton.data.ratings import Ratings, without_unused_ids
from mf_triton.model.ids import find
from mf_triton.model.losses import RankingLoss
from mf_triton.model.matrices import Matrix
from mf_triton.model.next import NextModel
from mf_triton.model.recency import Demand, Recency
from mf_triton.model.sides import Side
from mf_triton.model.timelines import Timelines
from mf_triton.pieces import Arrays
from mf_triton.settings import Settings
from mf_triton.training.cold import with_carried_features
from mf_triton.training.fitting import fit
from mf_triton.training.kind import Callback, Kind, Record
from mf_triton.training.next.pairs import CONTEXT_PAIRS, pairs_of
from mf_triton.training.ranking.replay import Replay, codes_among
from mf_triton.training.ranking.updating import trained_further
from mf_triton.training.updating import merge_side

# An update also trains on this many earlier events for each new one, and on no fewer in all.
REPLAYED_PER_FRESH, FEWEST_REPLAYED = 2, 2048


def context_side(model: NextModel) -> Side:
    """Return a model's context rows, under the ids of their items."""
    followed = _followed(model.recency)
    biases = np.zeros(len(followed), np.float32)
    return Side(model.items.ids.take(followed), model.recency.contexts, biases)


def earlier_pairs(model: NextModel) -> Arrays:
    """Estimate how many pairs each "user", "item" and "context" row of a model was trained on."""
    items = model.counts("item")
    return {
        "user": model.counts("user"),
        "item": (1 + CONTEXT_PAIRS) * items,
        "context": CONTEXT_PAIRS * items[_followed(model.recency)],
    }


def _followed(recency: Recency) -> np.ndarray:
    """Return the item of each context row."""
    items = np.flatnonzero(recency.context_rows >= 0)
    return items[np.argsort(recency.context_rows[items])]


class Grown(NamedTuple):
    """A model's log with the events of a batch that it lacked. Known ids keep their positions."""

    events: Timelines
    fresh: np.ndarray  # the positions of those events
    user_ids: pa.Array
    item_ids: pa.Array

    @classmethod
    def of(cls, model: NextModel, batch: Ratings) -> "Grown":
        old, batch = model.recency.timelines, without_unused_ids(batch)
        users, user_ids = codes_among(model.users.ids, batch.user_ids)
        items, item_ids = codes_among(model.items.ids, batch.item_ids)
        users, items, counts = users[batch.users], items[batch.items], batch.values
        times, is_new = None, np.ones(len(batch), bool)
        if old.times is not None:
            later = _just_after(old.times, len(batch)) if batch.times is None else batch.times
            is_new = ~old.holds(users, items, later, counts)
            times = np.append(old.times, later[is_new])
        owners = np.append(old.owners(), users[is_new])
        order = np.lexsort([owners] if times is None else [times, owners])
        events = Timelines(
            np.searchsorted(owners[order], np.arange(len(user_ids) + 1)),
            np.append(old.items, items[is_new])[order],
            np.append(old.counts, counts[is_new])[order],
            None if times is None else times[order],
        )
        return cls(events, np.flatnonzero(order >= len(old.items)), user_ids, item_ids)


def _just_after(times: np.ndarray, count: int) -> np.ndarray:
    """Return times for events that have none: one after another, right after the log's end.

    A time that is further past the bulk of the log than that is long is a stray, and not its end.
    """
    first, last = np.quantile(times, [0.01, 0.99], method="lower")
    end = times.max(where=times <= last + (last - first), initial=last)
    return end + 2 * np.spacing(max(abs(end), 1)) * np.arange(1, count + 1)


def refitted_if_doubled(
    model: NextModel, batch: Ratings, kind: Kind, callback: Callback | None
) -> tuple[NextModel, list[Record]] | None:
    """Return a new fit to the model's log and the batch, if that is twice the log of its last."""
    if len(model.recency.timelines.items) + len(batch) < 2 * model.recency.fitted_events:
        return None
    events, fresh, user_ids, item_ids = Grown.of(model, batch)
    if not len(fresh) or len(events.items) < 2 * model.recency.fitted_events:
        return None
    ids = user_ids, item_ids
    log = Ratings(events.owners(), events.items, events.counts, *ids, events.times, implicit=True)
    log = replace(without_unused_ids(log), definition=model.definition)
    new, history = fit(log, None, kind, callback, {}, "utf-8")
    return with_carried_features(cast(NextModel, new), model), history


def with_events(
    model: NextModel, batch: Ratings, kind: Kind, callback: Callback | None
) -> tuple[NextModel, list[Record]]:
    """Add the events to the timelines, and train the rows that they give new pairs.

    `kind` trains a ranking model. It is given one whose ids are rows of `training_pairs`.
    """
    recency, (events, fresh, user_ids, item_ids) = model.recency, Grown.of(model, batch)
    if not len(fresh):
        return model, []
    demand = Demand.of(events, len(item_ids))
    pairs, changed = _replay(events, fresh, len(item_ids), kind.settings)
    rows, columns = pairs.ratings.user_ids, pairs.ratings.item_ids
    known = np.append(np.arange(len(model.users.ids)), len(user_ids) + _followed(recency))
    factors = Matrix.joined([model.users.factors, recency.contexts])
    before = replace(
        model,
        users=Side(rows.take(known), factors, np.zeros(len(known), np.float32)),
        items=replace(model.items, ids=columns[: len(model.items.ids)]),
    )
    counts = earlier_pairs(model)
    counts["user"] = np.append(counts["user"], counts["context"])
    trained, history = trained_further(before, pairs, changed, counts, kind, callback)

    both = merge_side(before.users, trained["user"])[0]
    item_side = merge_side(before.items, trained["item"])[0]
    places = np.flatnonzero(both.ids.to_numpy() >= len(user_ids))  # of the contexts, old ones first
    context_rows = np.full(len(item_ids) + 1, -1, np.int32)
    context_rows[both.ids.to_numpy()[places] - len(user_ids)] = np.arange(len(places))
    recency = replace(
        recency,
        timelines=events,
        clock=demand.clock,
        contexts=both.factors.take(places),
        context_rows=context_rows,
        popularity=demand.terms(recency.mix),
    )
    user_rows = both.factors.take(find(rows[: len(user_ids)], both.ids))
    item_rows = item_side.factors.take(find(columns, item_side.ids))
    updated = replace(
        model,
        users=Side(user_ids, user_rows, np.zeros(len(user_ids), np.float32)),
        items=Side(item_ids, item_rows, recency.biases(len(item_ids))),
        recency=recency,
        held=None,
    )
    return updated.with_rated(events.owners(), events.items), history


def _replay(
    events: Timelines, fresh: np.ndarray, items: int, settings: Settings
) -> tuple[Replay, dict[str, pa.Array]]:
    """Return the pairs of the fresh events and of a sample of the others, and the rows to train.

    The sample supplies negatives, and keeps the rows from forgetting.
    """
    total, random = len(events.items), np.random.default_rng([settings.seed, len(events.items)])
    size = min(total, max(FEWEST_REPLAYED, REPLAYED_PER_FRESH * len(fresh)))
    chosen = np.union1d(fresh, random.choice(total, size, replace=False))
    new, both = (sparse.vstack(pairs_of(events, x, items), "coo") for x in (fresh, chosen))
    weights = RankingLoss.at(1.0, settings.train).as_trained(both.data).astype(np.float32)
    rows, columns = (pa.array(np.arange(size)) for size in both.shape)
    owners, picks = (codes.astype(np.int32) for codes in both.coords)
    pairs = Ratings(owners, picks, weights, rows, columns, implicit=True)
    counts = np.bincount(events.items, minlength=items), np.bincount(picks, minlength=items)
    changed = {"user": rows.take(np.unique(new.row)), "item": columns.take(np.unique(new.col))}
    return Replay(pairs, *counts), changed
