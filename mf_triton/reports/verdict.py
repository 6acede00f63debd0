"""Who wins, by how much, and whether that is noise."""

from statistics import mean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from mf_triton.machine import in_units
from mf_triton.reports.finding import Metrics
from mf_triton.reports.grouping import Groups, Score, repeat_of
from mf_triton.runs import training_seconds

TIED = 0.00005  # A smaller gap does not show in a report's four decimals.


class Gap(NamedTuple):
    """How a group's score differs from the best group's."""

    each: NDArray[np.float64]  # the difference for each repeat
    margin: float | None  # half of the mean's 95% confidence interval, if both have repeats

    @property
    def size(self) -> float:
        return abs(float(self.each.mean()))

    @property
    def is_level(self) -> bool:
        """Return whether the two groups tie, or differ by no more than noise."""
        return self.size < TIED or self.size <= (self.margin or 0)


def ranked(groups: Groups, score: Score) -> list[str]:
    """Return the groups' labels, from the best mean score to the worst."""
    return sorted(groups, key=lambda x: score.sign * mean(map(score.final, groups[x])))


def gap_between(runs: list[Metrics], best_runs: list[Metrics], score: Score) -> Gap:
    """Return the gap from the best group to another.

    If both have the same seeds and folds, their repeats are paired, which removes the variance
    that is due to the split.
    """
    own, best = (
        np.array([score.final(run) for run in sorted(x, key=repeat_of)]) for x in (runs, best_runs)
    )
    is_paired = sorted(map(repeat_of, runs)) == sorted(map(repeat_of, best_runs))
    each = own - (best if is_paired else best.mean())
    samples = [each] if is_paired else [own, best]
    if (fewest := min(map(len, samples))) < 2:
        return Gap(each, None)
    error = sum(x.var(ddof=1) / len(x) for x in samples) ** 0.5
    return Gap(each, float(stats.t.ppf(0.975, fewest - 1) * error))


def verdict(groups: Groups, score: Score) -> list[str]:
    """Return a sentence on who is best, and then one on each of the other groups."""
    best, *others = ranked(groups, score)
    value = mean(map(score.final, groups[best]))
    result = f"{score.name} {value:.4f} ({_cost(groups[best])})"
    if not others:
        return [f"{best} has {result}."]
    gaps = {label: gap_between(groups[label], groups[best], score) for label in others}
    level = [label for label, gap in gaps.items() if gap.is_level]
    if level:
        opening = f"There is no clear winner among {_listed([best, *level])}. {best} has {result}."
    elif any(gap.margin is None for gap in gaps.values()):
        opening = f"{best} is ahead, with {result}. That may be noise: to tell, add seed=0,1,2."
    else:
        opening = f"{best} wins, with {result}."
    return [opening, *(f"{x} {_judged(gaps[x], value)} ({_cost(groups[x])})." for x in others)]


def _judged(gap: Gap, best: float) -> str:
    """Describe a gap to the best score, as the rest of a sentence about the group."""
    if gap.size < TIED:
        return "ties with it"
    behind = f"is {gap.size:.4f} behind" + (f", or {gap.size / best:.2%}" if best else "")
    if gap.margin is None:
        return f"{behind}, with too few repeats to measure noise"
    noise = "within noise" if gap.is_level else "more than noise"
    return f"{behind}, which is {noise}: the 95% interval is ±{gap.margin:.4f}"


def _cost(runs: list[Metrics]) -> str:
    """Describe what a group's runs take on average, in bytes and in time."""
    factors, peak = (mean(run[x] for run in runs) for x in ("factor_bytes", "peak_memory_bytes"))
    seconds = mean(training_seconds(run["seconds"]) for run in runs)
    return f"factors {in_units(factors)}, peak {in_units(peak)}, {seconds:.2f} s"


def _listed(labels: list[str]) -> str:
    return f"{', '.join(labels[:-1])} and {labels[-1]}"
