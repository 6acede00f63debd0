"""`train=ranking` from the command line."""

import csv
import json
import signal
from pathlib import Path

import numpy as np
import pytest

from mf_triton import MatrixFactorization
from mf_triton.cli.main import main
from mf_triton.experiment import console
from mf_triton.model.ranker import Ranker
from tests.helpers import metrics_in, outcome, write_clicks

CLICKS = ["dataset=file", "dataset.path=clicks.csv", "train.factors=16", "backend=cpu"]
RANKING = [*CLICKS, "train=ranking", "tracking.enabled=false"]


@pytest.fixture(autouse=True)
def _clicks(_in_an_empty_folder):
    write_clicks()


def test_a_run_is_judged_beside_the_most_popular_and_can_be_judged_again(train, store, capfd):
    import mlflow.pyfunc

    said = train(
        *CLICKS, "train=ranking", "train.top_n=5", "save_held_out=true", "hydra.run.dir=run"
    )
    metrics, (client, runs) = metrics_in("run"), store
    assert said.count("most popular") == 22 and "NDCG@5" in said and "loses" not in said
    assert metrics["test_rmse"] is None is metrics["epochs"][0]["test_rmse"]
    assert metrics["test_ndcg"] > 1.4 * metrics["baseline_ndcg"] and Path("run/groups.svg").exists()

    assert main(["evaluate", "run", "run/test.parquet"]) == 0
    again = dict(csv.reader(capfd.readouterr().out.splitlines()))
    (run,) = runs()
    for name in ("recall", "ndcg"):
        for key, printed in (("test_", ""), ("baseline_", "popularity_baseline_")):
            assert metrics[key + name] == float(again[printed + name])
            assert metrics[key + name] == run.data.metrics[f"final/{key}{name}"]
            history = client.get_metric_history(run.info.run_id, key + name)
            assert {m.step: m.value for m in history} == {
                epoch["epoch"]: epoch[key + name] for epoch in metrics["epochs"]
            }

    wanted = MatrixFactorization.load("run").recommend(["u1", "stranger"]).to_pandas()
    served = mlflow.pyfunc.load_model(f"{run.info.artifact_uri}/model")
    assert served.predict(wanted[["user"]].drop_duplicates()).equals(wanted)

    Path("kim.csv").write_text("user,item\nkim,040\nkim,043\n")
    assert main(["recommend", "run", "--fold-in", "kim.csv", "-n", "5"]) == 0
    rows = csv.DictReader(capfd.readouterr().out.splitlines())
    assert [int(row["item"]) % 3 for row in rows] == [1] * 5


def test_the_summary_says_when_the_model_loses(train):
    said = train(*RANKING, "train.lr=0.00001", "train.epochs=1")
    assert "The model loses to recommending the most popular items, in recall and NDCG" in said


def test_a_loss_alone_brings_the_recipe(train):
    train(
        *CLICKS, "train.loss=bpr", "train.epochs=1", "tracking.enabled=false", "hydra.run.dir=run"
    )
    assert metrics_in("run")["epochs"][0]["lr"] == 1.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (CLICKS, "train=ranking"),
        ([*RANKING, "method=muppet"], "method=muppet"),
        ([*CLICKS, "dataset.positive_from=4"], "Add train=ranking"),
        ([*RANKING, "dataset.test_from=2024-01-01 10:00"], "no time column"),
    ],
)
def test_mistakes(train, arguments, message):
    assert message in train(*arguments, status=1)


def test_a_run_resumes_to_the_same_bits(train):
    write_clicks(users=1500, items=300)  # enough for two threads
    settings = [*RANKING, "threads=2", "precision=fp16_sr", "method.groups=4", "method.sample=1"]
    settings += ["method.first_check=1", "method.threshold=0"]
    train(*settings, "train.epochs=6", "hydra.run.dir=whole")
    assert metrics_in("whole")["epochs"][3]["fp32_share"] > 0
    assert metrics_in("whole")["device"]["threads"] == 2
    train(*settings, "train.epochs=4", "checkpoint.every_seconds=0", "hydra.run.dir=cut")
    assert "train.loss was softmax and is now bpr" in train(
        "resume=cut", "train.loss=bpr", status=1
    )
    train("resume=cut", "train.epochs=6")
    assert outcome("cut") == outcome("whole")


def test_a_report_has_the_ranking_metrics_even_beside_ratings(train):
    common = ["dataset=file", "dataset.path=ratings.csv", "train.factors=16", "train.epochs=2"]
    train("-m", *common, "tracking.enabled=false", "train=default,ranking", "hydra.sweep.dir=sweep")
    table = json.loads(Path("sweep/children.json").read_text())
    row, metrics = dict(zip(table["columns"], table["data"][1], strict=True)), metrics_in("sweep/1")
    assert row["test NDCG"] == f"{metrics['test_ndcg']:.4f}" and row["test RMSE"] == ""
    assert row["most popular, recall"] == f"{metrics['baseline_recall']:.4f}"
    assert "most popular" in Path("sweep/ndcg.svg").read_text() and Path("sweep/rmse.svg").exists()


def test_tuning_looks_for_the_highest_ndcg(train):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    train("experiment=tune", *RANKING, "hydra.sweeper.n_trials=3", "hydra.sweep.dir=sweep")
    best = max(metrics_in(f"sweep/{job}")["valid_ndcg"] for job in range(3))
    assert f"best_value: {best}" in Path("sweep/optimization_results.yaml").read_text()


def test_validation_items_are_left_out_of_the_tests_lists(train, capfd):
    rows = (f"{user},{item}\n" for user in range(90) for item in range(user % 3, 30, 3))
    Path("clicks.csv").write_text("user,item\n" + "".join(rows))  # which can be learnt perfectly
    train(*RANKING, "dataset.valid_fraction=0.1", "save_held_out=true", "hydra.run.dir=run")
    metrics = metrics_in("run")
    assert metrics["test_ndcg"] == metrics["epochs"][-1]["test_ndcg"] == pytest.approx(1)
    assert main(["evaluate", "run", "run/test.parquet", "--exclude-from", "run/valid.parquet"]) == 0
    again = dict(csv.reader(capfd.readouterr().out.splitlines()))
    assert float(again["popularity_baseline_ndcg"]) == metrics["baseline_ndcg"]


def test_a_repeated_test_item_is_relevant_once(train):
    Path("clicks.csv").write_text(Path("clicks.csv").read_text() + "u0,new\n")
    Path("test.csv").write_text("user,item\n" + "u1,new\nu2,new\n" * 3)
    own = "dataset.test_path=test.csv", "dataset.duplicates=keep", "train.top_n=90"
    train(*RANKING, *own, "train.epochs=1", "hydra.run.dir=run")
    assert metrics_in("run")["test_recall"] == metrics_in("run")["epochs"][0]["test_recall"] == 1


def test_a_large_closing_evaluation_takes_a_sample_shows_progress_and_can_be_stopped(
    train, monkeypatch
):
    for name, value in (
        ("trials.MOST_SCORES", 100 * 90),
        ("trials.FEWEST_USERS", 1),
        ("metrics.SCORES_AT_ONCE", 40 * 90),
        ("metrics.FEWEST_USERS", 1),
    ):
        monkeypatch.setattr(f"mf_triton.model.{name}", value)
    monkeypatch.setattr(console, "PROGRESS_SECONDS", -1)
    judge = Ranker.recommend
    with monkeypatch.context() as patch:
        patch.setattr(
            Ranker,
            "recommend",
            lambda *x, **y: signal.raise_signal(signal.SIGTERM) or judge(*x, **y),
        )
        assert "resume=run" in train(*RANKING, "train.epochs=2", "hydra.run.dir=run", status=143)
    said = train("resume=run")
    assert "Judging the lists: 80 of 100 users" in said and "for a sample of 100 users" in said
    assert "epoch 2/2" not in said and metrics_in("run")["sampled_users"] == 100


def test_the_summary_names_the_columns_and_says_when_nothing_was_learnt(train):
    random = np.random.default_rng(0)
    rows = (f"{n // 3},{int(random.exponential(30))},{n % 7 > 0},web\n" for n in range(3000))
    Path("clicks.csv").write_text("user_id,item_id,clicked,channel\n" + "".join(rows))
    said = train(*RANKING)
    assert "clicked as the label; not used: channel" in said
    assert "Nothing was learnt beyond popularity" in said
