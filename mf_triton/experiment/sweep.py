"""Tracking and reporting a Hydra multirun, as one parent MLflow run with a child for each job.

A launcher may run jobs in other processes, so they and the parent communicate through files in
the sweep's folder.
"""

import json
import math
import secrets
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from mf_triton.errors import Interrupted, UserError, warn
from mf_triton.experiment.children import record_finish, stamp_of
from mf_triton.experiment.overrides import given, quoted
from mf_triton.experiment.tuning import (
    TUNED_FILE,
    announcement,
    is_tuning,
    prepare_study,
    winner,
)
from mf_triton.files import write_text
from mf_triton.reports.files import refuse_other_files
from mf_triton.reports.finding import (
    JOB_FILE,
    SWEEP_FILE,
    read_jobs,
    read_json,
    started_jobs,
)
from mf_triton.reports.grouping import by_score, group_runs
from mf_triton.runs import OF_THE_MACHINE, Run, listed_name, shown, sweep_advice
from mf_triton.settings import TrackingSettings
from mf_triton.tracking.passwords import masked
from mf_triton.tracking.tracker import Tracker

TABLE_FILE = "children.json"
# The starts of the keys that may be given anew to a resumed sweep, since they change no experiment.
FREE = (
    "tracking.uri",
    *OF_THE_MACHINE,
    "checkpoint.",
    "hydra/launcher",
    "hydra.launcher.",
    "hydra.sweeper.storage",
    "dataset.cache_",
)
_open: list["SweepCallback"] = []  # Hydra makes the callback, and this is how we find it again.


class SweepCallback(Callback):
    """Opens the parent MLflow run and writes `sweep.json` when Hydra starts or resumes a sweep."""

    def __init__(self, resumed: bool = False) -> None:
        self._is_resumed = resumed

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        self.folder = Path(config.hydra.sweep.dir).absolute()
        recipe = config.hydra.runtime.choices.train
        sweep = read_json(self.folder / SWEEP_FILE) if self._is_resumed else _plan(config.hydra)
        # A tuning preset sets these, so the command that retrains the winner must repeat them.
        self.base = [
            f"train={recipe}",
            f"train.patience={json.dumps(config.train.patience)}",
            f"dataset.valid_fraction={config.dataset.valid_fraction}",
        ]
        settings = TrackingSettings(**config.tracking)
        self.tracker = Tracker(settings, lambda text: _say(f"Warning: {text}"))
        name = "" if recipe == "default" or "train" in sweep["keys"] else f"{recipe} "
        name += "tuning" if sweep["tuning"] else "sweep"
        name += f" over {', '.join(sweep['keys']) or 'one job'}"
        self.tracker.open(
            settings.run_name or listed_name(name),
            {"folder": str(self.folder)},
            {"overrides": " ".join(_typed(config.hydra))},
            sweep.get("run_id"),
        )
        self.tracker.end_dead_children()
        sweep["run_id"] = self.tracker.run_id or sweep.get("run_id")
        sweep["tracked"] = self.tracker.run_id is not None
        (self.folder / TUNED_FILE).unlink(missing_ok=True)
        if sweep["tuning"]:
            prepare_study(config, sweep, self.folder)
        write_text(self.folder / SWEEP_FILE, json.dumps(sweep))
        _open.append(self)


def _typed(hydra: DictConfig) -> list[str]:
    """Return the overrides that a sweep's jobs are drawn from: its preset's, and the user's."""
    chosen = dict(hydra.sweeper.get("params") or {})
    return [*(f"{k}={x}" for k, x in chosen.items() if isinstance(x, str)), *hydra.overrides.task]


def _plan(hydra: DictConfig) -> dict[str, Any]:
    """Return what `sweep.json` says of a new sweep. A grid has each swept key's size in `sizes`."""
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    parsed = {item.key_or_group: item for item in parser.parse_overrides(_typed(hydra))}
    named = {**(hydra.sweeper.get("params") or {}), **parsed}
    sweep: dict[str, Any] = {
        "id": secrets.token_hex(8),
        "keys": [key for key in named if key not in parsed or parsed[key].is_sweep_override()],
        "tuning": is_tuning(hydra.sweeper),
        "arguments": [masked(text) for text in sys.argv[1:]],
    }
    if sweep["tuning"]:
        return sweep | {"jobs": hydra.sweeper.get("n_trials", 0)}
    swept = (x for x in parsed.values() if x.is_discrete_sweep())
    sizes = {x.key_or_group: len([*x.sweep_iterator()]) for x in swept}
    return sweep | {"sizes": sizes, "jobs": math.prod(sizes.values())}


def resuming(arguments: list[str], folder: Path) -> list[str]:
    """Return the arguments that run the sweep in `folder` again, as the same sweep."""
    sweep, anew = read_json(folder / SWEEP_FILE), given(arguments)
    if "arguments" not in sweep:
        raise UserError(f"An earlier release began {folder}. Resume its jobs' folders one by one.")
    if key := next((x for x in anew if x != "resume" and not x.startswith(FREE)), None):
        raise UserError(
            f"Cannot resume a sweep with another {key}. Leave it out, or start a new one."
        )
    jobs = started_jobs(folder)
    for path, stamp in {x: stamp for job in jobs for x, stamp in job["inputs"].items()}.items():
        if (now := stamp_of(path)) is None or now[0] != stamp[0]:
            raise UserError(
                f"Cannot resume: {path} is missing or has changed. Give the command from the "
                "folder that the sweep was started in, or start a new one."
            )
        if now != stamp:
            warn(f"{path} was saved again since the sweep began. Its jobs take it to be the same.")
    replaced = {*anew, "hydra.sweep.dir"}
    kept = [text for text in sweep["arguments"] if not given([text]).keys() & replaced]
    own = [text for text in arguments if "resume" not in given([text]) and text not in kept]
    return [*kept, *own, f"hydra.sweep.dir={quoted(folder)}", "+hydra.callbacks.sweep.resumed=true"]


def is_sweep(folder: Path) -> bool:
    return (folder / SWEEP_FILE).is_file() and b'"run_id"' in (folder / SWEEP_FILE).read_bytes()


def refuse_folder(folder: Path) -> None:
    """Raise a `UserError` if a sweep in this folder would replace files that no sweep wrote."""
    refuse_other_files(folder)
    if is_sweep(folder):
        return
    for name in (SWEEP_FILE, TABLE_FILE, TUNED_FILE, "multirun.yaml"):
        if (folder / name).exists():
            raise UserError(
                f"{folder / name} is not from a sweep, and this one would replace it. Move it, or "
                "choose another hydra.sweep.dir."
            )


def close(*, aborted: str | None = None, arguments: Sequence[str] = ()) -> None:
    """End the open sweep, if there is one: write its report and announce any tuning's winner.

    `aborted` is the MLflow status of a sweep that was cut short. Otherwise a failed job raises a
    `UserError`, except that a divergence counts as a result if some other job finished.
    """
    if not _open:
        return
    sweep = _open.pop()
    if best := winner(sweep.folder):
        about = read_json(sweep.folder / SWEEP_FILE) | {"winner": best}
        write_text(sweep.folder / SWEEP_FILE, json.dumps(about))
    try:
        failures = _report(sweep.folder, sweep.tracker, aborted)
    except KeyboardInterrupt as error:
        sweep.tracker.end("KILLED")
        raise stopped(error, sweep.folder) from None
    if best and not aborted:
        _say(announcement(best, arguments, sweep.base))
    if failures and not aborted:
        raise UserError(f"{failures} of the sweep's jobs failed, for the reasons above.")


def stopped(error: KeyboardInterrupt, folder: Path) -> Interrupted:
    """Return the error of a sweep that a signal stopped, which says how to resume it."""
    message, status = error.args if isinstance(error, Interrupted) else ("Interrupted.", 130)
    advice = "" if "resume=" in message else f" {sweep_advice(folder)}"
    return Interrupted(message + advice, status)


def open_folder() -> Path | None:
    return _open[-1].folder if _open else None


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
    from mf_triton.reports.remarks import remarks
    from mf_triton.reports.verdict import verdict

    jobs = read_jobs([folder])
    if jobs.finished:
        groups = group_runs(jobs.finished)
        header, *rows = tables.summary(groups)
        write_text(folder / TABLE_FILE, json.dumps({"columns": header, "data": rows}, indent=1))
        files = page.write_files(jobs, folder / page.PAGE, folder)
        sections = [(verdict(x, score), remarks(x, score)) for score, x in by_score(groups).items()]
        words = [text for (opening, *_), notes in sections for text in (opening, *notes)]
        others = [text for (_, *rest), _ in sections for text in rest]
        headlines = tables.headlines(groups, jobs)
        tracker.log_sweep(headlines, [*words, *others], files, folder / TABLE_FILE)
        _say("\n".join(["", *words, f"Report: {shown(files[0])}"]))
    failed = [x for x in jobs.unfinished if x["status"] == "failed"]
    errors = sum(not (x["diverged"] and jobs.finished) for x in failed)
    is_stopped = len(failed) < len(jobs.unfinished)
    tracker.end(aborted or ("FAILED" if errors else "KILLED" if is_stopped else "FINISHED"))
    return errors


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
