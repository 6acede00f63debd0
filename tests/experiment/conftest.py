import logging
import shutil
import signal
import sys
from pathlib import Path

import pytest

from mf_triton.cli.main import main
from mf_triton.reports import comparison
from mf_triton.tracking.store import open_experiment, tracking_uri
from tests.helpers import write_ratings


@pytest.fixture(autouse=True)
def _ratings(_in_an_empty_folder):
    write_ratings()


@pytest.fixture
def train(monkeypatch, capfd):
    """The command line, in this process to save starting another. Returns what it said."""
    monkeypatch.setattr(sys, "argv", ["mf-triton"])
    monkeypatch.setattr(logging.root, "handlers", [])
    handler = signal.getsignal(signal.SIGTERM)

    def run(*arguments, status=0):
        found, said = main(list(map(str, arguments))), capfd.readouterr().err
        assert found == status, said
        return said

    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture(scope="session")
def _empty_store(tmp_path_factory):
    from mlflow import MlflowClient

    database = tmp_path_factory.mktemp("store") / "mlflow.db"
    MlflowClient(f"sqlite:///{database}").search_experiments()
    return database


@pytest.fixture
def store(_empty_store):
    """The default store, ready made: a client, and a function that lists its runs."""
    Path("outputs").mkdir(exist_ok=True)
    shutil.copy(_empty_store, "outputs/mlflow.db")
    client, experiment = open_experiment(tracking_uri(), "mf_triton")
    return client, lambda: client.search_runs([experiment], order_by=["start_time ASC"])


@pytest.fixture
def undrawn(monkeypatch):
    """Reports and jobs without their figures, which take most of a small sweep's time."""
    monkeypatch.setattr("mf_triton.experiment.results.draw_groups", lambda _: "<svg/>")
    monkeypatch.setattr(comparison, "draw", lambda *_: ())
