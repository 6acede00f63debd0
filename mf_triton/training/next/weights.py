"""Fitting the weights of a next-pick model's terms to events that its rows were not trained on.

The fit is a softmax regression within each user's shortlist, and not over all items. Only the top
of a list is ever shown, and the weights that best order the long tail make a worse top.
"""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from mf_triton.model.lists import Positions
from mf_triton.model.matrices import Floats
from mf_triton.model.metrics import lists_of
from mf_triton.model.next import NextModel
from mf_triton.model.ranker import Ranker
from mf_triton.model.recency import POPULARITIES, REPEATS, TASTES, Demand, repeat_terms
from mf_triton.model.timelines import Timelines
from mf_triton.model.trials import Trial

SHORTLIST, ROUNDS = 50, 3  # Each round makes the shortlists anew, with the latest weights.
# Each weight's normal prior, as a mean and a deviation. A log that says nothing of a term, as when
# all its latest events are by new users, leaves the weight at the mean.
PRIORS = {
    "lasting_taste": (3.0, 4.0),
    "recent_taste": (4.0, 4.0),
    "recent_likeness": (1.0, 3.0),
    "popularity": (0.2, 0.5),
    "recent_popularity": (0.4, 0.5),
    "rising": (0.1, 0.5),
    "had_before": (1.0, 2.0),
    "times_had": (0.5, 1.0),
    "had_recently": (0.5, 1.0),
    "had_lately": (0.5, 1.0),
}
# No weight is below this. A negative one would turn a term against what it stands for, and the
# popularities must order the list of someone of whom nothing is known.
LEAST_WEIGHT = 0.01
LEADING, MIXING_ROUNDS = 10, 200
CAUSES = {
    "lasting taste": TASTES[:1],
    "recent taste": TASTES[1:],
    "popularity": POPULARITIES,
    "repeats": REPEATS,
}


class Weights(NamedTuple):
    """The fitted weights, and how much each kind of term matters."""

    of_terms: dict[str, float]
    mix: list[float]  # as in `Recency`
    influences: dict[str, float]  # each cause's share of how scores vary within a shortlist


def first_weights(names: list[str], mix: list[float]) -> Weights:
    """Return the weights that fitting starts from."""
    return Weights({name: PRIORS[name][0] for name in names}, mix, {})


def fit_mix(demand: Demand, later: Timelines) -> list[float]:
    """Return the mix of the items' shares in each span that makes the later picks most likely.

    Only picks among each span's `LEADING` items count, since the long tail would choose the longest
    span. The mix is found by expectation-maximisation, with one imagined pick for each span.
    """
    picks, votes = later.latest_of_pairs()
    leading = np.unique(np.argsort(-demand.shares, kind="stable")[:, :LEADING])
    counts = np.bincount(later.items[picks], votes, demand.counts.shape[1])[leading]
    totals = demand.shares[:, leading].sum(axis=1)
    shares = demand.shares[:, leading] / totals[:, None]
    mix = np.full(len(shares), 1 / len(shares))
    for _ in range(MIXING_ROUNDS):
        mix = 1 + mix * np.einsum("ij,j->i", shares, counts / np.einsum("i,ij->j", mix, shares))
        mix /= mix.sum()
    return (mix / totals / (mix / totals).sum()).round(4).tolist()


def reweighted(model: NextModel, weights: dict[str, float]) -> NextModel:
    """Return the model with these weights, and with the item biases that follow from them."""
    recency = replace(model.recency, weights=weights)
    items = replace(model.items, biases=recency.biases(len(model.items.ids)))
    return replace(model, items=items, recency=recency)


def fit_weights(ranker: Ranker, trial: Trial, n: int) -> Weights:
    """Return the weights that best predict a trial's picks, for lists of n.

    A pick counts for what a hit adds to its user's NDCG, so a user with many does not outweigh the
    others.
    """
    model = cast(NextModel, ranker.model)
    mix = model.recency.mix
    names, picks = list(model.recency.weights), np.bincount(trial.owners)
    ideal = (1 / np.log2(np.arange(min(n, picks.max())) + 2)).cumsum()[np.minimum(picks, n) - 1]
    weights = np.array([*model.recency.weights.values()])
    for _ in range(ROUNDS):
        model = reweighted(model, dict(zip(names, weights.tolist(), strict=True)))
        lists = lists_of(replace(ranker, model=model), trial, max(SHORTLIST, 2 * n))
        gains = lists.hits(trial.owners, trial.items) / ideal[lists.queries]
        if not gains.any():
            return first_weights(names, mix)
        telling = np.isin(lists.queries, lists.queries[gains > 0])
        users, owners = np.unique(lists.queries[telling], return_inverse=True)
        terms = _terms(model, trial.users[users], owners, lists.items[telling])
        weights = _regression(terms, owners, gains[telling], names)
    fitted = {name: round(weight, 4) for name, weight in zip(names, weights.tolist(), strict=True)}
    return Weights(fitted, mix, _influences(terms * weights, owners, names))


def _terms(model: NextModel, users: Positions, owners: Positions, items: Positions) -> Floats:
    """Return the (pairs, terms) values of each term, for the pairs of `users[owners]` and items."""
    recency = model.recency
    events = recency.timelines.take(users)
    lasting = model.users.factors[users] * (users >= 0)[:, None]
    tastes = [lasting, *recency.recent_tastes(events, model.items.factors)]
    distinct, places = np.unique(items, return_inverse=True)
    rows = model.items.factors[distinct][places]
    columns = [np.einsum("ij,ij->i", taste[owners], rows) for taste in tastes]
    columns += list(recency.popularity[: len(POPULARITIES), items])
    if recency.has_repeats:
        columns += list(repeat_terms(events, recency.clock).at(owners, items).T)
    return np.column_stack(columns)


def _regression(
    terms: Floats, owners: Positions, gains: NDArray[np.float64], names: list[str]
) -> NDArray[np.float64]:
    """Return the most probable weights, if each user picks from their shortlist by a softmax.

    `terms` is (entries, terms), sorted by the entries' `owners`. `gains` is how much each entry
    counts as a pick, or 0 if it was not picked.
    """
    from scipy.optimize import minimize  # It is slow to import, and every run imports this module.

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

    bounds = [(least, None) for least in (LEAST_WEIGHT - means) / deviations]
    found = minimize(cost, np.zeros(len(names)), jac=True, method="L-BFGS-B", bounds=bounds)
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


def in_words(influences: dict[str, float], *, has_times: bool) -> str:
    """Return a sentence on what decides the lists, given each cause's share."""
    if not influences:
        return "The latest events were too few to fit the weights, which keep their usual values."
    names = {"popularity": "recent popularity"} if has_times else {}
    first, *others, last = (
        f"{names.get(cause, cause)} ({share:.0%})"
        for cause, share in sorted(influences.items(), key=lambda entry: -entry[1])
    )
    return f"The lists go most by {first}, and then by {', '.join(others)} and {last}."
