"""Forgetting ids, and explaining a score by its terms, for every kind of model."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mf_triton import MatrixFactorization, read_ratings
from mf_triton.errors import DataWarning, UserError
from tests import logs

USERS, ITEMS = ["user<7>", "user<250>"], ["item<3>", "item<120>"]
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def log():
    events = logs.own_favourites()
    events["rating"] = 1 + (events["user"].astype(int) + events["item"].astype(int)) % 2 * 4
    return events.assign(user="user<" + events["user"] + ">", item="item<" + events["item"] + ">")


@pytest.fixture(scope="module", params=["default", "ranking", "next"])
def fitted(request, log):
    features = pd.DataFrame({"item": [f"item<{n}>" for n in range(310)], "odd": np.arange(310) % 2})
    model = MatrixFactorization(recipe=request.param, factors=16, epochs=4, backend="cpu")
    return model.fit(columns_for(model, log), item_features=features)


@pytest.fixture
def model(fitted):
    return copy.copy(fitted)


def columns_for(model, log):
    return log if model.recipe == "default" else log.drop(columns="rating")


def saved(model):
    model.save("model.safetensors")
    return Path("model.safetensors").read_bytes()


def test_forgotten_ids_leave_the_lists_the_counts_and_the_bytes(model, fitted, log):
    assert all(id.encode() in saved(model) for id in USERS + ITEMS)
    model.forget(USERS, ITEMS)
    assert not any(
        id.encode() in x for id in USERS + ITEMS for x in (saved(model), pickle.dumps(model))
    )
    left = log[~log["user"].isin(USERS) & ~log["item"].isin(ITEMS)]
    inner = MatrixFactorization.load("model.safetensors")._model
    counts = dict(zip(inner.items.ids.to_pylist(), inner.popularity.tolist(), strict=True))
    assert {x: n for x, n in counts.items() if n} == left.groupby("item")[
        "user"
    ].nunique().to_dict()
    owners, had = inner.rated_by(np.arange(len(inner.users.ids))).pairs()
    pairs = zip(
        inner.users.ids.take(owners).to_pylist(), inner.items.ids.take(had).to_pylist(), strict=True
    )
    assert {*pairs} == {*zip(left["user"], left["item"], strict=True)}
    assert not {*ITEMS} & {*model.recommend(n=400, exclude_rated=False)["item"].to_pylist()}
    assert not model.predict_table(["user<1>", USERS[0]], "item<1>")["known_user"][1].as_py()
    others = left[~left["user"].isin(log["user"][log["item"].isin(ITEMS)])][:200]
    before, after = (x.predict(others["user"], others["item"]) for x in (fitted, model))
    assert np.corrcoef(before, after)[0, 1] > 0.999
    if model.recipe == "next":
        assert len(inner.recency.timelines.items) == len(left)
        gone = log["time"][log["user"].isin(USERS)].to_numpy(float)
        assert not any(time.tobytes() in saved(model) for time in gone)


def test_a_model_goes_on_after_forgetting(model, log):
    only = log["item"][log["user"] == "user<9>"].unique()  # This user is left with no event.
    model.forget(USERS, only).partial_fit(columns_for(model, log[log["user"] == USERS[0]]))
    assert model.recommend([USERS[0], "user<9>"], 3)["known_user"].to_pylist() == [True] * 6
    folded = model.fold_in(columns_for(model, log[log["item"] == "item<40>"]))
    user = folded.user_factors()["user"][0].as_py()
    assert user.encode() not in saved(folded.forget(user, "item<41>"))
    assert len(MatrixFactorization.load("model.safetensors").recommend(n=2))


def test_bad_input_to_forget_changes_nothing(model, log):
    before = saved(model)
    for words, given in {
        "needs users or items": {},
        "leave none": {"users": log["user"].unique()},
        "missing values": {"users": USERS, "items": ["item<1>", None]},
        "does not exist": {"users": USERS, "items": Path("none.txt")},
    }.items():
        with pytest.raises(UserError, match=words):
            model.forget(**given)
    with pytest.warns(DataWarning, match="1 of the 1 users to forget are not in the model"):
        model.forget("nobody")
    assert saved(model) == before


@pytest.mark.filterwarnings("ignore:All the users")
def test_the_terms_add_up_to_the_score(model):
    histories = [None] if model.recipe == "default" else [None, ["item<3>", "item<9>"]]
    for user in ("user<7>", "visitor"):
        for history in histories:
            given = history and {user: history}
            listed = model.recommend(user, 400, exclude_rated=False, history=given).to_pylist()
            for row in listed[::25]:
                parts = model.explain(user, row["item"], history=given, by="term")["part"]
                assert parts.to_numpy().sum() == pytest.approx(row["score"], abs=1e-5)
    with pytest.raises(UserError, match="Leave out n"):
        model.explain("user<7>", "item<3>", 3, by="term")
    with pytest.raises(UserError, match="Did you mean term"):
        model.explain("user<7>", "item<3>", by="terms")


def test_a_seasonal_hit_is_put_down_to_popularity():
    model = MatrixFactorization(recipe="next", factors=16, backend="cpu").fit(logs.changing_hit())
    with pytest.warns(DataWarning, match="unknown"):
        terms = model.explain("visitor", "new", by="term").sort_by([("part", "descending")])
    assert terms["term"][0].as_py() in ("popularity", "recent_popularity", "rising")


@pytest.mark.parametrize("name", ["v1", "v2", "v2/ranking", "v3", "v4"])
def test_stored_models_explain_and_forget(name):
    model = MatrixFactorization.load(FIXTURES / name)
    user, other = model.user_factors()["user"].to_pylist()[:2]
    item = model.recommend(user, 1)["item"][0].as_py()
    for _ in range(2):
        (first,) = model.recommend(user, 1).to_pylist()
        parts = model.explain(user, first["item"], by="term")["part"].to_numpy()
        assert parts.sum() == pytest.approx(first["score"], abs=1e-5)
        if first["item"] == item:
            model.forget(other, item).save("model.safetensors")
            model = MatrixFactorization.load("model.safetensors")
    assert first["item"] != item and other not in model.user_factors()["user"].to_pylist()


@pytest.fixture(scope="module")
def numbered():
    """A model whose users and items both have the ids 0 to 19, and one user with a comma."""
    rows = [(str(user), str(item), 1 + item % 5) for user in range(20) for item in range(20)]
    frame = pd.DataFrame([*rows, ("Lee, Ann", "1", 3)], columns=["payer", "item", "rating"])
    model = MatrixFactorization(factors=16, epochs=1, backend="cpu")
    return model.fit(read_ratings(frame, user_column="payer"))


def users_gone(model, text):
    Path("gone.csv").write_text(text)
    left = copy.copy(model).forget(users=Path("gone.csv")).user_factors()["user"].to_pylist()
    return sorted({*model.user_factors()["user"].to_pylist()} - {*left})


@pytest.mark.filterwarnings("error::mf_triton.errors.DataWarning")
@pytest.mark.parametrize(
    "text",
    [
        "user_id,requested_at\n3,2026-01-01\n4,2026-01-02\n",
        "Deletions\n# Exported today\nuser,reason\n3,asked\n4,asked\n",
        "reason;user\nasked;3\nasked;4\n",
        "item\tpayer\n7\t3\n8\t4\n",
        ",user_id\n0,3\n1,4\n",
        "user,\n3,\n4,\n",
        "3;;\n;;\n4;;\n",
        "payer\n3\n4\n",
        '{"user": 3}\n{"user": 4, "why": "asked"}\n',
    ],
)
def test_an_export_of_users_to_forget_is_read_by_its_column(numbered, text):
    assert users_gone(numbered, text) == ["3", "4"]


def test_a_line_with_a_comma_is_one_id_if_the_model_knows_it(numbered):
    assert users_gone(numbered, "Lee, Ann\n") == ["Lee, Ann"]
    with pytest.warns(DataWarning, match="not in the model"):
        assert users_gone(numbered, "user\nLee, Bo\n") == []


def test_ids_of_the_other_side_or_of_no_named_column_are_not_forgotten(numbered):
    for text in ("item_id\n3\n4\n", "3,7\n4,8\n", "item,title\n3,Up\n"):
        with pytest.raises(UserError, match="no column of users"):
            users_gone(numbered, text)
    with pytest.raises(UserError, match="no column of users"):
        copy.copy(numbered).forget(users=pd.DataFrame({"item_id": [3, 4]}))
