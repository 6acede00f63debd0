"""The jobs of a sweep: each one's name, and its record of having started, finished or failed."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from mf_triton.errors import DivergedError, UserError
from mf_triton.experiment.overrides import given
from mf_triton.experiment.tuning import check_target
from mf_triton.files import write_text
from mf_triton.reports.finding import FAILURE_FILE, JOB_FILE, SWEEP_FILE, read_json
from mf_triton.runs import METRICS_FILE, REPEATS, Run
from mf_triton.training.methods.definitions import precision_run


def as_child(run: Run, context: Any) -> Run:
    """Return the run as a job of the sweep that Hydra's `context` describes.

    Raise a `UserError` if the sweep as a whole would mislead.
    """
    folder, settings = Path(context.sweep.dir).absolute(), run.settings
    sweep, values = read_json(folder / SWEEP_FILE), given(list(context.overrides.task))
    if sweep["tuning"]:
        check_target(settings, sweep)
    if {"dataset.path", "dataset.test_path"} <= {*sweep["keys"]}:
        raise UserError(
            "A sweep would test every training file on every test file. For pairs of files, write "
            "dataset.path=u{fold}.base dataset.test_path=u{fold}.test dataset.fold=1,2,3,4,5."
        )
    number = context.job.num + sweep.get("first_job", 0)
    # If the parent could not open the MLflow store, do not make each child wait for it too.
    tracking = replace(settings.tracking, run_name=None)
    tracking.enabled &= sweep["tracked"]
    return replace(
        run,
        settings=replace(settings, tracking=tracking),
        varied={key: values[key] for key in sweep["keys"] if key in values},
        parent_id=sweep["run_id"],
        number=number,
        launch=sweep["id"],
        sweep=folder,
        shade=_shade(sweep, number),
    )


def _shade(sweep: dict[str, Any], number: int) -> int | None:
    """Return a job's place among those that are not repeats, or None if its method tells it."""
    if {*sweep["keys"]} <= {"method", *REPEATS}:
        return None
    shade, kinds = 0, 1
    for key, size in reversed(sweep.get("sizes", {}).items()):
        number, place = divmod(number, size)
        if key not in REPEATS:
            shade, kinds = shade + kinds * place, kinds * size
    return shade + kinds * number


def earlier_result(run: Run) -> dict[str, Any] | None:
    """Return the job's metrics if this sweep has finished it, {} if it diverged, or else None."""
    job = read_json(run.folder / JOB_FILE)
    if job.get("sweep") != run.launch or job["asked"] != run.varied:
        return None
    if read_json(run.folder / FAILURE_FILE).get("diverged"):
        return {}
    return (job["finished"] and read_json(run.folder / METRICS_FILE)) or None


def record_start(run: Run) -> Run:
    """Record the job in `job.json`, and return it named for what it runs."""
    data, asked = run.settings.dataset, run.varied
    if "precision" in asked:
        run = replace(run, varied=asked | {"precision": precision_run(run.settings)})
    paths = data.path, data.test_path, data.user_features, data.item_features
    job: dict[str, Any] = {
        "sweep": run.launch,
        "number": run.number,
        "name": run.name,
        "finished": False,
    }
    job |= {"asked": asked, "varied": run.varied}
    job["inputs"] = {path: stamp for path in paths if path and (stamp := stamp_of(path))}
    write_text(run.folder / JOB_FILE, json.dumps(job))
    (run.folder / FAILURE_FILE).unlink(missing_ok=True)
    return run


def record_finish(run: Run) -> None:
    """Mark the job as finished in its `job.json`."""
    write_text(
        run.folder / JOB_FILE, json.dumps(read_json(run.folder / JOB_FILE) | {"finished": True})
    )


def record_failure(run: Run, error: Exception) -> None:
    """Print why the job failed, and record the reason in its `failure.json`."""
    reason = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    print(f"{run.name}: failed. {reason}", file=sys.stderr, flush=True)
    failure = {"name": run.name, "reason": reason, "diverged": isinstance(error, DivergedError)}
    write_text(run.folder / FAILURE_FILE, json.dumps(failure))


def stamp_of(path: str) -> list[int] | None:
    """Return the size of a file and the time when it was saved, or None if there is no file."""
    file = Path(path).expanduser()
    return [file.stat().st_size, file.stat().st_mtime_ns] if file.is_file() else None
