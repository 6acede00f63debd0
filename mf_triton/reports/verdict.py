"""Who wins, by how much, and whether the repeats are enough to tell."""

from statistics import mean

from mf_triton.machine import in_units
from mf_triton.reports.differences import Gap, gap_between, ranked
from mf_triton.reports.finding import Metrics
from mf_triton.reports.grouping import Groups, Score, is_tuned
from mf_triton.runs import short_name, training_seconds

TIED = 0.00005  # A smaller gap does not show in a report's four decimals.
MOST_NAMED = 3


def verdict(groups: Groups, score: Score) -> list[str]:
    """Return a sentence on who is best, and then one on each of the other groups."""
    best, *others = ranked(groups, score)
    value = mean(map(score.final, groups[best]))
    result = f"{score.name} {value:.4f}{_on_the_test(groups[best], score)} ({_cost(groups[best])})"
    if is_tuned(groups):
        return [_tuned(groups[best][0], best, value, result, len(groups))]
    if not others:
        return [f"{best} has {result}."]
    gaps = {label: gap_between(groups[label], groups[best], score) for label in others}
    tied = [label for label, gap in gaps.items() if _is_tied(gap)]
    unsure = [x for x, gap in gaps.items() if x not in tied and not _is_decided(gap, score)]
    if tied:
        opening = f"{listed([best, *tied])} tie. {best} has {result}."
    else:
        opening = f"{best} {'is ahead' if unsure else 'wins'}, with {result}."
    if unsure:
        more = "seed=0,1,2" if max(map(len, groups.values())) == 1 else "more seeds"
        opening += f" Against {listed(unsure)} that is undecided, and {more} would tell."
    lines = (f"{x} {_judged(gaps[x], score, value)} ({_cost(groups[x])})." for x in others)
    return [opening, *lines]


def _tuned(run: Metrics, label: str, value: float, result: str, trials: int) -> str:
    """Name a tuning's winner, which a stored study may have found in an earlier sweep."""
    winner = run["sweep"].get("winner")
    if winner and winner["metric"] != value:
        return (
            f"{short_name(winner['settings'])} wins, from an earlier sweep of this study, with a "
            f"validation metric of {winner['metric']:.4f}. Of these {trials} trials {label} comes "
            f"closest, with {result}."
        )
    return f"{label} wins among {trials} trials, with {result}."


def _is_tied(gap: Gap) -> bool:
    return bool((abs(gap.each) < TIED).all())


def _is_decided(gap: Gap, score: Score) -> bool:
    return gap.margin is not None and score.sign * gap.mean > gap.margin


def _judged(gap: Gap, score: Score, best: float) -> str:
    """Describe a gap to the best score, as the rest of a sentence about the group."""
    if _is_tied(gap):
        return "ties with it"
    behind = score.sign * gap.mean
    words = f"is {abs(behind):.4f} {'behind' if behind >= 0 else 'ahead on the seeds of both'}"
    words += f", or {abs(behind) / best:.2%}" if best else ""
    if gap.margin is None:
        return f"{words}, with too few repeats to measure noise"
    if _is_decided(gap, score):
        return f"{words}, which is more than noise: the 95% interval is ±{gap.margin:.4f}"
    losses = f"it loses in {(score.sign * gap.each > 0).sum()} of {len(gap.each)} repeats"
    return f"{words}, which is undecided: {losses}, and the 95% interval is ±{gap.margin:.4f}"


def _on_the_test(runs: list[Metrics], score: Score) -> str:
    """Return the words for the test score of runs that were chosen by their validation score."""
    test = score._replace(part="test")
    if score.part != "valid" or any(run.get(test.key) is None for run in runs):
        return ""
    return f" and {test.name} {mean(map(test.final, runs)):.4f}"


def _cost(runs: list[Metrics]) -> str:
    """Describe what a group's runs take on average, in bytes and in time."""
    factors = mean(run["factor_bytes"] for run in runs)
    peaks = [peak for run in runs if (peak := gpu_peak(run))]
    on_gpu = f"peak on the GPU {in_units(mean(peaks))}, " if peaks else ""
    seconds = mean(training_seconds(run["seconds"]) for run in runs)
    return f"factors {in_units(factors)}, {on_gpu}{seconds:.2f} s"


def gpu_peak(run: Metrics) -> float | None:
    """Return a run's peak bytes on a GPU, unless it resumed and so had a checkpoint to load."""
    return None if run.get("resumed") else run.get("peak_gpu_bytes")


def listed(labels: list[str]) -> str:
    if len(labels) > MOST_NAMED + 1:
        labels = [*labels[:MOST_NAMED], f"{len(labels) - MOST_NAMED} others"]
    return " and ".join(filter(None, [", ".join(labels[:-1]), labels[-1]]))
