"""The safeguard for ranking: giving popularity more weight in a model of weak data."""

from dataclasses import replace

import numpy as np

from mf_triton.data.dataset import Dataset
from mf_triton.model.baselines import BASELINE
from mf_triton.model.metrics import evaluate
from mf_triton.model.ranking import RankingModel
from mf_triton.model.trials import Trial
from mf_triton.scorers import ranker_for
from mf_triton.settings import Settings

# The data is weak if a random walk predicts pairs at most this many nats better than popularity.
WEAK_GAIN = 0.02
# The trusts that are tried, and the one that is used if none clearly beats popularity.
RANKING_TRUSTS, ONLY_POPULARITY = (1, 1 / 2, 1 / 4, 1 / 8), 0.001


def with_more_popularity(model: RankingModel, trust: float) -> RankingModel:
    """Return the model with its factors weighted by `trust` relative to popularity.

    A ranking model's rows must keep their unit length, so the item biases are scaled up instead.
    """
    items = replace(model.items, biases=model.items.biases / np.float32(trust))
    return replace(model, items=items, trust=trust)


def trust_of_lists(probe: RankingModel, data: Dataset, settings: Settings) -> float:
    """Return the trust that gives `probe` the highest NDCG on the test part of `data`.

    If that NDCG does not clearly beat the popularity baseline's, return `ONLY_POPULARITY`.
    """
    trial = Trial.of_known(*data.held_out["test"][:2]).affordable(
        len(probe.items.ids), len(RANKING_TRUSTS)
    )
    n, found = settings.train.top_n, {}
    for trust in RANKING_TRUSTS:
        model = with_more_popularity(probe, trust)
        ranker = ranker_for(model, settings.backend, settings.threads)
        found[trust] = evaluate(ranker, trial, n)
    trust = max(found, key=lambda trust: found[trust]["ndcg"] or 0)
    best = found[trust]
    if not (hits := (best["precision"] or 0) * n * best["ranked_users"]):
        return ONLY_POPULARITY
    return trust if best["ndcg"] > best[BASELINE + "ndcg"] * (1 + hits**-0.5) else ONLY_POPULARITY
