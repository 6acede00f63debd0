"""Tables of features in the forms that users have them, and ids that are added by them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from mf_triton import MatrixFactorization
from mf_triton.data.describing import apply_vocabulary, read_description, read_features
from mf_triton.errors import DataWarning, UserError
from tests.helpers import clicks, planted

KINDS = ["café", "thé", "maté"]
ORDER = [93, *np.random.default_rng(0).permutation(93).tolist(), 94, 95]  # 90 to 95 are new
ITEMS = pd.DataFrame({"id": ORDER, "kind": [KINDS[item % 3] for item in ORDER]})
KNOWN = pa.array(np.arange(90))


def lines(pattern):
    return "".join(pattern.format(item, kind) for item, kind in ITEMS.itertuples(index=False))


FORMS = {
    "pandas' row numbers": ITEMS.to_csv(),
    "row numbers and an odd name": ITEMS.rename(columns={"id": "code"}).to_csv(),
    "ids in the index": ITEMS.set_index("id").rename_axis(None).to_csv(),
    "ids last": "kind,code\n" + lines("{1},{0}\n"),
    "titles under the usual name": "movie,code,kind\n" + lines("Film {0},{0},{1}\n"),
    "no header": lines("{}|{}\n"),
    "colons": lines("{0}::Film {0}, The (2001)::{1}\n"),
    "RecBole": "item_id:token\tkind:token_seq\n" + lines("{0}\t{1} only{0}\n"),
    "a title": "Our catalogue, 2024\n\nid,kind\n" + lines("{},{}\n"),
    "a line of spaces": "   \nid;kind\n" + lines("{};{}\r\n") + "  \r\n",
    "sep": "sep=;\nid;kind\n" + lines("{};{}\n"),
    "a commented header": "# item,kind\n" + lines("{},{}\n"),
    "lines in a field": "id,about,kind\n" + lines('{0},"No. {0}:\nnice {0}, cheap",{1}\n'),
    "lines in a field, and no header": lines('{0},"No. {0}:\nnice {0}, cheap",{1}\n'),
    "a category that is a name of ids": lines("{0},{0}x,{1}\n").replace("67x", "book"),
    "commas that fit as well": lines("{0}|Smith{0}, J|{1}\n"),
    "a stray quote in the title": '"Our catalogue\nid,kind\n' + lines('{},"{}"\n'),
    "JSON Lines": "".join(json.dumps(row) + "\n" for row in ITEMS.to_dict("records")),
    "pairs": [(item, [KINDS[item % 3]]) for item in ORDER],
    "dictionaries": ITEMS.to_dict("records"),
    "a frame's index": ITEMS.set_index("id").rename_axis(None),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_features(form):
    source = FORMS[form]
    if isinstance(source, str):
        Path("f.txt").write_text(source, encoding="utf-8")
        source = "f.txt"
    found = read_features(source, "item", KNOWN)
    labels = np.array([label for _, label in found.vocabulary.terms])
    assert found.ids.to_pylist() == ORDER and sorted(labels) == sorted(KINDS)
    assert labels[found.dense(slice(96)).argmax(axis=1)].tolist() == ITEMS.kind.tolist()


def test_a_column_that_matches_the_rated_ids_badly_is_not_taken_for_them():
    table = {"size": [*range(80, 200)], "kind": ["a", "b"] * 60}
    with pytest.raises(UserError, match="Only 10 of the rated items are in the column size"):
        read_features(table, "item", KNOWN)


@pytest.mark.parametrize("odd", ["n/a", "-", "on request"])
@pytest.mark.filterwarnings("ignore::mf_triton.errors.DataWarning")
def test_one_odd_value_among_numbers_is_missing(odd):
    prices = [f"{item}.5" for item in range(90)]
    found, wanted = (
        read_features({"item": range(90), "price": [x, *prices[1:]]}, "item", KNOWN)
        for x in (odd, "")
    )
    assert found.width == 8 and found.fingerprint() == wanted.fingerprint()


@pytest.fixture(scope="module")
def described():
    users = {"user": range(300), "kind": [KINDS[user % 3] for user in range(300)]}
    model = MatrixFactorization(recipe="ranking", factors=16, backend="cpu")
    return model.fit(*clicks(), item_features=ITEMS[ITEMS.id < 90], user_features=users)


def follows_taste(model, users, candidates):
    lists = model.recommend(users, 1, candidates=candidates)
    return (lists["user"].to_numpy() % 3 == lists["item"].to_numpy() % 3).mean() > 0.95


def test_fit_takes_an_encoding_and_integer_ids_stay_integers():
    Path("f.csv").write_text(ITEMS.to_csv(index=False), encoding="latin-1")
    model = MatrixFactorization(recipe="ranking", factors=16, backend="cpu")
    with pytest.raises(UserError, match="encoding"):
        model.fit(*clicks(), item_features="f.csv")
    model.fit(*clicks(), item_features="f.csv", encoding="latin-1")
    Path("more.csv").write_text("user,item\n500,96\n")
    lists = model.partial_fit("more.csv").recommend(500)
    assert lists["item"].type == model.user_factors()["user"].type == pa.int64()


def test_new_ids_are_added_by_their_features_alone(described):
    described.save("m")
    model = MatrixFactorization.load("m")
    users = {"user": [300, 301, 302], "kind": KINDS}
    model.partial_fit(item_features=ITEMS[ITEMS.id >= 90], user_features=users)
    assert follows_taste(model, range(303), range(90, 96)) and model.history_ == []
    assert model.item_factors()[:90] == described.item_factors()
    model.partial_fit(item_features={"item": [90], "kind": KINDS[1:2]})  # which is corrected
    assert model.predict(1, 90) == model.predict(1, 91) and len(model.item_factors()) == 96


def test_new_ids_are_added_by_their_features_and_events(described):
    described.save("m")
    model = MatrixFactorization.load("m").partial_fit(
        [(0, 90)], item_features=ITEMS[ITEMS.id >= 90]
    )
    assert follows_taste(model, range(300), range(91, 96))
    assert 90 not in model.recommend(0, 96)["item"].to_pylist()


def test_a_model_that_had_no_features_learns_them_from_a_whole_table():
    users, items = clicks(each=30)
    model = MatrixFactorization(factors=16, backend="cpu").fit(
        users, items, 2 + 2 * (users % 3 == items % 3)
    )
    with pytest.raises(UserError, match="no item in the column id .* has a rating"):
        model.partial_fit(item_features=ITEMS[ITEMS.id >= 90])
    assert follows_taste(model.partial_fit(item_features=ITEMS), range(300), range(90, 96))


def test_what_cannot_be_added_is_said(described):
    described.save("m")
    model = MatrixFactorization.load("m")
    with pytest.raises(UserError, match="fitted with the feature kind"):
        model.partial_fit(item_features={"item": [90], "sort": ["thé"]})
    with pytest.raises(UserError, match="needs ratings"):
        model.partial_fit()
    with pytest.warns(DataWarning, match="No feature|share no feature"):
        model.partial_fit(
            item_features=pd.concat([ITEMS, pd.DataFrame({"id": [99], "kind": ["?"]})])
        )


def test_useless_features_leave_a_new_item_near_the_mean_where_the_factors_carry_it():
    useless = {"item": range(90), "kind": np.random.default_rng(0).choice(KINDS, 90)}
    model = MatrixFactorization(recipe="paper", factors=16).fit(*planted(), item_features=useless)
    assert not model._model.feature_models["item"].vocabulary.terms
    assert model.predict(np.arange(200), 85).mean() == pytest.approx(3, abs=0.2)


def test_the_budget_counts_the_rows_that_features_add():
    users, items = clicks()
    many = {"item": range(1000), "kind": [KINDS[item % 3] for item in range(1000)]}
    eager = {"first_check": 1, "interval": 1, "threshold": 0}

    def fitted(budget):
        model = MatrixFactorization(factors=16, method_options=eager | {"budget_bytes": budget})
        return model.fit(users, items, 2 + 2 * (users % 3 == items % 3), item_features=many)

    with pytest.raises(UserError, match="41600 .* 910 rows for ids that have only features"):
        fitted(40_000)
    model = fitted(45_000)
    assert 41_600 < model._model.factor_bytes() <= 45_000
    with pytest.raises(UserError, match="Raise budget_bytes"):
        model.partial_fit(item_features={"item": range(1000, 1200), "kind": KINDS[:1] * 200})
    assert len(model.item_factors()) == 1000


@pytest.mark.parametrize(
    ("plain", "written"),
    [
        (["4.5", "1200.5", "30"], ["$4.50", "$1,200.50", "$30"]),
        (["4.5", "1200.5", "30"], ["4,5 €", "1.200,5 €", "30 €"]),
        (["2011-03-14", "2011-01-02", "2012-02-01"], ["3/14/2011", "1/2/2011", "2/1/2012"]),
        (["café", "café", "tea"], ["CAFÉ", "cafe\u0301", "ｔｅａ"]),
    ],
)
def test_other_spellings_of_a_feature_mean_the_same(plain, written):
    wanted, found = (
        read_features({"item": range(90), "x": x * 30}, "item", KNOWN) for x in (plain, written)
    )
    assert found.width > 1 and found.fingerprint() == wanted.fingerprint()


@pytest.mark.parametrize("name", ["id", "user", "user_id"])
@pytest.mark.parametrize("new", [range(1000, 1200), [f"new {n}" for n in range(200)]])
def test_ages_that_cover_the_rated_ids_are_not_taken_for_new_ones(name, new):
    table = {name: list(new), "age": [10 + n % 70 for n in range(200)]}
    assert read_description(table, "user", KNOWN, "utf-8").ids.to_pylist() == list(new)


def test_later_numbers_in_another_spelling_are_refused():
    prices = read_features({"id": range(90), "price": np.arange(90) % 7 + 0.5}, "item", KNOWN)
    later = read_description(
        {"id": [90, 91], "price": ["1.234,5", "2.234,5"]}, "item", KNOWN, "utf-8"
    )
    with pytest.raises(UserError, match="price has values such as '1.234,5'"):
        apply_vocabulary(later, prices.vocabulary)
