"""Measures the seconds that a run spends in each phase."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mf_triton.compiled import Clock
from mf_triton.runs import NOT_TRAINING, training_seconds

PHASES = (
    "load",
    "histogram",
    "grouping",
    "renumbering",
    "patterns",
    "setup",
    "layout",
    "compile",
    "update",
    "prior",
    "error",
    "promotion",
    "evaluation",
)


class Timer:
    """Adds up the seconds of named phases.

    On a GPU they are measured by events on its stream, which the host waits for only when it
    reads `seconds`.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._on_gpu = device.type == "cuda"
        self._started = time.perf_counter()
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._pending: list[tuple[str, torch.cuda.Event, torch.cuda.Event, float]] = []

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        compiled_before = Clock.seconds
        if self._on_gpu and phase != "load":
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            yield
            end.record()
            self._pending.append((phase, start, end, Clock.seconds - compiled_before))
        else:
            began = time.perf_counter()
            yield
            self._add(phase, time.perf_counter() - began, Clock.seconds - compiled_before)

    @property
    def seconds(self) -> dict[str, float]:
        """Return the seconds spent in each phase, after waiting for any pending GPU events."""
        if self._pending:
            self._pending[-1][2].synchronize()
        for phase, start, end, compiling in self._pending:
            self._add(phase, start.elapsed_time(end) / 1000, compiling)
        self._pending.clear()
        return self._seconds

    def _add(self, phase: str, elapsed: float, compiling: float) -> None:
        """Add elapsed seconds to a phase, except that those spent compiling go to "compile"."""
        compiling = min(elapsed, compiling)
        self._seconds["compile"] += compiling
        self._seconds[phase] = self._seconds.get(phase, 0.0) + elapsed - compiling

    def state_dict(self) -> dict[str, float]:
        return self.seconds | {"total": time.perf_counter() - self._started}

    def carry_over(self, earlier: dict[str, float]) -> None:
        """Add the seconds that a resumed run had spent before its checkpoint.

        Getting ready for a second time is no part of training, so it becomes the phase "resuming".
        """
        self._started -= earlier["total"]
        seconds = self.seconds
        again = training_seconds(seconds)
        seconds |= dict.fromkeys(seconds.keys() - NOT_TRAINING, 0.0) | {"resuming": again}
        for phase in earlier.keys() - {"total"}:
            seconds[phase] = seconds.get(phase, 0.0) + earlier[phase]
