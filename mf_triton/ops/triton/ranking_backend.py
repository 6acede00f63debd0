"""The GPU back end for the ranking losses, which launches the ranking kernel."""

from dataclasses import replace
from itertools import count
from typing import Any

import torch
import triton
from torch import Tensor

from mf_triton.model.losses import RankingLoss
from mf_triton.ops.contract import TOTALS, Shard, Span, Statistics, Step
from mf_triton.ops.optimisers import SQUARES
from mf_triton.ops.tables import Table
from mf_triton.ops.triton.device import active_gpu
from mf_triton.ops.triton.launch import launch_options, plan_ranking_launch
from mf_triton.ops.triton.layout import Order, lay_out
from mf_triton.ops.triton.ranking import MARGIN, ranking_kernel
from mf_triton.ops.triton.variant import (
    DIRECT,
    INTERPRETED,
    Variant,
    pools_in_use,
)
from mf_triton.ops.triton.viewer import Viewer, group_slots

# An epoch draws at most the larger of these two amounts of negatives, and its tiles then reuse
# them.
MOST_DRAWN, MOST_DRAWN_PER_ITEM = 2**22, 8


class TritonRankingBackend:
    """Trains a tile of pairs in each program, and adds the changes atomically."""

    name = "triton"

    def __init__(
        self,
        tables: dict[str, Table],
        shard: Shard,
        seed: int,
        *,
        lanes: int | None = None,
        warps: int | None = None,
    ) -> None:
        assert isinstance(shard.loss, RankingLoss) and shard.chances is not None
        self._tables, self._loss, self.device = tables, shard.loss, tables["user"].device
        users, pairs = tables["user"], len(shard.ratings.values)
        section = pairs // shard.sections
        gpu = None if INTERPRETED else active_gpu()
        self._launch = launch = plan_ranking_launch(gpu, users.width, section, lanes, warps)
        self._seeds = count(seed)
        self.use(shard.section(0))
        tile = Variant(users.width, launch.columns, launch.tile_lanes, users.precision)
        self._base = replace(tile, slots=group_slots(tables), matrix=True)
        self._cumulative = (shard.chances / shard.chances.sum()).cumsum(0)
        # How often each row is expected in a tile.
        among = {"user": max(section, 1), "item": max(pairs, 1)}  # A user is in one section.
        shares = {x: rows.counts * launch.tile_lanes / among[x] for x, rows in shard.rows.items()}
        shares["item"] += self._loss.negatives * shard.chances / shard.chances.sum()
        self._sides = {x: Viewer(tables[x], SQUARES, shares[x], self._base.slots) for x in tables}
        self._groups = tuple(table.per_row(range(len(table.ends))) for table in tables.values())
        self._scratch = torch.empty(
            0, launch.tile_lanes, launch.columns + MARGIN.value, device=self.device
        )
        self._total = torch.zeros(1, dtype=torch.float64, device=self.device)
        self._drawn: tuple[int, Tensor] | None = None  # an epoch's key, and its negatives
        self._programs: dict[Variant, int] = {}  # the grid size of each compiled kernel
        self.details = {"lanes": 0, "warps": launch.warps, "tile": launch.tile_lanes}

    def use(self, section: Shard) -> None:
        lanes, seed = self._launch.tile_lanes, next(self._seeds)
        self.layout: Any = None
        self.layout = section.laid_out(
            (self.name, self.device, lanes, seed), lambda: lay_out(section, 1, 1, lanes, seed)
        )

    def compile(self, step: Step) -> None:
        variant = self._variant()
        if variant not in self._programs:
            arguments = self._arguments(step, slice(0, 0))
            built = ranking_kernel.warmup(*arguments, grid=(1,), **self._options())
            self._programs[variant] = self._launch.programs(built)
        self._scratch.resize_(self._programs[variant], *self._scratch.shape[1:])
        self.details["lanes"] = self._programs[variant] * variant.lanes

    def train(self, step: Step, span: Span) -> Statistics:
        self.compile(step)
        part = span.of(len(self.layout.users))
        self._total.zero_()
        for side in self._sides.values():
            side.load()
        if programs := min(self._programs[self._variant()], part.stop - part.start):
            ranking_kernel[(programs,)](*self._arguments(step, part), **self._options())
        for side in self._sides.values():
            side.store()
        return Statistics(
            dict.fromkeys(TOTALS, 0.0) | {"loss": self._total.item()},
            {name: side.take_sums(bool(step.sample_every)) for name, side in self._sides.items()},
            {side: self._steps(side, step, part) for side in step.counted},
        )

    def _steps(self, side: str, step: Step, part: slice) -> Tensor:
        """Return how many steps each row of a side takes in a part of the epoch, negatives too."""
        (users, items, _), negatives = self.layout, self._negatives(step.key)
        chunks = Order.draw(len(users), step.key).of(part, self.device)
        rows = (users if side == "user" else items)[chunks].flatten()
        if side == "item":
            draws = torch.arange(part.start, part.stop, device=self.device) % len(negatives)
            rows = torch.cat([rows, negatives[draws].flatten()])
        return rows.add_(1).bincount(minlength=1 + len(self._tables[side]))[1:]

    def _negatives(self, key: int) -> Tensor:
        """Return the epoch's negatives, (draws, negatives) int32 item rows.

        The draws are evenly spaced, so each item comes within one of its expected number of times.
        """
        if self._drawn is None or self._drawn[0] != key:
            items, each = len(self._cumulative), self._loss.negatives
            most = max(MOST_DRAWN, MOST_DRAWN_PER_ITEM * items) // each
            size = max(1, min(len(self.layout.users), most)) * each
            source = torch.Generator(self.device).manual_seed(key)
            points = torch.randperm(size, generator=source, device=self.device).double()
            points.add_(torch.rand((), generator=source, device=self.device)).div_(size)
            rows = torch.searchsorted(self._cumulative, points, right=True, out_int32=True)
            self._drawn = key, rows.clamp_(max=items - 1).view(-1, each)
        return self._drawn[1]

    def _variant(self) -> Variant:
        return replace(self._base, pools=pools_in_use(self._tables.values(), DIRECT.value))

    def _options(self) -> dict[str, Any]:
        return launch_options(self._launch.warps, large=True)

    def _arguments(self, step: Step, part: slice) -> tuple[Any, ...]:
        """Return the arguments of `ranking_kernel` for a slice of the epoch's order."""
        negatives, variant = self._negatives(step.key), self._variant()
        sampled = triton.cdiv(part.stop - part.start, step.sample_every) if step.sample_every else 0
        return (
            self.layout,
            negatives,
            *negatives.shape,
            *Order.draw(len(self.layout.users), step.key),
            part.start,
            part.start + sampled,
            part.stop,
            step.key,
            *(side.view() for side in self._sides.values()),
            self._groups,
            self._scratch,
            self._total,
            float(step.optimiser.lr),
            1 / self._loss.temperature,
            self._loss.name == "softmax",
            replace(variant, lanes=self._launch.block),
            variant,
        )
