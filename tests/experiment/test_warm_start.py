"""Runs that start from an earlier model, or that are given features."""

from pathlib import Path

import pytest

from mf_triton import MatrixFactorization
from tests.helpers import UNTRACKED, metrics_in, write_clicks


def test_a_warm_start_is_as_good_in_a_third_of_the_epochs(train):
    lines = Path("ratings.csv").read_text().splitlines(keepends=True)
    for name, part in (("old", lines[1:5000]), ("all", lines[1:5400]), ("test", lines[5400:])):
        Path(f"{name}.csv").write_text(lines[0] + "".join(part))
    common = *UNTRACKED, "dataset.test_path=test.csv", "backend=cpu"
    train(*common, "dataset.path=old.csv", "hydra.run.dir=old")
    train(*common, "dataset.path=all.csv", "hydra.run.dir=fresh")
    said = train(*common, "dataset.path=all.csv", "warm_start=old", "hydra.run.dir=warm")
    warm = metrics_in("warm")
    assert len(warm["epochs"]) == 7 and "Warning" not in said
    assert warm["test_rmse"] < 1.01 * metrics_in("fresh")["test_rmse"]
    workers = "distributed=gasgd", "distributed.workers=2", "hydra.run.dir=two"
    train(*common, "dataset.path=all.csv", "warm_start=old", *workers)
    assert metrics_in("two")["test_rmse"] == pytest.approx(warm["test_rmse"], rel=0.05)

    assert "flatters the result" in train(*UNTRACKED, "warm_start=old")
    assert "Set train.factors=16" in train(
        *UNTRACKED, "warm_start=old", "train.factors=8", status=1
    )
    assert "Leave out train=ranking" in train(
        *UNTRACKED, "warm_start=old", "train=ranking", status=1
    )


def test_a_ranking_model_starts_warm(train):
    write_clicks()
    common = *UNTRACKED, "train=ranking", "dataset.path=clicks.csv"
    train(*common, "hydra.run.dir=old")
    train(*common, "warm_start=old", "hydra.run.dir=warm")
    old, warm = (metrics_in(x)["epochs"] for x in ("old", "warm"))
    assert warm[0]["train_loss"] < old[2]["train_loss"] and len(warm) == 7


def test_a_runs_result_counts_its_cold_rows_and_a_resume_checks_the_features(train):
    lines = [f"{u},{i},{i % 4}\n" for u in range(20) for i in range(100)]
    Path("ratings.csv").write_text("".join(x for x in lines if int(x.split(",")[1]) < 90))
    Path("test.csv").write_text("".join(x for x in lines if int(x.split(",")[1]) >= 90))
    Path("my films.csv").write_text("item,kind\n" + "".join(f"{i},k{i % 4}\n" for i in range(100)))
    settings = "dataset.test_path=test.csv", "dataset.item_features=my films.csv"
    train(*UNTRACKED, *settings, "checkpoint.every_seconds=0", "hydra.run.dir=run")
    found = metrics_in("run")["test_rmse"]
    assert (
        found == pytest.approx(-MatrixFactorization.load("run").score("test.csv")) and found < 0.5
    )
    Path("my films.csv").write_text("item,kind\n" + "".join(f"{i},k{i % 5}\n" for i in range(100)))
    assert "the data has changed (features" in train("resume=run", "train.epochs=21", status=1)
