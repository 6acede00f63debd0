"""What a report concludes, from copies of one real run with chosen scores."""

import copy
import itertools
import json
from contextlib import chdir
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from mf_triton.cli.main import main
from mf_triton.reports import comparison, figures, page, tables
from mf_triton.reports.differences import references
from mf_triton.reports.finding import read_jobs
from mf_triton.reports.grouping import by_score, group_runs
from mf_triton.reports.verdict import verdict
from mf_triton.settings import RECIPES
from tests.helpers import UNTRACKED, cli, metrics_in, write_ratings


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("real")):
        write_ratings()
        cli(*UNTRACKED, "method=fp32", "train.epochs=1", "hydra.run.dir=run")
        return metrics_in("run")


@pytest.fixture
def add(real):
    """A function that writes a run with this curve, or only this score, in the folder `runs`."""

    def write(method, seed, *curve, recipe="default", metric="rmse", more=None, **train):
        run, key = copy.deepcopy(real), f"test_{metric}"
        run["epochs"] = [run["epochs"][0] | {"epoch": n + 1, key: x} for n, x in enumerate(curve)]
        run |= {"method": method, "metric": metric, key: curve[-1], "kept_epoch": len(curve)}
        run["settings"] |= {"seed": seed, "train": asdict(RECIPES[recipe]) | train}
        run["settings"]["method"]["name"] = method
        run |= more or {}
        folder = Path("runs", f"{len([*Path().glob('runs/*')]):02}")
        folder.mkdir(parents=True)
        (folder / "metrics.json").write_text(json.dumps(run))

    return write


def groups():
    return group_runs(read_jobs([Path("runs")]).finished)


def verdicts():
    return [" ".join(verdict(alike, score)) for score, alike in by_score(groups()).items()]


@pytest.mark.parametrize(
    ("scores", "opening", "gap"),
    [
        (
            [0.91, 0.921, 0.929],
            "fp32 wins, with test RMSE 0.9100",
            "1.10%, which is more than noise",
        ),
        ([0.901, 0.913, 0.919], "fp32 is ahead", "undecided, and more seeds would tell"),
        ([0.9, 0.91, 0.92], "fp32 and afp tie", "afp ties with it"),
        ([0.95], "fp32 is ahead", "too few repeats"),
    ],
)
def test_the_verdict_says_who_wins_by_how_much_and_whether_that_is_noise(add, scores, opening, gap):
    for seed, best in enumerate([0.9, 0.91, 0.92]):
        add("fp32", seed, best)
    for seed, score in enumerate(scores):
        add("afp", seed, score)
    (words,) = verdicts()
    assert words.startswith(opening) and gap in words


def test_a_run_gains_nothing_by_lacking_a_hard_seed(add):
    for seed, score in enumerate([0.9, 0.95, 0.95]):
        add("fp32", seed, score)
    add("afp", 0, 0.91)
    (words,) = verdicts()
    assert words.startswith("fp32 is ahead") and "more seeds would tell" in words


def test_runs_on_a_file_that_has_grown_are_ranked_apart(add, real):
    add("fp32", 0, 0.9)
    add("afp", 0, 0.8, more={"data": real["data"] | {"train": 2 * real["data"]["train"]}})
    assert [words.partition(" has ")[0] for words in verdicts()] == ["fp32", "afp"]


def test_a_page_opens_with_the_verdict_and_a_rerun_is_no_new_repeat(add):
    for _ in range(4):
        for seed, gap in enumerate([0.01, 0.02]):
            add("fp32", seed, 0.9)
            add("afp", seed, 0.9 + gap)
    text = page.write_report(["runs"], None).read_text("utf-8")
    assert "<h2>By test RMSE</h2><p><b>fp32 is ahead, with test RMSE 0.9000" in text
    assert "undecided: it loses in 2 of 2 repeats" in text and "clear winner" not in text
    assert "<td>afp</td><td>2</td>" in text and "left out: 12" in text
    assert "Data: ratings.csv. Test: dataset.split=random. Recipe: default. Model: k =" in text


def test_unlike_scores_are_ranked_apart_and_a_recipe_goes_by_its_name(add):
    add("fp32", 0, 0.9)
    add("fp32", 0, 0.8, recipe="paper")
    for n in (5, 50):
        add("fp32", 0, n / 100, recipe="ranking", metric="ndcg", top_n=n)
    assert [words.partition(" (")[0] for words in verdicts()] == [
        "train=default has test RMSE 0.9000",
        "train=paper has test RMSE 0.8000",
        "train=ranking train.top_n=5 has test NDCG@5 0.0500",
        "train=ranking train.top_n=50 has test NDCG@50 0.5000",
    ]


def test_the_best_point_of_a_curve_that_overfits_is_in_view(add):
    add("fp32", 0, 3, 0.8, 0.9, 0.95, 1, 1.01, 1.02, 1.03)
    figure = next(comparison.draw(groups()))[1]
    low, high = figure.axes[0].get_ylim()
    assert low < 0.8 and 1.03 < high < 3
    assert figure.axes[0].get_title(loc="left") == "Early epochs lie beyond the axis."


def test_figures_use_every_epoch_and_second_and_pair_the_seeds(add):
    add("fp32", 0, 4, 1.0)
    add("fp32", 1, 4, 3, 2.0)
    add("afp", 1, 4, 2.12)
    add("afp", 0, 4, 1.1)
    found = groups()
    for run in (run for runs in found.values() for run in runs):
        each, count = {"update": 1, "error": 0.5}, len(run["epochs"])
        spent = {f"seconds/{phase}": x for phase, x in (each | {"compile": 9}).items()}
        run["epochs"] = [{"test_rmse": record["test_rmse"]} | spent for record in run["epochs"]]
        run["seconds"] = dict.fromkeys(comparison.PREPARATION, 0.25) | {"compile": 9, "total": 20}
        run["seconds"] |= {phase: count * x for phase, x in each.items()}
    axes = {name: figure.axes[0] for name, figure in comparison.draw(found)}
    assert axes["rmse"].lines[0].get_ydata().tolist() == [4, 2, 1.5]
    assert axes["rmse"].get_ylim()[1] < 4
    assert axes["rmse-seconds"].lines[1].get_xdata().tolist() == [2.5, 4]
    (interval,) = axes["rmse-differences"].containers[1][2][0].get_segments()
    assert interval[:, 0] == pytest.approx([0.11 - 0.127, 0.11 + 0.127], abs=1e-3)
    assert sum(bar.get_width() for bar in axes["whole-time"].patches) == pytest.approx(40)


def test_the_variants_of_a_method_have_colours_of_their_own():
    variants = [figures.Series(str(n), "mascot", None, None) for n in range(8)]
    variants.append(figures.Series("other", "fp32", None, None))
    assert len({look["color"] for _, look in figures.looks_of(variants)}) == len(variants)


def written(name):
    return Path("runs", name).read_text("utf-8")


def test_differences_are_from_fp32_or_a_chosen_run_and_paired(add):
    for seed, luck in enumerate([0.0, 0.1, 0.2]):
        add("fp32", seed, 0.5 + luck)
        add("mpt", seed, 0.51 + luck + seed / 1000)
    for seed in (0, 1):  # Its third seed failed, so only two are paired.
        add("afp", seed, 0.48 + seed / 10)
    assert main(["report", "runs"]) == 0
    assert r"mpt & fp32 & 3 & +0.0110 $\pm$ 0.0025 \\" in written("summary.tex")
    assert r"afp & fp32 & 2 & -0.0200 $\pm$ 0.0000 \\" in written("summary.tex")
    assert "Differences from fp32" in written("rmse-differences.svg")
    assert main(["report", "runs", "--against", "method=mpt"]) == 0
    assert r"fp32 & mpt & 3 & -0.0110" in written("summary.tex")
    assert "Differences from mpt" in written("rmse-differences.svg")
    assert main(["report", "runs", "--against", "method=muppet"]) == 1
    assert main(["report", "runs", "--against", "seed=0"]) == 1
    assert r"fp32 & mpt" in written("summary.tex")


def test_each_run_is_compared_with_the_fp32_that_shares_its_settings(add):
    for method, lr in itertools.product(("fp32", "afp"), (0.01, 0.1)):
        add(method, 0, 0.5 + lr, lr=lr)
    ((score, alike),) = by_score(groups()).items()
    assert references(alike, score)["afp train.lr=0.1"] == "fp32 train.lr=0.1"
    assert references(alike, score, ["train.lr=1e-1"])["afp train.lr=0.01"] == "afp train.lr=0.1"


def test_a_sweep_over_numbers_is_plotted_against_them(add):
    for lr, reg in itertools.product((0.1, 0.01, 0.03), (0.02, 0.2)):
        add("fp32", 0, lr + reg, lr=lr, reg=reg)
    axes = {name: figure.axes[0] for name, figure in comparison.draw(groups())}
    line = axes["rmse-by-train-lr"].lines[0]
    assert line.get_xydata() == pytest.approx(np.array([[0.01, 0.03], [0.03, 0.05], [0.1, 0.12]]))
    cells = axes["rmse-map-0"].images[0].get_array().data  # The rate is across.
    wanted = np.add.outer([0.02, 0.2], [0.01, 0.03, 0.1])
    assert cells == pytest.approx(
        wanted if axes["rmse-map-0"].get_xlabel() == "train.lr" else wanted.T
    )


def test_labels_are_short_but_never_merge_two_settings(add):
    for lr in (0.012345678901234567, 0.05):
        add("fp32", 0, 1, lr=lr)
    assert [*groups()] == ["train.lr=0.01235", "train.lr=0.05"]
    add("fp32", 0, 1, lr=0.0123459)
    assert len(groups()) == 3


def test_the_report_says_who_loses_to_the_mean_and_who_never_promoted(add):
    add("fp32", 0, 0.5, more={"baseline_rmse": 1.0})
    add("switching", 0, 1.2, more={"baseline_rmse": 1.0, "fp32_share": 0.0})
    add("mascot", 0, 0.6, more={"baseline_rmse": 1.0, "fp32_share": 0.1, "trust": 0.5})
    text = page.write_report(["runs"], None).read_text("utf-8")
    assert "the mean, with test RMSE 1.0000. It is not beaten by switching.</p>" in text
    assert "<p>switching never promoted a row" in text
    assert "<p>The safeguard blended mascot with" in text


def test_a_resumed_jobs_peak_is_left_out(add):
    add("fp32", 0, 1, more={"peak_gpu_bytes": 2e6})
    add("fp32", 1, 1, more={"peak_gpu_bytes": 9e6, "resumed": True})
    assert "peak on the GPU 2.0 MB" in verdicts()[0]
    assert dict(zip(*tables.summary(groups()), strict=True))["peak GPU MB"] == "2"
