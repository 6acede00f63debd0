"""Distributed jobs from the command line, and their failures."""

import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from mf_triton import MatrixFactorization
from mf_triton.experiment.job import resume_advice
from mf_triton.runs import Run
from mf_triton.settings import Settings
from mf_triton.tracking.store import open_experiment, tracking_uri
from mf_triton.training.checkpoints import read_header
from tests.helpers import (
    COMMAND,
    SMALL,
    UNTRACKED,
    cli,
    metrics_in,
    read_until,
    running,
    write_ratings,
)

ENDLESS = ["train.epochs=100000", "checkpoint.every_seconds=0", "hydra.run.dir=run", "backend=cpu"]


@pytest.fixture(autouse=True)
def _ratings(_in_an_empty_folder):
    write_ratings()


def worker(process, rank):
    """A worker's process, known by its sockets, and all that the launcher has started."""
    family = psutil.Process(process.pid).children(recursive=True)
    workers = [member for member in family if member.net_connections()]
    assert all(
        c.laddr.ip.endswith("127.0.0.1") for member in workers for c in member.net_connections()
    )
    return sorted(workers, key=lambda member: member.create_time())[rank], family


def test_a_dead_worker_is_named_and_the_job_resumes_with_another_number():
    header, *lines = Path("ratings.csv").read_text().splitlines(keepends=True)
    Path("parts").mkdir()
    for n in range(4):
        Path(f"parts/part-{n}.csv").write_text("".join([header, *lines[n::4]]))
    settings = "dataset.path=parts", "distributed=parameter_server", "method.groups=3"
    with running(*COMMAND, *SMALL, *ENDLESS, *settings) as process:
        read_until(process, "epoch      3/")
        victim, family = worker(process, 1)
        victim.kill()
        said = process.communicate(timeout=120)[1]
    assert process.returncode == 1 and f"Worker 1 (process {victim.pid}) died with SIGKILL" in said
    assert all(member.status() == "zombie" for member in psutil.wait_procs(family, 20)[1])

    history = read_header("run")["trainer"]["history"]
    cli("resume=run", "distributed.workers=3", f"train.epochs={len(history) + 5}")
    metrics = metrics_in("run")
    assert metrics["epochs"][: len(history)] == history and metrics["distributed"]["workers"] == 3
    assert metrics["epochs"][len(history)]["train_rmse"] < history[-1]["train_rmse"]
    assert (
        -MatrixFactorization.load("run").score("ratings.csv")
        < metrics["epochs"][-1]["train_rmse"] * 1.1
    )
    client, experiment = open_experiment(tracking_uri(), "mf_triton")
    (run,) = client.search_runs([experiment])
    assert run.info.status == "FINISHED" and run.data.metrics["exchange/bytes"] > 0


def test_two_workers_stored_checkpoint_gives_one_worker_their_model():
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v2/sharded", ".", dirs_exist_ok=True)
    cli("resume=.", "distributed.workers=1", "hydra.run.dir=again")
    wanted, found = (MatrixFactorization.load(folder) for folder in (".", "again"))
    trained = len(wanted.user_factors())  # Users of the held-out rows now follow these.
    assert wanted.user_factors() == found.user_factors()[:trained]
    assert wanted.item_factors() == found.item_factors()


def test_a_signal_to_the_launcher_checkpoints():
    with running(
        *COMMAND, *UNTRACKED, *ENDLESS, "checkpoint.every_seconds=999", "distributed=gasgd"
    ) as process:
        read_until(process, "epoch")
        process.send_signal(signal.SIGTERM)
        said = process.communicate(timeout=120)[1]
    assert process.returncode == 143 and "resume=run" in said and read_header("run")["trainer"]


def test_only_a_checkpoint_that_exists_is_advised():
    run = Run(Settings(resume="old"), Path("new").absolute())
    assert "no checkpoint" in resume_advice(run)
    for folder in ("old", "new"):
        Path(folder).mkdir()
        Path(folder, "checkpoint.safetensors").touch()
        assert resume_advice(run).endswith(f"checkpoint:\n  python -m mf_triton resume={folder}")


def test_a_users_mistake_comes_back_from_the_workers():
    Path("ratings.csv").write_text("1,2,4\n1,3,\n")
    assert "line 2" in cli(*UNTRACKED, "distributed=gasgd", status=1)


def test_a_failure_in_a_servers_thread_ends_the_job():
    Path("broken.py").write_text(
        "from mf_triton.cli.main import program\n"
        "from mf_triton.distributed.server import Server\n"
        "Server._serve = lambda self: bytes(2**60)\n"
        "if __name__ == '__main__':\n"
        "    program()\n"
    )
    with running(
        sys.executable, "broken.py", *UNTRACKED, "distributed=parameter_server"
    ) as process:
        said = process.communicate(timeout=120)[1]
    assert process.returncode == 1 and "MemoryError" in said and "Error: Worker" in said
