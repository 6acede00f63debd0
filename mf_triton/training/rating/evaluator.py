"""Measuring the error on held-out ratings, and the training objective, during a run."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from mf_triton.model.losses import SquaredLoss, add_biases
from mf_triton.ops.contract import Pairs, PointwiseBackend
from mf_triton.ops.split import HeldOut
from mf_triton.ops.tables import BIAS, Table
from mf_triton.ops.transfers import upload
from mf_triton.settings import TrainSettings
from mf_triton.training.exchange import Exchange
from mf_triton.training.schedules import Schedule
from mf_triton.training.shards import TrainingShard


class Evaluator:
    """Measures a rating model's training tables after each epoch, summing over all workers."""

    def __init__(
        self,
        shard: TrainingShard,
        tables: dict[str, Table],
        train: TrainSettings,
        backend: PointwiseBackend,
        exchange: Exchange,
    ) -> None:
        assert isinstance(shard.loss, SquaredLoss)
        self._loss, self._rows, self._reg = shard.loss, shard.rows, train.reg
        self._backend, self._exchange = backend, exchange
        self._biases = tables["user"].columns[BIAS], tables["item"].columns[BIAS]
        self._mean = shard.loss.as_trained(shard.loss.mean)
        self._skips, self._sources = train.unseen == "skip", shard.ratings.held_out
        self._parts: dict[str, list[tuple[Pairs, Pairs]]] = {}
        if shard.sections == 1:  # When streaming, held-out ratings are reread in each epoch.
            self._parts = {name: self._kept(name) for name in self._sources}
            self._sources = {}
        self.measures_objective = Schedule(train).needs_objective or exchange.reports_objective

    def measure(self) -> dict[str, float | None]:
        """Return each held-out part's RMSE and, if it is needed, the objective and its terms."""
        loss = self._loss
        metrics: dict[str, float | None] = {f"test_{loss.metric}": None}
        for name in self._parts or self._sources:
            sums = np.zeros(2)
            for known, unknown in self._batches(name):
                total = self._backend.evaluate(known)[0] + self._loss_of_unknown(unknown)
                sums += total, len(known.ratings) + len(unknown.ratings)
            total, count = self._sum(*sums)
            metrics[f"{name}_{loss.metric}"] = loss.measure(total, count)
            if self.measures_objective:
                metrics[f"{name}_loss"] = total
        if self.measures_objective:
            own = int(self._rows["user"].counts.sum())
            total, norms, count = self._sum(*self._backend.evaluate_training(), own)
            metrics |= {
                "train_loss": total,
                "regulariser": self._reg * norms,
                "objective": total + self._reg * norms,
                f"train_{loss.metric}_at_end": loss.measure(total, count),
            }
        return metrics

    def closing(self) -> dict[str, float | None]:
        """Return the test RMSE of always predicting the training mean."""
        key, sums = f"baseline_{self._loss.metric}", np.zeros(2)
        if "test" not in (self._parts or self._sources):
            return {key: None}
        for batch in self._batches("test"):
            errors = torch.cat([pairs.ratings for pairs in batch]).double() - self._mean
            sums += float(errors.square().sum()), len(errors)
        return {key: self._loss.measure(*self._sum(*sums))}

    def _batches(self, name: str) -> Iterable[tuple[Pairs, Pairs]]:
        """Return a held-out part's batches, each split as `_by_knowledge` does."""
        if name in self._parts:
            return self._parts[name]
        return map(self._by_knowledge, self._sources[name].batches())

    def _kept(self, name: str) -> list[tuple[Pairs, Pairs]]:
        """Return a held-out part's batches as a list, to keep for all epochs.

        On a GPU they are joined into one, since the host waits for the result of each batch.
        """
        batches = list(self._batches(name))
        if len(batches) < 2 or batches[0][0].ratings.is_cpu:
            return batches
        known, unknown = zip(*batches, strict=True)
        return [(_joined(known), _joined(unknown))]

    def _by_knowledge(self, part: HeldOut) -> tuple[Pairs, Pairs]:
        """Split a batch into the pairs of known ids, and those that have an unknown id.

        With `train.unseen=skip`, the second group is empty.
        """
        pairs, seen = self._pairs(part), part.seen
        known = pairs if seen.all() else _selected(pairs, seen)
        return known, _selected(pairs, ~seen & (not self._skips))

    def _loss_of_unknown(self, pairs: Pairs) -> float:
        """Return the summed squared error of predicting the mean plus whichever bias is known."""
        if not len(pairs.ratings):
            return 0.0
        scores = add_biases(torch.full_like(pairs.ratings, self._mean), pairs[:2], self._biases)
        return float((pairs.ratings - scores.clamp(pairs.low, pairs.high)).double().square().sum())

    def _sum(self, *own: float) -> list[float]:
        """Return the sum of each of these numbers over all workers."""
        return self._exchange.all_reduce(np.array(own, float)).tolist()

    def _pairs(self, part: HeldOut) -> Pairs:
        """Upload a batch, with id codes as table rows and ratings on the training scale."""
        device = self._rows["user"].of_code.device
        *codes, values = (upload(column, device) for column in part)
        users, items = (
            torch.nn.functional.pad(rows.of_code, (1, 0), value=-1).index_select(0, x.add_(1))
            for rows, x in zip(self._rows.values(), codes, strict=True)  # -1 stays -1
        )
        bounds = map(self._loss.as_trained, (self._loss.low, self._loss.high))
        return Pairs(users, items, self._loss.as_trained(values.double()).float(), *bounds)


def _selected(pairs: Pairs, chosen: NDArray[np.bool_]) -> Pairs:
    """Return the pairs where `chosen` is true.

    The host counts them itself, so that it need not wait for the GPU to report the size.
    """
    mask = upload(chosen, pairs.ratings.device)
    at = mask.nonzero_static(size=int(np.count_nonzero(chosen)))[:, 0]
    return Pairs(pairs.users[at], pairs.items[at], pairs.ratings[at], pairs.low, pairs.high)


def _joined(batches: Sequence[Pairs]) -> Pairs:
    users, items, ratings = map(torch.cat, zip(*(pairs[:3] for pairs in batches), strict=True))
    return batches[0]._replace(users=users, items=items, ratings=ratings)
