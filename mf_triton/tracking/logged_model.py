"""Logging a trained model as an MLflow pyfunc model, which brings its own scoring code."""

import hashlib
import os
import shutil
import tempfile
import uuid
import warnings
from functools import cache
from importlib import metadata
from pathlib import Path

import mlflow.pyfunc
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

from mf_triton.errors import UserError
from mf_triton.estimator import MatrixFactorization
from mf_triton.model.file import FILE_NAME
from mf_triton.tracking import served

ARTIFACT, DESCRIPTION = "model", "MLmodel"
# The source that a logged model carries, so that it runs where this package is not installed.
CARRIED = ("model/*.py", "errors.py", "files.py", "machine.py", "pieces.py", "tracking/served.py")
# The libraries that the carried source imports.
REQUIREMENTS = (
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
            ColSpec("string", "term", required=False),
            ColSpec("double", "part", required=False),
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


def log_model(model: MatrixFactorization) -> str:
    """Log a fitted model, ready to serve, in the active MLflow run. Return its `runs:/` URI."""
    if not isinstance(model, MatrixFactorization):
        raise UserError(f"log_model takes a MatrixFactorization, and not {type(model).__name__}.")
    if (run := mlflow.active_run()) is None:
        raise UserError("log_model needs an active run. Call it inside `with mlflow.start_run():`.")
    client, run_id = mlflow.MlflowClient(), run.info.run_id
    if any(x.path == f"{ARTIFACT}/{DESCRIPTION}" for x in client.list_artifacts(run_id, ARTIFACT)):
        raise UserError(
            "This run has a model already, which would be lost. Log each model in a run of its "
            "own, as inside `with mlflow.start_run(nested=True):`."
        )
    with tempfile.TemporaryDirectory() as folder:
        model.save(file := Path(folder, FILE_NAME))
        upload_model(client, run_id, file)
    return f"runs:/{run_id}/{ARTIFACT}"


def upload_model(client: mlflow.MlflowClient, run_id: str, model: Path) -> None:
    """Upload a model file and what serves it, as the run's artifact `model`.

    The file `MLmodel` goes last, so a model whose upload has failed is not taken for a whole one.
    """
    template = Path(_template().name)
    about = Model.load(template / DESCRIPTION)
    about.run_id, about.model_uuid = run_id, uuid.uuid4().hex
    about.utc_time_created = Model().utc_time_created
    client.log_artifact(run_id, str(model), ARTIFACT)
    client.log_artifacts(run_id, str(template / ARTIFACT), ARTIFACT)
    client.log_text(run_id, about.to_yaml(), f"{ARTIFACT}/{DESCRIPTION}")


@cache
def _template() -> tempfile.TemporaryDirectory[str]:
    """Return a folder with the description of a model, and the files that all models share.

    MLflow takes longer to write those than a small model takes to train, so a sweep does it once.
    """
    template = tempfile.TemporaryDirectory()
    shared = Path(template.name, ARTIFACT)
    describe_model(shared)
    (shared / DESCRIPTION).rename(shared.with_name(DESCRIPTION))
    return template


def describe_model(folder: Path) -> None:
    """Write into an empty folder all that a pyfunc model has beside its model file."""
    # Otherwise MLflow would upload the pyproject.toml and uv.lock of the working folder.
    os.environ.setdefault("MLFLOW_UV_AUTO_DETECT", "false")
    with tempfile.TemporaryDirectory() as code, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*input example")  # An example would hold users' ids.
        package = _copy_source(Path(code))
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module=f"{package.name}.{served.__name__.partition('.')[2]}",
            code_paths=[str(package)],
            mlflow_model=Model(ARTIFACT),
            model_config=served.LIMITS,
            signature=SIGNATURE,
            pip_requirements=[f"{name}=={metadata.version(name)}" for name in REQUIREMENTS],
        )


def _copy_source(folder: Path) -> Path:
    """Copy the carried source into a new package inside `folder`, and return the package's folder.

    Its name has a hash of the source, so that it hides no installed release, and models of
    different releases load in one process.
    """
    root = Path(__file__).parents[1]
    files = sorted(file for pattern in CARRIED for file in root.glob(pattern))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
    package = folder / f"{root.name}_{digest[:12]}"
    for file in files:
        copied = package / file.relative_to(root)
        copied.parent.mkdir(parents=True, exist_ok=True)
        copied.with_name("__init__.py").write_text('"""A part of mf_triton."""\n')
        shutil.copyfile(file, copied)
    return package
