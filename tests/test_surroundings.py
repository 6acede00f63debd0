"""The limits of the machine, and compiling on it."""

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


def test_a_quota_of_cores_is_respected(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # which joblib weighs as it does a container's
    assert (machine.usable_cores(), machine.usable_cores(3)) == (1, 3)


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
