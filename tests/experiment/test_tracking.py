"""Tracking to a local store, well and ill."""

import os
import shutil
import signal
import sqlite3
import urllib.error
import urllib.request
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from mf_triton.tracking import tracker as tracking
from mf_triton.tracking.store import open_experiment, tracking_uri
from tests.helpers import (
    COMMAND,
    SMALL,
    cold_cli,
    during_training,
    free_port,
    metrics_in,
    read_until,
    running,
)


def test_four_jobs_started_together_on_a_fresh_store():
    with ExitStack() as stack:
        jobs = [
            stack.enter_context(running(*COMMAND, *SMALL, "train.epochs=5", "method.groups=2"))
            for _ in range(4)
        ]
        assert ["Warning" in job.communicate()[1] or job.returncode for job in jobs] == [0] * 4
    client, experiment = open_experiment(tracking_uri(), "mf_triton")
    runs = client.search_runs([experiment])
    assert [len(client.get_metric_history(run.info.run_id, "test_rmse")) for run in runs] == [5] * 4
    assert (
        len({run.data.tags["folder"] for run in runs})
        == len(list(Path("outputs").glob("*/*/metrics.json")))
        == 4
    )


def test_a_locked_store(train, store, monkeypatch):
    with closing(sqlite3.connect("outputs/mlflow.db")) as other:

        def lock():
            monkeypatch.setattr(tracking, "CALL_LIMIT", 0.5)
            other.in_transaction or other.execute("BEGIN EXCLUSIVE")

        assert "tracking has stopped" in train(
            *during_training(monkeypatch, lock), "hydra.run.dir=run"
        )
    assert len(metrics_in("run")["epochs"]) == 3


def test_a_refused_upload(train, store):
    Path("outputs/mlartifacts").write_text("a file where the folder should be")
    assert "did not take the run's files" in train(*SMALL, "train.epochs=2", "hydra.run.dir=run")
    assert Path("run/model.safetensors").exists() and store[1]()[0].info.status == "FINISHED"


def test_a_password_reaches_the_store_and_is_written_nowhere(train, store, monkeypatch):
    uri, used = "postgresql://ann:s3cr3t@127.0.0.1/runs", []
    monkeypatch.setenv("MF_TRITON_TRACKING_URIS", "{}")
    monkeypatch.setattr(
        "mf_triton.tracking.client.tracking_uri",
        lambda chosen: used.append(tracking_uri(chosen)) or tracking_uri(),
    )
    common = [*SMALL, f"tracking.uri={uri}", "train.epochs=1", "checkpoint.every_seconds=0"]
    said = train("-m", *common, "seed=0", "hydra.sweep.dir=sweep")
    assert used == [uri] * 2 and "s3cr3t" not in said
    assert metrics_in("sweep/0")["settings"]["tracking"]["uri"] == uri.replace("s3cr3t", "***")
    assert not [
        path for path in Path().rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()
    ]


def test_the_store_may_be_moved_and_its_experiment_or_runs_deleted(train, store, monkeypatch):
    settings = *SMALL, "method=fp32", "train.epochs=1", "checkpoint.every_seconds=0"
    train(*settings, "hydra.run.dir=first")
    moved = Path("a%20b é").absolute()
    shutil.copytree(".", moved, ignore=shutil.ignore_patterns(moved.name))
    shutil.rmtree("outputs/mlartifacts")
    before = set(Path().iterdir())
    monkeypatch.chdir(moved)
    client, experiment = open_experiment(tracking_uri(), "mf_triton")
    first = metrics_in("first")["run_id"]
    assert {file.path for file in client.list_artifacts(first)} >= {"metrics.json"}
    client.delete_experiment(experiment)
    assert "Warning" not in train(*settings, "hydra.run.dir=second")
    assert [run.info.run_id for run in client.search_runs([experiment])] == [
        metrics_in("second")["run_id"]
    ]
    assert "Warning" not in train("resume=first", "train.epochs=2")
    assert "tracked as a new one" in train(
        "resume=second",
        "train.epochs=2",
        f"tracking.uri=sqlite:///{moved.parent}/outputs/mlflow.db",
    )
    assert len(store[0].get_metric_history(metrics_in("second")["run_id"], "lr")) == 2
    assert {Path(path.name) for path in moved.parent.iterdir()} == before


def test_a_registered_model_follows_its_store_and_other_peoples_paths_stay(train, store):
    client = store[0]
    theirs = Path("team/mlartifacts").absolute().as_uri()
    their_run = client.create_run(client.create_experiment("theirs", theirs)).info.run_id
    client.log_text(their_run, "kept", "note.txt")
    train(*SMALL, "train.epochs=1", "hydra.run.dir=run")
    client.create_registered_model("shop")
    client.create_model_version(
        "shop", client.get_run(metrics_in("run")["run_id"]).info.artifact_uri + "/model"
    )
    Path("outputs").rename("moved")
    client, _ = open_experiment(f"sqlite:///{Path('moved/mlflow.db').absolute()}", "mf_triton")
    place = client.get_model_version_download_uri("shop", "1").removeprefix("file://")
    assert Path(place, "MLmodel").is_file()
    assert client.get_experiment_by_name("theirs").artifact_location == theirs
    assert [file.path for file in client.list_artifacts(their_run)] == ["note.txt"]


def test_a_store_whose_making_was_cut_short_is_made_again(train, monkeypatch):
    from mlflow.store.db import utils

    def fill_the_disk(_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(utils, "_upgrade_db", fill_the_disk)
        assert "tracking has stopped" in train(*SMALL, "train.epochs=1")
    assert not Path("outputs/mlflow.db").exists()
    assert "Warning" not in train(*SMALL, "train.epochs=1")


def test_a_new_command_tracks_its_run_to_the_end_or_to_its_interruption(store):
    cold_cli(*SMALL, "hydra.run.dir=whole")
    (run,) = store[1]()
    assert run.info.status == "FINISHED"
    assert len([*Path("outputs").rglob("model.safetensors")]) == 1
    assert Path("whole/groups.svg").exists()

    endless = *COMMAND, *SMALL, "train.epochs=100000"
    with running(*endless, start_new_session=True) as process:
        read_until(process, "epoch")
        os.killpg(process.pid, signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert store[1]()[1].info.status == "KILLED"


def test_a_run_that_is_interrupted_while_the_store_opens_ends_quietly(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(tracking.RunClient, "import_mlflow", interrupt)
    said = []
    tracker = tracking.Tracker(tracking.TrackingSettings(), said.append)
    with pytest.raises(KeyboardInterrupt):
        tracker.open("run", {}, {})
    tracker.end("KILLED")
    assert not said


def test_the_uis_address_is_printed_when_it_answers(store):
    port = free_port()
    with running(*COMMAND, "ui", "--port", port) as process:
        read_until(process, f"The MLflow UI is at http://127.0.0.1:{port}")
        with urllib.request.urlopen(f"http://127.0.0.1:{port}", timeout=5) as page:
            assert page.status == 200
