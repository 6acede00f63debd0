"""Next-pick models: what they learn from order, trends and repeats, and their life afterwards."""

import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from mf_triton import MatrixFactorization, read_ratings
from mf_triton.errors import UserError
from mf_triton.model.timelines import Timelines
from mf_triton.training.next import pairs
from tests.helpers import walks

ITEMS = 60


def fitted(events, **params):
    return MatrixFactorization(recipe="next", factors=16, threads=1, **params).fit(events)


def without_last(events):
    """The earlier events, and each user's last."""
    users = events["user"].to_numpy()
    is_last = np.append(users[1:] != users[:-1], True)
    return events.filter(~is_last), events.filter(is_last)


@pytest.fixture(scope="module")
def model():
    return fitted(without_last(walks())[0])


@pytest.fixture(scope="module")
def shop():
    """Synthetic visits, in which each customer mostly buys their own three items again."""
    random = np.random.default_rng(0)
    own = random.integers(0, ITEMS, (200, 3))
    users = np.tile(np.arange(200), 12)
    items = own[users, random.integers(0, 3, len(users))]
    items = np.where(random.random(len(users)) < 0.2, random.integers(0, ITEMS, len(users)), items)
    return own, fitted(pa.table({"user": users, "item": items, "time": np.arange(len(users))}))


def test_order_is_learnt_where_ranking_cannot(model):
    earlier, last = without_last(walks())
    plain = MatrixFactorization(recipe="ranking", factors=16).fit(earlier)
    assert model.evaluate(last, n=1)["recall"] > 0.7 > 0.45 > plain.evaluate(last, n=1)["recall"]
    weights = model._model.recency.weights
    assert weights["recent_taste"] > weights["lasting_taste"] and "had_before" not in weights


@pytest.mark.parametrize(
    ("method", "precision"),
    [("fp32", "fp16"), ("mem_quant", "bf16_sr"), ("switching", "fp16"), ("mascot", "int8")],
)
def test_every_precision_learns_it(method, precision):
    earlier, last = without_last(walks())
    assert fitted(earlier, method=method, precision=precision).evaluate(last, n=1)["recall"] > 0.7


def test_both_back_ends_learn_it(backend):
    earlier, last = without_last(walks(users=60, items=20, each=6))
    model = fitted(earlier, backend=backend, epochs=3, train_options={"negatives": 64})
    assert model.evaluate(last, n=2)["recall"] > 0.7


def test_repeats_are_offered_only_where_the_log_has_them(model, shop):
    own, bought = shop
    first = bought.recommend(n=1)
    assert np.mean([x["item"] in own[x["user"]] for x in first.to_pylist()]) > 0.95
    fresh = bought.recommend(n=1, exclude_rated=True).to_pylist()
    assert np.mean([x["item"] in own[x["user"]] for x in fresh]) < 0.1
    had = set(without_last(walks())[0].filter(pa.compute.field("user") == 0)["item"].to_pylist())
    assert not had & set(model.recommend(0, ITEMS)["item"].to_pylist())
    assert had < set(model.recommend(0, ITEMS, exclude_rated=False)["item"].to_pylist())


def test_a_new_user_gets_what_is_popular_now():
    random = np.random.default_rng(0)
    items, times = random.integers(2, ITEMS, 6000), np.arange(6000)
    is_hit = random.random(6000) < np.where(times < 4800, 0.3, 0.15)
    items[is_hit] = times[is_hit] >= 4800  # Item 0 has more events, and item 1 the later ones.
    model = fitted(pa.table({"user": times // 3, "item": items, "time": times}))
    assert model.recommend([0, -5], 1).to_pylist()[1]["item"] == 1


def test_every_way_to_a_score_agrees(model, shop):
    for one in (model, shop[1]):
        every = one.recommend(n=3)
        alone = pa.concat_tables([one.recommend(user, 3) for user in (0, 1)])
        assert alone["item"] == every["item"][:6]
        assert alone["score"].to_numpy() == pytest.approx(every["score"][:6].to_numpy(), abs=1e-4)
        scores = one.predict(every["user"], every["item"])
        assert scores == pytest.approx(every["score"].to_numpy(), abs=1e-4)


def test_a_history_is_the_sum_that_training_used(model):
    own = without_last(walks())[0].filter(pa.compute.field("user") == 0)["item"].to_pylist()
    known, visitor = (
        np.array(model.user_vectors(user, history=history)["vector"][0].as_py()[:-1])
        for user, history in ((0, None), (-1, {-1: own}))
    )
    row = model._model.users.factors[:1][0] * model._model.recency.weights["lasting_taste"]
    assert known - visitor == pytest.approx(row, abs=1e-4)
    assert model.recommend(-1, 1, history={-1: [30, 7]})["item"].to_pylist() == [8]


def test_a_file_and_a_pickle_give_the_same_lists(model, shop):
    for one in (model, shop[1]):
        one.save("m")
        for twin in (MatrixFactorization.load("m"), pickle.loads(pickle.dumps(one))):
            assert twin.recommend(history={0: [5]}) == one.recommend(history={0: [5]})
    model.save("m", precision="int8")
    same = MatrixFactorization.load("m").recommend(n=1)["item"].to_numpy()
    assert np.mean(same == model.recommend(n=1)["item"].to_numpy()) > 0.95


def test_partial_fit_moves_users_on_and_learns_a_new_items_place(model):
    later = pickle.loads(pickle.dumps(model))
    newcomers = [(user, item) for user in range(1000, 1060) for item in (20, 777)]
    later.partial_fit([*newcomers, (0, 38), (0, 39), (0, 40)])
    assert 41 in later.recommend(0, 2)["item"].to_pylist()
    assert 777 in later.recommend(-1, 2, history={-1: [20]})["item"].to_pylist()
    assert later._model.recency.weights == model._model.recency.weights


def test_fold_in_keeps_the_order_of_events(model):
    assert model.fold_in([(-1, 30), (-1, 7)]).recommend(-1, 1)["item"].to_pylist() == [8]


def test_times_in_another_unit_are_refused():
    events = walks(users=50)
    model = fitted(events.append_column("time", pa.array(1.6e9 + np.arange(len(events)))))
    with pytest.raises(UserError, match="another unit"):
        model.partial_fit(pa.table({"user": [1], "item": [2], "time": [1.7e12]}))


def test_times_decide_the_order_whatever_that_of_the_rows():
    events = walks(users=80)
    events = events.append_column("time", pa.array(np.arange(len(events))))
    shuffled = events.take(np.random.default_rng(0).permutation(len(events)))
    assert fitted(events).recommend() == fitted(shuffled).recommend()


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"user": [1, 2, 3]}, {}, "Every user has one event"),
        ({"user": [1, 1, 2], "time": [5, 5, 5]}, {}, "same time"),
        ({"user": [1, 1, 2]}, {"horizon": "period"}, "needs times"),
        ({"user": [1, 1, 2]}, {"popularity": 0.1}, "no meaning under train=next"),
    ],
)
def test_no_order_to_learn_from_is_an_error(columns, options, message):
    with pytest.raises(UserError, match=message):
        fitted(pa.table(columns | {"item": [1, 2, 3]}), train_options=options)


def test_pairs_by_hand():
    users, items = np.array([0, 0, 0, 1, 1, 1]), np.array([0, 1, 2, 0, 0, 0])
    events = Timelines.of_events(2, users, items, np.ones(6, "f"))
    wanted = [[1, 1, 1], [3, 0, 0], [2 + pairs.FADE, 1, pairs.FADE], [0, 0, 1], [0, 0, 0]]
    assert pairs.training_pairs(events, 3, 0).toarray() == pytest.approx(np.array(wanted))


def test_kinds_of_event_have_their_weights():
    Path("log.csv").write_text("user,item,event\na,x,view\na,y,buy\nb,x,buy\nb,y,return\n")
    weights = {"view": 1, "buy": 5, "return": 0}
    with pytest.warns(UserWarning):
        events = read_ratings("log.csv", event_column="event", event_weights=weights)
    assert sorted(events.values) == [1, 5, 5]
    with pytest.raises(UserError, match="return"):
        read_ratings("log.csv", event_column="event", event_weights={"view": 1, "buy": 5})
