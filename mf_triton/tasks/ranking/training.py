"""How a ranking model is trained: Adagrad on rows of unit length, against drawn negatives."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, cast

import numpy as np

from mf_triton.data.dataset import Dataset, Split
from mf_triton.data.ratings import Ratings
from mf_triton.data.timelines import Timelines
from mf_triton.kernels.contract import Backend, Shard
from mf_triton.kernels.devices import triton_device
from mf_triton.kernels.streaming import Streamed
from mf_triton.machine import usable_cores
from mf_triton.model.factors import Factors, Side
from mf_triton.model.metrics import Trial, evaluate, evaluate_rules, lists_of
from mf_triton.model.params import Callback
from mf_triton.model.ranking import Ranker
from mf_triton.objective.losses import TILT, Loss, RankingLoss
from mf_triton.objective.optimisers import Adagrad, Optimiser
from mf_triton.objective.schedules import Schedule
from mf_triton.objective.temperature import temperature_for
from mf_triton.pieces import Arrays
from mf_triton.scoring.quality import METRICS, REACH
from mf_triton.storage.groups import Rows
from mf_triton.storage.matrices import Piece
from mf_triton.storage.tables import Table
from mf_triton.tasks.closing import as_recorded, held_out_pairs, held_out_parts
from mf_triton.tasks.ranking.evaluator import RankingEvaluator, sample_users
from mf_triton.tasks.ranking.safeguard import WEAK_GAIN, trust_of_lists, with_more_popularity
from mf_triton.tasks.ranking.task import RankingTask
from mf_triton.tasks.ranking.updating import with_pairs
from mf_triton.tasks.task import Metrics, Task
from mf_triton.tasks.training import Progress, TaskTraining
from mf_triton.tasks.warm import SQUARES_PER_PAIR, known_pieces
from mf_triton.training.exchange import Exchange
from mf_triton.training.memory import CPU_BYTES_PER_PAIR
from mf_triton.training.task import EpochEvaluator
from mf_triton.training.timers import Timer
from mf_triton.training.trainer import Record, Trainer


class RankingTraining(TaskTraining):
    task: ClassVar[Task] = RankingTask()
    columns = Adagrad.columns
    normalised = True

    @property
    def run_length(self) -> int:
        return 1

    @property
    def cpu_bytes_per_rating(self) -> float:
        return CPU_BYTES_PER_PAIR

    def calibrate(
        self, dataset: Dataset, rows: dict[str, Rows], item_counts: np.ndarray, timer: Timer
    ) -> Shard:
        cold_rows = dataset.cold_rows()
        with timer("setup"):
            loss = RankingLoss.calibrate(dataset, item_counts, self.settings.train)
            pairs = Split(dataset.offsets, dataset.items, dataset.values, {})
            chances = rows["item"].counts.double() ** TILT
            sample = sample_users(dataset, rows)
            return Shard(pairs, rows, loss, chances, sample, cold_rows=cold_rows)

    def make_backend(self, tables: dict[str, Table], shard: Shard, seed: int) -> Backend:
        settings = self.settings
        if triton_device(settings.backend)[0] is None:
            from mf_triton.kernels.cpu.ranking_backend import CpuRankingBackend

            return CpuRankingBackend(tables, shard, usable_cores(settings.threads))

        from mf_triton.kernels.triton.ranking_backend import TritonRankingBackend

        return TritonRankingBackend(tables, shard, settings.train, seed)

    def make_evaluator(
        self,
        shard: Shard,
        tables: dict[str, Table],
        backend: Backend | Streamed,
        exchange: Exchange,
    ) -> EpochEvaluator:
        return RankingEvaluator(shard, tables, self.settings, exchange)

    def optimiser(self, schedule: Schedule, epoch: int) -> Optimiser:
        return Adagrad(schedule.rate(epoch))

    def warm_rows(
        self, model: Factors, dataset: Dataset, loss: Loss, orders: Arrays
    ) -> Iterator[Piece]:
        """Return the earlier rows, each with an estimate of its final Adagrad accumulator."""
        squares = {side: SQUARES_PER_PAIR * model.counts(side) for side in dataset.ids}
        return known_pieces(model, dataset, orders, squares)

    def as_model(
        self, dataset: Dataset, users: Side, items: Side, trainer: Trainer[Any]
    ) -> Factors:
        loss = cast(RankingLoss, trainer.loss)
        items = replace(items, biases=loss.biases(dataset.item_counts(len(items.ids))))
        return ranking_model(dataset, users, items, loss)

    def looks_weak(self, model: Factors, dataset: Dataset, history: list[Record]) -> bool:
        """Return whether the temperature that was derived from the data shows little to learn.

        Weak data gives a high temperature. The result is False if the user set the temperature or
        changed `train.popularity`.
        """
        train = self.settings.train
        assert model.temperature
        is_derived = train.temperature is None and train.popularity == TILT
        return is_derived and model.temperature >= temperature_for(WEAK_GAIN)

    def trusted(self, model: Factors, dataset: Dataset, probe: Factors, most: Dataset) -> Factors:
        return with_more_popularity(model, trust_of_lists(probe, most, self.settings))

    def closing_metrics(
        self, model: Factors, dataset: Dataset, trainer: Trainer[Any], progress: Progress
    ) -> Metrics:
        """Return the list metrics over all held-out users; each epoch used only a sample.

        The test lists leave out each user's validation items, which count as already seen.
        """
        parts = {name: part[:2] for name, part in held_out_parts(model, dataset).items()}
        banned = {"test": parts.get("valid")}
        trials = {name: Trial.of_known(*part, banned.get(name)) for name, part in parts.items()}
        metrics = list_metrics(model, trials, trainer, progress)
        if dataset.later:
            metrics |= _on_later_events(model, dataset, trainer, progress)
        return metrics

    def train_on(
        self, model: Factors, batch: Ratings, callback: Callback | None
    ) -> tuple[Factors, list[Record]]:
        return with_pairs(model, batch, self, callback)


def ranking_model(dataset: Dataset, users: Side, items: Side, loss: RankingLoss) -> Factors:
    """Return a model of these rows, whose users have no bias and whose scores have no scale."""
    return Factors(
        replace(users, biases=np.zeros_like(users.biases)),
        items,
        dataset.offsets,
        dataset.items,
        offset=0.0,
        unit=1.0,
        mean=0.0,
        low=-math.inf,
        high=math.inf,
        temperature=loss.temperature,
        definition=dataset.metadata.definition,
    )


def list_metrics(
    model: Factors, trials: dict[str, Trial], trainer: Trainer[Any], progress: Progress
) -> Metrics:
    """Return the metrics of the "test" and "valid" trials, under the keys that a run records.

    If scoring all their users would take too long, a sample is judged.
    """
    n = trainer.settings.train.top_n
    metrics: Metrics = {"top_n": n, "temperature": model.temperature}
    for name in ("test", "valid"):
        found = {}
        if whole := trials.get(name):
            trial = whole.affordable(model)
            found = evaluate(_ranker(model, trainer), trial, n, progress)
            found |= trainer.task.task.other_baselines(model, trial, n)
            if trial is not whole:
                metrics["sampled_users"] = len(trial.users)
        metrics |= as_recorded(name, found, ("rmse", *METRICS, *REACH))
    return metrics


def _on_later_events(
    model: Factors, dataset: Dataset, trainer: Trainer[Any], progress: Progress
) -> Metrics:
    """Judge the model and two rules on all of the test period, with its new users and repeats."""
    n, pairs = trainer.settings.train.top_n, held_out_pairs(dataset, "later")
    trial = Trial.of_pairs(model, pairs, newcomers=True).affordable(model)
    own = Timelines(dataset.offsets, dataset.items, dataset.values).take(trial.users)
    rules = evaluate_rules(
        model, trial, n, dataset.trend, own if dataset.metadata.has_repeats else None
    )
    found = trial.judge(model, lists_of(_ranker(model, trainer), trial, n, progress), n)
    recorded = as_recorded("test", rules, (*METRICS, *REACH))
    metrics = {key: value for key, value in recorded.items() if value is not None}
    return metrics | {f"test_later_{name}": found[name] for name in METRICS}


def _ranker(model: Factors, trainer: Trainer[Any]) -> Ranker:
    return Ranker(model, usable_cores(trainer.settings.threads), trainer.backend.name)
