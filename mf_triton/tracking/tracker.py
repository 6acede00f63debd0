"""Logging to MLflow in such a way that its failures and hangs never stop the training."""

import json
import os
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mf_triton.machine import versions
from mf_triton.model.quality import strongest_baseline
from mf_triton.runs import Run, listed_name
from mf_triton.settings import TrackingSettings, flatten
from mf_triton.tracking.client import Point, RunClient
from mf_triton.tracking.passwords import masked
from mf_triton.training.methods.definitions import DEFINITIONS

if TYPE_CHECKING:
    import torch

# Seconds to wait: for a server's first answer, for a new store's tables, for a call, for an upload.
SERVER_LIMIT, OPENING_LIMIT, CALL_LIMIT, UPLOAD_LIMIT = 8, 45, 20, 600
FLUSH_SECONDS, PAUSE_SECONDS = 5.0, 60.0  # between two calls, and after one that failed
BATCH, LONGEST_TAG = 1000, 5000  # MLflow's limits on the metrics in a call, and on a tag's length
FINAL = ("updates_per_second", "peak_memory_bytes", "kept_epoch", "training_seconds")
# These are also logged under "curves/", since the UI sorts its charts by folder and name.
CURVES = [f"{part}_{x}" for part in ("test", "valid", "train") for x in ("rmse", "ndcg", "loss")]


class _CallError(Exception):
    """A call to MLflow failed or timed out. The message is one line, with no password."""


class Tracker:
    """The logger of one MLflow run. It logs nothing until it is opened.

    If a call fails during training, the metrics wait and are sent later. If one fails while the
    run is opened or closed, tracking stops.
    """

    def __init__(self, settings: TrackingSettings, warn: Callable[[str], None]) -> None:
        self._settings, self._warn = settings, warn
        self.run_id: str | None = None
        self.is_live = False
        self._began = time.time()  # A run is opened only once its data has been read.
        self._client = RunClient()
        self._importing: threading.Thread | None = None
        self._waiting: list[Point] = []
        self._logged_until = -1
        self._bits: dict[str, int] = {}
        self._next_flush = time.monotonic() + FLUSH_SECONDS
        self._is_behind = self._is_reopened = False

    def prepare(self) -> None:
        """Start importing MLflow in a thread, so that the data can be read meanwhile."""
        if self._settings.enabled:
            self._importing = threading.Thread(target=self._import_mlflow, daemon=True)
            self._importing.start()

    def _import_mlflow(self) -> None:
        with suppress(Exception):  # Any error recurs when the store is opened.
            self._client.import_mlflow()

    def start(self, run: Run, device: "torch.device", run_id: str | None) -> None:
        """Create a job's MLflow run, or reopen the run `run_id` if the job is being resumed."""
        from mf_triton.training.backends import device_name

        method = DEFINITIONS[run.settings.method.name]
        tags = {
            "device": device_name(device),
            "folder": str(run.folder),
            "mlflow.runColor": run.colour,
            "precision_unused": method.unused(run.settings.precision),
        }
        tags |= {
            f"version.{name}": version for name, version in versions("mlflow", "hydra-core").items()
        }
        if run.parent_id:
            tags["mlflow.parentRunId"] = run.parent_id
        params = flatten(asdict(replace(run.settings, method=method.complete(run.settings))))
        params["precision"] = method.precision_run(run.settings.precision)
        params["train"] = run.settings.train.recipe
        self.open(
            run.settings.tracking.run_name or listed_name(run.name, run.number),
            tags,
            {key.removesuffix(".name"): value for key, value in params.items()},
            run_id,
        )

    def open(
        self, name: str, tags: dict[str, str], params: dict[str, Any], run_id: str | None = None
    ) -> None:
        """Open the store, and reopen the run with this id or else create one."""
        if not self._settings.enabled:
            return
        uri = self._settings.uri or os.environ.get("MLFLOW_TRACKING_URI", "")
        self.is_live = True
        if self._importing:
            self._importing.join()
        self._import_mlflow()  # before the time limit starts
        limit = SERVER_LIMIT if uri.startswith("http") else OPENING_LIMIT
        self._attempt(self._client.connect, self._settings, limit=limit)
        if run_id:
            if (last := self._attempt(self._client.reopen, run_id)) is not None:
                self.run_id, self._logged_until = run_id, last
                self._is_reopened = True
                return
            if self.is_live:
                self._warn(f"The store has no run {run_id}, so this is tracked as a new one.")
        texts = {key: str(value) for key, value in params.items()}
        self.run_id = self._attempt(self._client.create_run, name, tags, texts, self._began)

    def log(self, record: dict[str, Any]) -> None:
        """Log an epoch's metrics, in batches, since each call to the store is slow."""
        if record["epoch"] > self._logged_until:
            kept = [key for key in record if self._is_news(key, record[key])]
            self._bits |= {key: record[key] for key in kept if key.startswith("group_bits/")}
            curves = {key: record.get(key) for key in CURVES} | _strongest(record)
            curves = flatten(curves, "curves/")
            self._queue({key: record[key] for key in kept} | curves, record["epoch"])
        if time.monotonic() >= self._next_flush:
            self._catch_up()

    def _is_news(self, key: str, value: Any) -> bool:
        """Return whether to log a metric. Most of a run's points would be those of its groups.

        A group's ratio follows from its errors, and its bits are logged only when they change.
        """
        is_derived = key == "epoch" or key.startswith("group_ratio/")
        return not is_derived and (key not in self._bits or self._bits[key] != value)

    def log_data(self, name: str, fingerprint: str, sizes: dict[str, int]) -> None:
        """Log which data the run trains on."""
        self._attempt(self._client.log_data, name, fingerprint, sizes)

    def log_results(self, metrics: dict[str, Any], summary: list[str], files: list[Path]) -> None:
        """Log a job's closing metrics, its summary, and its files, of which the model is first."""
        judged = [key for key in metrics if key.startswith(("test_", "valid_", "baseline_"))]
        final = {key: metrics.get(key) for key in (*FINAL, "baseline_rmse", "temperature")}
        final |= flatten(metrics["data"], "data/") | flatten(metrics["seconds"], "total_seconds/")
        for key in ("weights", "influences"):
            final |= flatten(metrics.get(key, {}), f"{key}/")
        final |= {
            f"final/{key}": metrics[key] for key in (*judged, "factor_bytes", "training_seconds")
        }
        final |= flatten(_strongest(metrics), "final/")
        self._queue(final, self._closing_step(len(metrics["epochs"])))
        self._flush()
        self.describe(summary)
        self.upload(files[1:], model=files[0])

    def log_update(self, metrics: dict[str, Any], summary: list[str], files: list[Path]) -> None:
        """Log an update's figures, its summary, and its files, of which the model is first."""
        self._queue(metrics, 0)
        self._flush()
        self.describe(summary)
        self.upload(files[1:], model=files[0])

    def describe(self, paragraphs: list[str]) -> None:
        """Set the run's description, which the UI shows whole. It is Markdown, so this escapes."""
        text = "\n\n".join(re.sub(r"([\\`*_{}\[\]<>#|~&!@:$])", _entity, x) for x in paragraphs)
        self._tag("mlflow.note.content", text[:LONGEST_TAG])

    def log_sweep(
        self, metrics: dict[str, float], verdict: list[str], files: list[Path], table: Path
    ) -> None:
        """Log a sweep's headline metrics, its verdict, its report's files and its jobs' table."""
        self._tag("verdict", verdict[0][:LONGEST_TAG])
        self.describe(verdict)
        self._queue(metrics, self._closing_step(int(metrics["jobs/finished"])))
        self.upload([*files, table])
        tables = json.dumps([{"path": table.name, "type": "table"}])  # so the UI draws it as one
        self._tag("mlflow.loggedArtifacts", tables)

    def upload(self, files: list[Path], model: Path | None = None) -> None:
        """Upload files and any model. A failure gives a warning, but does not stop the tracking."""
        try:
            if self.is_live:
                _within(UPLOAD_LIMIT, self._client.upload, files, model)
        except _CallError as error:
            self._warn(
                f"MLflow did not take the run's files ({error}). They are in {files[0].parent}."
            )

    def end(self, status: str, reason: str | None = None) -> None:
        """Send the queued metrics, and end the run with a status and any failure's reason."""
        if not self.run_id:
            return
        self._flush()
        if reason:
            self._tag("failure", reason[:1000])
        self._attempt(self._client.end, status)

    def end_dead_children(self) -> None:
        """Mark as killed those of a reopened sweep's jobs that died without ending their runs."""
        if self._is_reopened:
            self._attempt(self._client.end_running_children, "KILLED")

    def _closing_step(self, progress: int) -> int:
        """Return the step of one-off figures: 0, where the UI draws bars and not lone dots.

        A reopened run may have them already, and MLflow shows those of the highest step.
        """
        return progress if self._is_reopened else 0

    def _queue(self, metrics: dict[str, Any], step: int) -> None:
        if self.is_live:
            self._waiting += _points(metrics, step)

    def _catch_up(self) -> None:
        """Send the queued metrics during training. Those that fail to go stay in the queue."""
        try:
            while self._waiting and self.is_live:
                _within(CALL_LIMIT, self._client.log_batch, self._waiting[:BATCH])
                del self._waiting[:BATCH]
        except _CallError as error:
            if not self._is_behind:
                self._warn(f"MLflow did not take the metrics ({error}). They will be sent later.")
            self._is_behind = True
        else:
            self._is_behind = False
        self._next_flush = time.monotonic() + (PAUSE_SECONDS if self._is_behind else FLUSH_SECONDS)

    def _flush(self) -> None:
        """Send the queued metrics for the last time."""
        while self._waiting:
            batch, self._waiting = self._waiting[:BATCH], self._waiting[BATCH:]
            self._attempt(self._client.log_batch, batch)

    def _tag(self, key: str, value: str) -> None:
        self._attempt(self._client.set_tag, key, value)

    def _attempt(self, call: Callable[..., Any], *arguments: Any, limit: float = 0) -> Any:
        """Return the call's result. If it fails or times out, stop tracking and return None."""
        try:
            if self.is_live:
                return _within(limit or CALL_LIMIT, call, *arguments)
        except _CallError as error:
            self.is_live = False
            self._warn(
                f"MLflow tracking has stopped ({error}). The run goes on, and keeps its files."
            )
        return None


def _entity(mark: re.Match[str]) -> str:
    return f"&#{ord(mark[0])};"


def _strongest(metrics: dict[str, Any]) -> dict[str, float]:
    """Return each part's NDCG by its strongest baseline, under a key that sorts after its own."""
    return {
        f"{part}_ndcg_of_strongest_baseline": metrics[baseline[1] + "ndcg"]
        for part in ("test", "valid")
        if (baseline := strongest_baseline(metrics, part))
    }


def _points(metrics: dict[str, Any], step: int) -> list[Point]:
    now = int(time.time() * 1000)
    return [(name, value, now, step) for name, value in metrics.items() if value is not None]


def _within(seconds: float, call: Callable[..., Any], *arguments: Any) -> Any:
    """Return the call's result, or raise `_CallError` if it fails or takes longer than `seconds`.

    The call runs in a daemon thread, which is abandoned if it hangs and cannot keep the program
    alive.
    """
    outcome = Future[Any]()

    def make() -> None:
        try:
            outcome.set_result(call(*arguments))
        except Exception as error:  # MLflow lets requests, SQLAlchemy and storage errors through.
            first_line = str(error).strip().partition("\n")[0] or repr(error)
            outcome.set_exception(_CallError(masked(first_line)[:200]))

    threading.Thread(target=make, daemon=True).start()
    try:
        return outcome.result(seconds)
    except TimeoutError:
        raise _CallError(f"no answer in {seconds} s") from None
