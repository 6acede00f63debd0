"""A trained model as an MLflow pyfunc model, which `experiment/serving.py` loads."""

import json
import os
import tempfile
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import pandas as pd
from mlflow.entities import LoggedModelOutput
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

from mf_triton.data.ids import TEXT, as_ids
from mf_triton.errors import UserError
from mf_triton.model.estimator import MatrixFactorization
from mf_triton.model.inputs import is_row

ARTIFACT = "model"
# A filter can be given for one row as a column, or for all rows as a parameter.
FILTERS = ("candidates", "exclude")
FIELDS = ("user", "item", *FILTERS)  # the fields that a request's row may have
NOT_GIVEN = [""]  # No id is empty, so this tells a filter that is absent from one that is empty.
# The signature lists no inputs. If it did, MLflow would drop unknown fields before we could
# reject them.
SIGNATURE = ModelSignature(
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
    params=ParamSchema(
        [
            ParamSpec("n", "long", 10),
            *(ParamSpec(name, "string", NOT_GIVEN, (-1,)) for name in FILTERS),
        ]
    ),
)


def log_model(client: mlflow.MlflowClient, experiment: str, run_id: str, model: Path) -> None:
    """Log the model file with MLflow's description of it, as an artifact and a logged model.

    Programs look for the first, and the UI for the second. The logged model needs another name:
    with the artifact's, MLflow's client looks it up in the default store instead of its own.
    """
    logged = client.create_logged_model(experiment, "mf_triton", run_id).model_id
    # Otherwise MLflow would upload the pyproject.toml and uv.lock of the working folder.
    os.environ.setdefault("MLFLOW_UV_AUTO_DETECT", "false")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*input example")  # An example would hold users' ids.
        mlflow.pyfunc.save_model(
            folder,
            loader_module="mf_triton.experiment.serving",
            mlflow_model=Model(ARTIFACT, run_id, model_id=logged),
            signature=SIGNATURE,
            pip_requirements=[f"mlflow=={mlflow.__version__}", _own_requirement()],
        )
        client.log_model_artifact(logged, str(model))
        client.log_model_artifacts(logged, folder)
        client.log_artifact(run_id, str(model), ARTIFACT)
        client.log_artifacts(run_id, folder, ARTIFACT)
    client.finalize_logged_model(logged, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(logged, 0)])


def _own_requirement() -> str:
    """Return a pip requirement for this package, pointing to where it was installed from.

    The bare name is only a fallback, since on PyPI it might belong to someone else.
    """
    origin = json.loads(metadata.distribution("mf_triton").read_text("direct_url.json") or "{}")
    if git := origin.get("vcs_info"):
        return f"mf_triton @ {git['vcs']}+{origin['url']}@{git['commit_id']}"
    return (
        f"mf_triton @ {origin['url']}" if origin else f"mf_triton=={metadata.version('mf_triton')}"
    )


class Served:
    """The pyfunc model. It scores each row that has an `item`, and recommends for the others."""

    def __init__(self, path: str) -> None:
        self._model = MatrixFactorization.load(path)
        # Earlier releases logged models whose filters are empty when they are not given.
        specs = Model.load(path).signature.params if Path(path, "MLmodel").exists() else ()
        self._not_given = {spec.name: spec.default for spec in specs}

    def predict(self, request: Any, params: dict[str, Any] | None = None) -> Any:
        """Return a DataFrame of the scores and recommendations for a request's rows.

        `request` is a DataFrame or what converts to one, with columns from `FIELDS`. `params` may
        give the lists' length `n`, and filters that apply to every row.
        """
        table = _as_table(request)
        params, rows = params or {}, table.to_dict("records")
        is_pair = table["item"].notna() if "item" in table else pd.Series(False, table.index)
        has_filters = any(map(_own_filters, rows))
        if not has_filters and (is_pair.all() or not is_pair.any()):
            items = table["item"] if is_pair.any() else None
            return self._answer(table["user"], items, {}, params).to_pandas()
        answers = [
            self._answer([row["user"]], [row["item"]] if pair else None, row, params).to_pylist()
            for row, pair in zip(rows, is_pair, strict=True)
        ]
        found = pd.DataFrame([entry for answer in answers for entry in answer], dtype=object)
        return found.where(found.notna(), None)

    def _answer(self, users: Any, items: Any, row: dict[str, Any], params: dict[str, Any]) -> Any:
        """Return an Arrow table of scores for pairs, or of top-N lists if `items` is None.

        `users` and `items` are sequences of string ids. The filters in `row` are combined with
        those in `params`: exclusions are united, and candidates are intersected.
        """
        own = _own_filters(row)
        if items is not None:
            if own:
                raise UserError(f"A row with an item is scored, so it takes no {next(iter(own))}.")
            return self._model.predict_table(users, items)
        given = {name: list(params[name]) for name in FILTERS if name in params}
        shared = {x: ids for x, ids in given.items() if ids != self._not_given.get(x, NOT_GIVEN)}
        filters: dict[str, Any] = shared | own
        if "exclude" in own:
            filters["exclude"] = own["exclude"] + shared.get("exclude", [])
        if "candidates" in own.keys() & shared.keys():
            filters["candidates"] = list(set(own["candidates"]) & set(shared["candidates"]))
        return self._model.recommend(users, params.get("n", 10), **filters)


def _as_table(request: Any) -> pd.DataFrame:
    """Return a request's rows as a DataFrame.

    Raises an error for an unknown field, a missing user, or a user or item that is not a string.
    """
    if isinstance(request, dict):  # one row, or columns; MLflow has made arrays of either
        request = {name: x.tolist() if hasattr(x, "tolist") else x for name, x in request.items()}
        request = request if is_row(request.get("user")) else [request]
    table = pd.DataFrame(request)
    for name in (name for name in table.columns if name not in FIELDS):
        raise _refusal(f"A row has the field {name!r}, and may have only {', '.join(FIELDS)}.")
    if "user" not in table or table["user"].isna().any():
        raise _refusal("Every row needs a user.")
    for name in ("user", "item"):
        if name in table and not all(isinstance(x, str) for x in table[name].dropna().tolist()):
            raise _refusal(f"Send each {name} as a string.")
    return table


def _refusal(message: str) -> MlflowException:
    """Return an exception that MLflow's server answers with HTTP status 400."""
    return MlflowException.invalid_parameter_value(message)


def _own_filters(row: dict[str, Any]) -> dict[str, list[str]]:
    """Return the `candidates` and `exclude` that a row gives for itself, as lists of ids."""
    given = {name: row[name] for name in FILTERS if name in row}
    return {
        name: as_ids(ids, name).cast(TEXT).to_pylist()
        for name, ids in given.items()
        if is_row(ids) or pd.notna(ids)
    }
