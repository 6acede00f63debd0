"""Finding and opening MLflow's tracking store."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from filelock import FileLock

from mf_triton.tracking import passwords

OUTPUTS, ARTIFACTS = Path("outputs"), "mlartifacts"
MOST_RUNS = 50_000  # MLflow's limit on a search

# MLflow reads these when it is imported. Left alone, it retries a dead server for minutes. With
# these it tries again at once, and after 2 and 6 seconds.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "1")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0.1")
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


def follow_store(database: Path) -> None:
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
        follow_store(database)
        return found
