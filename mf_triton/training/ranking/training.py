"""How a ranking model is trained: Adagrad on rows of unit length, against drawn negatives."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, TypeVar, cast

import numpy as np

from mf_triton.data.dataset import Dataset
from mf_triton.data.ratings import Ratings
from mf_triton.errors import UserError
from mf_triton.machine import usable_cores
from mf_triton.model.base import Model
from mf_triton.model.baselines import rules_for_a_log
from mf_triton.model.losses import TILT, Loss, RankingLoss
from mf_triton.model.matrices import Piece
from mf_triton.model.metrics import evaluate, judge, lists_of, trial_of
from mf_triton.model.quality import METRICS, REACH
from mf_triton.model.ranking import RankingModel
from mf_triton.model.timelines import Timelines
from mf_triton.model.trials import Metrics, Trial
from mf_triton.ops.contract import Backend, Shard
from mf_triton.ops.devices import triton_device
from mf_triton.ops.groups import Rows
from mf_triton.ops.optimisers import Adagrad, Optimiser
from mf_triton.ops.split import Split
from mf_triton.ops.streaming import Streamed
from mf_triton.ops.tables import Table
from mf_triton.pieces import Arrays
from mf_triton.scorers import ranker_for
from mf_triton.settings import Settings
from mf_triton.training.closing import as_recorded, held_out_pairs, held_out_parts
from mf_triton.training.exchange import Exchange
from mf_triton.training.kind import Callback, EpochEvaluator, Kind, Progress, Record, Trained
from mf_triton.training.memory import CPU_BYTES_PER_PAIR
from mf_triton.training.ranking.evaluator import RankingEvaluator, sample_users
from mf_triton.training.ranking.safeguard import WEAK_GAIN, trust_of_lists, with_more_popularity
from mf_triton.training.ranking.temperature import choose_temperature, temperature_for
from mf_triton.training.ranking.updating import with_pairs
from mf_triton.training.ranking.words import (
    accuracy_in_words,
    lists_in_words,
    reach_in_words,
    rules_in_words,
)
from mf_triton.training.schedules import Schedule
from mf_triton.training.shards import TrainingShard
from mf_triton.training.timers import Timer
from mf_triton.training.warm import SQUARES_PER_PAIR, known_pieces

R = TypeVar("R", bound=RankingModel)

# A batch of this share of the model's pairs gets all the epochs. A smaller one gets fewer in
# proportion, down to the second share of them.
LARGE_BATCH, FEWEST_EPOCHS = 0.2, 0.25


class RankingTraining(Kind[R]):
    model: ClassVar[type[Model]] = RankingModel
    speed_digits = 2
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
    ) -> TrainingShard:
        cold_rows = dataset.cold_rows()
        with timer("setup"):
            loss = self.calibrated_loss(dataset, item_counts)
            pairs = Split(dataset.offsets, dataset.items, dataset.values, {})
            chances = rows["item"].counts.double() ** TILT
            sample = sample_users(dataset, rows)
            return TrainingShard(pairs, rows, loss, chances, sample, cold_rows=cold_rows)

    def calibrated_loss(self, dataset: Dataset, item_counts: np.ndarray) -> RankingLoss:
        """Return the loss, with a temperature chosen from the data unless the settings give one."""
        train = self.settings.train
        return RankingLoss.at(train.temperature or choose_temperature(dataset, item_counts), train)

    def make_backend(self, tables: dict[str, Table], shard: Shard, seed: int) -> Backend:
        settings = self.settings
        if triton_device(settings.backend)[0] is None:
            from mf_triton.ops.cpu.ranking_backend import CpuRankingBackend

            return CpuRankingBackend(tables, shard, usable_cores(settings.threads))

        from mf_triton.ops.triton.ranking_backend import TritonRankingBackend

        return TritonRankingBackend(
            tables, shard, seed, lanes=settings.train.lanes, warps=settings.train.warps
        )

    def make_evaluator(
        self,
        shard: TrainingShard,
        tables: dict[str, Table],
        backend: Backend | Streamed,
        exchange: Exchange,
    ) -> EpochEvaluator:
        return RankingEvaluator(shard, tables, self.settings, exchange)

    def optimiser(self, schedule: Schedule, epoch: int) -> Optimiser:
        return Adagrad(schedule.rate(epoch))

    def warm_rows(self, model: R, dataset: Dataset, loss: Loss, orders: Arrays) -> Iterator[Piece]:
        """Return the earlier rows, each with an estimate of its final Adagrad accumulator."""
        squares = {side: SQUARES_PER_PAIR * model.counts(side) for side in dataset.ids}
        return known_pieces(model, dataset, orders, squares)

    def as_model(self, dataset: Dataset, trained: Trained) -> R:
        users, items, loss, _ = trained
        assert isinstance(loss, RankingLoss)
        model = RankingModel(
            replace(users, biases=np.zeros_like(users.biases)),
            replace(items, biases=loss.biases(dataset.item_counts(len(items.ids)))),
            dataset.offsets,
            dataset.items,
            loss.temperature,
            definition=dataset.metadata.definition,
        )
        return cast(R, model)

    def looks_weak(self, model: R, dataset: Dataset, history: list[Record]) -> bool:
        """Return whether the temperature that was derived from the data shows little to learn.

        Weak data gives a high temperature. The result is False if the user set the temperature or
        changed `train.popularity`.
        """
        train = self.settings.train
        is_derived = train.temperature is None and train.popularity == TILT
        return is_derived and model.temperature >= temperature_for(WEAK_GAIN)

    def trusted(self, model: R, dataset: Dataset, probe: R, most: Dataset) -> R:
        return cast(R, with_more_popularity(model, trust_of_lists(probe, most, self.settings)))

    def closing_metrics(
        self, model: R, dataset: Dataset, loss: Loss, progress: Progress
    ) -> Metrics:
        """Return the list metrics over all held-out users; each epoch used only a sample.

        The test lists leave out each user's validation items, which count as already seen.
        """
        parts = {name: part[:2] for name, part in held_out_parts(model, dataset).items()}
        banned = {"test": parts.get("valid")}
        trials = {name: Trial.of_known(*part, banned.get(name)) for name, part in parts.items()}
        metrics = list_metrics(model, trials, self.settings, progress)
        if dataset.later:
            metrics |= _on_later_events(model, dataset, self.settings, progress)
        return metrics

    def check_update(self, model: R) -> None:
        super().check_update(model)
        if model.folded:
            raise UserError(
                "A folded-in model lacks the pairs that its items were trained on. Call "
                "partial_fit on the model that it came from."
            )

    def epochs_of_update(self, model: R, batch: Ratings) -> int:
        share = len(batch) / (LARGE_BATCH * max(len(model.rated_items), 1))
        return math.ceil(self.settings.train.epochs * min(max(share, FEWEST_EPOCHS), 1))

    def train_on(
        self, model: R, batch: Ratings, callback: Callback | None
    ) -> tuple[R, list[Record]]:
        return cast(tuple[R, list[Record]], with_pairs(model, batch, self, callback))

    def describe_epoch(self, record: Metrics) -> list[str]:
        judged = [part for part in ("valid", "test") if record.get(f"{part}_ndcg") is not None]
        lists = [
            f"{part} {lists_in_words(record, part, self.settings.train.top_n)}" for part in judged
        ]
        return [f"loss {record['train_loss']:.4f}", *lists]

    def describe_loss(self, metrics: Metrics) -> str:
        return f"; {self.settings.train.loss} at temperature {metrics['temperature']:g}"

    def describe_lists(self, metrics: Metrics) -> dict[str, str]:
        part = (
            "valid" if metrics["test_ndcg"] is None and "test_later_ndcg" not in metrics else "test"
        )
        return {"Baselines": rules_in_words(metrics, part), "Lists": reach_in_words(metrics, part)}

    def describe_accuracy(self, metrics: Metrics) -> str:
        return accuracy_in_words(metrics)


def list_metrics(
    model: RankingModel, trials: dict[str, Trial], settings: Settings, progress: Progress
) -> Metrics:
    """Return the metrics of the "test" and "valid" trials, under the keys that a run records.

    If scoring all their users would take too long, a sample is judged.
    """
    n = settings.train.top_n
    metrics: Metrics = {"top_n": n, "temperature": model.temperature}
    for name in ("test", "valid"):
        found = {}
        if whole := trials.get(name):
            trial = whole.affordable(len(model.items.ids))
            found = evaluate(
                ranker_for(model, settings.backend, settings.threads),
                trial,
                n,
                progress,
                rules=True,
            )
            if trial is not whole:
                metrics["sampled_users"] = len(trial.users)
        metrics |= as_recorded(name, found, ("rmse", *METRICS, *REACH))
    return metrics


def _on_later_events(
    model: RankingModel, dataset: Dataset, settings: Settings, progress: Progress
) -> Metrics:
    """Judge the model and two rules on all of the test period, with its new users and repeats."""
    n, pairs = settings.train.top_n, held_out_pairs(dataset, "later")
    trial = trial_of(model, pairs, newcomers=True).affordable(len(model.items.ids))
    own = Timelines(dataset.offsets, dataset.items, dataset.values).take(trial.users)
    has_repeats = dataset.metadata.has_repeats
    rules: Metrics = {}
    left_out = model.left_out(trial, repeats=has_repeats)
    for prefix, lists in rules_for_a_log(
        model.popularity, dataset.trend, own if has_repeats else None, left_out, n
    ).items():
        rules |= judge(model, trial, lists, n, prefix)
    ranker = ranker_for(model, settings.backend, settings.threads)
    found = judge(model, trial, lists_of(ranker, trial, n, progress), n)
    recorded = as_recorded("test", rules, (*METRICS, *REACH))
    metrics = {key: value for key, value in recorded.items() if value is not None}
    return metrics | {f"test_later_{name}": found[name] for name in METRICS}
