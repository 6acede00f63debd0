import json
import statistics
from pathlib import Path
from xml.etree import ElementTree

import pytest

from mf_triton.cli.main import main
from mf_triton.experiment.app import CONF
from tests.helpers import SMALL, UNTRACKED, cli, cold_cli, metrics_in


@pytest.mark.parametrize(
    "launcher",
    [["hydra/launcher=basic"], ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]],
    ids=str,
)
def test_a_sweep_is_a_parent_with_children_and_survives_a_divergence(store, launcher, capsys):
    client, runs = store
    # A forked command would wait for joblib's idle workers before it ended.
    (cold_cli if "joblib" in launcher[0] else cli)(
        "-m",
        *SMALL,
        *launcher,
        "train.epochs=3",
        "train.lr=5,0.05",
        "seed=0,1",
        "hydra.sweep.dir=sweep",
    )
    parent, *children = runs()
    assert (parent.info.run_name, parent.info.status) == ("sweep over train.lr, seed", "FINISHED")
    assert {child.data.tags["mlflow.parentRunId"] for child in children} == {parent.info.run_id}
    assert {child.info.run_name: child.info.status for child in children} == {
        f"train.lr={lr} seed={seed}": status
        for lr, status in ((5, "FAILED"), (0.05, "FINISHED"))
        for seed in (0, 1)
    }
    assert {file.path for file in client.list_artifacts(parent.info.run_id)} == {
        "report.html",
        "children.json",
        "rmse.svg",
    }
    errors = [metrics_in(f"sweep/{job}")["test_rmse"] for job in (2, 3)]
    (row,) = json.loads(Path("sweep/children.json").read_text())["data"]
    assert row[1:3] == ["2", f"{statistics.mean(errors):.4f} ± {statistics.stdev(errors):.4f}"]
    assert Path("sweep/report.html").read_text(encoding="utf-8").count("diverged") == 2
    assert main(["report", parent.info.run_id, "-o", "by id.html"]) == 0
    assert capsys.readouterr().out == "by id.html\n"


def test_a_swept_value_out_of_range_is_refused_before_any_job(train):
    said = train(*UNTRACKED, "train.epochs=1,0", "hydra.sweep.dir=sweep", "-m", status=1)
    assert "train.epochs=0 is out of range" in said and not Path("sweep").exists()


def test_a_job_that_cannot_run_fails_the_sweep_after_the_others(train):
    said = train(
        "-m", *UNTRACKED, "dataset.path=none.csv,ratings.csv", "hydra.sweep.dir=sweep", status=1
    )
    assert "none.csv does not exist" in said and metrics_in("sweep/1")["kept_epoch"] == 20


@pytest.mark.parametrize(
    ("study", "jobs"), [("methods", 8), ("ablation", 4), ("lookup", 36), ("sensitivity", 27)]
)
def test_the_studies_run_on_any_data(train, study, jobs):
    train(f"experiment={study}", *UNTRACKED, "train.epochs=2", "hydra.sweep.dir=sweep")
    assert len(json.loads(Path("sweep/children.json").read_text())["data"]) == jobs
    assert metrics_in("sweep/0")["settings"]["train"]["lr"] == 0.01


def test_tuning_gets_the_validation_rmse_and_insists_on_one(train):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    assert (CONF / "experiment" / "tune.yaml").exists()
    assert "no validation part" in train(
        "experiment=tune", *UNTRACKED, "dataset.valid_fraction=0", status=1
    )
    train("experiment=tune", *UNTRACKED, "hydra.sweeper.n_trials=3", "hydra.sweep.dir=sweep")
    best = min(metrics_in(f"sweep/{job}")["valid_rmse"] for job in range(3))
    assert f"best_value: {best}" in Path("sweep/optimization_results.yaml").read_text()


def test_the_report_is_self_contained_and_names_stay_text(train):
    for name in ("<script>alert(1)</script>", "plain"):
        train(*UNTRACKED, f"tracking.run_name={name}")
    train("report", "outputs", "-o", "page.html")
    text = Path("page.html").read_text(encoding="utf-8")
    body = ElementTree.fromstring(text[text.index("<body>") : text.index("</html>")])
    assert "<script" not in text and "src=" not in text and "href=" not in text
    assert body.find("table/tr/td").text == "<script>alert(1)</script>"
    titles = [chart.get("aria-label").partition(":")[0] for chart in body.findall("{*}svg")]
    assert titles[:4] == [
        "RMSE against epochs",
        "RMSE against seconds of training",
        "Time by phase",
        "Memory against RMSE",
    ]
    assert titles[4:] == ["Group errors and promotions"] * 2
