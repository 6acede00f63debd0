"""Histories, reasons, the basis of a result, and vectors for an index."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mf_triton import MatrixFactorization
from mf_triton.errors import UserError
from tests.helpers import clicks, planted


@pytest.fixture(scope="module", params=["ranking", "next"])
def model(request):
    return MatrixFactorization(recipe=request.param, factors=16, threads=1).fit(*clicks())


@pytest.fixture(scope="module")
def rater():
    return MatrixFactorization(factors=8, threads=1).fit(*planted())


def items_of(table):
    return table["item"].to_pylist()


def test_a_visitor_gets_a_list_from_their_history_alone(model):
    found = model.recommend(-1, 5, history={-1: [1, 4, 7]})
    assert {item % 3 for item in items_of(found)} == {1} and not {1, 4, 7} & {*items_of(found)}
    assert {*found["basis"].to_pylist()} == {"history"} and not any(found["known_user"].to_pylist())
    both = model.recommend([0, -1], 1, history={0: [3]})
    assert both["basis"].to_pylist() == ["training", "fallback"]


def test_a_click_adds_to_a_taste_and_leaves_the_model_as_it_is(model):
    before, kept = model.recommend(), []
    for user in range(30):
        first, *others = items_of(model.recommend(user, 11))
        after = items_of(model.recommend(user, history={user: [first]}))
        assert first not in after
        kept.append(len({*others} & {*after}))
    assert 5 <= np.mean(kept) < 10 and model.recommend() == before


@pytest.mark.parametrize(
    "options",
    [
        {"history": {4: [1, 999, 1, "2"]}},
        {"exclude": [1, 4, 4, 999], "candidates": np.arange(30)},
        {"exclude": {4: ["7"]}, "history": {4: [10]}, "exclude_rated": False},
    ],
    ids=str,
)
def test_one_users_quick_path_answers_as_the_general_one(model, options):
    quick, general = (model.recommend(users, **options) for users in (4, pa.array([4])))
    assert quick.drop("score") == general.drop("score")
    assert quick["score"].to_numpy() == pytest.approx(general["score"].to_numpy(), abs=1e-5)


def test_a_history_may_be_pairs_or_a_file(model, tmp_path):
    (tmp_path / "fresh.csv").write_text("user,item,time\n4,2,20\n4,1,10\n")
    wanted = items_of(model.recommend(4, history={4: [1, 2]}))
    for history in ([(4, 1), (4, 2)], tmp_path / "fresh.csv"):
        assert items_of(model.recommend(4, history=history)) == wanted


def test_a_history_that_cannot_be_used_is_refused(model, rater):
    with pytest.raises(UserError, match="whose events they are"):
        model.recommend(4, history=[1, 2])
    with pytest.raises(UserError, match="fold_in or partial_fit"):
        rater.recommend(4, history={4: [1]})


def test_similar_items_takes_the_filters(model):
    first, second, *others = model.similar_items(1, 6)["similar_item"].to_pylist()
    for items in (1, pa.array([1])):
        found = model.similar_items(items, candidates=[first, second, *others], exclude=second)
        assert found["similar_item"].to_pylist() == [first, *others]


def test_reasons_are_the_events_that_raise_the_score(model):
    found = model.explain(-1, 4, history={-1: [0, 1]}).to_pylist()
    assert found[0]["because"] == 1 and found[0]["share"] > 0.5
    users, items = clicks()
    every = model.explain(0, items_of(model.recommend(0))[0], 100)
    shares = every["share"].to_pylist()
    assert {*every["because"].to_pylist()} <= {*items[users == 0]}
    assert sum(shares) == pytest.approx(1) and shares == sorted(shares, reverse=True)
    with pytest.raises(UserError, match="item 999 is unknown"):
        model.explain(0, 999)


def test_an_item_known_by_its_features_alone_is_marked():
    genres = {"item": range(91), "genre": [f"g{item % 3}" for item in range(91)]}
    model = MatrixFactorization(recipe="ranking", factors=8).fit(
        *clicks(), item_features=pa.table(genres)
    )
    found = model.predict_table([0, 0, 0], [3, 90, 999])
    assert found["basis"].to_pylist() == ["training", "features", "fallback"]


def test_the_inner_product_of_exported_vectors_is_the_score(model, rater):
    for one in (model, rater):
        users, items = (pq.read_table(path) for path in one.export("out", "vectors"))
        p, q = (np.array(table["vector"].to_pylist()) for table in (users, items))
        scores = one.predict(users["user"][0].as_py(), items["item"])
        assert (q @ p[0]).clip(one._model.low, one._model.high) == pytest.approx(scores, abs=1e-4)
