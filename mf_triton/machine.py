"""Metadata about the machine and this process."""

import ctypes
import os
import platform
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import TypeVar

import psutil
import pyarrow as pa

from mf_triton.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")
GROUPS, OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller, in versions 2 and 1: the file of the limit, and the statistic of what is in use.
_MEMORY_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """For passes over large arrays, by functions that release the GIL."""
    items = list(items)
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(min(usable_cores(), len(items))) as pool:
        return list(pool.map(function, items))


def processor() -> str:
    if sys.platform == "linux":
        with open("/proc/cpuinfo") as lines:
            for line in lines:
                if line.startswith("model name"):
                    return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def resident_memory() -> int:
    return psutil.Process().memory_info().rss


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # Unlike `getrusage`, this can be reset.
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reset_peak_memory() -> None:
    with suppress(OSError):  # Only Linux can.
        Path("/proc/self/clear_refs").write_text("5")


def trim_memory() -> None:
    """Give back what the allocators have kept of arrays that are gone."""
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def available_memory() -> int:
    """The least of what the machine, any container, and `ulimit` leave to this process."""
    left = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for kind, size in ((psutil.RLIMIT_DATA, used.data), (psutil.RLIMIT_AS, used.vms)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                left.append(limit - size)
        left += _left_in_control_groups()
    return max(0, min(left))


def _left_in_control_groups() -> Iterator[int]:
    """For this process's group and those above it. Cached files are given up when need be."""
    with suppress(OSError):
        for line in OWN_GROUPS.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _MEMORY_FILES:
                own, (limit, usage) = Path(path.lstrip("/")), _MEMORY_FILES[controller]
                for folder in (GROUPS / controller / x for x in (own, *own.parents)):
                    with suppress(OSError, ValueError, KeyError):  # absent, or with no limit
                        lines = (folder / "memory.stat").read_text().splitlines()
                        yield int((folder / limit).read_text()) - int(
                            dict(map(str.split, lines))[usage]
                        )


def require_memory(needed: int, what: str, remedy: str, available: int | None = None) -> None:
    available = available_memory() if available is None else available
    if needed > available:
        raise UserError(
            f"{what} would need about {in_units(needed)} of memory, and {in_units(available)} "
            f"is available. {remedy}"
        )


def in_units(size: float) -> str:
    unit, name = next(
        (u, n) for u, n in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if size >= u or u == 1e3
    )
    return f"{size / unit:.1f} {name}"


def versions(*packages: str) -> dict[str, str]:
    """The versions of Python and of those of our dependencies and these that are installed."""
    found = {"python": platform.python_version()}
    for package in ("mf_triton", "torch", "triton", "numba", "numpy", "pyarrow", *packages):
        for distribution in metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return found
