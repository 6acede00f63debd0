"""Judging a model on ratings: errors of prediction, and the quality of top-N lists."""

from typing import Any

import numpy as np

from mf_triton.errors import warn
from mf_triton.model.factors import Factors
from mf_triton.model.ranking import Ranker
from mf_triton.scoring.popularity import most_popular
from mf_triton.scoring.quality import list_quality

BASELINE = "popularity_baseline_"


def evaluate(
    ranker: Ranker, users: Any, items: Any, values: Any, n: int, relevant_from: float | None
) -> dict[str, Any]:
    """Metrics for the model and for its baselines. Users and items are positions, or -1.

    Without `relevant_from`, every pair is relevant.
    """
    model = ranker.model
    metrics: dict[str, Any] = {
        "ratings": len(values),
        "unknown": int(((users < 0) | (items < 0)).sum()),
    }
    if not model.ranks:
        for prefix, guesses in (("", model.predict(users, items)), ("mean_baseline_", model.mean)):
            errors = values.astype(np.float64) - guesses
            metrics[f"{prefix}rmse"] = float(np.sqrt(np.mean(errors**2)))
            metrics[f"{prefix}mae"] = float(np.mean(np.abs(errors)))
    relevant = (users >= 0) & (relevant_from is None or values >= relevant_from)
    asked, owners = np.unique(users[relevant], return_inverse=True)
    metrics |= {"n": n, "relevant_from": relevant_from, "ranked_users": len(asked)}
    popular = most_popular(model.item_counts(), model.rated_by(asked), n)
    for prefix, lists in (("", ranker.recommend(asked, n)), (BASELINE, popular)):
        quality = list_quality(lists, owners, items[relevant], n)
        metrics |= {prefix + name: value for name, value in quality.items()}
    return metrics


def overlap(model: Factors, users: Any, items: Any) -> int:
    """How many of the pairs the model was trained on."""
    known, width = (users >= 0) & (items >= 0), len(model.items.ids)
    asked, owners = np.unique(users[known], return_inverse=True)
    trained, rated = model.rated_by(asked).pairs()
    return int(np.isin(owners * width + items[known], trained * width + rated).sum())


def doubt_overlap(model: Factors, users: Any, items: Any) -> None:
    if count := overlap(model, users, items):
        effect = "" if model.ranks else "flatters the RMSE, and "
        warn(
            f"{count:,} of the {len(users):,} pairs are also in training, which {effect}makes them "
            "misses, since a list leaves out a user's training items."
        )
