"""What live lists cost beside a plain call, and what a click and a vector index do to them."""

import argparse
import tempfile
import timeit
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

from benchmarks.common import Result, in_turn, record
from mf_triton import MatrixFactorization
from mf_triton.data.synthetic import Shape, generate
from mf_triton.tracking.served import Served

SHAPE, REPEATED_SHARE = Shape(69_878, 10_677, 1_500_000), 0.1
N, CALLS, USER, CLICKS, LISTED = 10, 300, 7, 3, 100
PRODUCT_ROWS = 1024  # The bare product is fastest in blocks, whose scores stay in the cache.
SAMPLED_USERS, SEARCH_WIDTHS = 2000, (32, 128, 512)


def synthetic_model(recipe: str) -> MatrixFactorization:
    """Train briefly on synthetic events at random times, a tenth of which are repeats."""
    events, random = generate(SHAPE), np.random.default_rng(0)
    repeats = random.integers(len(events), size=int(REPEATED_SHARE * len(events)))
    rows = np.append(np.arange(len(events)), repeats)
    columns = {"user": events.users[rows], "item": events.items[rows]}
    options = {"negatives": 64, "temperature": 0.2}
    model = MatrixFactorization(recipe=recipe, epochs=2, backend="cpu", train_options=options)
    return model.fit(pa.table(columns | {"time": random.random(len(rows))}))


def calls(model: MatrixFactorization) -> dict[str, list[float]]:
    """Time each kind of request for one id."""
    from implicit.cpu.als import AlternatingLeastSquares

    model.save("model.safetensors")
    factors, served = model._model, Served("model.safetensors")
    user, items = factors.users.ids[USER].as_py(), factors.items.ids[:LISTED].to_pylist()
    with threadpool_limits(1, "blas"):
        peer = AlternatingLeastSquares(factors.k)
    peer.user_factors, peer.item_factors = factors.users.factors[:], factors.items.factors[:]
    ones = np.ones(len(factors.rated_items), np.float32)
    rated = csr_matrix((ones, factors.rated_items, factors.rated_offsets))
    texts = [str(item) for item in items]
    live = {"user": str(user), "history": texts[:CLICKS], "exclude": texts}
    cases: dict[str, Callable[[], object]] = {
        "plain": partial(model.recommend, user),
        "implicit": lambda: peer.recommend(USER, rated[USER]),
        "history": partial(model.recommend, user, history={user: items[:CLICKS]}),
        "exclude": partial(model.recommend, user, exclude=items),
        "candidates": partial(model.recommend, user, candidates=items),
        "similar": partial(model.similar_items, items[0], exclude=items),
        "predict": partial(model.predict, user, items[0]),
        "served": partial(served.predict, pd.DataFrame([{"user": str(user)}])),
        "served live": partial(served.predict, pd.DataFrame([live])),
    }
    with threadpool_limits(1, "blas"):  # as implicit asks
        return in_turn({name: partial(_mean_seconds, x, CALLS) for name, x in cases.items()})


def all_users(model: MatrixFactorization) -> dict[str, list[float]]:
    """Time everyone's lists, and the matrix product alone."""
    users, items = model._model.users.factors[:], model._model.items.factors[:]
    scores = np.empty((PRODUCT_ROWS, len(items)), np.float32)

    def product() -> None:
        for block in np.split(users, range(PRODUCT_ROWS, len(users), PRODUCT_ROWS)):
            np.matmul(block, items.T, out=scores[: len(block)])

    cases = {"product": product, "lists": model.recommend}
    return in_turn({name: partial(_mean_seconds, call, 1) for name, call in cases.items()})


def _mean_seconds(call: Callable[..., object], times: int) -> float:
    return timeit.timeit(call, number=times) / times


def kept_after_a_click(model: MatrixFactorization, users: list[Any]) -> float:
    """Return the mean share of a top N that stays when its user clicks on a random item."""
    ids = model._model.items.ids
    clicks = ids.take(np.random.default_rng(0).integers(len(ids), size=len(users))).to_pylist()
    history = {user: [item] for user, item in zip(users, clicks, strict=True)}
    before, after = model.recommend(users, N), model.recommend(users, N, history=history)
    return len(before.join(after, ["user", "item"], join_type="left semi")) / len(before)


def index_recall(model: MatrixFactorization, users: list[Any]) -> list[Result]:
    """Search the item vectors with Faiss, exactly and by HNSW, one query at a time."""
    import faiss

    tables = model.item_vectors(), model.user_vectors(users)
    rows, queries = (np.stack(table["vector"].to_numpy()) for table in tables)
    exact = faiss.IndexFlatIP(rows.shape[1])
    graph = faiss.IndexHNSWFlat(rows.shape[1], 32, faiss.METRIC_INNER_PRODUCT)
    for index in (exact, graph):
        index.add(rows)
    best = exact.search(queries, N)[1]

    def searched(index: Any, width: int | None) -> Result:
        if width:
            index.hnsw.efSearch = width
        found = index.search(queries, N)[1]
        seconds = _mean_seconds(lambda: [index.search(x[None], N) for x in queries], 1)
        recall = (found[:, :, None] == best[:, None, :]).any(axis=2).mean()
        return {"width": width, "recall": float(recall), "seconds": seconds / len(queries)}

    return [searched(exact, None), *(searched(graph, width) for width in SEARCH_WIDTHS)]


def on_gowalla(folder: Path) -> None:
    model = MatrixFactorization(recipe="ranking", backend="cpu").fit(folder / "train.parquet")
    ids = model._model.users.ids
    users = ids.take(np.random.default_rng(0).choice(len(ids), SAMPLED_USERS, False)).to_pylist()
    record("click", {"kept": kept_after_a_click(model, users)})
    searches = {"items": len(model._model.items.ids), "searches": index_recall(model, users)}
    record("index", searches, "faiss-cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gowalla", type=Path, help="a folder with train.parquet")
    gowalla = parser.parse_args().gowalla
    models = {recipe: synthetic_model(recipe) for recipe in ("ranking", "next")}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        seconds = {recipe: calls(model) | all_users(model) for recipe, model in models.items()}
    record("serving", {"users": SHAPE.users, "items": SHAPE.items, **seconds}, "implicit", "mlflow")
    if gowalla:
        on_gowalla(gowalla)


if __name__ == "__main__":
    main()
