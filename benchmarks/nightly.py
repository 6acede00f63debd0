"""Replays the last days of a log, to compare a model that is updated with one that is retrained.

    python -m benchmarks.nightly DATA

DATA has `online-retail/events.parquet`. Both models are judged on each day's events before they
see them.
"""

import argparse
import copy
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import Result, record
from mf_triton import MatrixFactorization

DAYS, BATCH_SHARE = 14, 0.01


def cpu_seconds(call: Callable[..., Any], events: pa.Table) -> float:
    began = time.process_time()
    call(events)
    return time.process_time() - began


def replay(log: pa.Table, recipe: str, seed: int) -> Result:
    """Both models' NDCG on each day, and the CPU seconds that each took to learn that day."""
    days = log["time"].to_numpy().astype("datetime64[D]")
    last = np.unique(days)[-DAYS:]
    updated = MatrixFactorization(recipe=recipe, seed=seed).fit(log.filter(days < last[0]))
    retrained, nights = copy.copy(updated), []
    for day in last:
        today = log.filter(days == day)
        night = {"events": len(today), "updated": updated.score(today)}
        night["retrained"] = retrained.score(today)
        night["update_seconds"] = cpu_seconds(updated.partial_fit, today)
        night["fit_seconds"] = cpu_seconds(retrained.fit, log.filter(days <= day))
        nights.append(night)
    found: Result = {"recipe": recipe, "seed": seed}
    found |= {key: mean(night[key] for night in nights) for key in ("updated", "retrained")}
    found |= {
        key: median(x[key] for x in nights) for key in ("events", "update_seconds", "fit_seconds")
    }
    cut = len(log) - int(BATCH_SHARE * len(log))
    earlier = MatrixFactorization(recipe=recipe, seed=seed).fit(log[:cut])
    for name, batch in (("share_seconds", log[cut:]), ("one_seconds", log[cut : cut + 1])):
        found[name] = median(cpu_seconds(copy.copy(earlier).partial_fit, batch) for _ in range(5))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    log = pq.read_table(parser.parse_args().data / "online-retail/events.parquet")
    log = log.select(["user", "item", "time"]).sort_by("time")
    warnings.simplefilter("ignore")  # A ranking model warns that some of a day's pairs are old.
    runs = []
    for recipe in ("next", "ranking"):
        runs.append(replay(log, recipe, 0))
        print(runs[-1], flush=True)
    record("nightly", {"events": len(log), "days": DAYS, "runs": runs})


if __name__ == "__main__":
    main()
