"""Whatever a sweep shows is what ran, whatever it chooses is by validation, and it can go on."""

import csv
import json
import os
import shlex
import signal
from pathlib import Path

import pyarrow as pa
import pytest
import threadpoolctl
import torch

from mf_triton import MatrixFactorization
from mf_triton.experiment.console import Console
from mf_triton.experiment.job import Job
from mf_triton.experiment.overrides import quote_text
from mf_triton.machine import usable_cores
from mf_triton.reports import page
from mf_triton.runs import COLOURS, nth_colour
from tests import logs
from tests.helpers import SMALL, UNTRACKED, cli, metrics_in, outcome, write_ratings

QUICK = ["train.epochs=3", "backend=cpu"]
TUNE = ["experiment=tune", *QUICK]


def rows_of(path):
    with open(path, encoding="utf-8") as file:
        return list(csv.DictReader(file))


def stop_in(patch, number):
    """Send SIGTERM after the first epoch of this job of a sweep."""
    usual = Job._train

    def train(job, *given):
        if job.run.number == number:
            signal.raise_signal(signal.SIGTERM)
        usual(job, *given)

    patch.setattr(Job, "_train", train)


def test_tuning_has_one_winner_by_validation_and_plots_its_settings(train, store):
    said = train(*TUNE, *SMALL, "hydra.sweeper.n_trials=3", "hydra.sweep.dir=s")
    best = min((metrics_in(f"s/{n}") for n in range(3)), key=lambda x: x["valid_rmse"])
    parent, *children = store[1]()
    logged = parent.data.metrics
    assert (logged["best/valid_rmse"], logged["best/test_rmse"]) == (
        best["valid_rmse"],
        best["test_rmse"],
    )
    label = parent.data.tags["verdict"].partition(" wins among 3 trials, with validation RMSE")[0]
    assert {*label.split()} == {*best["name"].split()} and len(label) < 40
    assert f"Best: {best['name']}," in said and "seed=" not in said
    assert len({child.data.tags["mlflow.runColor"] for child in children}) == 3
    figures = {path.stem for path in Path("s").glob("rmse*.svg")}
    assert figures == {"rmse-by-train-lr", "rmse-by-train-reg", "rmse-map-0"}
    train(*shlex.split(said.splitlines()[-1])[1:], "hydra.run.dir=winner")
    assert metrics_in("winner")["valid_rmse"] == best["valid_rmse"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("dataset.valid_fraction=0", "no validation part"),
        ("seed=0,1,2", "search seed for the luckiest"),
        ("dataset.fold=0,1", "search dataset.fold for the luckiest"),
    ],
)
def test_tuning_needs_one_validation_part(train, given, words):
    assert words in train(*TUNE, *UNTRACKED, given, status=1)
    assert not [*Path().rglob("metrics.json")]


def test_tuning_has_no_winner_if_every_trial_fails(train, undrawn):
    said = train(*TUNE, *UNTRACKED, "train.lr=5,6", "hydra.sweeper.n_trials=2", status=1)
    assert "2 of the sweep's jobs failed" in said and "Best:" not in said


def test_a_stored_study_goes_on_with_new_trials_and_keeps_its_winner(train, undrawn):
    tune = *TUNE, *UNTRACKED, "hydra.sweeper.storage=sqlite:///study.db"
    train(*tune, "hydra.sweeper.n_trials=3", "hydra.sweep.dir=first")
    said = train(*tune, "hydra.sweeper.n_trials=1", "hydra.sweep.dir=more")
    *first, more = (metrics_in(x) for x in ("first/0", "first/1", "first/2", "more/0"))
    best = min(first, key=lambda x: x["valid_rmse"])
    assert (
        more["name"] not in [x["name"] for x in first] and best["valid_rmse"] < more["valid_rmse"]
    )
    assert f"{best['name']} wins, from an earlier sweep" in Path("more/report.html").read_text()
    assert f"Best: {best['name']}," in said
    for other in ("train=paper", "seed=1"):
        assert f"trials with another {other.partition('=')[0]}," in train(*tune, other, status=1)


def test_the_best_trial_wins_under_either_direction(train, undrawn):
    tune = *TUNE, *UNTRACKED, "hydra.sweeper.n_trials=2", "hydra.sweeper.direction=maximize"
    said = train(*tune, "hydra.sweep.dir=s")
    best = min((metrics_in(f"s/{n}") for n in range(2)), key=lambda x: x["valid_rmse"])
    assert f"Best: {best['name']}," in said and "earlier sweep" not in said


def test_leaks_stand_beside_the_verdict_and_unlike_validation_parts_are_ranked_apart(
    train, undrawn
):
    header, *lines = Path("ratings.csv").read_text().splitlines(True)
    Path("test.csv").write_text("".join([header, *lines[:300]]))
    Path("rest.csv").write_text("".join([header, *lines[300:]]))
    files = "dataset.path=ratings.csv,rest.csv", "dataset.test_path=test.csv"
    said = train("-m", *UNTRACKED, *QUICK, *files, "hydra.sweep.dir=s")
    assert "Beware of dataset.path=ratings.csv: 300 test pairs are also in training" in said
    assert Path("s/report.html").read_text().count("Beware") == 1
    train("-m", *UNTRACKED, *QUICK, *files, "dataset.valid_fraction=0.1", "hydra.sweep.dir=v")
    assert Path("v/report.html").read_text().count("<h2>By validation RMSE") == 2


def test_a_seed_of_a_split_that_draws_nothing_makes_no_repeats(train, undrawn):
    split = "dataset.split=last", "dataset.seed=0,1"
    train("-m", *UNTRACKED, *QUICK, *split, "hydra.sweep.dir=s")
    assert [x["repeats"] for x in rows_of("s/summary.csv")] == ["1"]


def test_null_in_a_swept_path_is_no_file(train, undrawn):
    train("-m", *UNTRACKED, *QUICK, "dataset.cache_dir=null,kept", "hydra.sweep.dir=s")
    assert metrics_in("s/0")["settings"]["dataset"]["cache_dir"] is None
    train("resume=s")
    assert Path("kept").is_dir() and not Path("null").exists()
    assert quote_text(["experiment=methods", "warm_start=a,b"])[1] == "warm_start='a','b'"


def test_a_sweep_that_is_stopped_in_its_report_or_has_a_dead_job_is_resumed(
    train, store, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(page, "write_csv", lambda *_: signal.raise_signal(signal.SIGTERM))
        said = train("-m", *SMALL, *QUICK, "hydra.sweep.dir=s", status=143)
    parent, _ = store[1]()
    assert said.endswith("resume=s\n") and parent.info.status == "KILLED"
    assert Path("s/rmse.pdf").exists()
    store[0].create_run(parent.info.experiment_id, tags={"mlflow.parentRunId": parent.info.run_id})
    train("resume=s")
    assert [x.info.status for x in store[1]()] == ["FINISHED", "FINISHED", "KILLED"]


def test_a_stopped_sweep_is_finished_as_one(train, store, monkeypatch, undrawn):
    sweep = "-m", *SMALL, *QUICK, "train.lr=5,0.05", "seed=0,1,2"
    with monkeypatch.context() as patch:
        stop_in(patch, 4)
        assert train(*sweep, "hydra.sweep.dir=s", status=143).endswith("resume=s\n")
    saved = Path("s/3/model.safetensors").stat().st_mtime_ns
    assert "another train.lr" in train("resume=s", "train.lr=1", status=1)
    said = train("resume=s", "threads=1")
    assert "Resuming after epoch 1" in said and "diverged" not in said
    assert [x["status"] for x in rows_of("s/results.csv")] == ["failed"] * 3 + ["finished"] * 3
    assert Path("s/3/model.safetensors").stat().st_mtime_ns == saved
    parent, *children = store[1]()
    assert [x.info.status for x in (parent, *children[3:])] == ["FINISHED"] * 4
    assert {child.data.tags["mlflow.parentRunId"] for child in children} == {parent.info.run_id}
    assert (len(children), parent.data.metrics["jobs/finished"]) == (6, 3)
    colours = [child.data.tags["mlflow.runColor"] for child in children]
    assert colours == [nth_colour(0)] * 3 + [nth_colour(1)] * 3
    assert parent.data.tags["mlflow.note.content"].startswith("train.lr=0.05 has test RMSE")
    train(*UNTRACKED, *QUICK, "seed=1", "hydra.run.dir=alone")
    assert outcome("s/4")[1] == outcome("alone")[1] and metrics_in("s/4")["resumed"]
    write_ratings(count=5000)
    assert "ratings.csv is missing or has changed" in train("resume=s", status=1)


@pytest.mark.parametrize("storage", ["null", "sqlite:///study.db"])
def test_a_stopped_tuning_is_finished(train, monkeypatch, undrawn, storage):
    tune = *TUNE, *UNTRACKED, "hydra.sweeper.n_trials=3", f"hydra.sweeper.storage={storage}"
    with monkeypatch.context() as patch:
        stop_in(patch, 1)
        train(*tune, "hydra.sweep.dir=s", status=143)
    said, jobs = train("resume=s"), rows_of("s/results.csv")
    assert "Resuming after epoch 1" in said and said.count("million updates") == 2
    assert [x["status"] for x in jobs] == ["finished"] * 3 and len({x["name"] for x in jobs}) == 3
    assert f"Best: {min(jobs, key=lambda x: float(x['valid_rmse']))['name']}," in said


def test_tables_and_mlflow_name_the_format_that_ran(train, store, undrawn):
    methods = "method=fp32,switching,stochastic,muppet"
    train("-m", *SMALL, *QUICK, methods, "precision=int8,bf16", "hydra.sweep.dir=s")
    ran = ["fp32", "fp32", "fp16", "bf16", "int8", "bf16_sr", "fixed", "fixed"]
    assert [x["precision"] for x in rows_of("s/results.csv")] == ran
    assert [child.data.params["precision"] for child in store[1]()[1:]] == ran
    labels = [x["run"] for x in rows_of("s/summary.csv")]
    assert labels[:3] == ["fp32", "switching fp16", "switching bf16"] and len(labels) == 6
    train(*UNTRACKED, *QUICK, "method=mem_quant", "precision=bf16_sr", "hydra.run.dir=alone")
    assert outcome("s/5") == outcome("alone")


@pytest.mark.parametrize("method", ["stochastic", "busiest", "mascot_capped"])
def test_the_library_has_the_methods_of_the_command(train, method):
    train(*UNTRACKED, *QUICK, f"method={method}", "dataset.test_fraction=0", "hydra.run.dir=run")
    own = MatrixFactorization(method, factors=16, epochs=3, backend="cpu").fit("ratings.csv")
    assert own.item_factors() == MatrixFactorization.load("run").item_factors()
    assert own._settings().method == MatrixFactorization.load("run")._settings().method


def test_threads_caps_every_library_for_the_job_alone(train, monkeypatch):
    def threads():
        blas = [
            x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"
        ]
        return torch.get_num_threads(), pa.cpu_count(), usable_cores(), max(blas)

    seen = []
    monkeypatch.setattr(Console, "epoch", lambda *_: seen.append(threads()))
    torch.set_num_threads(2)
    try:
        before = threads()
        train(*UNTRACKED, *QUICK, "threads=1")
        MatrixFactorization(threads=1, epochs=1).fit("ratings.csv", callback=Console.epoch)
        assert seen == [(1, 1, 1, 1)] * 4 and threads() == before
    finally:
        torch.set_num_threads(1)


def test_a_next_run_stands_beside_its_strongest_baseline(train, store):
    logs.own_favourites().to_csv("ratings.csv", index=False)
    said, metrics = train(*SMALL, "train=next", "hydra.run.dir=run"), metrics_in("run")
    (run,), best = store[1](), metrics["baseline_favourites_ndcg"]
    assert best > 2 * metrics["baseline_ndcg"] and "(most popular: 0." not in said.split("Lists")[0]
    assert run.data.metrics["final/test_ndcg_of_strongest_baseline"] == best
    assert run.data.metrics["curves/test_ndcg_of_strongest_baseline"] == pytest.approx(best)
    assert "own favourites" in run.data.tags["mlflow.note.content"]
    assert run.info.run_name.endswith(" next mascot file") and run.data.params["train"] == "next"
    assert run.info.end_time - run.info.start_time > 1000 * metrics["training_seconds"]
    assert "groups.svg" in [x.path for x in store[0].list_artifacts(run.info.run_id)]
    train("report", "run")
    assert "own favourites" in Path("run/ndcg.svg").read_text()
    assert f"is own favourites, with test NDCG@10 {best:.4f}" in Path("run/report.html").read_text()
    assert "mascot, seed 0" in Path("run/groups-0.svg").read_text()


def test_every_colour_shows_on_black_and_on_white():
    colours = [nth_colour(n) for n in range(40)]
    greys = [sum(bytes.fromhex(colour[1:])) / 3 for colour in colours]
    assert len({*colours}) == 40 and {*COLOURS.values()} < {*colours}
    assert min(greys) > 60 and max(greys) < 190


@pytest.mark.parametrize("fold", ["{fold}", "${dataset.fold}"])
def test_folds_may_be_pairs_of_files(train, undrawn, fold):
    header, *lines = Path("ratings.csv").read_text().splitlines(True)
    for n in (1, 2, 5):
        Path(f"u{n}.test").write_text("".join([header, *lines[n::6]]))
        Path(f"u{n}.base").write_text(
            "".join([header, *(x for at, x in enumerate(lines) if at % 6 != n)])
        )
    files = *UNTRACKED, *QUICK, f"dataset.path=u{fold}.base", f"dataset.test_path=u{fold}.test"
    train("-m", *files, "dataset.fold=1,2,5", "method=fp32,mascot", "hydra.sweep.dir=s")
    assert metrics_in("s/4")["settings"]["dataset"]["test_path"] == "u5.test"
    found = [(x["run"], x["repeats"], x["against"]) for x in rows_of("s/summary.csv")]
    assert found == [("fp32", "3", ""), ("mascot", "3", "fp32")]
    assert "needs dataset.fold" in train(*files[:-2], "dataset.path=u{fold}.base", status=1)
    crossed = "dataset.path=u1.base,u2.base", "dataset.test_path=u1.test,u2.test"
    assert "every training file on every" in train("-m", *files[:-2], *crossed, status=1)
    for n in (1, 2):
        pair = f"dataset.path=u{n}.base", f"dataset.test_path=u{n}.test"
        train(*files[:-2], *pair, f"hydra.run.dir=apart/{n}")
    train("report", "apart")
    assert [x["repeats"] for x in rows_of("apart/summary.csv")] == ["2"]


def test_workers_count_their_exchange_and_run_under_a_long_temporary_folder(monkeypatch):
    (folder := Path("long" * 40).absolute()).mkdir()
    cli("--help")  # The tests' own fork server needs a short one.
    monkeypatch.setitem(os.environ, "TMPDIR", str(folder))
    cli("-m", *UNTRACKED, *QUICK, "distributed=gasgd", "hydra.sweep.dir=s")
    metrics = json.loads(Path("s/0/metrics.json").read_text())
    seconds = metrics["seconds"]["update"] + metrics["seconds"]["exchange"]
    assert metrics["updates_per_second"] == pytest.approx(3 * metrics["data"]["train"] / seconds)
