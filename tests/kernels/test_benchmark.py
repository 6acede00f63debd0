"""The GPU benchmark's own logic, at a tiny size."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
import torch

from mf_triton import read_ratings
from mf_triton.data.assembly import assemble
from mf_triton.data.ratings import select
from mf_triton.settings import TrainSettings
from tests.helpers import planted

pytest.importorskip("triton")
from benchmarks import gpu, gpu_peers  # noqa: E402
from benchmarks.common import rmse  # noqa: E402
from benchmarks.document.gpu import gpu as gpu_section  # noqa: E402

# The shape of what the published MASCOT prints.
PUBLISHED = "49 0.0003 0.9\n50 0.0003 0.875\nParameters update per epoch      : 2e+04"


def trials_in(folder):
    return json.loads(Path(folder, "gpu.json").read_text())["trials"]


def test_it_runs_every_study_and_writes_a_launch_table(monkeypatch):
    Path("peer").write_text(f"#!{sys.executable}\nprint({PUBLISHED!r})\n")
    Path("peer").chmod(0o755)
    peer = str(Path("peer").absolute())
    monkeypatch.setattr(gpu, "choose_launch", lambda default, tried: tried[-1])
    gpu.main(["--tiny", "out", "--mascot", peer, "--cumf", peer])
    ranking = [trial for trial in trials_in("out") if trial["study"] == "ranking"]
    assert [(trial["contender"], trial["fp32_share"]) for trial in ranking] == [
        ("mascot", 0),
        ("fp32", 1),
    ]
    assert all(trial["ranked_users"] == 3 and trial["tile"] == 128 for trial in ranking)
    paper = {x["contender"]: x for x in trials_in("out") if x["study"] == "paper"}
    for method in ("mascot", "muppet", "fp32"):
        published = paper[f"published {method}"]
        assert (published["rmse"], published["epoch_seconds"]) == (0.875, [0.02])
        assert paper[method]["run_length"] == 1
    assert "published cumf" in paper
    trials = [x for x in trials_in("out") if x["study"] not in ("ranking", "paper")]
    assert [trial["contender"] for trial in trials[:2]] == ["mascot", "fp32"]
    assert {trial["study"] for trial in trials} == {"launch", "methods", "runs", "lookup"}
    assert {"pytorch", "mascot_naive"} < {trial["contender"] for trial in trials}
    data = gpu.tiny_dataset()
    of_the_mean = rmse(data.metadata.mean, data)
    for trial in trials:  # In one epoch only biases learn much, and PyTorch's model has none.
        low, high = (0.99, 1.01) if trial["contender"].startswith("pytorch") else (0.9, 0.99)
        assert "cuda" in trial["contender"] or low < trial["rmse"] / of_the_mean < high
    assert all(0 < t["fp32_share"] < 1 for t in trials if t["study"] == "lookup")
    results = json.loads(Path("out/gpu.json").read_text())
    assert results["fit"]["ratings"] == 48 and results["fit"]["phases"]["update"] > 0
    assert results["top_n"]["same_as_fp32"]["fused"] == 1
    assert "the top 10 of" in gpu_section(results)
    entry = {"warps": 2, "lanes_per_multiprocessor": ANY}
    entries = json.loads(Path("out/launch_table.json").read_text())
    assert any(x.get("64") == entry == x.get("128") for x in entries.values())


def test_the_deadline_ends_a_trial_and_keeps_those_before_it(monkeypatch):
    monkeypatch.setattr(gpu.Bench, "baselines", lambda *_: signal.raise_signal(signal.SIGALRM))
    gpu.main(["--tiny", "out"])
    assert [trial["contender"] for trial in trials_in("out")] == ["mascot", "fp32"]
    with gpu.deadline(0.001):
        time.sleep(60)
        pytest.fail("The deadline did not come.")


def test_a_study_that_fails_is_reported_and_the_next_still_runs(monkeypatch, capsys):
    ran = []
    monkeypatch.setattr(gpu, "studies", lambda *_: [lambda: 1 / 0, lambda: ran.append(1)])
    with pytest.raises(SystemExit, match="1"):
        gpu.main(["--tiny", "out"])
    assert ran and "ZeroDivisionError" in capsys.readouterr().err


def test_a_launch_is_chosen_only_if_it_is_as_accurate_and_clearly_faster():
    default, close, faster, fastest, wrong = (
        {"updates_per_second": speed, "rmse": error}
        for speed, error in [(100, 1.0), (102, 1.0), (110, 1.0), (120, 1.001), (200, 1.01)]
    )
    assert gpu.choose_launch(default, [close, faster, fastest, wrong]) is fastest
    assert gpu.choose_launch(default, [close, wrong]) is None


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("half", [False, True])
def test_the_cuda_baseline_compiles(half):
    options = gpu_peers.cuda_options(128, half)
    subprocess.run(
        ["nvcc", "-cubin", "-arch=sm_90", *options, gpu_peers.CUDA_SOURCE, "-o", "out"], check=True
    )
    assert b"hogwild" in Path("out").read_bytes()


def test_the_pytorch_baseline_learns():
    """One epoch of the tiny benchmark is too short to show it."""
    ratings = read_ratings(planted())
    held = np.arange(len(ratings)) % 10 == 0
    data = assemble(ratings, ~held, test=select(ratings, held))
    train = TrainSettings(factors=64, epochs=60, lr=0.05, schedule="constant", init_scale=0.05)
    found = gpu_peers.Baselines(data, torch.device("cpu")).pytorch(train)
    assert found["rmse"] < 0.7 * rmse(data.metadata.mean, data)
