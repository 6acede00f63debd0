"""What a user waits for beside the training: reading, preparing a frame, and a sweep's jobs."""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.commands import timed, write_netflix_layout
from benchmarks.common import RESULTS, Result, in_turn, record, run_isolated
from mf_triton.data.assembly import assemble
from mf_triton.data.catalogue import Request, load_dataset
from mf_triton.data.inputs import as_ratings
from mf_triton.data.ratings import select
from mf_triton.data.synthetic import SHAPES, generate
from mf_triton.settings import DatasetSettings
from mf_triton.training.backends import choose_backend, device_name

ROUNDS, JOBS = 3, 10
TYPES = {"user": "int32", "item": "int32", "rating": "float32"}


def write_csv(shape: str) -> None:
    ratings = generate(SHAPES[shape])
    table = select(ratings, np.random.default_rng(0).permutation(len(ratings))).to_arrow()
    pyarrow.csv.write_csv(table, "ratings.csv", pyarrow.csv.WriteOptions(quoting_style="none"))


def seconds_of(function: Callable[[], object]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def parse_csv() -> pa.Table:
    types = pyarrow.csv.ConvertOptions(column_types=TYPES)
    return pyarrow.csv.read_csv("ratings.csv", convert_options=types)


def parse_netflix() -> list[pa.Table]:
    """Arrow's parse of the users and ratings. It passes over the movies' lines."""
    options = (
        pyarrow.csv.ReadOptions(column_names=["user", "rating", "date"]),
        pyarrow.csv.ParseOptions(invalid_row_handler=lambda _: "skip"),
        pyarrow.csv.ConvertOptions(column_types=TYPES, include_columns=["user", "rating"]),
    )
    return [pyarrow.csv.read_csv(x, *options) for x in Path("data/netflix").glob("combined*")]


def reading() -> Result:
    """The seconds from each source to a data set, in turn with those of Arrow's parse."""
    frame = parse_csv().to_pandas().astype({"user": "int64", "item": "int64", "rating": "float64"})
    file = DatasetSettings(name="file", path="ratings.csv", cache_dir=None)
    cases: dict[str, Callable[[], object]] = {
        "arrow csv": parse_csv,
        "csv": partial(load_dataset, Request(file)),
        "frame": lambda: assemble(as_ratings(frame, to_assemble=True)),
        "arrow netflix": parse_netflix,
        "netflix": partial(load_dataset, Request(DatasetSettings(name="netflix", cache_dir=None))),
    }
    return in_turn({name: partial(seconds_of, case) for name, case in cases.items()}, ROUNDS)


def sweep(dataset: str) -> Result:
    """Run a tracked sweep over the rate. A job's figures are medians over all but the first."""
    rates = ",".join(f"{rate:.3f}" for rate in np.linspace(0.03, 0.057, JOBS))
    whole = timed("-m", f"dataset={dataset}", f"train.lr={rates}", f"hydra.sweep.dir={dataset}")
    folders = [Path(dataset, str(job)) for job in range(JOBS)]
    jobs = [json.loads((folder / "metrics.json").read_text()) for folder in folders]
    ends = [(folder / "job.json").stat().st_mtime for folder in folders]
    spans = [end - start for start, end in pairwise(ends)]
    training = [job["training_seconds"] for job in jobs]
    stored = folders[-1], Path("outputs/mlartifacts", jobs[-1]["run_id"])
    return {
        "ratings": jobs[0]["data"]["train"] + jobs[0]["data"]["test"],
        "seconds": whole["seconds"],
        "all_training_seconds": sum(training),
        "training_seconds": statistics.median(training[1:]),
        "other_seconds": statistics.median(np.subtract(spans, training[1:])),
        "evaluation_seconds": statistics.median(job["seconds"]["evaluation"] for job in jobs),
        "factor_bytes": jobs[-1]["factor_bytes"],
        "written_bytes": sum(x.stat().st_size for top in stored for x in top.rglob("*")),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="synthetic_netflix")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the results")
    args = parser.parse_known_args()[0]
    out = args.out.absolute()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        run_isolated(write_csv, args.shape)
        run_isolated(write_netflix_layout, args.shape, Path("data/netflix"))
        results = {"reading": run_isolated(reading)}
        if find_spec("hydra") and find_spec("mlflow"):
            timed("train.epochs=7")  # This compiles, and makes the store.
            results["sweeps"] = [sweep("synthetic"), sweep("netflix")]
        else:
            print("The sweeps are left out: they need Hydra and MLflow.")
    backend, device = choose_backend("auto")
    name = "overheads" if backend == "cpu" else "gpu_overheads"
    record(name, results | {"device": device_name(device)}, "mlflow", folder=out)


if __name__ == "__main__":
    main()
