"""Running whole commands, as a user does. Its own benchmark is of the distributed modes."""

import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.common import Result, measured, record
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


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        record("distributed", distributed(), "mlflow", "hydra-core")


if __name__ == "__main__":
    main()
