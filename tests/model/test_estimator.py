import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from mf_triton import MatrixFactorization, read_ratings
from mf_triton.data.ratings import select
from mf_triton.errors import DataWarning, UserError
from tests.helpers import planted

USERS, ITEMS, VALUES = planted()
OLD = (USERS < 180) & (ITEMS < 75)


def rows(mask):
    return USERS[mask], ITEMS[mask], VALUES[mask]


@pytest.fixture
def model():
    return MatrixFactorization(factors=16).fit(*rows(OLD))


def test_every_way_to_pass_ratings_trains_the_same_model(model):
    frame = pd.DataFrame(dict(zip(("user", "item", "rating"), rows(OLD), strict=True)))
    frame.to_csv("r.csv", index=False)
    for given in ([frame], ["r.csv"], [frame[["user", "item"]].to_numpy(), frame["rating"]]):
        assert np.array_equal(
            clone(model).fit(*given).predict(USERS, ITEMS), model.predict(USERS, ITEMS)
        )
    assert model.predict("7", "3") == model.predict(7, 3) == model.predict(7, [3.0])


def test_unknown_ids_fall_back_and_are_flagged(model):
    mean = VALUES[OLD].mean()
    user, item = (table.to_pylist()[0] for table in (model.user_factors(), model.item_factors()))
    table = model.predict_table([user["user"]] * 2 + [999] * 2, [item["item"], 999] * 2).to_pydict()
    both = user["bias"] + item["bias"] + np.dot(user["factors"], item["factors"])
    assert table["score"] == pytest.approx(
        mean + np.array([both, user["bias"], item["bias"], 0]), abs=1e-5
    )
    assert (table["known_user"], table["known_item"]) == (
        [True, True, False, False],
        [True, False] * 2,
    )
    with pytest.warns(DataWarning, match="All the items.*unknown"):
        model.predict([1, 2], ["003", "004"])
    with pytest.raises(UserError, match="2 users but 3 items"):
        model.predict([1, 2], [1, 2, 3])


def test_scikit_learns_conventions(model):
    assert clone(model).get_params() == model.get_params()
    assert repr(model) == "MatrixFactorization(factors=16)"
    assert pickle.loads(pickle.dumps(model)).score(rows(OLD)) == model.score(rows(OLD))
    search = GridSearchCV(clone(model), {"reg": [5.0, 0.02]}, cv=2).fit(
        np.column_stack([USERS, ITEMS]), VALUES
    )
    assert search.best_params_ == {"reg": 0.02}
    with pytest.raises(UserError, match="not fitted"):
        clone(model).predict(1, 1)
    with pytest.raises(UserError, match="Did you mean factors"):
        model.set_params(factor=3)


def test_the_callback_sees_each_epoch_and_can_stop(model):
    model.fit(rows(OLD), callback=lambda epoch: epoch["epoch"] < np.int64(3))
    assert [epoch["epoch"] for epoch in model.history_] == [1, 2, 3]


def test_fold_in_solves_for_new_users_and_leaves_the_model(model):
    before, new = model.predict(USERS, ITEMS), (USERS >= 180) & (ITEMS < 75)
    given = new & (np.arange(len(USERS)) % 4 > 0)
    folded = model.fold_in(rows(given))
    assert np.array_equal(model.predict(USERS, ITEMS), before)
    assert -folded.score(rows(new & ~given)) < 0.6 * VALUES[new].std()
    user = USERS[given][0]
    assert not set(folded.recommend(user, 99)["item"].to_pylist()) & set(
        ITEMS[given & (user == USERS)]
    )
    with pytest.raises(UserError, match="None of these"):
        model.fold_in("me", ["x", "y"], [1, 2])


def test_folding_in_on_jester_is_as_good_as_training(real_files):
    ratings, random = read_ratings(real_files("jester")[0]), np.random.default_rng(0)
    held = np.isin(ratings.users, random.choice(len(ratings.user_ids), 1000, replace=False))
    hidden = held & (random.random(len(ratings)) < 0.5)
    folded = (
        MatrixFactorization().fit(select(ratings, ~held)).fold_in(select(ratings, held & ~hidden))
    )
    trained = MatrixFactorization().fit(select(ratings, ~hidden))
    assert folded.score(select(ratings, hidden)) / trained.score(select(ratings, hidden)) < 1.03


def test_partial_fit_grows_the_tables_and_keeps_what_it_knew(model):
    before = model.user_factors().to_pylist()
    model.partial_fit(rows(~OLD))
    after = model.user_factors().to_pylist()
    assert (len(after), len(model.item_factors())) == (200, 80)
    assert all(
        old == new
        for old, new in zip(before, after, strict=False)
        if old["user"] not in USERS[~OLD]
    )
    assert -model.score(rows(~OLD)) < 0.3 and -model.score(rows(OLD)) < 0.4
    for user in (0, 190):
        assert set(model.recommend(user, 99)["item"].to_pylist()) == set(range(80)) - set(
            ITEMS[user == USERS]
        )
    assert (
        model.partial_fit([("ann", "7", 5)], epochs=2)
        .predict_table(["ann", 3], 7)["known_user"]
        .to_pylist()
        == [True] * 2
    )


def test_partial_fit_outgrows_the_scale_of_a_narrow_first_batch():
    model = MatrixFactorization(factors=16).partial_fit([1, 2], [1, 1], [4.0, 4.1])
    assert -model.partial_fit(rows(OLD)).score(rows(OLD)) < 0.4


def test_the_library_imports_only_what_it_needs(model):
    model.save("m")
    script = """
import sys
from mf_triton import MatrixFactorization
model = MatrixFactorization.load("m")
model.recommend(1)
assert not {"torch", "numba"} & set(sys.modules)
model.set_params(backend="cpu").fit([(1, 1, 1)])
assert not {"hydra", "mlflow", "omegaconf", "triton"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
