"""Blending a model of weak ratings with one of biases alone."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mf_triton.data.dataset import Dataset
from mf_triton.model.factors import Factors
from mf_triton.objective.losses import add_biases

# The first epoch meets each rating unseen. On public ratings its RMSE is under 0.89 of their
# deviation; with noise added, the finished model loses to the mean from about 0.97.
WEAK_FIRST_EPOCH = 0.92
LEAST_TRUST = 0.05  # Factors of zero could never be trained on, nor compared.
BIAS_ROUNDS = 4
Biases = tuple[NDArray[np.float64], NDArray[np.float64]]  # the users' and the items'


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


def trust_of_ratings(probe: Factors, data: Dataset) -> float:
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


def blended(model: Factors, biases: Biases, trust: float) -> Factors:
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
