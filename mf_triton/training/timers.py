"""Seconds by phase."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mf_triton.compiled import Clock

PHASES = (
    "load",
    "histogram",
    "grouping",
    "renumbering",
    "setup",
    "compile",
    "update",
    "prior",
    "error",
    "promotion",
    "evaluation",
)


class Timer:
    """Adds up the seconds of named phases. On a GPU they are measured by events on its stream."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._started = time.perf_counter()
        self.seconds = dict.fromkeys(PHASES, 0.0)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        compiled_before = Clock.seconds
        if self._on_gpu and phase != "load":
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            yield
            end.record()
            end.synchronize()
            elapsed = start.elapsed_time(end) / 1000
        else:
            began = time.perf_counter()
            yield
            elapsed = time.perf_counter() - began
        compiling = min(elapsed, Clock.seconds - compiled_before)  # in whichever phase it falls
        self.seconds["compile"] += compiling
        self.seconds[phase] = self.seconds.get(phase, 0.0) + elapsed - compiling

    def state_dict(self) -> dict[str, float]:
        return self.seconds | {"total": time.perf_counter() - self._started}

    def carry_over(self, earlier: dict[str, float]) -> None:
        """Add the seconds that a resumed run had spent."""
        self._started -= earlier["total"]
        for phase in earlier.keys() - {"total"}:
            self.seconds[phase] = self.seconds.get(phase, 0.0) + earlier[phase]
