"""Default settings on data that is weak or skewed, and a model that is given more."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV, KFold

from mf_triton import MatrixFactorization, read_ratings
from mf_triton.errors import DataWarning, UserError
from tests.helpers import clicks, planted


def halves(users, items, ratings=None):
    frame = pd.DataFrame({"user": users, "item": items, "rating": ratings}).dropna(axis=1)
    held = np.random.default_rng(1).random(len(frame)) < 0.2
    return frame[~held], frame[held]


def fitted(data, **params):
    return MatrixFactorization(backend="cpu", threads=1, **params).fit(data)


@pytest.mark.parametrize("kind", ["noise", "rare ones", "heavy tail"])
def test_weak_ratings_do_no_worse_than_the_mean(kind):
    (users, items, ratings), random = planted(600, 400, 30_000), np.random.default_rng(0)
    values = {
        "noise": random.integers(1, 6, len(users)),
        "rare ones": random.random(len(users)) < 0.01,
        "heavy tail": np.ceil(np.exp(ratings / 2 + random.normal(0, 1.5, len(users)))),
    }
    train, test = halves(users, items, values[kind].astype(float))
    with pytest.warns(DataWarning, match="was learnt beyond the users' and items' biases"):
        found = fitted(train).evaluate(test)
    assert found["rmse"] < 1.005 * found["mean_baseline_rmse"]
    if kind != "heavy tail":
        unguarded = fitted(train, train_options={"safeguard": False}).evaluate(test)
        assert unguarded["rmse"] > 1.02 * found["mean_baseline_rmse"]


def test_a_model_that_earns_its_trust_is_left_alone():
    train = halves(*planted())[0]  # It has no biases, so its first epoch looks weak.
    guarded, plain = (fitted(train, train_options={"safeguard": x}) for x in (True, False))
    assert guarded.history_[0]["train_rmse"] > 0.95 * train.rating.std()
    assert guarded.item_factors() == plain.item_factors()


def test_three_random_events_a_user_do_no_worse_than_popularity():
    chances = 1 / (np.arange(300) + 10)
    items = np.random.default_rng(0).choice(300, 6000, p=chances / chances.sum())
    train, test = halves(*np.unique([np.arange(2000).repeat(3), items], axis=1))
    with pytest.warns(DataWarning, match="Nothing was learnt beyond popularity"):
        fitted(train, recipe="ranking", factors=32).save("m")
    model = MatrixFactorization.load("m")
    for updated in (model, copy.copy(model).partial_fit(train[:5], epochs=1)):
        found = updated.evaluate(test)
        assert found["ndcg"] > 0.99 * found["popularity_baseline_ndcg"]


def test_the_prior_costs_nothing_where_a_few_items_have_most_ratings():
    random = np.random.default_rng(0)
    users, items = np.nonzero(random.random((1500, 50)) < random.beta(0.8, 1.2, (1500, 1)))
    busy, popular = random.lognormal(0, 1.6, 1500), 1 / (np.arange(2000) + 30)
    tail = [random.choice(len(x), 6500, p=x / x.sum()) for x in (busy, popular)]
    users, items = np.unique([np.r_[users, tail[0]], np.r_[items, 50 + tail[1]]], axis=1)
    p, q = random.normal(0, 0.35, (1500, 5)), random.normal(0, 0.35, (2050, 5))
    ratings = p[users, 0] + q[items, 0] + (p[users] * q[items])[:, 1:].sum(1)
    train, test = halves(users, items, ratings + random.normal(3, 0.7, len(users)))
    without, usual = (
        -sum(
            fitted(train, seed=seed, train_options={"prior": x, "safeguard": False}).score(test)
            for seed in range(4)
        )
        for x in (0, 0.7)
    )
    assert usual < 1.001 * without


@pytest.fixture(scope="module")
def stars():
    users, items, ratings = planted()
    return fitted(
        (users, items, ratings.clip(1, 5)), factors=16, epochs=3, train_options={"safeguard": False}
    )


def test_a_small_batch_does_not_move_the_scale(stars):
    after = copy.copy(stars).partial_fit([(999, 1, 5.0), (999, 2, 1.0)])
    others = np.arange(200), np.full(200, 5)
    assert np.array_equal(after.predict(*others), stars.predict(*others))
    assert after._model.mean == stars._model.mean


@pytest.mark.parametrize("method", ["partial_fit", "fold_in"])
@pytest.mark.parametrize("slip", [55, 999, -40])
def test_a_rating_far_off_the_scale_is_refused(stars, method, slip):
    model = copy.copy(stars)
    with pytest.raises(UserError, match=f"of {slip}"):
        getattr(model, method)([(999, 1, 5.0), (999, 2, slip), (999, 3, 4.0)])
    assert model._model is stars._model


def test_threads_that_update_lose_nothing_and_readers_see_whole_models(stars):
    model = copy.copy(stars)

    def work(n):
        if n % 2:
            return model.partial_fit([(1000 + n, 1000 + n, 4.0), (1000 + n, 1, 2.0)], epochs=1)
        for _ in range(20):
            lists = model.recommend(n=1)
            assert len(set(lists["user"].to_pylist())) == len(lists)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))
    assert (len(model.user_factors()), len(model.item_factors())) == (208, 88)
    assert pickle.loads(pickle.dumps(model)).user_factors() == model.user_factors()


def test_a_model_keeps_how_its_events_were_defined():
    users, items = clicks()
    frame = pd.DataFrame({"user": users, "item": items, "stars": 5, "note": ""})
    frame = frame.rename(columns={"stars": "verdict"})
    events = read_ratings(frame, rating_column="verdict", positive_from=4)
    fitted(events, recipe="ranking", factors=16).save("m")
    model = MatrixFactorization.load("m")
    rows = [(999, item, 5 if item % 3 == 0 else 1) for item in range(12)]
    liked = [row[:2] for row in rows if row[2] == 5]
    named = pd.DataFrame(rows, columns=["user", "item", "verdict"])
    for later in (rows, named, named.rename(columns={"verdict": "rating"}), read_ratings(rows)):
        assert model.fold_in(later).user_factors() == model.fold_in(liked).user_factors()
    assert model.evaluate([(0, *row[1:]) for row in rows], n=90)["ratings"] == 4
    assert model.partial_fit(rows, epochs=1)._model.counts("user")[-1] == 4
    assert model.partial_fit(rows, epochs=1)._model.definition == events.definition
    with pytest.raises(UserError, match="tells its events by a rating"):
        model.fold_in(named.rename(columns={"verdict": "mark"}))


def test_a_repeated_item_is_relevant_once():
    model = fitted(clicks(), recipe="ranking", factors=16, epochs=2)
    best = model.recommend(range(20), 1).select(["user", "item"])
    thrice = read_ratings(pd.concat([best.to_pandas()] * 3), duplicates="keep")
    assert model.evaluate(thrice)["recall"] == 1


def test_a_search_whose_folds_share_no_user_is_refused():
    pairs, model = np.column_stack(clicks(60)), MatrixFactorization(recipe="ranking", epochs=1)
    search = GridSearchCV(model, {"factors": [16]}, error_score="raise", refit=False)
    with pytest.raises(UserError, match="shuffle"), pytest.warns(DataWarning):
        search.fit(pairs)
    assert search.set_params(cv=KFold(2, shuffle=True, random_state=0)).fit(pairs).best_score_ > 0


def test_the_models_scale_tells_a_later_rating_from_a_mark_for_none():
    users, items, ratings = planted()
    stars = fitted((users, items, np.clip(ratings.round(), 1, 5)), epochs=1)
    for call in (stars.partial_fit, stars.evaluate, stars.fold_in):
        with pytest.raises(UserError, match="-1 often means"):
            call([(0, 1, -1), (0, 2, 4)])
    batch = [("new", item, value) for item, value in enumerate([-1, 0, 1, 2, 3, 4])]
    signed = fitted((users, items, ratings - ratings.mean()), epochs=1)
    assert "new" in signed.partial_fit(batch).user_factors()["user"].to_pylist()


def test_times_beside_the_pairs_settle_repeats():
    pairs = pd.DataFrame({"user": [1, 1, 2], "item": [1, 1, 2], "timestamp": [9, 5, 7]})
    model = MatrixFactorization(backend="cpu", epochs=1).fit(pairs, [1, 5, 2])
    assert model._model.mean == 1.5


def test_a_batch_without_an_event_changes_nothing():
    model = fitted(read_ratings(planted(), positive_from=3), recipe="ranking", epochs=1)
    before = model.item_factors()
    with pytest.warns(DataWarning, match="Nothing was trained"):
        model.partial_fit(pd.DataFrame({"user": [0], "item": [1], "rating": [1]}))
    assert model.item_factors() == before


def test_a_matrix_as_lists_is_not_taken_for_rows():
    with pytest.raises(UserError, match="3 x 4 matrix"):
        fitted([[5, 3, 0, 1], [4, 0, 0, 1], [1, 1, 0, 5]])
