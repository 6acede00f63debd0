"""The whole command, from a text file to a saved model, beside LIBMF's."""

import argparse
import compileall
import os
import sys
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np

import mf_triton
from benchmarks.common import Result, in_turn, measured, record, run_isolated
from benchmarks.cpu_peers import write_text
from mf_triton.data.synthetic import SHAPES, generate
from mf_triton.ops.split import HeldOut

ROUNDS = {"synthetic": 5, "synthetic_ml10m": 5, "synthetic_netflix": 1}
COLD_ROUNDS = 2
OURS = [sys.executable, "-m", "mf_triton", "dataset=file", "dataset.path=ratings.txt"]
OURS += ["dataset.cache_dir=null", "threads=2", "hydra.run.dir=run"]
UNTRACKED = [*OURS, "tracking.enabled=false"]
LIBMF = ["-k", "128", "-t", "20", "-s", "2", "ratings.txt", "libmf"]


def write_ratings(shape: str) -> None:
    ratings = generate(SHAPES[shape])
    rows = HeldOut(ratings.users, ratings.items, ratings.values)
    write_text(rows.select(np.random.default_rng(0).permutation(len(ratings))), Path("ratings.txt"))


def first_runs() -> dict[str, list[Result]]:
    """Time runs that have to compile: with no cache of kernels, and then with another k."""
    found: dict[str, list[Result]] = {"first": [], "new k": []}
    for attempt in range(COLD_ROUNDS):
        variables = os.environ | {"NUMBA_CACHE_DIR": str(Path(f"numba-{attempt}").absolute())}
        found["first"].append(measured(UNTRACKED, variables))
        found["new k"].append(measured([*UNTRACKED, "train.factors=96"], variables))
    return found


def commands(shape: str, libmf: Path | None) -> Result:
    run_isolated(write_ratings, shape)
    is_smallest = shape == next(iter(ROUNDS))
    cases = {"untracked": UNTRACKED, "tracked": OURS}
    if libmf:
        cases["libmf"] = [str(libmf), *LIBMF]
    calls = {name: partial(measured, command) for name, command in cases.items()}
    found = in_turn(calls, ROUNDS[shape], warm_up=is_smallest)
    return {"ratings": SHAPES[shape].ratings} | found | (first_runs() if is_smallest else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libmf", type=lambda x: Path(x).absolute(), help="LIBMF's mf-train")
    libmf = parser.parse_known_args()[0].libmf
    compileall.compile_dir(mf_triton.__path__[0], quiet=1)  # as installing it does
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        sizes = [commands(shape, libmf) for shape in ROUNDS]
    record("waiting", {"sizes": sizes}, "mlflow")


if __name__ == "__main__":
    main()
