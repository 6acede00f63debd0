"""How a model of ratings is trained: SGD on the squared loss, with biases and a prior."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from mf_triton.data.dataset import Dataset, HeldOut
from mf_triton.data.ratings import Ratings
from mf_triton.kernels.contract import Backend, PointwiseBackend, Shard
from mf_triton.kernels.devices import triton_device
from mf_triton.kernels.streaming import Streamed
from mf_triton.machine import usable_cores
from mf_triton.methods.definitions import DEFINITIONS
from mf_triton.model.factors import Factors, Side, UserPrior
from mf_triton.model.params import Callback
from mf_triton.objective.losses import Loss, SquaredLoss
from mf_triton.objective.optimisers import Optimiser, Sgd
from mf_triton.objective.schedules import Schedule
from mf_triton.pieces import Arrays
from mf_triton.storage.groups import Rows
from mf_triton.storage.matrices import Piece, Snapshot
from mf_triton.storage.tables import SIDES, Table
from mf_triton.tasks.closing import held_out_parts
from mf_triton.tasks.rating.evaluator import Evaluator
from mf_triton.tasks.rating.safeguard import WEAK_FIRST_EPOCH, blended, fit_biases, trust_of_ratings
from mf_triton.tasks.rating.task import RatingTask
from mf_triton.tasks.rating.updating import with_ratings
from mf_triton.tasks.task import Metrics
from mf_triton.tasks.training import Progress, TaskTraining
from mf_triton.tasks.warm import HALF_OF_BIAS, kept_of_factors, known_rows, rescaled
from mf_triton.training.exchange import Exchange
from mf_triton.training.memory import CPU_BYTES_PER_RATING, CPU_BYTES_PER_RUN
from mf_triton.training.prior import predictors_of
from mf_triton.training.task import EpochEvaluator
from mf_triton.training.timers import Timer
from mf_triton.training.trainer import Record, Trainer


class RatingTraining(TaskTraining):
    task = RatingTask()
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
    ) -> Shard:
        settings = self.settings
        loss = SquaredLoss.calibrate(dataset.metadata, settings)
        shard = Shard(dataset, rows, loss, cold_rows=dataset.cold_rows())
        if settings.train.prior:
            with timer("prior"):
                threads = usable_cores(settings.threads)
                device = triton_device(settings.backend)[0]
                shard.predictors, shard.basis = predictors_of(
                    dataset, rows, item_counts, threads, device
                )
        return shard

    def make_backend(self, tables: dict[str, Table], shard: Shard, seed: int) -> Backend:
        settings = self.settings
        if triton_device(settings.backend)[0] is None:
            from mf_triton.kernels.cpu.backend import CpuBackend

            threads = usable_cores(settings.threads)
            return CpuBackend(tables, shard, self.run_length, threads, seed)

        from mf_triton.kernels.triton.backend import TritonBackend

        method = DEFINITIONS[settings.method.name]
        lookup = settings.method.lookup or method.lookup
        return TritonBackend(
            tables, shard, settings.train, seed, lookup=lookup, promotes=method.policy.promotes
        )

    def make_evaluator(
        self,
        shard: Shard,
        tables: dict[str, Table],
        backend: Backend | Streamed,
        exchange: Exchange,
    ) -> EpochEvaluator:
        pointwise = cast(PointwiseBackend, backend)
        return Evaluator(shard, tables, self.settings.train, pointwise, exchange)

    def make_schedule(self, shard: Shard, ratings: int) -> Schedule:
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
        self, model: Factors, dataset: Dataset, loss: Loss, orders: Arrays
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

    def as_model(
        self, dataset: Dataset, users: Side, items: Side, trainer: Trainer[Any]
    ) -> Factors:
        loss = cast(SquaredLoss, trainer.loss)
        scale = loss.offset, loss.unit, loss.mean, loss.low, loss.high
        prior = _user_prior(trainer)
        return Factors(users, items, dataset.offsets, dataset.items, *scale, prior=prior)

    def looks_weak(self, model: Factors, dataset: Dataset, history: list[Record]) -> bool:
        train = self.settings.train
        if train.scale != "standard" or not train.biases:
            return False
        return history[0]["train_rmse"] > WEAK_FIRST_EPOCH * dataset.metadata.deviation > 0

    def trusted(self, model: Factors, dataset: Dataset, probe: Factors, most: Dataset) -> Factors:
        trust = trust_of_ratings(probe, most)
        return model if trust == 1 else blended(model, fit_biases(dataset), trust)

    def closing_metrics(
        self, model: Factors, dataset: Dataset, trainer: Trainer[Any], progress: Progress
    ) -> Metrics:
        """Return the held-out RMSEs if features or the safeguard changed the model, or else {}.

        Nothing else changes a model after its last epoch.
        """
        if not dataset.features and model.trust == 1:
            return {}
        parts = held_out_parts(model, dataset)
        return {f"{name}_rmse": _rmse(model, part, trainer) for name, part in parts.items()}

    def train_on(
        self, model: Factors, batch: Ratings, callback: Callback | None
    ) -> tuple[Factors, list[Record]]:
        return with_ratings(model, batch, self, callback)


def _user_prior(trainer: Trainer[Any]) -> UserPrior | None:
    """Return the part of the users' prior that fold-in needs, or None if there is none."""
    if trainer.basis is None or not (prior := trainer.priors["user"]).rank:
        return None
    weights = prior.weights[: prior.rank, : trainer.settings.train.factors]
    return UserPrior(trainer.basis, weights.cpu().numpy().copy())


def _rmse(model: Factors, part: HeldOut, trainer: Trainer[Any]) -> float | None:
    """Return the model's RMSE on a held-out part, treating unknown ids as `train.unseen` says."""
    part = part.select(part.seen | (trainer.settings.train.unseen != "skip"))
    errors = (part.values - model.predict(*part[:2]).astype(np.float64)) / model.unit
    return trainer.loss.measure(float(np.square(errors).sum()), len(errors))
