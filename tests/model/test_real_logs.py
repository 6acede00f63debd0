"""What real logs have must not spoil the lists of `recipe="next"`."""

import copy
import tracemalloc
from functools import cache

import numpy as np
import pandas as pd
import pytest

from mf_triton import MatrixFactorization
from mf_triton.errors import DataWarning, UserError
from tests import logs
from tests.logs import DAY, END, frame, joined

SEEDS = range(2)
pytestmark = pytest.mark.filterwarnings("ignore:All the users asked about")


def fitted(log, seed=0, horizon=None, **features):
    options = {"horizon": horizon, "negatives": 64}
    model = MatrixFactorization(
        recipe="next", factors=16, threads=1, seed=seed, train_options=options
    )
    return model.fit(log, **features)


@cache
def model_of(log, seed):
    return fitted(log(seed=seed), seed)


def grown(model, *batches):
    model = copy.copy(model)
    for batch in batches:
        model.partial_fit(batch)
    return model


def firsts(model):
    """Each user's first item, and that of a visitor."""
    users = [*model.user_factors()["user"].to_pylist(), "visitor"]
    lists = model.recommend(users, 1, exclude_rated=False).to_pandas()
    return lists.set_index("user")["item"]


ACCOUNTS = {
    "one item": lambda: frame("bot", ["spam"] * 300, END + np.arange(300)),
    "a crawl": lambda: frame("bot", [f"spam{n}" for n in range(3000)], END + np.arange(3000)),
    "the old hit": lambda: frame("bot", ["old"] * 3000, END + np.arange(3000)),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("account", ACCOUNTS)
def test_no_one_account_moves_the_others_lists(account, seed):
    clicks, before = ACCOUNTS[account](), model_of(logs.changing_hit, seed)
    for model in (fitted(joined(logs.changing_hit(seed), clicks), seed), grown(before, clicks)):
        assert (firsts(model) == "new").mean() > 0.98


def test_one_account_does_not_make_a_log_one_of_repeats():
    log = joined(logs.genres(), frame("bot", ["0"] * 300, END + np.arange(300)))
    assert fitted(log).recommend().to_pandas().merge(log).empty


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("stray", [0, 4_102_444_800, 1000 * END])
def test_no_hundredth_of_the_times_moves_the_lists(stray, seed):
    log = logs.changing_hit(seed)
    log.loc[:59, "time"] = stray + np.arange(60)
    assert (firsts(fitted(log, seed)) == "new").mean() > 0.98


def test_stray_times_in_a_batch_leave_the_trends_and_the_next_batch_alone():
    model = grown(model_of(logs.changing_hit, 0))
    sound = frame(range(20), range(20), END + np.arange(20))
    before = model.recommend()
    with pytest.raises(UserError, match="another unit"):
        model.partial_fit(sound.assign(time=sound["time"] * np.where(sound.index < 7, 1000, 1)))
    assert model.recommend() == before
    plain = [(str(user), "5") for user in range(10)]
    model = grown(model, frame(["1"], ["1"], [4_102_444_800]), plain)
    assert (firsts(model) == "new").mean() > 0.98
    model = grown(model, frame(range(500), "newer", END + DAY + np.arange(500)))
    assert firsts(model)["visitor"] == "newer"


@pytest.mark.parametrize("seed", SEEDS)
def test_an_item_that_sold_once_or_never_is_below_those_that_sell(seed):
    features = pd.DataFrame({"item": [*map(str, range(84)), "never"], "kind": ["a"] * 85})
    model = fitted(logs.seasons(seed), seed, item_features=features)
    assert min(model._model.recency.weights.values()) > 0
    ranked = model.recommend("visitor", 100)["item"].to_pylist()
    assert {*ranked[:8]} == {*map(str, range(76, 84))} and ranked[-1] == "never"
    for user in ("visitor", "3"):
        scores = model.predict(user, ["unknown", *ranked[:-1]])
        assert scores[0] < scores[1:].min()
    model = grown(model, frame(["1"], ["once"], [END]))
    assert model.recommend(n=5)["item"].to_pylist().count("once") <= 1


@pytest.mark.parametrize("seed", range(3))
def test_a_visitor_gets_the_popular_items_of_a_long_tail(seed):
    log = logs.rows_of_items(600, 6, 0.8, seed)
    listed = fitted(log, seed, "event").recommend("visitor", 5)["item"].to_pylist()
    counts = log["item"].value_counts()
    assert counts[listed].min() >= counts.iloc[15]


@pytest.mark.parametrize("seed", range(3))
def test_a_user_with_only_features_gets_their_genre_even_after_a_new_fit(seed):
    features = pd.DataFrame({"user": np.arange(330).astype(str), "likes": list("abc") * 110})
    log = logs.genres(seed).sort_values("time")
    small = fitted(log[:1100], seed, user_features=features)
    for model in (fitted(log, seed, user_features=features), grown(small, log[1100:])):
        lists = model.recommend(features["user"][300:], 5).to_pandas()
        assert lists["known_user"].all()
        assert (lists["user"].astype(int) % 3 == lists["item"].astype(int) % 3).mean() > 0.95


def test_visits_are_fitted_and_judged_by_the_next_click():
    log = logs.anonymous_visits()
    found = fitted(log[:4500]).evaluate(log[4500:])
    assert found["ranked_users"] == 100
    assert found["recall"] > 0.95 and found["followed_baseline_recall"] > 0.95
    assert model_of(logs.changing_hit, 0)._model.recency.horizon == "period"


@pytest.mark.parametrize("seed", SEEDS)
def test_the_order_of_rows_that_share_a_time_changes_nothing(seed):
    log = logs.noise_in_baskets(seed).sort_values("time", kind="stable")
    earlier, later = (
        log[log["time"] < logs.START + 24 * DAY],
        log[log["time"] >= logs.START + 24 * DAY],
    )
    models = [
        grown(fitted(earlier.sample(frac=1, random_state=n)), later.sample(frac=1, random_state=n))
        for n in range(2)
    ]
    assert models[0].recommend() == models[1].recommend()


@pytest.mark.parametrize("recipe", ["next", "ranking"])
def test_a_history_with_one_time_is_one_visit(recipe):
    model = MatrixFactorization(recipe=recipe, factors=16, epochs=2).fit(logs.rows_of_items())
    basket = frame("kim", range(0, 200, 10), END)
    together = np.array(model.user_vectors("kim", history=basket)["vector"].to_pylist())[0, :-1]
    alone = frame(basket["item"] + " alone", basket["item"], END)
    each = np.array(model.user_vectors(alone["user"], history=alone)["vector"].to_pylist())
    mean = each.mean(axis=0)[:-1]
    assert together @ mean / np.linalg.norm(together) / np.linalg.norm(mean) > 0.9999


@pytest.mark.parametrize("seed", SEEDS)
def test_a_batch_that_is_sent_twice_counts_once(seed):
    log = logs.own_favourites(seed)
    model, batch = fitted(log[:5000], seed), log[5000:]
    once = grown(model, batch).recommend()
    assert grown(model, batch, batch).recommend() == once
    overlapping = grown(model, joined(batch, batch, log[4000:5000]))
    assert len(overlapping._model.recency.timelines.items) == len(log)
    assert fitted(joined(log[:5000], log[4000:5000]), seed).recommend() == model.recommend()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("log", [logs.own_favourites, logs.rows_of_items])
@pytest.mark.parametrize("cuts", [[30], [30, 700, 1500, 2800, 3500, 4200, 4900]])
def test_a_model_that_grew_is_close_to_one_fit(log, cuts, seed):
    events = log(seed=seed).sort_values("time")
    first, *batches = (events[a:b] for a, b in zip([0, *cuts], [*cuts, 5400], strict=True))
    first = joined(
        first, first[:1].assign(item="0", time=logs.START - 1)
    )  # Someone has two events.
    whole = fitted(joined(first, *batches), seed).evaluate(events[5400:])["ndcg"]
    assert grown(fitted(first, seed), *batches).evaluate(events[5400:])["ndcg"] > 0.93 * whole


def test_events_that_the_model_has_seen_are_not_taken_for_repeats(recwarn):
    log = logs.own_favourites()
    honest = fitted(log[:5400])
    honest.evaluate(log[5400:])
    assert not recwarn.list
    for seen in (log[5300:], log[5000:5400][["user", "item"]]):
        with pytest.warns(DataWarning, match="also in training, which flatters"):
            honest.evaluate(seen)


def test_a_log_with_one_time_but_for_a_few_strays_is_refused():
    log = logs.genres().assign(time=END)
    log.loc[0, "time"] = 0
    with pytest.raises(UserError, match="same time, but for 1"):
        fitted(log)


def test_many_lists_for_a_user_with_many_events_take_little_memory():
    many = frame("0", np.arange(100_000) % 300, END + np.arange(100_000))
    model = grown(model_of(logs.own_favourites, 0))
    model.set_params(epochs=1).partial_fit(many)
    tracemalloc.start()
    lists = model.recommend(["0"] * 60, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(lists) == 180 and peak < 60e6
