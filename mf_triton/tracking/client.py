"""The calls to MLflow that log one run."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

from mf_triton.settings import TrackingSettings
from mf_triton.tracking.store import open_experiment, tracking_uri

Point = tuple[str, float, int, int]  # a metric's name, value, time in milliseconds, and step


class RunClient:
    """A connection to the store, and the run that was created or reopened through it."""

    def __init__(self) -> None:
        self._client: Any = None
        self._experiment = self._run_id = ""

    def import_mlflow(self) -> None:
        """Import MLflow and its local store, which takes seconds."""
        import_module("mlflow.store.tracking.sqlalchemy_store")

    def connect(self, settings: TrackingSettings) -> None:
        uri = tracking_uri(settings.uri)
        self._client, self._experiment = open_experiment(uri, settings.experiment)

    def create_run(
        self, name: str, tags: dict[str, str], params: dict[str, str], began: float
    ) -> str:
        """Create a run that began at this Unix time, and return its id."""
        from mlflow.entities import Param

        run = self._client.create_run(self._experiment, int(1000 * began), tags, name)
        self._run_id = run.info.run_id
        self._client.log_batch(self._run_id, params=[Param(*pair) for pair in params.items()])
        return self._run_id

    def reopen(self, run_id: str) -> int | None:
        """Mark a run as running again, and return its last logged epoch, or -1 if it has none.

        Returns None if there is no such run.
        """
        from mlflow.exceptions import MlflowException

        try:
            stage = self._client.get_run(run_id).info.lifecycle_stage
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        if stage == "deleted":
            self._client.restore_run(run_id)
        self._client.update_run(run_id, "RUNNING")
        self._run_id = run_id
        return max((x.step for x in self._client.get_metric_history(run_id, "lr")), default=-1)

    def log_batch(self, points: list[Point]) -> None:
        from mlflow.entities import Metric

        self._client.log_batch(self._run_id, [Metric(*point) for point in points])

    def log_data(self, name: str, fingerprint: str, sizes: dict[str, int]) -> None:
        from mlflow.entities import Dataset, DatasetInput, InputTag

        source = json.dumps({"uri": name})
        data = Dataset(Path(name).name, fingerprint[:32], "local", source, None, json.dumps(sizes))
        tags = [InputTag("mlflow.data.context", "training")]
        self._client.log_inputs(self._run_id, [DatasetInput(data, tags)])

    def set_tag(self, key: str, value: str) -> None:
        self._client.set_tag(self._run_id, key, value)

    def upload(self, files: list[Path], model: Path | None) -> None:
        for file in files:
            self._client.log_artifact(self._run_id, str(file))
        if model is not None:
            from mf_triton.tracking.logged_model import upload_model

            upload_model(self._client, self._run_id, model)

    def end(self, status: str) -> None:
        self._client.set_terminated(self._run_id, status)

    def end_running_children(self, status: str) -> None:
        chosen = f"tags.mlflow.parentRunId = '{self._run_id}' and attributes.status = 'RUNNING'"
        for run in self._client.search_runs([self._experiment], chosen):
            self._client.set_terminated(run.info.run_id, status)
