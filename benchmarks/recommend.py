"""The top 10 for every user of a synthetic model the size of MovieLens 25M's, beside `implicit`."""

import argparse
import tempfile
import time
from contextlib import chdir

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from benchmarks.commands import timed
from benchmarks.common import Result, record, run_isolated, spread
from mf_triton import MatrixFactorization
from mf_triton.machine import peak_memory, usable_cores
from mf_triton.model.file import load_model, save_model
from mf_triton.model.matrices import Matrix
from mf_triton.model.rating import RatingModel
from mf_triton.model.sides import Side

USERS, ITEMS, RATED, K = 162_541, 59_047, 154, 128


def write_model() -> None:
    random = np.random.default_rng(0)
    users, items = (
        Side(
            pa.array(np.arange(n)),
            Matrix.of(random.standard_normal((n, K), np.float32)),
            np.zeros(n, np.float32),
        )
        for n in (USERS, ITEMS)
    )
    rated = np.sort(random.integers(ITEMS, size=(USERS, RATED), dtype=np.int32)).ravel()
    save_model(
        "model",
        RatingModel(users, items, np.arange(USERS + 1) * RATED, rated, 0, 1, 0, -np.inf, np.inf),
        {},
    )


def ours() -> Result:
    model, began = MatrixFactorization.load("model").set_params(backend="cpu"), time.perf_counter()
    items = model.recommend(n=10)["item"].to_numpy()
    return {"seconds": time.perf_counter() - began, "peak_bytes": peak_memory(), "items": items}


def implicit(blas_threads: int) -> Result:
    from implicit.cpu.als import AlternatingLeastSquares
    from scipy.sparse import csr_matrix

    threadpool_limits(blas_threads, "blas")
    model, peer = load_model("model")[0], AlternatingLeastSquares(K, num_threads=usable_cores())
    peer.user_factors, peer.item_factors = model.users.factors[:], model.items.factors[:]
    rated = csr_matrix(
        (np.ones(len(model.rated_items), np.float32), model.rated_items, model.rated_offsets)
    )
    began = time.perf_counter()
    items = peer.recommend(np.arange(USERS), rated, N=10)[0].ravel()
    return {"seconds": time.perf_counter() - began, "peak_bytes": peak_memory(), "items": items}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        run_isolated(write_model)
        tries = [
            run_isolated(implicit, threads) for threads in (1, usable_cores())
        ]  # It advises 1.
        results = {"ours": run_isolated(ours), "implicit": min(tries, key=lambda x: x["seconds"])}
        same = float(np.mean(results["ours"].pop("items") == results["implicit"].pop("items")))
        one_user = spread([timed("recommend", "model", "--user", "7")["seconds"] for _ in range(5)])
    record("recommend", results | {"same_entries": same, "one_user": one_user}, "implicit")


if __name__ == "__main__":
    main()
