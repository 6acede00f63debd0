"""Running a job on several workers: started here on loopback, or already started by torchrun."""

import logging
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from mf_triton.data.catalogue import find_origin
from mf_triton.distributed.asynchronous import ParameterServer
from mf_triton.distributed.heartbeat import Heartbeat
from mf_triton.distributed.meeting import Meeting, meet
from mf_triton.distributed.server import SERVER_THREAD
from mf_triton.distributed.sharded import Sharded
from mf_triton.distributed.synchronous import Gasgd, ModelAverage
from mf_triton.distributed.world import World, claim_gpu
from mf_triton.errors import Interrupted, UserError, WorkerLostError
from mf_triton.experiment import torchrun
from mf_triton.experiment.job import Job, resume_advice
from mf_triton.machine import capped_threads, usable_cores
from mf_triton.model.file import MODELS
from mf_triton.runs import Run
from mf_triton.training.backends import choose_backend

EXCHANGES: dict[str, type[Sharded[Any]]] = {
    "gasgd": Gasgd,
    "parameter_server": ParameterServer,
    "model_average": ModelAverage,
}
DEFAULT_WORKERS = 2
FINISHED, FAILED = "finished", "failed"  # what rank 0 sends in place of a job, at its end
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def run_distributed(run: Run) -> float:
    """Lead torchrun's workers through the job, or else launch local workers and wait for them."""
    if not torchrun.is_worker():
        return _launch(run)
    run = torchrun.launched(run) if run.number is None else run
    torchrun.remember(run)
    return _work(meet(run), _print)


def follow() -> None:
    """Take part in each job that rank 0 calls, as another of torchrun's workers."""
    while isinstance((meeting := meet()).job, Run):
        torchrun.remember(meeting.job)
        _work(meeting, _print)
    if meeting.job == FAILED:
        raise UserError("Worker 0 has stopped, and says why.")


def dismiss(*, failed: bool) -> None:
    """Tell torchrun's other workers that rank 0 has no more jobs."""
    meet(FAILED if failed else FINISHED)


def _launch(run: Run) -> float:
    """Start local workers, wait for them, and return the result of rank 0.

    They rendezvous through files, so only gloo listens on a port, and only on loopback.
    """
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    choose_backend(run.settings.backend)
    find_origin(
        run.settings.dataset,
        run.settings.data_dir,
        implicit=MODELS[run.settings.train.recipe].reads["implicit"],
    )
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.multiprocessing").setLevel(logging.CRITICAL)
    os.environ |= {
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    }
    os.environ.setdefault("NCCL_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    with tempfile.TemporaryDirectory() as name:
        config = LaunchConfig(
            *(1, 1, run.settings.distributed.workers or DEFAULT_WORKERS, DefaultLogsSpecs(name)),
            run_id="local",
            rdzv_backend="c10d",
            rdzv_endpoint=f"{name}/rendezvous",
            rdzv_configs={"store_type": "file"},
            local_addr="127.0.0.1",
            max_restarts=0,
        )
        try:
            with _no_default_start_method():
                return elastic_launch(config, _local_worker)(run, Path(name))[0]
        except SignalException as stop:
            raise _reported(Path(name)) or Interrupted("Interrupted.", 128 + stop.sigval) from None
        except ChildFailedError as failed:
            rank, failure = failed.get_first_failure()
            cause = failure.signal_name() if failure.exitcode < 0 else f"status {failure.exitcode}"
            death = WorkerLostError(
                f"Worker {rank} (process {failure.pid}) died with {cause}. {resume_advice(run)}"
            )
            raise (death if failure.exitcode < 0 else _reported(Path(name)) or death) from None
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


@contextmanager
def _no_default_start_method() -> Iterator[None]:
    """Clear the default start method for a while. Children inherit it, and cannot load joblib's."""
    default = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(None, force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(default, force=True)


def _reported(folder: Path) -> BaseException | None:
    """Return an error that a local worker saved in `folder`, or None if there is none.

    Any other error is preferred to a `WorkerLostError`, which is an effect rather than the cause.
    """
    errors = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("*.error"))]
    return min(errors, key=lambda error: isinstance(error, WorkerLostError), default=None)


def _local_worker(run: Run, folder: Path) -> float:
    """Run one locally launched worker, which saves any error in `folder` for the launcher."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    def report(error: BaseException) -> None:
        (folder / f"{rank:03d}.error").write_bytes(pickle.dumps(error))

    return _work(Meeting(dist.FileStore(str(folder / "store")), rank, size, run), report)


def _print(error: BaseException) -> None:
    """Print a torchrun worker's error.

    Every worker prints its own, since a full disk or a bad part of a checkpoint may affect it
    alone. Only rank 0 prints an interruption.
    """
    rank = int(os.environ["RANK"])
    if not isinstance(error, Interrupted):
        print(f"Error{f' on worker {rank}' if rank else ''}: {error}", file=sys.stderr)
    elif rank == 0:
        print(error.args[0], file=sys.stderr)


def _work(meeting: Meeting, report: Callable[[BaseException], None]) -> float:
    """Run a meeting's job as one of its workers.

    On an expected failure or an interruption, the error is passed to `report` and the process
    exits.
    """
    store, rank, size, run = meeting
    job, leaving = None, threading.Lock()

    def leave(error: BaseException) -> NoReturn:
        """Report the error and exit, without waiting for threads blocked on a lost worker."""
        leaving.acquire()  # Never released, so only the first thread to get here reports.
        if isinstance(error, WorkerLostError):
            error = WorkerLostError(f"{error} {resume_advice(run)}")
        report(error)
        if job is not None:
            job.tracker.end(
                "KILLED" if isinstance(error, Interrupted) else "FAILED", str(error.args[0])
            )
        sys.stderr.flush()
        os._exit(error.args[1] if isinstance(error, Interrupted) else 1)

    heartbeat = Heartbeat(store.clone(), rank, size, run.settings.distributed.timeout_seconds)
    heartbeat.watch(leave)

    def fail(error: BaseException | None) -> NoReturn:
        """Exit after an unexpected error, blaming a lost worker if the heartbeats show one.

        When a worker is lost, gloo says only that a connection closed.
        """
        loss = heartbeat.roll_call()
        if loss is None:
            traceback.print_exception(error)
        leave(loss or UserError(f"Worker {rank} failed: {error}"))

    def in_a_thread(raised: threading.ExceptHookArgs) -> None:
        """Exit if the parameter server's thread fails, or the other workers would wait for ever."""
        if raised.thread and raised.thread.name == SERVER_THREAD:
            fail(raised.exc_value)
        threading.__excepthook__(raised)

    threading.excepthook = in_a_thread
    try:
        on_gpu = choose_backend(run.settings.backend)[1].type == "cuda"
        world = World(store, rank, size, heartbeat, nccl=on_gpu and claim_gpu())
        threads = run.settings.threads or max(
            1, usable_cores() // int(os.environ["LOCAL_WORLD_SIZE"])
        )
        settings = replace(
            run.settings,
            threads=threads,
            distributed=replace(run.settings.distributed, workers=size),
        )
        if settings.distributed.mode == "none":
            raise UserError(
                "Under torchrun, say how the workers cooperate, such as distributed=gasgd."
            )
        device = choose_backend(settings.backend)[1]
        exchange = EXCHANGES[settings.distributed.mode](world, settings.distributed, device)
        job = Job(replace(run, settings=settings), exchange)
        with capped_threads(threads):
            return job.execute()
    except (UserError, Interrupted) as error:
        leave(error)
    except KeyboardInterrupt:
        leave(Interrupted("Interrupted.", 130))
    except RuntimeError as error:
        fail(error)
