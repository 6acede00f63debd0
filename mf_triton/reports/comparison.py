"""The figures that compare groups of runs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from statistics import mean
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from mf_triton.reports import figures
from mf_triton.reports.differences import USUAL_REFERENCE, gap_between, ranked, references
from mf_triton.reports.figures import Series
from mf_triton.reports.finding import Metrics
from mf_triton.reports.grouping import Groups, Score, by_score, is_tuned, method_of, repeat_of
from mf_triton.reports.remarks import baseline_of
from mf_triton.reports.settings_plots import draw_settings
from mf_triton.runs import NOT_TRAINING, training_seconds

MOST_HEAT_MAPS = 6
PREPARATION = ("histogram", "grouping", "renumbering", "setup")


def draw(groups: Groups, against: Sequence[str] = ()) -> Iterator[tuple[str, Figure]]:
    """Yield each figure of a report, with its file name less the extension.

    Runs that are judged by different scores get separate accuracy figures.
    """
    counts = Counter[str]()
    for score, alike in by_score(groups).items():
        counts[score.metric] += 1
        name = score.metric + (f"-{counts[score.metric]}" if counts[score.metric] > 1 else "")
        drawn = chain(
            draw_settings(alike, score), () if is_tuned(alike) else _accuracy(alike, score, against)
        )
        yield from ((name + ending, figure) for ending, figure in drawn)
    if is_tuned(groups):  # A figure for each trial could not be read, so only the winner has them.
        groups = {
            x: alike[x]
            for score, alike in by_score(groups).items()
            for x in ranked(alike, score)[:1]
        }
    trained = {label: _phases(runs) for label, runs in groups.items()}
    only = {
        label: {x: s for x, s in spent.items() if x not in (*NOT_TRAINING, "other")}
        for label, spent in trained.items()
    }
    yield "training-time", figures.bars("Training time by phase", "seconds", only)
    yield "whole-time", figures.bars("Whole time by phase", "seconds", trained)
    for n, (label, runs) in enumerate(list(with_checks(groups).items())[:MOST_HEAT_MAPS]):
        yield (
            f"groups-{n}",
            figures.heat_map(runs[0]["epochs"], f"Groups: {label}{_repeat(runs[0])}"),
        )


def _repeat(run: Metrics) -> str:
    seed, _, fold = repeat_of(run)
    return f", seed {seed}" + f", fold {fold}" * (fold >= 0)


def with_checks(groups: Groups) -> Groups:
    """Return the groups of runs that recorded their row groups' precisions, as heat maps need."""
    return {
        label: runs
        for label, runs in groups.items()
        if any("group_bits/user/000" in x for x in runs[0]["epochs"])
    }


def _accuracy(groups: Groups, score: Score, against: Sequence[str]) -> Iterator[tuple[str, Figure]]:
    """Yield the figures of one score, each with the suffix of its file name.

    They plot the score against epochs, time and memory, and each group's gap to its reference.
    """
    key, label, name = score.key, score.name, score.name.partition(" ")[2]
    first = [run["epochs"][0] for runs in groups.values() for run in runs]
    level = None if score.metric == "rmse" else baseline_of(first, score)

    def series(x: Any, y: Any) -> list[Series]:
        """Return a series for each group, given functions that get x and y from a run."""
        return [
            Series(own, method_of(runs[0]), _padded(map(x, runs)), _padded(map(y, runs)))
            for own, runs in groups.items()
        ]

    def curve(run: Metrics) -> list[float]:
        return [record[key] for record in run["epochs"]]

    by_epoch = [x._replace(x=np.arange(x.y.shape[1])[None] + 1) for x in series(curve, curve)]
    yield "", figures.curves(f"{name} against epochs", "epochs", label, by_epoch, level, score.sign)
    timed = f"{name} against training time", "training seconds", label, series(_clock, curve)
    yield "-seconds", figures.curves(*timed, level, score.sign)
    sizes = series(lambda run: run["factor_bytes"] / 1e6, score.final)
    yield "-memory", figures.scatter(f"{name} against memory", "factor MB", label, sizes)
    if len(groups) > 1:
        others = references(groups, score, against)
        gaps = [
            Series(own, method_of(runs[0]), *gap_between(runs, groups[others[own]], score))
            for own, runs in groups.items()
        ]
        is_repeated = any(gap.y is not None for gap in gaps)
        spread = "with its 95% interval" if is_repeated else "from one run each"
        title = f"Differences from {next(iter(others.values()))}"
        if len({*others.values()}) > 1:
            title = f"Differences from the like run of {' '.join(against or USUAL_REFERENCE)}"
        yield "-differences", figures.differences(title, f"difference in {label},\n{spread}", gaps)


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
