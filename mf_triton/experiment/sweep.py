"""Tracking and reporting a Hydra multirun, as one parent MLflow run with a child for each job.

Jobs may run in other processes, so they and the parent communicate through files in the sweep's
folder.
"""

import json
import math
import secrets
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from mf_triton.errors import DivergedError, UserError
from mf_triton.experiment.folder import continued
from mf_triton.experiment.overrides import given
from mf_triton.files import write_text
from mf_triton.reports.files import refuse_other_files
from mf_triton.reports.finding import (
    FAILURE_FILE,
    JOB_FILE,
    SWEEP_FILE,
    read_jobs,
    read_json,
)
from mf_triton.reports.grouping import by_score, group_runs
from mf_triton.runs import Run, listed_name, shown
from mf_triton.settings import TrackingSettings
from mf_triton.tracking.tracker import Tracker

TABLE_FILE, TUNED_FILE = "children.json", "optimization_results.yaml"
_open: list["SweepCallback"] = []  # Hydra makes the callback, and this is how we find it again.


class SweepCallback(Callback):
    """Opens the parent MLflow run and writes `sweep.json` when Hydra starts a sweep."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        chosen = dict(config.hydra.sweeper.get("params") or {})
        typed = [
            *(f"{key}={value}" for key, value in chosen.items() if isinstance(value, str)),
            *config.hydra.overrides.task,
        ]
        parsed = {
            item.key_or_group: item for item in OverridesParser.create().parse_overrides(typed)
        }
        keys = [
            key
            for key in {**chosen, **parsed}
            if key not in parsed or parsed[key].is_sweep_override()
        ]
        # A tuning preset sets these, so the command that retrains the winner must repeat them.
        self.base = [
            f"train={config.hydra.runtime.choices.train}",
            f"train.patience={json.dumps(config.train.patience)}",
            f"dataset.valid_fraction={config.dataset.valid_fraction}",
        ]
        settings = TrackingSettings(**config.tracking)
        self.folder = Path(config.hydra.sweep.dir).absolute()
        self.tracker = Tracker(settings, lambda text: _say(f"Warning: {text}"))
        name = settings.run_name or listed_name(f"sweep over {', '.join(keys) or 'one job'}")
        self.tracker.open(name, {"folder": str(self.folder)}, {"overrides": " ".join(typed)})
        sweep: dict[str, Any] = {
            "id": secrets.token_hex(8),
            "run_id": self.tracker.run_id,
            "keys": keys,
        }
        if "BasicSweeper" in config.hydra.sweeper._target_:
            parser = OverridesParser.create(GlobalHydra.instance().config_loader())
            swept = {x.key_or_group: x for x in parser.parse_overrides(typed)}.values()
            sizes = (len([*x.sweep_iterator()]) for x in swept if x.is_discrete_sweep())
            sweep["jobs"] = math.prod(sizes)
        write_text(self.folder / SWEEP_FILE, json.dumps(sweep))
        (self.folder / TUNED_FILE).unlink(missing_ok=True)
        if storage := config.hydra.sweeper.get("storage"):
            from optuna.storages import RDBStorage

            # Optuna 2 leaves a new database's version uncommitted under SQLAlchemy 2.
            RDBStorage(storage, engine_kwargs={"isolation_level": "AUTOCOMMIT"})
        _open.append(self)


def refuse_folder(folder: Path) -> None:
    """Raise a `UserError` if a sweep in this folder would replace files that no sweep wrote."""
    refuse_other_files(folder)
    if (marker := folder / SWEEP_FILE).is_file() and b'"run_id"' in marker.read_bytes():
        return
    for name in (SWEEP_FILE, TABLE_FILE, TUNED_FILE, "multirun.yaml"):
        if (folder / name).exists():
            raise UserError(
                f"{folder / name} is not from a sweep, and this one would replace it. Move it, or "
                "choose another hydra.sweep.dir."
            )


def as_child(run: Run, context: Any) -> Run:
    """Return the run as a job of the sweep that Hydra's `context` describes.

    The job gets its swept values and its parent's MLflow id, and is recorded in `job.json` as
    started. If it is recorded so already, a scheduler has requeued it, and it resumes.
    """
    sweep = json.loads((Path(context.sweep.dir) / SWEEP_FILE).read_text())
    values = given(list(context.overrides.task))
    varied = {key: values[key] for key in sweep["keys"] if key in values}
    # If the parent could not open the MLflow store, do not make each child wait for it too.
    enabled = run.settings.tracking.enabled and sweep["run_id"] is not None
    tracking = replace(run.settings.tracking, run_name=None, enabled=enabled)
    settings = replace(run.settings, tracking=tracking)
    child = replace(
        run, settings=settings, varied=varied, parent_id=sweep["run_id"], number=context.job.num
    )
    if read_json(run.folder / JOB_FILE).get("sweep") == sweep["id"]:
        child = continued(child)
    job = {"sweep": sweep["id"], "name": child.name, "varied": varied, "finished": False}
    write_text(run.folder / JOB_FILE, json.dumps(job))
    (run.folder / FAILURE_FILE).unlink(missing_ok=True)
    return child


def record_finish(run: Run) -> None:
    """Mark the job as finished in its `job.json`."""
    write_text(
        run.folder / JOB_FILE, json.dumps(read_json(run.folder / JOB_FILE) | {"finished": True})
    )


def record_failure(run: Run, error: UserError) -> None:
    """Print why the job failed, and record the reason in its `failure.json`."""
    _say(f"{run.name}: failed. {error}")
    failure = {"name": run.name, "reason": str(error), "diverged": isinstance(error, DivergedError)}
    write_text(run.folder / FAILURE_FILE, json.dumps(failure))


def close(*, aborted: str | None = None, arguments: Sequence[str] = ()) -> None:
    """End the open sweep, if there is one: write its report and announce any tuning's winner.

    `aborted` is the MLflow status of a sweep that was cut short. Otherwise a failed job raises a
    `UserError`, except that a divergence counts as a result if some other job finished.
    """
    if not _open:
        return
    sweep = _open.pop()
    failures = _report(sweep.folder, sweep.tracker, aborted)
    if failures and not aborted:
        raise UserError(f"{failures} of the sweep's jobs failed, for the reasons above.")
    if not aborted and (sweep.folder / TUNED_FILE).exists():
        _announce_winner(OmegaConf.load(sweep.folder / TUNED_FILE), arguments, sweep.base)


def refresh(run: Run) -> None:
    """Update a sweep's report and parent run after one of its jobs was resumed and finished."""
    job, sweep = read_json(run.folder / JOB_FILE), read_json(run.folder.parent / SWEEP_FILE)
    if job and job["sweep"] == sweep.get("id"):
        record_finish(run)
        tracker = Tracker(run.settings.tracking, lambda text: _say(f"Warning: {text}"))
        if sweep["run_id"]:
            tracker.open("sweep", {"folder": str(run.folder.parent)}, {}, sweep["run_id"])
        _report(run.folder.parent, tracker, None)


def _report(folder: Path, tracker: Tracker, aborted: str | None) -> int:
    """Write and track the report, and end the parent run. Returns how many failures are errors."""
    from mf_triton.reports import page, tables
    from mf_triton.reports.verdict import verdict

    jobs = read_jobs([folder])
    if jobs.finished:
        groups = group_runs(jobs.finished)
        header, *rows = tables.summary(groups)
        write_text(folder / TABLE_FILE, json.dumps({"columns": header, "data": rows}, indent=1))
        files = page.write_files(jobs, folder / page.PAGE, folder)
        words = "\n".join(verdict(alike, score)[0] for score, alike in by_score(groups).items())
        tracker.log_sweep(tables.headlines(groups, jobs), words, files, folder / TABLE_FILE)
        _say(f"\n{words}\nReport: {shown(files[0])}")
    failed = [x for x in jobs.unfinished if x["status"] == "failed"]
    errors = sum(not (x["diverged"] and jobs.finished) for x in failed)
    is_stopped = len(failed) < len(jobs.unfinished)
    tracker.end(aborted or ("FAILED" if errors else "KILLED" if is_stopped else "FINISHED"))
    return errors


def _announce_winner(tuned: Any, arguments: Sequence[str], base: list[str]) -> None:
    """Print the best settings that tuning found, and a command that trains with them again."""
    best = [f"{key}={value}" for key, value in tuned.best_params.items()]
    others = ("experiment", "hydra", "-m", "--multirun", *(f"{key}=" for key in tuned.best_params))
    kept = [text for text in arguments if not text.lstrip("+").startswith(others)]
    kept = [text for text in base if text.partition("=")[0] not in given(kept)] + kept
    _say(
        f"Best: {' '.join(best)}, with a validation metric of {abs(tuned.best_value):.4f}. "
        f"To train it again:\n  mf-triton {shlex.join([*kept, *best])}"
    )


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
