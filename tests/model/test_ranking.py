import pickle

import numpy as np
import pyarrow as pa
import pytest

from mf_triton import MatrixFactorization
from mf_triton.errors import DataWarning, UserError
from mf_triton.model import host
from mf_triton.model.matrices import Matrix
from mf_triton.model.rating import RatingModel
from mf_triton.model.sides import Side


def model_of(p, q, b_u, b_i, rated, backend):
    sides = (
        Side(pa.array(np.arange(len(f))), Matrix.of(f), np.float32(b))
        for f, b in ((p, b_u), (q, b_i))
    )
    offsets = np.cumsum([0, *map(len, rated)])
    model = MatrixFactorization(backend=backend, threads=2)
    model._fitted = RatingModel(
        *sides, offsets, np.array(sum(rated, []), np.int32), 3.0, 0.5, 3.0, -np.inf, np.inf
    )
    return model


@pytest.mark.parametrize("seed", range(40))
def test_lists_equal_brute_force(backend, seed, monkeypatch):
    monkeypatch.setattr(host, "MOST_QUERIES", 3)
    random = np.random.default_rng(seed)
    sizes = [1, 2, 5, 90, 700] if backend == "cpu" else [1, 2, 5, 40, 90]  # for the interpreter
    items, n = random.choice(sizes), int(random.choice([1, 3, 10, 1000]))
    p, q = random.integers(-2, 3, (7, 3)), random.integers(-2, 3, (items, 3))  # many exact ties
    b_u, b_i = random.integers(-1, 2, 7), random.integers(-1, 2, items)

    def some():
        return random.permutation(items)[: random.integers(0, items + 1)].tolist()

    rated, banned = [some() for _ in range(7)], {user: some()[:5] for user in (0, 3, 99)}
    candidates, exclude_rated = some() * 2 if seed % 2 else None, seed % 3 > 0
    users, wanted = [3, 0, 99, 3, 1, 2, 4, 5, 6], []
    for user in users:
        scores = b_i + (q @ p[user] + b_u[user] if user < 7 else 0)
        left_out = {*banned.get(user, []), *(rated[user] if exclude_rated and user < 7 else [])}
        allowed = set(range(items) if candidates is None else candidates) - left_out
        best = sorted(allowed, key=lambda item, scores=scores: (-scores[item], item))[:n]
        wanted += [
            (user, item, 3 + scores[item] / 2, rank, user < 7) for rank, item in enumerate(best, 1)
        ]
    options = {"exclude_rated": exclude_rated, "candidates": candidates, "exclude": banned}
    found = model_of(p, q, b_u, b_i, rated, backend).recommend(users, n, **options)
    assert [tuple(row.values()) for row in found.to_pylist()] == wanted


@pytest.fixture
def four_items(backend):
    q = [[1, 0], [2, 0], [1, 1], [-1, 0]]
    return model_of([[1, 0], [-1, 0]], q, [0, 0], [0, 0, 0.5, 0], [[3], [3, 0]], backend)


def test_similar_items_are_by_cosine_and_never_the_item_itself(four_items):
    table = four_items.similar_items([1, 0], n=9).to_pydict()
    assert table["similar_item"] == [0, 2, 3, 1, 2, 3] and table["rank"] == [1, 2, 3] * 2
    assert table["score"] == pytest.approx([1, 0.5**0.5, -1] * 2)
    with pytest.raises(UserError, match="item 9 is unknown"):
        four_items.similar_items(9)


def test_exclusions_for_everyone_and_odd_requests(four_items):
    assert four_items.recommend(exclude=iter([1, 77]))["item"].to_pylist() == [2, 0, 2]
    assert len(four_items.recommend([])) == 0
    with pytest.warns(DataWarning, match="All the users"):
        assert four_items.recommend("nobody", 1).to_pylist()[0]["item"] == 2
    with pytest.raises(UserError, match="whole number"):
        four_items.recommend(0, n=0)


def test_evaluation_by_hand(four_items):
    # User 0 is offered items 1, 2, or by popularity 0, 1; user 1 is offered 2, 1, or 1, 2.
    figures = four_items.evaluate([(0, 2, 5.0), (0, 9, 4.0), (1, 2, 3.0), (1, 1, 1.0)], n=2)
    errors, second = np.array([5 - 3.75, 4 - 3, 3 - 2.75, 1 - 2]), 1 / np.log2(3)
    assert figures == pytest.approx(
        {"ratings": 4, "unknown": 1, "n": 2, "relevant_from": 3, "ranked_users": 2}
        | {
            "rmse": np.sqrt(np.mean(errors**2)),
            "mae": 0.875,
            "mean_baseline_rmse": 1.5,
            "mean_baseline_mae": 1.25,
        }
        | {"precision": 0.5, "recall": 0.75, "ndcg": (second / (1 + second) + 1) / 2}
        | {
            "popularity_baseline_precision": 0.25,
            "popularity_baseline_recall": 0.5,
            "popularity_baseline_ndcg": second / 2,
        }
        | {"coverage": 0.5, "mean_popularity": 0}
        | {"popularity_baseline_coverage": 0.75, "popularity_baseline_mean_popularity": 0.25}
    )


def test_a_models_items_are_prepared_once_and_never_pickled(four_items):
    plain, first = pickle.dumps(four_items), four_items.recommend()
    (scorer,) = four_items._model.items._scorers.values()
    assert four_items.recommend() == first and [*four_items._model.items._scorers.values()] == [
        scorer
    ]
    assert pickle.dumps(four_items) == plain


def test_a_model_from_a_gpu_is_scored_where_there_is_none(monkeypatch):
    monkeypatch.setattr("mf_triton.ops.devices.triton_device", lambda _: (None, "a GPU"))
    model = model_of([[1.0], [-1.0]], [[1.0], [2.0]], [0, 0], [0, 0], [[], []], "triton")
    with pytest.warns(DataWarning, match="Scoring on the CPU, since backend=triton needs a GPU"):
        assert model.recommend(n=1)["item"].to_pylist() == [1, 0]
