"""The CPU back end for the ranking losses, which runs the kernel on a pool of threads."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from mf_triton.model.formats import SIDES
from mf_triton.model.losses import RankingLoss
from mf_triton.ops.contract import TOTALS, Shard, Span, Statistics, Step
from mf_triton.ops.cpu.aliases import Floats, Ints
from mf_triton.ops.cpu.index import addresses_of, storage_of_tables
from mf_triton.ops.cpu.layout import assign
from mf_triton.ops.cpu.matrices import MARGIN, ROWS, WIDEST
from mf_triton.ops.cpu.ranking import RECORD, Scratch, Side, Work, ranking_kernel
from mf_triton.ops.cpu.ranking_layout import PAIR, draw_negatives, shuffle_into_blocks
from mf_triton.ops.cpu.schedule import Scheduler, Task, plan
from mf_triton.ops.cpu.threads import Threaded, private
from mf_triton.ops.optimisers import SQUARES
from mf_triton.ops.tables import Table
from mf_triton.pieces import read_only

SMALLEST_BLOCK = 4000  # pairs; with fewer, waking a thread costs more than it saves
FEWEST_ITEMS = 32  # in a partition; with fewer, its negatives would say little about other items
# Tiles in an epoch; then two sizes, in pairs.
FEWEST_TILES, SMALLEST_TILE, USUAL_TILE = 256, 16, 256


def tile_pairs(pairs: int, negatives: int) -> int:
    """Return the number of pairs in a tile.

    It should be large enough that reading and updating the negatives is a small part of the work.
    """
    return int(np.clip(pairs // FEWEST_TILES, SMALLEST_TILE, max(USUAL_TILE, negatives // 2)))


class Epoch(NamedTuple):
    """The shuffled layout of one epoch, which its key determines."""

    key: int
    blocks: list[
        list[Ints]
    ]  # for each partition of users, and of items: (tiles, 2) ranges of pairs
    candidates: list[tuple[Ints, Floats]]  # each partition's item rows and cumulative chances


class CpuRankingBackend(Threaded):
    """Trains blocks of pairs on several threads, no two of which ever share a row."""

    name = "cpu"

    def __init__(self, tables: dict[str, Table], shard: Shard, threads: int) -> None:
        assert isinstance(shard.loss, RankingLoss) and shard.chances is not None
        split, (users, items) = shard.ratings, shard.rows.values()
        by_pairs = int((len(split.values) / shard.sections / SMALLEST_BLOCK) ** 0.5)
        super().__init__(max(1, min(threads, by_pairs, len(items.counts) // FEWEST_ITEMS - 1)))
        self._partitions = self.threads + (self.threads > 1)  # so that a free thread finds a block
        self._tables, self._loss, self._chances = tables, shard.loss, shard.chances.numpy()
        self._records = {side: np.zeros(len(table), RECORD) for side, table in tables.items()}
        for side, table in tables.items():
            self._records[side]["group"] = table.per_row(range(len(table.ends))).numpy()
        self._item_counts = items.counts.numpy()

        self._homes = assign(users.counts.numpy(), self._partitions)
        self._tile = tile_pairs(len(split.values), shard.loss.negatives)
        self._scratches = [self._scratch() for _ in range(self._partitions)]
        self._pairs = [np.zeros(0, PAIR)] * self._partitions
        self._epoch: Epoch | None = None
        self.details = {"threads": self.threads, "tile": self._tile}
        self.use(shard.section(0))

    def use(self, section: Shard) -> None:
        """Set the layout to the section's `Source`, and the user codes of each partition.

        The pairs themselves are shuffled into blocks in each epoch, by `_lay_out`.
        """
        split, rows = section.ratings, [x.of_code.numpy() for x in section.rows.values()]
        weights = read_only(self._loss.as_trained(split.values))
        users = [np.flatnonzero(self._homes[rows[0]] == n) for n in range(self._partitions)]
        self.layout: Any = (split.offsets, split.items, weights, *rows), users

    def compile(self, step: Step) -> None:
        none, state = np.zeros((0, self._loss.negatives), np.int32), np.zeros(1, np.uint64)
        nobody, homes = np.zeros(0, np.int64), np.zeros(0, np.uint16)
        shuffle_into_blocks(self.layout[0], nobody, homes, 1, self._pairs[0], state)
        draw_negatives(none.ravel(), self._chances, none.ravel(), state)
        work = self._works(step)[0]
        self._kernel()(work, self._pairs[0], np.zeros((0, 2), int), none, np.zeros(0, bool))

    def train(self, step: Step, span: Span) -> Statistics:
        epoch, works, kernel = self._lay_out(step.key), self._works(step), self._kernel()
        losses = np.zeros(self._partitions)

        def train(task: Task) -> None:
            negatives = np.empty((len(task.chunks), self._loss.negatives), np.int32)
            state = np.array([task.key], np.uint64)
            draw_negatives(*epoch.candidates[task.items], negatives.ravel(), state)
            work, pairs = (
                works[task.users]._replace(key=np.uint32(task.key)),
                self._pairs[task.users],
            )
            losses[task.users] += kernel(work, pairs, task.chunks, negatives, task.sampled)[0]

        scheduler = Scheduler(plan(epoch.blocks, step, span), train)
        self._on_each_thread(lambda _: scheduler.work())
        for side, table in self._tables.items():
            table.columns[SQUARES].numpy()[:] = self._records[side]["squares"]
        sums = zip(*((work.users.sums, work.items.sums) for work in works), strict=True)
        return Statistics(
            dict.fromkeys(TOTALS, 0.0) | {"loss": float(losses.sum())},
            {
                side: np.sum(parts, axis=0, dtype=float)
                for side, parts in zip(SIDES, sums, strict=True)
            },
            {side: torch.tensor(self._records[side]["steps"].copy()) for side in step.counted},
        )

    def _kernel(self) -> Callable[..., tuple[float, int]]:
        return ranking_kernel(*storage_of_tables(self._tables.values()))

    def _lay_out(self, key: int) -> Epoch:
        """Partition the items and shuffle the pairs into tiles, unless already done for `key`."""
        if self._epoch and self._epoch.key == key:
            return self._epoch
        random, count = np.random.default_rng([key, 2]), self._partitions
        order, homes = (
            random.permutation(len(self._chances)),
            np.empty(len(self._chances), np.uint16),
        )
        homes[order] = assign(self._item_counts[order], count)
        states = random.integers(2**64, size=(count, 1), dtype=np.uint64)

        def tiles_of(n: int) -> list[Ints]:
            source, users = self.layout[0], self.layout[1][n]
            if len(self._pairs[n]) < (size := (source[0][users + 1] - source[0][users]).sum()):
                self._pairs[n] = np.zeros(size, PAIR)
            pairs = self._pairs[n]
            starts = shuffle_into_blocks(source, users, homes, count, pairs, states[n])
            cuts = (np.append(np.arange(a, b, self._tile), b) for a, b in pairwise(starts))
            return [np.stack([x[:-1], x[1:]], axis=1) for x in cuts]

        rows = (order[homes[order] == n].astype(np.int32) for n in range(count))
        candidates = [(own, self._chances[own].cumsum()) for own in rows]
        self._epoch = Epoch(key, list(self._pool.map(tiles_of, range(count))), candidates)
        return self._epoch

    def _works(self, step: Step) -> list[Work]:
        """Refresh the records, and return the kernel's arguments for each partition of users.

        The partitions share the records. Each has its own gradient sums and scratch matrices.
        """
        for side, table in self._tables.items():
            records = self._records[side]
            records["address"], records["steps"] = addresses_of(table, slice(None)), 0
            records["squares"] = table.columns[SQUARES].numpy()
        shapes = [(len(table.ends), table.width + 1) for table in self._tables.values()]
        return [
            Work(
                users=Side(self._records["user"], private(*shapes[0])),
                items=Side(self._records["item"], private(*shapes[1])),
                scratch=scratch,
                softmax=self._loss.name == "softmax",
                temperature=np.float32(self._loss.temperature),
                lr=np.float32(step.optimiser.lr),
                key=np.uint32(0),
            )
            for scratch in self._scratches
        ]

    def _scratch(self) -> Scratch:
        """Allocate the scratch matrices for one partition of users.

        They are padded, because `multiply` writes whole multiples of ROWS rows and whole vectors.
        """
        size, count, width = self._tile + ROWS, self._loss.negatives, self._tables["user"].width
        columns = -(-width // WIDEST) * WIDEST + MARGIN
        return Scratch(
            u=private(size, columns),
            i=private(size, columns),
            j=private(count, columns),
            j_across=private(width, count + MARGIN),
            p=private(size, count + MARGIN),
            pulls=private(size),
            g_u=private(size, columns),
            g_j=private(count, columns),
        )
