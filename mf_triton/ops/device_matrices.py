"""Factors on a device for scoring, each row in its own format."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mf_triton.model.formats import Format, padded_width
from mf_triton.model.matrices import SCALES, Matrix
from mf_triton.ops.tables import DTYPES, Table, blank_pool, scales_of, widen
from mf_triton.ops.transfers import upload

NORMS_AT_ONCE = 2**17  # int8 rows per batch when taking norms, which needs an fp32 copy


class DeviceMatrix(NamedTuple):
    """A factor matrix on a device, for scoring.

    Row r is `scales[r] * shrinks[r]` times the stored values `pools[formats[r]][places[r]]`.

    Attributes:
        pools: for each `Format`, its (rows, width) values, laid out as in a `Table`. A pool may be
            empty.
        formats, places, scales: (rows,) uint8, int32 and fp32.
        shrinks: (rows,) fp32 powers of two, which bring rows of fp32 and bf16 into fp16's range.
    """

    pools: tuple[Tensor, ...]
    formats: Tensor
    places: Tensor
    scales: Tensor
    shrinks: Tensor

    @classmethod
    def of_table(cls, table: Table) -> "DeviceMatrix":
        """Return a view of a table that is being trained, without copying its factors."""
        tiers = table.precision.tiers
        pools = dict(zip(tiers, table.pools, strict=True))
        formats = upload(tiers, table.device, torch.uint8)[table.row_tiers.int()]
        return cls._of_pools(pools, formats, table.indices, table.width)

    @classmethod
    def of_matrix(cls, matrix: Matrix, device: torch.device) -> "DeviceMatrix":
        """Upload a `Matrix` to a device, keeping each row's format."""
        k, pools = matrix.shape[1], {}
        for format in (format for format in Format if format.name.lower() in matrix.pools):
            stored = matrix.pools[format.name.lower()]
            pools[format] = blank_pool(len(stored), padded_width(k), format, device)
            pools[format][:, :k] = upload(stored, device).view(DTYPES[format])  # bf16 from its bits
            if format == Format.INT8:
                scales_of(pools[format])[:, 0] = upload(matrix.pools[SCALES], device)
        formats, places = upload(matrix.formats, device), upload(matrix.places, device)
        return cls._of_pools(pools, formats, places, padded_width(k))

    @classmethod
    def _of_pools(
        cls, pools: dict[Format, Tensor], formats: Tensor, places: Tensor, width: int
    ) -> "DeviceMatrix":
        """Build a matrix from the pools that exist, and compute each row's scale and shrink."""
        device = places.device
        every = tuple(pools[x] if x in pools else blank_pool(0, width, x, device) for x in Format)
        ones = torch.ones(len(places), device=device)
        matrix = cls(every, formats, places, ones, ones)
        if wide := matrix.present & {Format.FP32, Format.BF16}:
            powers = matrix._scaled({x: _power_below(_lengths(every[x])) for x in wide}).scales
            matrix = matrix._replace(scales=powers, shrinks=1 / powers)
        return matrix._scaled({Format.INT8: scales_of(every[Format.INT8])[:, 0]})

    @property
    def width(self) -> int:
        return self.pools[Format.FP32].shape[1]

    @property
    def present(self) -> frozenset[Format]:
        """Return the formats whose pools hold any rows."""
        return frozenset(format for format in Format if len(self.pools[format]))

    def take(self, rows: NDArray[np.integer] | slice) -> "DeviceMatrix":
        """Return a matrix of the given rows, which shares this one's pools."""
        at = rows if isinstance(rows, slice) else upload(rows, self.places.device)
        return DeviceMatrix(self.pools, *(column[at] for column in self[1:]))

    def at_unit_length(self) -> "DeviceMatrix":
        """Return a matrix of the same stored values, with scales that give rows unit length."""
        lengths = {format: _lengths(self.pools[format]) for format in self.present}
        return self._scaled({format: 1 / x.clamp(min=1e-30) for format, x in lengths.items()})

    def _scaled(self, by_format: dict[Format, Tensor]) -> "DeviceMatrix":
        """Return a matrix whose scales are multiplied by a factor for each row.

        `by_format` gives one factor for each row of a format's pool. Rows in other formats keep
        their scales.
        """
        scales = self.scales
        for format, factors in by_format.items():
            if len(factors):
                own = factors[self.places.clamp(max=len(factors) - 1)]
                scales = torch.where(self.formats == format, scales * own, scales)
        return self._replace(scales=scales)


def _power_below(lengths: Tensor) -> Tensor:
    """Return the power of two at or below each length, by keeping only its exponent bits."""
    return (lengths.clamp(min=1e-30).view(torch.int32) & 0x7F800000).view(torch.float32)


def _lengths(pool: Tensor) -> Tensor:
    """Return the norm of each row of a pool, as (rows,) fp32."""
    if pool.dtype != torch.int8:
        return torch.linalg.vector_norm(pool, dim=1, dtype=torch.float32)
    return torch.cat([_lengths(widen(part)) for part in pool.split(NORMS_AT_ONCE)])
