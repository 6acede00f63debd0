"""Runs the CPU kernels on a pool of threads."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from mf_triton.cpu.adaptive import QUANTISERS, Refitted
from mf_triton.cpu.arithmetic import Fp32
from mf_triton.cpu.evaluate import evaluate_kernel
from mf_triton.cpu.fixed_point import Fitted
from mf_triton.cpu.index import PAGE, Index
from mf_triton.cpu.layout import LANES, Runs, count_items, count_users, deal, lay_out
from mf_triton.cpu.lazy import LARGEST_DECAY, lazy
from mf_triton.cpu.loss_scaled import InBf16, InFp16
from mf_triton.cpu.rows import FP32
from mf_triton.cpu.sgd import Job, sgd_kernel
from mf_triton.cpu.turns import Queue, Turn, plan
from mf_triton.precision.formats import Adaptive, FixedPoint, Format, LossScaled
from mf_triton.precision.step import TOTALS, Pairs, Span, Step, Tally, Workload
from mf_triton.precision.tables import FactorTable

RATINGS_TO_A_HAND = 40  # of an average user; with fewer, too many runs are cut short
SMALLEST_BLOCK = 40_000  # ratings; with fewer, waking a thread costs more than it saves


class CpuBackend:
    """Trains blocks of ratings on several threads, no two of which ever share a row."""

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
        hands = _hands(work, self.threads)
        self.users = Index(users, deal(work.user_counts.numpy(), hands))
        self.items = Index(items, deal(work.item_counts.numpy(), hands))
        layout = self._pool.map(
            lambda hand: lay_out(work, self.users, self.items, hand, hands, run_length, seed),
            range(hands),
        )
        self._runs, self._blocks = map(list, zip(*layout, strict=True))
        self._run_length = run_length
        self.details = {"threads": self.threads, "run_length": run_length}

    def compile(self, step: Step) -> None:
        job, nothing = self._job(step, Span(), self._runs[0]), np.zeros(0, np.int32)
        self._sgd_kernel()(job, self._blocks[0][0][:0], nothing.astype(bool))
        columns, bounds = (nothing, nothing, nothing.astype(np.float32)), (np.float32(0),) * 3
        self._evaluate_kernel()(columns, bounds, job.users, job.items, np.zeros(2))

    def train(self, step: Step, span: Span) -> Tally:
        self.users.load()
        self.items.load()
        kernel, jobs = self._sgd_kernel(), [self._job(step, span, runs) for runs in self._runs]

        def train(turn: Turn) -> None:
            kernel(jobs[turn.users]._replace(key=np.uint32(turn.key)), turn.chunks, turn.sampled)

        queue = Queue(plan(self._blocks, step, span), train)
        self._each(lambda _: queue.work())
        self.users.store()
        self.items.store()
        sums = zip(*((job.totals, job.user_sums, job.item_sums) for job in jobs), strict=True)
        return Tally(*(np.array(parts, np.float64).sum(axis=0) for parts in sums))

    def count_steps(self, side: str, step: Step, span: Span) -> torch.Tensor:
        index, count = (self.items, count_items) if side == "item" else (self.users, count_users)
        steps = np.zeros(len(index.records), np.int32)
        for turn in plan(self._blocks, step, span):
            count(self._runs[turn.users], turn.chunks, steps)
        return torch.from_numpy(steps[index.slots])

    def evaluate(self, pairs: Pairs) -> tuple[float, float]:
        kernel, sides = self._evaluate_kernel(), (self.users.by_row(), self.items.by_row())
        bounds = np.float32(pairs.fallback), np.float32(pairs.low), np.float32(pairs.high)
        sums = np.zeros((self.threads, 2))

        def score(thread: int) -> None:
            part = Span(thread, self.threads).of(len(pairs.values))
            columns = tuple(x.numpy()[part] for x in (pairs.users, pairs.items, pairs.values))
            kernel(columns, bounds, *sides, sums[thread])

        self._each(score)
        errors, norms = sums.sum(axis=0)
        return float(errors), float(norms)

    def _sgd_kernel(self) -> Any:
        table = self.users.table
        in_use = len(table.narrow) or len(self.items.table.narrow)
        storage = (table.precision.format, table.precision.stochastic) if in_use else (FP32, False)
        return sgd_kernel(table.width, *map(int, storage))

    def _evaluate_kernel(self) -> Any:
        return evaluate_kernel(self.users.table.width, int(self.users.table.precision.format))

    def _job(self, step: Step, span: Span, runs: Runs) -> Job:
        width = self.users.table.width
        return Job(
            runs=runs,
            users=self.users.records,
            items=self.items.records,
            user_sums=_private(len(self.users.table.ends), width + 1),
            item_sums=_private(len(self.items.table.ends), width + 1),
            totals=_private(TOTALS, dtype=np.float64),
            spare=_private(LANES, width),
            arithmetic=_kernel_arithmetic(step, span, runs.tiles[-1, 1], self._run_length),
            lr=np.float32(step.lr),
            bias_lr=np.float32(step.lr * step.biases),
            reg=np.float32(step.reg),
            key=np.uint32(0),
        )

    def _each(self, task: Callable[[int], None]) -> None:
        """Run task(0) here and the others on the pool, and wait for them all."""

        def run(thread: int, keep_alive: CpuBackend) -> None:
            task(thread)  # It has rows by address alone, and after Ctrl-C may outlast its caller.

        others = [self._pool.submit(run, thread, self) for thread in range(1, self.threads)]
        task(0)
        for future in others:
            future.result()


def _hands(work: Workload, threads: int) -> int:
    """With a spare hand, a free thread finds a free block. More keep a block's items in cache."""
    affordable = len(work.values) // max(len(work.user_rows), 1) // RATINGS_TO_A_HAND
    return 1 if threads == 1 else int(np.clip(affordable, threads + 1, 2 * threads))


def _private(*shape: int, dtype: Any = np.float32) -> Any:
    """Zeros on pages of their own, where no other core's prefetcher will reach."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 2 * PAGE, np.uint8)
    return memory[-memory.ctypes.data % PAGE :][:size].view(dtype).reshape(shape)


def _kernel_arithmetic(step: Step, span: Span, ratings: int, run_length: int) -> Any:
    """The named tuple that selects an arithmetic in the kernel, for a hand with `ratings`."""
    match step.arithmetic:
        case LossScaled(format, scale):
            return (InFp16 if format == Format.FP16 else InBf16)(np.float32(scale))
        case FixedPoint(bits, stochastic):
            return Fitted(np.float32(2 ** (bits - 1)), stochastic)
        case Adaptive(stochastic, tolerance, momentum, patience, eager_share):
            eager = _private(1, dtype=np.int64)
            eager[0] = ratings * (eager_share - span.index / span.count)
            constants = map(np.float32, (tolerance, momentum, patience))
            return Refitted(_private(*QUANTISERS), eager, stochastic, *constants)
    return lazy(step.lr, step.reg, run_length) if step.lr * step.reg <= LARGEST_DECAY else Fp32()
