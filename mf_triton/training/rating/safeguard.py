"""The safeguard for ratings: blending a model of weak data with a model of biases alone."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mf_triton.data.dataset import Dataset
from mf_triton.model.losses import add_biases
from mf_triton.model.rating import RatingModel

# The first epoch predicts each rating before training on it, so its RMSE acts as a held-out one. On
# public data sets it is under 0.89 of the ratings' standard deviation. With noise added, the
# finished model does worse than the mean once that ratio reaches about 0.97.
WEAK_FIRST_EPOCH = 0.92
LEAST_TRUST = 0.05  # Factors of zero could not be trained further, or compared by cosine.
BIAS_ROUNDS = 4
Biases = tuple[NDArray[np.float64], NDArray[np.float64]]  # the users' and the items'


def fit_biases(dataset: Dataset) -> Biases:
    """Fit a model of only user and item biases around the mean, in the ratings' units.

    The sides are solved in turn. Each one's ridge penalty is the estimated variance of the noise
    divided by that of its biases.
    """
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


def trust_of_ratings(probe: RatingModel, data: Dataset) -> float:
    """Return the weight that `probe` should get in a blend with a model of biases alone.

    It is 1 if `probe` beats the biases on the test part of `data` by over two standard errors.
    Otherwise it is a cautious least-squares weight, between `LEAST_TRUST` and 1.
    """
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


def blended(model: RatingModel, biases: Biases, trust: float) -> RatingModel:
    """Return a model that predicts trust * the model + (1 - trust) * the biases-only model."""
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
