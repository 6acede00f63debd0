"""Running each job of a sweep in its own process, so that none inherits another's state."""

import multiprocessing
import multiprocessing.reduction
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from mf_triton.errors import UserError
from mf_triton.experiment.signals import interrupt, terminate
from mf_triton.runs import Run
from mf_triton.settings import Settings
from mf_triton.tasks import task_for, training_for

_prepared: set[tuple[Any, ...]] = set()


class Inherited(NamedTuple):
    """What a child takes over from its parent."""

    variables: dict[str, str]
    format_warning: Any
    terminable: bool  # whether SIGTERM stops it


def run_isolated(job: Callable[[Run], float], run: Run) -> float:
    """Run `job(run)` in a new process, and return its result.

    Compiling kernels and reading data take memory, so separate processes first fill those caches,
    once for each combination of settings. Without a fork server, the job runs in this process.
    """
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return job(run)
    settings, train = run.settings, run.settings.train
    kernels = settings.method.name, settings.precision, settings.backend, train.factors, train.loss
    data = repr(settings.dataset), settings.seed, train.recipe, train.horizon
    for prepare, key in ((_compile_kernels, kernels), (_cache_data, data)):
        if key not in _prepared:
            _prepared.add(key)
            _in_a_process(prepare, settings)
    return _in_a_process(job, run)


def _in_a_process(function: Callable[[Any], Any], argument: Any) -> Any:
    """Return `function(argument)` as computed by a child process, or raise the child's error.

    The child gets this process's environment, standard error, SIGINT and SIGTERM. But where a
    launcher such as submitit handles SIGTERM, that handler stays, and the child ignores it.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mf_triton.experiment.preload"])
    ours, theirs = context.Pipe()
    is_ours = signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, terminate)
    inherited = Inherited(dict(os.environ), warnings.formatwarning, terminable=is_ours)
    process = context.Process(target=_serve, args=(function, argument, theirs, inherited))
    with no_default_start_method():
        process.start()
    theirs.close()
    multiprocessing.reduction.send_handle(ours, 2, process.pid)

    def relay(number: int, _: object = None) -> None:
        """Forward a signal to the child, so that its job stops at the end of the epoch."""
        if process.pid and process.is_alive():
            os.kill(process.pid, number)

    relayed = [signal.SIGINT, signal.SIGTERM] if is_ours else [signal.SIGINT]
    handlers = {number: signal.signal(number, relay) for number in relayed}
    try:
        result = ours.recv()
    except EOFError:
        result = UserError("Its process died, as when the system runs out of memory.")
    except BaseException:  # A launcher's handler is ending this process, as before a requeue.
        relay(signal.SIGINT)
        raise
    finally:
        process.join()
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if isinstance(result, BaseException):
        raise result
    return result


@contextmanager
def no_default_start_method() -> Iterator[None]:
    """Clear the default start method for a while. Children inherit it, and cannot load joblib's."""
    default = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(None, force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(default, force=True)


def _serve(function: Callable[[Any], Any], argument: Any, pipe: Any, inherited: Inherited) -> None:
    """Call the function in the child process, and send its result or error through `pipe`."""
    os.dup2(multiprocessing.reduction.recv_handle(pipe), 2)
    os.environ.clear()
    os.environ.update(inherited.variables)
    warnings.formatwarning = inherited.format_warning
    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, terminate if inherited.terminable else signal.SIG_IGN)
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

    task = task_for(settings.train)
    with suppress(UserError, OSError), warnings.catch_warnings(action="ignore"):
        if (dataset := settings.dataset).cache_dir:
            load_dataset(
                dataset,
                settings.data_dir,
                settings.seed,
                implicit=task.implicit,
                ordered=task.ordered,
                horizon=settings.train.horizon,
            )
