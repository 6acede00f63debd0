"""Turning Ctrl-C and SIGTERM into a request to stop at the end of the epoch."""

import math
import os
import signal
import threading
import time
from typing import Any, Self

from mf_triton.errors import Interrupted

ECHO_SECONDS = 0.3  # A sweep's job gets Ctrl-C from the terminal, and then from the sweep.
_interrupts = [-math.inf]  # the times at which SIGINTs arrived


def _is_echo() -> bool:
    """Record a SIGINT, and return whether it came so soon after the last as to be a duplicate."""
    _interrupts.append(time.monotonic())
    return _interrupts[-1] - _interrupts[-2] < ECHO_SECONDS


def interrupt(*_: object) -> None:
    """Handle SIGINT by raising `KeyboardInterrupt`, unless it duplicates the last one."""
    if not _is_echo():
        raise KeyboardInterrupt


class StopRequest:
    """A context that records SIGINT or SIGTERM in `signal` instead of stopping the process.

    A second Ctrl-C stops it at once, unless `patient` is set. Distributed workers set it, because
    their launcher repeats signals to them.
    """

    def __init__(self, *, patient: bool) -> None:
        self.signal: int | None = None
        self._patient = patient
        self._before: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._before[signal.SIGINT] = signal.signal(signal.SIGINT, self._note)
            if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:
                self._before[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        """Record a signal. Unless patient, announce the first, and raise on a second Ctrl-C."""
        is_again = number == signal.SIGINT and not _is_echo()
        if not self._patient and self.signal is None:
            os.write(2, b"\nStopping at the end of this epoch. Ctrl-C again stops at once.\n")
        elif not self._patient and is_again:
            raise KeyboardInterrupt
        self.signal = number


def terminate(number: int, _: object) -> None:
    """Handle SIGTERM outside the epoch loop by raising `Interrupted`.

    There is nothing to save then, but the exception lets a tracked run be ended rather than stay
    RUNNING.
    """
    raise Interrupted("Terminated.", 128 + number)
