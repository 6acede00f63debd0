"""Judging a model on ratings: errors of prediction, and the quality of top-N lists."""

from dataclasses import replace
from typing import Any

import numpy as np

from mf_triton.model.factors import Factors, Side
from mf_triton.model.ranking import Ranker


def evaluate(
    ranker: Ranker, users: Any, items: Any, values: Any, n: int, relevant_from: float
) -> dict[str, Any]:
    """Metrics for the model and for its baselines. Users and items are positions, or -1."""
    model = ranker.model
    metrics: dict[str, Any] = {
        "ratings": len(values),
        "unknown": int(((users < 0) | (items < 0)).sum()),
    }
    for prefix, predictions in (("", model.predict(users, items)), ("mean_baseline_", model.mean)):
        errors = values.astype(np.float64) - predictions
        metrics[f"{prefix}rmse"] = float(np.sqrt(np.mean(errors**2)))
        metrics[f"{prefix}mae"] = float(np.mean(np.abs(errors)))
    relevant = (values >= relevant_from) & (users >= 0)
    metrics |= {
        "n": n,
        "relevant_from": relevant_from,
        "ranked_users": len(np.unique(users[relevant])),
    }
    for prefix, scorer in (("", model), ("popularity_baseline_", _by_popularity(model))):
        quality = _list_quality(replace(ranker, model=scorer), users[relevant], items[relevant], n)
        metrics |= {prefix + name: value for name, value in quality.items()}
    return metrics


def _by_popularity(model: Factors) -> Factors:
    """A model that scores an item by its number of training ratings."""
    counts = np.bincount(model.rated_items, minlength=len(model.items.ids)).astype(np.float32)
    users = replace(model.users, factors=model.users.factors[:, :0])
    return replace(
        model, users=users, items=Side(model.items.ids, model.items.factors[:, :0], counts)
    )


def _list_quality(ranker: Ranker, users: Any, items: Any, n: int) -> dict[str, float | None]:
    """Means over the users, who find exactly these items relevant. An unknown item is a miss."""
    if not len(users):
        return dict.fromkeys(("precision", "recall", "ndcg"))
    asked, owners, wanted = np.unique(users, return_inverse=True, return_counts=True)
    lists, width = ranker.recommend(asked, n), len(ranker.model.items.ids) + 1
    is_hit = np.isin(lists.queries * width + lists.columns, owners * width + items % width)
    discounts = 1 / np.log2(np.arange(min(n, max(width, wanted.max()))) + 2)
    hits = np.bincount(lists.queries[is_hit], minlength=len(asked))
    gains = np.bincount(lists.queries[is_hit], discounts[lists.ranks[is_hit] - 1], len(asked))
    ideal = discounts.cumsum()[np.minimum(wanted, n) - 1]
    return {
        "precision": float(hits.mean() / n),
        "recall": float(np.mean(hits / wanted)),
        "ndcg": float(np.mean(gains / ideal)),
    }
