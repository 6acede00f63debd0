"""The GPU benchmark's own logic, at a tiny size."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
from benchmarks import gpu, gpu_peers  # noqa: E402


def test_it_sweeps_compares_and_writes_a_launch_table():
    Path("peer").write_text(f"#!{sys.executable}\nprint('Final RMSE : 0.875')\n")
    Path("peer").chmod(0o755)
    peer = str(Path("peer").absolute())
    gpu.main(["--tiny", ".", "--mascot", peer, "--cumf", peer])
    trials = json.loads(Path("gpu.json").read_text())["trials"]
    assert {trial["study"] for trial in trials} == {"launch", "methods", "runs", "lookup"}
    assert {"pytorch", "mascot_naive", "published cumf"} < {trial["contender"] for trial in trials}
    assert all(0 < trial["rmse"] < 2 for trial in trials)
    (entries,) = json.loads(Path("launch_table.json").read_text()).values()
    assert entries.keys() == {"32", "64", "128"} and entries["128"]["lanes_per_multiprocessor"] in (
        16,
        32,
    )


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("half", [False, True])
def test_the_cuda_baseline_compiles(half):
    options = gpu_peers.cuda_options(128, half)
    subprocess.run(
        ["nvcc", "-cubin", "-arch=sm_90", *options, gpu_peers.CUDA_SOURCE, "-o", "out"], check=True
    )
    assert b"hogwild" in Path("out").read_bytes()
