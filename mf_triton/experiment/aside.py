"""Calls that a job makes aside: to MLflow and matplotlib, which take long to import.

A command's second core is idle while it imports PyTorch, so a process there imports those, and then
takes the calls. Where there is no such process, a thread makes each.
"""

import multiprocessing
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

Result = TypeVar("Result")


class CallError(Exception):
    """A call failed, or did not end in time. The text is one line."""


class _Process:
    def __init__(self) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=self._serve, args=(theirs,))
        self._process.start()
        theirs.close()
        self._due = 0  # answers that have not been read

    def _serve(self, pipe: Any) -> None:
        self._pipe.close()
        for number in (signal.SIGINT, signal.SIGTERM):  # A stopped run has yet to be marked so.
            signal.signal(number, signal.SIG_IGN)
        with suppress(EOFError, OSError):
            while True:
                pipe.send(_outcome(pipe.recv()))

    def send(self, function: Callable[[], Any]) -> None:
        self._pipe.send(function)
        self._due += 1

    def call(self, function: Callable[[], Any], seconds: float | None) -> Any:
        self.send(function)
        while self._due:
            if not self._pipe.poll(seconds):
                raise TimeoutError
            answer = self._pipe.recv()
            self._due -= 1
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


_processes: list[_Process] = []  # none or one


@contextmanager
def beginning_with(loaders: list[Callable[[], None]]) -> Iterator[None]:
    """Have a process for the calls, unless this one is past its imports, and so unsafe to fork."""
    if loaders and sys.platform == "linux" and not {"torch", "mlflow"} & sys.modules.keys():
        _processes.append(_Process())
        for load in loaders:
            _processes[0].send(load)
    try:
        yield
    finally:
        _close()


def call(function: Callable[[], Result], seconds: float | None = None) -> Result:
    """Make a call that can be pickled, waiting only so long for it."""
    try:
        answer = (
            _processes[0].call(function, seconds) if _processes else _in_a_thread(function, seconds)
        )
    except (OSError, EOFError) as error:
        _close()
        late = isinstance(error, TimeoutError)
        raise CallError(f"no answer in {seconds} s" if late else "its process died") from None
    if isinstance(answer, CallError):
        raise answer
    return answer


def _in_a_thread(function: Callable[[], Any], seconds: float | None) -> Any:
    future = Future[Any]()
    threading.Thread(target=lambda: future.set_result(_outcome(function)), daemon=True).start()
    return future.result(seconds)


def _outcome(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:  # MLflow passes on those of requests, SQLAlchemy and storage.
        return CallError(str(error).strip().partition("\n")[0] or repr(error))


def _close() -> None:
    while _processes:
        _processes.pop().close()
