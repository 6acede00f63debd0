"""Which rule for promoting rows earns its bytes, under the MASCOT paper's settings."""

import argparse
import statistics
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

from benchmarks.commands import trained
from benchmarks.common import Result, in_turn, record
from mf_triton import MatrixFactorization, read_ratings

SEEDS, ROUNDS = range(3), 3
FILES = {"ml-latest-small": "csv", "movietweetings": "dat", "jester": "parquet"}
CHOICES = ("fp32", "mem_quant", "switching", "mascot", "mascot_capped", "busiest", "stochastic")


def accuracy(folder: Path, name: str) -> Result:
    """Return each choice's test RMSE and factor bytes, as means over the seeds."""
    train, test = (read_ratings(folder / name / f"{x}.{FILES[name]}") for x in ("train", "test"))

    def means(choice: str) -> Result:
        fresh = partial(MatrixFactorization, choice, recipe="paper", backend="cpu", threads=2)
        ends = [fresh(seed=seed).fit(train, valid=test).history_[-1] for seed in SEEDS]
        return {
            key: statistics.mean(x[key] for x in ends) for key in ("valid_rmse", "factor_bytes")
        }

    return {choice: means(choice) for choice in CHOICES}


def cost(choice: str) -> Result:
    metrics = trained("dataset=synthetic_ml10m", "train=paper", f"method={choice}")["metrics"]
    keys = "test_rmse", "factor_bytes", "training_seconds"
    return {key: metrics[key] for key in keys}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"with the folders {', '.join(FILES)}")
    data = parser.parse_args().data
    sets = {name: accuracy(data, name) for name in FILES}  # This also compiles the kernels.
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        trained("dataset=synthetic_ml10m", "train.epochs=1")  # fills the cache
        costs = in_turn({x: partial(cost, x) for x in CHOICES}, ROUNDS, warm_up=False)
    record("rules", {"sets": sets, "costs": costs})


if __name__ == "__main__":
    main()
