"""What each format costs in error and in speed, and what it saves in memory and on disk."""

import argparse
import statistics
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import torch

from benchmarks.commands import UNTRACKED, timed
from benchmarks.common import Result, load, record, run_isolated, settings_for, spread
from mf_triton import MatrixFactorization, read_ratings
from mf_triton.data.synthetic import Shape, generate
from mf_triton.settings import PRECISIONS, TrainSettings
from mf_triton.training.kinds import training_for
from mf_triton.training.preparation import prepare
from mf_triton.training.timers import Timer
from mf_triton.training.trainer import Trainer

FILES = {
    "ml-latest-small": "csv",
    "movietweetings": "dat",
    "jester": "parquet",
    "gowalla": "parquet",
}
K, RIVAL_K = 128, 40  # fp32 rows of the second take what mascot's int8 ones of the first may
CONTENDERS = [
    *(("fp32", "fp16", k) for k in (K, 64, RIVAL_K, 32)),
    *(("mem_quant", precision, K) for precision in PRECISIONS),
    *(("mascot", precision, K) for precision in ("fp16", "int8")),
]
RANKED = [
    ("fp32", "fp16", K),
    ("fp32", "fp16", RIVAL_K),
    ("mem_quant", "int8", K),
    ("mascot", "int8", K),
]
TIMED = "mascot fp16", "mascot int8", "mem_quant int8"
LARGE = Shape(5_000_000, 500_000, 30_000_000)


def accuracy(folder: Path) -> list[Result]:
    trials = []
    for name, ending in FILES.items():
        train, test = (read_ratings(folder / name / f"{x}.{ending}") for x in ("train", "test"))
        ranks = train.implicit
        for method, precision, k in RANKED if ranks else CONTENDERS:
            model = MatrixFactorization(
                method, precision=precision, factors=k, backend="cpu", threads=2
            )
            model.set_params(recipe="ranking" if ranks else "default")
            values, sizes = [], []
            for seed in range(1 if ranks else 3):
                found = model.set_params(seed=seed).fit(train)
                values.append(found.evaluate(test)["recall"] if ranks else -found.score(test))
                sizes.append(found.history_[-1]["factor_bytes"])
            share = max(sizes) / (4 * K * (len(train.user_ids) + len(train.item_ids)))
            trials.append(
                {
                    "data": name,
                    "method": method,
                    "precision": precision,
                    "k": k,
                    "value": statistics.mean(values),
                    "share": share,
                }
            )
    return trials


def speed(name: str) -> Result:
    """The contenders take their epochs in turn."""
    dataset, trainers, device = load(name), {}, torch.device("cpu")
    for contender in TIMED:
        settings, timer = settings_for(contender, "cpu", TrainSettings(), 2), Timer(device)
        trainers[contender] = Trainer(
            prepare(dataset, training_for(settings), device, timer), training_for(settings), timer
        )
    rounds = zip(*(trainer.epochs() for trainer in trainers.values()), strict=True)
    seconds = [[epoch["seconds/update"] for epoch in epochs] for epochs in rounds]
    return {
        contender: {
            "speed": spread([len(dataset.values) / x[at] / 1e6 for x in seconds]),
            "ratio": spread([x[0] / x[at] for x in seconds]),
        }
        for at, contender in enumerate(TIMED)
    }


def write_large(path: Path) -> None:
    pq.write_table(generate(LARGE).to_arrow(), path)


def memory(folder: Path) -> Result:
    """From a file to the saved model, with a checkpoint on the way."""
    run_isolated(write_large, path := folder / "large.parquet")
    found = {}
    for method, precision in (("fp32", "fp16"), ("mascot", "fp16"), ("mascot", "int8")):
        run = folder / f"{method}-{precision}"
        data = "dataset=file", f"dataset.path={path}", "dataset.cache_dir=null"
        choice = f"method={method}", f"precision={precision}", "checkpoint.every_seconds=15"
        cost = timed(*data, *choice, UNTRACKED, f"hydra.run.dir={run}")
        found[f"{method} {precision}"] = cost | {
            "file_bytes": (run / "model.safetensors").stat().st_size
        }
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"with the folders {', '.join(FILES)}")
    folder = parser.parse_args().data
    with tempfile.TemporaryDirectory() as scratch:
        sizes = memory(Path(scratch))
    speeds = {name: speed(name) for name in ("synthetic_ml10m", "synthetic_netflix")}
    record("precision", {"trials": accuracy(folder), "speed": speeds, "memory": sizes})


if __name__ == "__main__":
    main()
