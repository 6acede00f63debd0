"""How a next-pick model is trained.

Users' rows and items' context rows share the users' table, and train against the items as a ranking
model's users do. Before that, a short first training without the latest events fits the weights.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from mf_triton.data.dataset import Dataset
from mf_triton.data.logs import as_log, assemble_log, horizon_for, in_last_period, is_of_visitors
from mf_triton.data.ratings import Ratings, select
from mf_triton.model.formats import SIDES
from mf_triton.model.ids import find
from mf_triton.model.losses import TILT, Loss
from mf_triton.model.matrices import Piece, Snapshot
from mf_triton.model.next import NextModel
from mf_triton.model.recency import Demand, Recency, term_names
from mf_triton.model.sides import Side
from mf_triton.model.timelines import Timelines
from mf_triton.model.trials import Metrics
from mf_triton.ops.contract import Backend
from mf_triton.ops.grouping import offsets_of
from mf_triton.ops.groups import Rows
from mf_triton.ops.split import Split
from mf_triton.ops.streaming import Streamed
from mf_triton.ops.tables import Table
from mf_triton.pieces import Arrays
from mf_triton.scorers import ranker_for
from mf_triton.settings import Settings
from mf_triton.training.exchange import Exchange
from mf_triton.training.fitting import orders_of, prepared, run
from mf_triton.training.kind import Callback, EpochEvaluator, Progress, Record, Trained
from mf_triton.training.next.evaluator import NextEvaluator, trials_of
from mf_triton.training.next.pairs import training_pairs
from mf_triton.training.next.updating import (
    context_side,
    earlier_pairs,
    refitted_if_doubled,
    with_events,
)
from mf_triton.training.next.weights import Weights, first_weights, fit_mix, fit_weights, in_words
from mf_triton.training.ranking.training import RankingTraining, list_metrics
from mf_triton.training.shards import TrainingShard
from mf_triton.training.timers import Timer
from mf_triton.training.trainer import Trainer
from mf_triton.training.updating import trained_on
from mf_triton.training.warm import SQUARES_PER_PAIR, known_pieces, known_rows

# The first training has this many epochs, and the weights are fitted for at most this many users.
FIRST_EPOCHS, FITTED_USERS = 3, 4096
FEWEST_FITTED = 512  # events of the latest visitors, if the last period has fewer


class NextTraining(RankingTraining[NextModel]):
    """The training of one data set, of which it keeps what the finished model needs.

    With `weights`, those are used and none are fitted.
    """

    model = NextModel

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
            self._demand = Demand.of(events, items)
            pairs = training_pairs(events, items, self.settings.seed)
            sizes = np.diff(pairs.indptr)
            self._followed = np.flatnonzero(sizes[events.users :])  # the items that have a context
            offsets, codes = offsets_of(sizes[sizes > 0]), pairs.indices.astype(np.int32)
            return replace(dataset, offsets=offsets, items=codes, values=pairs.data)

    def calibrate(
        self, dataset: Dataset, rows: dict[str, Rows], item_counts: np.ndarray, timer: Timer
    ) -> TrainingShard:
        with timer("setup"):
            self._loss = self.calibrated_loss(dataset, item_counts)
            pairs = Split(dataset.offsets, dataset.items, dataset.values, {})
            chances = rows["item"].counts.double() ** TILT
            return TrainingShard(pairs, rows, self._loss, chances, cold_rows=dataset.cold_rows())

    def make_evaluator(
        self,
        shard: TrainingShard,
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
        self, model: NextModel, dataset: Dataset, loss: Loss, orders: Arrays
    ) -> Iterator[Piece]:
        """Yield the earlier rows of users, items and contexts, each with an Adagrad accumulator."""
        squares = {name: SQUARES_PER_PAIR * x for name, x in earlier_pairs(model).items()}
        yield from known_pieces(model, dataset, orders, squares)
        ids, order = dataset.item_ids.take(self._followed), orders["user"][len(dataset.user_ids) :]
        for _, rows, known in known_rows(context_side(model), ids, order, squares["context"]):
            yield Piece("user", rows, Snapshot(known.factors, known.biases[:, None]))

    def as_model(self, dataset: Dataset, trained: Trained) -> NextModel:
        return self._model_of(trained.users, trained.items)

    def _model_of(self, both: Side, items: Side) -> NextModel:
        """Build the model from the items, and from the users' rows followed by the contexts'."""
        dataset, count = self._dataset, len(both.ids)
        assert dataset.timelines and self._weights
        context_rows = np.full(len(items.ids) + 1, -1, np.int32)
        context_rows[self._followed] = np.arange(len(self._followed))
        recency = Recency(
            dataset.timelines,
            self._demand.clock,
            both.factors.take(slice(count, None)),
            context_rows,
            self._demand.terms(self._weights.mix),
            self._weights.of_terms,
            self._weights.mix,
            dataset.metadata.horizon,
            len(dataset.timelines.items),
        )
        users = Side(both.ids, both.factors.take(slice(count)), np.zeros(count, np.float32))
        items = replace(items, biases=recency.biases(len(items.ids)))
        rated = dataset.offsets, dataset.items
        return NextModel(
            users,
            items,
            *rated,
            self._loss.temperature,
            recency,
            definition=dataset.metadata.definition,
        )

    def closing_metrics(
        self, model: NextModel, dataset: Dataset, loss: Loss, progress: Progress
    ) -> Metrics:
        assert self._weights
        metrics = list_metrics(model, trials_of(model, dataset), self.settings, progress)
        return metrics | {
            "horizon": dataset.metadata.horizon,
            "weights": self._weights.of_terms,
            "influences": self._weights.influences,
            "weights_in_words": in_words(
                self._weights.influences, has_times=bool(self._demand.clock)
            ),
        }

    def afresh(
        self, model: NextModel, batch: Ratings, callback: Callback | None
    ) -> tuple[NextModel, list[Record]] | None:
        return refitted_if_doubled(model, batch, NextTraining(self.settings), callback)

    def epochs_of_update(self, model: NextModel, batch: Ratings) -> int:
        return self.settings.train.epochs  # They are few, and the batch may bring a new fit.

    def with_held_out(self, model: NextModel, dataset: Dataset, folder: Path) -> NextModel:
        """Train on the held-out events too, since the latest ones matter most to what is next."""
        train = replace(self.settings.train, patience=None)
        kind, trained = NextTraining(replace(self.settings, train=train, warm_start=None)), model
        for events in dataset.held_events.values():
            trained = trained_on(trained, events, kind, None)[0]
        # Its rated pairs stay those by which its rows were grouped.
        offsets = np.pad(
            model.rated_offsets, (0, len(trained.users.ids) - len(model.users.ids)), "edge"
        )
        trained = replace(trained, rated_offsets=offsets, rated_items=model.rated_items)
        return super().with_held_out(trained, dataset, folder)

    def held_out_rows(self, dataset: Dataset) -> int:
        """Allow also for the contexts of items that have none, if an event may follow them."""
        contexts = len(dataset.item_ids) - len(self._followed)
        for name, events in dataset.held_events.items():
            may_lead = (np.bincount(events.users)[events.users] > 1) | (name != "test")
            leading = events.item_ids.take(np.unique(events.items[may_lead]))
            contexts += int(np.count_nonzero(find(leading, dataset.item_ids) < 0))
        return super().held_out_rows(dataset) + contexts

    def train_on(
        self, model: NextModel, batch: Ratings, callback: Callback | None
    ) -> tuple[NextModel, list[Record]]:
        return with_events(model, batch, RankingTraining(self.settings), callback)

    def describe_lists(self, metrics: Metrics) -> dict[str, str]:
        weights = ", ".join(f"{x.replace('_', ' ')} {w:.2f}" for x, w in metrics["weights"].items())
        return super().describe_lists(metrics) | {
            "Goes by": metrics["weights_in_words"],
            "Weights": weights,
        }


def _fitted_weights(dataset: Dataset, settings: Settings) -> Weights:
    """Train briefly without the latest events, and return the weights that best predict those.

    On events that the rows had been trained on, a user's own row would seem to know too much.
    """
    events, metadata = dataset.timelines, dataset.metadata
    assert events
    names = term_names(has_times=events.times is not None, has_repeats=metadata.has_repeats)
    held = _latest(events, metadata.horizon, settings.seed)
    if not held.any():
        spans = 2 if events.times is None else 3
        return first_weights(names, [1 / spans] * spans)
    ids = dataset.user_ids, dataset.item_ids
    log = Ratings(events.owners(), events.items, events.counts, *ids, events.times, implicit=True)
    earlier = assemble_log(select(log, ~held), metadata.horizon, test=select(log, held))
    assert earlier.timelines
    later = events.only(held)
    items = find(dataset.item_ids, earlier.item_ids)[later.items]
    later = later._replace(items=items).only(items >= 0)
    mix = fit_mix(Demand.of(earlier.timelines, len(earlier.item_ids)), later)
    train = replace(settings.train, epochs=FIRST_EPOCHS, patience=None)
    method = replace(settings.method, policy=None, budget_bytes=None)
    brief = replace(settings, train=train, method=method, warm_start=None)
    kind, unjudged = NextTraining(brief, first_weights(names, mix)), replace(earlier, held_out={})
    shard, timer = prepared(unjudged, kind)
    model = cast(NextModel, run(Trainer(shard, kind, timer), unjudged, None)[0])
    trial = trials_of(model, earlier)["test"].sample(FITTED_USERS)
    ranker = ranker_for(model, settings.backend, settings.threads)
    return fit_weights(ranker, trial, train.top_n)


def _latest(events: Timelines, horizon: str, seed: int) -> np.ndarray:
    """Return a mask of the events to fit the weights on: the last period's, or some users' last."""
    if horizon == "period" and events.times is not None:
        return in_last_period(events)
    is_last, owners = events.in_last_visits(1), events.owners()
    if events.times is not None and is_of_visitors(events):
        # Earlier visitors say nothing of what is popular now.
        times = np.sort(events.times[is_last])[::-1]
        wanted = max(np.count_nonzero(is_last & in_last_period(events)), FEWEST_FITTED)
        is_last &= events.times >= times[:wanted].min(initial=np.inf)
    users = np.random.default_rng(seed).permutation(np.unique(owners[is_last]))
    return is_last & np.isin(owners, users[:FITTED_USERS])
