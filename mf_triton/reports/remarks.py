"""What a ranking of runs would hide: leaks, their baselines, and methods that never acted."""

from collections import defaultdict
from statistics import mean

from mf_triton.model.quality import strongest_baseline
from mf_triton.reports.differences import ranked
from mf_triton.reports.finding import Metrics
from mf_triton.reports.grouping import Groups, Score, is_tuned, swept_numbers
from mf_triton.reports.verdict import listed
from mf_triton.training.methods.definitions import DEFINITIONS


def remarks(groups: Groups, score: Score) -> list[str]:
    """Return the sentences that a reader of the verdict needs beside it."""
    if is_tuned(groups):
        best = ranked(groups, score)[0]
        return _caveats({best: groups[best]}) + _on_baselines({best: groups[best]}, score)
    found = _caveats(groups) + _on_baselines(groups, score)
    idle = defaultdict[str, list[str]](list)
    for label, runs in groups.items():
        if len(words := {_idleness(run) for run in runs}) == 1:
            idle[words.pop()].append(label)
    found += [f"{listed(labels)} {words}." for words, labels in idle.items() if words]
    if guarded := [x for x, runs in groups.items() if any(run.get("trust", 1) < 1 for run in runs)]:
        found.append(
            f"The safeguard blended {listed(guarded)} with a simpler model, so the closing scores "
            "there are not those of the last epoch. train.safeguard=false turns it off."
        )
    if score.part == "test" and (keys := swept_numbers(groups)):
        found.append(
            f"A value of {keys[0]} that is chosen by the test set flatters it. To choose by "
            "validation, add dataset.valid_fraction=0.1."
        )
    return found


def _caveats(groups: Groups) -> list[str]:
    """Repeat the warnings that make some groups' scores unfair, from one run of each."""
    warned = defaultdict[str, list[str]](list)
    for label, runs in groups.items():
        for text in next((run["caveats"] for run in runs if run.get("caveats")), ()):
            warned[text].append(label)
    return [f"Beware of {listed(labels)}: {text}" for text, labels in warned.items()]


def baseline_of(runs: list[Metrics], score: Score) -> tuple[str, float] | None:
    """Return the name and the mean score of the runs' strongest baseline, if they have one."""
    if score.metric == "rmse":
        values = [x for run in runs if (x := run.get("baseline_rmse")) is not None]
        return ("predicting the mean", mean(values)) if values and score.part == "test" else None
    means = {
        key: mean(run[key] for run in runs)
        for key in runs[0]
        if key.endswith("_ndcg") and all(run.get(key) is not None for run in runs)
    }
    found = strongest_baseline(means, score.part)
    return found and (found[0], means[found[1] + "ndcg"])


def _on_baselines(groups: Groups, score: Score) -> list[str]:
    """Name the strongest baseline, on the test set if there is one, and who does not beat it."""
    everyone, test = [run for runs in groups.values() for run in runs], score._replace(part="test")
    score = test if all(run.get(test.key) is not None for run in everyone) else score
    if not (baseline := baseline_of(everyone, score)):
        return []
    worse = [
        label
        for label, runs in groups.items()
        if score.sign * (mean(map(score.final, runs)) - (baseline_of(runs, score) or baseline)[1])
        >= 0
    ]
    which = "baseline" if score.metric == "rmse" else "strongest baseline"  # Ratings have only one.
    words = f"The {which} is {baseline[0]}, with {score.name} {baseline[1]:.4f}."
    return [words + (f" It is not beaten by {listed(worse)}." if worse else "")]


def _idleness(run: Metrics) -> str:
    """Say how a run's method never changed precision, or return "" if it did or has no such aim."""
    if bits := {record["muppet/bits"] for record in run["epochs"] if "muppet/bits" in record}:
        return "" if len(bits) > 1 else f"never widened the arithmetic from {min(bits)} bits"
    has_widened = run["fp32_share"] > 0 or 0 < run.get("int8_share", 0) < 1
    if has_widened or not DEFINITIONS[run["method"]].policy.promotes:
        return ""
    return "never promoted a row, and so trained as mem_quant does"
