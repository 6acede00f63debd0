"""Compiling with Numba: once for all processes, and cached on disk where that is possible."""

import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from numba import njit
from numba.core.compiler_lock import global_compiler_lock

from mf_triton.errors import DataWarning


class Clock:
    """A process-wide counter of the time spent compiling kernels."""

    seconds = 0.0  # spent compiling, or loading compiled code from the cache


# Decorates a function that only compiled code calls. It is cached as part of its callers.
inner: Callable[[Callable[..., Any]], Any] = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """Wrap a function in `njit`, with the GIL released and the machine code cached on disk.

    Workers that start together wait on a file lock while the first one compiles. Each closure has a
    cache of its own, named after the values that it closes over.
    """
    values = [str(cell.cell_contents) for cell in function.__closure__ or ()]
    function.__qualname__ = "_".join([function.__qualname__, *values])
    options |= {"nogil": True, "no_cfunc_wrapper": True}
    try:
        dispatcher = njit(cache=True, **options)(function)
    except RuntimeError:  # Numba found no folder that it can write to.
        message = "Kernels are compiled anew in each run. Set NUMBA_CACHE_DIR to a writable folder."
        warnings.warn(message, DataWarning, stacklevel=1)  # one location, so it is shown once
        return njit(**options)(function)
    name = function.__qualname__.replace(".<locals>", "")
    lock = Path(dispatcher.stats.cache_path, f"{function.__module__}.{name}.lock")
    load_or_compile = dispatcher.compile

    def in_turn(signature: Any) -> Any:
        """Load or compile one signature under the locks, and add the time to `Clock`."""
        with global_compiler_lock, ExitStack() as stack:  # Numba's lock first, as in nested calls
            before, began = Clock.seconds, time.perf_counter()
            with suppress(OSError):  # Some file systems have no locks.
                stack.enter_context(FileLock(lock))
            found = load_or_compile(signature)
            Clock.seconds = before + time.perf_counter() - began
            return found

    dispatcher.compile = in_turn
    return dispatcher
