"""A model that is trained with a ranking loss, in the library."""

import copy
import pickle

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from scipy import sparse
from sklearn.model_selection import GridSearchCV, KFold

from mf_triton import MatrixFactorization, read_ratings
from mf_triton.data.assembly import assemble
from mf_triton.errors import DataWarning, UserError
from mf_triton.ops.cpu import ranking_backend
from mf_triton.training.ranking import evaluator as ranking_evaluation
from mf_triton.training.ranking import replay
from mf_triton.training.ranking.temperature import choose_temperature, walk_gain
from tests.helpers import clicks, planted, write_clicks

USERS, ITEMS = clicks()
HELD = np.random.default_rng(0).random(len(USERS)) < 0.15
TRAIN, TEST = (USERS[~HELD], ITEMS[~HELD]), (USERS[HELD], ITEMS[HELD])


def ranking(**params):
    return MatrixFactorization(**{"recipe": "ranking", "factors": 16, "backend": "cpu"} | params)


def factors_of(model, side="item"):
    table = getattr(model, f"{side}_factors")()
    return dict(zip(table[side].to_pylist(), table["factors"].to_pylist(), strict=True))


def top(model, user, n=10):
    return np.array(model.recommend(user, n)["item"])


@pytest.fixture(scope="module")
def model():
    return ranking().fit(*TRAIN, valid=TEST)


@pytest.mark.parametrize("loss", ["softmax", "bpr"])
def test_it_beats_the_most_popular(loss):
    fitted = MatrixFactorization(factors=16, backend="cpu", train_options={"loss": loss}).fit(
        *TRAIN
    )
    found = fitted.evaluate(*TEST)
    assert found["n"] == 20 and "rmse" not in found and fitted.score(*TEST) == found["ndcg"]
    assert found["ndcg"] > 1.4 * found["popularity_baseline_ndcg"]


def test_an_epochs_metrics_are_those_of_evaluate(model):
    last, found = model.history_[-1], model.evaluate(*TEST)
    for name in ("recall", "ndcg"):
        assert last[f"valid_{name}"] == pytest.approx(found[name])
        assert last[f"valid_baseline_{name}"] == pytest.approx(found[f"popularity_baseline_{name}"])


def test_an_epoch_judges_a_fixed_sample_of_many_users(monkeypatch):
    monkeypatch.setattr(ranking_evaluation, "SAMPLED_USERS", 40)
    fitted = ranking(epochs=2).fit(*TRAIN, valid=TEST)
    known = np.unique(TEST[0])
    chosen = np.isin(TEST[0], np.random.default_rng(0).permutation(known)[:40])
    wanted = fitted.score(TEST[0][chosen], TEST[1][chosen])
    assert fitted.history_[-1]["valid_ndcg"] == pytest.approx(wanted) != fitted.score(*TEST)


def test_early_stopping_keeps_the_highest_ndcg():
    fitted = ranking(epochs=200, patience=3).fit(*TRAIN, valid=TEST)
    curve = [epoch["valid_ndcg"] for epoch in fitted.history_]
    assert np.argmax(curve) == len(curve) - 4 and fitted.score(*TEST) == pytest.approx(max(curve))


def test_every_form_of_the_same_events_gives_the_same_model():
    counts = 1 + (USERS + ITEMS) % 3
    frame = pd.DataFrame({"user": USERS, "item": ITEMS})
    frame.loc[frame.index.repeat(counts)].assign(time=1).to_csv("events.csv", index=False)
    forms = [
        (USERS, ITEMS, counts),
        (USERS.repeat(counts).tolist(), tuple(ITEMS.repeat(counts))),
        (frame, counts),
        (np.column_stack([USERS, ITEMS]).repeat(counts, axis=0),),
        (list(zip(USERS, ITEMS, counts, strict=True)),),
        (frame.assign(plays=counts, rating=-1.0),),
        (sparse.coo_array((counts, (USERS, ITEMS))),),
        ("events.csv",),
        (read_ratings("events.csv"),),
    ]
    first, *others = (ranking(epochs=1).fit(*form).predict(USERS, ITEMS) for form in forms)
    assert all(np.array_equal(first, other) for other in others)
    plain = ranking(epochs=1).fit(frame).predict(USERS, ITEMS)
    unweighted = ranking(epochs=1, train_options={"weighting": "none"}).fit(frame, counts)
    assert np.array_equal(unweighted.predict(USERS, ITEMS), plain)
    assert not np.array_equal(first, plain)


def test_one_obsession_does_not_rule_a_users_list():
    users, items = (np.append(column, 0) for column in TRAIN)
    items[-1], counts = 31, np.append(np.ones(len(TRAIN[0])), 100)  # of another taste than theirs
    damped, linear = (
        ranking(train_options={"weighting": weighting}).fit(users, items, counts)
        for weighting in ("log", "linear")
    )
    assert np.mean(top(damped, 0) % 3 == 0) > 0.5 > np.mean(top(linear, 0) % 3 == 0)


def test_a_stranger_gets_popular_items_until_two_favourites_are_folded_in(model):
    with pytest.warns(DataWarning, match="unknown"):
        offered = top(model, "kim")
    counts = np.bincount(TRAIN[1])
    assert counts[offered].tolist() == sorted(counts, reverse=True)[:10]
    own = top(model.fold_in("kim", [40, 43]), "kim")
    assert np.mean(own % 3 == 1) >= 0.9 > np.mean(offered % 3 == 1) and not {40, 43} & set(own)


def test_folded_in_users_are_served_nearly_as_well_as_trained_ones(model):
    assert model.fold_in(*TRAIN).score(*TEST) > 0.9 * model.score(*TEST)


def test_similar_items_share_a_taste(model):
    table = model.similar_items(range(30), 5)
    assert np.mean((np.array(table["item"]) - np.array(table["similar_item"])) % 3 == 0) > 0.95


@pytest.mark.parametrize("sampled", [replay.FEWEST_SAMPLED, 300])
def test_partial_fit_adds_rows_and_leaves_the_others(model, monkeypatch, sampled):
    monkeypatch.setattr(replay, "FEWEST_SAMPLED", sampled)
    new = [("kim", 2), ("kim", 5), ("kim", 8), *((user, "new") for user in range(1, 60, 3))]
    updated = copy.copy(model).partial_fit(new)
    for side, touched in (("user", map(str, range(1, 60, 3))), ("item", "258")):
        before, after = factors_of(model, side), factors_of(updated, side)
        assert {str(x) for x in before if before[x] != after[str(x)]} == set(touched)
    assert np.mean(top(updated, "kim").astype(int) % 3 == 2) >= 0.9
    fans, others = (updated.predict(range(first, 300, 3), "new").mean() for first in (61, 62))
    assert fans > others + 0.2 and updated.score(*TEST) > 0.95 * model.score(*TEST)
    assert not set(top(updated, 1, 90)) & {"new", *map(str, TRAIN[1][TRAIN[0] == 1])}


def test_it_is_saved_pickled_and_exported_whole(model):
    model.save("model")
    for again in (MatrixFactorization.load("model"), pickle.loads(pickle.dumps(model))):
        assert again.recommend().equals(model.recommend())
        assert again.evaluate(*TEST) == model.evaluate(*TEST)
    (user,), items = (
        pq.read_table(path).to_pylist() for path in model.fold_in(0, [3]).export("out")
    )
    scores = [item["bias"] + np.dot(user["factors"], item["factors"]) for item in items]
    wanted = model.fold_in(0, [3]).predict(0, [item["item"] for item in items])
    assert scores == pytest.approx(wanted, abs=1e-6)


def test_a_search_in_scikit_learn_goes_by_ndcg():
    search = GridSearchCV(
        ranking(epochs=3), {"lr": [1e-4, 1.5]}, cv=KFold(2, shuffle=True, random_state=0)
    )
    assert search.fit(np.column_stack(TRAIN)).best_params_ == {"lr": 1.5}


@pytest.mark.parametrize("threads", [2, 3])
def test_a_seed_and_a_thread_count_decide_the_result(monkeypatch, model, threads):
    monkeypatch.setattr(ranking_backend, "SMALLEST_BLOCK", 1)
    monkeypatch.setattr(ranking_backend, "FEWEST_ITEMS", 16)
    first, again, other = (ranking(threads=threads, seed=x).fit(*TRAIN) for x in (0, 0, 1))
    assert factors_of(first) == factors_of(again) != factors_of(other)
    assert factors_of(first) != factors_of(model) and first.score(*TEST) > 0.9 * model.score(*TEST)


def test_the_temperature_falls_as_tastes_differ():
    def temperature(users, items):
        dataset = assemble(read_ratings((users, items), implicit=True))
        return choose_temperature(dataset, np.bincount(dataset.items))

    shuffled = np.random.default_rng(0).permutation(ITEMS)
    apart = ITEMS + 100 * (USERS % 10)
    assert temperature(USERS, apart) < temperature(USERS, ITEMS) < temperature(USERS, shuffled)


def test_the_walks_gain_by_hand():
    # Two circles, each of three users who share two items. With a pair left out, its item has 2
    # of the 12, and the walk is sure to reach it: (1 + 6) / 2 times as likely.
    pairs = [(user, user // 3 * 2 + n) for user in range(6) for n in range(2)]
    dataset = assemble(read_ratings(pairs, implicit=True))
    assert walk_gain(dataset, np.bincount(dataset.items)) == pytest.approx(np.log(3.5))


@pytest.mark.parametrize(
    "pairs", [[("a", "x")], [("a", "x"), ("a", "y")], [("a", "x"), ("b", "x")]]
)
def test_the_least_data(pairs):
    assert np.isfinite(ranking().fit(pairs).predict(pairs)).all()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        *(({"method": name}, f"method={name} quantises") for name in ("mpt", "muppet", "afp")),
        ({"reg": 0.1}, "train.reg=0.1 has no meaning under train.loss=softmax"),
        ({"schedule": "bold_driver"}, "train.schedule=bold_driver has no meaning"),
        ({"recipe": "default", "train_options": {"negatives": 64}}, "Add train=ranking"),
        ({"train_options": {"temperature": 0.001}}, "at least 0.03"),
    ],
)
def test_what_a_loss_cannot_use_is_refused_by_name(params, message):
    with pytest.raises(UserError, match=message):
        ranking(**params).fit(*TRAIN)


def test_a_model_keeps_its_kind(model):
    with pytest.raises(UserError, match="trained with a ranking loss"):
        copy.copy(model).set_params(recipe="default").partial_fit(*planted())


def test_other_mistakes(model):
    write_clicks()
    with pytest.raises(UserError, match="equally long"):
        ranking().fit("clicks.csv", "clicks.csv")
    with pytest.raises(UserError, match="folded-in model"):
        model.fold_in("kim", [1]).partial_fit("kim", [2])
    with pytest.raises(UserError, match="relevant_from needs ratings"):
        model.evaluate(*TEST, relevant_from=4)


def test_the_squared_loss_points_to_ranking():
    write_clicks()
    for data in ("clicks.csv", TRAIN, read_ratings("clicks.csv")):
        with pytest.raises(UserError, match="train=ranking"):
            MatrixFactorization().fit(data)
    with pytest.warns(DataWarning, match="Every rating is 1.*train=ranking"):
        MatrixFactorization(factors=16, epochs=1, backend="cpu").fit(*TRAIN, np.ones(len(TRAIN[0])))
