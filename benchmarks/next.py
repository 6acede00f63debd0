"""How well `train=next` predicts later events, and what it costs beside `train=ranking`."""

import argparse
import statistics
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from benchmarks.common import Result, record, run_isolated
from mf_triton import MatrixFactorization
from mf_triton.data.inputs import as_ratings
from mf_triton.data.logs import as_log
from mf_triton.data.ratings import Ratings, select
from mf_triton.data.readers import read_events_in_order, read_ratings
from mf_triton.data.synthetic import Shape, generate
from mf_triton.machine import peak_memory, resident_memory, usable_cores
from mf_triton.model.metrics import evaluate, trial_of
from mf_triton.model.ranker import Ranker

SEEDS, N, TEST_SHARE = range(3), 10, 0.1
HORIZONS = {
    "beauty": "event",
    "ml-latest-small": "event",
    "movietweetings": "period",
    "online-retail": "period",
}
RATED = {"ml-latest-small": "csv", "movietweetings": "dat"}
SCALES = [Shape(10_000 * n, 20_000, 1_000_000 * n) for n in (1, 3, 10)]


def read_log(folder: Path, name: str) -> Ratings:
    """Read a public log. A set of ratings is its training and test files together."""
    if name == "beauty":
        return as_log(read_events_in_order(folder / name / "sequences.txt", layout="sequences"))
    if name not in RATED:
        return as_log(read_events_in_order(folder / name / "events.parquet"))
    parts = (read_ratings(folder / name / f"{x}.{RATED[name]}") for x in ("train", "test"))
    tables = [
        pa.table(
            {"user": x.user_ids.take(x.users), "item": x.item_ids.take(x.items), "time": x.times}
        )
        for x in parts
    ]
    return as_log(as_ratings(pa.concat_tables(tables), implicit=True, ordered=True))


def cut(log: Ratings, horizon: str) -> tuple[Ratings, Ratings]:
    """Return a log's earlier events, and its latest tenth or each user's last."""
    if horizon == "event":
        is_later = log.in_last_visits()
    else:
        assert log.times is not None
        is_later = log.times >= log.times[-int(TEST_SHARE * len(log))]
    return select(log, ~is_later), select(log, is_later)


def fitted(
    recipe: str, events: Ratings, horizon: str, seed: int, **options: object
) -> tuple[MatrixFactorization, float]:
    """Return a model with the recipe's defaults, and the seconds that its fit took."""
    options |= {"horizon": horizon} if recipe == "next" else {}
    model = MatrixFactorization(recipe=recipe, seed=seed, backend="cpu", train_options=options)
    source, began = table_of(events), time.perf_counter()
    return model.fit(source), time.perf_counter() - began


def table_of(events: Ratings) -> pa.Table:
    columns = {
        "user": events.user_ids.take(events.users),
        "item": events.item_ids.take(events.items),
    }
    return pa.table(columns if events.times is None else columns | {"time": events.times})


def accuracy(log: Ratings, horizon: str, *, only_read: bool = False) -> Result:
    """Return the means over the seeds. With `only_read`, a user's second-last event is history."""
    earlier, test = cut(log, horizon)
    earlier, history = cut(earlier, horizon) if only_read else (earlier, None)
    found, seconds = [], []
    for seed in SEEDS:
        model, spent = fitted("next", earlier, horizon, seed)
        found.append(model.evaluate(table_of(test), n=N, history=history and table_of(history)))
        seconds.append(spent)
    keys = [key for key in found[0] if key.endswith(("recall", "ndcg"))]
    ranking, spent = fitted("ranking", earlier, horizon, 0)
    return {key: statistics.mean(x[key] for x in found) for key in keys} | {
        "ranking": judged_on_everyone(ranking, test),
        "seconds": statistics.median(seconds),
        "ranking_seconds": spent,
    }


def judged_on_everyone(model: MatrixFactorization, test: Ratings) -> Result:
    """Judge a ranking model on new users too, whom its own `evaluate` leaves out."""
    pairs = as_ratings(table_of(test).select(["user", "item"]), implicit=True)
    trial = trial_of(model._model, pairs, newcomers=True)
    return evaluate(Ranker(model._model, usable_cores()), trial, N)


def scaling(shape: Shape) -> Result:
    """Time a fit on synthetic events at random times."""
    events = generate(shape)
    times = np.random.default_rng(0).random(len(events))
    events = replace(events, times=times)
    before = resident_memory()
    seconds = fitted("next", events, "period", 0, negatives=64)[1]
    return {"events": len(events), "seconds": seconds, "peak_bytes": peak_memory() - before}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"with the folders {', '.join(HORIZONS)}")
    folder = parser.parse_args().data
    torch.set_num_threads(1)  # A forked process would wait on OpenMP's lost threads.
    for recipe in ("ranking", "next"):  # Load the kernels before anything is timed.
        fitted(recipe, as_log(generate(Shape(60, 60, 600))), "event", 0)
    sizes = [run_isolated(scaling, shape) for shape in SCALES]
    logs = [
        {"data": x, "horizon": h} | accuracy(read_log(folder, x), h) for x, h in HORIZONS.items()
    ]
    as_published = accuracy(read_log(folder, "beauty"), "event", only_read=True)
    record("next_picks", {"logs": logs, "as_published": as_published, "scaling": sizes})


if __name__ == "__main__":
    main()
