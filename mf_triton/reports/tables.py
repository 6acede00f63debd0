"""The tables of a report: formatted for the page, as plain numbers for CSV, and as LaTeX."""

import re
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

from mf_triton.reports.finding import Jobs, Metrics
from mf_triton.reports.grouping import Groups, Score, by_score
from mf_triton.runs import training_seconds
from mf_triton.settings import flatten


class Column(NamedTuple):
    """One metric of a report's tables, and how to format it."""

    key: str  # the name in CSV files, and in metrics.json unless the value is computed
    title: str
    digits: int
    unit: float = 1.0  # Values are divided by this to give the unit that the title names.
    compute: Callable[[Metrics], float] | None = None

    def of(self, run: Metrics) -> float | None:
        """Return this column's value for one run, or None if the run lacks it."""
        return self.compute(run) if self.compute else run.get(self.key)

    def over(self, runs: list[Metrics]) -> tuple[float | None, float | None]:
        """Return the mean and standard deviation over the runs; each is None if too few exist."""
        values = [value for run in runs if (value := self.of(run)) is not None]
        return statistics.mean(values) if values else None, statistics.stdev(values) if values[
            1:
        ] else None

    def shown(self, runs: list[Metrics], between: str) -> str:
        """Format the mean and any standard deviation, with `between` separating them."""
        return between.join(
            f"{x / self.unit:.{self.digits}f}" for x in self.over(runs) if x is not None
        )


COLUMNS = [
    Column("test_rmse", "test RMSE", 4),
    Column("valid_rmse", "validation RMSE", 4),
    Column("test_recall", "test recall", 4),
    Column("test_ndcg", "test NDCG", 4),
    Column("baseline_recall", "most popular, recall", 4),
    Column("baseline_ndcg", "most popular, NDCG", 4),
    Column("test_later_ndcg", "NDCG with new users and repeats", 4),
    Column("baseline_recent_ndcg", "recently popular, NDCG", 4),
    Column("baseline_favourites_ndcg", "own favourites, NDCG", 4),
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
    Column("peak_memory_bytes", "peak MB", 0, 1e6),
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


def summary(
    groups: Groups, between: str = " ± ", text: Callable[[str], str] = str
) -> list[list[str]]:
    """Return a header and a row of text for each group of runs.

    A cell has the mean and, if there are repeats, `between` and the standard deviation. `text` is
    applied to the labels and titles, to escape them.
    """
    columns = _columns(groups)
    rows = (
        [text(label), str(len(runs)), *(x.shown(runs, between) for x in columns)]
        for label, runs in groups.items()
    )
    return [["run", "repeats", *(text(x.title) for x in columns)], *rows]


def summary_in_numbers(groups: Groups) -> list[list[Any]]:
    """Return the summary as unformatted numbers, with an `_sd` column after each mean."""
    columns = _columns(groups)
    rows = (
        [label, len(runs), *(v for x in columns for v in x.over(runs)), Score.of(runs[0]).in_words]
        for label, runs in groups.items()
    )
    keys = (x.key + end for x in columns for end in ("", "_sd"))
    return [["run", "repeats", *keys, "judged_by"], *rows]


def summary_in_latex(groups: Groups) -> str:
    """Return a `tabular` for each score, after a comment that names the score."""
    return "\n".join(f"% {x.in_words}\n{_tabular(alike)}" for x, alike in by_score(groups).items())


def _tabular(groups: Groups) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\[\\~^<>|*&%$#_{}]", lambda x: _LATEX.get(x[0], "\\" + x[0]), text)

    header, *rows = (" & ".join(row) + r" \\" for row in summary(groups, r" $\pm$ ", escaped))
    opening = r"\begin{tabular}{l" + "r" * (1 + len(_columns(groups))) + "}"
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
        settings = {
            key.removesuffix(".name"): x for key, x in flatten(job.get("settings", {})).items()
        }
        values = (x.of(job) if settings else None for x in columns)
        about = job["folder"].name, job["name"], job.get("status", "finished")
        rows.append([*about, *((job["varied"] | settings).get(key) for key in keys), *values])
    return [["job", "name", "status", *keys, *(x.key for x in columns)], *rows]


def headlines(groups: Groups, jobs: Jobs) -> dict[str, float]:
    """Return the metrics for a sweep's parent run: its counts of jobs, and the best group means.

    A metric has no best if the runs measure it in different ways, or on different data.
    """
    found = {"jobs/finished": float(len(jobs.finished)), "jobs/unfinished": len(jobs.unfinished)}
    for column in _columns(groups):
        if column.key.startswith(("test_", "valid_")) and column.key != "test_coverage":
            having = [runs for runs in groups.values() if column.over(runs)[0] is not None]
            if len({Score.of(runs[0]) for runs in having}) == 1:
                means = [column.over(runs)[0] or 0.0 for runs in having]
                found[f"best/{column.key}"] = (min if column.key.endswith("rmse") else max)(means)
    return found
