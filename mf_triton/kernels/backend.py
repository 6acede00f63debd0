"""Launches the Triton kernels."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton

from mf_triton.kernels import variant
from mf_triton.kernels.device import VECTOR_ATOMICS_ARCH, WARP, active_gpu
from mf_triton.kernels.evaluate import Scored, evaluate_kernel
from mf_triton.kernels.index_cache import group_table
from mf_triton.kernels.launch import plan_launch
from mf_triton.kernels.layout import Order, choose_run_length, lay_out
from mf_triton.kernels.rows import BIAS_STRIDE, STRIPES, SUMS_MARGIN, Side
from mf_triton.kernels.sgd import Constants, sgd_kernel
from mf_triton.kernels.variant import INTERPRETED, Variant
from mf_triton.machine import usable_cores
from mf_triton.precision.damping import pace
from mf_triton.precision.formats import Adaptive, Arithmetic, FixedPoint, Format, LossScaled
from mf_triton.precision.step import TOTALS, Pairs, Span, Step, Tally, Workload
from mf_triton.precision.tables import FactorTable

EVALUATION_WARPS = 2**13  # at most: about as many as the largest GPUs hold
FEWEST_SLOTS = 128  # so that the usual group counts share one compiled kernel
MOST_REGISTERS, REGISTER_FILE = 255, 2**16  # that a thread may have, and a program


class TritonBackend:
    """Trains thousands of runs at once, and adds their damped changes atomically.

    With `promotes`, the kernels for after a promotion are compiled together with the first.
    """

    name = "triton"

    def __init__(
        self,
        users: FactorTable,
        items: FactorTable,
        work: Workload,
        run_length: int,
        seed: int,
        *,
        overwrite: bool = False,
        lookup: str = "cache",
        promotes: bool = False,
        lanes: int | None = None,
        warps: int | None = None,
    ) -> None:
        self.users, self.items, self.device = users, items, users.device
        self._lookup, self._promotes, self._rms = variant.LOOKUPS[lookup], promotes, work.rms
        run_length, ratings = choose_run_length(work.user_counts, run_length), len(work.values)
        gpu = None if INTERPRETED else active_gpu()
        self._launch = launch = plan_launch(gpu, users.width, ratings, run_length, lanes, warps)
        self._runs = lay_out(work, launch.tiles, run_length, launch.tile_lanes, seed)
        groups = max(len(users.ends), len(items.ends))
        self._base = Variant(
            width=users.width,
            columns=launch.columns,
            lanes=launch.tile_lanes,
            steps=launch.steps,
            slots=max(FEWEST_SLOTS, triton.next_power_of_2(groups)),
            overwrite=overwrite,
            vector_atomics=gpu is None or gpu.arch >= VECTOR_ATOMICS_ARCH or overwrite,
        )
        self._scoring = Variant(
            users.width,
            launch.columns,
            launch.tile_lanes,
            pools=variant.DIRECT.value,
            bf16=users.precision.format == Format.BF16,
        )
        self._sides = [
            _Side(table, counts / max(ratings, 1), self._base.slots)
            for table, counts in ((users, work.user_counts), (items, work.item_counts))
        ]
        # One buffer, cleared in one go: the totals, then a counter of chunks for each launch.
        self._scratch = torch.zeros(TOTALS + 4, dtype=torch.float64, device=self.device)
        self._totals, *counters = self._scratch.split([TOTALS, 2, 2])
        self._taken = [counter.view(torch.int32) for counter in counters]
        self._programs: dict[Variant, int] = {}  # of each kernel that is compiled
        self.details = {"lanes": 0, "warps": launch.warps, "run_length": run_length}

    def compile(self, step: Step) -> None:
        now = self._pools()
        pools = {now}
        if self._promotes and now != variant.WIDE.value:
            grouped = len(self.users.ends) > 1 or len(self.items.ends) > 1
            pools.add(self._lookup if grouped else variant.WIDE.value)
        wanted = {
            self._variant(step.arithmetic, each, statistics)
            for each in pools
            for statistics in (False, bool(step.sample_every) or self._promotes)
        }
        if missing := wanted - self._programs.keys():
            self._compile(list(missing), step)
        programs = self._programs[self._variant(step.arithmetic, now, statistics=False)]
        self.details["lanes"] = programs * self._base.lanes

    def train(self, step: Step, span: Span) -> Tally:
        self.compile(step)
        part, pools = span.of(len(self._runs.users)), self._pools()
        # The order is random, so its first nth is as fair a sample as every nth chunk.
        sampled = triton.cdiv(part.stop - part.start, step.sample_every) if step.sample_every else 0
        middle = part.start + sampled
        self._scratch.zero_()
        for side in self._sides:
            side.load()
        for statistics, first, end in ((True, part.start, middle), (False, middle, part.stop)):
            if first < end:
                chosen = self._variant(step.arithmetic, pools, statistics)
                grid = (min(self._programs[chosen], end - first),)
                sgd_kernel[grid](
                    *self._arguments(step, first, end, chosen), **self._options(chosen)
                )
        for side in self._sides:
            side.store()
        sums = (side.take_sums(bool(sampled)) for side in self._sides)
        return Tally(np.array(self._totals.tolist()), *sums)

    def count_steps(self, side: str, step: Step, span: Span) -> torch.Tensor:
        count = len(self._runs.users)
        chunks = Order.draw(count, step.key).of(span.of(count), self.device)
        items = self._runs.items[chunks]
        rows = items if side == "item" else self._runs.users[chunks][:, :, None].expand_as(items)
        table = self.items if side == "item" else self.users
        return rows[items >= 0].bincount(minlength=len(table))

    def evaluate(self, pairs: Pairs) -> tuple[float, float]:
        sums = torch.zeros(2, dtype=torch.float64, device=self.device)
        tiles = triton.cdiv(len(pairs.values), self._base.lanes)
        grid = (max(1, min(tiles, EVALUATION_WARPS // self._launch.warps)),)
        evaluate_kernel[grid](*self._scored(pairs, sums), **self._options(self._scoring))
        errors, norms = sums.tolist()
        return errors, norms

    def _compile(self, variants: list[Variant], step: Step) -> None:
        """Compile these kernels and the evaluation's side by side, and size their grids."""
        nothing = torch.zeros(0, dtype=torch.int32, device=self.device)
        no_pairs = Pairs(nothing, nothing, nothing.float())
        scored = self._scored(no_pairs, self._totals)

        def build(chosen: Variant) -> Any:
            arguments = self._arguments(step, 0, 0, chosen)
            return sgd_kernel.warmup(*arguments, grid=(1,), **self._options(chosen))

        with ThreadPoolExecutor(usable_cores()) as pool, triton.AsyncCompileMode(pool):
            for chosen in variants:
                build(chosen)
            evaluate_kernel.warmup(*scored, grid=(1,), **self._options(self._scoring))
        self._programs |= {chosen: self._launch.programs(build(chosen)) for chosen in variants}
        self.evaluate(no_pairs)  # which loads its kernel

    def _options(self, chosen: Variant) -> dict[str, Any]:
        warps = self._launch.warps
        # Left to choose, the assembler spills from the larger kernels to fit in more warps.
        adaptive = chosen.arithmetic == variant.ADAPTIVE.value
        large = chosen.statistics or adaptive or not chosen.vector_atomics
        registers = min(MOST_REGISTERS, REGISTER_FILE // (WARP * warps)) if large else None
        return {"num_warps": warps, "maxnreg": registers, "enable_fp_fusion": True}

    def _arguments(self, step: Step, first: int, end: int, chosen: Variant) -> tuple[Any, ...]:
        chunks, tiles, run_length, _ = self._runs.items.shape
        eager_share = step.arithmetic.eager_share if isinstance(step.arithmetic, Adaptive) else 0
        return (
            self._runs,
            tiles,
            run_length,
            *Order.draw(chunks, step.key),
            first,
            end,
            int(chunks * eager_share),
            self._taken[chosen.statistics],
            step.key,
            *(side.current() for side in self._sides),
            self._totals,
            *map(float, (step.lr, step.lr * step.biases, step.reg, pace(step.lr, self._rms))),
            Constants(*map(float, _constants(step.arithmetic))),
            chosen,
        )

    def _scored(self, pairs: Pairs, sums: torch.Tensor) -> tuple[Any, ...]:
        """The evaluation kernel's arguments."""
        sides = (
            Scored(table.narrow, table.wide, table.places, table.biases, rows)
            for table, rows in ((self.users, pairs.users), (self.items, pairs.items))
        )
        bounds = map(float, (pairs.fallback, pairs.low, pairs.high))
        return (*sides, pairs.values, len(pairs.values), *bounds, sums, self._scoring)

    def _pools(self) -> int:
        """How the kernel finds rows in the tables as they are now."""
        tables = self.users, self.items
        if not any(table.narrow.shape[0] for table in tables):
            return variant.WIDE.value
        mixed = any(table.wide.shape[0] for table in tables)
        always = self._lookup == variant.SEARCHED.value  # as published, for comparison
        return self._lookup if mixed or always else variant.NARROW.value

    def _variant(self, arithmetic: Arithmetic, pools: int, statistics: bool) -> Variant:
        chosen = replace(self._base, pools=pools, statistics=statistics)
        if pools != variant.WIDE.value:
            precision = self.users.precision
            bf16 = precision.format == Format.BF16
            chosen = replace(chosen, bf16=bf16, stochastic=precision.stochastic)
        match arithmetic:
            case LossScaled(format=format):
                kind = variant.LOSS_SCALED.value
                return replace(chosen, arithmetic=kind, bf16=format == Format.BF16)
            case FixedPoint(stochastic=stochastic):
                return replace(chosen, arithmetic=variant.FIXED_POINT.value, stochastic=stochastic)
            case Adaptive(stochastic=stochastic):
                return replace(chosen, arithmetic=variant.ADAPTIVE.value, stochastic=stochastic)
        return chosen


def _constants(arithmetic: Arithmetic) -> Constants:
    match arithmetic:
        case LossScaled(scale=scale):
            return Constants(loss_scale=scale)
        case FixedPoint(bits=bits):
            return Constants(limit=2 ** (bits - 1))
        case Adaptive(tolerance=tolerance, momentum=momentum, patience=patience):
            return Constants(tolerance=tolerance, momentum=momentum, patience=patience)
    return Constants()


class _Side:
    """Keeps the kernel's view of a table in step with the table."""

    def __init__(self, table: FactorTable, shares: torch.Tensor, slots: int) -> None:
        self._table, self._slots = table, slots
        self._shares = shares.float()
        self._spread = torch.zeros(len(table), BIAS_STRIDE.value, device=table.device)
        self._biases = self._spread[:, 0]
        sums_shape = STRIPES.value, slots, table.width + SUMS_MARGIN.value
        self._sums = torch.zeros(sums_shape, device=table.device)
        self._used_sums = self._sums[:, : len(table.ends), : table.width + 1]
        self._view: Side | None = None

    def current(self) -> Side:
        table = self._table
        if self._view is None or self._view.places is not table.places:  # as after a promotion
            groups = group_table(table, self._slots)
            self._view = Side(
                table.narrow,
                table.wide,
                table.places,
                self._spread,
                self._shares,
                groups,
                self._sums,
            )
        return self._view

    def load(self) -> None:
        self._biases.copy_(self._table.biases)

    def store(self) -> None:
        self._table.biases.copy_(self._biases)

    def take_sums(self, sampled: bool) -> Any:
        """The groups' sums, leaving zeros for the next launch."""
        if not sampled:
            return np.zeros(self._used_sums.shape[1:])
        sums = self._used_sums.sum(0, dtype=torch.float64)
        self._used_sums.zero_()
        return sums.cpu().numpy()
