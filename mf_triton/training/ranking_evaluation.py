"""Judging a ranking model's lists during a run, for a fixed sample of users."""

from typing import Any

import numpy as np

from mf_triton.data.dataset import Dataset, HeldOut
from mf_triton.kernels.contract import Sample, Shard
from mf_triton.kernels.top_n import Made, top_n
from mf_triton.machine import usable_cores
from mf_triton.objective.losses import RankingLoss, unit_length
from mf_triton.objective.quality import METRICS, baseline_key, list_quality
from mf_triton.settings import Settings
from mf_triton.storage.groups import Rows
from mf_triton.storage.tables import Table
from mf_triton.training.exchange import Exchange

SAMPLED_USERS = 2000  # for each held-out part; scoring everyone would take longer than the epoch


def sample_users(dataset: Dataset, rows: dict[str, Rows]) -> Sample:
    """The same users for every seed, so that runs on one split can be compared."""
    chosen = np.zeros(len(dataset.user_ids) + 1, bool)  # The last is for unknown users.
    for part in dataset.held_out.values():
        present = np.zeros_like(chosen)
        for batch in part.batches():
            present[batch.users] = True
        known = np.flatnonzero(present[:-1])
        chosen[np.random.default_rng(0).permutation(known)[:SAMPLED_USERS]] = True
    ratings, places = (
        dataset.of_users(np.flatnonzero(chosen)),
        np.cumsum(chosen, dtype=np.int32) - 1,
    )
    for name, part in dataset.held_out.items():
        batches = (batch.select(chosen[batch.users]) for batch in part.batches())
        users, items, values = map(np.concatenate, zip(*batches, strict=True))
        ratings.held_out[name] = HeldOut(places[users], items, values)
    user_rows, item_rows = (side.of_code.cpu().numpy() for side in rows.values())
    item_counts = rows["item"].counts.cpu().numpy()[item_rows]
    return Sample(ratings, user_rows[chosen[:-1]], item_rows, item_counts)


class RankingEvaluator:
    """The first worker, which alone has the sample, scores it for all."""

    measures_objective = False

    def __init__(
        self, shard: Shard, tables: dict[str, Table], settings: Settings, exchange: Exchange
    ) -> None:
        assert isinstance(shard.loss, RankingLoss)
        self._loss, self._sample = shard.loss, shard.sample
        self._tables, self._exchange = tables, exchange
        self._n, self._threads = settings.train.top_n, settings.threads or usable_cores()
        self._user_rows = exchange.broadcast(shard.sample and np.sort(shard.sample.user_rows))
        self._baselines: dict[str, float | None] = {}

    def measure(self) -> dict[str, float | None]:
        """Each part's recall and NDCG, and those of recommending the most popular items."""
        metrics = dict.fromkeys(f"test_{name}" for name in ("rmse", *METRICS))
        if len(self._user_rows):
            users = self._exchange.gather("user", self._tables["user"], self._user_rows)
            items = self._exchange.gather("item", self._tables["item"])
            metrics |= self._exchange.broadcast(self._sample and self._judge(users, items))
        return metrics

    def closing(self) -> dict[str, float | None]:
        """Nothing: the finished model is judged for every user."""
        return {}

    def _judge(self, users: Any, items: Any) -> dict[str, float | None]:
        assert self._sample
        _, user_rows, item_rows, counts = self._sample
        ones, biases = np.ones((len(user_rows), 1), np.float32), self._loss.biases(counts)
        if not self._baselines:
            found = self._quality(ones, counts[:, None].astype(np.float32))
            self._baselines = {baseline_key(key): value for key, value in found.items()}
        queries = users.factors.mapped(unit_length)[np.searchsorted(self._user_rows, user_rows)]
        directions = items.factors.mapped(unit_length)  # as the model will have them

        def columns(part: slice) -> Any:
            return np.column_stack([directions[item_rows[part]], biases[part]])

        found = self._quality(np.hstack([queries, ones]), Made(len(counts), columns))
        return found | self._baselines

    def _quality(self, queries: Any, columns: Any) -> dict[str, float | None]:
        assert self._sample
        ratings, device = self._sample.ratings, self._tables["user"].device
        rated = ratings.triples()

        def rated_by(part: slice) -> tuple[Any, Any]:
            within = slice(*np.searchsorted(rated.users, [part.start, part.stop]))
            return rated.users[within] - part.start, rated.items[within]

        scoring = None if device.type == "cpu" else device
        lists = top_n(queries, columns, self._n, rated_by, self._threads, scoring)
        metrics: dict[str, float | None] = {}
        for name, part in ratings.held_out.items():
            quality = list_quality(lists, part.users, part.items, self._n)
            metrics |= {f"{name}_{key}": quality[key] for key in METRICS}
        return metrics
