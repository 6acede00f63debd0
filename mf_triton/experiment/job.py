"""One job from start to finish, as one of its workers sees it. Only the first has any output."""

import math
import shlex
import signal
import time
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout

from mf_triton.data.catalogue import find_origin, load_dataset
from mf_triton.data.dataset import Dataset
from mf_triton.errors import Interrupted, UserError
from mf_triton.experiment.console import Console
from mf_triton.experiment.results import write_results
from mf_triton.experiment.run import METRICS_FILE, Run, shown
from mf_triton.experiment.signals import StopRequest
from mf_triton.experiment.tracking import Tracker
from mf_triton.kernels.contract import Shard
from mf_triton.machine import reset_peak_memory
from mf_triton.model.warm import doubts_of_earlier, kept_of_factors, load_earlier, warm_rows
from mf_triton.storage.matrices import Snapshot
from mf_triton.training import checkpoints
from mf_triton.training.backends import choose_backend
from mf_triton.training.exchange import Exchange
from mf_triton.training.preparation import prepare
from mf_triton.training.timers import Timer
from mf_triton.training.trainer import Trainer

LOCK_FILE = ".lock"


def run_job(run: Run) -> float:
    return Job(run, Exchange()).execute()


def resume_advice(run: Run) -> str:
    argument = shlex.quote(f"resume={shown(run.folder)}")
    return f"To continue from the last checkpoint:\n  python -m mf_triton {argument}"


class Job:
    def __init__(self, run: Run, exchange: Exchange) -> None:
        self.run, self.settings, self.exchange = run, run.settings, exchange
        self.leads = exchange.rank == 0
        self.device = choose_backend(run.settings.backend)[1]
        self.timer = Timer(self.device)
        self.console = Console(quiet=not self.leads, brief=bool(run.varied))
        self.tracker = Tracker(run.settings.tracking, self.console.warn)
        self._saved: dict[str, Any] = {"trainer": None, "run_id": None}  # a checkpoint's header

    def execute(self) -> float:
        """Train and write the results. Returns the validation metric times its sign, or NaN."""
        lock = FileLock(self.run.folder / LOCK_FILE, timeout=0)
        try:
            shard = self.exchange.share(self._begin(lock) if self.leads else None)
            for text in self.exchange.doubts(self.settings.train.epochs):
                self.console.warn(text)
            trainer = Trainer(shard, self.settings, self.timer, self.exchange)
            del shard  # The back end has its own copy of the ratings.
            self._restore(trainer)
            with StopRequest(patient=self.exchange.workers > 1) as stop:
                self._train(trainer, stop)
                distributed = self.exchange.summary()
                trained, closing = trainer.result(), trainer.evaluator.closing()
                self.exchange.close()
                metrics = self._finish(trainer, trained, closing, distributed) if self.leads else {}
        except KeyboardInterrupt:
            self.tracker.end("KILLED")
            raise
        except Exception as error:
            self.tracker.end("FAILED", reason=str(error))
            raise
        finally:
            self.console.close()
            lock.release()
        measured = metrics.get(f"valid_{trainer.loss.metric}")
        return math.nan if measured is None else trainer.loss.sign * measured

    def _begin(self, lock: BaseFileLock) -> Shard:
        """Read the data, check it against any checkpoint, and open the tracked run."""
        settings = self.settings
        try:
            lock.acquire()
        except Timeout:
            folder = shown(self.run.folder)
            raise UserError(
                f"Another run is using {folder}. Choose another hydra.run.dir."
            ) from None
        find_origin(settings.dataset, settings.data_dir, implicit=settings.train.ranks)
        if settings.resume:
            self._saved = checkpoints.read_checkpoint(settings.resume, header_only=True)[0]
            checkpoints.check_settings(self._saved, settings)
        else:
            self._respect_earlier_run()
        is_warm = settings.warm_start and not self._saved["trainer"]
        self._earlier = load_earlier(settings.warm_start or "", settings.train) if is_warm else None
        if self.run.varied:  # Distributed jobs of a sweep have no process of their own.
            reset_peak_memory()
        dataset = self._load()
        data: dict[str, Any] = dataset.sizes() | {"fingerprint": dataset.metadata.fingerprint}
        if dataset.features:
            data["features"] = {side: x.fingerprint() for side, x in dataset.features.items()}
        if self._earlier:
            dataset.metadata.warnings += doubts_of_earlier(self._earlier, dataset)
        if settings.resume:
            checkpoints.check_data(self._saved, settings, data)
        self.console.begin(self.run, dataset)
        whole = prepare(dataset, settings, self.device, self.timer)
        self._rows = {side: rows.of_code.cpu().numpy() for side, rows in whole.rows.items()}
        # A cached data set can be mapped again at the end; until then a worker needs only its part.
        self._dataset = (
            dataset if self.exchange.workers == 1 or not settings.dataset.cache_dir else None
        )
        self.tracker.start(self.run, self.device, self._saved["run_id"])
        self._saved |= {
            "settings": asdict(settings),
            "data": data,
            "run_id": self.tracker.run_id or self._saved["run_id"],
        }
        if not settings.resume:  # Even a run that is killed in its first epoch can be resumed.
            checkpoints.write_checkpoint(self.run.folder, self._saved, {})
        return whole

    def _respect_earlier_run(self) -> None:
        folder = self.run.folder
        if (folder / METRICS_FILE).exists():
            self.console.warn(
                f"{shown(folder)} holds an earlier run's results, until this one finishes."
            )
        elif (folder / checkpoints.FILE_NAME).exists():
            try:
                header = checkpoints.read_checkpoint(folder, header_only=True)[0]
            except UserError as error:
                cause = str(error).removesuffix(" Copy or save it again.")
                raise UserError(f"{cause} To start afresh in this folder, delete it.") from error
            if header["trainer"]:
                advice = f"Choose another folder to start afresh. {resume_advice(self.run)}"
                raise UserError(f"{shown(folder)} holds an unfinished run. {advice}")

    def _load(self) -> Dataset:
        with self.timer("load"):
            settings = self.settings
            return load_dataset(
                settings.dataset, settings.data_dir, settings.seed, implicit=settings.train.ranks
            )

    def _restore(self, trainer: Trainer) -> None:
        if state := self.exchange.broadcast(self._saved["trainer"]):
            arrays = (
                checkpoints.read_checkpoint(self.settings.resume or "")[1] if self.leads else {}
            )
            trainer.load_state_dict(state, arrays)
            self.console.say(f"Resuming after epoch {len(trainer.history)}.")
            for record in trainer.history:
                self.tracker.log(record)
        elif self.settings.warm_start:
            trainer.start_from(partial(self._warm_rows, trainer), kept_of_factors)
            self._earlier = None

    def _warm_rows(self, trainer: Trainer, side: str, fresh: Snapshot) -> Snapshot:
        assert self._earlier
        dataset = self._dataset or self._load()
        return warm_rows(self._earlier, dataset, trainer.loss, side, self._rows[side], fresh)

    def _train(self, trainer: Trainer, stop: StopRequest) -> None:
        last_saved, logged_initial = time.monotonic(), False
        for record in trainer.epochs():
            due = (
                self.leads
                and time.monotonic() - last_saved >= self.settings.checkpoint.every_seconds
            )
            asked = [due, stop.signal == signal.SIGINT, stop.signal == signal.SIGTERM]
            due, interrupted, terminated = self.exchange.all_reduce(np.array(asked, float)) > 0
            if due or interrupted or terminated:
                self._checkpoint(trainer)
                last_saved = time.monotonic()
            if trainer.initial and not logged_initial:
                self.tracker.log(trainer.initial)
                logged_initial = True
            self.tracker.log(record)
            self.console.epoch(record, self.settings.train)
            if interrupted or terminated:
                message = f"Stopped after epoch {record['epoch']}. {resume_advice(self.run)}"
                raise Interrupted(message, 128 + (signal.SIGINT if interrupted else signal.SIGTERM))

    def _checkpoint(self, trainer: Trainer) -> None:
        self._saved["trainer"], arrays = trainer.state_dict()
        if self.leads:
            checkpoints.write_checkpoint(self.run.folder, self._saved, arrays)

    def _finish(
        self,
        trainer: Trainer,
        trained: dict[str, Snapshot],
        closing: dict[str, Any],
        distributed: dict[str, Any] | None,
    ) -> dict[str, Any]:
        dataset = self._dataset or self._load()
        if dataset.metadata.fingerprint != self._saved["data"]["fingerprint"]:
            raise UserError("The data changed during the run, so its ids no longer fit the model.")
        extra = closing | {"distributed": distributed, "run_id": self._saved["run_id"]}
        metrics, files = write_results(self.run, dataset, trainer, trained, self._rows, extra)
        if self._saved["trainer"] is None:
            (self.run.folder / checkpoints.FILE_NAME).unlink(missing_ok=True)
        self.tracker.log_results(metrics, files)
        self.tracker.end("FINISHED")
        self.console.summarise(self.run, metrics, tracked=self.tracker.is_live)
        return metrics
