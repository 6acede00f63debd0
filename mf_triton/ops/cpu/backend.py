"""The CPU back end for the squared loss, which runs the kernels on a pool of threads."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import torch

from mf_triton.model.formats import SIDES, Format
from mf_triton.ops.arithmetics import Adaptive, FixedPoint, LossScaled, Plain
from mf_triton.ops.contract import TOTALS, Pairs, Shard, Span, Statistics, Step
from mf_triton.ops.cpu.adaptive import QUANTISERS, Refitted
from mf_triton.ops.cpu.aliases import Floats, Kind
from mf_triton.ops.cpu.evaluate import evaluate_kernel
from mf_triton.ops.cpu.fixed_point import Fitted
from mf_triton.ops.cpu.index import Index, storage_of_tables
from mf_triton.ops.cpu.layout import Layout, assign, count_items, count_users, lay_out, users_of
from mf_triton.ops.cpu.lazy import LARGEST_DECAY, lazy
from mf_triton.ops.cpu.loss_scaled import InBf16, InFp16
from mf_triton.ops.cpu.pipeline import SPARE_ROWS, Work, sgd_kernel
from mf_triton.ops.cpu.schedule import Scheduler, Task, plan
from mf_triton.ops.cpu.sgd import Rates
from mf_triton.ops.cpu.threads import Threaded, private
from mf_triton.ops.optimisers import Sgd
from mf_triton.ops.tables import Table

# The fewest ratings that an average user should have in each partition of items. With fewer, too
# many runs are cut short.
RATINGS_TO_A_PARTITION = 40
SMALLEST_BLOCK = 40_000  # ratings; with fewer, waking a thread costs more than it saves
SCORED_TILES = 2**12  # tiles evaluated in one call of the kernel
COUNTERS = {"user": count_users, "item": count_items}


class CpuBackend(Threaded):
    """Trains blocks of ratings on several threads, no two of which ever share a row."""

    name = "cpu"

    def __init__(
        self, tables: dict[str, Table], shard: Shard, run_length: int, threads: int, seed: int
    ) -> None:
        ratings = len(shard.ratings.values)
        by_ratings = int((ratings / shard.sections / SMALLEST_BLOCK) ** 0.5)
        super().__init__(max(1, min(threads, by_ratings)))
        self._width, self._precision = tables["user"].width, tables["user"].precision
        partitions = _partitions(ratings // max(len(tables["user"]), 1), self.threads)
        self._sides = {
            side: Index(table, assign(shard.rows[side].counts.numpy(), partitions))
            for side, table in tables.items()
        }
        self._partitions, self._seeds = partitions, count(seed)
        self.details = {"threads": self.threads, "run_length": run_length}
        self.use(shard.section(0))

    def use(self, section: Shard) -> None:
        """Lay out a section as two lists, each indexed by the partition of users.

        The first has each partition's `Layout`, and the second the chunks of each of its blocks.
        """
        (users, items), partitions = self._sides.values(), self._partitions
        length, seed = self.details["run_length"], next(self._seeds)

        def build() -> tuple[list[Any], ...]:
            laid_out = self._pool.map(
                lambda n: lay_out(section, users, items, n, partitions, length, seed),
                range(partitions),
            )
            return tuple(map(list, zip(*laid_out, strict=True)))

        self.layout: Any = None
        self.layout = section.laid_out((self.name, partitions, length, seed), build)

    def compile(self, step: Step) -> None:
        layouts, blocks = self.layout
        work, no_chunks = self._work(step, Span(), layouts[0]), blocks[0][0][:0]
        self._sgd_kernel()(work, no_chunks, np.zeros(0, bool))
        rows, values = np.zeros(0, np.int32), np.zeros(2, np.float32)
        for side in step.counted:
            COUNTERS[side](work.layout, no_chunks, rows)
        pairs = rows.view(np.uint32), rows.view(np.uint32), values[:0], *values
        self._evaluate_kernel()(pairs, work.users, work.items, np.zeros(2))

    def train(self, step: Step, span: Span) -> Statistics:
        sides, kernel, (layouts, blocks) = self._sides, self._sgd_kernel(), self.layout
        for index in sides.values():
            index.load()
        works = [self._work(step, span, layout) for layout in layouts]
        steps = {side: np.zeros(len(sides[side].records), np.int32) for side in step.counted}

        def train(task: Task) -> None:
            kernel(works[task.users]._replace(key=np.uint32(task.key)), task.chunks, task.sampled)
            for side, counts in steps.items():
                COUNTERS[side](layouts[task.users], task.chunks, counts)

        scheduler = Scheduler(plan(blocks, step, span), train)
        self._on_each_thread(lambda _: scheduler.work())
        for index in sides.values():
            index.store()
        sums = zip(*((work.totals, work.user_sums, work.item_sums) for work in works), strict=True)
        totals, *gradients = (np.array(parts, np.float64).sum(axis=0) for parts in sums)
        return Statistics(
            dict(zip(TOTALS, totals.tolist(), strict=True)),
            dict(zip(SIDES, gradients, strict=True)),
            {side: torch.from_numpy(counts[sides[side].slots]) for side, counts in steps.items()},
        )

    def evaluate(self, pairs: Pairs) -> tuple[float, float]:
        kernel, sums = self._evaluate_kernel(), np.zeros((self.threads, 2))
        records = [index.by_row() for index in self._sides.values()]

        def score(thread: int) -> None:
            part = Span(thread, self.threads).of(len(pairs.ratings))
            users, items, ratings = (column.numpy()[part] for column in pairs[:3])
            # Unsigned indices spare Numba its test for negative ones.
            rows = users.view(np.uint32), items.view(np.uint32)
            own = *rows, ratings, *map(np.float32, pairs[3:])
            kernel(own, *records, sums[thread])

        self._on_each_thread(score)
        errors, norms = sums.sum(axis=0).tolist()
        return errors, norms

    def evaluate_training(self) -> tuple[float, float]:
        kernel, records = self._evaluate_kernel(), [x.load() for x in self._sides.values()]

        def score(layout: Layout) -> Floats:
            total, sums = np.zeros(2), np.zeros(2)
            for first in range(0, len(layout.tiles) - 1, SCORED_TILES):
                tiles = layout.tiles[first : first + SCORED_TILES + 1]
                items, values = (x[tiles[0, 1] : tiles[-1, 1]] for x in layout[2:])
                bounds = np.float32(-np.inf), np.float32(np.inf)
                kernel((users_of(tiles, layout.users), items, values, *bounds), *records, sums)
                total += sums
            return total

        errors, norms = sum(self._pool.map(score, self.layout[0]), np.zeros(2)).tolist()
        return errors, norms

    def _sgd_kernel(self) -> Callable[..., int]:
        return sgd_kernel(*storage_of_tables([index.table for index in self._sides.values()]))

    def _evaluate_kernel(self) -> Callable[..., int]:
        return evaluate_kernel(self._width, int(self._precision.format))

    def _work(self, step: Step, span: Span, layout: Layout) -> Work:
        """Build the kernel's arguments for one partition of users, with its sums at zero."""
        users, items = self._sides.values()
        assert isinstance(step.optimiser, Sgd)
        return Work(
            layout=layout,
            users=users.records,
            items=items.records,
            user_sums=private(len(users.table.ends), self._width + 1),
            item_sums=private(len(items.table.ends), self._width + 1),
            totals=private(len(TOTALS), dtype=np.float64),
            spare=private(SPARE_ROWS, self._width),
            arithmetic=self._arithmetic(step, span, ratings=layout.tiles[-1, 1]),
            lr=Rates(*np.array([*map(step.optimiser.factor_lr, SIDES)], np.float32)),
            bias_lr=Rates(*np.array([*map(step.optimiser.bias_lr, SIDES)], np.float32)),
            reg=np.float32(step.optimiser.reg),
            key=np.uint32(0),
        )

    def _arithmetic(self, step: Step, span: Span, ratings: int) -> Kind:
        """Return the step's arithmetic as the named tuple that selects the kernel's code.

        `ratings` is the number of ratings in the partition of users that it will train.
        """
        assert isinstance(step.optimiser, Sgd)
        precision, reg = self._precision, step.optimiser.reg
        match step.arithmetic:
            case LossScaled(scale):
                return (InFp16 if precision.format == Format.FP16 else InBf16)(np.float32(scale))
            case FixedPoint(limit):
                return Fitted(np.float32(limit), precision.stochastic)
            case Adaptive(tolerance, momentum, patience, eager_share):
                eager = private(1, dtype=np.int64)
                eager[0] = ratings * (eager_share - span.part / span.parts)
                constants = map(np.float32, (tolerance, momentum, patience))
                return Refitted(private(*QUANTISERS), eager, precision.stochastic, *constants)
        user_lr, item_lr = map(step.optimiser.factor_lr, SIDES)
        if user_lr * reg > LARGEST_DECAY:
            return Plain()
        return lazy(user_lr, item_lr, reg, self.details["run_length"])


def _partitions(ratings_to_a_user: int, threads: int) -> int:
    """Return how many partitions to cut each side into.

    One more than the number of threads lets a free thread find a free block. Up to twice the number
    of threads are used if users have enough ratings, which keeps a block's items in cache.
    """
    affordable = ratings_to_a_user // RATINGS_TO_A_PARTITION
    return 1 if threads == 1 else int(np.clip(affordable, threads + 1, 2 * threads))
