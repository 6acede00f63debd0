"""How a model of ratings is trained: SGD on the squared loss, with biases and a prior."""

import math
from collections.abc import Iterator
from typing import cast

import numpy as np

from mf_triton.data.dataset import Dataset, Metadata
from mf_triton.data.ratings import Ratings
from mf_triton.machine import usable_cores
from mf_triton.model.formats import SIDES
from mf_triton.model.losses import Loss, SquaredLoss
from mf_triton.model.matrices import Piece, Snapshot
from mf_triton.model.rating import RatingModel
from mf_triton.model.trials import Metrics
from mf_triton.ops.contract import Backend, PointwiseBackend, Shard
from mf_triton.ops.devices import triton_device
from mf_triton.ops.groups import Rows
from mf_triton.ops.optimisers import Optimiser, Sgd
from mf_triton.ops.split import HeldOut
from mf_triton.ops.streaming import Streamed
from mf_triton.ops.tables import Table
from mf_triton.pieces import Arrays
from mf_triton.settings import Settings, TrainSettings
from mf_triton.training.closing import held_out_parts
from mf_triton.training.exchange import Exchange
from mf_triton.training.kind import Callback, EpochEvaluator, Kind, Progress, Record, Trained
from mf_triton.training.memory import CPU_BYTES_PER_RATING, CPU_BYTES_PER_RUN
from mf_triton.training.methods.definitions import DEFINITIONS
from mf_triton.training.prior import predictors_of
from mf_triton.training.rating.evaluator import Evaluator
from mf_triton.training.rating.safeguard import (
    WEAK_FIRST_EPOCH,
    blended,
    fit_biases,
    trust_of_ratings,
)
from mf_triton.training.rating.updating import with_ratings
from mf_triton.training.schedules import Schedule
from mf_triton.training.shards import TrainingShard
from mf_triton.training.timers import Timer
from mf_triton.training.warm import HALF_OF_BIAS, kept_of_factors, known_rows, rescaled

NO_BETTER = 0.995  # An RMSE above this share of the mean baseline's is reported as no better.


class RatingTraining(Kind[RatingModel]):
    model = RatingModel
    speed_digits = 1
    columns = Sgd.columns
    normalised = False

    @property
    def run_length(self) -> int:
        return self.settings.train.run_length

    @property
    def cpu_bytes_per_rating(self) -> float:
        return CPU_BYTES_PER_RATING + CPU_BYTES_PER_RUN / self.run_length

    def calibrate(
        self, dataset: Dataset, rows: dict[str, Rows], item_counts: np.ndarray, timer: Timer
    ) -> TrainingShard:
        settings = self.settings
        loss = calibrated_loss(dataset.metadata, settings)
        shard = TrainingShard(dataset, rows, loss, cold_rows=dataset.cold_rows())
        if settings.train.prior:
            threads, device = usable_cores(settings.threads), triton_device(settings.backend)[0]
            shard.predictors, shard.basis = predictors_of(
                dataset, rows, item_counts, threads, device, timer
            )
        return shard

    def make_backend(self, tables: dict[str, Table], shard: Shard, seed: int) -> Backend:
        settings = self.settings
        if triton_device(settings.backend)[0] is None:
            from mf_triton.ops.cpu.backend import CpuBackend

            threads = usable_cores(settings.threads)
            return CpuBackend(tables, shard, self.run_length, threads, seed)

        from mf_triton.ops.triton.backend import TritonBackend

        method = DEFINITIONS[settings.method.name]
        lookup = settings.method.lookup or method.lookup
        return TritonBackend(
            tables,
            shard,
            self.run_length,
            seed,
            overwrite=settings.train.conflicts == "overwrite",
            lanes=settings.train.lanes,
            warps=settings.train.warps,
            lookup=lookup,
            promotes=method.policy.promotes,
        )

    def make_evaluator(
        self,
        shard: TrainingShard,
        tables: dict[str, Table],
        backend: Backend | Streamed,
        exchange: Exchange,
    ) -> EpochEvaluator:
        pointwise = cast(PointwiseBackend, backend)
        return Evaluator(shard, tables, self.settings.train, pointwise, exchange)

    def make_schedule(self, shard: TrainingShard, ratings: int) -> Schedule:
        loss = cast(SquaredLoss, shard.loss)
        schedule = super().make_schedule(shard, ratings)
        schedule.allow_for(loss.largest / loss.curvature)
        per_row = {side: ratings / rows.ends[-1] for side, rows in shard.rows.items()}
        schedule.balance(per_row, loss.largest)
        return schedule

    def optimiser(self, schedule: Schedule, epoch: int) -> Optimiser:
        train = self.settings.train
        sides = {side: schedule.of_side(side, epoch) for side in SIDES}
        return Sgd(schedule.rate(epoch), train.reg, train.biases, sides)

    def warm_rows(
        self, model: RatingModel, dataset: Dataset, loss: Loss, orders: Arrays
    ) -> Iterator[Piece]:
        """Yield the earlier rows on the new data's scale, shrinking those with few ratings."""
        assert isinstance(loss, SquaredLoss)
        for side, ids in dataset.ids.items():
            counts = np.diff(dataset.offsets) if side == "user" else dataset.item_counts(len(ids))
            for codes, rows, earlier in known_rows(model.side(side), ids, orders[side]):
                known = rescaled(earlier, model, loss.offset, loss.unit)
                own = counts[codes].astype(np.float32)
                biases = (known.biases * own / (own + HALF_OF_BIAS)).astype(np.float32)
                factors = known.factors.scaled(kept_of_factors(own))
                yield Piece(side, rows, Snapshot(factors, biases[:, None]))

    def as_model(self, dataset: Dataset, trained: Trained) -> RatingModel:
        users, items, loss, prior = trained
        assert isinstance(loss, SquaredLoss)
        scale = loss.offset, loss.unit, loss.mean, loss.low, loss.high
        rated = dataset.offsets, dataset.items
        return RatingModel(
            users, items, *rated, *scale, prior, definition=dataset.metadata.definition
        )

    def looks_weak(self, model: RatingModel, dataset: Dataset, history: list[Record]) -> bool:
        train = self.settings.train
        if train.scale != "standard" or not train.biases:
            return False
        return history[0]["train_rmse"] > WEAK_FIRST_EPOCH * dataset.metadata.deviation > 0

    def trusted(
        self, model: RatingModel, dataset: Dataset, probe: RatingModel, most: Dataset
    ) -> RatingModel:
        trust = trust_of_ratings(probe, most)
        return model if trust == 1 else blended(model, fit_biases(dataset), trust)

    def closing_metrics(
        self, model: RatingModel, dataset: Dataset, loss: Loss, progress: Progress
    ) -> Metrics:
        """Return the held-out RMSEs if features or the safeguard changed the model, or else {}.

        Nothing else changes a model after its last epoch.
        """
        if not dataset.features and model.trust == 1:
            return {}
        parts = held_out_parts(model, dataset)
        return {
            f"{name}_rmse": _rmse(model, part, loss, self.settings.train)
            for name, part in parts.items()
        }

    def train_on(
        self, model: RatingModel, batch: Ratings, callback: Callback | None
    ) -> tuple[RatingModel, list[Record]]:
        return with_ratings(model, batch, self, callback)

    def describe_epoch(self, record: Metrics) -> list[str]:
        return [
            f"{part} RMSE {value:.4f}"
            for part in ("train", "valid", "test")
            if (value := record.get(f"{part}_rmse")) is not None
        ]

    def describe_accuracy(self, metrics: Metrics) -> str:
        text = "no test ratings to score"
        test, valid, baseline = (metrics[f"{part}_rmse"] for part in ("test", "valid", "baseline"))
        if test is not None:
            text = f"test RMSE {test:.4f} (predicting the mean: {baseline:.4f})"
        if valid is not None:
            text += f", validation RMSE {valid:.4f} at epoch {metrics['kept_epoch']}"
        if test is not None and test > NO_BETTER * baseline:
            text += ". The model does no better than the mean"
        return text


def _rmse(model: RatingModel, part: HeldOut, loss: Loss, train: TrainSettings) -> float | None:
    """Return the model's RMSE on a held-out part, treating unknown ids as `train.unseen` says."""
    part = part.select(part.seen | (train.unseen != "skip"))
    errors = (part.values - model.predict(*part[:2]).astype(np.float64)) / model.unit
    return loss.measure(float(np.square(errors).sum()), len(errors))


def calibrated_loss(data: Metadata, settings: Settings) -> SquaredLoss:
    """Return the loss whose offset, unit and clipping range suit the data and the settings."""
    train = settings.train
    published = settings.dataset.published.scale if train.scale == "published" else None
    offset, unit = published or (0.0, 1.0)
    if train.scale == "standard":
        offset, unit = data.mean, data.deviation or 1.0
    # Biases must be deviations from the mean, or they could not predict a rating on their own.
    elif train.biases:
        offset = data.mean
    low, high = (data.low, data.high) if train.clip else (-math.inf, math.inf)
    rms = float(np.hypot(data.mean - offset, data.deviation)) / unit
    metric_unit = 1.0 if published else unit
    largest = max(data.high - offset, offset - data.low) / unit
    return SquaredLoss(offset, unit, data.mean, rms, low, high, metric_unit, data.outlier, largest)
