"""Rows for the ids that have features and no rating, by regression from those that have both."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from mf_triton.data.features import Features, tested_rows, trust
from mf_triton.data.ids import alike, find
from mf_triton.model.factors import Factors, Side
from mf_triton.storage.matrices import Matrix

PENALTY = 3.0  # in rows with very many ratings
BATCH = 2**13  # rows


def with_cold_rows(model: Factors, features: dict[str, Features]) -> Factors:
    if "item" in features:
        model = replace(
            model, items=_extended(model.items, model.item_counts(), features["item"], model.ranks)
        )
    if "user" in features:
        users = _extended(model.users, np.diff(model.rated_offsets), features["user"], model.ranks)
        offsets = np.pad(model.rated_offsets, (0, len(users.ids) - len(model.users.ids)), "edge")
        model = replace(model, users=users, rated_offsets=offsets)
    return model


def _extended(side: Side, counts: Any, features: Features, ranks: bool) -> Side:
    """A ranking model's new rows have no bias, and are the shorter the less the features tell."""
    cold = np.flatnonzero((find(features.ids, side.ids) < 0) & features.values[:-1].any(axis=1))
    if not len(cold):
        return side
    known, (tested, trusted) = features.of(side.ids), tested_rows(counts)
    used = known.telling(tested, trusted, side.factors[tested], side.biases[tested, None])
    weights, features = _regression(side, trust(counts), known.only(used)), features.only(used)
    weights *= used.any()  # With nothing to go by, an id scores as an unknown one does.
    factors, biases = [side.factors], [side.biases]
    for rows in np.split(cold, range(BATCH, len(cold), BATCH)):
        found = features.dense(rows) @ weights[:-1] + weights[-1]
        factors.append(Matrix.of(found[:, :-1]).mapped(to=side.factors.formats.max()))
        biases.append(found[:, -1] * np.float32(not ranks))
    ids = pa.concat_arrays(alike(side.ids, features.ids.take(cold)))
    return Side(ids, Matrix.joined(factors), np.concatenate(biases))


def _regression(side: Side, trusted: Any, features: Features) -> Any:
    """(features and a constant, factors and the bias)."""
    size = features.width + 1
    gram, products = PENALTY * np.eye(size), np.zeros((size, side.factors.shape[1] + 1))
    for first in range(0, len(trusted), BATCH):
        rows = slice(first, min(first + BATCH, len(trusted)))
        x = np.pad(features.dense(rows), ((0, 0), (0, 1)), constant_values=1)
        weighted = x.T * trusted[rows]
        gram += weighted @ x
        products += weighted @ np.column_stack([side.factors[rows], side.biases[rows]])
    return np.linalg.solve(gram, products).astype(np.float32)
