"""What a user waits for, beside LIBMF and `implicit`: a whole command, and one recommendation."""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

import mf_triton
from benchmarks.common import record
from benchmarks.cpu_peers import write_text
from mf_triton import MatrixFactorization
from mf_triton.data.dataset import HeldOut
from mf_triton.data.synthetic import SHAPES, generate
from mf_triton.model.file import load_model
from mf_triton.tracking.served import Served

ROUNDS, COLD_ROUNDS, CALLS, USER = 7, 2, 300, 7
OURS = [sys.executable, "-m", "mf_triton", "dataset=file", "dataset.path=ratings.txt"]
OURS += ["dataset.cache_dir=null", "threads=2", "hydra.run.dir=run"]
UNTRACKED = [*OURS, "tracking.enabled=false"]


def seconds_of(command: list[str], **variables: str) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True, env=os.environ | variables)
    return time.perf_counter() - began


def in_turn(cases: dict[str, Callable[[], float]]) -> dict[str, list[float]]:
    """The first round fills the caches."""
    rounds = [[case() for case in cases.values()] for _ in range(1 + ROUNDS)]
    return dict(zip(cases, np.transpose(rounds[1:]).tolist(), strict=True))


def commands(libmf: Path | None) -> dict[str, list[float]]:
    compileall.compile_dir(mf_triton.__path__[0], quiet=1)  # as installing it does
    ratings = generate(SHAPES["synthetic"])
    rows = HeldOut(ratings.users, ratings.items, ratings.values)
    write_text(rows.select(np.random.default_rng(0).permutation(len(ratings))), Path("ratings.txt"))
    found: dict[str, list[float]] = {"first": [], "new k": []}
    for attempt in range(COLD_ROUNDS):
        cold = partial(seconds_of, NUMBA_CACHE_DIR=str(Path(f"numba-{attempt}").absolute()))
        found["first"].append(cold(UNTRACKED))
        found["new k"].append(cold([*UNTRACKED, "train.factors=96"]))
    cases = {"untracked": UNTRACKED, "tracked": OURS}
    if libmf:
        cases["libmf"] = [str(libmf), "-k", "128", "-t", "20", "-s", "2", "ratings.txt", "libmf"]
    return found | in_turn({name: partial(seconds_of, x) for name, x in cases.items()})


def calls() -> dict[str, list[float]]:
    from implicit.cpu.als import AlternatingLeastSquares

    threadpool_limits(1, "blas")  # as implicit asks
    model, factors = MatrixFactorization.load("run"), load_model("run")[0]
    user, item = factors.users.ids[USER].as_py(), factors.items.ids[0].as_py()
    peer = AlternatingLeastSquares(factors.k)
    peer.user_factors, peer.item_factors = factors.users.factors[:], factors.items.factors[:]
    ones = np.ones(len(factors.rated_items), np.float32)
    rated = csr_matrix((ones, factors.rated_items, factors.rated_offsets))
    cases: dict[str, Callable[[], object]] = {
        "recommend": partial(model.recommend, user),
        "implicit": lambda: peer.recommend(USER, rated[USER]),
        "predict": partial(model.predict, user, item),
        "served": partial(Served("run").predict, pd.DataFrame({"user": [user]})),
    }
    return in_turn({name: partial(_mean_seconds, call) for name, call in cases.items()})


def _mean_seconds(call: Callable[[], object]) -> float:
    return timeit.timeit(call, number=CALLS) / CALLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libmf", type=lambda x: Path(x).absolute(), help="LIBMF's mf-train")
    libmf = parser.parse_known_args()[0].libmf
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        found = commands(libmf) | calls()
    record("waiting", {"seconds": found}, "implicit", "mlflow")


if __name__ == "__main__":
    main()
