"""The figures that compare groups of runs."""

from collections.abc import Iterator
from statistics import mean
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from mf_triton.reports import figures
from mf_triton.reports.figures import Series
from mf_triton.reports.finding import REPEATS, Groups, Metrics
from mf_triton.runs import NOT_TRAINING, training_seconds
from mf_triton.scoring.quality import baseline_key
from mf_triton.settings import flatten

MOST_HEAT_MAPS = 6
PREPARATION = ("histogram", "grouping", "renumbering", "setup")


def draw(groups: Groups) -> Iterator[tuple[str, Figure]]:
    """Yield each figure of a report, with its file name less the extension.

    Runs that are judged by different metrics get separate accuracy figures.
    """
    for metric in dict.fromkeys(runs[0]["metric"] for runs in groups.values()):
        alike = {label: runs for label, runs in groups.items() if runs[0]["metric"] == metric}
        yield from ((metric + ending, figure) for ending, figure in _accuracy(alike, metric))
    trained = {label: _phases(runs) for label, runs in groups.items()}
    only = {
        label: {x: s for x, s in spent.items() if x not in (*NOT_TRAINING, "other")}
        for label, spent in trained.items()
    }
    yield "training-time", figures.bars("Training time by phase", "seconds", only)
    yield "whole-time", figures.bars("Whole time by phase", "seconds", trained)
    for n, (label, runs) in enumerate(list(with_checks(groups).items())[:MOST_HEAT_MAPS]):
        yield f"groups-{n}", figures.heat_map(runs[0]["epochs"], f"Groups: {label}")


def with_checks(groups: Groups) -> Groups:
    """Return the groups of runs that recorded their row groups' precisions, as heat maps need."""
    return {
        label: runs
        for label, runs in groups.items()
        if any("group_bits/user/000" in x for x in runs[0]["epochs"])
    }


def _accuracy(groups: Groups, metric: str) -> Iterator[tuple[str, Figure]]:
    """Yield the figures of one metric, each with the suffix of its file name.

    They plot the metric against epochs, time and memory, and each group's gap to the best. They use
    the first of the test, validation and training metrics that every run has, or else the training
    loss.
    """
    firsts = [run["epochs"][0] for runs in groups.values() for run in runs]
    keys = (f"{part}_{metric}" for part in ("test", "valid", "train"))
    key = next((key for key in keys if all(x.get(key) is not None for x in firsts)), "train_loss")
    part, _, name = key.partition("_")
    name = name.upper() if name == metric else name
    popular, label = firsts[0].get(baseline_key(key)), f"{part} {name}"
    level = None if popular is None else ("most popular", popular)

    def series(x: Any, y: Any) -> list[Series]:
        """Return a series for each group, given functions that get x and y from a run."""
        return [
            Series(own, runs[0]["method"], _padded(map(x, runs)), _padded(map(y, runs)))
            for own, runs in groups.items()
        ]

    def curve(run: Metrics) -> list[float]:
        return [record[key] for record in run["epochs"]]

    def final(run: Metrics) -> float:
        return run.get(key) or run["epochs"][run["kept_epoch"] - 1][key]

    by_epoch = [x._replace(x=np.arange(x.y.shape[1])[None] + 1) for x in series(curve, curve)]
    yield "", figures.curves(f"{name} against epochs", "epochs", label, by_epoch, level)
    timed = f"{name} against training time", "training seconds", label, series(_clock, curve)
    yield "-seconds", figures.curves(*timed, level)
    sizes = series(lambda run: run["factor_bytes"] / 1e6, final)
    yield "-memory", figures.scatter(f"{name} against memory", "factor MB", label, sizes)
    if len(groups) > 1:
        best = (max if name == "NDCG" else min)(sizes, key=lambda each: each.y.mean())
        gaps = [_gap(each, groups[each.label], best, groups[best.label]) for each in sizes]
        is_repeated = any(gap.y is not None for gap in gaps)
        spread = "with its 95% interval" if is_repeated else "from one run each"
        axis = f"{label} less the best's,\n{spread}"
        yield (
            "-differences",
            figures.differences(f"Best: {best.label}, at {best.y.mean():.4f}", axis, gaps),
        )


def _padded(repeats: Any) -> Any:
    """Stack the repeats' scalars or curves into a (repeats,) or (repeats, epochs) array.

    The curve of a repeat that stopped early is padded with its last value.
    """
    rows = list(map(np.asarray, repeats))
    if not rows[0].ndim:
        return np.array(rows)
    return np.array([np.pad(row, (0, max(map(len, rows)) - len(row)), "edge") for row in rows])


def _clock(run: Metrics) -> Any:
    """Return the cumulative training seconds, preparation included, as an (epochs,) array."""
    spent = [
        training_seconds(
            {
                key[8:]: x
                for key, x in record.items()
                if key.startswith("seconds/") and key != "seconds/elapsed"
            }
        )
        for record in run["epochs"]
    ]
    return training_seconds(run["seconds"]) - sum(spent) + np.cumsum(spent)


def _gap(own: Series, runs: list[Metrics], best: Series, best_runs: list[Metrics]) -> Series:
    """Return a series of the differences between a group's final metric and the best group's.

    Its x has the difference for each repeat. Its y is the half-width of the mean's 95% confidence
    interval, or None if either group has a single run. If both groups have the same seeds and
    folds, their repeats are paired, which removes the variance due to the split.
    """
    seeds = [
        [str([flatten(run["settings"]).get(x) for x in REPEATS]) for run in each]
        for each in (runs, best_runs)
    ]
    if sorted(seeds[0]) == sorted(seeds[1]):
        gaps = own.y[np.argsort(seeds[0])] - best.y[np.argsort(seeds[1])]
        samples = [gaps]
    else:
        gaps, samples = own.y - best.y.mean(), [own.y, best.y]
    if (fewest := min(map(len, samples))) < 2:
        return own._replace(x=gaps, y=None)
    error = sum(x.var(ddof=1) / len(x) for x in samples) ** 0.5
    return own._replace(x=gaps, y=stats.t.ppf(0.975, fewest - 1) * error)


def _phases(runs: list[Metrics]) -> dict[str, float]:
    """Return the runs' mean seconds in each phase, with the rest of the total as "other"."""
    spent = {x: mean(run["seconds"].get(x, 0) for run in runs) for x in runs[0]["seconds"]}
    total, preparation = spent.pop("total"), sum(spent.pop(x) for x in PREPARATION)
    spent = {"preparation": preparation} | dict(
        sorted(spent.items(), key=lambda x: x[0] in NOT_TRAINING)
    )
    return {x: seconds for x, seconds in spent.items() if seconds} | {
        "other": max(0, total - sum(spent.values()))
    }
