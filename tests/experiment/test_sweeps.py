import csv
import itertools
import json
import re
import signal
import statistics
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

from mf_triton import MatrixFactorization
from mf_triton.cli.main import main
from mf_triton.data import reuse
from mf_triton.experiment import job, overrides
from mf_triton.experiment.job import Job
from mf_triton.ops.cpu import backend
from tests.helpers import (
    COMMAND,
    SMALL,
    UNTRACKED,
    cli,
    cold_cli,
    metrics_in,
    outcome,
    running,
    write_ratings,
)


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
    assert re.fullmatch(r"\d\d:\d\d:\d\d sweep over train.lr, seed", parent.info.run_name)
    assert parent.info.status == "FINISHED" and "has test RMSE" in parent.data.tags["verdict"]
    assert {child.data.tags["mlflow.parentRunId"] for child in children} == {parent.info.run_id}
    assert {child.info.run_name: child.info.status for child in children} == {
        f"{first + seed} train.lr={lr} seed={seed}": status
        for first, lr, status in ((0, 5, "FAILED"), (2, 0.05, "FINISHED"))
        for seed in (0, 1)
    }
    assert {file.path for file in client.list_artifacts(parent.info.run_id)} > {
        "report.html",
        "children.json",
        "rmse.svg",
        "rmse.pdf",
        "results.csv",
    }
    assert parent.data.metrics["jobs/finished"] == 2 and "best/test_rmse" in parent.data.metrics
    errors = [metrics_in(f"sweep/{job}")["test_rmse"] for job in (2, 3)]
    (row,) = json.loads(Path("sweep/children.json").read_text())["data"]
    with open("sweep/results.csv") as file:
        jobs = [
            (x["status"], x["train.lr"], x["seed"], x["test_rmse"]) for x in csv.DictReader(file)
        ]
    assert jobs == [
        ("failed", "5", "0", ""),
        ("failed", "5", "1", ""),
        *(("finished", "0.05", str(n), str(errors[n])) for n in (0, 1)),
    ]
    assert row[:3] == [
        "train.lr=0.05",
        "2",
        f"{statistics.mean(errors):.4f} ± {statistics.stdev(errors):.4f}",
    ]
    assert Path("sweep/report.html").read_text(encoding="utf-8").count("diverged") == 2
    assert main(["report", parent.info.run_id, "-o", "by id.html"]) == 0
    assert capsys.readouterr().out == "by id.html\n"


def test_a_sweep_whose_jobs_change_folder(train, undrawn):
    train("-m", *UNTRACKED, "hydra.job.chdir=true", "train.epochs=1", "hydra.sweep.dir=sweep")
    assert Path("sweep/report.html").exists() and Path("sweep/0/model.safetensors").exists()


def test_a_swept_value_out_of_range_is_refused_before_any_job(train):
    said = train(*UNTRACKED, "train.epochs=1,0", "hydra.sweep.dir=sweep", "-m", status=1)
    assert "train.epochs=0 is out of range" in said and not Path("sweep").exists()


def test_a_job_that_cannot_run_fails_the_sweep_after_the_others(train, undrawn):
    said = train(
        "-m", *UNTRACKED, "dataset.path=none.csv,ratings.csv", "hydra.sweep.dir=sweep", status=1
    )
    assert "none.csv does not exist" in said and metrics_in("sweep/1")["kept_epoch"] == 20


@pytest.mark.parametrize(
    ("study", "jobs"), [("methods", 8), ("ablation", 7), ("lookup", 36), ("sensitivity", 24)]
)
def test_the_studies_run_on_any_data(train, study, jobs, request):
    if study != "methods":  # `test_reports.py` has the figures of sweeps over numbers.
        request.getfixturevalue("undrawn")
    train(f"experiment={study}", *UNTRACKED, "train.epochs=2", "hydra.sweep.dir=sweep")
    assert len(json.loads(Path("sweep/children.json").read_text())["data"]) == jobs
    assert metrics_in("sweep/0")["settings"]["train"]["lr"] == 0.01


def test_the_studies_take_five_folds_of_movielens():
    for more, folds in (([], True), (["dataset.split=time"], False), (["dataset=netflix"], False)):
        found = overrides.for_studies(["experiment=methods", "dataset=ml10m", *more])
        assert ("dataset.fold=0,1,2,3,4" in found) == folds


def test_the_report_is_self_contained_and_names_stay_text(train):
    names = "<script>alert(1)</script>", "=$x_1^$ 5%"
    for name in names:
        train(*UNTRACKED, f"tracking.run_name={name}")
    train("report", "outputs", "-o", "page.html")
    text = Path("page.html").read_text(encoding="utf-8")
    body = ElementTree.fromstring(text[text.index("<body>") : text.index("</html>")])
    assert "<script" not in text and not re.search('src=|href="(?!#|data:)', text)
    assert body.find("table/tr/td").text == names[0]
    figures = [{x.strip() for x in svg.itertext()} for svg in body.findall("{*}svg")]
    assert len(figures) == 8 and all(figure > {*names} for figure in figures[:6])
    assert "\n'=$x_1^$ 5%,1," in Path("page-files/summary.csv").read_text()
    assert r"=\$x\_1\textasciicircum{}\$ 5\% & 1 &" in Path("page-files/summary.tex").read_text()


def test_a_sweeps_report_follows_a_reused_folder_a_stop_and_a_resume(
    train, undrawn, store, monkeypatch
):
    sweep = "-m", *SMALL, "train.epochs=2", "method=fp32", "hydra.sweep.dir=sweep"
    train(*sweep, "seed=5,6,7", "tracking.enabled=false")
    usual = Job._train
    with monkeypatch.context() as patch:
        stop = signal.default_int_handler
        patch.setattr(
            Job, "_train", lambda job, *x: stop(2, None) if job.settings.seed else usual(job, *x)
        )
        train(*sweep, "seed=0,1", status=130)
    page = Path("sweep/report.html").read_text("utf-8")
    assert "<b>Stopped:</b> seed=1" in page and "<td>fp32</td><td>1</td>" in page
    train("resume=sweep/1")
    page, parent = Path("sweep/report.html").read_text("utf-8"), store[1]()[0]
    assert "Stopped" not in page and "<td>fp32</td><td>2</td>" in page
    assert (parent.info.status, parent.data.metrics["jobs/finished"]) == ("FINISHED", 2)
    assert (
        Path(store[0].download_artifacts(parent.info.run_id, "report.html")).read_text("utf-8")
        == page
    )


def test_jobs_that_never_started_are_listed(train, undrawn, monkeypatch):
    usual, stop = Job._train, signal.default_int_handler
    monkeypatch.setattr(
        Job, "_train", lambda job, *x: stop(2, None) if job.settings.seed else usual(job, *x)
    )
    train("-m", *UNTRACKED, "train.epochs=1", "seed=range(3)", "hydra.sweep.dir=s", status=130)
    with open("s/results.csv") as file:
        jobs = [(x["name"], x["status"]) for x in csv.DictReader(file)]
    assert jobs == [("seed=0", "finished"), ("seed=1", "stopped"), ("job 2", "not started")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_job_and_the_sweep(number):
    with running(
        *COMMAND,
        "-m",
        *UNTRACKED,
        "method=fp32,mpt",
        "train.epochs=100000",
        "checkpoint.every_seconds=0",
        "hydra.sweep.dir=s",
    ) as sweep:
        while (
            not Path("s/0/checkpoint.safetensors").exists()
            or Path("s/0/checkpoint.safetensors").stat().st_size < 10_000
        ):
            assert sweep.poll() is None
            time.sleep(0.1)
        sweep.send_signal(number)
        assert "resume=s\n" in sweep.communicate()[1] and sweep.returncode == 128 + number
    assert not Path("s/1").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_a_job_saves_keeps_it_and_stops_the_sweep(
    train, undrawn, monkeypatch, number
):
    usual = job.write_results
    monkeypatch.setattr(job, "write_results", lambda *x: signal.raise_signal(number) or usual(*x))
    train("-m", *UNTRACKED, "train.epochs=1", "seed=0,1", "hydra.sweep.dir=s", status=128 + number)
    with open("s/results.csv") as file:
        assert [x["status"] for x in csv.DictReader(file)] == ["finished", "not started"]


def test_an_unforeseen_error_in_one_job_does_not_stop_the_others(train, undrawn, monkeypatch):
    usual = Job._train
    monkeypatch.setattr(Job, "_train", lambda job, *x: 1 / job.settings.seed and usual(job, *x))
    said = train("-m", *UNTRACKED, "train.epochs=1", "seed=0,1", "hydra.sweep.dir=s", status=1)
    assert "seed=0: failed. ZeroDivisionError" in said and metrics_in("s/1")["kept_epoch"] == 1


def test_jobs_share_the_data_and_its_layout_and_get_the_results_that_they_would_alone(
    train, undrawn, monkeypatch
):
    reads, layouts = [], []
    for module, name, calls in ((reuse, "load_dataset", reads), (backend, "lay_out", layouts)):
        usual = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x, f=usual, c=calls: c.append(1) or f(*x))
    common = *UNTRACKED, "train.epochs=3", "dataset.seed=0", "backend=cpu"
    swept = {
        "seed": (0, 1),
        "train.scale": ("standard", "raw"),
        "train.run_length": (8, 2),
        "method": ("mascot", "fp32"),
    }
    train("-m", *common, *(f"{k}={a},{b}" for k, (a, b) in swept.items()), "hydra.sweep.dir=s")
    assert (len(reads), len(layouts)) == (1, 8)
    for number, values in enumerate(itertools.product(*swept.values())):
        own = (f"{key}={value}" for key, value in zip(swept, values, strict=True))
        if number in (1, 3, 4, 8, 15):
            train(*common, *own, f"hydra.run.dir=alone{number}")
            assert outcome(f"s/{number}") == outcome(f"alone{number}")


def test_a_file_that_changes_between_sweeps_is_read_again(train, undrawn):
    for count in (6000, 3000):
        write_ratings(count=count)
        train("-m", *UNTRACKED, "train.epochs=1", f"hydra.sweep.dir=s{count}")
        assert metrics_in(f"s{count}/0")["data"]["test"] == count // 10


def test_the_table_of_groups_and_an_ids_group(train, capfd):
    options = "method.groups=4", "method.threshold=0", "method.sample=1", "method.budget_bytes=1e6"
    train(*UNTRACKED, *options, "precision=int8", "hydra.run.dir=run")
    assert metrics_in("run")["settings"]["method"]["interval"] == 2
    assert main(["groups", "run"]) == 0
    groups = list(csv.DictReader(capfd.readouterr().out.splitlines()))
    assert sum(int(x["rows"]) for x in groups) == 280
    assert (groups[-1]["precision"], groups[-1]["promoted"]) == ("fp32", "0 and 8")
    assert re.fullmatch(
        r"\d+ writes to a row in an epoch and error \S+ times its baseline", groups[-1]["why"]
    )
    model = MatrixFactorization.load("run")._model
    top = model.items.ids[model.item_counts().argmax()].as_py()
    assert main(["groups", "run", "--item", top]) == 0
    (found,) = csv.DictReader(capfd.readouterr().out.splitlines())
    assert found == {"id": top, "ratings": groups[-1]["most_ratings"]} | groups[-1]


def test_a_mistake_in_a_config_folder_names_the_key(train):
    Path("mine/method").mkdir(parents=True)
    Path("mine/method/own.yaml").write_text("name: mascot\ntreshold: 3\n")
    assert "method.treshold" in train("--config-dir", "mine", "method=own", status=1)
