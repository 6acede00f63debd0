"""A trained model as an MLflow pyfunc model. Logged models name this module, so it must stay."""

import json
import os
import tempfile
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any

import mlflow.pyfunc
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

from mf_triton.model.estimator import MatrixFactorization

ARTIFACT = "model"
SIGNATURE = ModelSignature(
    inputs=Schema([ColSpec("string", "user"), ColSpec("string", "item", required=False)]),
    outputs=Schema(
        [
            ColSpec("string", "user"),
            ColSpec("string", "item"),
            ColSpec("float", "score"),
            ColSpec("long", "rank", required=False),
            ColSpec("boolean", "known_user"),
            ColSpec("boolean", "known_item", required=False),
        ]
    ),
    params=ParamSchema([ParamSpec("n", "long", 10)]),
)


def log_model(client: mlflow.MlflowClient, run_id: str, model: Path) -> None:
    """Log the model file in the run's `model` folder, beside MLflow's description of it."""
    # Or MLflow would upload the pyproject.toml and uv.lock of whichever folder this is run in.
    os.environ.setdefault("MLFLOW_UV_AUTO_DETECT", "false")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*input example")  # which would be one of users' ids
        mlflow.pyfunc.save_model(
            folder,
            loader_module=__name__,
            mlflow_model=Model(ARTIFACT, run_id),
            signature=SIGNATURE,
            pip_requirements=[f"mlflow=={mlflow.__version__}", _own_requirement()],
        )
        client.log_artifact(run_id, str(model), ARTIFACT)
        client.log_artifacts(run_id, folder, ARTIFACT)


def _own_requirement() -> str:
    """Where this package was installed from. On PyPI its name might be someone else's."""
    origin = json.loads(metadata.distribution("mf_triton").read_text("direct_url.json") or "{}")
    if git := origin.get("vcs_info"):
        return f"mf_triton @ {git['vcs']}+{origin['url']}@{git['commit_id']}"
    return (
        f"mf_triton @ {origin['url']}" if origin else f"mf_triton=={metadata.version('mf_triton')}"
    )


class Served:
    """Scores the pairs of a table with an `item` column, and recommends for one without."""

    def __init__(self, path: str) -> None:
        self._model = MatrixFactorization.load(path)

    def predict(self, table: Any, params: dict[str, Any] | None = None) -> Any:
        if "item" in table:
            return self._model.predict_table(table["user"], table["item"]).to_pandas()
        return self._model.recommend(table["user"], (params or {}).get("n", 10)).to_pandas()


def _load_pyfunc(path: str) -> Served:
    return Served(path)
