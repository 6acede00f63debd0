"""Finding and opening MLflow's tracking store."""

import os
import secrets
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from filelock import FileLock

from mf_triton.tracking import passwords

OUTPUTS, ARTIFACTS = Path("outputs"), "mlartifacts"
MOST_RUNS = 50_000  # MLflow's limit on a search
PATHS = (  # the tables and columns in which a store has the paths of artifacts
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)

# MLflow reads these when it is imported. Left alone, it retries a dead server for minutes. With
# these it tries again at once, and after 2 and 6 seconds.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "1")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0.1")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")


def tracking_uri(chosen: str | None = None) -> str:
    """Return the chosen URI, or else `MLFLOW_TRACKING_URI`, or else the local SQLite store's."""
    return (
        (chosen and passwords.reveal(chosen))
        or os.environ.get("MLFLOW_TRACKING_URI")
        or _uri_of(OUTPUTS.absolute() / "mlflow.db")
    )


def _uri_of(database: Path) -> str:
    from sqlalchemy import URL

    return str(URL.create("sqlite", database=str(database)))


def database_of(uri: str) -> Path | None:
    """Return the path of a SQLite URI's database, or None for any other kind of URI."""
    from sqlalchemy import make_url

    return Path(make_url(uri).database or "").absolute() if uri.startswith("sqlite:///") else None


def follow_store(database: Path) -> None:
    """Update the artifact paths in a SQLite store that was moved or copied with its artifacts.

    MLflow records absolute paths, which would still point to the old place. A folder counts as
    moved only if the artifacts of one of its runs are now beside the database.
    """
    here = database.parent / ARTIFACTS
    with closing(sqlite3.connect(database)) as store, store:
        runs = store.execute(
            "SELECT artifact_location, run_uuid FROM experiments JOIN runs USING (experiment_id) "
            "WHERE artifact_location GLOB ? AND artifact_location != ?",
            [f"file:*/{ARTIFACTS}", here.as_uri()],
        )
        for old in {folder for folder, run in runs if (here / run).is_dir()}:
            for table, column in PATHS:
                store.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE instr({column} || '/', :old || '/') = 1",
                    {"old": old, "new": here.as_uri()},
                )


def _create_store(database: Path) -> None:
    """Make a store's tables under another name, since MLflow cannot open a half-made store."""
    from mlflow import MlflowClient

    folder = database.with_name(f".{database.name}.new")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        unfinished = folder / secrets.token_hex(4)  # MLflow remembers each store by its path.
        MlflowClient(_uri_of(unfinished)).search_experiments()
        unfinished.replace(database)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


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
        if not database.exists():
            _create_store(database)
        found = find_or_create((database.parent / ARTIFACTS).as_uri())
        follow_store(database)
        return found
