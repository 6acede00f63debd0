"""The epoch loop: the same for every method, back end and distributed mode."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from mf_triton.errors import DivergedError
from mf_triton.machine import resident_memory, trim_memory, usable_cores
from mf_triton.model.formats import Format
from mf_triton.model.losses import unit_length
from mf_triton.model.matrices import Piece, Snapshot, pack_snapshot, unpack_snapshot
from mf_triton.ops.contract import Backend, Span, Statistics, Step
from mf_triton.ops.streaming import Disk, PinnedMemory, Progress, Streamed
from mf_triton.ops.tables import Table
from mf_triton.pieces import Arrays, pieces, spool_for
from mf_triton.training.budgeting import plan_budget, rounding_noise
from mf_triton.training.checkpoints import side_of
from mf_triton.training.exchange import Exchange
from mf_triton.training.kind import Kind, Record
from mf_triton.training.memory import plan_sections
from mf_triton.training.methods.definitions import DEFINITIONS
from mf_triton.training.prior import INTERVAL, Prior
from mf_triton.training.shards import TrainingShard
from mf_triton.training.start import blank_table, derive_seed, randomise
from mf_triton.training.timers import Timer

_INIT, _LAYOUT, _EPOCH = range(3)  # streams of random numbers


class Trainer:
    """Trains one process's tables. Epochs count from 0 here, and from 1 in records.

    The trainer does not keep the shard's ratings: the back end lays out a copy of its own. If that
    copy does not fit, it is streamed in sections, from the folder `scratch` on the CPU and from
    pinned memory on a GPU. Streaming reports to the `progress` callback.
    """

    def __init__(
        self,
        shard: TrainingShard,
        kind: Kind,
        timer: Timer,
        exchange: Exchange | None = None,
        scratch: Path | None = None,
        progress: Progress = lambda *_: None,
    ) -> None:
        self.kind, self.timer = kind, timer
        self.settings = settings = kind.settings
        self.rows, self.loss = shard.rows, shard.loss
        self.exchange = exchange = exchange or Exchange()
        method = DEFINITIONS[settings.method.name]
        self.budget = plan_budget(self.rows, kind, exchange, exchange.broadcast(shard.cold_rows))
        self.policy = method.make_policy(settings, self.budget)
        self.policy.start()
        self.first_bits = {
            side: [self.budget.formats[tier].bits for tier in tiers]
            for side, tiers in self.budget.tiers.items()
        }
        self.history: list[Record] = []
        self.initial: Record | None = None  # the metrics before the first epoch, if measured
        self.resident_bytes = 0  # this process's resident memory after the latest epoch
        self._best: dict[str, Table] = {}
        with timer("setup"):
            trim_memory()
            sections = plan_sections(shard, kind, self.budget, spools=scratch is not None)
            shard = replace(shard, sections=sections)
            self.tables = {
                side: blank_table(rows, self.budget.tiers[side], kind)
                for side, rows in self.rows.items()
            }
            for stream, (side, rows) in enumerate(self.rows.items()):
                seed = derive_seed(settings.seed, _INIT, stream)
                randomise(self.tables[side], rows, settings.train, seed)
        with timer("layout"):
            seed = derive_seed(settings.seed, _LAYOUT, exchange.rank)
            backend = kind.make_backend(self.tables, shard, seed)
            self.backend: Backend | Streamed = backend
            if shard.sections > 1:
                shard.ratings.derived.clear()
                device = self.tables["user"].device
                store = PinnedMemory(device) if backend.name == "triton" else Disk(scratch)
                self.backend = Streamed(backend, shard, store, progress)
        with timer("setup"):
            trim_memory()
            self.evaluator = kind.make_evaluator(shard, self.tables, self.backend, exchange)
            self.ratings = int(exchange.all_reduce(np.array([len(shard.ratings.values)]))[0])
        self.schedule = kind.make_schedule(shard, self.ratings)
        self.basis, self.priors = shard.basis, dict[str, Prior]()
        strength, threads = settings.train.prior, usable_cores(settings.threads)
        for side, predictors in shard.predictors.items():
            with timer("prior"):
                table, rows = self.tables[side], self.rows[side]
                self.priors[side] = Prior(table, rows, predictors, strength, exchange, threads)

    def start_from(
        self, known: Iterable[Piece], kept: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        """Warm-start some rows before the first epoch. Only the first worker is given `known`.

        `kept` maps the rows' counts to the share of its earlier factors that each row holds. The
        prior, if there is one, supplies the rest.
        """
        with self.timer("setup"):
            self._restore(known)
        for prior in self.priors.values():
            assert kept is not None
            with self.timer("prior"):
                prior.fill(kept, derive_seed(self.settings.seed, _INIT))

    def epochs(self) -> Iterator[Record]:
        """Train the remaining epochs, and yield each one's record as it ends."""
        with self.timer("setup"):
            trim_memory()
            self.exchange.attach(self.tables)
        with self.timer("compile"):
            self.exchange.compile()
            for prior in self.priors.values():
                prior.compile()
        while len(self.history) < self.settings.train.epochs and not self._out_of_patience():
            self.history.append(self._run_epoch(len(self.history)))
            if self.settings.train.patience and self.kept() is self.history[-1]:
                self._best.clear()
                self._best = {side: table.on_host() for side, table in self.tables.items()}
            self.resident_bytes = resident_memory()
            yield self.history[-1]

    def _run_epoch(self, epoch: int) -> Record:
        """Apply the prior, train, evaluate and promote for one epoch, and return its record."""
        timer, exchange, before = self.timer, self.exchange, dict(self.timer.seconds)
        step = self._step(epoch)
        with timer("compile"):
            self.backend.compile(step)
        if epoch == 0 and self.evaluator.measures_objective:
            self.initial = {"epoch": 0, **self._evaluate()}

        first_pull = 0 if self.settings.warm_start else 1  # Random rows have nothing to fit.
        if self.priors and epoch % INTERVAL == first_pull:
            with timer("prior"):
                for side, prior in self.priors.items():
                    coming = range(epoch, epoch + INTERVAL)
                    rates = sum(self.schedule.of_side(side, n).factors for n in coming)
                    prior.pull(rates, self.settings.train.reg, step.key)
                exchange.reconcile()
        statistics = self._train(step)
        measured = self.loss.measure(statistics.totals["loss"], self.ratings)
        record: Record = {"epoch": epoch + 1, "lr": step.optimiser.lr}
        record[f"train_{self.loss.running}"] = measured
        record |= self._evaluate()
        self._stop_if_diverged(record)
        with timer("error"):
            for side, table in self.tables.items():
                if step.sample_every and table.precision.format == Format.INT8:
                    noise = rounding_noise(
                        side, self.rows[side], table, step.optimiser, self.kind.run_length
                    )
                    statistics.rounding[side] = exchange.all_reduce(noise)
            decision = self.policy.decide(epoch, statistics, self.ratings)
        with timer("promotion"):
            for side, groups in decision.promote.items():
                self.tables[side].promote(groups)
                exchange.promote(side, groups)

        spent = {phase: total - before.get(phase, 0) for phase, total in timer.seconds.items()}
        record |= {f"seconds/{phase}": seconds for phase, seconds in spent.items() if seconds}
        record["seconds/elapsed"] = timer.state_dict()["total"]
        return record | self.storage() | exchange.metrics(spent) | decision.metrics

    def _train(self, step: Step) -> Statistics:
        """Train each span of an epoch, with an exchange after it. Return the summed statistics."""
        exchange, parts = self.exchange, []
        for span in (Span(part, exchange.spans) for part in range(exchange.spans)):
            with self.timer("update"):
                statistics = self.backend.train(step, span)
            if exchange.workers > 1:
                with self.timer("exchange"):
                    exchange.after_span(step, span, statistics.steps)
            parts.append(Statistics(statistics.totals, statistics.gradients))
        return Statistics.of_all(parts, exchange.all_reduce)

    def _step(self, epoch: int) -> Step:
        sampled = self.policy.samples(epoch)
        return Step(
            optimiser=self.kind.optimiser(self.schedule, epoch),
            loss=self.loss,
            epoch=epoch,
            key=derive_seed(self.settings.seed, _EPOCH, epoch, self.exchange.rank),
            arithmetic=self.policy.arithmetic(epoch),
            sample_every=round(1 / self.settings.method.sample) if sampled else 0,
            counted=self.exchange.shared,
        )

    def _evaluate(self) -> Record:
        """Return the tables' metrics, and pass the objective, if measured, to the schedule."""
        with self.timer("evaluation"):
            metrics = self.evaluator.measure()
        if (objective := metrics.get("objective")) is not None:
            self.schedule.observe(objective)
        return metrics

    def _stop_if_diverged(self, record: Record) -> None:
        with self.timer("evaluation"):
            broken = self.exchange.all_reduce(
                np.array([not t.is_finite() for t in self.tables.values()], float)
            )
        runaway = self.loss.has_diverged(record[f"train_{self.loss.running}"], self.settings.train)
        finite = all(math.isfinite(value) for value in record.values() if value is not None)
        if broken.any() or not finite or runaway:
            raise DivergedError(
                f"Training diverged in epoch {record['epoch']}, so there is no model. "
                + (f"{self.loss.hint} Otherwise lower" if self.loss.hint else "Lower")
                + f" train.lr, which is {self.settings.train.lr:g}."
            )

    def storage(self) -> Record:
        """Return the whole model's factor bytes, and the shares of its rows in fp32 and int8."""
        rows, size = Counter[Format](), 0
        for side, table in self.tables.items():
            for count, tier in zip(self.budget.rows[side], table.tiers, strict=True):
                rows[table.precision.tiers[tier]] += count
                size += count * table.row_bytes(tier)
        shown = {Format.FP32, Format.INT8}.intersection(self.budget.formats)
        shares = {f"{x.name.lower()}_share": rows[x] / rows.total() for x in sorted(shown)}
        return shares | {"factor_bytes": size}

    def kept(self) -> Record:
        """Return the record of the kept epoch: the last, or with early stopping the best."""
        if not self.settings.train.patience:
            return self.history[-1]
        key = f"valid_{self.loss.metric}"
        return min(self.history, key=lambda record: self.loss.sign * (record[key] or 0))

    def _out_of_patience(self) -> bool:
        patience = self.settings.train.patience
        return bool(
            patience and self.history and len(self.history) - self.kept()["epoch"] >= patience
        )

    def result(self, orders: Arrays, folder: Path | None = None) -> dict[str, Snapshot]:
        """Gather each side's rows of the kept epoch on the first worker. All must call this.

        `orders` gives each side's global row numbers in the order wanted, and is empty on the other
        workers. Rows are gathered a piece at a time, and kept on disk in `folder` if they are many.
        """
        trim_memory()
        spool = spool_for(self.kept()["factor_bytes"], folder)
        for side, table in (self._best or self.tables).items():
            order, size = orders.get(side, np.zeros(0)), table.batch_rows
            for wanted in self.exchange.broadcast_each(
                order[part] for part in pieces(order, size=size)
            ):
                if rows := self.exchange.gather(side, table, wanted):
                    if table.normalised:  # Rounding has left the rows only close to unit length.
                        rows = rows._replace(factors=rows.factors.mapped(unit_length))
                    spool.append(pack_snapshot(side, rows))
        arrays = spool.finish()
        return {side: unpack_snapshot(side, arrays) for side in orders}

    def _all_tables(self) -> dict[str, Table]:
        """Return the current tables and any copies of the best epoch's, by checkpoint name."""
        return self.tables | {f"best.{side}": table for side, table in self._best.items()}

    def _restore(self, known: Iterable[Piece]) -> None:
        """Broadcast the first worker's pieces, and write the rows held here to their tables."""
        for name, rows, values in self.exchange.broadcast_each(known):
            table, (found, own) = self._all_tables()[name], self.rows[side_of(name)].find(rows)
            table.restore(values.take(found), own.to(table.device))

    def state_dict(self) -> tuple[dict[str, Any], dict[str, Table]]:
        """Return what a checkpoint saves: a dictionary of plain values, and the tables.

        The plain values do not depend on the number of workers.
        """
        state = {
            "history": self.history,
            "initial": self.initial,
            "schedule": self.schedule.state_dict(),
            "policy": self.policy.state_dict(),
            "tiers": {name: table.tiers for name, table in self._all_tables().items()},
            "prior": {side: prior.weights.tolist() for side, prior in self.priors.items()},
            "seconds": self.timer.state_dict(),
        }
        return state, self._all_tables()

    def load_state_dict(self, state: dict[str, Any], rows: Iterable[Piece]) -> None:
        """Resume from a checkpoint's state. Only the first worker is given the `rows`."""
        self.history, self.initial = state["history"], state["initial"]
        self.schedule.load_state_dict(state["schedule"])
        self.policy.load_state_dict(state["policy"])
        self.timer.carry_over(state["seconds"])
        for side, table in self.tables.items():
            self.budget.tiers[side] = list(state["tiers"][side])
            table.allocate(state["tiers"][side])
            if self.settings.train.patience:  # Version 1 has the best rows in fp32.
                widest = [len(table.pools) - 1] * len(table.ends)
                self._best[side] = table.on_host(state["tiers"].get(f"best.{side}", widest))
        self._restore(rows)
        for side, prior in self.priors.items():
            prior.weights.copy_(
                prior.weights.new_tensor(state["prior"][side]).view_as(prior.weights)
            )
