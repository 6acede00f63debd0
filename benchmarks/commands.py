"""Whole commands, as a user waits for them: loading at scale, and distributing."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.common import Result, measured, record, run_isolated
from mf_triton.data.ordering import order_by
from mf_triton.data.synthetic import SHAPES, generate

UNTRACKED = "tracking.enabled=false"
DISTRIBUTED_ROUNDS = 4
PROBE_SHARE = 0.014


def timed(*arguments: str, watch: Callable[[int], None] | None = None) -> Result:
    return measured([sys.executable, "-m", "mf_triton", *arguments], watch=watch)


def trained(*arguments: str, watch: Callable[[int], None] | None = None) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        return timed(*arguments, UNTRACKED, f"hydra.run.dir={folder}", watch=watch) | {
            "metrics": json.loads(Path(folder, "metrics.json").read_text())
        }


def write_netflix_layout(shape: str, folder: Path) -> None:
    """Synthetic ratings as Kaggle's four files and a probe."""
    ratings, random = generate(SHAPES[shape]), np.random.default_rng(0)
    order, offsets = order_by(ratings.items, len(ratings.item_ids))
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    folder.mkdir(parents=True)
    with (folder / "probe.txt").open("wb") as probe:
        for part, movies in enumerate(np.array_split(np.arange(len(ratings.item_ids)), 4), 1):
            with (folder / f"combined_data_{part}.txt").open("wb") as file:
                for movie in movies:
                    rows = random.permutation(order[offsets[movie] : offsets[movie + 1]])
                    days = random.integers(11_000, 13_000, len(rows)).astype("datetime64[D]")
                    table = pa.table(
                        {
                            "user": ratings.users[rows] * 5 + 6,
                            "rating": np.ceil(ratings.values[rows]),
                            "date": days,
                        }
                    )
                    for target, lines in (
                        (file, table),
                        (probe, table.select(["user"])[: int(PROBE_SHARE * len(rows))]),
                    ):
                        target.write(f"{movie + 1}:\n".encode())
                        pyarrow.csv.write_csv(lines, target, options)


def write_csv(shape: str) -> None:
    """Synthetic ratings in random order, with times: plain, and with every field quoted."""
    ratings, random = generate(SHAPES[shape]), np.random.default_rng(0)
    order = random.permutation(len(ratings))
    for name, quoting in (("plain", "none"), ("quoted", "all_valid")):
        options = pyarrow.csv.WriteOptions(include_header=False, quoting_style=quoting)
        with open(f"{name}.csv", "wb") as file:
            file.write(b"user,item,rating,timestamp\n")
            for rows in np.array_split(order, 100):
                halves = np.ceil(2 * ratings.values[rows]) / 2
                times = random.integers(10**9, 2 * 10**9, len(rows))
                columns = [ratings.users[rows] * 5 + 6, ratings.items[rows], halves, times]
                pyarrow.csv.write_csv(pa.table(columns, list("uirt")), file, options)


def loading() -> Result:
    def summary(found: Result) -> Result:
        metrics = found.pop("metrics")
        ratings = metrics["data"]["train"] + metrics["data"]["test"]
        return found | {
            "ratings": ratings,
            "load_seconds": metrics["seconds"]["load"],
            "epoch_seconds": metrics["seconds"]["update"],
            "rmse": metrics["test_rmse"],
        }

    runs: list[Result] = []
    for shape in ("synthetic_ml10m", "synthetic_netflix"):
        run_isolated(write_netflix_layout, shape, Path(shape, "netflix"))
        run_isolated(write_csv, shape)
        netflix = "dataset=netflix", f"data_dir={shape}"
        sources = {
            "CSV": ("dataset=file", "dataset.path=plain.csv"),
            "quoted CSV": ("dataset=file", "dataset.path=quoted.csv"),
            "Netflix's layout": netflix,
            "cache": netflix,
        }
        if not runs:
            trained(*sources["CSV"], "train.epochs=1", "dataset.cache_dir=null")  # compiles
        for source, settings in sources.items():
            found = trained(*settings, "train.epochs=1")
            runs.append({"data": shape, "from": source} | summary(found))
    found = trained("dataset=synthetic_yahoo", "train.epochs=1", "dataset.cache_dir=null")
    return {"runs": [*runs, {"data": "synthetic_yahoo", "from": "generator"} | summary(found)]}


def distributed() -> Result:
    common, runs = ("dataset=synthetic_netflix", "threads=1", "train.epochs=5"), []
    trained(common[0], "train.epochs=1", "train.factors=16")  # fills the cache
    in_turn = [("none", 1, 16), ("gasgd", 2, 16), *(("parameter_server", 2, n) for n in (16, 4))]
    for mode, workers, syncs in [*in_turn * DISTRIBUTED_ROUNDS, ("gasgd", 4, 16)]:
        keys = f"distributed.workers={workers}", f"distributed.syncs_per_epoch={syncs}"
        metrics = trained(*common, f"distributed={mode}", *keys)["metrics"]
        epochs, team = metrics["epochs"], metrics["distributed"] or {}
        speeds = [
            e.get("exchange/ratings_per_second") or metrics["data"]["train"] / e["seconds/update"]
            for e in epochs
        ]
        runs.append(
            {
                "mode": mode,
                "workers": workers,
                "syncs": epochs[-1].get("exchange/syncs", 0),
                "updates_per_second": speeds,
                "rmse": metrics["test_rmse"],
            }
            | {
                "bytes_per_sync": epochs[-1].get("exchange/bytes", 0)
                / epochs[-1].get("exchange/syncs", 1)
            }
            | {"resident_bytes": team.get("resident_bytes", [metrics["resident_bytes"]])}
            | {"peak_bytes": team.get("peak_bytes", [metrics["peak_memory_bytes"]])}
        )
    return {"runs": runs}


PARTS: dict[str, Callable[[], Result]] = {
    "loading": loading,
    "distributed": distributed,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            record(part, PARTS[part](), "mlflow", "hydra-core")


if __name__ == "__main__":
    main()
