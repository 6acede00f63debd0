"""Writing a report that compares runs: an HTML page, and its figures and tables as files."""

import re
from collections.abc import Sequence
from datetime import datetime
from html import escape
from pathlib import Path
from typing import Any

from mf_triton.errors import UserError
from mf_triton.files import replacing, write_csv, write_text
from mf_triton.reports import comparison, tables
from mf_triton.reports.differences import check_against, ranked
from mf_triton.reports.figures import as_pdf, as_svg
from mf_triton.reports.files import (
    PAGE,
    TABLES,
    TITLE,
    earlier_report,
    refuse_other_files,
)
from mf_triton.reports.finding import SWEEP_FILE, Jobs, read_jobs, read_json
from mf_triton.reports.grouping import (
    Groups,
    Score,
    by_score,
    group_runs,
    is_tuned,
    recipe_of,
    settings_of,
)
from mf_triton.reports.remarks import remarks
from mf_triton.reports.verdict import verdict
from mf_triton.runs import METRICS_FILE
from mf_triton.tracking.store import OUTPUTS, tracking_uri

STYLE = """:root{color-scheme:light dark}
body{font:15px sans-serif;color:#222;background:#fff;margin:2em auto;max-width:70em;padding:0 1em}
@media(prefers-color-scheme:dark){body{color:#ddd;background:#181a1d}}
svg{width:32em;max-width:100%;height:auto;margin:1em;vertical-align:top;border-radius:4px}
h2{font-size:1.2em;margin-top:1.5em}
table{border-collapse:collapse;display:block;overflow-x:auto;margin:1em 0}
td,th{padding:.3em .8em;border-bottom:1px solid #8885;text-align:right}
td{white-space:nowrap}
td:first-child,th:first-child{text-align:left}"""
NOTES = (
    "Repeats differ only in seed or fold. Differences are paired by those, and come with their 95% "
    "confidence intervals. Elsewhere, ±, bands and bars are the repeats' standard deviation. "
    "Training seconds leave out loading, compiling and evaluation. In a mean curve, a repeat that "
    "stopped early keeps its last value."
)
UNLIKE = "These runs are judged by unlike scores, so each kind is ranked on its own."
RERUNS = "A seed counts once, so the earlier runs of a seed that was run again are left out: {}."


def write_report(chosen: list[str], output: Path | None, against: Sequence[str] = ()) -> Path:
    """Write a report on the chosen folders or MLflow run ids, and return its page's path.

    If none is chosen, the report is on the latest sweep or run. `against` has the settings, as
    KEY=VALUE, of the run from which differences are taken.
    """
    folders = [_folder(name) for name in chosen] or [_latest()]
    if not (jobs := read_jobs(folders)).finished:
        where = ", ".join(map(str, folders))
        raise UserError(f"There is no finished run in {where}. Reports leave out updates.")
    check_against(group_runs(jobs.finished), against)
    if output is None:
        # A report on several folders goes in a new one, so that each keeps its own report.
        new = OUTPUTS / datetime.now().strftime("%Y-%m-%d/%H-%M-%S-%f-report")
        folder = new if folders[1:] else folders[0]
        refuse_other_files(folder)
        return write_files(jobs, folder / PAGE, folder, against)[0]
    folder = output.with_name(f"{output.stem}-files")
    refuse_other_files(folder, output)
    return write_files(jobs, output, folder, against)[0]


def write_files(jobs: Jobs, page: Path, folder: Path, against: Sequence[str] = ()) -> list[Path]:
    """Write the page, and its figures and tables in `folder`, replacing any earlier report.

    Returns the paths of all the files, the page first. It is also written first, since only the
    page shows that the others are a report's, should the writing be stopped.
    """
    groups, files, svgs, pdfs = group_runs(jobs.finished), [page], {}, {}
    for name, figure in comparison.draw(groups, against):
        svgs[name], pdfs[name] = as_svg(figure), as_pdf(figure)
    text = _page(groups, jobs, [*svgs.values()], against)
    for stale in earlier_report(page, folder):
        stale.unlink()
    write_text(page, text)
    for name in svgs:
        files += [folder / f"{name}.svg", folder / f"{name}.pdf"]
        write_text(files[-2], svgs[name])
        with replacing(files[-1]) as temporary:
            temporary.write_bytes(pdfs[name])
    files += [folder / name for name in TABLES]
    write_csv(files[-3], tables.each_job(groups, jobs))
    write_csv(files[-2], tables.summary_in_numbers(groups, against))
    write_text(files[-1], tables.summary_in_latex(groups, against))
    return files


def _folder(name: str) -> Path:
    """Return the folder that `name` refers to, either as a path or as an MLflow run id."""
    if Path(name).is_dir():
        return Path(name)
    if not re.fullmatch("[0-9a-f]{32}", name):
        raise UserError(f"{name} is neither a folder nor an MLflow run id.")
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    try:
        return Path(MlflowClient(tracking_uri()).get_run(name).data.tags["folder"])
    except (MlflowException, KeyError) as error:
        raise UserError(f"Cannot find the folder of the MLflow run {name}: {error}") from error


def _latest() -> Path:
    """Return the folder of the most recent sweep or run under `outputs/`."""
    found = [*OUTPUTS.glob(f"*/*/{SWEEP_FILE}"), *OUTPUTS.glob(f"*/*/{METRICS_FILE}")]
    found = [path for path in found if "update" not in read_json(path)]
    if not found:
        raise UserError(f"There are no runs under {OUTPUTS}. Name a run's or a sweep's folder.")
    return max(found, key=lambda path: path.stat().st_mtime).parent


def _page(groups: Groups, jobs: Jobs, figures: list[str], against: Sequence[str]) -> str:
    """Return the report's HTML, with the SVG `figures` embedded in it."""
    scores, reruns = by_score(groups), len(jobs.finished) - sum(map(len, groups.values()))
    body = [
        "<h1>mf_triton report</h1>",
        *[f"<p>{UNLIKE}</p>"] * (len(scores) > 1),
        *(_section(alike, score, against) for score, alike in scores.items()),
        *[f"<p>{RERUNS.format(reruns)}</p>"] * bool(reruns),
        f"<p>{NOTES}</p>",
        *(
            f"<p><b>{escape(label)}:</b> {escape(runs[0]['weights_in_words'])}</p>"
            for label, runs in groups.items()
            if "weights_in_words" in runs[0] and not is_tuned(groups)
        ),
        *(
            f"<p><b>{x['status'].capitalize()}:</b> {escape(x['name'])}. {escape(x['reason'])}</p>"
            for x in jobs.unfinished
        ),
        *figures,
    ]
    every = sum(map(len, comparison.with_checks(groups).values()))
    if (shown := sum(">Groups: " in figure for figure in figures)) < every:
        body.append(
            f"<p>Heat maps are shown for {shown} of {every} runs, each the first of its repeats. "
            "Every run has its own, as groups.svg in its folder.</p>"
        )
    head = f'<meta charset="utf-8">{TITLE}<style>{STYLE}</style>'
    return (
        f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n'
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def _section(groups: Groups, score: Score, against: Sequence[str]) -> str:
    """Return the HTML of the runs that one score judges: the verdict, their setting and tables."""
    opening, *others = map(escape, verdict(groups, score))
    differences = []
    if is_tuned(groups):
        groups = {label: groups[label] for label in ranked(groups, score)}
    if against or not is_tuned(groups):
        differences = tables.differences(groups, against)
    return (
        f"<h2>By {escape(score.in_words)}</h2><p><b>{opening}</b></p>"
        + "".join(f"<p>{escape(text)}</p>" for text in remarks(groups, score))
        + f"<ul>{''.join(f'<li>{text}</li>' for text in others)}</ul>" * bool(others)
        + f"<p>{escape(_context(groups))}</p>"
        + "".join(_table(table) for table in (tables.summary(groups), differences) if table)
    )


def _table(table: list[list[str]]) -> str:
    header, *rows = table
    return f"<table>{_row('th', header)}{''.join(_row('td', row) for row in rows)}</table>"


def _context(groups: Groups) -> str:
    """Return a sentence on what the runs trained on, how, and where."""
    facts: dict[str, dict[Any, None]] = {}
    for run in (run for runs in groups.values() for run in runs):
        own = settings_of(run)
        split = "kfold" if own["dataset.fold"] is not None else own["dataset.split"]
        of_run = {
            "Data": own["dataset.path"] or own["dataset.name"],
            "Test": own["dataset.test_path"] or f"dataset.split={split}",
            "Recipe": recipe_of(run),
            "Model": f"k = {own['train.factors']}",
            "Device": run["device"]["name"],
        }
        for name, value in of_run.items():
            facts.setdefault(name, {})[value] = None
    return " ".join(f"{name}: {', '.join(values)}." for name, values in facts.items())


def _row(cell: str, texts: list[str]) -> str:
    return "<tr>" + "".join(f"<{cell}>{escape(text)}</{cell}>" for text in texts) + "</tr>\n"
