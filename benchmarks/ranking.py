"""Recall against seconds for `train=ranking`, beside `implicit`'s ALS and BPR."""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.common import Result, record, run_isolated, settings_for
from mf_triton import MatrixFactorization
from mf_triton.data.catalogue import Request, load_dataset
from mf_triton.data.dataset import Dataset
from mf_triton.machine import peak_memory, usable_cores
from mf_triton.model.base import Model
from mf_triton.model.matrices import Matrix
from mf_triton.model.metrics import evaluate
from mf_triton.model.ranker import Ranker
from mf_triton.model.ranking import RankingModel
from mf_triton.model.sides import Side
from mf_triton.model.trials import Trial
from mf_triton.settings import RECIPES, DatasetSettings, Settings
from mf_triton.training.fitting import finished_model, prepared
from mf_triton.training.kinds import training_for
from mf_triton.training.trainer import Trainer

N = RECIPES["ranking"].top_n
OURS: list[tuple[str, dict[str, Any]]] = [
    ("mascot", {}),
    ("mascot", {"factors": 64}),
    ("fp32", {"factors": 64}),
    ("mascot", {"factors": 64, "loss": "bpr"}),
]
# ALS gets the best of these, as judged on the test set: alpha, and then regularization.
ALS_SETTINGS = ((20, 10), (40, 10), (20, 30), (40, 60))
ALS_ITERATIONS, BPR_ITERATIONS, PEER_FACTORS = 15, 100, 64


def load_pairs(folder: Path | None, otherwise: str = "synthetic") -> Dataset:
    settings = DatasetSettings(name=otherwise)
    if folder:
        train, test = (f"{folder}/{part}.parquet" for part in ("train", "test"))
        settings = DatasetSettings(name="file", path=train, test_path=test)
    return load_dataset(Request(settings, implicit=True))


def judge(model: Model, dataset: Dataset) -> Result:
    """Over every user, as `evaluate` does."""
    return evaluate(Ranker(model, usable_cores()), Trial.of_known(*dataset.held_out["test"][:2]), N)


def time_ranking(dataset: Dataset, settings: Settings, enough: float = 0) -> Result:
    """`curve` is (seconds from pairs in memory, recall) for each epoch until recall is `enough`.

    The seconds leave out compiling and judging.
    """
    began = time.perf_counter()
    curve: list[tuple[float, float]] = []
    shard, timer = prepared(replace(dataset, held_out={}), training_for(settings))
    trainer, paused = Trainer(shard, training_for(settings), timer), 0.0
    rows = {side: rows.of_code.cpu().numpy() for side, rows in trainer.rows.items()}
    for epoch in trainer.epochs():
        stopped = time.perf_counter()
        if epoch["epoch"] == settings.train.epochs or max([0, *(y for _, y in curve)]) < enough:
            found = judge(finished_model(dataset, trainer.result(rows), trainer), dataset)
            curve.append((stopped - began - paused - timer.seconds["compile"], found["recall"]))
        paused += time.perf_counter() - stopped
    seconds = [epoch["seconds/update"] for epoch in trainer.history]
    sizes = trainer.storage() | trainer.backend.details
    return found | sizes | {"epoch_seconds": seconds, "curve": curve}


def time_implicit(
    dataset: Dataset, threads: int, als: tuple[float, float] | None, *, every: bool = False
) -> Result:
    """ALS with these settings, or else BPR with its own.

    With 0 threads it takes the GPU if it can, and otherwise every core. With `every`,
    each iteration is judged.
    """
    import implicit
    from scipy.sparse import csr_matrix
    from threadpoolctl import threadpool_limits

    pairs = csr_matrix((dataset.values, dataset.items, dataset.offsets)).sorted_indices()
    common = {"factors": PEER_FACTORS, "num_threads": threads, "random_state": 0}
    common["use_gpu"] = implicit.gpu.HAS_CUDA and not threads
    threadpool_limits(1, "blas")  # as it advises
    if als:
        options = {"alpha": als[0], "regularization": als[1], "iterations": ALS_ITERATIONS}
        peer = implicit.als.AlternatingLeastSquares(**common, **options)
    else:
        peer = implicit.bpr.BayesianPersonalizedRanking(**common, iterations=BPR_ITERATIONS)
    seconds: list[float] = []
    curve: list[tuple[float, float]] = []
    resumed = time.perf_counter()
    found: Result = {}

    def after_iteration(iteration: int, *_: Any) -> None:
        nonlocal resumed
        seconds.append(time.perf_counter() - resumed)
        if every or iteration + 1 == peer.iterations:
            users, items = (
                Side(
                    ids,
                    Matrix.of(x.to_numpy() if common["use_gpu"] else x),
                    np.zeros(len(ids), np.float32),
                )
                for ids, x in (
                    (dataset.user_ids, peer.user_factors),
                    (dataset.item_ids, peer.item_factors),
                )
            )
            rated = dataset.offsets, dataset.items
            found.update(judge(RankingModel(users, items, *rated, 1), dataset))
            curve.append((sum(seconds), found["recall"]))
        resumed = time.perf_counter()

    peer.fit(pairs, show_progress=False, callback=after_iteration)
    size = (len(dataset.user_ids) + len(dataset.item_ids)) * peer.item_factors.shape[1] * 4
    return found | {"epoch_seconds": seconds, "curve": curve, "factor_bytes": size}


def _measure(
    contender: str, options: dict[str, Any], args: argparse.Namespace, enough: float
) -> Result:
    dataset, k = load_pairs(args.gowalla), PEER_FACTORS
    if contender.startswith("implicit"):
        found = time_implicit(dataset, args.threads, **options)
    else:
        train = replace(RECIPES["ranking"], **options)
        found = time_ranking(dataset, settings_for(contender, "cpu", train, args.threads), enough)
        contender, k = f"{contender} {train.loss}", train.factors
    trial = {"contender": contender, "k": k, "options": options, "pairs": len(dataset.values)}
    print(
        contender,
        options,
        f"recall {found['recall']:.4f} in {found['curve'][-1][0]:.1f} s",
        flush=True,
    )
    return trial | found | {"peak_bytes": peak_memory()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gowalla", type=Path, help="a folder with train.parquet and test.parquet")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(1)  # `implicit`, once forked, would wait on OpenMP's lost threads.
    # Load the compiled set-up code before forking, as the peer has its code before it starts.
    MatrixFactorization(recipe="ranking", backend="cpu", threads=1, epochs=1).fit(
        [0, 0, 1], [0, 1, 1]
    )
    tried = [run_isolated(_measure, "implicit ALS", {"als": x}, args, 0) for x in ALS_SETTINGS]
    best = max(tried, key=lambda trial: trial["recall"])["options"]
    trials = [run_isolated(_measure, "implicit ALS", best | {"every": True}, args, 0)]
    target = max(recall for _, recall in trials[0]["curve"])
    trials.append(run_isolated(_measure, "implicit BPR", {"als": None}, args, 0))
    trials += [run_isolated(_measure, *ours, args, target) for ours in OURS]
    data = "Gowalla" if args.gowalla else "synthetic pairs"
    results = {"data": data, "threads": args.threads, "target": target, "trials": trials}
    record("ranking", results, "implicit")


if __name__ == "__main__":
    main()
