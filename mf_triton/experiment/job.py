"""One job from start to finish, as one worker runs it. Only rank 0 prints and writes results."""

import math
import os
import signal
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mf_triton.data.catalogue import Request, find_origin, load_dataset
from mf_triton.data.reuse import load_or_reuse
from mf_triton.data.splits import names_no_split
from mf_triton.errors import Interrupted, UserError
from mf_triton.experiment.console import Console, summary
from mf_triton.experiment.costs import cost_of
from mf_triton.experiment.folder import RunFolder, UnfinishedRunError
from mf_triton.experiment.results import Outcome, write_results
from mf_triton.experiment.signals import StoppedAfterFinishing, StopRequest
from mf_triton.machine import capped_threads, reset_peak_memory, trim_memory
from mf_triton.model.base import Model
from mf_triton.model.matrices import Piece, Snapshot
from mf_triton.pieces import Arrays, release
from mf_triton.runs import PREVIOUS, Run, resume_command, shown, sweep_advice
from mf_triton.tracking.tracker import Tracker
from mf_triton.training import checkpoints
from mf_triton.training.backends import choose_backend
from mf_triton.training.exchange import Exchange
from mf_triton.training.fitting import finished_model, orders_of
from mf_triton.training.kinds import training_for
from mf_triton.training.preparation import prepare
from mf_triton.training.shards import TrainingShard
from mf_triton.training.timers import Timer
from mf_triton.training.trainer import Trainer
from mf_triton.training.warm import kept_of_factors, load_earlier, warnings_about_earlier


def run_job(run: Run) -> float:
    """Run a job in this process alone. Returns what `Job.execute` does."""
    with capped_threads(run.settings.threads):
        return Job(run, Exchange()).execute()


def resume_advice(run: Run) -> str:
    """Return a message with the command that resumes the run from its checkpoint."""
    if run.sweep:
        return sweep_advice(run.sweep)
    folders = [Path(x).expanduser() for x in (run.folder, run.settings.resume) if x]
    saved = [folder for folder in folders if (folder / checkpoints.FILE_NAME).exists()]
    command = resume_command((saved or folders)[0])
    if saved:
        return f"To continue from the last checkpoint:\n  {command}"
    return f"This machine has no checkpoint, so start again. If another has one:\n  {command}"


def _reset_peaks(device: torch.device) -> None:
    reset_peak_memory()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


class Job:
    """One worker's part in a job. Rank 0, which `leads`, owns the folder and the MLflow run."""

    def __init__(self, run: Run, exchange: Exchange) -> None:
        self.run, self.settings, self.exchange = run, run.settings, exchange
        self.kind = training_for(run.settings)
        self.leads = exchange.rank == 0
        self.device = choose_backend(run.settings.backend)[1]
        self.timer = Timer(self.device)
        self.console = Console(quiet=not self.leads, brief=bool(run.varied))
        self.tracker = Tracker(run.settings.tracking, self.console.warn)
        self._saved: dict[str, Any] = {"trainer": None, "run_id": None}  # a checkpoint's header
        self._folder = RunFolder(run)
        self._orders: Arrays = {}  # on rank 0, each side's table row for each id

    def execute(self) -> float:
        """Train the model, write the results, and return the validation metric as a cost.

        The metric is negated if higher is better. The result is NaN if there is no validation part,
        and on every worker but rank 0.
        """
        try:
            if not self.leads:
                self.exchange.peers.help_load()
            shard = self.exchange.share(self._begin() if self.leads else None, self._scratch())
            for text in self.exchange.warnings(self.settings.train.epochs):
                self.console.warn(text)
            if self.leads:
                release(self._dataset.offsets)
                if not self._shares_data:
                    self._dataset.derived.clear()
            trainer = Trainer(
                shard,
                self.kind,
                self.timer,
                self.exchange,
                self._scratch(),
                self.console.streaming,
            )
            del shard  # The back end has its own copy of the ratings.
            if self.run.number is not None:  # Only a sweep's first job reads and lays out the data.
                _reset_peaks(self.device)
            self._restore(trainer)
            with StopRequest(patient=self.exchange.workers > 1) as stop:
                self._train(trainer, stop)
                closing: dict[str, Any] = trainer.evaluator.closing()
                trained = trainer.result(self._orders, self.run.folder)
                closing |= {"distributed": self.exchange.summary()}
                self.exchange.close()
                if not self.leads:
                    return math.nan
                model, outcome = self._conclude(trainer, trained, closing, stop)
                # Adding the held-out rows then fits in the room that these had.
                del trainer, trained
                if not self._shares_data:
                    self._dataset.derived.clear()
                metrics = self._finish(model, outcome)
        except StoppedAfterFinishing:
            raise
        except (KeyboardInterrupt, SystemExit):
            self.tracker.end("KILLED")
            raise
        except Exception as error:
            self.tracker.end("FAILED", reason=str(error))
            raise
        finally:
            self.console.close()
            self._folder.release()
        return cost_of(self.run, metrics)

    def _begin(self) -> TrainingShard:
        """Read the data, check it against any checkpoint, and open the tracked run.

        Only rank 0 calls this. Returns all the training data as one shard.
        """
        settings = self.settings
        find_origin(settings.dataset, settings.data_dir, implicit=self.kind.model.reads["implicit"])
        self._claim_folder()
        if settings.resume:
            self._saved = checkpoints.read_header(settings.resume)
            checkpoints.check_settings(self._saved, settings)
        is_warm = settings.warm_start and not self._saved["trainer"]
        self._earlier = load_earlier(settings.warm_start or "", settings.train) if is_warm else None
        self.tracker.prepare()
        request = Request.of(settings, **self.kind.model.reads)
        with self.timer("load"):
            if self._shares_data:
                dataset = load_or_reuse(request)
            else:
                dataset = load_dataset(request, self.exchange.peers, self.run.folder)
        self._dataset = dataset
        warnings = [*dataset.metadata.warnings]
        data: dict[str, Any] = dataset.sizes() | {"fingerprint": dataset.metadata.fingerprint}
        if dataset.features:
            data["features"] = {side: x.fingerprint() for side, x in dataset.features.items()}
        of_earlier = warnings_about_earlier(self._earlier, dataset) if self._earlier else []
        warnings += of_earlier
        self._saved.setdefault("caveats", dataset.metadata.leaks + of_earlier)
        if settings.resume:
            checkpoints.check_data(self._saved, settings, data)
        self.console.begin(self.run, dataset, warnings)
        trim_memory()
        whole = prepare(dataset, self.kind, self.device, self.timer)
        if self._learns_held_out and settings.method.budget_bytes:
            whole.cold_rows += self.kind.held_out_rows(dataset)
        trim_memory()
        self._orders = orders_of(whole.rows)
        self._histograms = {x: np.bincount(rows.counts.cpu()) for x, rows in whole.rows.items()}
        self.tracker.start(self.run, self.device, self._saved["run_id"])
        source = settings.dataset.path or settings.dataset.name
        self.tracker.log_data(source, data["fingerprint"], dataset.sizes())
        self._saved |= {
            "settings": asdict(settings),
            "data": data,
            "launch": self.run.launch,
            "run_id": self.tracker.run_id or self._saved["run_id"],
        }
        self._folder.record_configuration()
        if not settings.resume:  # Even a run that is killed in its first epoch can be resumed.
            checkpoints.write_checkpoint(self.run.folder, self._saved, {})
        return whole

    @property
    def _shares_data(self) -> bool:
        """Return whether a sweep's next job may use the data, and what is derived from it."""
        return self.run.number is not None and self.exchange.peers.is_alone

    @property
    def _learns_held_out(self) -> bool:
        """Return whether the saved model gets the held-out rows, which nobody could judge it on."""
        is_unnamed = names_no_split(self.settings.dataset) and not self.settings.save_held_out
        return is_unnamed and bool(self._dataset.held_out)

    def _claim_folder(self) -> None:
        """Take the run's folder, unless it holds an unfinished run. Announce earlier results."""
        try:
            has_results = self._folder.claim()
        except UnfinishedRunError as error:
            raise UserError(f"{error} {resume_advice(self.run)}") from None
        if has_results:
            self.console.say(
                f"{shown(self.run.folder)} holds an earlier run's results. They move to "
                f"{PREVIOUS}/ there when this one finishes."
            )

    def _scratch(self) -> Path:
        """Return the folder for ratings that do not fit in memory.

        That is the cache folder if it is writable, and otherwise the run's folder.
        """
        cache = (
            self.settings.dataset.cache_dir and Path(self.settings.dataset.cache_dir).expanduser()
        )
        return cache if cache and os.access(cache, os.W_OK) else self.run.folder

    def _restore(self, trainer: Trainer) -> None:
        """Load the checkpoint being resumed, or else any warm start's rows, into the trainer.

        Every worker calls this, but the rows come from lazy iterators that only rank 0 consumes.
        """
        if state := self.exchange.broadcast(self._saved["trainer"]):
            trainer.load_state_dict(state, checkpoints.read_rows(self.settings.resume or ""))
            self.console.say(f"Resuming after epoch {len(trainer.history)}.")
            for record in trainer.history:
                self.tracker.log(record)
        elif self.settings.warm_start:
            trainer.start_from(self._warm_rows(trainer), kept_of_factors)
            self._earlier = None

    def _warm_rows(self, trainer: Trainer) -> Iterator[Piece]:
        """Yield the earlier model's rows. This is a generator since only rank 0 has that model."""
        assert self._earlier
        yield from self.kind.warm_rows(self._earlier, self._dataset, trainer.loss, self._orders)

    def _train(self, trainer: Trainer, stop: StopRequest) -> None:
        """Run the epochs, logging each, and write a checkpoint when one is due.

        If any worker has received a signal, all write a checkpoint and raise `Interrupted`.
        """
        last_saved, logged_initial = time.monotonic(), False
        for record in trainer.epochs():
            due = (
                self.leads
                and time.monotonic() - last_saved >= self.settings.checkpoint.every_seconds
            )
            asked = [due, stop.signal == signal.SIGINT, stop.signal not in (None, signal.SIGINT)]
            due, interrupted, terminated = self.exchange.all_reduce(np.array(asked, float)) > 0
            if due or interrupted or terminated:
                self._checkpoint(trainer)
                last_saved = time.monotonic()
            if trainer.initial and not logged_initial:
                self.tracker.log(trainer.initial)
                logged_initial = True
            self.tracker.log(record)
            self.console.epoch(record, self.kind)
            if interrupted or terminated:
                message = f"Stopped after epoch {record['epoch']}. {resume_advice(self.run)}"
                raise Interrupted(message, 128 + (signal.SIGINT if interrupted else signal.SIGTERM))

    def _checkpoint(self, trainer: Trainer) -> None:
        self._saved["trainer"], tables = trainer.state_dict()
        self.exchange.checkpoint(self.run.folder, self._saved, tables)

    def _conclude(
        self,
        trainer: Trainer,
        trained: dict[str, Snapshot],
        extra: dict[str, Any],
        stop: StopRequest,
    ) -> tuple[Model, Outcome]:
        """Build and evaluate the final model. `extra` holds further entries for `metrics.json`."""

        def progress(line: str) -> None:
            """Show a progress line, or write a checkpoint and stop if a signal has arrived."""
            # Distributed workers have disconnected by now, so they cannot write a checkpoint.
            if stop.signal and self.exchange.workers == 1:
                self._checkpoint(trainer)
                message = f"Stopped after the last epoch. {resume_advice(self.run)}"
                raise Interrupted(message, 128 + stop.signal)
            self.console.now_and_then(line)

        def report_safeguard(record: dict[str, Any]) -> None:
            progress(f"Checking the model against its baseline: epoch {record['epoch']}")

        def report_lists(done: int, users: int) -> None:
            progress(f"Judging the lists: {done:,} of {users:,} users")

        self.console.close()
        model = finished_model(self._dataset, trained, trainer, report_safeguard)
        with self.timer("evaluation"):
            closing = self.kind.closing_metrics(model, self._dataset, trainer.loss, report_lists)
        outcome = Outcome.of(self.run, self._dataset, trainer, self._histograms)
        outcome.metrics.update({"trust": model.trust} | closing | extra)
        outcome.metrics.update({key: self._saved[key] for key in ("run_id", "caveats")})
        return model, outcome

    def _finish(self, model: Model, outcome: Outcome) -> dict[str, Any]:
        """Give the model any held-out rows, write and track the results, and return the metrics."""
        dataset = self._dataset
        if self._learns_held_out:
            with self.timer("held_out"):
                trim_memory()
                model = self.kind.with_held_out(model, dataset, self.run.folder)
        metrics, files = write_results(self.run, self._folder, dataset, model, outcome, self.timer)
        if self._saved["trainer"] is None:
            (self.run.folder / checkpoints.FILE_NAME).unlink(missing_ok=True)
        lines = summary(self.run, self.kind, metrics)
        labels = sorted(lines, key=lambda x: x != "Accuracy")  # MLflow shows only the first lines.
        self.tracker.log_results(metrics, [f"{x}. {lines[x]}" for x in labels], files)
        self.tracker.end("FINISHED")
        self.console.summarise(self.run, lines, tracked=self.tracker.is_live)
        return metrics
