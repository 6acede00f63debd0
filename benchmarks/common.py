"""What the benchmarks share: their data, timing our trainer, and recording results."""

import json
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from datetime import date
from pathlib import Path
from threading import Thread
from typing import Any

import numpy as np
import psutil
import torch

from mf_triton.data.catalogue import Request, load_dataset
from mf_triton.data.dataset import Dataset
from mf_triton.files import write_text
from mf_triton.machine import processor, usable_cores, versions
from mf_triton.ops.split import HeldOut
from mf_triton.settings import DatasetSettings, MethodSettings, Settings, TrainSettings
from mf_triton.training.backends import choose_backend
from mf_triton.training.kinds import training_for
from mf_triton.training.preparation import prepare
from mf_triton.training.timers import Timer
from mf_triton.training.trainer import Trainer

RESULTS = Path(__file__).with_name("results")
TEST_RATINGS = 100_000  # few, so that scoring them costs no contender much
Result = dict[str, Any]


def load(name: str, jester: Path | None = None, *, cache: bool = True) -> Dataset:
    """A data set whose test part is a sample of pairs with known ids, which any peer can score."""
    settings = DatasetSettings(name=name, cache_dir=DatasetSettings.cache_dir if cache else None)
    if name == "jester" and jester:
        settings = replace(
            settings,
            name="file",
            path=f"{jester}/train.parquet",
            test_path=f"{jester}/test.parquet",
        )
    dataset = load_dataset(Request(settings))
    test = dataset.held_out["test"]
    dataset.held_out["test"] = test.select(
        np.random.default_rng(0).permutation(np.flatnonzero(test.seen))[:TEST_RATINGS]
    )
    return dataset


def shuffled(dataset: Dataset) -> HeldOut:
    """The training ratings as three columns, in random order."""
    return dataset.triples().select(np.random.default_rng(0).permutation(len(dataset.values)))


def rmse(predictions: Any, dataset: Dataset) -> float:
    clipped = np.clip(predictions, dataset.metadata.low, dataset.metadata.high)
    return float(
        np.sqrt(np.mean(np.square(clipped - dataset.held_out["test"].values, dtype=np.float64)))
    )


def settings_for(
    contender: str, backend: str, train: TrainSettings, threads: int | None = None
) -> Settings:
    """A contender is a method, perhaps followed by a precision."""
    method, _, precision = contender.partition(" ")
    return Settings(
        MethodSettings(method), precision or "fp16", train, backend=backend, threads=threads
    )


def time_ours(dataset: Dataset, settings: Settings, *, mixed: bool = False) -> Result:
    """Train. `curve` is (seconds from ratings in memory, less compiling; test RMSE) by epoch.

    With `mixed`, every other group is promoted before the first epoch.
    """
    device = choose_backend(settings.backend)[1]
    dataset.derived.clear()  # Each contender makes its own layout.
    timer, began, curve = Timer(device), time.perf_counter(), []
    trainer = Trainer(
        prepare(dataset, training_for(settings), device, timer), training_for(settings), timer
    )
    for table in trainer.tables.values() if mixed else ():
        table.promote(range(1, len(table.ends), 2))
    for record in trainer.epochs():
        curve.append((time.perf_counter() - began - timer.seconds["compile"], record["test_rmse"]))
    return {
        "epoch_seconds": [record["seconds/update"] for record in trainer.history],
        "sampled": [
            any(key.startswith("group_error") for key in record) for record in trainer.history
        ],
        "policy_seconds": timer.seconds["error"] + timer.seconds["promotion"],
        "curve": curve,
        "rmse": curve[-1][1],
        **trainer.storage(),
        **trainer.backend.details,
    }


def run_isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a forked process, so that its memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def measured(
    command: list[str],
    variables: Mapping[str, str] | None = None,
    watch: Callable[[int], None] | None = None,
) -> Result:
    """A command's seconds and peak memory. `watch` is given its process, on another thread."""
    launched = [sys.executable, "-I", str(Path(__file__).with_name("launcher.py")), *command]
    with subprocess.Popen(launched, stdout=subprocess.PIPE, env=variables) as launcher:
        assert launcher.stdout
        process = int(launcher.stdout.readline())
        if watch:
            Thread(target=watch, args=(process,), daemon=True).start()
        found = launcher.stdout.read()
    if launcher.returncode:
        raise SystemExit(f"Failed: {command}")
    return json.loads(found)


def in_turn(
    cases: Mapping[str, Callable[[], Any]], rounds: int = 7, *, warm_up: bool = True
) -> dict[str, list[Any]]:
    """Each case's result in each round. With `warm_up`, one more round first fills the caches."""
    found = [{name: case() for name, case in cases.items()} for _ in range(warm_up + rounds)]
    return {name: [results[name] for results in found[warm_up:]] for name in cases}


def spread(values: Sequence[float]) -> dict[str, float]:
    low, high = np.percentile(values, [25, 75]).tolist()
    return {"median": statistics.median(values), "low": low, "high": high}


def record(name: str, results: Result, *packages: str, folder: Path = RESULTS) -> None:
    """Write a benchmark's results, with the hardware and versions that gave them."""
    machine = {
        "cpu": f"{processor()} with {torch.backends.cpu.get_cpu_capability()}",
        "cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
    }
    document = {
        "date": str(date.today()),
        "machine": machine,
        "versions": versions(*packages),
    } | results
    rounded = json.loads(json.dumps(document), parse_float=lambda text: float(f"{float(text):.5g}"))
    lines = [
        f"{json.dumps(key)}: "
        + (
            "[\n" + ",\n".join(map(json.dumps, value)) + "\n]"
            if isinstance(value, list)
            else json.dumps(value)
        )
        for key, value in rounded.items()
    ]
    write_text(folder / f"{name}.json", "{\n" + ",\n".join(lines) + "\n}\n")
