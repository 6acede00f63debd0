"""Runs the CPU kernels on a pool of threads."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch

from mf_triton.cpu.adaptive import QUANTISERS, Refitted
from mf_triton.cpu.arithmetic import Fp32
from mf_triton.cpu.evaluate import evaluate_kernel
from mf_triton.cpu.fixed_point import Fitted
from mf_triton.cpu.layout import LANES, count_steps, deal, lay_out
from mf_triton.cpu.loss_scaled import InBf16, InFp16
from mf_triton.cpu.rows import FP32, NARROW
from mf_triton.cpu.sgd import Rates, Scratch, Side, sgd_kernel
from mf_triton.precision.formats import Adaptive, Arithmetic, FixedPoint, Format, LossScaled
from mf_triton.precision.step import TOTALS, Pairs, Span, Step, Tally, Workload
from mf_triton.precision.tables import FactorTable

PAGE = 4096
# A user who meets each hand of items all at once ends up fitted to the last: on Jester that cost
# 0.03 RMSE. So an epoch passes over the blocks several times, taking a part of each.
PASSES = 4
SMALLEST_BLOCK = 40_000  # ratings; with fewer, waking a thread costs more than it saves

Turn = tuple[int, Any, Any, Any]  # a hand of items, its chunks, which are sampled, a noise key


class CpuBackend:
    """Trains on T x T blocks in rounds, so that no two threads ever share a row."""

    name = "cpu"

    def __init__(
        self,
        users: FactorTable,
        items: FactorTable,
        work: Workload,
        run_length: int,
        threads: int,
        seed: int,
    ) -> None:
        self.threads = max(1, min(threads, int((len(work.values) / SMALLEST_BLOCK) ** 0.5)))
        self._pool = ThreadPoolExecutor(self.threads, "mf-triton")
        user_hands = deal(work.user_counts.numpy(), self.threads)
        item_hands = deal(work.item_counts.numpy(), self.threads)
        self.users = _Addressed(users, user_hands, self.threads)
        self.items = _Addressed(items, item_hands, self.threads)
        self._layout = self._each(
            lambda t: lay_out(
                work, user_hands == t, item_hands, self.threads, run_length, [seed, t]
            )
        )
        self.details = {"threads": self.threads, "run_length": run_length}

    def compile(self, step: Step) -> None:
        self._sweep(step, Span(), [[(0, self._layout[0][1][0][:0], np.zeros(0, bool), 0)]])
        nothing = torch.zeros(0, dtype=torch.int32)
        self.evaluate(Pairs(nothing, nothing, nothing.float()))

    def train(self, step: Step, span: Span) -> Tally:
        return self._sweep(step, span, self._rounds(step, span))

    def count_steps(self, step: Step, span: Span) -> tuple[torch.Tensor, torch.Tensor]:
        users, items = (np.zeros(len(side.table), np.int32) for side in (self.users, self.items))
        for turns in self._rounds(step, span):
            for (runs, _), (_, chunks, _, _) in zip(self._layout, turns, strict=True):
                count_steps(runs, chunks, users, items)
        return torch.from_numpy(users), torch.from_numpy(items)

    def evaluate(self, pairs: Pairs) -> tuple[float, float]:
        table = self.users.table
        kernel = evaluate_kernel(table.width, int(table.precision.format))
        sides = [(side.addresses(), side.table.biases.numpy()) for side in (self.users, self.items)]
        bounds = np.float32(pairs.fallback), np.float32(pairs.low), np.float32(pairs.high)
        sums = np.zeros((self.threads, 2))

        def score(thread: int) -> None:
            part = Span(thread, self.threads).of(len(pairs.values))
            columns = tuple(x.numpy()[part] for x in (pairs.users, pairs.items, pairs.values))
            kernel(columns, bounds, *sides, _private(2, table.width), sums[thread])

        self._each(score)
        errors, norms = sums.sum(axis=0)
        return float(errors), float(norms)

    def _rounds(self, step: Step, span: Span) -> list[list[Turn]]:
        """For each round, what each thread does in it. The step's key decides everything."""
        threads, random = self.threads, np.random.default_rng(step.key)
        orders = [[random.permutation(block) for block in blocks] for _, blocks in self._layout]
        passes = math.ceil(PASSES / span.count) if threads > 1 else 1
        random, rounds = np.random.default_rng([step.key, span.index, 1]), []

        def turn(thread: int, hand: int, portion: Span) -> Turn:
            order = orders[thread][hand]
            part = portion.of(len(order))
            places = np.arange(part.start, part.stop)
            sampled = places % step.sample_every == 0 if step.sample_every else places < 0
            return hand, order[part], sampled, random.integers(2**32)

        for index in range(span.index * passes, (span.index + 1) * passes):
            portion = Span(index, span.count * passes)
            for shift in random.permutation(threads):
                rounds.append([turn(t, (t + shift) % threads, portion) for t in range(threads)])
        return rounds

    def _sweep(self, step: Step, span: Span, rounds: list[list[Turn]]) -> Tally:
        table = self.users.table
        in_use = len(table.narrow) or len(self.items.table.narrow)
        storage = (table.precision.format, table.precision.stochastic) if in_use else (FP32, False)
        kernel = sgd_kernel(table.width, *map(int, storage))
        lr, bias_lr, reg = map(np.float32, (step.lr, step.lr * step.biases, step.reg))
        users, items = self.users.views(), self.items.views()
        scratch = [_scratch(table.width) for _ in self._layout]
        arithmetic = [
            _kernel_arithmetic(step.arithmetic, runs.tiles[-1, 1], span) for runs, _ in self._layout
        ]

        def take_turn(turns: list[Turn], t: int) -> None:
            (hand, chunks, sampled, key), runs = turns[t], self._layout[t][0]
            rates = Rates(lr, bias_lr, reg, np.uint32(key))
            kernel(runs, chunks, sampled, users[t], items[hand], arithmetic[t], rates, scratch[t])

        for turns in rounds:
            self._each(partial(take_turn, turns), len(turns))
        totals = np.sum([memory.totals for memory in scratch], axis=0)
        return Tally(totals, self.users.collect(users), self.items.collect(items))

    def _each(self, task: Callable[..., Any], threads: int | None = None) -> list[Any]:
        """Run task(0) here and the others on the pool, and wait for them all."""
        others = [self._pool.submit(task, t) for t in range(1, threads or self.threads)]
        return [task(0), *(future.result() for future in others)]


class _Addressed:
    """A table with the CPU's index: the address of every row, renewed when the pools move."""

    def __init__(self, table: FactorTable, row_hands: Any, hands: int) -> None:
        self.table = table
        self._hands = [np.flatnonzero(row_hands == hand) for hand in range(hands)]
        self._groups = table.per_row(range(len(table.ends))).numpy()
        self._indexed: torch.Tensor | None = None

    def addresses(self) -> Any:
        table = self.table
        if self._indexed is not table.places:
            self._indexed = table.places
            places = table.places.numpy().astype(np.int64)
            narrow = table.narrow.data_ptr() + places * table.width * 2 + NARROW
            wide = table.wide.data_ptr() + ~places * table.width * 4
            self._addresses = np.where(places < 0, wide, narrow)
        return self._addresses

    def views(self) -> list[Side]:
        """A view for each hand of rows, with biases of its own so that no cache line is shared."""
        sides = []
        for rows in self._hands:
            biases = _private(len(self.table))
            biases[rows] = self.table.biases.numpy()[rows]
            sums = _private(len(self.table.ends), self.table.width + 1)
            sides.append(Side(self.addresses(), biases, self._groups, sums))
        return sides

    def collect(self, sides: list[Side]) -> Any:
        """Take the biases back, and return the groups' sums."""
        for rows, side in zip(self._hands, sides, strict=True):
            self.table.biases.numpy()[rows] = side.biases[rows]
        return np.sum([side.sums for side in sides], axis=0, dtype=np.float64)


def _private(*shape: int, dtype: Any = np.float32) -> Any:
    """Zeros on pages of their own, where no other core's prefetcher will reach."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 2 * PAGE, np.uint8)
    return memory[-memory.ctypes.data % PAGE :][:size].view(dtype).reshape(shape)


def _scratch(width: int) -> Scratch:
    held, totals = _private(LANES, dtype=np.int64), _private(TOTALS, dtype=np.float64)
    return Scratch(held, _private(LANES), _private(LANES), _private(LANES, width), totals)


def _kernel_arithmetic(arithmetic: Arithmetic, ratings: int, span: Span) -> Any:
    """The named tuple that selects an arithmetic in the kernel, for a thread with `ratings`."""
    match arithmetic:
        case LossScaled(format, scale):
            return (InFp16 if format == Format.FP16 else InBf16)(np.float32(scale))
        case FixedPoint(bits, stochastic):
            return Fitted(np.float32(2 ** (bits - 1)), stochastic)
        case Adaptive(stochastic, tolerance, momentum, patience, eager_share):
            eager = _private(1, dtype=np.int64)
            eager[0] = ratings * (eager_share - span.index / span.count)
            constants = map(np.float32, (tolerance, momentum, patience))
            return Refitted(_private(*QUANTISERS), eager, stochastic, *constants)
    return Fp32()
