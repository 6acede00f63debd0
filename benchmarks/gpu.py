"""Training speed on a GPU, beside the baselines; and the launch table that the product uses."""

import argparse
import itertools
import json
import signal
import statistics
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import torch

from benchmarks.common import RESULTS, Result, load, record, settings_for, time_ours
from benchmarks.gpu_peers import PUBLISHED_VERSIONS, Baselines, published_cumf, published_mascot
from benchmarks.gpu_whole import time_fit, time_top_n
from benchmarks.ranking import ALS_SETTINGS, PEER_FACTORS, load_pairs, time_implicit, time_ranking
from mf_triton import MatrixFactorization
from mf_triton.data.assembly import assemble
from mf_triton.data.dataset import Dataset
from mf_triton.data.ratings import as_events, select
from mf_triton.data.synthetic import SHAPES, Shape, generate
from mf_triton.errors import UserError
from mf_triton.files import write_text
from mf_triton.ops.triton.device import active_gpu
from mf_triton.ops.triton.launch import LAUNCH_TABLE
from mf_triton.ops.triton.variant import INTERPRETED
from mf_triton.settings import LOOKUPS, METHODS, RECIPES, TrainSettings
from mf_triton.training.backends import choose_backend, device_name
from mf_triton.training.timers import Timer

HEADLINE = ("mascot", "fp32", "mem_quant")
OTHERS = (
    *(name for name in METHODS if name not in HEADLINE),
    "mem_quant fp16_sr",
    "mem_quant bf16",
)
TINY = Shape(6, 24, 48)
ROUNDS = 3  # of a whole fit, and of the top 10, after one that compiles
BRIEF = 5  # epochs of a trial that is about speed alone
PUBLISHED_WARPS = 52  # for each multiprocessor, near the paper's 2,048 on a card with 36
RMSE_ALLOWANCE = 1.002  # A launch may cost this much of the best RMSE and still be chosen,
CLEAR_GAIN = 1.03  # if it is this much faster than the default.


class TimeUp(BaseException):
    """The deadline has come. No handler of errors may catch this."""


@contextmanager
def deadline(minutes: float) -> Iterator[None]:
    """End the block when the time is up, whatever it is doing."""

    def stop(*_: Any) -> NoReturn:
        raise TimeUp

    before = signal.signal(signal.SIGALRM, stop)
    try:
        signal.setitimer(signal.ITIMER_REAL, 60 * minutes)
        yield
    except TimeUp:
        print("The time is up, so the remaining trials are left out.")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


class Bench:
    """With `tiny`, everything is just large enough to exercise the logic in the interpreter."""

    def __init__(self, tiny: bool, out: Path, table: Path) -> None:
        self.tiny, self.out, self.table = tiny, out, table
        self.device = choose_backend("triton")[1]
        gpu = None if INTERPRETED else active_gpu()
        self.target = f"sm_{gpu.arch}" if gpu else "interpreter"
        self.multiprocessors = gpu.multiprocessors if gpu else 1
        self.bandwidth = self._copy_bandwidth(2**16 if tiny else 2**30)
        self.trials: list[Result] = []
        self.whole: dict[str, Result] = {}
        self.data: dict[str, Dataset] = {}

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
        return replace(TrainSettings(factors=k, epochs=1 if self.tiny else epochs), **changes)

    def some(self, *values: Any) -> tuple[Any, ...]:
        return values[:2] if self.tiny else values

    def add(self, study: str, data: str, contender: str, k: int, found: Result) -> Result:
        """Take a trial's results, and save all so far."""
        ratings = len(self.data[data].values)
        speed = ratings / statistics.median(found["epoch_seconds"])
        trial = {"study": study, "data": data, "contender": contender, "k": k, "ratings": ratings}
        self.trials.append(trial | found | {"updates_per_second": speed})
        self.save()
        metric = "rmse" if "rmse" in found else "recall"
        print(
            study, data, contender, k, f"{speed / 1e6:,.1f} M/s", metric, found[metric], flush=True
        )
        return self.trials[-1]

    def save(self) -> None:
        card = {"gpu": device_name(self.device), "copy_bytes_per_second": self.bandwidth}
        record("gpu", card | self.whole | {"trials": self.trials}, "cupy-cuda13x", folder=self.out)

    def fit_and_recommend(self) -> None:
        """With the estimator's defaults. This comes first, so that its first `fit` compiles."""
        ratings = generate(TINY if self.tiny else SHAPES["synthetic_netflix"])
        model = MatrixFactorization(backend="triton", epochs=self.train().epochs)
        rounds = 1 if self.tiny else ROUNDS
        self.whole["fit"] = time_fit(model, ratings, rounds)
        self.whole["top_n"] = time_top_n(model, self.device, rounds)
        self.save()
        print(self.whole, flush=True)

    def ours(
        self, study: str, data: str, contender: str, train: TrainSettings, **method: Any
    ) -> Result:
        settings = settings_for(contender, "triton", train)
        vars(settings.method).update(method)
        found = time_ours(self.data[data], settings, mixed=study == "lookup")
        found |= {"conflicts": train.conflicts} | method
        return self.add(study, data, contender, train.factors, found)

    def methods(self, data: str, contenders: tuple[str, ...]) -> None:
        for contender in self.some(*contenders):
            self.ours("methods", data, contender, self.train())

    def baselines(self, data: str) -> None:
        baselines = Baselines(self.data[data], self.device)
        shapes = itertools.product((True, False), (16, 32, 64))
        if not (runs_cuda := self.device.type == "cuda" and find_spec("cupy")):
            print("The CUDA baseline is left out: it needs a GPU and CuPy.")
        for half, resident in shapes if runs_cuda else ():
            found = baselines.cuda(self.train(), half, resident * self.multiprocessors)
            self.add("methods", data, f"cuda {'fp16' if half else 'fp32'}", 128, found)
        self.add("methods", data, "pytorch", 128, baselines.pytorch(self.train(epochs=2)))

    def ranking(self, gowalla: Path | None) -> None:
        data = self.data["pairs"] = (
            tiny_dataset(True) if self.tiny else load_pairs(gowalla, "synthetic_ml10m")
        )
        train = replace(RECIPES["ranking"], epochs=self.train().epochs)
        for contender in self.some(*HEADLINE):
            found = time_ranking(data, settings_for(contender, "triton", train))
            self.add("ranking", "pairs", contender, train.factors, found)
        if self.tiny or not find_spec("implicit"):
            print("ALS is left out of the ranking study: it needs `implicit`.")
        else:
            self.add(
                "ranking",
                "pairs",
                "implicit ALS",
                PEER_FACTORS,
                time_implicit(data, 0, ALS_SETTINGS[0]),
            )

    def on_the_cpu(self, data: str) -> None:
        found = time_ours(self.data[data], settings_for("mascot", "cpu", self.train()))
        self.add("methods", data, "mascot on the CPU", 128, found)

    def paper(self, mascot: Path | None, cumf: Path | None) -> None:
        """Under `train=paper`, beside the published programs that are given."""
        data, lanes = self.data["netflix"], PUBLISHED_WARPS * self.multiprocessors
        train = replace(RECIPES["paper"], epochs=self.train(epochs=RECIPES["paper"].epochs).epochs)
        for method in PUBLISHED_VERSIONS:
            self.ours("paper", "netflix", method, train)
        for method, found in published_mascot(mascot, data, lanes) if mascot else ():
            self.add("paper", "netflix", f"published {method}", 128, found)
        if cumf:
            self.add("paper", "netflix", "published cumf", 128, published_cumf(cumf, data, lanes))

    def runs(self) -> None:
        for conflicts, length in itertools.product(
            ("add", "overwrite"), self.some(16, 32, 8, 4, 1)
        ):
            train = self.train(run_length=length, conflicts=conflicts)
            self.ours("runs", "netflix", "mascot", train)

    def lookups(self) -> None:
        """With every other group promoted. The index cache is in shared memory at four warps."""
        for groups, warps in self.some((100, 1), (100, 4), (500, 1), (500, 4)):
            for lookup in LOOKUPS:
                train = self.train(epochs=BRIEF, warps=warps)
                self.ours("lookup", "netflix", "mascot", train, groups=groups, lookup=lookup)

    def tune(self, k: int) -> None:
        """Enter a launch in the table if it keeps the accuracy and clearly beats the default."""

        def trial(**launch: int) -> Result:
            return self.ours("launch", "netflix", "mem_quant", self.train(k, BRIEF, **launch))

        default, tried = trial(), []
        for warps in self.some(1, 2, 4):
            full = trial(warps=warps)
            tried += [full, trial(warps=warps, lanes=full["lanes"] * 2 // 3)]
        if best := choose_launch(default, tried):
            entries = json.loads((self.table if self.table.exists() else LAUNCH_TABLE).read_text())
            entries.setdefault(self.target, {})[str(k)] = {
                "warps": best["warps"],
                "lanes_per_multiprocessor": best["lanes"] // self.multiprocessors,
            }
            write_text(self.table, json.dumps(entries, indent=1) + "\n")


def choose_launch(default: Result, tried: list[Result]) -> Result | None:
    allowed = RMSE_ALLOWANCE * min(trial["rmse"] for trial in (default, *tried))
    needed = CLEAR_GAIN * default["updates_per_second"]
    better = [t for t in tried if t["rmse"] <= allowed and t["updates_per_second"] >= needed]
    return max(better, key=lambda trial: trial["updates_per_second"], default=None)


def tiny_dataset(implicit: bool = False) -> Dataset:
    ratings = generate(TINY)
    ratings = as_events(ratings) if implicit else ratings
    return assemble(ratings, test=select(ratings, ratings.users < 3))


def studies(bench: Bench, args: argparse.Namespace) -> Iterator[Callable[[], None]]:
    """The most telling come first, since the deadline may cut off the rest."""
    yield bench.fit_and_recommend
    bench.data["netflix"] = tiny_dataset() if args.tiny else load("synthetic_netflix")
    yield partial(bench.methods, "netflix", HEADLINE)
    yield partial(bench.baselines, "netflix")
    yield partial(bench.paper, args.mascot, args.cumf)
    yield partial(bench.ranking, args.gowalla)
    yield partial(bench.methods, "netflix", OTHERS)
    if args.jester:
        bench.data["jester"] = load("jester", args.jester)
        yield partial(bench.methods, "jester", HEADLINE)
        yield partial(bench.baselines, "jester")
    yield from (bench.runs, bench.lookups)
    yield from (partial(bench.on_the_cpu, data) for data in bench.data if data != "pairs")
    yield from (partial(bench.tune, k) for k in bench.some(128, 64, 32))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jester", type=Path, help="a folder with train.parquet and test.parquet")
    parser.add_argument("--gowalla", type=Path, help="likewise, for the ranking study")
    parser.add_argument("--mascot", type=Path, help="the published MASCOT's quantized_mf")
    parser.add_argument("--cumf", type=Path, help="the published cumf_sgd")
    parser.add_argument("--minutes", type=float, default=7, help="stop after this, at the latest")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--out", type=Path, metavar="FOLDER", help="write here, not in the tree")
    where.add_argument(
        "--tiny", type=Path, metavar="FOLDER", help="only check the logic, and write here"
    )
    args = parser.parse_args(arguments)
    if not args.minutes > 0:
        parser.error("--minutes must be above 0")
    out, failures = args.tiny or args.out, 0
    try:
        with deadline(args.minutes):
            table = out / LAUNCH_TABLE.name if out else LAUNCH_TABLE
            for study in studies(Bench(bool(args.tiny), out or RESULTS, table), args):
                try:
                    study()
                except Exception:  # which should not cost the later studies their turn on the GPU
                    traceback.print_exc()
                    failures += 1
    except UserError as error:
        parser.exit(1, f"Error: {error}\n")
    if failures:
        parser.exit(1, f"{failures} of the studies failed; see above.\n")


if __name__ == "__main__":
    main()
