"""Scoring the held-out ratings, and the training objective, during a run."""

import numpy as np
import torch

from mf_triton.data.dataset import HeldOut
from mf_triton.kernels.contract import Pairs, PointwiseBackend, Shard
from mf_triton.objective.losses import SquaredLoss, add_biases
from mf_triton.objective.schedules import Schedule
from mf_triton.settings import TrainSettings
from mf_triton.storage.matrices import BATCH
from mf_triton.storage.tables import BIAS, Table
from mf_triton.training.exchange import Exchange


class Evaluator:
    def __init__(
        self,
        shard: Shard,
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
        self._parts = {}  # for each, the pairs of known ids and those with an unknown one
        for name, part in shard.ratings.held_out.items():
            unseen = ~part.seen & (train.unseen != "skip")
            self._parts[name] = [self._pairs(part.select(which)) for which in (part.seen, unseen)]
        self._training = None
        self.measures_objective = Schedule(train).needs_objective or exchange.reports_objective
        if self.measures_objective:
            self._training = Pairs(*self._pairs(shard.ratings.triples())[:3])  # not clipped

    def measure(self) -> dict[str, float | None]:
        """Each part's metric and, if it is wanted, the objective with its terms."""
        loss = self._loss
        metrics: dict[str, float | None] = {f"test_{loss.metric}": None}
        for name, (known, unknown) in self._parts.items():
            total = self._backend.evaluate(known)[0] + self._loss_of_unknown(unknown)
            total, count = self._sum(total, len(known.ratings) + len(unknown.ratings))
            metrics[f"{name}_{loss.metric}"] = loss.measure(total, count)
            if self._training:
                metrics[f"{name}_loss"] = total
        if pairs := self._training:
            total, norms, count = self._sum(*self._backend.evaluate(pairs), len(pairs.ratings))
            metrics |= {
                "train_loss": total,
                "regulariser": self._reg * norms,
                "objective": total + self._reg * norms,
                f"train_{loss.metric}_at_end": loss.measure(total, count),
            }
        return metrics

    def closing(self) -> dict[str, float | None]:
        """The test metric of always predicting the training mean."""
        key = f"baseline_{self._loss.metric}"
        if "test" not in self._parts:
            return {key: None}
        errors = torch.cat([pairs.ratings for pairs in self._parts["test"]]).double() - self._mean
        return {key: self._loss.measure(*self._sum(float(errors.square().sum()), len(errors)))}

    def _loss_of_unknown(self, pairs: Pairs) -> float:
        if not len(pairs.ratings):
            return 0.0
        scores = add_biases(torch.full_like(pairs.ratings, self._mean), pairs[:2], self._biases)
        return float((pairs.ratings - scores.clamp(pairs.low, pairs.high)).double().square().sum())

    def _sum(self, *own: float) -> list[float]:
        return self._exchange.all_reduce(np.array(own, float)).tolist()

    def _pairs(self, part: HeldOut) -> Pairs:
        lookups = [
            torch.nn.functional.pad(rows.of_code, (0, 1), value=-1)  # so that -1 stays -1
            for rows in self._rows.values()
        ]
        users, items, values = (torch.tensor(column, device=lookups[0].device) for column in part)
        for start in range(0, len(values), BATCH):  # in place, as these may be all the ratings
            here = slice(start, start + BATCH)
            users[here], items[here] = lookups[0][users[here]], lookups[1][items[here]]
            values[here] = self._loss.as_trained(values[here].double())
        bounds = map(self._loss.as_trained, (self._loss.low, self._loss.high))
        return Pairs(users, items, values, *bounds)
