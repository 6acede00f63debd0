"""Jobs and sweeps under other launchers: torchrun, joblib and submitit."""

import os
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from mf_triton.experiment import torchrun
from mf_triton.runs import Run
from mf_triton.settings import Settings
from mf_triton.training.checkpoints import read_header, write_checkpoint
from tests.helpers import (
    COMMAND,
    UNTRACKED,
    cold_cli,
    free_port,
    metrics_in,
    read_until,
    running,
    write_ratings,
)

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
SWEEP = ["-m", *UNTRACKED, "method=fp32", "backend=cpu", "hydra.sweep.dir=sweep"]


@pytest.fixture(autouse=True)
def _ratings(_in_an_empty_folder, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    write_ratings()


def test_two_agents_restart_from_the_checkpoint_after_a_worker_freezes():
    nodes = "--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"
    nodes += f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-conf=last_call_timeout=1"
    settings = "distributed=gasgd", "distributed.timeout_seconds=4", "checkpoint.every_seconds=0"
    command = *TORCHRUN, *nodes, "-m", "mf_triton", *UNTRACKED, *settings, "train.epochs=40"
    with ExitStack() as stack:
        agents = [stack.enter_context(running(*command)) for _ in range(2)]
        ranks = {}
        while len(ranks) < 2:
            time.sleep(0.1)
            for agent in agents:
                assert agent.poll() is None, agent.stderr.read()
                for child in psutil.Process(agent.pid).children():
                    if rank := child.environ().get("RANK"):
                        ranks[rank] = agent, child
        (leader, _), (other, frozen) = ranks["0"], ranks["1"]
        read_until(leader, "epoch  2/")
        frozen.suspend()
        read_until(leader, "Worker 0 lost contact with worker 1")
        frozen.kill()
        said = leader.communicate(timeout=200)[1]
        assert (leader.returncode, other.wait(60)) == (0, 0) and "Resuming after epoch" in said
    (folder,) = Path("outputs").glob("20*/*")
    assert [epoch["epoch"] for epoch in metrics_in(folder)["epochs"]] == list(range(1, 41))


def test_a_sweep_under_torchrun_runs_each_job_once():
    node = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    jobs = *SWEEP[:-1], "distributed=gasgd", "train.epochs=2", "seed=0,1"
    with running(*TORCHRUN, *node, "-m", "--", "mf_triton", *jobs) as agent:
        said = agent.communicate(timeout=200)[1]
    assert agent.returncode == 0, said
    (sweep,) = Path("outputs").glob("20*/*")
    assert [metrics_in(sweep / job)["distributed"]["workers"] for job in "01"] == [2, 2]


def test_a_distributed_job_under_joblib():
    launcher = "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"
    cold_cli(*SWEEP, *launcher, "distributed=gasgd", "train.epochs=2")
    assert metrics_in("sweep/0")["distributed"]["workers"] == 2


def test_a_job_that_submitit_requeues_resumes():
    pytest.importorskip("submitit")
    settings = "hydra/launcher=submitit_local", "checkpoint.every_seconds=0", "train.epochs=400"
    with running(*COMMAND, *SWEEP, *settings, env=os.environ) as sweep:
        checkpoint = Path("sweep/0/checkpoint.safetensors")
        while not (checkpoint.exists() and read_header("sweep/0")["trainer"]):
            assert sweep.poll() is None, sweep.stderr.read()
            time.sleep(0.02)
        family = psutil.Process(sweep.pid).children(recursive=True)
        task = next(x for x in family if "submitit.core._submit" in x.cmdline())
        task.send_signal(signal.SIGUSR2)
        said = sweep.communicate(timeout=200)[1]
    assert sweep.returncode == 0, said
    assert any("Resuming after" in log.read_text() for log in Path("sweep").rglob("*_log.err"))
    assert [epoch["epoch"] for epoch in metrics_in("sweep/0")["epochs"]] == list(range(1, 401))


def test_an_agent_whose_worker_becomes_rank_0_finds_the_runs_folder(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    run = Run(Settings(), Path("elsewhere").absolute(), launch="this job")
    header = {"settings": {"train": {}}, "trainer": None}
    torchrun.remember(run)  # as a worker of another rank does
    for launch, arguments in (("another", []), ("this job", [f"resume={run.folder}"])):
        write_checkpoint(run.folder, header | {"launch": launch}, {})
        assert torchrun.adapt([]) == arguments
    assert torchrun.launched(Run(Settings(), run.folder)).launch == "this job"


def test_a_sweep_on_slurm_asks_for_a_gpu_and_to_be_requeued():
    pytest.importorskip("submitit")
    for name, script in (("sbatch", 'cp "$1" asked; exit 1'), ("srun", "")):
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)
    variables = os.environ | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    with running(*COMMAND, *SWEEP, "hydra/launcher=slurm", env=variables) as sweep:
        said = sweep.communicate(timeout=200)[1]
    assert "Error: The launcher could not" in said and "Traceback" not in said
    assert "--gpus-per-node=1" in Path("asked").read_text()
    assert "max_num_timeout: 10" in Path("sweep/multirun.yaml").read_text()
