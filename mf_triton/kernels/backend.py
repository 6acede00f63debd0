"""Launches the Triton kernels."""

from dataclasses import replace
from typing import Any

import torch
import triton

from mf_triton.kernels import variant
from mf_triton.kernels.evaluate import Scored, evaluate_kernel
from mf_triton.kernels.index_cache import group_table
from mf_triton.kernels.launch import plan_launch
from mf_triton.kernels.layout import choose_run_length, lay_out
from mf_triton.kernels.rows import RECORD, STRIPES, SUMS_MARGIN, Side
from mf_triton.kernels.sgd import sgd_kernel
from mf_triton.kernels.variant import Variant
from mf_triton.precision.damping import lane_damping, pace
from mf_triton.precision.formats import Adaptive, FixedPoint, Format, LossScaled
from mf_triton.precision.step import TOTALS, Pairs, Span, Step, Tally, Workload
from mf_triton.precision.tables import FactorTable

MOST_EVALUATION_PROGRAMS = 2048
REGISTER_FILE = 2**16  # registers that one program may have
FEWEST_SLOTS = 128  # so that the usual group counts share one compiled kernel


class TritonBackend:
    """Trains thousands of runs at once, and adds their damped changes atomically."""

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
        index_cache: bool = True,
        lanes: int | None = None,
        warps: int | None = None,
    ) -> None:
        self.users, self.items, self.device = users, items, users.device
        self._index_cache, self._rms = index_cache, work.rms
        self._run_length = choose_run_length(work.user_counts, run_length)
        ratings = max(len(work.values), 1)
        self._shares = work.user_counts / ratings, work.item_counts / ratings
        self._launch = plan_launch(
            self.device, users.width, ratings // self._run_length, lanes, warps
        )
        self._random = torch.Generator(self.device).manual_seed(seed)
        self._runs = lay_out(work, self._run_length, self._launch.tile_lanes, self._random)
        groups = max(len(users.ends), len(items.ends))
        self._base = Variant(
            width=users.width,
            columns=self._launch.columns,
            lanes=self._launch.tile_lanes,
            steps=max(8, triton.next_power_of_2(self._run_length)),
            slots=max(FEWEST_SLOTS, triton.next_power_of_2(groups)),
            overwrite=overwrite,
        )
        self._options = {"num_warps": self._launch.warps, "enable_fp_fusion": True}
        self._sides: dict[FactorTable, Side] = {}
        self.details = {
            "lanes": self._launch.lanes,
            "warps": self._launch.warps,
            "run_length": self._run_length,
        }

    def compile(self, step: Step) -> None:
        self._sweep(step, slice(0, 0))
        nothing = torch.zeros(0, dtype=torch.int32, device=self.device)
        self.evaluate(Pairs(nothing, nothing, nothing.float()))

    def train(self, step: Step, span: Span) -> Tally:
        return self._sweep(step, span.of(len(self._runs.users)))

    def count_steps(self, side: str, step: Step, span: Span) -> torch.Tensor:
        chunks = self._order(step)[span.of(len(self._runs.users))]
        items = self._runs.items[chunks]
        rows = items if side == "item" else self._runs.users[chunks][:, None].expand_as(items)
        table = self.items if side == "item" else self.users
        return rows[items >= 0].bincount(minlength=len(table))

    def evaluate(self, pairs: Pairs) -> tuple[float, float]:
        sides = [
            Scored(table.narrow, table.wide, table.places, table.biases, rows)
            for table, rows in ((self.users, pairs.users), (self.items, pairs.items))
        ]
        sums = torch.zeros(2, dtype=torch.float64, device=self.device)
        count, base = len(pairs.values), self._base
        bf16 = self.users.precision.format == Format.BF16
        either_pool = Variant(
            base.width, base.columns, base.lanes, pools=variant.CACHED.value, bf16=bf16
        )
        programs = max(1, min(triton.cdiv(count, base.lanes), MOST_EVALUATION_PROGRAMS))
        bounds = map(float, (pairs.fallback, pairs.low, pairs.high))
        evaluate_kernel[(programs,)](
            *sides, pairs.values, count, *bounds, sums, either_pool, **self._options
        )
        errors, norms = sums.tolist()
        return errors, norms

    def _order(self, step: Step) -> torch.Tensor:
        random = self._random.manual_seed(step.key)
        return torch.randperm(
            len(self._runs.users), generator=random, dtype=torch.int32, device=self.device
        )

    def _sweep(self, step: Step, part: slice) -> Tally:
        order, chunks = self._order(step), len(self._runs.users)
        users = self._side(self.users, self._shares[0], self._run_length, step)
        items = self._side(self.items, self._shares[1], 1, step)
        totals = torch.zeros(TOTALS, dtype=torch.float64, device=self.device)
        chosen, constants = self._variant(step)
        eager_share = step.arithmetic.eager_share if isinstance(step.arithmetic, Adaptive) else 0

        def launch(first: int, end: int, statistics: bool) -> None:
            sgd_kernel[(self._launch.programs,)](
                *(self._runs, order, first, end, int(chunks * eager_share), self._run_length),
                *(step.key, users, items, totals),
                *map(float, (step.lr, step.lr * step.biases, step.reg)),
                tuple(map(float, constants)),
                replace(chosen, statistics=statistics),
                # Left to choose, the assembler spills a word to keep statistics at 128 registers.
                maxnreg=min(255, REGISTER_FILE // (32 * self._launch.warps))
                if statistics
                else None,
                **self._options,
            )

        # The order is random, so its first nth is as fair a sample as every nth chunk.
        sampled = triton.cdiv(part.stop - part.start, step.sample_every) if step.sample_every else 0
        if step.sample_every:
            launch(part.start, part.start + sampled, statistics=True)
        launch(part.start + sampled, part.stop, statistics=False)
        sums = _collect(self.users, users, step), _collect(self.items, items, step)
        return Tally(totals.cpu().numpy(), *sums)

    def _variant(self, step: Step) -> tuple[Variant, tuple[float, float, float]]:
        """The kernel for a step on the tables as they are now, and its arithmetic's constants."""
        chosen, precision = self._base, self.users.precision
        if len(self.users.narrow) or len(self.items.narrow):
            pools = variant.CACHED if self._index_cache else variant.SEARCHED
            if not (len(self.users.wide) or len(self.items.wide)):
                pools = variant.NARROW if self._index_cache else pools
            bf16 = precision.format == Format.BF16
            chosen = replace(chosen, pools=pools.value, bf16=bf16, stochastic=precision.stochastic)
        match step.arithmetic:
            case LossScaled(format, scale):
                kind, bf16 = variant.LOSS_SCALED.value, format == Format.BF16
                return replace(chosen, arithmetic=kind, bf16=bf16), (scale, 0, 0)
            case FixedPoint(bits, stochastic):
                kind, limit = variant.FIXED_POINT.value, 2 ** (bits - 1)
                return replace(chosen, arithmetic=kind, stochastic=stochastic), (limit, 0, 0)
            case Adaptive(stochastic, tolerance, momentum, patience):
                chosen = replace(chosen, arithmetic=variant.ADAPTIVE.value, stochastic=stochastic)
                return chosen, (tolerance, momentum, patience)
        return chosen, (0, 0, 0)

    def _side(self, table: FactorTable, shares: torch.Tensor, steps: int, step: Step) -> Side:
        """The table as the kernel sees it, for rows that are written every `steps` steps."""
        side, slots = self._sides.get(table), self._base.slots
        if side is None or side.narrow is not table.narrow:
            records = torch.ones(len(table), RECORD.value, device=self.device)
            sums_shape = STRIPES.value, slots, table.width + SUMS_MARGIN.value
            sums = torch.zeros(sums_shape, device=self.device)
            side = Side(table.narrow, table.wide, records, group_table(table, slots), sums)
            self._sides[table] = side
        side.records[:, 0] = table.biases
        if not self._base.overwrite:
            a = pace(step.lr, self._rms)
            side.records[:, 1] = lane_damping(shares, self._launch.lanes, steps, a)
        return side


def _collect(table: FactorTable, side: Side, step: Step) -> Any:
    """Take the biases back, and return the groups' sums, leaving zeros for the next launch."""
    table.biases.copy_(side.records[:, 0])
    if not step.sample_every:
        return torch.zeros(len(table.ends), table.width + 1, dtype=torch.float64).numpy()
    sums = side.sums[:, : len(table.ends), : table.width + 1].sum(0, dtype=torch.float64)
    side.sums.zero_()
    return sums.cpu().numpy()
