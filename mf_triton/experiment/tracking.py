"""Logging to MLflow, in such a way that its troubles never cost the training."""

import json
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mf_triton.experiment.passwords import masked
from mf_triton.experiment.run import Run
from mf_triton.experiment.store import open_experiment, tracking_uri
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
        self._waiting: list[Any] = []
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
        from mlflow.entities import Param
        from mlflow.exceptions import MlflowException

        uri = tracking_uri(self._settings.uri)

        def connect() -> None:
            self._client, self._experiment = open_experiment(uri, self._settings.experiment)

        def create() -> None:
            self.run_id = self._client.create_run(
                self._experiment, tags=tags, run_name=name
            ).info.run_id
            self._client.log_batch(
                self.run_id, params=[Param(k, str(v)) for k, v in params.items()]
            )

        def reopen() -> None:
            try:
                stage = self._client.get_run(run_id).info.lifecycle_stage
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                self._warn(f"The store has no run {run_id}, so this is tracked as a new one.")
                return create()
            if stage == "deleted":
                self._client.restore_run(run_id)
            self._client.update_run(run_id, "RUNNING")
            history = self._client.get_metric_history(run_id, "lr")
            self.run_id, self._logged_until = run_id, max((m.step for m in history), default=-1)

        self.is_live = True
        self._attempt(connect, SERVER_LIMIT if uri.startswith("http") else OPENING_LIMIT)
        self._attempt(reopen if run_id else create)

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
        self._attempt(lambda: self._client.set_tag(self.run_id, "mlflow.loggedArtifacts", tables))

    def upload(self, files: list[Path], model: Path | None = None) -> None:
        def send() -> None:
            for file in files:
                self._client.log_artifact(self.run_id, str(file))
            if model:
                from mf_triton.experiment.serving import log_model

                log_model(self._client, self._experiment, str(self.run_id), model)

        if self.is_live and (failure := _within(UPLOAD_LIMIT, send)):
            self._warn(
                f"MLflow did not take the run's files ({failure}). They are in {files[0].parent}."
            )

    def end(self, status: str, reason: str | None = None) -> None:
        self._flush()
        if reason:
            self._attempt(lambda: self._client.set_tag(self.run_id, "failure", reason[:1000]))
        self._attempt(lambda: self._client.set_terminated(self.run_id, status))

    def _queue(self, metrics: dict[str, Any], step: int) -> None:
        if self.is_live:
            from mlflow.entities import Metric

            now = int(time.time() * 1000)
            self._waiting += [Metric(k, v, now, step) for k, v in metrics.items() if v is not None]

    def _flush(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting[:BATCH], self._waiting[BATCH:]
            self._attempt(lambda batch=batch: self._client.log_batch(self.run_id, metrics=batch))
        self._flushed = time.monotonic()

    def _attempt(self, call: Callable[..., object], limit: float = 0) -> None:
        if self.is_live and (failure := _within(limit or CALL_LIMIT, call)):
            self.is_live = False
            self._warn(
                f"MLflow tracking has stopped ({failure}). The run goes on, and keeps its files."
            )


def _within(seconds: float, call: Callable[[], object]) -> str | None:
    """Make a call, waiting only so long for it. Returns what went wrong, if anything did."""
    failures: list[str] = []

    def guarded() -> None:
        try:
            call()
        except Exception as error:  # MLflow passes on those of requests, SQLAlchemy and storage.
            failures.append(masked(str(error).strip().partition("\n")[0] or repr(error))[:200])

    thread = threading.Thread(target=guarded, daemon=True)
    thread.start()
    thread.join(seconds)
    return f"no answer in {seconds} s" if thread.is_alive() else next(iter(failures), None)
