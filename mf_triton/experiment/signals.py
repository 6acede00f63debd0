"""Turning Ctrl-C and SIGTERM into a request to stop at the end of the epoch."""

import os
import signal
import threading
from typing import Any, Self

from mf_triton.errors import Interrupted

# Submitit's warning that a job is about to be requeued. Windows has no such signal.
REQUEUE = getattr(signal, "SIGUSR2", None)


class StoppedAfterFinishing(Interrupted):
    """A signal came too late to stop the job, whose results are whole. It still stops a sweep."""


class StopRequest:
    """A context that records SIGINT or SIGTERM in `signal` instead of stopping the process.

    A second Ctrl-C stops it at once, unless `patient` is set. Distributed workers set it, because
    their launcher repeats signals to them.

    A launcher such as submitit may have handlers of its own. That of SIGTERM then stays, and that
    of `REQUEUE` is called when the block ends, by which time the job has its checkpoint.
    """

    def __init__(self, *, patient: bool) -> None:
        self.signal: int | None = None
        self._patient = patient
        self._before: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT]
            if signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, terminate):
                numbers.append(signal.SIGTERM)
            if REQUEUE and callable(signal.getsignal(REQUEUE)):
                numbers.append(REQUEUE)
            self._before = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, error: object, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
        if self.signal is None:
            return
        if self.signal == REQUEUE:
            if error:  # A job that has finished need not run again.
                signal.raise_signal(self.signal)
        elif not error and not self._patient:
            raise StoppedAfterFinishing("Stopped. This job had finished.", 128 + self.signal)

    def _note(self, number: int, _: object) -> None:
        """Record a signal. Unless patient, announce the first, and raise on a second Ctrl-C."""
        if not self._patient and self.signal is None:
            os.write(2, b"\nStopping at the end of this epoch. Ctrl-C again stops at once.\n")
        elif not self._patient and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number


def terminate(number: int, _: object) -> None:
    """Handle SIGTERM outside the epoch loop by raising `Interrupted`.

    There is nothing to save then, but the exception lets a tracked run be ended rather than stay
    RUNNING.
    """
    raise Interrupted("Terminated.", 128 + number)
