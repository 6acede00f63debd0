"""Scoring the held-out ratings, and the training objective, during a run."""

import math

import numpy as np
import torch

from mf_triton.data.dataset import HeldOut
from mf_triton.precision.step import Pairs
from mf_triton.precision.tables import STRETCH
from mf_triton.settings import TrainSettings
from mf_triton.training.backends import Backend
from mf_triton.training.exchange import Exchange
from mf_triton.training.problem import Problem


class Evaluator:
    def __init__(
        self,
        problem: Problem,
        train: TrainSettings,
        backend: Backend,
        exchange: Exchange,
        *,
        objective: bool,
    ) -> None:
        self._problem, self._reg, self._backend, self._exchange = (
            problem,
            train.reg,
            backend,
            exchange,
        )
        self._parts = {}
        for name, part in problem.held_out.items():
            scored = part.select(part.seen) if train.unseen == "skip" else part
            self._parts[name] = self._pairs(scored, clip=True)
        self._training = None
        if objective:
            users = np.repeat(
                np.arange(len(problem.offsets) - 1, dtype=np.int32), np.diff(problem.offsets)
            )
            self._training = self._pairs(
                HeldOut(users, problem.item_codes, problem.values), clip=False
            )

    def measure(self) -> dict[str, float | None]:
        """Each part's RMSE and, if it is wanted, the objective with its terms."""
        figures: dict[str, float | None] = {"test_rmse": None}
        for name, pairs in self._parts.items():
            errors, _, count = self._total(pairs)
            figures[f"{name}_rmse"] = self.rmse(errors, count)
            if self._training:
                figures[f"{name}_loss"] = errors
        if self._training:
            errors, norms, count = self._total(self._training)
            figures |= {"train_loss": errors, "regulariser": self._reg * norms}
            figures |= {
                "objective": errors + self._reg * norms,
                "train_rmse_at_end": self.rmse(errors, count),
            }
        return figures

    def baseline(self) -> float | None:
        """The test RMSE of always predicting the training mean."""
        if (pairs := self._parts.get("test")) is None:
            return None
        errors = float((pairs.values.double() - pairs.fallback).square().sum())
        return self.rmse(*self._exchange.total(np.array([errors, len(pairs.values)])))

    def rmse(self, squared_errors: float, count: float) -> float | None:
        return (
            math.sqrt(squared_errors / count) * self._problem.calibration.rmse_unit
            if count
            else None
        )

    def _total(self, pairs: Pairs) -> list[float]:
        return self._exchange.total(
            np.array([*self._backend.evaluate(pairs), len(pairs.values)])
        ).tolist()

    def _pairs(self, part: HeldOut, *, clip: bool) -> Pairs:
        problem, calibration = self._problem, self._problem.calibration
        device = problem.users.of_code.device
        lookups = [
            torch.nn.functional.pad(rows.of_code, (0, 1), value=-1)  # so that -1 stays -1
            for rows in (problem.users, problem.items)
        ]
        users, items, values = (torch.tensor(column, device=device) for column in part)
        for start in range(0, len(values), STRETCH):  # in place, as these may be all the ratings
            here = slice(start, start + STRETCH)
            users[here], items[here] = lookups[0][users[here]], lookups[1][items[here]]
            values[here] = calibration.as_trained(values[here].double())
        bounds = (calibration.low, calibration.high) if clip else (-math.inf, math.inf)
        return Pairs(
            users, items, values, *map(calibration.as_trained, (calibration.mean, *bounds))
        )
