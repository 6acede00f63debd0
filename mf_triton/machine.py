"""Metadata about the machine and this process."""

import os
import platform
import sys
from importlib import metadata

import psutil

from mf_triton.errors import UserError


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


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
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def require_memory(needed: int, what: str, remedy: str, available: int | None = None) -> None:
    available = psutil.virtual_memory().available if available is None else available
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
