"""How a ranking model is trained: Adagrad on rows of unit length, against drawn negatives."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import numpy as np

from mf_triton.data.dataset import Dataset, HeldOut, Split
from mf_triton.data.ratings import Ratings
from mf_triton.kernels.contract import Backend, Shard
from mf_triton.kernels.devices import triton_device
from mf_triton.kernels.streaming import Streamed
from mf_triton.machine import usable_cores
from mf_triton.model.factors import Factors, Side
from mf_triton.model.metrics import BASELINE, evaluate, judged_part
from mf_triton.model.params import Callback
from mf_triton.model.ranking import Ranker
from mf_triton.objective.losses import TILT, Loss, RankingLoss
from mf_triton.objective.optimisers import Adagrad, Optimiser
from mf_triton.objective.schedules import Schedule
from mf_triton.objective.temperature import temperature_for
from mf_triton.pieces import Arrays
from mf_triton.scoring.quality import METRICS, baseline_key
from mf_triton.storage.groups import Rows
from mf_triton.storage.matrices import Piece
from mf_triton.storage.tables import Table
from mf_triton.tasks.closing import held_out_parts
from mf_triton.tasks.ranking.evaluator import RankingEvaluator, sample_users
from mf_triton.tasks.ranking.safeguard import WEAK_GAIN, trust_of_lists, with_more_popularity
from mf_triton.tasks.ranking.task import RankingTask
from mf_triton.tasks.ranking.updating import with_pairs
from mf_triton.tasks.task import Metrics
from mf_triton.tasks.training import Progress, TaskTraining
from mf_triton.tasks.warm import SQUARES_PER_PAIR, known_pieces
from mf_triton.training.exchange import Exchange
from mf_triton.training.memory import CPU_BYTES_PER_PAIR
from mf_triton.training.task import EpochEvaluator
from mf_triton.training.timers import Timer
from mf_triton.training.trainer import Record, Trainer


class RankingTraining(TaskTraining):
    task = RankingTask()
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

            return CpuRankingBackend(tables, shard, settings.threads or usable_cores())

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
        return Factors(
            replace(users, biases=np.zeros_like(users.biases)),
            replace(items, biases=loss.biases(dataset.item_counts(len(items.ids)))),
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

        If scoring them all would take too long, `judged_part` samples them here too.
        """
        return _list_metrics(model, held_out_parts(model, dataset), trainer, progress)

    def train_on(
        self, model: Factors, batch: Ratings, callback: Callback | None
    ) -> tuple[Factors, list[Record]]:
        return with_pairs(model, batch, self, callback)


def _list_metrics(
    model: Factors, parts: dict[str, HeldOut], trainer: Trainer[Any], progress: Progress
) -> dict[str, Any]:
    """Return `evaluate`'s test and validation metrics, under the keys that a run records.

    The test lists leave out each user's validation items, which count as already seen.
    """
    settings = trainer.settings
    n = settings.train.top_n
    ranker = Ranker(model, settings.threads or usable_cores(), trainer.backend.name)
    metrics: dict[str, Any] = {"top_n": n, "temperature": model.temperature}
    for name in ("test", "valid"):
        found = {}
        if part := parts.get(name):
            judged, earlier = (
                judged_part(model, part),
                parts.get("valid") if name == "test" else None,
            )
            found = evaluate(ranker, *judged, n, None, earlier and earlier[:2], progress)
            if len(judged.users) < len(part.users):
                metrics["sampled_users"] = found["ranked_users"]
        for metric in ("rmse", *METRICS):
            metrics[f"{name}_{metric}"] = found.get(metric)
            metrics[baseline_key(f"{name}_{metric}")] = found.get(BASELINE + metric)
    return metrics
