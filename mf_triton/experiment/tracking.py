"""Logging to MLflow, in such a way that its troubles never cost the training."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mf_triton.experiment import aside
from mf_triton.experiment.logbook import Logbook, Point, load_mlflow
from mf_triton.experiment.passwords import masked
from mf_triton.experiment.run import Run
from mf_triton.machine import versions
from mf_triton.settings import TrackingSettings, flatten

if TYPE_CHECKING:
    import torch

# Seconds to wait: for a server's first answer, for a new store's tables, for a call, for an upload.
SERVER_LIMIT, OPENING_LIMIT, CALL_LIMIT, UPLOAD_LIMIT = 8, 45, 20, 600
FLUSH_SECONDS = 5.0
BATCH = 1000  # metrics; MLflow's limit
FINAL = ("updates_per_second", "peak_memory_bytes", "kept_epoch", "training_seconds")


class Tracker:
    """One MLflow run. Until it is started, and after a failure, its methods do nothing."""

    def __init__(self, settings: TrackingSettings, warn: Callable[[str], None]) -> None:
        self._settings, self._warn = settings, warn
        self.run_id: str | None = None
        self.is_live = False
        self._logbook: Any = None
        self._waiting: list[Point] = []
        self._logged_until, self._flushed = -1, time.monotonic()

    def start(self, run: Run, device: "torch.device", run_id: str | None) -> None:
        """Open a job's run, or reopen that of the job being resumed."""
        from mf_triton.methods.definitions import DEFINITIONS
        from mf_triton.training.backends import device_name

        method = DEFINITIONS[run.settings.method.name]
        tags = {
            "device": device_name(device),
            "folder": str(run.folder),
            "precision_unused": method.unused(run.settings.precision),
        }
        tags |= {
            f"version.{name}": version for name, version in versions("mlflow", "hydra-core").items()
        }
        if run.parent_id:
            tags["mlflow.parentRunId"] = run.parent_id
        params = flatten(asdict(replace(run.settings, method=method.complete(run.settings))))
        self.open(
            run.name,
            tags,
            {key.removesuffix(".name"): value for key, value in params.items()},
            run_id,
        )

    def open(
        self, name: str, tags: dict[str, str], params: dict[str, Any], run_id: str | None = None
    ) -> None:
        if not self._settings.enabled:
            return
        uri = self._settings.uri or os.environ.get("MLFLOW_TRACKING_URI", "")
        limit, self.is_live = SERVER_LIMIT if uri.startswith("http") else OPENING_LIMIT, True
        with suppress(aside.CallError):  # Importing is no part of the wait for a store.
            aside.call(load_mlflow)
        self._logbook = self._attempt(Logbook.open, self._settings, limit=limit)
        if run_id:
            if (last := self._attempt(Logbook.reopen, self._logbook, run_id)) is not None:
                self.run_id, self._logged_until = run_id, last
                return
            if self.is_live:
                self._warn(f"The store has no run {run_id}, so this is tracked as a new one.")
        texts = {key: str(value) for key, value in params.items()}
        self.run_id = self._attempt(Logbook.create_run, self._logbook, name, tags, texts)

    def log(self, record: dict[str, Any]) -> None:
        """Log an epoch's metrics, in batches, since each call to the store is slow."""
        if record["epoch"] > self._logged_until:
            # A group's ratio follows from its errors.
            kept = (key for key in record if key != "epoch" and not key.startswith("group_ratio/"))
            self._queue({key: record[key] for key in kept}, record["epoch"])
        if time.monotonic() - self._flushed > FLUSH_SECONDS:
            self._flush()

    def log_results(self, metrics: dict[str, Any], files: list[Path]) -> None:
        """Log a job's closing metrics and files, the first of which is its model."""
        judged = [key for key in metrics if key.startswith(("test_", "valid_", "baseline_"))]
        final = {key: metrics.get(key) for key in (*FINAL, "baseline_rmse", "temperature")}
        final |= {f"final/{key}": metrics[key] for key in judged if key != "baseline_rmse"}
        final |= flatten(metrics["data"], "data/") | flatten(metrics["seconds"], "total_seconds/")
        self._queue(final, len(metrics["epochs"]))
        self._flush()
        self.upload(files[1:], model=files[0])

    def log_sweep(self, metrics: dict[str, float], files: list[Path], table: Path) -> None:
        self._queue(metrics, int(metrics["jobs/finished"]))
        self.upload([*files, table])
        tables = json.dumps([{"path": table.name, "type": "table"}])  # so the UI draws it as one
        self._for_run(Logbook.tag, "mlflow.loggedArtifacts", tables)

    def upload(self, files: list[Path], model: Path | None = None) -> None:
        try:
            if self.is_live:
                aside.call(partial(self._logbook.upload, self.run_id, files, model), UPLOAD_LIMIT)
        except aside.CallError as error:
            self._warn(
                f"MLflow did not take the run's files ({_brief(error)}). "
                f"They are in {files[0].parent}."
            )

    def end(self, status: str, reason: str | None = None) -> None:
        self._flush()
        if reason:
            self._for_run(Logbook.tag, "failure", reason[:1000])
        self._for_run(Logbook.end, status)

    def _queue(self, metrics: dict[str, Any], step: int) -> None:
        if self.is_live:
            now = int(time.time() * 1000)
            self._waiting += [(k, v, now, step) for k, v in metrics.items() if v is not None]

    def _flush(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting[:BATCH], self._waiting[BATCH:]
            self._for_run(Logbook.log, batch)
        self._flushed = time.monotonic()

    def _for_run(self, method: Callable[..., None], *arguments: Any) -> None:
        if self.run_id:
            self._attempt(method, self._logbook, self.run_id, *arguments)

    def _attempt(self, function: Callable[..., Any], *arguments: Any, limit: float = 0) -> Any:
        try:
            if self.is_live:
                return aside.call(partial(function, *arguments), limit or CALL_LIMIT)
        except aside.CallError as error:
            self.is_live = False
            self._warn(
                f"MLflow tracking has stopped ({_brief(error)}). "
                "The run goes on, and keeps its files."
            )
        return None


def _brief(error: Exception) -> str:
    return masked(str(error))[:200]
