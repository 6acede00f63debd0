"""Evaluating a model's top-N lists on held-out pairs, beside those of simple rules."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np
import pyarrow as pa

from ..errors import warn
from .base import Model
from .baselines import BASELINE, most_popular
from .events import Events
from .ids import find, positions
from .lists import ItemSets, Lists
from .quality import list_quality, list_reach
from .ranker import Ranker
from .timelines import Timelines
from .trials import FEWEST_USERS, Metrics, Trial

SCORES_AT_ONCE = 2**30  # users times items, between two progress reports


def trial_of(
    model: Model,
    pairs: Events,
    *,
    newcomers: bool,
    banned: tuple[pa.Array, pa.Array] | None = None,
    history: Events | None = None,
) -> Trial:
    """Return the trial of some pairs. `banned` has the ids of pairs to leave out.

    A user whom the model does not know counts with `newcomers`, or if they have a history.
    """
    found, clicks = find(pairs.user_ids, model.users.ids), None
    if (is_earlier := model.leading_up(pairs)).any():
        clicks, pairs = pairs.only(is_earlier), pairs.only(~is_earlier)
    pairs = pairs.only(pairs.first_of_pairs()) if newcomers else pairs
    counts = (found >= 0) | newcomers
    if history is not None:
        counts |= find(pairs.user_ids, history.user_ids) >= 0
    kept = counts[pairs.users]
    codes, owners = np.unique(pairs.users[kept], return_inverse=True)
    ids, items = pairs.user_ids.take(codes), find(pairs.item_ids, model.items.ids)
    left_out = banned and ItemSets.of_pairs(
        find(banned[0], ids), find(banned[1], model.items.ids), np.arange(len(ids))
    )
    earlier = [x.timelines_for(ids, model.items.ids) for x in (history, clicks) if x is not None]
    events = reduce(Timelines.followed_by, earlier) if earlier else None
    return Trial(found[codes], owners, items[pairs.items[kept]], left_out, events)


def judge(model: Model, trial: Trial, lists: Lists, n: int, prefix: str = "") -> Metrics:
    """Return the accuracy and the reach of a trial's lists, with a prefix on each key."""
    found = list_quality(lists, trial.owners, trial.items, n) | list_reach(lists, model.popularity)
    return {prefix + name: value for name, value in found.items()}


def evaluate(
    ranker: Ranker,
    trial: Trial,
    n: int,
    progress: Callable[[int, int], None] = lambda done, users: None,
    *,
    rules: bool = False,
) -> Metrics:
    """Return the metrics at n of the model's lists, the most popular items, and any `rules`.

    `progress` is called before each batch with the number of users done and the total.
    """
    model = ranker.model
    left_out = model.left_out(trial, repeats=model.offers_repeats)
    baselines = {BASELINE: most_popular(model.popularity, left_out, n)}
    if rules:
        baselines |= model.rules(trial, n)
    metrics: Metrics = {"ranked_users": len(trial.users)}
    for prefix, lists in {"": lists_of(ranker, trial, n, progress), **baselines}.items():
        metrics |= judge(model, trial, lists, n, prefix)
    return metrics


def evaluate_given(
    ranker: Ranker,
    given: Events,
    n: int,
    relevant_from: float | None,
    banned: tuple[pa.Array, pa.Array] | None,
    history: Events | None,
) -> Metrics:
    """Return the result of `MatrixFactorization.evaluate`, whose arguments have been read."""
    model = ranker.model
    pairs = given.only(given.first_of_pairs()) if model.judges_newcomers else given
    users = positions(given.user_ids, model.users.ids, "users")[pairs.users]
    items = positions(given.item_ids, model.items.ids, "items")[pairs.items]
    if count := model.knows(given):
        effect = f"{model.overlap_effect}, since a list leaves out a user's training items"
        effect = "flatters the result" if model.offers_repeats else effect
        warn(f"{count:,} of the {len(given):,} pairs are also in training, which {effect}.")
    least = model.lowest_relevant if relevant_from is None else relevant_from
    relevant = given if least is None else given.only(given.values >= least)
    trial = trial_of(
        model, relevant, newcomers=model.judges_newcomers, banned=banned, history=history
    )
    return {
        "ratings": len(users),
        "unknown": int(((users < 0) | (items < 0)).sum()),
        **model.prediction_errors(users, items, pairs.values),
        "n": n,
        "relevant_from": least,
        **evaluate(ranker, trial, n, rules=True),
    }


def lists_of(
    ranker: Ranker,
    trial: Trial,
    n: int,
    progress: Callable[[int, int], None] = lambda done, users: None,
) -> Lists:
    """Return the top-n lists of a trial's users, made in batches to report progress."""
    size = max(FEWEST_USERS, SCORES_AT_ONCE // len(ranker.model.items.ids))
    parts, count = [Lists.empty()], len(trial.users)
    for first in range(0, count, size):
        progress(first, count)
        part = np.arange(first, min(first + size, count))
        banned = trial.banned and trial.banned.take(part)
        history = trial.history and trial.history.take(part)
        lists = ranker.recommend(trial.users[part], n, banned=banned, history=history)
        parts.append(replace(lists, queries=lists.queries + first))
    return Lists.joined(parts)
