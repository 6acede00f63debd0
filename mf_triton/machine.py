"""The cores, memory and package versions of the machine and of this process."""

import ctypes
import platform
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from itertools import product
from pathlib import Path
from typing import TypeVar

import psutil
import pyarrow as pa

from mf_triton.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")
GROUPS, OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For each cgroup controller ("" in version 2, "memory" in version 1): the files that hold
# limits, and the entry of memory.stat that gives the bytes in use.
_MEMORY_FILES = {
    "": (("memory.max", "memory.high"), "anon"),
    "memory": (("memory.limit_in_bytes",), "total_rss"),
}


def usable_cores(asked: int | None = None) -> int:
    """Return the number of threads that was asked for, or else of the cores that we may use.

    That is the least of what the affinity mask and a container's quota allow.
    """
    if asked:
        return asked
    import joblib  # One user's list needs no threads, and so need not wait for this.

    return joblib.cpu_count()


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map `function` over `items` in a pool of threads, and return the results in order.

    This suits passes over large arrays by functions that release the GIL.
    """
    items = list(items)
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(min(usable_cores(), len(items))) as pool:
        return list(pool.map(function, items))


def processor() -> str:
    """Return the CPU's model name, or its architecture if the name is unknown."""
    if sys.platform == "linux":
        with open("/proc/cpuinfo") as lines:
            for line in lines:
                if line.startswith("model name"):
                    return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def resident_memory() -> int:
    """Return this process's current resident memory, in bytes."""
    return psutil.Process().memory_info().rss


def peak_memory() -> int:
    """Return this process's peak resident memory, in bytes."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # Unlike `getrusage`, this can be reset.
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reset_peak_memory() -> None:
    with suppress(OSError):  # Only Linux supports this.
        Path("/proc/self/clear_refs").write_text("5")


def trim_memory() -> None:
    """Release to the operating system the freed memory that Arrow and malloc still hold."""
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def available_memory() -> int:
    """Return how many more bytes this process can allocate.

    That is the least of what the machine, any container and `ulimit` leave to it.
    """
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
    """Yield the bytes left under the memory limit of this process's cgroup and of each ancestor.

    Cached files do not count as used, since the kernel evicts them when it needs the room.
    """
    with suppress(OSError):
        for line in OWN_GROUPS.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _MEMORY_FILES:
                own, (limits, usage) = Path(path.lstrip("/")), _MEMORY_FILES[controller]
                folders = (GROUPS / controller / x for x in (own, *own.parents))
                for folder, limit in product(folders, limits):
                    with suppress(OSError, ValueError, KeyError):  # no such files, or no limit
                        lines = (folder / "memory.stat").read_text().splitlines()
                        used = int(dict(map(str.split, lines))[usage])
                        yield int((folder / limit).read_text()) - used


def require_memory(needed: int, what: str, remedy: str, available: int | None = None) -> None:
    """Raise a `UserError` if `needed` bytes exceed the available memory.

    The message starts with `what`, which names the work, and ends with `remedy`.
    """
    available = available_memory() if available is None else available
    if needed > available:
        raise UserError(
            f"{what} would need about {in_units(needed)} of memory, and {in_units(available)} "
            f"is available. {remedy}"
        )


def in_units(size: float) -> str:
    """Format a number of bytes in kB, MB or GB."""
    unit, name = next(
        (u, n) for u, n in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if size >= u or u == 1e3
    )
    return f"{size / unit:.1f} {name}"


def versions(*packages: str) -> dict[str, str]:
    """Return the versions of Python, this package, its main dependencies and `packages`.

    Packages that are not installed are left out.
    """
    found = {"python": platform.python_version()}
    for package in ("mf_triton", "torch", "triton", "numba", "numpy", "pyarrow", *packages):
        for distribution in metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return found
