"""Keeping a run's MLflow client in a helper process.

Importing MLflow takes as long as importing PyTorch and reading ten million ratings. Threads would
take turns at that work, and two processes do it side by side.
"""

import multiprocessing
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from threading import Lock
from typing import Any, cast

from mf_triton.tracking.client import RunClient


class _Remote:
    """Stands for the helper's `RunClient`, and has the same methods."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._turn = pipe, Lock()

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._turn:  # A call that timed out may still be waiting for its answer.
            self._pipe.send((method, arguments))
            result, failure = self._pipe.recv()
        if failure is not None:
            raise RuntimeError(failure)
        return result


@contextmanager
def early_client(*, is_needed: bool) -> Iterator[RunClient]:
    """Yield a client that is already importing MLflow in a helper, wherever that saves time.

    Call this before PyTorch is imported or a lock is taken, since the helper is a fork.
    """
    if not is_needed or "mlflow" in sys.modules or sys.platform != "linux":
        yield RunClient()
        return
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    helper = context.Process(target=_serve, args=(theirs, ours))
    helper.start()
    theirs.close()
    try:
        yield cast(RunClient, _Remote(ours))
    finally:
        helper.kill()
        helper.join()


def _serve(pipe: Connection, other_end: Connection) -> None:
    """Make the calls that come through the pipe, until the run's process is gone.

    A signal to stop reaches the whole process group, and the run then still has to be closed.
    """
    other_end.close()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    client = RunClient()
    with suppress(Exception):  # Any error recurs in the first call.
        client.import_mlflow()
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            result = failure = None
            try:
                result = getattr(client, method)(*arguments)
            except Exception as error:  # As text, since unpickling it would import MLflow.
                failure = str(error) or repr(error)
            pipe.send((result, failure))
