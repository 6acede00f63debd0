"""Evaluating a ranking model's top-N lists during a run, on a fixed sample of users."""

from typing import Any

import numpy as np

from mf_triton.data.dataset import Dataset
from mf_triton.machine import usable_cores
from mf_triton.model.baselines import most_popular
from mf_triton.model.lists import Filters, ItemSets, Lists, Positions
from mf_triton.model.losses import RankingLoss, unit_length
from mf_triton.model.matrices import Matrix
from mf_triton.model.quality import METRICS, baseline_key, list_quality
from mf_triton.ops.device_matrices import DeviceMatrix
from mf_triton.ops.devices import scorer_on, triton_device
from mf_triton.ops.groups import Rows
from mf_triton.ops.split import HeldOut
from mf_triton.ops.tables import Table
from mf_triton.settings import Settings
from mf_triton.training.exchange import Exchange
from mf_triton.training.shards import Sample, TrainingShard

SAMPLED_USERS = 2000  # for each held-out part; scoring everyone would take longer than the epoch


def sample_users(dataset: Dataset, rows: dict[str, Rows]) -> Sample:
    """Choose the users to evaluate after each epoch, and return them with their pairs.

    The choice does not depend on the seed, so runs on the same split can be compared.
    """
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
    """Measures recall and NDCG on the sampled users after each epoch.

    Only the first worker has the sample. It computes the metrics, and broadcasts them to the rest.
    """

    measures_objective = False

    def __init__(
        self, shard: TrainingShard, tables: dict[str, Table], settings: Settings, exchange: Exchange
    ) -> None:
        assert isinstance(shard.loss, RankingLoss)
        self._loss, self._sample = shard.loss, shard.sample
        self._tables, self._exchange = tables, exchange
        self._n, self._threads = settings.train.top_n, usable_cores(settings.threads)
        self._user_rows = exchange.broadcast(shard.sample and np.sort(shard.sample.user_rows))
        self._device = triton_device(settings.backend)[0]
        self._baselines: dict[str, dict[str, float | None]] = {}  # cached for each held-out part

    def measure(self) -> dict[str, float | None]:
        """Return each held-out part's recall and NDCG, and those of the popularity baseline."""
        metrics = dict.fromkeys(f"test_{name}" for name in ("rmse", *METRICS))
        if len(self._user_rows):
            users, items = self._factors("user", self._user_rows), self._factors("item")
            metrics |= self._exchange.broadcast(self._sample and self._judge(users, items))
        return metrics

    def closing(self) -> dict[str, float | None]:
        """Return no metrics, since `RankingTraining.closing_metrics` evaluates the final model."""
        return {}

    def _factors(self, side: str, rows: Positions | None = None) -> Matrix | DeviceMatrix | None:
        """Return the given rows of one side, or all of them, scaled to unit length.

        The rows are gathered on the first worker, and the others get None. With a single GPU, they
        stay on the device.
        """
        if self._device is not None and self._exchange.workers == 1:
            matrix = DeviceMatrix.of_table(self._tables[side]).at_unit_length()
            return matrix if rows is None else matrix.take(rows)
        snapshot = self._exchange.gather(side, self._tables[side], rows)
        return snapshot and snapshot.factors.mapped(unit_length)

    def _judge(self, users: Any, items: Any) -> dict[str, float | None]:
        """Return the model's and the baseline's metrics on each held-out part of the sample.

        `users` and `items` are the matrices that `_factors` returns.
        """
        assert self._sample
        ratings, user_rows, item_rows, counts = self._sample
        scorer = scorer_on(self._device)(items.take(item_rows), self._loss.biases(counts))
        asked = np.searchsorted(self._user_rows, user_rows)
        metrics: dict[str, float | None] = {}
        # Every list leaves out the user's training items, and test lists their validation ones too.
        seen = [ItemSets(ratings.items, ratings.offsets[:-1], ratings.offsets[1:])]
        for name in sorted(ratings.held_out, key=lambda name: name == "test"):
            part = ratings.held_out[name]
            lists = scorer.top(users, asked, self._n, Filters(left_out=seen), self._threads)
            metrics |= self._quality(name, part, lists)
            if name not in self._baselines:
                found = self._quality(name, part, most_popular(counts, seen, self._n))
                self._baselines[name] = {baseline_key(key): value for key, value in found.items()}
            metrics |= self._baselines[name]
            seen = [*seen, ItemSets.of_pairs(part.users, part.items, np.arange(len(asked)))]
        return metrics

    def _quality(self, name: str, part: HeldOut, lists: Lists) -> dict[str, float | None]:
        quality = list_quality(lists, part.users, part.items, self._n)
        return {f"{name}_{key}": quality[key] for key in METRICS}
