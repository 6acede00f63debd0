"""Continuing to train a next-pick model on new events. Its weights stay as they were fitted."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from mf_triton.data.ids import find
from mf_triton.data.ratings import Ratings, without_unused_ids
from mf_triton.data.timelines import Period, Timelines
from mf_triton.model.factors import Factors, Side, with_rated
from mf_triton.model.params import Callback
from mf_triton.model.recency import Recency, popularity_terms
from mf_triton.pieces import Arrays
from mf_triton.storage.matrices import Matrix
from mf_triton.tasks.next.pairs import CONTEXT_PAIRS, WINDOW, training_pairs
from mf_triton.tasks.ranking.replay import codes_among
from mf_triton.tasks.ranking.updating import trained_further
from mf_triton.tasks.training import TaskTraining
from mf_triton.tasks.updating import merge_side
from mf_triton.training.trainer import Record


def context_side(model: Factors) -> Side:
    """Return a model's context rows, under the ids of their items."""
    assert model.recency
    followed = _followed(model.recency)
    biases = np.zeros(len(followed), np.float32)
    return Side(model.items.ids.take(followed), model.recency.contexts, biases)


def earlier_pairs(model: Factors) -> Arrays:
    """Estimate how many pairs each "user", "item" and "context" row of a model was trained on."""
    assert model.recency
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


def with_events(
    model: Factors, batch: Ratings, task: TaskTraining, callback: Callback | None
) -> tuple[Factors, list[Record]]:
    """Add the events to the timelines, and train the rows that they give new pairs.

    `task` trains a ranking model. It is given one whose ids are rows of `training_pairs`.
    """
    recency, batch = model.recency, without_unused_ids(batch)
    assert recency
    users, user_ids = codes_among(model.users.ids, batch.user_ids)
    items, item_ids = codes_among(model.items.ids, batch.item_ids)
    events = _extended(recency, len(user_ids), users[batch.users], items[batch.items], batch)
    matrix = training_pairs(events, len(item_ids), task.settings.seed).tocoo()
    rows, columns = (pa.array(np.arange(size)) for size in matrix.shape)
    codes = (x.astype(np.int32) for x in matrix.coords)
    pairs = Ratings(next(codes), next(codes), matrix.data, rows, columns, implicit=True)

    own = events.take(users)
    leads_to_new = own.since() < np.bincount(batch.users)[own.owners()] + WINDOW
    followed = np.intersect1d(len(user_ids) + own.items[leads_to_new], pairs.users)
    changed = {"user": rows.take(np.append(users, followed)), "item": columns.take(items)}
    known = np.append(np.arange(len(model.users.ids)), len(user_ids) + _followed(recency))
    factors = Matrix.joined([model.users.factors, recency.contexts])
    before = replace(
        model,
        users=Side(rows.take(known), factors, np.zeros(len(known), np.float32)),
        items=replace(model.items, ids=columns[: len(model.items.ids)]),
    )
    counts = earlier_pairs(model)
    counts["user"] = np.append(counts["user"], counts["context"])
    trained, history = trained_further(before, pairs, changed, counts, task, callback)

    both = merge_side(before.users, trained["user"])[0]
    item_side = merge_side(before.items, trained["item"])[0]
    places = np.flatnonzero(both.ids.to_numpy() >= len(user_ids))  # of the contexts, old ones first
    context_rows = np.full(len(item_ids) + 1, -1, np.int32)
    context_rows[both.ids.to_numpy()[places] - len(user_ids)] = np.arange(len(places))
    period = recency.period
    if period and events.times is not None:
        period = period._replace(end=max(period.end, Period.of(events.times).end))
    popularity = popularity_terms(events, period, len(item_ids))
    contexts = both.factors.take(places)
    recency = Recency(events, period, contexts, context_rows, popularity, recency.weights)
    user_rows = both.factors.take(find(rows[: len(user_ids)], both.ids))
    item_rows = item_side.factors.take(find(columns, item_side.ids))
    updated = replace(
        model,
        users=Side(user_ids, user_rows, np.zeros(len(user_ids), np.float32)),
        items=Side(item_ids, item_rows, recency.biases(len(item_ids))),
        recency=recency,
    )
    return with_rated(updated, events.owners(), events.items), history


def _extended(
    recency: Recency, users: int, owners: np.ndarray, items: np.ndarray, batch: Ratings
) -> Timelines:
    """Return the timelines with a batch's events. If those have no times, they are the latest."""
    old, times = recency.timelines, None
    if old.times is not None:
        later = np.full(len(batch), old.times.max()) if batch.times is None else batch.times
        times = np.append(old.times, later)
    owners, items = np.append(old.owners(), owners), np.append(old.items, items)
    return Timelines.of_events(users, owners, items, np.append(old.counts, batch.values), times)
