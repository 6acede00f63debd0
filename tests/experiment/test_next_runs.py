"""`train=next` from the command line."""

import csv
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from mf_triton import MatrixFactorization
from mf_triton.cli.main import main
from tests.helpers import metrics_in, outcome, walks

LOG = ["dataset=file", "dataset.path=log.csv", "train.factors=16", "backend=cpu", "threads=1"]
LOG += ["dataset.time_format=%d/%m/%Y %H:%M", "dataset.event_column=kind"]
LOG += ["dataset.event_weights={view:1,buy:5}"]
NEXT = [*LOG, "train=next", "tracking.enabled=false"]


@pytest.fixture(autouse=True)
def _log(_in_an_empty_folder):
    """Synthetic walks that overlap in time, some of which come round to an item again."""
    events = walks(items=12, users=300).to_pandas()
    minutes = 50 * events["user"] + 200 * events.groupby("user").cumcount()
    events["time"] = np.datetime64("2024-01-01T00:00") + minutes.to_numpy("timedelta64[m]")
    events["kind"] = np.where(events.index % 7, "view", "buy")
    events.to_csv("log.csv", index=False, date_format="%d/%m/%Y %H:%M")


def test_a_run_states_its_baselines_and_its_weights_everywhere(train, store, capfd):
    said = train(*LOG, "train=next", "train.top_n=2", "save_held_out=true", "hydra.run.dir=run")
    metrics, (run,) = metrics_in("run"), store[1]()
    assert metrics["horizon"] == "period" and metrics["weights_in_words"] in said
    assert "recently popular" in said.lower() and "own favourites" in said.lower()
    for rule in ("recent", "favourites"):
        key = f"baseline_{rule}_ndcg"
        assert metrics["test_ndcg"] > metrics[key] == run.data.metrics[f"final/{key}"]
    assert run.data.metrics["weights/recent_taste"] == metrics["weights"]["recent_taste"]
    tested = pq.read_table("run/test.parquet")["user"].unique()
    listed = MatrixFactorization.load("run").recommend(tested, n=2)["item"].unique()
    assert 0 < metrics["baseline_coverage"] < metrics["test_coverage"] == len(listed) / 12
    train("report", "run")
    page = Path("run/report.html").read_text("utf-8")
    assert metrics["weights_in_words"] in page and "own favourites" in page

    def printed(*arguments):
        assert main(list(arguments)) == 0
        return list(csv.reader(capfd.readouterr().out.splitlines()))

    again = dict(printed("evaluate", "run", "run/test.parquet"))
    assert float(again["ndcg"]) == pytest.approx(metrics["test_ndcg"])
    Path("fresh.csv").write_text("user,item\nkim,3\n")
    kim = "run", "--user", "kim", "--history", "fresh.csv"
    assert printed("explain", *kim, "--item", "4") == [["because", "share"], ["3", "1"]]
    assert printed("recommend", *kim)[1][-1] == "history"


def test_ranking_on_a_split_by_time_has_the_same_baselines(train):
    train(*NEXT, "train.epochs=1", "hydra.run.dir=next")
    ranking = "train=ranking", "dataset.split=time", "train.top_n=10", "train.epochs=1"
    train(*LOG, *ranking, "tracking.enabled=false", "hydra.run.dir=ranking")
    for key in ("baseline_recent_ndcg", "baseline_favourites_ndcg"):
        assert metrics_in("ranking")[key] == pytest.approx(metrics_in("next")[key], abs=0.02)


def test_by_event_each_user_has_one_test_event(train):
    train(*NEXT, "train.horizon=event", "dataset.valid_fraction=0.05", "hydra.run.dir=run")
    metrics = metrics_in("run")
    assert (metrics["data"]["test"], metrics["data"]["valid"]) == (300, 120)
    assert metrics["valid_ndcg"] > metrics["valid_baseline_ndcg"]


def test_a_resumed_run_is_the_same_as_a_whole_one_and_can_start_the_next(train):
    train(*NEXT, "train.epochs=4", "hydra.run.dir=whole")
    train(*NEXT, "train.epochs=2", "checkpoint.every_seconds=0", "hydra.run.dir=halves")
    train("resume=halves", "train.epochs=4")
    assert outcome("halves")[0] == outcome("whole")[0]
    assert metrics_in("halves")["test_ndcg"] == metrics_in("whole")["test_ndcg"]
    train(*NEXT, "warm_start=whole", "hydra.run.dir=warm")
    first_losses = [metrics_in(x)["epochs"][0]["train_loss"] for x in ("warm", "whole")]
    assert first_losses[0] < first_losses[1]


def test_tuning_returns_the_validation_ndcg(train, in_one_process):
    train("experiment=tune", *NEXT, "hydra.sweeper.n_trials=2", "hydra.sweep.dir=sweep")
    best = max(metrics_in(f"sweep/{n}")["valid_ndcg"] for n in range(2))
    assert f"best_value: {best}" in Path("sweep/optimization_results.yaml").read_text()


def test_several_workers_are_refused_with_the_reason(train):
    assert "runs in one process" in train(*NEXT, "distributed=gasgd", status=1)
