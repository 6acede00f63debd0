"""The prior, features for rows with no rating, nightly updates and warm starts."""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from mf_triton import MatrixFactorization, read_ratings
from mf_triton.data.assembly import assemble
from mf_triton.data.describing import read_features
from mf_triton.errors import DataWarning, UserError
from mf_triton.training.patterns import find_patterns
from tests.helpers import clicks

KINDS = np.array(["a", "b", "c"])


def tastes(seed=0, **shape):
    """Synthetic ratings in which users tend to choose, and like, the items with their remainder."""
    (users, items), random = clicks(**shape), np.random.default_rng(seed)
    items = np.where(random.random(len(items)) < 0.4, random.permutation(items), items)
    ratings = 2 + 2 * (users % 3 == items % 3) + items % 2
    frame = pd.DataFrame(
        {"user": users, "item": items, "rating": ratings + random.normal(0, 0.3, len(users))}
    )
    held = random.random(len(frame)) < 0.2
    return frame[~held], frame[held]


TRAIN, TEST = tastes(users=900, items=300, each=16)
ITEMS = pd.DataFrame(
    {"item": range(300), "kind": KINDS[np.arange(300) % 3], "odd": np.arange(300) % 2}
)


def fitted(data=TRAIN, prior=0.7, **features):
    return MatrixFactorization(factors=16, backend="cpu", train_options={"prior": prior}).fit(
        data, **features
    )


@pytest.fixture(scope="module")
def model():
    return fitted()


def test_patterns_are_the_svd_of_the_scaled_pairs():
    dataset = assemble(read_ratings(TRAIN))
    pairs = np.zeros((len(dataset.user_ids), len(dataset.item_ids)))
    pairs[dataset.triples()[:2]] = 1
    scales = pairs.sum(0) ** -0.25
    u, s, v = np.linalg.svd(pairs * pairs.sum(1, keepdims=True) ** -0.5 * scales, False)
    found = find_patterns(dataset, pairs.sum(0), np.arange(len(pairs)), threads=2)
    for ours, wanted in ((found.users, u * s), (found.items, scales[:, None] * v.T)):
        span, leading = np.linalg.qr(ours[:, :3].astype(float))[0], np.linalg.qr(wanted[:, :3])[0]
        assert np.linalg.svd(span.T @ leading)[1].min() > 0.97
    assert np.linalg.norm(found.users[:, :3].astype(float), axis=0) == pytest.approx(
        s[:3], rel=0.02
    )


def test_the_prior_lowers_the_error_and_has_its_phase(model):
    assert -model.score(TEST) < 0.95 * -fitted(prior=0).score(TEST)
    assert ["seconds/prior" in epoch for epoch in model.history_[:4]] == [False, True] * 2


def test_fold_in_starts_from_the_saved_prior():
    new = TRAIN.user % 10 == 0
    fitted(TRAIN[~new]).save("m")
    model, test = MatrixFactorization.load("m"), TEST[TEST.user % 10 == 0]
    with_prior = -model.fold_in(TRAIN[new]).score(test)
    model._fitted = replace(model._fitted, prior=None)
    assert with_prior < 0.98 * -model.fold_in(TRAIN[new]).score(test)


def test_an_item_with_features_and_no_rating_is_predicted_and_recommended():
    cold = TRAIN.item % 10 == 3
    plain, described = fitted(TRAIN[~cold]), fitted(TRAIN[~cold], item_features=ITEMS)
    described.save("m")
    described = MatrixFactorization.load("m")
    with pytest.warns(DataWarning, match="unknown"):
        assert -described.score(TRAIN[cold]) < 0.7 * -plain.score(TRAIN[cold])
    assert described.recommend(2, candidates=[13, 23])["item"].to_pylist() == [23, 13]
    assert described.partial_fit(TRAIN[cold]).predict_table(2, 23)["known_item"][0].as_py()


def test_a_ranking_model_takes_features_of_both_sides():
    users, items = clicks()
    known, people = (
        (users < 270) & (items < 81),
        {"user": range(300), "kind": KINDS[np.arange(300) % 3]},
    )
    model = MatrixFactorization(recipe="ranking", factors=16)
    model.fit(users[known], items[known], user_features=people, item_features=ITEMS[:90])
    lists = model.recommend(range(270, 300), 3, candidates=range(81, 90))
    assert (lists["user"].to_numpy() % 3 == lists["item"].to_numpy() % 3).all()
    assert len(model.partial_fit([(299, 85)]).recommend(299)) == 10


def test_useless_features_change_nothing(model):
    random = np.random.default_rng(0)
    useless = {
        "item": range(400),
        "store": KINDS[random.integers(3, size=400)],
        "x": random.random(400),
    }
    described = fitted(item_features=useless)
    assert np.array_equal(described.predict([1, 1], [5, 399]), model.predict([1, 1], [5, 399]))


def test_the_forms_of_features_agree():
    known = pa.array(["1", "2", "3"], pa.large_string())
    Path("f.csv").write_text(
        '\ufefftitle;Movie ID;tags;year\r\n"A;b";1;x|y;1990\r\n'
        "B;2; x ;NA\r\nC;3;y;1990\r\nD;4;;2000\r\n;;;\r\n"
    )
    lists = {
        "item": [1, 2, 3, 4],
        "tags": [["x", "y"], ["x"], ["y"], None],
        "year": [1990, None, 1990, 2000],
    }
    long = {
        "item": [1, 1, 1, 2, 3, 4],
        "tag": [*"xyyxy", None],
        "year": [1990, 1990, None, None, 1990, 2000],
    }
    for source in "f.csv", pa.table(lists), pd.DataFrame(long).set_index("item"):
        assert read_features(source, "item", known).dense(slice(4)).tolist() == [
            [1, 1, 1],
            [1, 0, 0],
            [0, 1, 1],
            [0, 0, 0],
        ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("item\n1\n", "must have ids and features"),
        ("name,kind\nx,a\n", "No item in the column name"),
        ("item,kind\n1,a,b\n", "cannot be read"),
    ],
)
def test_bad_features_are_refused(content, message):
    Path("f.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        fitted(item_features="f.csv")


def test_a_new_rating_counts_for_one_among_a_rows_earlier_ones(model):
    user, item = TRAIN.user.value_counts().index[0], TRAIN.item.value_counts().index[0]
    before = model.predict(user, item)[0]
    after = copy.copy(model).partial_fit([(user, item, before - 2)]).predict(user, item)[0]
    assert 0.05 < (before - after) / 2 < 0.35


@pytest.mark.parametrize("name", ["ml-latest-small", "movietweetings"])
def test_nightly_updates_close_most_of_the_gap_to_a_refit(real_files, name):
    train, test = real_files(name)
    style = {"sep": "::", "engine": "python", "header": None} if name == "movietweetings" else {}
    rows = pd.read_csv(train, dtype=str, **style).set_axis(["user", "item", "rating", "t"], axis=1)
    rows, old = rows.iloc[rows.t.astype(int).argsort()], int(0.8 * len(rows))
    refit, model = (MatrixFactorization(backend="cpu").fit(x) for x in (rows, rows[:old]))
    stale = model.score(test)
    for night in np.array_split(np.arange(old, len(rows)), 10):
        model.partial_fit(rows.iloc[night])
    assert (model.score(test) - stale) / (refit.score(test) - stale) > 0.5


def test_films_with_no_rating_are_predicted_from_genres_and_year(real_files):
    train = real_files("ml-latest-small")[0]
    rows, films = pd.read_csv(train), pd.read_csv(train.with_name("movies.csv"))
    films["year"], cold = films.title.str.extract(r"\((\d{4})\)\s*$"), rows.movieId % 10 == 0
    model = MatrixFactorization(backend="cpu").fit(rows[~cold], item_features=films)
    assert -model.score(rows[cold]) <= 0.925


def test_rows_that_have_stalled_are_not_pulled_for_a_decay_that_never_comes():
    options = {"lr": 0.002, "reg": 0.5, "schedule": "constant", "init_scale": 0.5}
    options["safeguard"] = False
    model = MatrixFactorization("mem_quant", precision="bf16", factors=16, backend="cpu")
    sizes = []
    for prior in (0, 1):
        model.set_params(epochs=200, train_options=options | {"prior": prior}).fit(TRAIN)
        sizes.append(np.linalg.norm(model.item_factors()["factors"].to_pylist()))
    assert sizes[1] == pytest.approx(sizes[0], rel=0.1)
