"""Serving MLflow's UI for the local store."""

import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil

from mf_triton.errors import UserError
from mf_triton.tracking import passwords
from mf_triton.tracking.store import database_of, follow_store, tracking_uri

LOOPBACK = "127.0.0.1"


def _latest_runs(database: Path) -> str:
    """Return the UI's URL path for the runs of the most recently used experiment, or "".

    The UI's front page shows traces rather than runs.
    """
    follow_store(database)
    with closing(sqlite3.connect(database)) as store:
        query = (
            "SELECT experiment_id FROM runs WHERE lifecycle_stage = 'active' ORDER BY start_time"
        )
        latest = store.execute(query + " DESC").fetchone()
    return f"/#/experiments/{latest[0]}/runs?workflowType=machine_learning" if latest else ""


def serve_ui(port: int) -> None:
    """Run the MLflow UI on loopback only, and print its address once it answers.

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
    print("Starting the MLflow UI, which takes a few seconds.", file=sys.stderr, flush=True)
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    os.environ["MLFLOW_BACKEND_STORE_URI"] = uri  # An argument would show its password to all.
    options = ["--host", LOOPBACK, "--port", str(port), "--workers", "1"]
    with subprocess.Popen([sys.executable, "-m", "mlflow", "ui", *options]) as server:
        signal.signal(signal.SIGTERM, lambda *_: _stop(server))
        try:
            while server.poll() is None and not _answers(port):
                time.sleep(0.2)
            if server.returncode is None:
                print(f"The MLflow UI is at {address}", file=sys.stderr, flush=True)
            if server.wait() > 0:
                raise UserError("The MLflow UI has stopped, for the reason above.")
        finally:
            _stop(server)


def _answers(port: int) -> bool:
    """Return whether the server on this port of loopback is ready."""
    with suppress(OSError, HTTPException), closing(HTTPConnection(LOOPBACK, port, 1)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def _stop(server: subprocess.Popen[bytes]) -> None:
    """Terminate MLflow's command and the web server that it started, if they still run."""
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(server.pid).children() if server.returncode is None else ():
            child.terminate()
    server.terminate()
