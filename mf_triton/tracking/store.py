"""Finding and opening MLflow's tracking store, and serving its UI."""

import os
import socket
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from filelock import FileLock

from mf_triton.errors import UserError
from mf_triton.tracking import passwords

OUTPUTS, ARTIFACTS = Path("outputs"), "mlartifacts"
MOST_RUNS = 50_000  # MLflow's limit on a search
LOOPBACK = "127.0.0.1"

# MLflow reads these when it is imported. Left alone, it retries a dead server for minutes.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")


def tracking_uri(chosen: str | None = None) -> str:
    """Return the chosen URI, or else `MLFLOW_TRACKING_URI`, or else the local SQLite store's."""
    from sqlalchemy import URL

    return (
        (chosen and passwords.reveal(chosen))
        or os.environ.get("MLFLOW_TRACKING_URI")
        or str(URL.create("sqlite", database=str(OUTPUTS.absolute() / "mlflow.db")))
    )


def database_of(uri: str) -> Path | None:
    """Return the path of a SQLite URI's database, or None for any other kind of URI."""
    from sqlalchemy import make_url

    return Path(make_url(uri).database or "").absolute() if uri.startswith("sqlite:///") else None


def _follow_store(database: Path) -> None:
    """Update the artifact paths in a SQLite store if its folder has moved.

    MLflow records absolute paths, which would still point to the old place.
    """
    here = (database.parent / ARTIFACTS).as_uri()
    places = {
        "experiments": "artifact_location",
        "runs": "artifact_uri",
        "logged_models": "artifact_location",
    }
    with closing(sqlite3.connect(database)) as store, store:
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location GLOB ?"
        for (old,) in store.execute(query, [f"file:*/{ARTIFACTS}"]).fetchall():
            for table, column in places.items() if old != here else ():
                store.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", [old, here])


def open_experiment(uri: str, name: str) -> tuple[Any, str]:
    """Return a client and the id of an experiment, which is created or restored if needed."""
    from mlflow import MlflowClient
    from mlflow.entities import ViewType
    from mlflow.exceptions import MlflowException

    def find_or_create(artifacts: str | None) -> tuple[Any, str]:
        client = MlflowClient(uri)
        if found := client.get_experiment_by_name(name):
            if found.lifecycle_stage == "deleted":  # It keeps its name until it is purged.
                runs = client.search_runs(
                    [found.experiment_id], "", ViewType.DELETED_ONLY, MOST_RUNS
                )
                client.restore_experiment(found.experiment_id)
                for run in runs:
                    client.delete_run(run.info.run_id)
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
        found = find_or_create((database.parent / ARTIFACTS).as_uri())
        _follow_store(database)
        return found


def _latest_runs(database: Path) -> str:
    """Return the UI's URL path for the runs of the most recently used experiment, or "".

    The UI's front page shows traces rather than runs.
    """
    _follow_store(database)
    with closing(sqlite3.connect(database)) as store:
        query = (
            "SELECT experiment_id FROM runs WHERE lifecycle_stage = 'active' ORDER BY start_time"
        )
        latest = store.execute(query + " DESC").fetchone()
    return f"/#/experiments/{latest[0]}/runs?workflowType=machine_learning" if latest else ""


def serve_ui(port: int) -> None:
    """Replace this process with the MLflow UI, listening on loopback only.

    If the runs are on a tracking server, print that server's address instead.
    """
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
    address = f"http://{LOOPBACK}:{port}{_latest_runs(database) if database else ''}"
    print(f"The MLflow UI is starting at {address}", file=sys.stderr, flush=True)
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    os.environ["MLFLOW_BACKEND_STORE_URI"] = uri  # An argument would show its password to all.
    options = ["--host", LOOPBACK, "--port", str(port), "--workers", "1"]
    os.execv(sys.executable, [sys.executable, "-m", "mlflow", "ui", *options])
