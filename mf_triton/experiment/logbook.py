"""The calls that `tracking` makes to MLflow. They may be made in another process."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from mf_triton.experiment.store import open_experiment, tracking_uri
from mf_triton.settings import TrackingSettings

Point = tuple[str, float, int, int]  # a metric's name, value, time in milliseconds, and step


def load_mlflow() -> None:
    import_module("mf_triton.experiment.serving")
    import_module("mlflow.store.tracking.sqlalchemy_store")


@dataclass(frozen=True)
class Logbook:
    """One experiment in one store."""

    uri: str
    experiment: str

    @classmethod
    def open(cls, settings: TrackingSettings) -> Self:
        uri = tracking_uri(settings.uri)
        return cls(uri, open_experiment(uri, settings.experiment)[1])

    @property
    def _client(self) -> Any:
        from mlflow import MlflowClient

        return MlflowClient(self.uri)

    def create_run(self, name: str, tags: dict[str, str], params: dict[str, str]) -> str:
        from mlflow.entities import Param

        run_id = self._client.create_run(self.experiment, tags=tags, run_name=name).info.run_id
        self._client.log_batch(run_id, params=[Param(*pair) for pair in params.items()])
        return run_id

    def reopen(self, run_id: str) -> int | None:
        """Returns the last epoch that the run has, or None if there is no such run."""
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
        return max((x.step for x in self._client.get_metric_history(run_id, "lr")), default=-1)

    def log(self, run_id: str, points: list[Point]) -> None:
        from mlflow.entities import Metric

        self._client.log_batch(run_id, metrics=[Metric(*point) for point in points])

    def upload(self, run_id: str, files: list[Path], model: Path | None) -> None:
        for file in files:
            self._client.log_artifact(run_id, str(file))
        if model:
            from mf_triton.experiment.serving import log_model

            log_model(self._client, self.experiment, run_id, model)

    def tag(self, run_id: str, key: str, value: str) -> None:
        self._client.set_tag(run_id, key, value)

    def end(self, run_id: str, status: str) -> None:
        self._client.set_terminated(run_id, status)
