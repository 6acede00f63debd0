"""A trained model as an MLflow pyfunc model. Logged models name this module, so it must stay."""

import json
import platform
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

from mf_triton.model.estimator import MatrixFactorization

ARTIFACT = "model"
_USER = {"type": "string", "name": "user", "required": True}
_ITEM = {"type": "string", "name": "item", "required": False}
_SIGNATURE = {
    "inputs": [_USER, _ITEM],
    "outputs": [
        _USER,
        _ITEM | {"required": True},
        {"type": "float", "name": "score", "required": True},
        {"type": "long", "name": "rank", "required": False},
        {"type": "boolean", "name": "known_user", "required": True},
        {"type": "boolean", "name": "known_item", "required": False},
    ],
    "params": [{"name": "n", "type": "long", "default": 10, "shape": None}],
}


def log_model(client: Any, run_id: str | None, model: Path) -> None:
    """Log the model under the run's `model` folder.

    The few files of MLflow's documented model format are written here, since importing
    `mlflow.pyfunc` to write them would take longer than a small run's training.
    """
    requirements = [f"mlflow=={metadata.version('mlflow')}", _own_requirement()]
    python = platform.python_version()
    flavor = {"loader_module": __name__, "data": model.name, "python_version": python}
    flavor_files = {"env": {"virtualenv": "python_env.yaml", "conda": "conda.yaml"}}
    documents = {
        "MLmodel": {
            "artifact_path": ARTIFACT,
            "run_id": run_id,
            "mlflow_version": metadata.version("mlflow"),
            "flavors": {"python_function": flavor | flavor_files},
            "signature": {part: json.dumps(schema) for part, schema in _SIGNATURE.items()},
        },
        "python_env.yaml": {
            "python": python,
            "build_dependencies": ["pip"],
            "dependencies": ["-r requirements.txt"],
        },
        "conda.yaml": {
            "channels": ["conda-forge"],
            "dependencies": [f"python={python}", "pip", {"pip": requirements}],
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, document in documents.items():
            Path(folder, name).write_text(json.dumps(document, indent=1))  # JSON is YAML
        Path(folder, "requirements.txt").write_text("\n".join(requirements) + "\n")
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
