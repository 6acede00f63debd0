"""Finding finished, failed and stopped jobs in folders."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from mf_triton.errors import UserError
from mf_triton.model.losses import SquaredLoss
from mf_triton.runs import METRICS_FILE, PREVIOUS, STAGING

SWEEP_FILE, JOB_FILE, FAILURE_FILE = "sweep.json", "job.json", "failure.json"
NOT_STARTED = "The sweep ended before its turn."

Metrics = dict[str, Any]


class Jobs(NamedTuple):
    finished: list[
        Metrics
    ]  # each with its `folder`, its `sweep`, and the settings that that `varied`
    unfinished: list[Metrics]  # each with its `folder`, `name`, `status` and `reason`


def read_json(path: Path) -> Metrics:
    """Return the JSON object in a file, or {} if there is no such file."""
    try:
        return dict(json.loads(path.read_text(encoding="utf-8"))) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged, or is not from mf_triton.") from error


def started_jobs(folder: Path) -> list[Metrics]:
    """Return the `job.json` of each job that the folder's latest sweep has started."""
    latest = read_json(folder / SWEEP_FILE)["id"]
    return [job for job in map(read_json, folder.rglob(JOB_FILE)) if job.get("sweep") == latest]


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
            "sweep": sweep,
        }
        if job.get("finished", True) and (metrics := read_json(folder / METRICS_FILE)):
            if "settings" not in metrics:
                raise UserError(f"{folder / METRICS_FILE} is damaged, or is not from mf_triton.")
            if "update" in metrics:  # It has no held-out score to compare.
                continue
            jobs.finished.append(
                about | {"metric": SquaredLoss.metric} | metrics | (about if job else {})
            )
        elif failure := read_json(folder / FAILURE_FILE):
            jobs.unfinished.append(about | failure | {"status": "failed"})
        else:
            resumed = folder.parent if "arguments" in sweep else folder
            reason = f"It has not finished; resume={resumed} continues it."
            jobs.unfinished.append(about | {"status": "stopped", "reason": reason})
    for top in folders:
        started = sum(x["folder"].parent == top for x in (*jobs.finished, *jobs.unfinished))
        for n in range(started, read_json(top / SWEEP_FILE).get("jobs", 0)):
            about = {"folder": top / str(n), "name": f"job {n}", "varied": {}}
            jobs.unfinished.append(about | {"status": "not started", "reason": NOT_STARTED})
    return jobs
