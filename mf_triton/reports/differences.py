"""How far one group of runs is from another, and which run the others are compared with."""

from collections.abc import Sequence
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from mf_triton.errors import UserError
from mf_triton.reports.finding import Metrics
from mf_triton.reports.grouping import Groups, Score, method_of, recipe_of, repeat_of, settings_of
from mf_triton.runs import REPEATS, shortened

USUAL_REFERENCE = ("method=fp32",)


class Gap(NamedTuple):
    """A group's score less another's."""

    each: NDArray[np.float64]  # the difference for each repeat
    margin: float | None  # half of the mean's 95% confidence interval, if both have repeats

    @property
    def mean(self) -> float:
        return float(self.each.mean())


def ranked(groups: Groups, score: Score) -> list[str]:
    """Return the groups' labels, from the best to the worst.

    Each goes by its gap to one that has most repeats, so that none gains by lacking a hard seed.
    """
    by_mean = sorted(groups, key=lambda x: score.sign * mean(map(score.final, groups[x])))
    fullest = max((groups[label] for label in by_mean), key=len)
    return sorted(by_mean, key=lambda x: score.sign * gap_between(groups[x], fullest, score).mean)


def gap_between(runs: list[Metrics], others: list[Metrics], score: Score) -> Gap:
    """Return the scores of some runs less those of others.

    If they have seeds and folds in common, only those count, in pairs. That removes the variance
    that is due to the split.
    """
    own, other = ({repeat_of(run): score.final(run) for run in x} for x in (runs, others))
    if shared := sorted(own.keys() & other.keys()):
        samples = [each := np.array([own[repeat] - other[repeat] for repeat in shared])]
    else:
        samples = [np.array([*x.values()]) for x in (own, other)]
        each = samples[0] - samples[1].mean()
    if (fewest := min(map(len, samples))) < 2:
        return Gap(each, None)
    error = sum(x.var(ddof=1) / len(x) for x in samples) ** 0.5
    return Gap(each, float(stats.t.ppf(0.975, fewest - 1) * error))


def references(groups: Groups, score: Score, against: Sequence[str] = ()) -> dict[str, str]:
    """Return the label of the group that each group is compared with.

    That is one that fits `against`, or else fp32, or else the best. Of several that fit, it is the
    best of those that share most settings with the group.
    """
    order = ranked(groups, score)
    for wanted in filter(None, (against, USUAL_REFERENCE)):
        if fitting := [label for label in order if _fits(label, groups[label][0], wanted)]:
            parts = {label: runs[0]["parts"].items() for label, runs in groups.items()}
            return {
                x: max(fitting, key=lambda y: (x == y, len(parts[x] & parts[y]))) for x in groups
            }
    return dict.fromkeys(groups, order[0])


def check_against(groups: Groups, against: Sequence[str]) -> None:
    if repeats := [x for x in against if x.partition("=")[0] in REPEATS]:
        raise UserError(
            f"Runs are paired by seed and fold, so {repeats[0]} cannot be the reference. Name a "
            "method or another setting."
        )
    if not any(_fits(label, runs[0], against) for label, runs in groups.items()):
        raise UserError(
            f"No run fits --against {' '.join(against)}. Give KEY=VALUE, or one of these labels: "
            f"{'; '.join(groups)}."
        )


def _fits(label: str, run: Metrics, wanted: Sequence[str]) -> bool:
    """Return whether a run has each of these labels or KEY=VALUE settings."""
    own: dict[str, Any] = {key.removesuffix(".name"): x for key, x in settings_of(run).items()}
    own |= {
        "method": method_of(run),
        "train": recipe_of(run),
        "distributed": own["distributed.mode"],
    }
    own |= run["parts"]
    return all(text == label or _has(own, *text.partition("=")[::2]) for text in wanted)


def _has(settings: dict[str, Any], key: str, text: str) -> bool:
    value = settings.get(key.removesuffix(".name"), ...)
    if isinstance(value, int | float) and not isinstance(value, bool):
        try:
            return float(text) in (value, float(shortened(value)))
        except ValueError:
            return False
    return text.lower() == str("null" if value is None else value).lower()
