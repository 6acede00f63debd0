"""The epoch loop: the same for every method, back end and distributed mode."""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from mf_triton.errors import DivergedError
from mf_triton.machine import resident_memory
from mf_triton.precision.formats import Precision
from mf_triton.precision.methods import DEFINITIONS
from mf_triton.precision.policies import SIDES
from mf_triton.precision.step import SQUARED_ERROR, Span, Step, Tally, Workload
from mf_triton.settings import Settings
from mf_triton.tensor_files import Arrays
from mf_triton.training.backends import make_backend
from mf_triton.training.evaluation import Evaluator
from mf_triton.training.exchange import Exchange
from mf_triton.training.problem import YAHOO_SETS, YAHOO_START_BITS, Problem
from mf_triton.training.schedules import Schedule
from mf_triton.training.start import check_memory, derive_seed, empty_table, randomise
from mf_triton.training.timers import Timer

Record = dict[str, Any]  # one epoch's figures
RUNAWAY = 100  # An error this many times the size of the ratings is divergence, finite or not.
_INIT, _LAYOUT, _EPOCH = range(3)  # streams of random numbers


class Trainer:
    """Trains one process's tables. Epochs count from 0 here, and from 1 in records."""

    def __init__(
        self, problem: Problem, settings: Settings, timer: Timer, exchange: Exchange | None = None
    ) -> None:
        self.problem, self.settings, self.timer = problem, settings, timer
        self.exchange = exchange or Exchange()
        self.rows = dict(zip(SIDES, (problem.users, problem.items), strict=True))
        self.schedule = Schedule(settings.train)
        method = DEFINITIONS[settings.method.name]
        asked = method.complete(settings.method)
        if settings.dataset.name in YAHOO_SETS:
            asked.start_bits = asked.start_bits or YAHOO_START_BITS
        self.policy = method.policy(
            asked, Precision.parse(settings.precision), settings.train.epochs
        )
        self.history: list[Record] = []
        self.initial: Record | None = None  # the figures before the first epoch, if measured
        self.resident_bytes = 0  # of this process, after its latest epoch
        self._best: Arrays = {}
        with timer("setup"):
            self._set_up()

    def _set_up(self) -> None:
        problem, settings = self.problem, self.settings
        check_memory(problem, settings, problem.users.counts.device)
        self.tables = {side: empty_table(rows, settings) for side, rows in self.rows.items()}
        for stream, (side, table) in enumerate(self.tables.items()):
            randomise(table, self.rows[side], settings, derive_seed(settings.seed, _INIT, stream))
        work = Workload(
            *(problem.offsets, problem.item_codes, problem.values),
            *(problem.users.of_code, problem.items.of_code),
            *(problem.users.counts, problem.items.counts),
            *(problem.calibration.scale, problem.calibration.rms),
        )
        seed = derive_seed(settings.seed, _LAYOUT, self.exchange.rank)
        self.backend = make_backend(self.tables["user"], self.tables["item"], work, settings, seed)
        self._objective = self.schedule.needs_objective or self.exchange.reports_objective
        self.evaluator = Evaluator(
            problem, settings.train, self.backend, self.exchange, objective=self._objective
        )
        self.ratings = int(self.exchange.total(np.array([len(problem.values)]))[0])
        problem.release_ratings()

    def epochs(self) -> Iterator[Record]:
        """Train, pausing after each epoch to give its record."""
        with self.timer("setup"):
            self.exchange.attach(self.tables, self.backend)
        with self.timer("compile"):
            self.exchange.compile()
        while len(self.history) < self.settings.train.epochs and not self._out_of_patience():
            self.history.append(self._run_epoch(len(self.history)))
            if self.settings.train.patience and self.kept() is self.history[-1]:
                self._best = self._gather()
            self.resident_bytes = resident_memory()
            yield self.history[-1]

    def _run_epoch(self, epoch: int) -> Record:
        timer, exchange, before = self.timer, self.exchange, dict(self.timer.seconds)
        step = self._step(epoch)
        with timer("compile"):
            self.backend.compile(step)
        if epoch == 0 and self._objective:
            self.initial = {"epoch": 0, **self._evaluate()}

        tallies = []
        for span in (Span(index, exchange.spans) for index in range(exchange.spans)):
            with timer("update"):
                tallies.append(self.backend.train(step, span))
            if exchange.workers > 1:
                with timer("exchange"):
                    exchange.after_span(step, span)
        own = functools.reduce(operator.add, tallies)
        tally = Tally(*map(exchange.total, (own.totals, own.users, own.items)))

        record: Record = {"epoch": epoch + 1, "lr": step.lr}
        record["train_rmse"] = self.evaluator.rmse(tally.totals[SQUARED_ERROR], self.ratings)
        record |= self._evaluate()
        self._stop_if_diverged(record)
        with timer("error"):
            verdict = self.policy.judge(epoch, tally, self.ratings)
        with timer("promotion"):
            for side, groups in verdict.promote.items():
                self.tables[side].promote(groups)
                exchange.promote(side, groups)

        spent = {phase: total - before.get(phase, 0) for phase, total in timer.seconds.items()}
        record |= {f"seconds/{phase}": seconds for phase, seconds in spent.items() if seconds}
        record["seconds/elapsed"] = timer.state_dict()["total"]
        return record | self.storage() | exchange.figures(spent) | verdict.story

    def _step(self, epoch: int) -> Step:
        train, sampled = self.settings.train, self.policy.samples(epoch)
        return Step(
            lr=self.schedule.rate(epoch),
            reg=train.reg,
            biases=train.biases,
            epoch=epoch,
            key=derive_seed(self.settings.seed, _EPOCH, epoch, self.exchange.rank),
            arithmetic=self.policy.arithmetic(epoch),
            sample_every=round(1 / self.settings.method.sample) if sampled else 0,
        )

    def _evaluate(self) -> Record:
        with self.timer("evaluation"):
            figures = self.evaluator.measure()
        if (objective := figures.get("objective")) is not None:
            self.schedule.observe(objective)
        return figures

    def _stop_if_diverged(self, record: Record) -> None:
        calibration = self.problem.calibration
        with self.timer("evaluation"):
            broken = self.exchange.total(
                np.array([not t.is_finite() for t in self.tables.values()], float)
            )
        start = self.settings.train.init_scale**2 * self.settings.train.factors
        limit = RUNAWAY * max(calibration.rms, 1, start) * calibration.rmse_unit
        finite = all(math.isfinite(value) for value in record.values() if value is not None)
        if broken.any() or not finite or record["train_rmse"] > limit:
            raise DivergedError(
                f"Training diverged in epoch {record['epoch']}, so there is no model. "
                f"Lower train.lr, which is {self.settings.train.lr:g}."
            )

    def storage(self) -> Record:
        """The size of the whole model's factors, and the share of its rows in fp32."""
        wide = sum(
            int(np.diff([0, *self.rows[side].ends])[table.promoted].sum())
            for side, table in self.tables.items()
        )
        rows = sum(side.ends[-1] for side in self.rows.values())
        return {
            "fp32_share": wide / rows,
            "factor_bytes": (rows + wide) * 2 * self.tables["user"].width,
        }

    def kept(self) -> Record:
        """The epoch whose model is the result: the last, or with early stopping the best."""
        if not self.settings.train.patience:
            return self.history[-1]
        return min(self.history, key=lambda record: record["valid_rmse"] or 0)

    def _out_of_patience(self) -> bool:
        patience = self.settings.train.patience
        return bool(
            patience and self.history and len(self.history) - self.kept()["epoch"] >= patience
        )

    def result(self) -> Arrays:
        """On the first worker, each side's rows in the kept epoch, as `FactorTable.read` gives."""
        return self._best or self._gather()

    def _gather(self) -> Arrays:
        return {side: self.exchange.gather(side, table) for side, table in self.tables.items()}

    def state_dict(self) -> tuple[dict[str, Any], Arrays]:
        """What a checkpoint needs, the same for any number of workers: plain values, and arrays."""
        state = {
            "history": self.history,
            "initial": self.initial,
            "schedule": self.schedule.state_dict(),
            "policy": self.policy.state_dict(),
            "promoted": {side: table.promoted for side, table in self.tables.items()},
            "seconds": self.timer.state_dict(),
        }
        return state, self._gather() | {f"best.{side}": rows for side, rows in self._best.items()}

    def load_state_dict(self, state: dict[str, Any], arrays: Arrays) -> None:
        """Only the first worker needs the arrays."""
        self.history, self.initial = state["history"], state["initial"]
        self.schedule.load_state_dict(state["schedule"])
        self.policy.load_state_dict(state["policy"])
        self.timer.carry_over(state["seconds"])
        nothing = np.empty(0, np.float32)
        for side, table in self.tables.items():
            table.promote(np.flatnonzero(state["promoted"][side]).tolist())
            self.exchange.scatter(side, table, arrays.get(side, nothing))
            if self.settings.train.patience:
                self._best[side] = arrays.get(f"best.{side}", nothing)
