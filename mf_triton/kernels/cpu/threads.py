"""A back end's threads, and memory for each to itself."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mf_triton.kernels.cpu.index import PAGE


class Threaded:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = ThreadPoolExecutor(threads, "mf-triton")

    def _on_each_thread(self, task: Callable[[int], None]) -> None:
        """Run task(0) here and the others on the pool, and wait for them all."""

        def run(thread: int, keep_alive: Threaded) -> None:
            task(thread)  # It has rows by address alone, and after Ctrl-C may outlast its caller.

        others = [self._pool.submit(run, thread, self) for thread in range(1, self.threads)]
        task(0)
        for future in others:
            future.result()


def private(*shape: int, dtype: type = np.float32) -> np.ndarray:
    """Zeros on pages of their own, where no other core's prefetcher will reach."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 2 * PAGE, np.uint8)
    return memory[-memory.ctypes.data % PAGE :][:size].view(dtype).reshape(shape)
