"""Tracking to a real MLflow server, through a proxy that stands in for its bad moments."""

import os
import shutil
import subprocess
import threading
import time
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from mlflow import MlflowClient

from mf_triton.runs import COLOURS
from mf_triton.settings import METHODS, VARIANTS
from mf_triton.tracking import tracker as tracking
from tests.helpers import (
    MLFLOW,
    SMALL,
    during_training,
    free_port,
    metrics_in,
    running,
    wait_for,
)

QUICK = [*SMALL, "method=fp32", "train.epochs=3", "hydra.run.dir=run"]


@pytest.fixture(scope="module")
def server(tmp_path_factory, _empty_store):
    """The server's port."""
    folder, port = tmp_path_factory.mktemp("server"), free_port()
    shutil.copy(_empty_store, folder)
    options = "--backend-store-uri", "sqlite:///mlflow.db", "--host", "127.0.0.1", "--port", port
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    command = *MLFLOW, "server", *options, "--workers", 1
    with running(*command, env=environment, cwd=folder, stdout=subprocess.DEVNULL) as own:
        wait_for(f"http://127.0.0.1:{port}/health", own)
        yield port


class Forwarding(BaseHTTPRequestHandler):
    """Answers with the status that its server's `fault` gives for a path, or else passes it on."""

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.server.fault(self.path), b""
        if not status:
            with closing(HTTPConnection("127.0.0.1", self.server.target)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                status, answer = response.status, response.read()
        self.send_response(status)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST = do_PUT = do_PATCH = forward

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(server, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    with ThreadingHTTPServer(("127.0.0.1", 0), Forwarding) as own:
        own.target, own.fault = server, lambda path: None
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{own.server_port}")
        threading.Thread(target=own.serve_forever, args=(0.05,), daemon=True).start()
        yield own
        own.shutdown()


def tracked():
    """A client, the run in the folder `run`, and the files of its model."""
    client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    run = client.get_run(metrics_in("run")["run_id"])
    return client, run, [x.path for x in client.list_artifacts(run.info.run_id, "model")]


def test_a_run_and_its_model_can_be_told_from_others(train, proxy, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "remote")
    assert "Warning" not in train(*QUICK)
    client, run, files = tracked()
    assert client.get_experiment(run.info.experiment_id).name == "remote"
    assert run.info.status == "FINISHED" and run.info.artifact_uri.startswith("mlflow-artifacts:")
    assert run.data.tags["mlflow.runColor"] == COLOURS["fp32"]
    assert len(set(COLOURS.values())) == len(METHODS) + len(VARIANTS)
    assert run.inputs.dataset_inputs[0].dataset.name == "ratings.csv"
    assert min(run.data.metrics, key=lambda name: ("/" not in name, name)) == "curves/test_rmse"
    assert [x.step for x in client.get_metric_history(run.info.run_id, "final/test_rmse")] == [0]
    assert run.data.metrics["final/test_rmse"] == metrics_in("run")["test_rmse"]
    assert {"model/MLmodel", "model/model.safetensors"} <= {*files}


@pytest.mark.parametrize("status", [503, 429])
def test_a_busy_second_at_the_start_is_waited_out(train, proxy, monkeypatch, status):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "1")
    asked = []
    proxy.fault = lambda _: asked.append(time.time()) or (asked[-1] < asked[0] + 1 and status)
    assert "Warning" not in train(*QUICK)
    assert tracked()[1].info.status == "FINISHED"


def test_metrics_are_caught_up_after_a_longer_outage(train, proxy, monkeypatch):
    faults = iter([503, 503, None])

    def change():
        status = next(faults)
        proxy.fault = lambda _: status

    said = train(*during_training(monkeypatch, change), "hydra.run.dir=run")
    client, run, _ = tracked()
    assert said.count("will be sent later") == 1 and run.info.status == "FINISHED"
    assert len(client.get_metric_history(run.info.run_id, "test_rmse")) == 3


def test_a_server_that_goes_for_good_costs_only_the_tracking(train, proxy, monkeypatch):
    def vanish():
        proxy.shutdown()
        proxy.server_close()

    said = train(*during_training(monkeypatch, vanish), "hydra.run.dir=run")
    assert said.count("tracking has stopped") == 1 and len(metrics_in("run")["epochs"]) == 3
    assert "tracking has stopped" in train(*SMALL, "train.epochs=1")


def test_a_refused_upload_leaves_no_model_that_seems_whole(train, proxy):
    proxy.fault = lambda path: path.endswith("model.safetensors") and 413
    assert "did not take the run's files" in train(*QUICK)
    _, run, files = tracked()
    assert run.info.status == "FINISHED" and not files


def test_an_upload_that_hangs_costs_neither_the_closing_metrics_nor_the_end(
    train, proxy, monkeypatch
):
    monkeypatch.setattr(tracking, "UPLOAD_LIMIT", 0.5)
    released = threading.Event()
    proxy.fault = lambda path: path.endswith("model.safetensors") and released.wait(60) and 413
    assert "no answer" in train(*QUICK)
    run = tracked()[1]
    released.set()
    assert run.info.status == "FINISHED" and "final/test_rmse" in run.data.metrics


def test_a_server_that_never_answers(train, proxy, monkeypatch):
    monkeypatch.setattr(tracking, "SERVER_LIMIT", 0.5)
    proxy.fault = lambda _: time.sleep(1) or 400
    assert "no answer" in train(*QUICK)
    assert Path("run/model.safetensors").exists()
