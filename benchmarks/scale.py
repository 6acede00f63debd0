"""What does not fit: the memory a rating takes, streaming, and each worker's peak. Linux only."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.commands import trained
from benchmarks.common import Result, record, run_isolated
from mf_triton import MatrixFactorization
from mf_triton.data.synthetic import Shape, generate

LIMIT = 25 * 10**8  # bytes, of which the libraries of the default install reserve over a third
MANY_USERS, TINY = Shape(5_000_000, 500_000, 30_000_000), Shape(2_000, 500, 30_000)
PARTS, WORKERS, SEEDS = 16, 4, 5
CHECKPOINTED = "train.epochs=2", "checkpoint.every_seconds=0"
REAL = {
    "ml-latest-small": "csv",
    "movietweetings": "dat",
    "jester": "parquet",
    "gowalla": "parquet",
}


def write_parts(shape: Shape, folder: str) -> None:
    """In random order, so that a user's ratings are all over the parts."""
    ratings, random = generate(shape), np.random.default_rng(0)
    Path(folder).mkdir()
    for n, rows in enumerate(np.array_split(random.permutation(len(ratings)), PARTS)):
        columns = ratings.users[rows] * np.int64(5), ratings.items[rows], ratings.values[rows]
        pq.write_table(
            pa.table(columns, ["user", "item", "rating"]), f"{folder}/part-{n:02d}.parquet"
        )


def peaks(run: Result) -> list[int]:
    """Of each worker, or of the one process."""
    metrics = run["metrics"]
    team = metrics["distributed"] or {"peak_bytes": []}
    return [metrics["peak_memory_bytes"], *team["peak_bytes"][1:]]


def idle(*arguments: str) -> list[int]:
    """The peaks of a run on 30,000 ratings, once its kernels are compiled."""
    if not Path("tiny").exists():
        write_parts(TINY, "tiny")
    tiny = "dataset=file", "dataset.path=tiny", "dataset.cache_dir=null"
    return [peaks(trained(*tiny, *arguments)) for _ in range(2)][-1]


def confine(pid: int) -> None:
    """Limit a process's memory, and keep its files out of the page cache, which is memory too."""
    with suppress(psutil.Error):
        psutil.Process(pid).rlimit(psutil.RLIMIT_DATA, (LIMIT, LIMIT))
    while Path(f"/proc/{pid}").exists():
        with suppress(OSError):
            links = (x for x in Path(f"/proc/{pid}/fd").iterdir() if "cache" in os.readlink(x))
            for link in links:
                with link.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        time.sleep(1)


def one_machine() -> Result:
    runs, base = [], idle(*CHECKPOINTED)[0]
    for data, watches in (("synthetic_netflix", [None]), ("synthetic_yahoo", [None, confine] * 2)):
        trained(f"dataset={data}", "train.epochs=1", "train.factors=16")  # fills the cache
        for watch in watches:
            found = trained(f"dataset={data}", watch=watch)
            metrics = found.pop("metrics")
            kept = "factor_bytes", "updates_per_second", "test_rmse", "data", "device", "seconds"
            runs.append(
                {"name": data, "limit": watch and LIMIT, "peak_bytes": found["peak_bytes"]}
                | {key: metrics[key] for key in kept}
            )
    return {"idle_bytes": base, "runs": runs}


def workers() -> Result:
    run_isolated(write_parts, MANY_USERS, "parts")
    runs: list[Result] = []
    for mode, count in (("none", 1), ("gasgd", WORKERS), ("parameter_server", WORKERS)):
        team = f"distributed={mode}", f"distributed.workers={count}", *CHECKPOINTED
        base = idle(*team)
        found = trained("dataset=file", "dataset.path=parts", f"dataset.cache_dir={mode}", *team)
        runs.append({"mode": mode, "idle_bytes": base, "peak_bytes": peaks(found)})
        runs[-1] |= {key: found["metrics"][key] for key in ("factor_bytes", "data", "seconds")}
    return {"runs": runs}


def accuracy(folder: Path) -> Result:
    def measured(name: str, ranks: bool, stream: bool, seed: int) -> float:
        train, test = (folder / name / f"{part}.{REAL[name]}" for part in ("train", "test"))
        recipe, options = "ranking" if ranks else "default", {"stream": stream}
        model = MatrixFactorization(recipe=recipe, seed=seed, train_options=options).fit(train)
        return model.evaluate(test, n=20)["recall"] if ranks else -model.score(test)

    cases = [(name, name == "gowalla") for name in REAL] + [("ml-latest-small", True)]
    return {
        "runs": [
            {"data": name, "metric": "recall@20" if ranks else "RMSE"}
            | {
                key: mean(measured(name, ranks, stream, seed) for seed in range(SEEDS))
                for key, stream in (("in_memory", False), ("streamed", True))
            }
            for name, ranks in cases
        ]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=("streaming", "workers", "streamed_accuracy"))
    parser.add_argument("--data", type=Path, help="the real data sets, for streamed_accuracy")
    arguments = parser.parse_args()
    if "streamed_accuracy" in arguments.parts and not arguments.data:
        parser.error("streamed_accuracy needs --data")
    parts: dict[str, Callable[[], Result]] = {"streaming": one_machine, "workers": workers}
    parts["streamed_accuracy"] = partial(accuracy, arguments.data and arguments.data.absolute())
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            record(part, parts[part]())


if __name__ == "__main__":
    main()
