"""Tracking against real stores and servers, well and ill."""

import json
import os
import shutil
import signal
import socket
import sqlite3
import sys
import urllib.error
import urllib.request
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient

from mf_triton import MatrixFactorization
from mf_triton.experiment.job import Job
from mf_triton.tracking import tracker as tracking
from mf_triton.tracking.store import open_experiment, tracking_uri
from tests.helpers import (
    COMMAND,
    SMALL,
    cold_cli,
    free_port,
    kill,
    metrics_in,
    read_until,
    running,
    wait_for,
)

MLFLOW = [sys.executable, "-m", "mlflow"]


def during_training(monkeypatch, action):
    checkpoint = Job._checkpoint
    monkeypatch.setattr(Job, "_checkpoint", lambda *given: (action(), checkpoint(*given)))
    monkeypatch.setattr(tracking, "FLUSH_SECONDS", 0)
    return [*SMALL, "train.epochs=3", "checkpoint.every_seconds=0"]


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


def test_a_server_gets_a_run_and_may_vanish_during_the_next(train, store, monkeypatch):
    port = free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"http://127.0.0.1:{port}")
    options = [
        "--backend-store-uri",
        "sqlite:///outputs/mlflow.db",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--workers",
        1,
    ]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with running(*MLFLOW, "server", *options, env=environment) as server:
        wait_for(f"{uri}/health", server)
        assert "Warning" not in train(
            *SMALL, "train.epochs=2", "tracking.experiment=remote", "hydra.run.dir=first"
        )
        run = MlflowClient(uri).get_run(metrics_in("first")["run_id"])
        (output,) = run.outputs.model_outputs
        assert MlflowClient(uri).get_logged_model(output.model_id).status == "READY"
        assert run.info.status == "FINISHED" and run.info.artifact_uri.startswith(
            "mlflow-artifacts:"
        )
        said = train(*during_training(monkeypatch, lambda: kill(server)), "hydra.run.dir=second")
    assert said.count("tracking has stopped") == 1 and len(metrics_in("second")["epochs"]) == 3
    assert "tracking has stopped" in train(*SMALL, "train.epochs=1")


def test_a_server_that_never_answers(train, monkeypatch):
    monkeypatch.setattr(tracking, "SERVER_LIMIT", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        assert "no answer" in train(
            *SMALL, f"tracking.uri=http://127.0.0.1:{mute.getsockname()[1]}", "hydra.run.dir=run"
        )
    assert Path("run/model.safetensors").exists()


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


def test_a_logged_model_is_served_with_the_librarys_numbers(train, store):
    Path("pyproject.toml").write_text("[project]\nname = 'private'\n")
    Path("uv.lock").write_text("version = 1\n")
    train(*SMALL, "hydra.run.dir=run")
    logged = {file.path for file in store[0].list_artifacts(metrics_in("run")["run_id"], "model")}
    names = "MLmodel", "model.safetensors", "conda.yaml", "python_env.yaml", "requirements.txt"
    assert logged == {f"model/{name}" for name in names}
    model, port = MatrixFactorization.load("run"), free_port()
    environment = os.environ | {
        "MLFLOW_TRACKING_URI": tracking_uri(),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    options = [
        "-m",
        f"runs:/{metrics_in('run')['run_id']}/model",
        "--env-manager",
        "local",
        "-h",
        "127.0.0.1",
        "-p",
        port,
    ]

    def ask(**body):
        url, headers = f"http://127.0.0.1:{port}/invocations", {"Content-Type": "application/json"}
        with urllib.request.urlopen(
            urllib.request.Request(url, json.dumps(body).encode(), headers)
        ) as answer:
            return json.load(answer)["predictions"]

    with running(*MLFLOW, "models", "serve", *options, env=environment) as server:
        wait_for(f"http://127.0.0.1:{port}/ping", server)
        scores = ask(
            dataframe_records=[{"user": "u1", "item": "007"}, {"user": "new", "item": "007"}]
        )
        lists = ask(dataframe_records=[{"user": "u1"}, {"user": "u2"}], params={"n": 3})
        rows = [{"user": "u1", "exclude": "001"}, {"user": "u2", "item": "007"}]
        rows.append({"user": "u3", "candidates": ["002", "004"]})
        mixed = ask(dataframe_records=rows, params={"candidates": ["001", "002", "003"]})
        assert ask(dataframe_records=[{"user": "u1"}], params={"candidates": []}) == []
        assert ask(inputs={"user": "u1", "item": "007"}) == scores[:1]
        columns = {"columns": ["user", "item"], "data": [["u1", "007"]]}
        assert (
            ask(dataframe_split=columns)
            == ask(inputs={"user": ["u1"], "item": ["007"]})
            == scores[:1]
        )
        for row, cause in (
            ({"user": None}, "needs a user"),
            ({"user": "u1", "history": ["001"]}, "has the field 'history'"),
            ({"user": "u1", "item": 7}, "as a string"),
        ):
            with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
                ask(dataframe_records=[{"user": "u2"}, row])
            assert cause in refusal.value.read().decode()
    assert np.array_equal([row["score"] for row in scores], model.predict(["u1", "new"], "007"))
    assert lists == model.recommend(["u1", "u2"], 3).to_pylist()
    wanted = model.recommend("u1", candidates=["002", "003"]).to_pylist()
    wanted += model.predict_table("u2", "007").to_pylist()
    wanted += model.recommend("u3", candidates=["002"]).to_pylist()
    assert [{k: v for k, v in row.items() if v is not None} for row in mixed] == wanted != []


def test_a_password_reaches_the_store_and_is_written_nowhere(
    train, store, in_one_process, monkeypatch
):
    uri, used = "postgresql://ann:s3cr3t@127.0.0.1/runs", []
    monkeypatch.setenv("MF_TRITON_TRACKING_URIS", "{}")
    monkeypatch.setattr(
        tracking,
        "tracking_uri",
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


def test_a_new_command_tracks_its_run_to_the_end_or_to_its_interruption(store):
    cold_cli(*SMALL, "hydra.run.dir=whole")
    (run,) = store[1]()
    assert run.info.status == "FINISHED" and run.outputs.model_outputs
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

    monkeypatch.setattr(tracking, "import_module", interrupt)
    said = []
    tracker = tracking.Tracker(tracking.TrackingSettings(), said.append)
    with pytest.raises(KeyboardInterrupt):
        tracker.open("run", {}, {})
    tracker.end("KILLED")
    assert not said
