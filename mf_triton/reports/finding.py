"""Finding finished, failed and stopped jobs in folders, and grouping the repeats of a run."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from mf_triton.errors import UserError
from mf_triton.objective.losses import SquaredLoss
from mf_triton.runs import METRICS_FILE, PREVIOUS, STAGING, short_name
from mf_triton.settings import Settings, flatten

SWEEP_FILE, JOB_FILE, FAILURE_FILE = "sweep.json", "job.json", "failure.json"
REPEATS = ("seed", "dataset.seed", "dataset.fold")  # Runs that differ only in these are averaged.
_INCIDENTAL = ("save_held_out", "tracking.", "checkpoint.", "resume", "dataset.cache_", *REPEATS)
_BY_METHOD = ("method.interval", "method.threshold", "method.lookup", "method.policy")
NOT_STARTED = "The sweep ended before its turn."

Metrics = dict[str, Any]
Groups = dict[str, list[Metrics]]


class Jobs(NamedTuple):
    finished: list[Metrics]  # each with its `folder`, and the settings that its sweep `varied`
    unfinished: list[Metrics]  # each with its `folder`, `name`, `status` and `reason`


def read_json(path: Path) -> Metrics:
    """Return the JSON object in a file, or {} if there is no such file."""
    try:
        return dict(json.loads(path.read_text(encoding="utf-8"))) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged, or is not from mf_triton.") from error


def read_jobs(folders: list[Path]) -> Jobs:
    """Return the finished and unfinished jobs found in or below the folders.

    In a sweep's folder, only the jobs of the latest sweep that used it count, including those that
    it never started.
    """
    marks = METRICS_FILE, JOB_FILE, FAILURE_FILE, "checkpoint.safetensors"
    jobs = Jobs([], [])
    found: dict[Path, Path] = {}
    for top in folders:
        own = {path.parent for mark in marks for path in top.rglob(mark)}
        found |= {x.resolve(): x for x in sorted(own, key=lambda x: (len(str(x)), x))}
    for whole, folder in found.items():
        job, sweep = read_json(folder / JOB_FILE), read_json(whole.parent / SWEEP_FILE)
        is_superseded = folder.name == PREVIOUS and folder not in folders
        if (
            is_superseded
            or {"mlartifacts", STAGING} & {*whole.parts}
            or (sweep.get("id") != job.get("sweep") and sweep and folder not in folders)
        ):
            continue
        about = {
            "folder": folder,
            "name": job.get("name", folder.name),
            "varied": job.get("varied", {}),
        }
        if job.get("finished", True) and (metrics := read_json(folder / METRICS_FILE)):
            if "settings" not in metrics:
                raise UserError(f"{folder / METRICS_FILE} is damaged, or is not from mf_triton.")
            jobs.finished.append(
                about | {"metric": SquaredLoss.metric} | metrics | (about if job else {})
            )
        elif failure := read_json(folder / FAILURE_FILE):
            jobs.unfinished.append(about | failure | {"status": "failed"})
        else:
            reason = f"It has not finished; resume={folder} continues it."
            jobs.unfinished.append(about | {"status": "stopped", "reason": reason})
    for top in folders:
        started = sum(x["folder"].parent == top for x in (*jobs.finished, *jobs.unfinished))
        for n in range(started, read_json(top / SWEEP_FILE).get("jobs", 0)):
            about = {"folder": top / str(n), "name": f"job {n}", "varied": {}}
            jobs.unfinished.append(about | {"status": "not started", "reason": NOT_STARTED})
    return jobs


def group_runs(runs: list[Metrics]) -> Groups:
    """Group the runs that differ only in seed, fold or incidental settings, such as tracking.

    Each group's key is a label made of the settings that were swept or that differ between groups.
    """
    usual = flatten(asdict(Settings()))  # defaults for settings that older runs lack
    usual["train.prior"] = 0.0
    settings = [usual | flatten(run["settings"]) for run in runs]
    swept = {key for run in runs for key in run["varied"] if not key.startswith(_INCIDENTAL)}
    chosen = [
        key
        for key in ("train", "distributed")
        if key in swept and all(key in run["varied"] for run in runs)
    ]

    def differs(key: str) -> bool:
        """Return whether a setting differs between runs, other than by their method or recipe."""
        causes = ["method"] * (key in _BY_METHOD) + [x for x in chosen if key.startswith(x + ".")]
        kinds = [tuple(run["varied"].get(x, run["method"]) for x in causes) for run in runs]
        return len({(kind, x[key]) for kind, x in zip(kinds, settings, strict=True)}) > len(
            set(kinds)
        )

    shown = [
        key
        for key in usual
        if not key.startswith(_INCIDENTAL) and (differs(key) or key.removesuffix(".name") in swept)
    ]
    groups: Groups = {}
    classes = [x.rpartition(".")[2] for x in {each["method.policy"] or "" for each in settings}]
    for run, values in zip(runs, settings, strict=True):
        varied = {key.removesuffix(".name"): values[key] for key in shown if key != "method.policy"}
        own_policy = values["method.policy"] or ""
        if classes.count(own_policy.rpartition(".")[2]) == 1:
            own_policy = own_policy.rpartition(".")[2]
        if "method" in varied or "method.policy" in shown:
            varied = {"method": own_policy or run["method"]} | {
                k: v for k, v in varied.items() if k != "method"
            }
        parts = (
            values["tracking.run_name"],
            short_name(varied | {x: run["varied"][x] for x in chosen}),
        )
        groups.setdefault(" ".join(filter(None, parts)) or own_policy or run["method"], []).append(
            run
        )
    return groups
