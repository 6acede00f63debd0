"""Comparing runs: finding them, putting repeats together, and writing the page."""

import json
import re
import statistics
from collections.abc import Callable
from dataclasses import asdict
from html import escape
from pathlib import Path
from typing import Any

from mf_triton.errors import UserError
from mf_triton.experiment.charts import bar_chart, heat_map, line_chart
from mf_triton.experiment.run import METRICS_FILE
from mf_triton.experiment.store import OUTPUTS, tracking_uri
from mf_triton.files import write_text
from mf_triton.objective.losses import SquaredLoss
from mf_triton.objective.quality import baseline_key
from mf_triton.settings import Settings, flatten

SWEEP_FILE, FAILURE_FILE, PAGE = "sweep.json", "failure.json", "report.html"
REPEATS = ("seed", "dataset.seed", "dataset.fold")  # Runs that differ only in these are averaged.
_INCIDENTAL = ("save_held_out", "tracking.", "checkpoint.", "resume", "dataset.cache_", *REPEATS)
MOST_HEAT_MAPS = 6
STYLE = """body{font:15px sans-serif;color:#222;margin:2em auto;max-width:70em;padding:0 1em}
svg{max-width:100%;height:auto;display:block;margin:1.5em 0}table{border-collapse:collapse}
td,th{padding:.3em .8em;border-bottom:1px solid #ddd;text-align:right}
td:first-child,th:first-child{text-align:left}"""

Metrics = dict[str, Any]
Groups = dict[str, list[Metrics]]
COLUMNS: dict[str, tuple[Callable[[Metrics], float | None], int]] = {
    "test RMSE": (lambda run: run.get("test_rmse"), 4),
    "validation RMSE": (lambda run: run.get("valid_rmse"), 4),
    "test recall": (lambda run: run.get("test_recall"), 4),
    "test NDCG": (lambda run: run.get("test_ndcg"), 4),
    "most popular, recall": (lambda run: run.get("baseline_recall"), 4),
    "most popular, NDCG": (lambda run: run.get("baseline_ndcg"), 4),
    "validation recall": (lambda run: run.get("valid_recall"), 4),
    "validation NDCG": (lambda run: run.get("valid_ndcg"), 4),
    "million updates/s": (lambda run: run["updates_per_second"] / 1e6, 1),
    "factor MB": (lambda run: run["factor_bytes"] / 1e6, 2),
    "% of rows in fp32": (lambda run: run["fp32_share"] * 100, 0),
    "seconds": (lambda run: run["seconds"]["total"], 1),
}


def write_report(chosen: list[str], output: Path | None) -> Path:
    """A page on some folders or MLflow runs; by default, on the latest sweep or run."""
    folders = [_folder(name) for name in chosen] or [_latest()]
    runs, failures = _read(folders, METRICS_FILE), _read(folders, FAILURE_FILE)
    if not runs:
        raise UserError(f"There is no finished run in {', '.join(map(str, folders))}.")
    output = output or folders[0] / PAGE
    write_text(output, page(group_runs(runs), failures))
    return output


def write_sweep_report(folder: Path) -> tuple[list[Path], list[Metrics]]:
    """The page, table and chart of a sweep, if any job finished; and its failures."""
    groups, failures = group_runs(_read([folder], METRICS_FILE)), _read([folder], FAILURE_FILE)
    if not groups:
        return [], failures
    header, *rows = table(groups)
    documents = {
        PAGE: page(groups, failures),
        "children.json": json.dumps({"columns": header, "data": rows}, indent=1),
        **{f"{name}.svg": learning_curves(alike) for name, alike in _by_metric(groups).items()},
    }
    for name, text in documents.items():
        write_text(folder / name, text)
    return [folder / name for name in documents], failures


def _folder(name: str) -> Path:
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
    found = [*OUTPUTS.glob(f"*/*/{SWEEP_FILE}"), *OUTPUTS.glob(f"*/*/{METRICS_FILE}")]
    if not found:
        raise UserError(f"There are no runs under {OUTPUTS}. Name a run's or a sweep's folder.")
    return max(found, key=lambda path: path.stat().st_mtime).parent


def _read(folders: list[Path], name: str) -> list[Metrics]:
    found = [
        path
        for folder in folders
        for path in sorted(folder.rglob(name), key=lambda p: (len(str(p)), p))
    ]
    documents = []
    for path in dict.fromkeys(path.resolve() for path in found if "mlartifacts" not in path.parts):
        try:
            documents.append(json.loads(path.read_text(encoding="utf-8")))
            documents[-1]["name"]
            documents[-1].setdefault("metric", SquaredLoss.metric)  # which older files leave out
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged, or is not from mf_triton.") from error
    return documents


def group_runs(runs: list[Metrics]) -> Groups:
    """Runs by what sets them apart, other than their seed or fold."""
    usual = flatten(asdict(Settings()))  # for the settings that an earlier release lacked
    settings = [
        {
            k: v
            for k, v in (usual | flatten(run["settings"])).items()
            if not k.startswith(_INCIDENTAL)
        }
        for run in runs
    ]
    differing = [
        key for key in (settings[0] if runs else ()) if len({s.get(key) for s in settings}) > 1
    ]
    groups: Groups = {}
    for run, values in zip(runs, settings, strict=True):
        varied = {key.removesuffix(".name"): values.get(key) for key in differing}
        label = " ".join(
            str(v) if k in ("method", "precision") else f"{k}={v}" for k, v in varied.items()
        )
        own_name = run["settings"]["tracking"]["run_name"]
        groups.setdefault(" ".join(filter(None, [own_name, label])) or run["method"], []).append(
            run
        )
    return groups


def table(groups: Groups) -> list[list[str]]:
    """A header and a row for each group: the mean and, over repeats, the standard deviation."""
    every = [run for runs in groups.values() for run in runs]
    columns = {
        name: how for name, how in COLUMNS.items() if any(how[0](run) is not None for run in every)
    }
    rows = [["run", "repeats", *columns]]
    for label, runs in groups.items():
        rows.append([label, str(len(runs))])
        for figure, digits in columns.values():
            values = [value for run in runs if (value := figure(run)) is not None]
            spread = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
            rows[-1].append(f"{statistics.mean(values):.{digits}f}{spread}" if values else "")
    return rows


def _by_metric(groups: Groups) -> dict[str, Groups]:
    """Runs that are judged by different metrics cannot share a chart."""
    parted: dict[str, Groups] = {}
    for label, runs in groups.items():
        parted.setdefault(runs[0]["metric"], {})[label] = runs
    return parted


def _judged_on(groups: Groups) -> tuple[str, str, str]:
    """The key, part and name of a metric that every run has in each epoch."""
    every = [run for runs in groups.values() for run in runs]
    name = every[0]["metric"]
    return next(
        (
            (f"{part}_{name}", part, name.upper())
            for part in ("test", "valid", "train")
            if all(run["epochs"][0].get(f"{part}_{name}") is not None for run in every)
        ),
        ("train_loss", "train", "loss"),
    )


def learning_curves(groups: Groups, *, by_seconds: bool = False) -> str:
    (key, part, name), series = _judged_on(groups), {}
    for label, runs in groups.items():
        points, seconds = [], 0.0
        for records in zip(*(run["epochs"] for run in runs), strict=False):
            seconds += statistics.mean(
                r["seconds/update"] + r.get("seconds/exchange", 0) for r in records
            )
            mean = statistics.mean(record[key] for record in records)
            points.append((seconds if by_seconds else records[0]["epoch"], mean))
        series[label] = points
    first = next(iter(groups.values()))[0]["epochs"][0]
    if (popular := first.get(baseline_key(key))) is not None:
        xs = [x for points in series.values() for x, _ in points]
        series["most popular"] = [(min(xs), popular), (max(xs), popular)]
    axis = "seconds of training" if by_seconds else "epochs"
    return line_chart(f"{name} against {axis}", axis, f"{part} {name}", series)


def memory_chart(groups: Groups) -> str:
    (key, part, name), sizes = _judged_on(groups), {}
    for label, runs in groups.items():
        mean = statistics.mean(
            run.get(key) or run["epochs"][run["kept_epoch"] - 1][key] for run in runs
        )
        sizes[label] = [(statistics.mean(run["factor_bytes"] for run in runs) / 1e6, mean)]
    return line_chart(f"Memory against {name}", "factor MB", f"{part} {name}", sizes)


def page(groups: Groups, failures: list[Metrics]) -> str:
    charted, phases = _by_metric(groups).values(), {}
    for label, runs in groups.items():
        spent = {
            phase: statistics.mean(run["seconds"].get(phase, 0) for run in runs)
            for phase in runs[0]["seconds"]
        }
        phases[label] = {phase: seconds for phase, seconds in spent.items() if phase != "total"}
    heat_maps = (
        heat_map(runs[0]["epochs"], f"Group errors and promotions: {label}")
        for label, runs in groups.items()
    )
    header, *rows = table(groups)
    contexts = {
        f"{run['settings']['dataset']['path'] or run['settings']['dataset']['name']} "
        f"on {run['device']['name']}"
        for runs in groups.values()
        for run in runs
    }
    body = [
        f"<h1>mf_triton report</h1><p>{escape('; '.join(sorted(contexts)))}.</p>",
        f"<table>{_row('th', header)}{''.join(_row('td', row) for row in rows)}</table>",
        "<p>Repeats differ only in seed or fold; ± is their standard deviation.</p>",
        *(f"<p><b>Failed:</b> {escape(f['name'])}. {escape(f['reason'])}</p>" for f in failures),
        *(learning_curves(alike, by_seconds=timed) for alike in charted for timed in (False, True)),
        bar_chart("Time by phase", "seconds", phases),
        *map(memory_chart, charted),
        *list(filter(None, heat_maps))[:MOST_HEAT_MAPS],
    ]
    head = f'<meta charset="utf-8"><title>mf_triton report</title><style>{STYLE}</style>'
    return (
        f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n'
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def _row(cell: str, texts: list[str]) -> str:
    return "<tr>" + "".join(f"<{cell}>{escape(text)}</{cell}>" for text in texts) + "</tr>\n"
