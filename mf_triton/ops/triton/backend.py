"""The GPU back end for the squared loss, which launches the Triton kernels."""

import sys
from dataclasses import replace
from itertools import count
from typing import Any

import torch
import triton

from mf_triton.machine import usable_cores
from mf_triton.model.formats import SIDES
from mf_triton.ops.arithmetics import Adaptive
from mf_triton.ops.contract import TOTALS, Pairs, Shard, Span, Statistics, Step
from mf_triton.ops.optimisers import Sgd
from mf_triton.ops.tables import BIAS, Table
from mf_triton.ops.transfers import threads_on
from mf_triton.ops.triton.device import VECTOR_ATOMICS_ARCH, active_gpu
from mf_triton.ops.triton.evaluate import evaluate_kernel
from mf_triton.ops.triton.launch import launch_options, plan_launch
from mf_triton.ops.triton.layout import Order, choose_run_length, lay_out
from mf_triton.ops.triton.sgd import Rates, sgd_kernel
from mf_triton.ops.triton.variant import (
    DIRECT,
    INTERPRETED,
    LOOKUPS,
    NARROW,
    WIDE,
    Variant,
    pools_in_use,
)
from mf_triton.ops.triton.viewer import Viewer, group_slots

# The most warps in an evaluation launch: about as many as the largest GPUs hold.
EVALUATION_WARPS = 2**13
SCORED_RATINGS = 2**22  # ratings of the layout that are evaluated at a time
# Triton compiles with `ast.parse`, which on earlier Pythons fails now and then in several threads.
PARSES_IN_THREADS = sys.version_info >= (3, 11, 8)


class TritonBackend:
    """Trains thousands of runs at once, and adds their damped changes atomically.

    `overwrite`, `lanes`, `warps` and `lookup` are as `docs/settings.md` describes them. If
    `promotes` is set, the kernels that are needed after a promotion are compiled at the start.
    """

    name = "triton"

    def __init__(
        self,
        tables: dict[str, Table],
        shard: Shard,
        run_length: int,
        seed: int,
        *,
        overwrite: bool = False,
        lanes: int | None = None,
        warps: int | None = None,
        lookup: str = "cache",
        promotes: bool = False,
    ) -> None:
        self._tables, self._lookup, self._promotes = tables, lookup, promotes
        users, ratings = tables["user"], len(shard.ratings.values)
        length = choose_run_length(shard.rows["user"].counts, run_length)
        gpu = None if INTERPRETED else active_gpu()
        section = ratings // shard.sections
        launch = plan_launch(gpu, users.width, section, length, lanes, warps)
        self._launch, self.device = launch, users.device
        self.details = {"lanes": 0, "warps": launch.warps, "run_length": length}
        self._seeds = count(seed)
        self.use(shard.section(0))
        tile = Variant(users.width, launch.columns, launch.tile_lanes, users.precision)
        self._scoring = replace(tile, pools=DIRECT.value)
        self._base = replace(
            tile,
            steps=launch.steps,
            slots=group_slots(tables),
            overwrite=overwrite,
            vector_atomics=gpu is None or gpu.arch >= VECTOR_ATOMICS_ARCH or overwrite,
        )
        among = {"user": section, "item": ratings}  # A user is in one section.
        others = {side: (rows.counts - 1).clamp(min=0) for side, rows in shard.rows.items()}
        self._sides = {
            side: Viewer(table, BIAS, others[side] / max(among[side] - 1, 1), self._base.slots)
            for side, table in tables.items()
        }
        # One buffer, cleared in one go: a counter of chunks for each launch, then the totals.
        self._scratch = torch.zeros(4 + len(TOTALS), dtype=torch.float64, device=self.device)
        *counters, self._totals = self._scratch.split([2, 2, len(TOTALS)])
        self._taken = [counter.view(torch.int32) for counter in counters]
        self._programs: dict[Variant, int] = {}  # the grid size of each compiled kernel

    def use(self, section: Shard) -> None:
        shape = self._launch.tiles, self.details["run_length"], self._launch.tile_lanes
        seed = next(self._seeds)
        self.layout: Any = None
        self.layout = section.laid_out(
            (self.name, self.device, shape, seed), lambda: lay_out(section, *shape, seed)
        )

    def compile(self, step: Step) -> None:
        now = self._variant(step)
        reachable = {now.pools}
        if self._promotes and now.pools != WIDE.value:
            grouped = any(len(table.ends) > 1 for table in self._tables.values())
            reachable.add(LOOKUPS[self._lookup] if grouped else WIDE.value)
        wanted = {
            replace(now, pools=pools, statistics=statistics)
            for pools in reachable
            for statistics in (False, bool(step.sample_every) or self._promotes)
        }
        if missing := wanted - self._programs.keys():
            self._compile(list(missing), step)
        self.details["lanes"] = self._programs[now] * now.lanes

    def train(self, step: Step, span: Span) -> Statistics:
        self.compile(step)
        part, plain = span.of(len(self.layout.users)), self._variant(step)
        # The order is random, so its first nth is as fair a sample as every nth chunk.
        sampled = triton.cdiv(part.stop - part.start, step.sample_every) if step.sample_every else 0
        middle = part.start + sampled
        self._scratch.zero_()
        for side in self._sides.values():
            side.load()
        for statistics, first, end in ((True, part.start, middle), (False, middle, part.stop)):
            if first < end:
                variant = replace(plain, statistics=statistics)
                launch = sgd_kernel[(min(self._programs[variant], end - first),)]
                launch(*self._arguments(step, first, end, variant), **self._options(variant))
        for side in self._sides.values():
            side.store()
        steps = {side: self._steps(side, step, part) for side in step.counted}
        gradients = {name: side.take_sums(bool(sampled)) for name, side in self._sides.items()}
        return Statistics(dict(zip(TOTALS, self._totals.tolist(), strict=True)), gradients, steps)

    def evaluate(self, pairs: Pairs) -> tuple[float, float]:
        sums = torch.zeros(2, dtype=torch.float64, device=self.device)
        tiles = triton.cdiv(len(pairs.ratings), self._base.lanes)
        grid = (max(1, min(tiles, EVALUATION_WARPS // self._launch.warps)),)
        evaluate_kernel[grid](*self._scored(pairs, sums), **self._options(self._scoring))
        errors, norms = sums.tolist()
        return errors, norms

    def evaluate_training(self) -> tuple[float, float]:
        errors = norms = 0.0
        size = max(1, SCORED_RATINGS // self.layout.items.shape[1:].numel())
        for users, items, ratings in zip(*(x.split(size) for x in self.layout), strict=True):
            live = items >= 0
            users = users[:, :, None].expand_as(items)
            found = self.evaluate(Pairs(users[live], items[live], ratings[live]))
            errors, norms = errors + found[0], norms + found[1]
        return errors, norms

    def _steps(self, side: str, step: Step, part: slice) -> torch.Tensor:
        """Return how many steps each row of a side takes in a part of the epoch."""
        users, items, _ = self.layout
        chunks = Order.draw(len(users), step.key).of(part, self.device)
        items = items[chunks]
        rows = items if side == "item" else users[chunks][:, :, None].where(items >= 0, -1)
        return rows.add_(1).flatten().bincount(minlength=1 + len(self._tables[side]))[1:]

    def _variant(self, step: Step) -> Variant:
        """Return the variant of the kernel for this step, given the tables' current formats."""
        pools = pools_in_use(self._tables.values(), LOOKUPS[self._lookup])
        # `search` looks rows up even when they are all in one pool, as the published method does.
        if pools == NARROW.value and self._lookup == "search":
            pools = LOOKUPS[self._lookup]
        return replace(self._base, pools=pools, arithmetic=type(step.arithmetic).__name__)

    def _compile(self, variants: list[Variant], step: Step) -> None:
        """Compile these variants and the evaluation kernel in parallel, and size their grids."""
        nothing = torch.zeros(0, dtype=torch.int32, device=self.device)
        no_pairs = Pairs(nothing, nothing, nothing.float())
        calls = [(sgd_kernel, self._arguments(step, 0, 0, variant)) for variant in variants]
        calls.append((evaluate_kernel, self._scored(no_pairs, self._totals)))

        def build(kernel: Any, arguments: tuple[Any, ...]) -> Any:
            return kernel.warmup(*arguments, grid=(1,), **self._options(arguments[-1]))

        with threads_on(self.device, usable_cores() if PARSES_IN_THREADS else 1) as pool:
            built = pool.map(build, *zip(*calls, strict=True))
        self._programs |= zip(variants, map(self._launch.programs, built), strict=False)
        self.evaluate(no_pairs)  # This loads the evaluation kernel onto the GPU.

    def _options(self, variant: Variant) -> dict[str, Any]:
        """Return a variant's launch options, which give the large variants more registers."""
        adaptive = variant.arithmetic == Adaptive.__name__
        large = variant.statistics or adaptive or not variant.vector_atomics
        large |= variant.overwrite and (variant.int8 or variant.stochastic)
        return launch_options(self._launch.warps, large=large)

    def _arguments(self, step: Step, first: int, end: int, variant: Variant) -> tuple[Any, ...]:
        """Return the arguments of `sgd_kernel` for places `first` to `end` of the epoch's order."""
        (chunks, tiles, run_length, _), sgd = self.layout.items.shape, step.optimiser
        assert isinstance(sgd, Sgd)
        return (
            self.layout,
            tiles,
            run_length,
            *Order.draw(chunks, step.key),
            first,
            end,
            self._taken[variant.statistics],
            step.key,
            *(side.view() for side in self._sides.values()),
            self._totals,
            *(Rates(*map(float, (sgd.factor_lr(x), sgd.bias_lr(x), step.pace(x)))) for x in SIDES),
            float(sgd.reg),
            type(step.arithmetic)(*map(float, step.arithmetic)),
            variant,
        )

    def _scored(self, pairs: Pairs, sums: torch.Tensor) -> tuple[Any, ...]:
        """Return the arguments of `evaluate_kernel`."""
        pairs = pairs._replace(low=float(pairs.low), high=float(pairs.high))
        views = (side.view() for side in self._sides.values())
        biases = tuple(table.columns[BIAS] for table in self._tables.values())
        return pairs, len(pairs.ratings), *views, biases, sums, self._scoring
