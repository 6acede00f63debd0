"""The trainable table of one side: factors in one pool for each tier, and fp32 columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_triton.model.formats import INT8_TOP, SCALE_BYTES, Format, Precision, padded_width
from mf_triton.model.matrices import BATCH, SCALES, Matrix, Snapshot
from mf_triton.ops.transfers import download, upload

BIAS = "bias"
DTYPES = {
    Format.INT8: torch.int8,
    Format.FP16: torch.float16,
    Format.BF16: torch.bfloat16,
    Format.FP32: torch.float32,
}
HUGE_PAGE = 2**21
# Values per batch on a GPU. An operation on fewer would take less time than its launch.
GPU_BATCH = 2**24


class Packed(NamedTuple):
    """Some rows of a table, copied bit for bit in their stored formats."""

    pools: list[Tensor]  # for each tier, the chosen rows that are stored in that tier
    columns: list[Tensor]  # each (rows,) fp32


class Table:
    """The factors of the users or of the items, and per-row values such as the bias.

    Attributes:
        ends: the row after each group's last. A group may be empty.
        tiers: each group's tier, as a position in `precision.tiers`.
        pools: for each tier, its (rows, width) values in its format. An int8 row is followed by
            its scale.
        columns: by name, (rows,) fp32.
        normalised: whether rows are kept at unit length.
    """

    def __init__(
        self,
        ends: Sequence[int],
        tiers: Sequence[int],
        factors: int,
        precision: Precision,
        device: torch.device,
        columns: Sequence[str] = (BIAS,),
        normalised: bool = False,
        pools: Mapping[Format, Tensor] | None = None,
    ) -> None:
        """Make a zeroed table or, given the `pools` of the formats in use, a view of them."""
        self.normalised = normalised
        self.ends, self.precision, self.device = list(ends), precision, device
        self.factors, self.width = factors, padded_width(factors)
        self.columns = {name: torch.zeros(len(self), device=device) for name in columns}
        self.allocate(tiers, pools)

    def __len__(self) -> int:
        return self.ends[-1]

    @cached_property
    def row_tiers(self) -> Tensor:
        """Return each row's tier, as (rows,) uint8. Row r is `pools[row_tiers[r]][indices[r]]`."""
        return self.per_row(self.tiers).to(torch.uint8)

    @cached_property
    def indices(self) -> Tensor:
        """Return each row's index in its pool, as (rows,) int32."""
        return self.per_row(self.shifts) + torch.arange(len(self), device=self.device).int()

    @property
    def formats(self) -> list[Format]:
        """Return each group's format."""
        return [self.precision.tiers[tier] for tier in self.tiers]

    def row_bytes(self, tier: int) -> int:
        return self.pools[tier].shape[1] * self.pools[tier].itemsize

    @property
    def batch_rows(self) -> int:
        """Return how many rows to work on at a time, where a copy of them all would be large."""
        return (BATCH if self.device.type == "cpu" else GPU_BATCH) // self.width

    def spans(self) -> Iterator[tuple[int, int]]:
        """Return each group's first row, and the row after its last."""
        return zip([0, *self.ends], self.ends, strict=False)

    def promote(self, groups: Sequence[int]) -> None:
        """Move groups up a tier, and shrink the pools that they leave. A move to fp32 is exact."""
        if not groups:
            return
        pools, tiers, shifts, top = self.pools, self.tiers, self.shifts, len(self.pools) - 1
        self.allocate([min(tier + (n in groups), top) for n, tier in enumerate(tiers)])
        # Neighbouring groups that make the same move lie back to back in both pools.
        moves = zip(tiers, shifts, self.tiers, self.shifts, self.spans(), strict=True)
        for (old, old_shift, new, new_shift), alike in groupby(moves, key=lambda move: move[:4]):
            spans = [move[4] for move in alike]
            for first in range(spans[0][0], spans[-1][1], self.batch_rows):
                end = min(first + self.batch_rows, spans[-1][1])
                rows = pools[old][first + old_shift : end + old_shift]
                target = self.pools[new][first + new_shift : end + new_shift]
                target.copy_(rows if old == new else widen(rows))

    def read(self, rows: Tensor) -> Tensor:
        """Return the given rows as (rows, factors + columns) fp32, with the factors first."""
        values = torch.empty(len(rows), self.factors + len(self.columns), device=self.device)
        for pool, chosen, indices in self._by_tier(rows):
            values[chosen, : self.factors] = widen(pool.index_select(0, indices))[:, : self.factors]
        for at, column in enumerate(self.columns.values(), self.factors):
            values[:, at] = column[rows]
        return values

    def write(self, rows: Tensor, values: Tensor, random: torch.Generator | None = None) -> None:
        """Store values that are laid out as `read` returns them.

        Values are rounded to nearest, except that int8 rows are rounded stochastically if `random`
        is given.
        """
        for pool, chosen, indices in self._by_tier(rows):
            _store(pool, indices, values[chosen, : self.factors], random)
        for at, column in enumerate(self.columns.values(), self.factors):
            column[rows] = values[:, at]

    def fill(self, source: Callable[[slice], Tensor]) -> None:
        """Store the factors that `source` gives for each batch of rows, rounded to nearest."""
        for (start, stop), tier, shift in zip(self.spans(), self.tiers, self.shifts, strict=True):
            for first in range(start, stop, self.batch_rows):
                end = min(first + self.batch_rows, stop)
                values = source(slice(first, end)).to(self.device, torch.float32)
                _store(self.pools[tier], slice(first + shift, end + shift), values)

    def pack(self, rows: Tensor, into: Packed | None = None) -> Packed:
        """Copy the given rows bit for bit, into new tensors or into those of `into`."""
        sources = [(pool, indices) for pool, _, indices in self._by_tier(rows)]
        sources += [(column, rows) for column in self.columns.values()]
        targets = [*into.pools, *into.columns] if into else [None] * len(sources)
        parts = zip(sources, targets, strict=True)
        found = [torch.index_select(source, 0, at, out=out) for (source, at), out in parts]
        return Packed(found[: len(self.pools)], found[len(self.pools) :])

    def unpack(self, rows: Tensor, packed: Packed) -> None:
        """Write packed values to rows, which must be in the tiers that they were packed from."""
        for (pool, _, indices), values in zip(self._by_tier(rows), packed.pools, strict=True):
            words, new = pool.view(torch.int32), values.view(torch.int32)
            if pool.is_cpu:  # NumPy scatters whole rows, and PyTorch an element at a time.
                words.numpy()[indices.numpy()] = new.numpy()
            else:
                words.index_copy_(0, indices.long(), new)
        for column, values in zip(self.columns.values(), packed.columns, strict=True):
            column.index_copy_(0, rows, values)

    def snapshot(self, rows: Tensor | None = None) -> Snapshot:
        """Return the given rows, or all rows, on the host.

        On the CPU a snapshot of all rows is a view of the factors, which training would change.
        """
        if rows is None:
            pools, columns, tiers = self.pools, [*self.columns.values()], self.row_tiers
        else:
            (pools, columns), tiers = self.pack(rows), self.row_tiers[rows]
        return Snapshot(self.matrix(pools, tiers), torch.stack(columns, 1).cpu().numpy())

    def matrix(self, pools: list[Tensor], tiers: Tensor) -> Matrix:
        """Return some rows' factors on the host, given their values by tier and each one's tier."""
        arrays: dict[str, np.ndarray] = {}
        for format, pool in zip(self.precision.tiers, pools, strict=True):
            if len(pool) or (format == Format.FP32 and not arrays):
                arrays |= self._arrays(format, download(pool))
        formats = np.array(self.precision.tiers, np.uint8)[tiers.cpu().numpy()]
        return Matrix(formats, arrays)

    def restore(self, snapshot: Snapshot, rows: Tensor) -> None:
        """Write a snapshot to the given rows. It is exact if their formats hold its values."""
        formats = np.array(self.precision.tiers, np.uint8)[self.row_tiers[rows].cpu().numpy()]
        stored, pools = snapshot.factors.mapped(to=formats).pools, []
        for format, pool in zip(self.precision.tiers, self.pools, strict=True):
            host = torch.zeros(int((formats == format).sum()), pool.shape[1], dtype=pool.dtype)
            for name, array in self._arrays(format, host).items() if len(host) else ():
                array[:] = stored[name]
            pools.append(host.to(self.device))
        columns = torch.tensor(snapshot.columns, device=self.device)
        self.unpack(rows, Packed(pools, [*columns.T]))

    def on_host(self, tiers: Sequence[int] | None = None) -> "Table":
        """Return a copy in CPU memory or, if `tiers` is given, a zeroed table in those tiers."""
        shape = self.ends, tiers or self.tiers, self.factors, self.precision
        table = Table(*shape, torch.device("cpu"), [*self.columns], self.normalised)
        pairs = zip(*([*x.pools, *x.columns.values()] for x in (table, self)), strict=True)
        for copy, original in () if tiers else pairs:
            copy.copy_(original)
        return table

    def subset(self, rows: Tensor) -> "Table":
        """Return a copy of the given rows, which must ascend, in the same groups and tiers."""
        ends = torch.searchsorted(rows, rows.new_tensor(self.ends)).tolist()
        table = Table(
            ends,
            self.tiers,
            self.factors,
            self.precision,
            self.device,
            [*self.columns],
            self.normalised,
        )
        table.unpack(torch.arange(len(rows), device=self.device), self.pack(rows))
        return table

    def batches(self) -> Iterator[Tensor]:
        """Return all the row numbers, in batches small enough that their rows are cheap to copy."""
        return iter(torch.arange(len(self), device=self.device).split(self.batch_rows))

    def is_finite(self) -> bool:
        pools = (scales_of(pool) if pool.dtype == torch.int8 else pool for pool in self.pools)
        parts = (part for part in (*pools, *self.columns.values()) if part.numel())
        extremes = [x.float() for part in parts for x in torch.aminmax(part)]
        return not extremes or bool(torch.stack(extremes).isfinite().all())

    def per_row(self, values: Sequence[int]) -> Tensor:
        """Expand one integer for each group into one for each row, as (rows,) int32."""
        sizes = upload([end - first for first, end in self.spans()], self.device)
        by_group = upload(values, self.device, torch.int32)
        return by_group.repeat_interleave(sizes, output_size=len(self))

    def _arrays(self, format: Format, pool: Tensor) -> dict[str, np.ndarray]:
        """Return NumPy views of a CPU pool, with the names and layout of `Matrix.pools`."""
        factors = (pool.view(torch.uint16) if format == Format.BF16 else pool)[:, : self.factors]
        scales = {SCALES: scales_of(pool)[:, 0].numpy()} if format == Format.INT8 else {}
        return {format.name.lower(): factors.numpy()} | scales

    def _by_tier(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor | slice, Tensor]]:
        """Yield each pool, an index into `rows` of those that it holds, and their places in it."""
        indices = self.indices.index_select(0, rows)
        for tier, pool in enumerate(self.pools):
            chosen: Tensor | slice = slice(None if len(pool) else 0)
            if 0 < len(pool) < len(self):
                chosen = (self.row_tiers.index_select(0, rows) == tier).nonzero()[:, 0]
            yield pool, chosen, indices[chosen]

    def allocate(self, tiers: Sequence[int], given: Mapping[Format, Tensor] | None = None) -> None:
        """Make any pools that are not `given`. In each, the groups of its tier lie back to back."""
        self.tiers = list(map(int, tiers))
        self.shifts: list[int] = []  # by group: add this to a row to get its index in its pool
        sizes = [0] * len(self.precision.tiers)
        for (first, end), tier in zip(self.spans(), self.tiers, strict=True):
            self.shifts.append(sizes[tier] - first)
            sizes[tier] += end - first
        self.pools = [
            given[format] if given and size else blank_pool(size, self.width, format, self.device)
            for size, format in zip(sizes, self.precision.tiers, strict=True)
        ]
        for stale in ("row_tiers", "indices"):
            vars(self).pop(stale, None)


def scales_of(pool: Tensor) -> Tensor:
    """Return the scales of an int8 pool, as a (rows, 1) fp32 view."""
    return pool.view(torch.float32)[:, -1:]


def widen(pool: Tensor) -> Tensor:
    """Return a pool's rows as (rows, width) fp32, with int8 values multiplied by their scales."""
    return pool[:, :-SCALE_BYTES] * scales_of(pool) if pool.dtype == torch.int8 else pool.float()


def _store(
    pool: Tensor, indices: Tensor | slice, factors: Tensor, random: torch.Generator | None = None
) -> None:
    """Round fp32 factors to a pool's format, as `Table.write` describes, and store them."""
    if pool.dtype == torch.int8:
        scales = scales_of(pool)[indices] = factors.abs().amax(1, keepdim=True) / INT8_TOP
        factors = factors / scales.clamp(min=torch.finfo().tiny)
        noise = torch.empty_like(factors).uniform_(generator=random) if random else 0.5
        factors = (factors + noise).floor_().clamp_(max=INT8_TOP)
    pool[indices, : factors.shape[1]] = factors.to(pool.dtype)


def blank_pool(rows: int, width: int, format: Format, device: torch.device) -> Tensor:
    """Allocate a zeroed pool. On the CPU it comes from NumPy, which asks Linux for huge pages."""
    dtype = DTYPES[format]
    width = format.row_bytes(width) // dtype.itemsize
    if device.type != "cpu" or rows == 0:
        return torch.zeros(rows, width, dtype=dtype, device=device)
    size = rows * width * dtype.itemsize
    memory = np.zeros(size + 2 * HUGE_PAGE, np.uint8)
    aligned = memory[-memory.ctypes.data % HUGE_PAGE :][:size]
    return torch.from_numpy(aligned).view(dtype).view(rows, width)
