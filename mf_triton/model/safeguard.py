"""Keeping a model from doing worse than its baseline, where the data has little to learn from.

With k = 128, SGD fits noise as readily as taste. Where the data looks weak, a second model is
trained without a tenth of the ratings, and judged on them. Unless it clearly beats the baseline,
the real model is drawn towards that baseline by as much as would have suited the second.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mf_triton.data.assembly import assemble
from mf_triton.data.dataset import Dataset
from mf_triton.data.ratings import Ratings, select
from mf_triton.machine import usable_cores
from mf_triton.model.factors import Factors
from mf_triton.model.metrics import BASELINE, evaluate, judged_part
from mf_triton.model.ranking import Ranker
from mf_triton.objective.losses import TILT, add_biases
from mf_triton.objective.temperature import temperature_for
from mf_triton.settings import Settings

FEWEST_RATINGS, HELD_SHARE, MOST_HELD = 200, 0.1, 2**20
FEWEST_EPOCHS = 5  # A shorter run has not had the time to fit noise.
# The first epoch meets each rating unseen. On public ratings its RMSE is under 0.89 of their
# deviation; with noise added, the finished model loses to the mean from about 0.97.
WEAK_FIRST_EPOCH = 0.92
WEAK_GAIN = 0.02  # nats, of the random walk over popularity
LEAST_TRUST = 0.05  # Factors of zero could never be trained on, nor compared.
RANKING_TRUSTS, ONLY_POPULARITY = (1, 1 / 2, 1 / 4, 1 / 8), 0.001
BIAS_ROUNDS = 4

Biases = tuple[NDArray[np.float64], NDArray[np.float64]]  # the users' and the items'


def looks_weak(
    model: Factors, dataset: Dataset, settings: Settings, history: list[dict[str, Any]]
) -> bool:
    """Settings that the user has chosen for the same purpose are left to do their work."""
    train = settings.train
    if not train.safeguard or train.patience:
        return False
    if len(dataset.values) < FEWEST_RATINGS or len(history) < FEWEST_EPOCHS:
        return False
    if model.temperature:
        is_derived = train.temperature is None and train.popularity == TILT
        return is_derived and model.temperature >= temperature_for(WEAK_GAIN)
    is_standard = train.scale == "standard" and train.biases
    return (
        is_standard and history[0]["train_rmse"] > WEAK_FIRST_EPOCH * dataset.metadata.deviation > 0
    )


def safeguarded(
    model: Factors, dataset: Dataset, settings: Settings, train: Callable[[Dataset], Factors]
) -> Factors:
    """The model, trusted as far as one that `train` makes from most of the data deserves."""
    ratings = Ratings(*dataset.triples(), dataset.user_ids, dataset.item_ids, implicit=model.ranks)
    share = min(HELD_SHARE, MOST_HELD / len(ratings))
    held = np.random.default_rng(settings.seed).random(len(ratings), np.float32) < share
    most = assemble(ratings, ~held, test=select(ratings, held))
    probe = train(replace(most, held_out={}))
    if model.ranks:
        return with_more_popularity(model, _trust_of_lists(probe, most, settings))
    trust = _trust_of_ratings(probe, most)
    return model if trust == 1 else _blended(model, fit_biases(dataset), trust)


def with_more_popularity(model: Factors, trust: float) -> Factors:
    """A ranking model's rows keep their unit length, so its biases grow instead."""
    items = replace(model.items, biases=model.items.biases / np.float32(trust))
    return replace(model, items=items, trust=trust)


def fit_biases(dataset: Dataset) -> Biases:
    """Biases alone, around the mean. Each side's penalty is its noise over its biases' variance."""
    users, items, values = dataset.triples()
    residuals = values - np.float64(dataset.metadata.mean)
    biases = np.zeros(len(dataset.user_ids)), np.zeros(len(dataset.item_ids))
    for _ in range(BIAS_ROUNDS):
        for codes, own in zip((users, items), biases, strict=True):
            residuals += own[codes]
            counts, sums = np.bincount(codes), np.bincount(codes, residuals)
            between, total = (sums**2 / counts).sum(), residuals @ residuals
            freedom = len(codes) - len(counts)  # With one rating a row, all of it may be noise.
            noise = (total - between) / freedom if freedom else total / len(codes)
            variance = max(between - len(counts) * noise, 0) / len(codes)
            own[:] = sums * variance / np.maximum(counts * variance + noise, 1e-300)
            residuals -= own[codes]
    return biases


def _trust_of_ratings(probe: Factors, data: Dataset) -> float:
    """1 if the model clearly beats biases alone; or else its weight in the best blend with them."""
    users, items, values = data.held_out["test"]
    plain = add_biases(np.full(len(values), data.metadata.mean), (users, items), fit_biases(data))
    plain = plain.clip(probe.low, probe.high)
    errors, changes = values - plain, probe.predict(users, items) - plain
    gains = errors**2 - (errors - changes) ** 2
    if gains.mean() > 2 * gains.std() / len(gains) ** 0.5:
        return 1.0
    agreements = errors * changes  # The weight is taken one standard error lower, to be safe.
    weight = (agreements.sum() - agreements.std() * len(values) ** 0.5) / (
        changes @ changes + 1e-300
    )
    return float(np.clip(weight, LEAST_TRUST, 1))


def _blended(model: Factors, biases: Biases, trust: float) -> Factors:
    users, items = (
        replace(
            side,
            factors=side.factors.scaled(trust**0.5),
            biases=(trust * side.biases + (1 - trust) * plain / model.unit).astype(np.float32),
        )
        for side, plain in zip((model.users, model.items), biases, strict=True)
    )
    prior = model.prior and replace(model.prior, weights=model.prior.weights * trust**0.5)
    return replace(model, users=users, items=items, prior=prior, trust=trust)


def _trust_of_lists(probe: Factors, data: Dataset, settings: Settings) -> float:
    """The one with the highest NDCG, if that beats popularity by more than chance would."""
    part = judged_part(probe, data.held_out["test"], len(RANKING_TRUSTS))
    n, found = settings.train.top_n, {}
    for trust in RANKING_TRUSTS:
        model = with_more_popularity(probe, trust)
        ranker = Ranker(model, settings.threads or usable_cores(), settings.backend)
        found[trust] = evaluate(ranker, *part, n, None)
    trust = max(found, key=lambda trust: found[trust]["ndcg"] or 0)
    best = found[trust]
    if not (hits := (best["precision"] or 0) * n * best["ranked_users"]):
        return ONLY_POPULARITY
    return trust if best["ndcg"] > best[BASELINE + "ndcg"] * (1 + hits**-0.5) else ONLY_POPULARITY
