"""The tables of a report: formatted for the page, as plain numbers for CSV, and as LaTeX."""

import re
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mf_triton.reports.differences import Gap, gap_between, ranked, references
from mf_triton.reports.finding import Jobs, Metrics
from mf_triton.reports.grouping import Groups, Score, by_score, method_of, precision_of, settings_of
from mf_triton.reports.verdict import gpu_peak
from mf_triton.runs import training_seconds


class Column(NamedTuple):
    """One metric of a report's tables, and how to format it."""

    key: str  # the name in CSV files, and in metrics.json unless the value is computed
    title: str
    digits: int
    unit: float = 1.0  # Values are divided by this to give the unit that the title names.
    compute: Callable[[Metrics], float | None] | None = None

    def of(self, run: Metrics) -> float | None:
        """Return this column's value for one run, or None if the run lacks it."""
        return self.compute(run) if self.compute else run.get(self.key)

    def over(self, runs: list[Metrics]) -> tuple[float | None, float | None]:
        """Return the mean and standard deviation over the runs; each is None if too few exist."""
        values = [value for run in runs if (value := self.of(run)) is not None]
        mean = statistics.mean(values) if values else None
        return mean, statistics.stdev(values) if len(values) > 1 else None

    def shown(self, runs: list[Metrics], between: str) -> str:
        """Format the mean and any standard deviation, with `between` separating them."""
        return between.join(
            f"{x / self.unit:.{self.digits}f}" for x in self.over(runs) if x is not None
        )


COLUMNS = [
    Column("test_rmse", "test RMSE", 4),
    Column("valid_rmse", "validation RMSE", 4),
    Column("baseline_rmse", "the mean, test RMSE", 4),
    Column("test_recall", "test recall", 4),
    Column("test_ndcg", "test NDCG", 4),
    Column("baseline_recall", "most popular, recall", 4),
    Column("baseline_ndcg", "most popular, NDCG", 4),
    Column("test_later_ndcg", "NDCG with new users and repeats", 4),
    Column("baseline_recent_ndcg", "recently popular, NDCG", 4),
    Column("baseline_favourites_ndcg", "own favourites, NDCG", 4),
    Column("baseline_followed_ndcg", "what most often followed, NDCG", 4),
    Column("test_coverage", "% of items listed", 1, 0.01),
    Column("valid_recall", "validation recall", 4),
    Column("valid_ndcg", "validation NDCG", 4),
    Column(
        "training_seconds",
        "training seconds",
        2,
        compute=lambda run: training_seconds(run["seconds"]),
    ),
    Column("updates_per_second", "million updates/s", 1, 1e6),
    Column("factor_bytes", "factor MB", 2, 1e6),
    Column("fp32_share", "% of rows in fp32", 0, 0.01),
    Column("peak_gpu_bytes", "peak GPU MB", 0, 1e6, gpu_peak),
]
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
}


def _columns(groups: Groups) -> list[Column]:
    """Return the columns for which at least one run has a value."""
    return [
        x for x in COLUMNS if any(x.of(run) is not None for runs in groups.values() for run in runs)
    ]


def _gaps(groups: Groups, against: Sequence[str]) -> dict[str, tuple[str, Gap]]:
    """Return each group's reference and its gap to that, unless it is its own reference."""
    return {
        label: (other, gap_between(groups[label], groups[other], score))
        for score, alike in by_score(groups).items()
        for label, other in references(alike, score, against).items()
        if other != label
    }


def summary(
    groups: Groups, between: str = " ± ", text: Callable[[str], str] = str
) -> list[list[str]]:
    """Return a header and a row of text for each group of runs.

    A cell has the mean and, if there are repeats, `between` and the standard deviation. `text` is
    applied to the labels and titles, to escape them.
    """
    columns = _columns(groups)
    rows = (
        [
            text(label),
            str(len(runs)),
            *(x.shown(runs, between) for x in columns),
            text(precision_of(runs[0])),
        ]
        for label, runs in groups.items()
    )
    return [["run", "repeats", *(text(x.title) for x in columns), "precision"], *rows]


def differences(
    groups: Groups, against: Sequence[str], between: str = " ± ", text: Callable[[str], str] = str
) -> list[list[str]]:
    """Return a header and a row for each group that has a reference, or [] if none has.

    The groups must have one score. The rest is as in `summary`.
    """
    name = Score.of(next(iter(groups.values()))[0]).name
    header = ["run", "against", "repeats", text(f"difference in {name}, with its 95% interval")]
    rows = []
    for label, (other, gap) in _gaps(groups, against).items():
        margin = "" if gap.margin is None else f"{between}{gap.margin:.4f}"
        rows.append([text(label), text(other), str(len(gap.each)), f"{gap.mean:+.4f}{margin}"])
    return [header, *rows] if rows else []


def summary_in_numbers(groups: Groups, against: Sequence[str]) -> list[list[Any]]:
    """Return the summary as unformatted numbers, with an `_sd` column after each mean."""
    columns, gaps, rows = _columns(groups), _gaps(groups, against), []
    for label, runs in groups.items():
        row = [label, len(runs), *(value for x in columns for value in x.over(runs))]
        row += [Score.of(runs[0]).in_words, precision_of(runs[0])]
        other, gap = gaps.get(label, (None, None))
        rows.append([*row, other, gap and gap.mean, gap and gap.margin])
    keys = [x.key + end for x in columns for end in ("", "_sd")]
    last = ["judged_by", "precision", "against", "difference", "difference_margin"]
    return [["run", "repeats", *keys, *last], *rows]


def summary_in_latex(groups: Groups, against: Sequence[str]) -> str:
    """Return a `tabular` of means and one of differences for each score, after its name."""
    style = r" $\pm$ ", _escaped
    return "\n".join(
        f"% {score.in_words}\n{_tabular(table)}"
        for score, alike in by_score(groups).items()
        for table in (summary(alike, *style), differences(alike, against, *style))
        if table
    )


def _escaped(text: str) -> str:
    return re.sub(r"[\[\\~^<>|*&%$#_{}]", lambda x: _LATEX.get(x[0], "\\" + x[0]), text)


def _tabular(table: list[list[str]]) -> str:
    header, *rows = (" & ".join(row) + r" \\" for row in table)
    opening = r"\begin{tabular}{l" + "r" * (len(table[0]) - 1) + "}"
    return "\n".join(
        [opening, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", ""]
    )


def each_job(groups: Groups, jobs: Jobs) -> list[list[Any]]:
    """Return a header and a row for each job, finished or not, with its settings and metrics."""
    columns, every = _columns(groups), [*jobs.finished, *jobs.unfinished]
    keys = list(
        dict.fromkeys(["method", "precision", "seed", *(x for job in every for x in job["varied"])])
    )
    rows = []
    for job in sorted(every, key=lambda job: (len(str(job["folder"])), job["folder"])):
        settings = {}
        if "settings" in job:
            settings = {key.removesuffix(".name"): x for key, x in settings_of(job).items()}
            settings["method"] = job["varied"].get("method", method_of(job))
        settings = {key: value for key, value in settings.items() if value is not None}
        values = (x.of(job) if settings else None for x in columns)
        about = job["folder"].name, job["name"], job.get("status", "finished")
        rows.append([*about, *((job["varied"] | settings).get(key) for key in keys), *values])
    return [["job", "name", "status", *keys, *(x.key for x in columns)], *rows]


def headlines(groups: Groups, jobs: Jobs) -> dict[str, float]:
    """Return the metrics for a sweep's parent run: its counts of jobs, and its winner's means.

    A metric has no winner if the runs measure it in different ways, or on different data.
    """
    found = {"jobs/finished": float(len(jobs.finished)), "jobs/unfinished": len(jobs.unfinished)}
    scores = by_score(groups)
    for score, alike in scores.items():
        best = alike[ranked(alike, score)[0]]
        winner = best[0]["sweep"].get("winner")
        if sum(other.metric == score.metric for other in scores) > 1:
            continue
        if winner and winner["metric"] != score.final(best[0]):  # an earlier sweep's trial
            found[f"best/{score.key}"] = winner["metric"]
            continue
        for column in _columns({"": best}):
            if column.key.startswith(("test_", "valid_")):
                found[f"best/{column.key}"] = column.over(best)[0] or 0.0
    return found
