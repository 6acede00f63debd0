"""Where MLflow keeps runs, and opening that place."""

import os
import socket
import sys
from pathlib import Path
from typing import Any

from filelock import FileLock

from mf_triton.errors import UserError
from mf_triton.experiment import passwords

OUTPUTS = Path("outputs")
LOOPBACK = "127.0.0.1"

# MLflow reads these when it is imported. Left alone, it retries a dead server for minutes.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")


def tracking_uri(chosen: str | None = None) -> str:
    return (
        (chosen and passwords.reveal(chosen))
        or os.environ.get("MLFLOW_TRACKING_URI")
        or f"sqlite:///{OUTPUTS.absolute() / 'mlflow.db'}"
    )


def database_of(uri: str) -> Path | None:
    return (
        Path(uri.removeprefix("sqlite:///").partition("?")[0]).absolute()
        if uri.startswith("sqlite:///")
        else None
    )


def open_experiment(uri: str, name: str) -> tuple[Any, str]:
    """A client, and the id of an experiment, which is made if need be."""
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    def find_or_create(artifacts: str | None) -> tuple[Any, str]:
        client = MlflowClient(uri)
        if found := client.get_experiment_by_name(name):
            return client, found.experiment_id
        try:
            return client, client.create_experiment(name, artifacts)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            return find_or_create(artifacts)

    if (database := database_of(uri)) is None:
        return find_or_create(None)
    database.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{database}.lock"):  # Two processes that create one store both crash.
        return find_or_create((database.parent / "mlartifacts").as_uri())


def serve_ui(port: int) -> None:
    """Become the MLflow UI, on loopback."""
    uri = tracking_uri()
    if uri.startswith("http"):
        print(
            f"The runs are on a server, which has its own UI: {passwords.masked(uri)}",
            file=sys.stderr,
        )
        return
    if (database := database_of(uri)) and not database.exists():
        raise UserError(f"There are no tracked runs at {database}. Train first, from this folder.")
    try:
        socket.create_server((LOOPBACK, port)).close()
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot use port {port}: {error}. Choose another with --port.") from error
    print(f"The MLflow UI is starting at http://{LOOPBACK}:{port}", file=sys.stderr, flush=True)
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    options = [
        "--backend-store-uri",
        uri,
        "--host",
        LOOPBACK,
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    os.execv(sys.executable, [sys.executable, "-m", "mlflow", "ui", *options])
