"""`train=next` from the command line."""

import csv
import warnings
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from mf_triton import MatrixFactorization, pieces
from mf_triton.cli.main import main
from mf_triton.errors import DataWarning
from mf_triton.pieces import nameless_file
from tests import logs
from tests.helpers import metrics_in, outcome, planted, walks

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
    for resumed, whole in zip(outcome("halves")[0], outcome("whole")[0], strict=True):
        assert resumed.items() >= whole.items()  # A run's last epoch also has its groups' formats.
    assert metrics_in("halves")["test_ndcg"] == metrics_in("whole")["test_ndcg"]
    train(*NEXT, "warm_start=whole", "hydra.run.dir=warm")
    first_losses = [metrics_in(x)["epochs"][0]["train_loss"] for x in ("warm", "whole")]
    assert first_losses[0] < first_losses[1]


def test_tuning_returns_the_validation_ndcg(train):
    train("experiment=tune", *NEXT, "hydra.sweeper.n_trials=2", "hydra.sweep.dir=sweep")
    best = max(metrics_in(f"sweep/{n}")["valid_ndcg"] for n in range(2))
    assert f"best_value: {best}" in Path("sweep/optimization_results.yaml").read_text()


def test_several_workers_are_refused_with_the_reason(train):
    assert "runs in one process" in train(*NEXT, "distributed=gasgd", status=1)


def run_on(train, log, *settings):
    log.to_csv("own.csv", index=False)
    data = "dataset=file", "dataset.path=own.csv", "tracking.enabled=false", "hydra.run.dir=run"
    return train(*data, "train.factors=16", *settings), metrics_in("run")


@pytest.mark.parametrize("recipe", ["next", "ranking", "default"])
def test_with_no_split_named_the_saved_model_knows_every_row(train, recipe):
    newcomers = logs.frame(range(1000, 1040), [*range(20), *range(500, 520)], logs.END + 1)
    log = logs.joined(logs.rows_of_items(), newcomers).assign(rating=lambda x: 1 + x.index % 5)
    run_on(train, log, f"train={recipe}", "train.epochs=2")
    model = MatrixFactorization.load("run")
    assert model.recommend(n=50).to_pandas().merge(log, on=["user", "item"]).empty
    assert not {*model.recommend("7", 500)["item"].to_pylist()} & {*log["item"][log["user"] == "7"]}
    known = model.predict_table(log[["user", "item"]]).to_pandas()
    assert known["known_user"].all() and known["known_item"].all() and known["score"].notna().all()
    model.partial_fit(logs.frame(["7"], ["300"], logs.END + 2).assign(rating=3), epochs=1)
    assert model.recommend(n=50).to_pandas().merge(log, on=["user", "item"]).empty


def with_strays():
    """A log of ratings around 3, in which 200 users and 200 items have one row each."""
    users, items, ratings = planted()
    users = [*users, *range(1000, 1200), *range(200)]
    items = [*items, *np.arange(200) % 80, *range(500, 700)]
    log = logs.frame(users, items, logs.START + np.arange(len(users)))
    return log.assign(rating=[*ratings, *[3] * 400])


def test_ids_with_few_ratings_score_near_the_mean_where_the_factors_carry_it(train):
    run_on(train, with_strays(), "train=paper")
    saved = MatrixFactorization.load("run")
    model, usual = saved._model, np.arange(80)
    users, items = (np.flatnonzero(model.counts(side) == 0) for side in ("user", "item"))
    assert len(users) > 5 and len(items) > 5  # They were only in the held-out rows.
    scores = [saved.fold_in([("new", 50, 3)]).predict("new", usual)]
    scores += [model.predict(np.full(80, user), usual) for user in users]
    scores += [model.predict(usual, np.full(80, item)) for item in items]
    assert np.mean(scores, axis=1) == pytest.approx(3, abs=0.4)


def test_a_large_model_is_finished_on_disk_and_comes_out_the_same(train, monkeypatch):
    settings, on_disk = ("precision=int8", "train.epochs=2"), []
    run_on(train, with_strays(), *settings)
    in_memory = Path("run/model.safetensors").read_bytes()
    monkeypatch.setattr(pieces, "COPY_SHARE", 0)
    monkeypatch.setattr(pieces, "nameless_file", lambda x: on_disk.append(x) or nameless_file(x))
    run_on(train, with_strays(), *settings)
    assert on_disk and Path("run/model.safetensors").read_bytes() == in_memory


@pytest.mark.parametrize("recipe", ["next", "default"])
def test_the_budget_counts_the_rows_that_were_only_held_out(train, recipe):
    eager = "method.first_check=1", "method.interval=1", "method.threshold=0", "train.epochs=3"
    trained = run_on(train, with_strays(), f"train={recipe}", "train.epochs=1")[1]["factor_bytes"]
    whole = MatrixFactorization.load("run")._model.factor_bytes()
    budget = int(1.2 * whole)
    run_on(train, with_strays(), f"train={recipe}", *eager, f"method.budget_bytes={budget}")
    assert trained < whole < MatrixFactorization.load("run")._model.factor_bytes() <= budget


@pytest.mark.parametrize("split", ["latest", "time"])
def test_visits_are_judged_by_the_next_click_beside_what_followed(train, split):
    said, metrics = run_on(train, logs.anonymous_visits(), "train=next", f"dataset.split={split}")
    assert metrics["horizon"] == "event" and "what most often followed" in said
    assert metrics["test_recall"] > 0.95 and metrics["baseline_followed_recall"] > 0.95


def test_a_last_basket_is_held_out_whole_and_a_validation_part_is_no_users_history(train):
    settings = "train=next", "train.horizon=event", "dataset.valid_fraction=0.1"
    metrics = run_on(train, logs.noise_in_baskets(), *settings[:2])[1]
    assert metrics["data"]["test"] == 3600 and metrics["test_recall"] < 0.07
    with warnings.catch_warnings(action="error", category=DataWarning):
        run_on(train, logs.anonymous_visits(), settings[0], "train.horizon=period", settings[2])


def test_a_warm_start_that_saw_the_test_events_of_a_log_with_repeats_is_told(train):
    log = logs.own_favourites()
    for seen, is_told in ((log[:5000], False), (log, True)):
        MatrixFactorization(recipe="next", factors=16, epochs=1).fit(seen).save("earlier")
        said = run_on(train, log, "train=next", "warm_start=earlier")[0]
        assert ("trained on 600 of the test pairs" in said) == is_told == ("flatters" in said)
