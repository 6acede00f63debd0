"""Fitting the weights of a next-pick model's terms to events that its rows were not trained on.

The fit is a softmax regression within each user's shortlist, and not over all items. Only the top
of a list is ever shown, and the weights that best order the long tail make a worse top.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from mf_triton.model.factors import Factors
from mf_triton.model.metrics import Trial, lists_of
from mf_triton.model.ranking import Ranker
from mf_triton.model.recency import POPULARITIES, REPEATS, TASTES, repeat_terms
from mf_triton.scoring.lists import Positions
from mf_triton.storage.matrices import Floats

SHORTLIST, ROUNDS = 50, 3  # Each round makes the shortlists anew, with the latest weights.
# Each weight's normal prior, as a mean and a deviation. A log that says nothing of a term, as when
# all its latest events are by new users, leaves the weight at the mean.
PRIORS = {
    "lasting_taste": (3.0, 4.0),
    "recent_taste": (4.0, 4.0),
    "recent_likeness": (1.0, 3.0),
    "popularity": (0.2, 0.5),
    "recent_popularity": (0.2, 0.5),
    "latest_popularity": (0.2, 0.5),
    "had_before": (1.0, 2.0),
    "times_had": (0.5, 1.0),
    "had_recently": (0.5, 1.0),
    "had_lately": (0.5, 1.0),
}
CAUSES = {
    "lasting taste": TASTES[:1],
    "recent taste": TASTES[1:],
    "popularity": POPULARITIES,
    "repeats": REPEATS,
}


class Weights(NamedTuple):
    """The fitted weights, and how much each kind of term matters."""

    of_terms: dict[str, float]
    influences: dict[str, float]  # each cause's share of how scores vary within a shortlist


def first_weights(names: list[str]) -> Weights:
    """Return the weights that fitting starts from."""
    return Weights({name: PRIORS[name][0] for name in names}, {})


def reweighted(model: Factors, weights: dict[str, float]) -> Factors:
    """Return the model with these weights, and with the item biases that follow from them."""
    assert model.recency
    recency = replace(model.recency, weights=weights)
    items = replace(model.items, biases=recency.biases(len(model.items.ids)))
    return replace(model, items=items, recency=recency)


def fit_weights(ranker: Ranker, trial: Trial, n: int) -> Weights:
    """Return the weights that best predict a trial's picks, for lists of n.

    A pick counts for what a hit adds to its user's NDCG, so a user with many does not outweigh the
    others.
    """
    model = ranker.model
    assert model.recency
    names, picks = list(model.recency.weights), np.bincount(trial.owners)
    ideal = (1 / np.log2(np.arange(min(n, picks.max())) + 2)).cumsum()[np.minimum(picks, n) - 1]
    weights = np.array([*model.recency.weights.values()])
    for _ in range(ROUNDS):
        model = reweighted(model, dict(zip(names, weights.tolist(), strict=True)))
        lists = lists_of(replace(ranker, model=model), trial, max(SHORTLIST, 2 * n))
        gains = lists.hits(trial.owners, trial.items) / ideal[lists.queries]
        if not gains.any():
            return first_weights(names)
        telling = np.isin(lists.queries, lists.queries[gains > 0])
        users, owners = np.unique(lists.queries[telling], return_inverse=True)
        terms = _terms(model, trial.users[users], owners, lists.items[telling])
        weights = _regression(terms, owners, gains[telling], names)
    fitted = {name: round(weight, 4) for name, weight in zip(names, weights.tolist(), strict=True)}
    return Weights(fitted, _influences(terms * weights, owners, names))


def _terms(model: Factors, users: Positions, owners: Positions, items: Positions) -> Floats:
    """Return the (pairs, terms) values of each term, for the pairs of `users[owners]` and items."""
    recency = model.recency
    assert recency
    events = recency.timelines.take(users)
    _, *recent = recency.recent_terms(events, model.items.factors)
    tastes = [model.users.factors[users] * (users >= 0)[:, None], *(x.sum(axis=1) for x in recent)]
    distinct, places = np.unique(items, return_inverse=True)
    rows = model.items.factors[distinct][places]
    columns = [np.einsum("ij,ij->i", taste[owners], rows) for taste in tastes]
    columns += list(recency.popularity[:, items])
    if recency.has_repeats:
        columns += list(repeat_terms(events, recency.period).at(owners, items).T)
    return np.column_stack(columns)


def _regression(
    terms: Floats, owners: Positions, gains: NDArray[np.float64], names: list[str]
) -> NDArray[np.float64]:
    """Return the most probable weights, if each user picks from their shortlist by a softmax.

    `terms` is (entries, terms), sorted by the entries' `owners`. `gains` is how much each entry
    counts as a pick, or 0 if it was not picked.
    """
    means, deviations = np.array([PRIORS[name] for name in names]).T
    starts, totals = np.flatnonzero(np.diff(owners, prepend=-1)), np.bincount(owners, gains)
    start, scaled = terms @ means, terms * deviations

    def cost(steps: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        """Return the cost and its gradient, `steps` deviations away from the priors' means."""
        scores = start + np.einsum("ij,j->i", scaled, steps)
        scores -= np.maximum.reduceat(scores, starts)[owners]
        odds = np.exp(scores)
        sums = np.add.reduceat(odds, starts)
        value = (totals * np.log(sums)).sum() - (gains * scores).sum() + (steps**2).sum() / 2
        return value, np.einsum("i,ij->j", odds * (totals / sums)[owners] - gains, scaled) + steps

    found = minimize(cost, np.zeros(len(names)), jac=True, method="BFGS", options={"gtol": 0.01})
    return means + deviations * found.x


def _influences(parts: Floats, owners: Positions, names: list[str]) -> dict[str, float]:
    """Return each cause's share of the spread within shortlists, given each term's part."""
    spreads = {}
    for cause, own in CAUSES.items():
        if own[0] in names:
            added = parts[:, np.isin(names, own)].sum(axis=1)
            means = np.bincount(owners, added) / np.bincount(owners)
            spreads[cause] = float((added - means[owners]).std())
    return {cause: x / (sum(spreads.values()) or 1) for cause, x in spreads.items()}
