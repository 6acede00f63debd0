"""What a run does with the files that are already in its folder."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from filelock import FileLock

from mf_triton.cli.main import main
from mf_triton.experiment.console import Console
from tests.helpers import UNTRACKED, metrics_in

RUN = [*UNTRACKED, "method=fp32", "train.epochs=2", "backend=cpu", "hydra.run.dir=run"]


def contents(folder="run"):
    files = (file for file in Path(folder).rglob("*") if file.is_file() and file.suffix != ".lock")
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


@pytest.fixture
def stop(train, monkeypatch):
    """Start a run, and stop it after its first epoch."""

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(Console, "epoch", lambda *_: signal.raise_signal(signal.SIGTERM))
            train(*RUN, "train.epochs=3", *arguments, status=143)

    return run


def test_earlier_results_stay_until_the_new_are_whole_and_then_move_aside(train, stop):
    train(*RUN, "save_held_out=true")
    first = contents()
    assert {"test.parquet", ".hydra/overrides.yaml", ".hydra/config.yaml"} < first.keys()
    stop("seed=1")
    stopped = contents()
    assert first.items() < stopped.items()
    assert "unfinished run" in train(*RUN, "seed=2", status=1) and contents() == stopped
    train("resume=run")
    assert contents("run/previous") == first and not Path("run/test.parquet").exists()
    assert "seed: 1" in Path("run/.hydra/config.yaml").read_text()
    train(*RUN, "seed=2")
    seeds = [metrics_in(folder)["settings"]["seed"] for folder in ("run", "run/previous")]
    assert seeds == [2, 1] and not Path("run/previous/test.parquet").exists()


@pytest.mark.parametrize(
    "name",
    ["model.safetensors", "groups.csv", "metrics.json", "test.parquet", "previous/groups.csv"],
)
@pytest.mark.parametrize("after_a_run", [False, True])
def test_the_users_own_files_are_never_replaced(train, name, after_a_run):
    if after_a_run:
        train(*RUN)
    Path("run", name).parent.mkdir(parents=True, exist_ok=True)
    Path("run", name).write_text("mine")
    before, is_in_the_way = contents(), after_a_run or "previous" not in name
    said = train(*RUN, "save_held_out=true", status=int(is_in_the_way))
    assert Path("run", name).read_text() == "mine"
    assert not is_in_the_way or ("would replace it" in said and contents() == before)


def test_the_users_own_files_stay_beside_a_run_that_does_not_need_their_names(train):
    Path("run/.hydra").mkdir(parents=True)
    for name in ("test.parquet", ".lock", ".hydra/config.yaml"):
        Path("run", name).write_text("mine")
    before = contents()
    train(*RUN), train(*RUN, "seed=1")
    assert before.items() < contents().items() and Path("run/.lock").read_text() == "mine"


def test_a_file_that_appears_during_a_run_costs_neither_it_nor_the_results(train, monkeypatch):
    monkeypatch.setattr(Console, "epoch", lambda *_: Path("run/groups.csv").write_text("mine"))
    assert "This run's results are in" in train(*RUN, status=1)
    assert Path("run/groups.csv").read_text() == "mine"
    assert len([*Path("run").glob("results-*/model.safetensors")]) == 1


def test_results_from_before_they_were_listed_are_moved_aside_too(train):
    train(*RUN)
    metrics = metrics_in("run")
    del metrics["files"]
    Path("run/metrics.json").write_text(json.dumps(metrics))
    first = contents()
    train(*RUN, "seed=1")
    assert contents("run/previous") == first


def test_a_run_that_is_refused_writes_nothing(train, stop):
    stop()
    before = contents()
    with FileLock("run/.mf_triton.lock"):
        assert "Another run" in train(*RUN, "seed=5", status=1)
    shutil.copytree("run", "other")
    assert "unfinished run" in train("resume=other", "hydra.run.dir=run", status=1)
    assert contents() == before


def test_resuming_removes_what_a_killed_run_was_writing(train, stop):
    stop()
    Path("run/.checkpoint.safetensors.0123abcd.tmp").write_text("half")
    Path("run/.mf_triton.unfinished").mkdir()
    Path("run/.mf_triton.unfinished/model.safetensors").write_text("half")
    train("resume=run")
    assert not [name for name in contents() if name.startswith((".checkpoint", ".mf_triton"))]


def test_a_report_replaces_only_its_own_earlier_self(train, capfd):
    train(*RUN), train(*RUN), train(*RUN, "hydra.run.dir=other", "seed=1")
    assert main(["report", "run"]) == 0
    before = contents()
    assert len(before["results.csv"].splitlines()) == 2  # The previous run is not a repeat.
    capfd.readouterr()
    assert main(["report", "run", "other"]) == 0 and contents() == before
    page = Path(capfd.readouterr().out.strip())
    assert len(page.with_name("results.csv").read_text().splitlines()) == 3
    Path("other/summary.csv").write_text("mine")
    assert "not from a report" in train("report", "other", status=1)
    assert "not from a report" in train("-m", *RUN[:-1], "hydra.sweep.dir=other", status=1)
    assert Path("other/summary.csv").read_text() == "mine"


@pytest.mark.parametrize("name", ["test.parquet", "previous/test.parquet"])
def test_a_run_does_not_take_away_its_own_input(train, name):
    for _ in range(2):
        train(*RUN, "save_held_out=true")
    before, paths = contents(), [f"dataset.{x}=run/{name}" for x in ("path", "test_path")]
    assert "This run reads" in train(*RUN, "dataset=file", *paths, status=1)
    assert contents() == before


def test_a_report_leaves_the_users_figures_and_moves_aside_with_its_run(train):
    train(*RUN)
    Path("run/rmse.svg").write_text("mine")
    assert "rmse.svg is not from a report" in train("report", "run", status=1)
    Path("run/rmse.svg").rename("run/mine.svg")
    first = contents()
    train("report", "run")
    report = contents().keys() - first.keys()
    train(*RUN, "seed=1")
    assert "rmse.pdf" in report and report < contents("run/previous").keys()
    assert not report & contents().keys() and Path("run/mine.svg").exists()


@pytest.mark.parametrize("name", ["sweep.json", "multirun.yaml"])
def test_a_sweep_leaves_the_users_files(train, name):
    Path(name).write_text("mine")
    assert "not from a sweep" in train("-m", *RUN[:-1], "hydra.sweep.dir=.", status=1)
    assert Path(name).read_text() == "mine"
