"""Single runs from the command line."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

from mf_triton import MatrixFactorization
from mf_triton.data.catalogue import NAMES
from mf_triton.experiment.app import CONF
from mf_triton.settings import METHODS, MODES, PRECISIONS, RECIPES
from tests.helpers import SMALL, UNTRACKED, cli, cold_cli, metrics_in, write_ratings


def test_the_default_run_leaves_its_files_and_its_tracked_run(train, store):
    said = train()
    (folder,) = Path("outputs").glob("20*/*")
    metrics, (client, runs) = metrics_in(folder), store
    assert "epoch 20/20" in said and "predicting the mean" in said and str(folder) in said
    assert (metrics["format_version"], metrics["method"], metrics["data"]["train"]) == (
        1,
        "mascot",
        900_000,
    )
    assert (
        metrics["test_rmse"]
        == metrics["epochs"][-1]["test_rmse"]
        < 0.77
        < 1
        < metrics["baseline_rmse"]
    )
    assert metrics["updates_per_second"] == pytest.approx(18e6 / metrics["seconds"]["update"])
    assert {path.name for path in folder.iterdir()} >= {"model.safetensors", "groups.svg"}
    assert len(MatrixFactorization.load(folder).recommend(0)) == 10

    (run,) = runs()
    assert run.info.status == "FINISHED" and {"device", "version.torch"} <= run.data.tags.keys()
    assert [run.data.params[key] for key in ("method", "method.threshold", "train.lr")] == [
        "mascot",
        "5.0",
        "0.05",
    ]
    for key in (
        "test_rmse",
        "lr",
        "fp32_share",
        "factor_bytes",
        "seconds/update",
        "group_error/item/007",
    ):
        logged = {
            metric.step: metric.value for metric in client.get_metric_history(run.info.run_id, key)
        }
        assert logged and logged == {
            epoch["epoch"]: epoch[key] for epoch in metrics["epochs"] if key in epoch
        }
    assert {file.path for file in client.list_artifacts(run.info.run_id)} == {
        "model",
        "metrics.json",
        "groups.svg",
        "groups.csv",
    }


@pytest.mark.parametrize(
    ("group", "names"),
    [
        ("method", METHODS),
        ("precision", PRECISIONS),
        ("train", RECIPES),
        ("dataset", NAMES),
        ("distributed", MODES),
    ],
)
def test_every_choice_has_its_file(group, names):
    presets = "busiest", "mascot_capped", "stochastic"
    files = {x.stem: x.read_text() for x in (CONF / group).iterdir() if x.stem not in presets}
    assert files.keys() == set(names) and all(
        re.search(rf"[ /]{name}(@|\n)", files[name]) for name in names
    )


def test_a_recipe_with_overrides_and_no_test_set(train):
    train(
        *UNTRACKED,
        "train=paper",
        "train.epochs=2",
        "method=fp32",
        "method.threshold=3",
        "dataset.test_fraction=0",
        "hydra.run.dir=run",
    )
    metrics = metrics_in("run")
    assert (metrics["test_rmse"], metrics["epochs"][0]["lr"], metrics["data"]["train"]) == (
        None,
        0.01,
        6000,
    )
    assert (metrics["precision_unused"], metrics["factor_bytes"]) == (
        "format and rounding",
        280 * 16 * 4,
    )


def test_triton_through_the_command_line():
    pytest.importorskip("triton")
    write_ratings(users=20, items=12, count=120)
    done = cold_cli(*UNTRACKED, "backend=triton", "train.epochs=3", "hydra.run.dir=run")
    assert "leaked" not in done.stderr
    metrics = metrics_in("run")
    assert (
        metrics["backend"] == "triton"
        and metrics["epochs"][2]["train_rmse"] < metrics["epochs"][0]["train_rmse"]
    )


@pytest.mark.parametrize("name", ["my ratings (é) [1];x.csv", "a,b=c's.csv", "007"])
def test_awkward_paths_work_as_typed(train, name):
    shutil.copy("ratings.csv", name)
    train(
        *UNTRACKED,
        f"dataset.path={name}",
        "dataset.delimiter=,",
        "train.epochs=1",
        f"hydra.run.dir=run {name}",
    )
    assert metrics_in(f"run {name}")["data"]["train"] == 5400


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train.epoch=3", "Did you mean train.epochs"),
        ("lr=3", "Did you mean train.lr"),
        ("method=mascott", "Did you mean mascot"),
        ("train.lr=fast", "train.lr"),
        ("train.factors=2000", "at most 1024"),
        ("train.schedule=cosine", "decay, constant, bold_driver"),
        ("train.lr=0.1,0.2", "add -m"),
        ("dataset.encoding=é;", """'dataset.encoding="é;"'"""),
        ("dataset=file", "needs dataset.path"),
        ("dataset=file dataset.path=rating.csv", "Did you mean ratings.csv"),
        ("dataset=netflix", "synthetic_netflix"),
        ("resume=nowhere", "no checkpoint"),
        ("hydra.run.dir=ratings.csv/run", "ratings.csv/run"),
        ("recomend", "Did you mean recommend"),
        ("ui", "no tracked runs"),
    ],
)
def test_mistakes_are_explained_before_any_work(train, arguments, message):
    said = train(*shlex.split(arguments), status=1)
    assert message in said and len(said.splitlines()) < 8 and not Path("outputs/mlflow.db").exists()


def test_a_diverging_run_saves_no_model_and_is_marked(train, store):
    assert "train.lr" in train(*SMALL, "train.lr=5", "hydra.run.dir=run", status=1)
    (run,) = store[1]()
    assert not Path("run/model.safetensors").exists()
    assert run.info.status == "FAILED" and "diverged in epoch 1" in run.data.tags["failure"]


def test_a_second_run_compiles_nothing():
    cli(*UNTRACKED, "backend=cpu")
    log = cold_cli(*UNTRACKED, "backend=cpu", env=os.environ | {"NUMBA_DEBUG_CACHE": "1"}).stdout
    assert "data loaded" in log and "data saved" not in log


def test_a_folder_takes_one_run_at_a_time(train):
    Path("run").mkdir()
    with FileLock("run/.mf_triton.lock"):
        said = train(*UNTRACKED, "hydra.run.dir=run", status=1)
    assert said == "Error: Another run is using run. Choose another hydra.run.dir.\n"
    train(*UNTRACKED, "hydra.run.dir=run")


def test_a_truncated_checkpoint_in_the_folder_is_to_be_deleted(train):
    Path("run").mkdir()
    Path("run/checkpoint.safetensors").write_bytes(b"\x10")
    assert "delete it" in train(*UNTRACKED, "hydra.run.dir=run", status=1)


def test_a_file_without_a_header_is_shown_as_it_was_read(train):
    Path("ratings.csv").write_text("B01,A7,4.0,1400000000\nB02,A7,3.0,1400000001\n")
    assert "read as: user B01, item A7, rating 4.0." in train(*UNTRACKED)


def test_the_console_shows_the_width_of_muppets_arithmetic(train):
    said = train(*UNTRACKED, "method=muppet")
    assert "arithmetic in 8 bits" in said and "fp32 rows" not in said
