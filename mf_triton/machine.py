"""The cores, memory and package versions of the machine and of this process."""

import ctypes
import math
import os
import platform
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TypeVar

import psutil
from threadpoolctl import threadpool_limits

from .errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")
GROUPS, OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For each cgroup controller ("" in version 2, "memory" in version 1): the files that hold
# limits, and the entry of memory.stat that gives the bytes in use.
_MEMORY_FILES = {
    "": (("memory.max", "memory.high"), "anon"),
    "memory": (("memory.limit_in_bytes",), "total_rss"),
}
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}
# The functions that get and set a library's threads.
_THREADS = {
    "torch": ("get_num_threads", "set_num_threads"),
    "pyarrow": ("cpu_count", "set_cpu_count"),
}
_caps: list[int] = []


def usable_cores(asked: int | None = None) -> int:
    """Return the number of threads that was asked for, or else of the cores that we may use.

    That is the least of what the affinity mask, a container's quota and `capped_threads` allow.
    """
    if asked:
        return asked
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min([allowed, *_quotas(), *_caps])


@contextmanager
def capped_threads(asked: int | None) -> Iterator[None]:
    """Keep this package, PyTorch, Arrow and BLAS to that many threads in a block.

    The libraries would count the machine's cores, whatever a container's quota. Only those that
    have been imported are capped.
    """
    most = usable_cores(asked)
    with ExitStack() as stack:
        _caps.append(most)
        stack.callback(_caps.remove, most)
        for name, (count, limit) in _THREADS.items():
            if (library := sys.modules.get(name)) and (usual := getattr(library, count)()) > most:
                getattr(library, limit)(most)
                stack.callback(getattr(library, limit), usual)
        if most < (os.cpu_count() or 1):
            stack.enter_context(threadpool_limits(most, "blas"))
        yield


def _quotas() -> Iterator[int]:
    """Yield the cores that the CPU quota allows, in this process's cgroup and in each ancestor."""
    for controller, folder in _control_groups(_QUOTA_FILES):
        with suppress(OSError, ValueError):  # no such files, or no quota
            texts = ((folder / name).read_text() for name in _QUOTA_FILES[controller])
            quota, period = map(int, " ".join(texts).split())
            if quota > 0:
                yield math.ceil(quota / period)


def _control_groups(wanted: Iterable[str]) -> Iterator[tuple[str, Path]]:
    """Yield each of these controllers that is in use, with its cgroup's folder and each above."""
    with suppress(OSError):
        for line in OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            for controller in {*controllers.split(",")}.intersection(wanted):
                yield from ((controller, GROUPS / controller / x) for x in (own, *own.parents))


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map `function` over `items` in a pool of threads, and return the results in order.

    This suits passes over large arrays by functions that release the GIL.
    """
    items = list(items)
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(min(usable_cores(), len(items))) as pool:
        return list(pool.map(function, items))


def ahead_in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function` of each item in order, while threads work on a few of the next ones."""
    threads = usable_cores()
    coming: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            coming.append(pool.submit(function, item))
            if len(coming) > 2 * threads:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()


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
    if arrow := sys.modules.get("pyarrow"):  # The kernels alone do without it.
        arrow.default_memory_pool().release_unused()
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
    for controller, folder in _control_groups(_MEMORY_FILES):
        limits, usage = _MEMORY_FILES[controller]
        for limit in limits:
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


@cache
def versions(*packages: str) -> dict[str, str]:
    """Return the versions of Python, this package, its main dependencies and `packages`.

    Packages that are not installed are left out.
    """
    found = {"python": platform.python_version()}
    for package in ("mf_triton", "torch", "triton", "numba", "numpy", "pyarrow", *packages):
        for distribution in metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return found
