"""The thread pool of a CPU back end, and arrays that are private to one thread."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mf_triton.ops.cpu.index import PAGE


class Threaded:
    """A base class that gives a back end a pool of threads."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = ThreadPoolExecutor(threads, "mf-triton")

    def _on_each_thread(self, task: Callable[[int], None]) -> None:
        """Call `task(n)` for each thread n, and wait for them all. Task 0 runs on this thread."""

        def run(thread: int, keep_alive: Threaded) -> None:
            # The task holds only raw addresses of rows, and after Ctrl-C it may outlast its caller.
            # `keep_alive` stops the tables from being freed under it.
            task(thread)

        others = [self._pool.submit(run, thread, self) for thread in range(1, self.threads)]
        task(0)
        for future in others:
            future.result()


def private(*shape: int, dtype: type = np.float32) -> np.ndarray:
    """Return zeros on memory pages of their own, out of reach of other cores' prefetchers."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 2 * PAGE, np.uint8)
    return memory[-memory.ctypes.data % PAGE :][:size].view(dtype).reshape(shape)
