"""Training speed on a GPU, beside the baselines; and the launch table that the product uses."""

import argparse
import itertools
import json
import statistics
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import RESULTS, Result, load, record, settings_for, time_ours
from benchmarks.gpu_peers import Baselines, published
from mf_triton.data.dataset import Dataset, assemble
from mf_triton.data.ratings import select
from mf_triton.data.synthetic import Shape, generate
from mf_triton.kernels.launch import LAUNCH_TABLE
from mf_triton.settings import METHODS, TrainSettings
from mf_triton.training.backends import choose_backend, device_name
from mf_triton.training.timers import Timer

CONTENDERS = (*METHODS, "mem_quant fp16_sr")
RMSE_ALLOWANCE = 1.002  # A launch may cost this much of the best RMSE and still be chosen.
BYTES_PER_RATING = 8  # its item and value, beside its rows


class Bench:
    """With `tiny`, everything is just large enough to exercise the logic in the interpreter."""

    def __init__(self, tiny: bool, minutes: float) -> None:
        self.tiny, self.device = tiny, choose_backend("triton")[1]
        self.deadline = time.monotonic() + 60 * minutes
        self.trials: list[Result] = []
        on_gpu = self.device.type == "cuda"
        self.multiprocessors = (
            torch.cuda.get_device_properties(self.device).multi_processor_count if on_gpu else 1
        )
        self.bandwidth = self._copy_bandwidth(2**16 if tiny else 2**30)

    def _copy_bandwidth(self, size: int) -> float:
        """Bytes read and written a second by a plain copy."""
        source, seconds = torch.ones(size, dtype=torch.uint8, device=self.device), []
        target = torch.empty_like(source)
        for _ in range(9):
            with (timer := Timer(self.device))("update"):
                target.copy_(source)
            seconds.append(timer.seconds["update"])
        return 2 * size / statistics.median(seconds)

    def train(self, k: int = 128, epochs: int = 20, **changes: Any) -> TrainSettings:
        return replace(TrainSettings(k, 1 if self.tiny else epochs), **changes)

    def add(
        self, study: str, name: str, dataset: Dataset, contender: str, k: int, found: Result
    ) -> Result:
        speed = len(dataset.values) / statistics.median(found["epoch_seconds"])
        trial = {
            "study": study,
            "data": name,
            "contender": contender,
            "k": k,
            "ratings": len(dataset.values),
        } | found
        if "fp32_share" in found:  # Each row is read and written: the user's once a run.
            moved = (
                2 * (1 + 1 / found["run_length"]) * 2 * k * (1 + found["fp32_share"])
                + BYTES_PER_RATING
            )
            trial["share_of_copy_bandwidth"] = speed * moved / self.bandwidth
        self.trials.append(trial | {"updates_per_second": speed})
        print(
            study, name, contender, k, f"{speed / 1e6:,.1f} M/s, RMSE {found['rmse']}", flush=True
        )
        return self.trials[-1]

    def ours(
        self,
        study: str,
        name: str,
        dataset: Dataset,
        contender: str,
        train: TrainSettings,
        **method: int,
    ) -> Result | None:
        if time.monotonic() > self.deadline:
            print(study, name, contender, "left out: the time is up")
            return None
        settings = settings_for(contender, "triton", train)
        vars(settings.method).update(method)
        found = time_ours(dataset, settings) | {"conflicts": train.conflicts} | method
        return self.add(study, name, dataset, contender, train.factors, found)

    def tune(self, dataset: Dataset, k: int, table: Path) -> None:
        """Enter the fastest launch that keeps the accuracy in the launch table."""
        shapes = (
            [(4, 16), (4, 32)] if self.tiny else itertools.product((2, 4, 8), (32, 64, 128, 256))
        )
        tried: list[Result] = []
        for warps, resident in shapes:
            train = self.train(k, 10, warps=warps, lanes=resident * self.multiprocessors)
            if trial := self.ours("launch", "netflix", dataset, "mascot", train):
                tried.append(
                    trial | {"entry": {"warps": warps, "lanes_per_multiprocessor": resident}}
                )
        if tried:
            allowed = RMSE_ALLOWANCE * min(trial["rmse"] for trial in tried)
            best = min(
                (t for t in tried if t["rmse"] <= allowed), key=lambda t: sum(t["epoch_seconds"])
            )
            entries = json.loads(table.read_text()) if table.exists() else {}
            entries.setdefault(device_name(self.device), {})[str(k)] = best["entry"]
            table.write_text(json.dumps(entries, indent=1) + "\n")

    def compare(self, name: str, dataset: Dataset) -> None:
        """Every method, the baselines, and the CPU for its RMSE."""
        for contender in ("mascot",) if self.tiny else CONTENDERS:
            self.ours("methods", name, dataset, contender, self.train())
        baselines = Baselines(dataset, self.device)
        self.add("methods", name, dataset, "pytorch", 128, baselines.pytorch(self.train(epochs=2)))
        for half, resident in (
            itertools.product((False, True), (16, 32, 64)) if self.device.type == "cuda" else ()
        ):
            found = baselines.cuda(self.train(), half, resident * self.multiprocessors)
            self.add("methods", name, dataset, f"cuda {'fp16' if half else 'fp32'}", 128, found)
        self.add(
            "methods",
            name,
            dataset,
            "mascot on the CPU",
            128,
            time_ours(dataset, settings_for("mascot", "cpu", self.train())),
        )

    def sweep(self, dataset: Dataset) -> None:
        for length, conflicts in itertools.product(
            (2,) if self.tiny else (1, 2, 4, 8, 16), ("add", "overwrite")
        ):
            self.ours(
                "runs",
                "netflix",
                dataset,
                "mascot",
                self.train(run_length=length, conflicts=conflicts),
            )
        for groups, method in itertools.product(
            (2,) if self.tiny else (10, 100, 500), ("mascot", "mascot_naive")
        ):
            self.ours("lookup", "netflix", dataset, method, self.train(), groups=groups)


def tiny_dataset() -> Dataset:
    ratings = generate(Shape(20, 30, 200))
    return assemble(ratings, test=select(ratings, ratings.users < 3))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jester", type=Path, help="a folder with train.parquet and test.parquet")
    parser.add_argument("--mascot", type=Path, help="the published MASCOT's quantized_mf")
    parser.add_argument("--cumf", type=Path, help="the published cumf_sgd")
    parser.add_argument(
        "--minutes", type=float, default=7, help="start no trial of ours after this"
    )
    parser.add_argument(
        "--tiny", type=Path, metavar="FOLDER", help="only check the logic, and write to here"
    )
    args = parser.parse_args(arguments)
    bench = Bench(bool(args.tiny), args.minutes)
    table = args.tiny / LAUNCH_TABLE.name if args.tiny else LAUNCH_TABLE
    netflix = tiny_dataset() if args.tiny else load("synthetic_netflix", cache=False)
    try:
        bench.tune(netflix, 128, table)
        bench.compare("netflix", netflix)
        if args.jester:
            bench.compare("jester", load("jester", args.jester, cache=False))
        bench.sweep(netflix)
        for kind in ("mascot", "cumf"):
            if program := getattr(args, kind):
                found = published(kind, program, netflix, 52 * bench.multiprocessors)
                bench.add("methods", "netflix", netflix, f"published {kind}", 128, found)
        for k in (64, 32):
            bench.tune(netflix, k, table)
    finally:
        results = {
            "gpu": device_name(bench.device),
            "copy_bytes_per_second": bench.bandwidth,
            "trials": bench.trials,
        }
        record("gpu", results, "cupy-cuda13x", folder=args.tiny or RESULTS)


if __name__ == "__main__":
    main()
