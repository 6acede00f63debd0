"""A multirun as one parent run with a child for each job.

Jobs may run in other processes, so they and the parent talk through files in the sweep's folder.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from mf_triton.errors import DivergedError, UserError
from mf_triton.experiment.overrides import given
from mf_triton.experiment.report import FAILURE_FILE, SWEEP_FILE, write_sweep_report
from mf_triton.experiment.run import Run, shown
from mf_triton.experiment.tracking import Tracker
from mf_triton.files import write_text
from mf_triton.settings import TrackingSettings

_open: list["SweepCallback"] = []  # Hydra makes the callback, and this is how we find it again.


class SweepCallback(Callback):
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
        settings = TrackingSettings(**config.tracking)
        self.folder = Path(config.hydra.sweep.dir).absolute()
        self.tracker = Tracker(settings, lambda text: _say(f"Warning: {text}"))
        name = settings.run_name or f"sweep over {', '.join(keys) or 'one job'}"
        self.tracker.open(name, {"folder": str(self.folder)}, {"overrides": " ".join(typed)})
        write_text(
            self.folder / SWEEP_FILE, json.dumps({"run_id": self.tracker.run_id, "keys": keys})
        )
        _open.append(self)


def as_child(run: Run, context: Any) -> Run:
    """A job of the sweep that Hydra's context describes."""
    sweep = json.loads((Path(context.sweep.dir) / SWEEP_FILE).read_text())
    values = given(list(context.overrides.task))
    varied = {key: values[key] for key in sweep["keys"] if key in values}
    # If the store failed the parent, each child would only wait for it in vain.
    enabled = run.settings.tracking.enabled and sweep["run_id"] is not None
    tracking = replace(run.settings.tracking, run_name=None, enabled=enabled)
    return Run(replace(run.settings, tracking=tracking), run.folder, varied, sweep["run_id"])


def record_failure(run: Run, error: UserError) -> None:
    _say(f"{run.name}: failed. {error}")
    failure = {"name": run.name, "reason": str(error), "diverged": isinstance(error, DivergedError)}
    write_text(run.folder / FAILURE_FILE, json.dumps(failure))


def close(*, aborted: str | None = None) -> None:
    """End the sweep, if there is one. A divergence is a finding; any other failure is an error."""
    if not _open:
        return
    sweep = _open.pop()
    files, failures = write_sweep_report(sweep.folder)
    if files:
        sweep.tracker.upload(files)
        _say(f"\nReport: {shown(files[0])}")
    failed = not files or any(not failure["diverged"] for failure in failures)
    sweep.tracker.end(aborted or ("FAILED" if failed else "FINISHED"))
    if failed and not aborted:
        raise UserError(f"{len(failures)} of the sweep's jobs failed, for the reasons above.")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
