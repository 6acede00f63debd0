"""The limits of the machine, and compiling on it."""

import os
import subprocess
import sys
from pathlib import Path

import numba.core.caching
import psutil
import pytest

from mf_triton import machine
from mf_triton.compiled import compiled
from mf_triton.errors import DataWarning

linux = pytest.mark.skipif(not psutil.LINUX, reason="control groups and ulimit -d are Linux's")


@linux
@pytest.mark.parametrize(
    ("line", "folder", "limit", "usage"),
    [
        ("0::/a/b", "a", "memory.max", "anon"),
        ("0::/a/b", "a", "memory.high", "anon"),
        ("4:memory:/docker/1", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_containers_memory_limit_is_seen(monkeypatch, line, folder, limit, usage):
    Path("own").write_text(f"9:cpu:/\n{line}\n")
    Path(folder).mkdir()
    Path(folder, "memory.stat").write_text(f"file 900\n{usage} 300\n")
    monkeypatch.setattr(machine, "GROUPS", Path())
    monkeypatch.setattr(machine, "OWN_GROUPS", Path("own"))
    Path(folder, limit).write_text("1000\n")
    assert machine.available_memory() == 700
    Path(folder, limit).write_text("max\n")
    assert machine.available_memory() > 10**6


@linux
def test_a_ulimit_is_seen(monkeypatch):
    limit = psutil.Process().memory_info().data + 10**8
    limits = {psutil.RLIMIT_DATA: limit, psutil.RLIMIT_AS: psutil.RLIM_INFINITY}
    monkeypatch.setattr(psutil.Process, "rlimit", lambda _, kind: (limits[kind],) * 2)
    assert machine.available_memory() == pytest.approx(10**8, rel=0.1)


def adding(amount):
    return compiled(lambda x: x + amount)


def test_each_closure_has_a_cache_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [adding(amount)(1) for amount in (1, 2, 1)] == [2, 3, 2]
    assert len(list(tmp_path.rglob("*.nbi"))) == 2


def test_with_nowhere_to_cache_it_runs_with_a_warning(monkeypatch):
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])
    with pytest.warns(DataWarning, match="NUMBA_CACHE_DIR"):
        assert adding(2)(1) == 3


@linux
@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}),
        ("3:cpu,cpuacct:/a/b", {"cpu/a/cpu.cfs_quota_us": "100", "cpu/a/cpu.cfs_period_us": "100"}),
    ],
)
def test_a_cpu_quota_above_this_control_group_is_followed(monkeypatch, line, files):
    monkeypatch.setattr(machine, "GROUPS", Path())
    monkeypatch.setattr(machine, "OWN_GROUPS", Path("own"))
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(8))
    Path("own").write_text(line)
    assert machine.usable_cores() == 8
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert (machine.usable_cores(), machine.usable_cores(3)) == (1, 3)


@linux
def test_output_that_cannot_be_written_ends_quietly_or_with_one_error():
    model = Path(__file__).parent / "fixtures" / "v2"
    command = [sys.executable, "-m", "mf_triton", "recommend", model]
    variables = {name: x for name, x in os.environ.items() if name != "PYTHONUNBUFFERED"}
    reader, closed = os.pipe()
    os.close(reader)
    ends = []
    for output in (closed, os.open("/dev/full", os.O_WRONLY)):
        done = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, env=variables)
        os.close(output)
        ends.append((done.returncode, done.stderr))
    assert ends == [(0, b""), (1, b"Error: [Errno 28] No space left on device\n")]
