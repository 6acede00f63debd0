"""Running each job of a sweep in its own process, so that none inherits another's state."""

import multiprocessing
import multiprocessing.reduction
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mf_triton.errors import UserError
from mf_triton.experiment.signals import interrupt, terminate
from mf_triton.runs import Run
from mf_triton.settings import Settings
from mf_triton.tasks import task_for, training_for

_prepared: set[tuple[Any, ...]] = set()


def run_isolated(job: Callable[[Run], float], run: Run) -> float:
    """Run `job(run)` in a new process, and return its result.

    Compiling kernels and reading data take memory, so separate processes first fill those caches,
    once for each combination of settings. Without a fork server, the job runs in this process.
    """
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return job(run)
    settings, train = run.settings, run.settings.train
    kernels = settings.method.name, settings.precision, settings.backend, train.factors, train.loss
    data = repr(settings.dataset), settings.seed, task_for(train).implicit
    for prepare, key in ((_compile_kernels, kernels), (_cache_data, data)):
        if key not in _prepared:
            _prepared.add(key)
            _in_a_process(prepare, settings)
    return _in_a_process(job, run)


def _in_a_process(function: Callable[[Any], Any], argument: Any) -> Any:
    """Return `function(argument)` as computed by a child process, or raise the child's error.

    The child gets this process's environment, standard error, SIGINT and SIGTERM.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mf_triton.experiment.preload"])
    ours, theirs = context.Pipe()
    process = context.Process(
        target=_serve, args=(function, argument, theirs, dict(os.environ), warnings.formatwarning)
    )
    # The child inherits the default start method. It cannot load joblib's, so clear the default.
    default = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(None, force=True)
    process.start()
    multiprocessing.set_start_method(default, force=True)
    theirs.close()
    multiprocessing.reduction.send_handle(ours, 2, process.pid)

    def relay(number: int, _: object) -> None:
        """Forward a signal to the child, so that its job stops at the end of the epoch."""
        if process.pid and process.is_alive():
            os.kill(process.pid, number)

    handlers = {number: signal.signal(number, relay) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        result = ours.recv()
    except EOFError:
        result = UserError("Its process died, as when the system runs out of memory.")
    finally:
        process.join()
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if isinstance(result, BaseException):
        raise result
    return result


def _serve(
    function: Callable[[Any], Any], argument: Any, pipe: Any, variables: dict[str, str], format: Any
) -> None:
    """Call the function in the child process, and send its result or error through `pipe`.

    The child first adopts the parent's standard error, environment `variables` and warning
    `format`.
    """
    os.dup2(multiprocessing.reduction.recv_handle(pipe), 2)
    os.environ.clear()
    os.environ.update(variables)
    warnings.formatwarning = format
    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, terminate)
    try:
        pipe.send(function(argument))
    except (UserError, KeyboardInterrupt, OSError, MemoryError) as error:
        pipe.send(error)
    except Exception as error:
        traceback.print_exc(file=sys.stderr)
        pipe.send(UserError(f"{type(error).__name__}: {error}"))


def _compile_kernels(settings: Settings) -> None:
    """Fill the kernel cache by training on tiny data, promoting as many groups as possible.

    Warnings and user errors are ignored here, and left for the real job to report.
    """
    from mf_triton.data.synthetic import Shape, generate
    from mf_triton.tasks.fitting import fit

    eager = replace(
        settings.method, policy=None, budget_bytes=None, first_check=1, interval=1, threshold=0
    )
    train = replace(settings.train, epochs=3, patience=None)
    ratings = generate(Shape(60, 60, 600))
    with suppress(UserError), warnings.catch_warnings(action="ignore"):
        fit(
            ratings,
            ratings,
            training_for(replace(settings, method=eager, train=train)),
            None,
            {},
            "utf-8",
        )


def _cache_data(settings: Settings) -> None:
    """Load the data once to fill its cache. Problems are left for the real job to report."""
    from mf_triton.data.catalogue import load_dataset

    with suppress(UserError, OSError), warnings.catch_warnings(action="ignore"):
        if (dataset := settings.dataset).cache_dir:
            load_dataset(
                dataset,
                settings.data_dir,
                settings.seed,
                implicit=task_for(settings.train).implicit,
            )
