"""Turning Ctrl-C and SIGTERM into a request to stop at the end of the epoch."""

import math
import os
import signal
import threading
import time
from typing import Any, Self

from mf_triton.errors import Interrupted

ECHO_SECONDS = 0.3  # A sweep's job gets Ctrl-C from the terminal, and then from the sweep.
_interrupts = [-math.inf]  # when they came


def _is_echo() -> bool:
    _interrupts.append(time.monotonic())
    return _interrupts[-1] - _interrupts[-2] < ECHO_SECONDS


def interrupt(*_: object) -> None:
    if not _is_echo():
        raise KeyboardInterrupt


class StopRequest:
    """A second Ctrl-C stops at once, unless `patient`: a launcher repeats signals to workers."""

    def __init__(self, *, patient: bool) -> None:
        self.signal: int | None = None
        self._patient = patient
        self._before: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._before = {
                number: signal.signal(number, self._note)
                for number in (signal.SIGINT, signal.SIGTERM)
            }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        is_again = number == signal.SIGINT and not _is_echo()
        if not self._patient and self.signal is None:
            os.write(2, b"\nStopping at the end of this epoch. Ctrl-C again stops at once.\n")
        elif not self._patient and is_again:
            raise KeyboardInterrupt
        self.signal = number


def terminate(number: int, _: object) -> None:
    """Outside the epoch loop there is nothing to save, but a tracked run must not stay RUNNING."""
    raise Interrupted("Terminated.", 128 + number)
