"""Running each job of a sweep in a process of its own, so that none inherits from another."""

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
    """Compiling and reading take memory, so other processes first fill the caches if need be."""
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
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mf_triton.experiment.preload"])
    ours, theirs = context.Pipe()
    process = context.Process(
        target=_serve, args=(function, argument, theirs, dict(os.environ), warnings.formatwarning)
    )
    # The new process is told this one's default, which under joblib is a method that it lacks.
    default = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(None, force=True)
    process.start()
    multiprocessing.set_start_method(default, force=True)
    theirs.close()
    multiprocessing.reduction.send_handle(ours, 2, process.pid)

    def relay(number: int, _: object) -> None:
        """It is the job that stops, at the end of its epoch."""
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
    """A tiny run, which promotes all that it can. What is wrong is left for the job to say."""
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
    from mf_triton.data.catalogue import load_dataset

    with suppress(UserError, OSError), warnings.catch_warnings(action="ignore"):
        if (dataset := settings.dataset).cache_dir:
            load_dataset(
                dataset,
                settings.data_dir,
                settings.seed,
                implicit=task_for(settings.train).implicit,
            )
