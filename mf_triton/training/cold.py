"""Cold start: predicting rows for users and items that have features but no ratings.

A ridge regression from features to factors and biases is fitted on the ids that have both.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from mf_triton.data.describing import apply_vocabulary, learn_features, read_description
from mf_triton.data.features import Features, tested_rows, trust
from mf_triton.errors import UserError, warn
from mf_triton.model.base import M, Model
from mf_triton.model.formats import Format
from mf_triton.model.ids import appended, find
from mf_triton.model.matrices import Matrix
from mf_triton.model.sides import FeatureModel, Side

PENALTY = 3.0  # the ridge penalty, in units of the weight of one row with very many ratings
CARRYING_PENALTY = 0.1  # the same for the map between two fits, in units of one row
BATCH = 2**13  # rows that are processed at a time


def with_cold_rows(model: Model, features: dict[str, Features], format: Format) -> Model:
    """Return the model with a feature regression for each side in `features`.

    Ids that have features but no ratings are given predicted rows, stored in `format`.
    """
    for side, described in features.items():
        regression, used = _regression(model, side, described)
        model = _extended(
            model, side, described.only(used), described.described, regression, format
        )
    return model


def with_described_ids(model: Model, side: str, source: Any, encoding: str) -> Model:
    """Return the model with rows for the unrated ids in a feature table given after training.

    `source` is a table or a file. If it has mainly new ids, the model's existing regression
    predicts their rows. If it describes most of the rated ids, or is the first for its side, a new
    regression is fitted to it.
    """
    own = model.side(side)
    rated = own.ids.filter(model.counts(side) > 0)
    table = read_description(source, side, rated, encoding)
    format = own.narrowest
    regression = model.feature_models.get(side)
    described = np.count_nonzero(find(rated, table.ids) >= 0)
    if regression is None and not described:
        raise UserError(
            f"The model has no {side} features yet, and no {side} in {table.where} has a rating to "
            f"learn them from. Describe the rated {side}s in the same table."
        )
    if regression is None or 2 * described > len(rated):
        model = with_cold_rows(model, {side: learn_features(table, side, rated)}, format)
    else:
        features = apply_vocabulary(table, regression.vocabulary)
        if len(plain := table.ids.filter(~features.described & (find(table.ids, rated) < 0))):
            warn(
                f"{len(plain):,} {side}s, such as {plain[0].as_py()!r}, have no feature that the "
                f"model learnt from, so they are placed as an average {side}."
            )
        model = _extended(model, side, features, np.ones(len(table.ids), bool), regression, format)
    if len(lacking := table.ids.filter(find(table.ids, model.side(side).ids) < 0)):
        warn(
            f"{len(lacking):,} {side}s, such as {lacking[0].as_py()!r}, share no feature with the "
            f"{side}s that have ratings, and were not added."
        )
    return model


def with_carried_features(new: M, old: M) -> M:
    """Return a model that was fitted afresh, with the old one's regressions and unrated ids.

    A model does not keep its features. So their rows are carried over by the linear map that best
    takes the old rows of the rated ids to the new ones.
    """
    for side, regression in old.feature_models.items():
        before, own = old.side(side), new.side(side)
        places = find(before.ids, own.ids)
        shared = np.flatnonzero((places >= 0) & (old.counts(side) > 0))
        x, y = before.factors[shared], own.factors[places[shared]]
        turn = np.linalg.solve(
            x.T @ x + CARRYING_PENALTY * np.eye(old.k, dtype=np.float32), x.T @ y
        )
        weights = np.column_stack([regression.weights[:, :-1] @ turn, regression.weights[:, -1]])
        regressions = new.feature_models | {side: replace(regression, weights=weights)}
        cold = np.flatnonzero(places < 0)
        rows = before.factors.take(cold).mapped(turn.__rmatmul__)
        new = _with_rows(
            replace(new, feature_models=regressions),
            side,
            Side(
                appended(own.ids, before.ids.take(cold)),
                Matrix.joined([own.factors, rows]),
                np.pad(own.biases, (0, len(cold))),
            ),
        )
    return new


def _regression(model: Model, side: str, features: Features) -> tuple[FeatureModel, np.ndarray]:
    """Fit a ridge regression from one side's features to its factors and biases.

    Only features that predict the rows better than chance are used, and rows with more ratings
    weigh more. Return the regression and a boolean mask of the feature columns that it uses.
    """
    own, counts = model.side(side), model.counts(side)
    known, (tested, trusted) = features.of(own.ids), tested_rows(counts)
    used = known.telling(tested, trusted, own.factors[tested], own.biases[tested, None])
    known, size, weights = known.only(used), int(used.sum()) + 1, trust(counts)
    gram, products = PENALTY * np.eye(size), np.zeros((size, model.k + 1))
    for first in range(0, len(counts), BATCH):
        rows = slice(first, min(first + BATCH, len(counts)))
        x = np.pad(known.dense(rows), ((0, 0), (0, 1)), constant_values=1)
        weighted = x.T * weights[rows]
        gram += weighted @ x
        products += weighted @ np.column_stack([own.factors[rows], own.biases[rows]])
    solved = np.linalg.solve(gram, products).astype(np.float32)
    if not used.any():  # With no useful feature, a cold id scores as an unknown id does.
        solved[0] = np.append(model.blank_row(side), 0)
    return FeatureModel(known.vocabulary, solved), used


def _extended(
    model: Model,
    side: str,
    features: Features,
    wanted: np.ndarray,
    by: FeatureModel,
    format: Format,
) -> Model:
    """Return the model with rows predicted by the regression `by`, which it also stores.

    `wanted` is a boolean mask over `features.ids`. Each wanted id that has no rating gets a row: a
    new id is appended, and a known id's row is replaced. In a ranking model these rows have no bias
    and are not normalised, so they are shorter where the features say less.
    """
    own = model.side(side)
    model = replace(model, feature_models=model.feature_models | {side: by})
    positions = find(features.ids, own.ids)
    cold = np.flatnonzero(wanted & (np.append(model.counts(side), 0)[positions] == 0))
    if not len(cold):
        return model
    parts, biases = [own.factors], [own.biases]
    for rows in np.split(cold, range(BATCH, len(cold), BATCH)):
        found = features.dense(rows) @ by.weights[:-1] + by.weights[-1]
        parts.append(Matrix.of(found[:, :-1]).mapped(to=format))
        biases.append(found[:, -1] * np.float32(model.learns_biases))
    is_new, made = positions[cold] < 0, len(own.ids) + np.arange(len(cold))
    factors, column = Matrix.joined(parts), np.concatenate(biases)
    if not is_new.all():
        sources = np.append(np.arange(len(own.ids)), made[is_new])
        sources[positions[cold][~is_new]] = made[~is_new]
        factors, column = factors.take(sources), column[sources]
    extended = Side(appended(own.ids, features.ids.take(cold[is_new])), factors, column)
    return _with_rows(model, side, extended)


def _with_rows(model: M, side: str, extended: Side) -> M:
    """Return the model with a side that has its ids, followed by some that have no ratings."""
    if side == "item":
        return replace(model, items=extended)
    offsets = np.pad(model.rated_offsets, (0, len(extended.ids) - len(model.users.ids)), "edge")
    return replace(model, users=extended, rated_offsets=offsets)
