"""Logging a trained model as an MLflow pyfunc model, which brings its own scoring code."""

import os
import re
import tempfile
import warnings
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import mlflow.pyfunc
from mlflow.entities import LoggedModelOutput
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

from mf_triton.tracking import served
from mf_triton.tracking.carried import copy_source

ARTIFACT = "model"
# The libraries that the carried source imports.
REQUIREMENTS = (
    "joblib",
    "mlflow",
    "numpy",
    "pandas",
    "psutil",
    "pyarrow",
    "safetensors",
    "threadpoolctl",
)
# The signature lists no inputs. If it did, MLflow would drop unknown fields before we could
# reject them.
SIGNATURE = ModelSignature(
    outputs=Schema(
        [
            ColSpec("string", "user", required=False),
            ColSpec("string", "item"),
            ColSpec("string", "similar_item", required=False),
            ColSpec("float", "score"),
            ColSpec("long", "rank", required=False),
            ColSpec("boolean", "known_user", required=False),
            ColSpec("boolean", "known_item", required=False),
            ColSpec("string", "basis", required=False),
        ]
    ),
    params=ParamSchema(
        [
            ParamSpec("n", "long", 10),
            *(ParamSpec(name, "string", served.NOT_GIVEN, (-1,)) for name in served.FILTERS),
            ParamSpec("exclude_rated", "boolean", None),
        ]
    ),
)


def log_model(client: mlflow.MlflowClient, run_id: str, model: Path) -> str | None:
    """Log the model file and what serves it, as the run's artifact and as a logged model.

    Programs look for the first, and the UI for the second. Returns the logged model's id, or None
    if the server is too old to have logged models.
    """
    logged = _create(client, run_id)
    try:
        with tempfile.TemporaryDirectory() as folder:
            describe_model(Path(folder), Model(ARTIFACT, run_id, model_id=logged))
            client.log_artifact(run_id, str(model), ARTIFACT)
            client.log_artifacts(run_id, folder, ARTIFACT)
            if logged:
                client.log_model_artifact(logged, str(model))
                client.log_model_artifacts(logged, folder)
                client.finalize_logged_model(logged, "READY")
                client.log_outputs(run_id, [LoggedModelOutput(logged, 0)])
    except Exception:
        if logged:
            with suppress(MlflowException):
                client.finalize_logged_model(logged, "FAILED")
        raise
    return logged


def _create(client: mlflow.MlflowClient, run_id: str) -> str | None:
    """Create a logged model with the run's name and parameters, and return its id.

    The name ends with a part of the run's id. With the artifact's name, MLflow's client would look
    the model up in the default store instead of its own.
    """
    run = client.get_run(run_id)
    name = re.sub(r"""[/:.%"']""", "-", f"{run.info.run_name[:200]} {run_id[:6]}")
    try:
        made = client.create_logged_model(
            run.info.experiment_id, name, run_id, params=run.data.params
        )
    except MlflowException as error:
        if error.get_http_status_code() != 404:
            raise
        return None
    return made.model_id


def describe_model(folder: Path, about: Model | None = None) -> None:
    """Write into an empty folder all that a pyfunc model has beside its model file."""
    # Otherwise MLflow would upload the pyproject.toml and uv.lock of the working folder.
    os.environ.setdefault("MLFLOW_UV_AUTO_DETECT", "false")
    with tempfile.TemporaryDirectory() as code, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*input example")  # An example would hold users' ids.
        package = copy_source(served.__name__, Path(code))
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module=f"{package.name}.{served.__name__.partition('.')[2]}",
            code_paths=[str(package)],
            mlflow_model=about,
            model_config=served.LIMITS,
            signature=SIGNATURE,
            pip_requirements=[f"{name}=={metadata.version(name)}" for name in REQUIREMENTS],
        )
