import random
import shlex
import shutil
import signal
import time
from pathlib import Path

import pytest

from mf_triton import MatrixFactorization
from mf_triton.experiment.job import Job
from mf_triton.settings import METHODS
from tests.helpers import (
    COMMAND,
    SMALL,
    UNTRACKED,
    metrics_in,
    outcome,
    read_until,
    running,
    write_ratings,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(
    ("method", "precision"), [(x, "fp16_sr") for x in METHODS] + [("mascot", "int8")]
)
def test_a_run_killed_at_any_moment_resumes_to_the_same_bits(train, method, precision):
    write_ratings(users=1500, items=400, count=200_000)  # enough for two threads
    settings = [
        *UNTRACKED,
        f"method={method}",
        "backend=cpu",
        "threads=2",
        f"precision={precision}",
        "train.epochs=30",
    ]
    settings += [
        "method.groups=5",
        "method.threshold=1.5",
        "method.first_check=2",
        "train.schedule=bold_driver",
    ]
    train(*settings, "hydra.run.dir=whole")
    chance = random.Random(method)
    with running(
        *COMMAND, *settings, "checkpoint.every_seconds=0", "hydra.run.dir=killed"
    ) as process:
        read_until(process, f"epoch {chance.randint(1, 12):2}/")
        time.sleep(chance.random() / 100)
        process.kill()
    assert not Path("killed/metrics.json").exists()
    assert "unfinished run" in train(*settings, "hydra.run.dir=killed", status=1)
    assert "Resuming after epoch" in train("resume=killed", "dataset=file", f"method={method}")
    assert outcome("killed") == outcome("whole")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_checkpoints_and_the_printed_command_continues_the_same_run(train, store, number):
    client, runs = store
    with running(
        *COMMAND, *SMALL, "method=fp32", "train.epochs=100000", "hydra.run.dir=my run"
    ) as process:
        read_until(process, "epoch")
        process.send_signal(number)
        said = process.stderr.read()
        assert process.wait() == 128 + number
    assert [run.info.status for run in runs()] == ["KILLED"]
    epochs = runs()[0].data.metrics and len(client.get_metric_history(runs()[0].info.run_id, "lr"))
    train(*shlex.split(said.splitlines()[-1])[3:], f"train.epochs={epochs + 2}")
    (run,) = runs()
    steps = [metric.step for metric in client.get_metric_history(run.info.run_id, "test_rmse")]
    assert run.info.status == "FINISHED" and sorted(steps) == list(range(1, epochs + 3))


def test_a_run_that_dies_before_its_first_epoch_resumes_too(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Job, "_train", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        train(*UNTRACKED, "backend=cpu", "hydra.run.dir=early", status=130)
    train("resume=early")
    train(*UNTRACKED, "backend=cpu", "hydra.run.dir=whole")
    assert outcome("early") == outcome("whole")


def test_early_stopping_remembers_its_best_epoch(train):
    settings = [
        *UNTRACKED,
        "backend=cpu",
        "dataset.valid_fraction=0.5",
        "train.patience=6",
        "train.reg=0",
        "train.decay=0",
    ]
    train(*settings, "train.epochs=500", "hydra.run.dir=whole")
    best = metrics_in("whole")["kept_epoch"]
    train(*settings, f"train.epochs={best + 2}", "checkpoint.every_seconds=0", "hydra.run.dir=cut")
    train("resume=cut", "train.epochs=500")
    assert outcome("cut")[1] == outcome("whole")[1] and len(outcome("cut")[0]) == best + 6


def test_a_change_that_matters_is_refused_by_name(train):
    train(*UNTRACKED, "train.epochs=2", "checkpoint.every_seconds=0", "hydra.run.dir=run")
    assert "train.lr was 0.05 and is now 0.1" in train("resume=run", "train.lr=0.1", status=1)
    assert "method was mascot and is now fp32" in train("resume=run", "method=fp32", status=1)
    assert "dataset.test_fraction was 0.1" in train(
        "resume=run", "dataset.test_fraction=0.2", status=1
    )
    write_ratings(seed=1)
    assert "the data has changed" in train("resume=run", "train.epochs=3", status=1)


def test_a_run_keeps_the_schedule_that_its_recipe_once_had(train):
    write_ratings()
    train(*UNTRACKED, "train.schedule=decay", "checkpoint.every_seconds=0", "hydra.run.dir=old")
    assert "Resuming after epoch 20" in train(*UNTRACKED, "resume=old", "train.epochs=21")


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_checkpoint_of_each_format_version_still_resumes(train, version):
    shutil.copytree(FIXTURES / version, ".", dirs_exist_ok=True)
    train("resume=.", "hydra.run.dir=again")
    wanted, found = (MatrixFactorization.load(folder) for folder in (".", "again"))
    trained = len(wanted.user_factors())  # Users of the held-out rows now follow these.
    assert wanted.user_factors() == found.user_factors()[:trained]
    assert wanted.item_factors() == found.item_factors()
    Path("model.safetensors").unlink()  # No metrics.json beside it says that it is the run's.
    assert "Resuming after epoch 8" in train("resume=.", "train.epochs=10")


def test_resuming_a_finished_run_changes_nothing(train):
    settings = *UNTRACKED, "train.epochs=2", "checkpoint.every_seconds=0", "hydra.run.dir=run"
    train(*settings, "seed=1")
    train(*settings, "seed=2")
    before = {file: file.read_bytes() for file in Path("run").rglob("*.*") if file.is_file()}
    assert "has finished" in train("resume=run")
    assert before == {file: file.read_bytes() for file in before}
    assert metrics_in("run/previous")["settings"]["seed"] == 1


def test_a_requeued_job_resumes_only_what_it_wrote(train, monkeypatch):
    settings = *UNTRACKED, "train.epochs=2", "checkpoint.every_seconds=0", "hydra.run.dir=run"
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    train(*settings)
    write_ratings(seed=1)
    monkeypatch.setenv("SLURM_JOB_ID", "2")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "Resuming" not in train(*settings)
    assert "Resuming after epoch 2" in train(*settings, "train.epochs=3")
