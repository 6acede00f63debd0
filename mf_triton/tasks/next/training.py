"""How a next-pick model is trained.

Users' rows and items' context rows share the users' table, and train against the items as a ranking
model's users do. Before that, a short first training without the latest events fits the weights.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mf_triton.data.dataset import Dataset, Split
from mf_triton.data.logs import as_log, assemble_log, horizon_for
from mf_triton.data.ordering import offsets_of
from mf_triton.data.ratings import Ratings, select
from mf_triton.data.timelines import Period, Timelines
from mf_triton.kernels.contract import Backend, Shard
from mf_triton.kernels.streaming import Streamed
from mf_triton.machine import usable_cores
from mf_triton.model.factors import Factors, Side
from mf_triton.model.params import Callback
from mf_triton.model.ranking import Ranker
from mf_triton.model.recency import Recency, popularity_terms, term_names
from mf_triton.objective.losses import TILT, Loss, RankingLoss
from mf_triton.pieces import Arrays
from mf_triton.settings import Settings
from mf_triton.storage.groups import Rows
from mf_triton.storage.matrices import Piece, Snapshot
from mf_triton.storage.tables import SIDES, Table
from mf_triton.tasks.fitting import orders_of, prepared, run
from mf_triton.tasks.next.evaluator import NextEvaluator, trials_of
from mf_triton.tasks.next.pairs import training_pairs
from mf_triton.tasks.next.task import NextTask, in_words
from mf_triton.tasks.next.updating import context_side, earlier_pairs, with_events
from mf_triton.tasks.next.weights import Weights, first_weights, fit_weights
from mf_triton.tasks.ranking.training import RankingTraining, list_metrics, ranking_model
from mf_triton.tasks.task import Metrics
from mf_triton.tasks.training import Progress
from mf_triton.tasks.warm import SQUARES_PER_PAIR, known_pieces, known_rows
from mf_triton.training.exchange import Exchange
from mf_triton.training.task import EpochEvaluator
from mf_triton.training.timers import Timer
from mf_triton.training.trainer import Record, Trainer

# The first training has this many epochs, and the weights are fitted for at most this many users.
# Under the horizon "period", it is without this share of the events.
FIRST_EPOCHS, FITTED_USERS, HELD_SHARE = 3, 4096, 0.1


class NextTraining(RankingTraining):
    """The training of one data set, of which it keeps what the finished model needs.

    With `weights`, those are used and none are fitted.
    """

    task = NextTask()

    def __init__(self, settings: Settings, weights: Weights | None = None) -> None:
        super().__init__(settings)
        self._weights = weights

    def assemble(self, ratings: Ratings, valid: Ratings | None) -> Dataset:
        log = as_log(ratings)
        return assemble_log(log, horizon_for(log, self.settings.train.horizon), valid=valid)

    def training_pairs(self, dataset: Dataset, timer: Timer) -> Dataset:
        """Fit the weights, and return the data set with a row for each context after the users."""
        events, items = dataset.timelines, len(dataset.item_ids)
        assert events
        if self._weights is None:
            with timer("weights"):
                self._weights = _fitted_weights(dataset, self.settings)
        with timer("setup"):
            self._dataset = dataset
            self._period = None if events.times is None else Period.of(events.times)
            self._popularity = popularity_terms(events, self._period, items)
            pairs = training_pairs(events, items, self.settings.seed)
            sizes = np.diff(pairs.indptr)
            self._followed = np.flatnonzero(sizes[events.users :])  # the items that have a context
            self._counts = {"user": sizes[sizes > 0], "item": np.bincount(pairs.indices)}
            offsets, codes = offsets_of(self._counts["user"]), pairs.indices.astype(np.int32)
            return replace(dataset, offsets=offsets, items=codes, values=pairs.data)

    def calibrate(
        self, dataset: Dataset, rows: dict[str, Rows], item_counts: np.ndarray, timer: Timer
    ) -> Shard:
        with timer("setup"):
            self._loss = RankingLoss.calibrate(dataset, item_counts, self.settings.train)
            pairs = Split(dataset.offsets, dataset.items, dataset.values, {})
            chances = rows["item"].counts.double() ** TILT
            return Shard(pairs, rows, self._loss, chances, cold_rows=dataset.cold_rows())

    def make_evaluator(
        self,
        shard: Shard,
        tables: dict[str, Table],
        backend: Backend | Streamed,
        exchange: Exchange,
    ) -> EpochEvaluator:
        dataset, orders = self._dataset, orders_of(shard.rows)

        def side(name: str) -> Side:
            rows = exchange.gather(name, tables[name], orders[name])
            assert rows
            return Side(dataset.ids[name], rows.factors, rows.columns[:, 0])

        return NextEvaluator(dataset, lambda: self._model_of(*map(side, SIDES)), self.settings)

    def warm_rows(
        self, model: Factors, dataset: Dataset, loss: Loss, orders: Arrays
    ) -> Iterator[Piece]:
        """Yield the earlier rows of users, items and contexts, each with an Adagrad accumulator."""
        squares = {name: SQUARES_PER_PAIR * x for name, x in earlier_pairs(model).items()}
        yield from known_pieces(model, dataset, orders, squares)
        ids, order = dataset.item_ids.take(self._followed), orders["user"][len(dataset.user_ids) :]
        for _, rows, known in known_rows(context_side(model), ids, order, squares["context"]):
            yield Piece("user", rows, Snapshot(known.factors, known.biases[:, None]))

    def as_model(
        self, dataset: Dataset, users: Side, items: Side, trainer: Trainer[Any]
    ) -> Factors:
        return self._model_of(users, items)

    def _model_of(self, both: Side, items: Side) -> Factors:
        """Build the model from the items, and from the users' rows followed by the contexts'."""
        dataset, count = self._dataset, len(both.ids)
        assert dataset.timelines and self._weights
        context_rows = np.full(len(items.ids) + 1, -1, np.int32)
        context_rows[self._followed] = np.arange(len(self._followed))
        recency = Recency(
            dataset.timelines,
            self._period,
            both.factors.take(slice(count, None)),
            context_rows,
            self._popularity,
            self._weights.of_terms,
        )
        users = Side(both.ids, both.factors.take(slice(count)), both.biases[:count])
        items = replace(items, biases=recency.biases(len(items.ids)))
        return replace(ranking_model(dataset, users, items, self._loss), recency=recency)

    def row_counts(self, model: Factors) -> Arrays:
        return self._counts

    def closing_metrics(
        self, model: Factors, dataset: Dataset, trainer: Trainer[Any], progress: Progress
    ) -> Metrics:
        assert self._weights
        metrics = list_metrics(model, trials_of(model, dataset), trainer, progress)
        return metrics | {
            "horizon": dataset.metadata.horizon,
            "weights": self._weights.of_terms,
            "influences": self._weights.influences,
            "weights_in_words": in_words(self._weights.influences, has_times=bool(self._period)),
        }

    def train_on(
        self, model: Factors, batch: Ratings, callback: Callback | None
    ) -> tuple[Factors, list[Record]]:
        return with_events(model, batch, RankingTraining(self.settings), callback)


def _fitted_weights(dataset: Dataset, settings: Settings) -> Weights:
    """Train briefly without the latest events, and return the weights that best predict those.

    On events that the rows had been trained on, a user's own row would seem to know too much.
    """
    events, metadata = dataset.timelines, dataset.metadata
    assert events
    names = term_names(has_times=events.times is not None, has_repeats=metadata.has_repeats)
    held = _latest(events, metadata.horizon, settings.seed)
    if not held.any():
        return first_weights(names)
    ids = dataset.user_ids, dataset.item_ids
    log = Ratings(events.owners(), events.items, events.counts, *ids, events.times, implicit=True)
    earlier = assemble_log(select(log, ~held), metadata.horizon, test=select(log, held))
    train = replace(settings.train, epochs=FIRST_EPOCHS, patience=None)
    method = replace(settings.method, policy=None, budget_bytes=None)
    brief = replace(settings, train=train, method=method, warm_start=None)
    task, unjudged = NextTraining(brief, first_weights(names)), replace(earlier, held_out={})
    shard, timer = prepared(unjudged, task)
    model = run(Trainer(shard, task, timer), unjudged, None)[0]
    trial = trials_of(model, earlier)["test"].sample(FITTED_USERS)
    ranker = Ranker(model, usable_cores(settings.threads), settings.backend)
    return fit_weights(ranker, trial, train.top_n)


def _latest(events: Timelines, horizon: str, seed: int) -> np.ndarray:
    """Return a mask of the events to fit the weights on: the last period's, or some users' last."""
    if horizon == "period" and events.times is not None:
        start = np.quantile(events.times, 1 - HELD_SHARE, method="higher")
        return events.times >= start if start > events.times.min() else events.times > start
    users = np.random.default_rng(seed).permutation(np.flatnonzero(events.lengths > 1))
    held = np.zeros(len(events.items), bool)
    held[events.offsets[users[:FITTED_USERS] + 1] - 1] = True
    return held
