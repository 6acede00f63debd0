"""The compile-time choices of a kernel, passed to it as one constant."""

from collections.abc import Collection
from dataclasses import dataclass

import triton
import triton.language as tl

from mf_triton.model.formats import Format, Precision
from mf_triton.ops.tables import Table

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
THREADS_PER_ROW = 8

# Which pools hold rows: the first alone, the last alone, or several. With several,
# a row's place comes from one of three lookups.
NARROW, WIDE, CACHED, SEARCHED, DIRECT = map(tl.constexpr, range(5))
LOOKUPS = {"cache": CACHED.value, "search": SEARCHED.value, "direct": DIRECT.value}


@dataclass(frozen=True)
class Variant:
    width: int  # of a stored row
    columns: int  # of a tile: the width, rounded up to a power of two
    lanes: int  # rows of a tile
    precision: Precision  # the format and rounding of the rows, or else of the arithmetic
    steps: int = 8  # the most steps of a lane in a chunk, rounded up to a power of two
    slots: int = 1  # entries of the group table, a power of two
    pools: int = WIDE.value
    arithmetic: str = "Plain"  # the name of its class
    statistics: bool = False
    overwrite: bool = False
    vector_atomics: bool = True  # as on sm_90 and later
    matrix: bool = False  # tiles are plain (lanes, columns), as tensor cores take them

    @property
    def bf16(self) -> bool:
        return self.precision.format == Format.BF16

    @property
    def int8(self) -> bool:
        return self.precision.format == Format.INT8

    @property
    def stochastic(self) -> bool:
        return self.precision.stochastic

    @property
    def vector(self) -> int:
        """Return how many adjacent values a thread holds: as many as its narrowest access takes."""
        if (
            self.int8 and self.pools == NARROW.value and not self.statistics
        ):  # a row starts at any word
            return 4
        if self.vector_atomics:  # 16 bytes of the widest format in use
            return 8 if self.pools == NARROW.value and not self.statistics else 4
        return 1 if self.pools == WIDE.value else 2  # a word of the narrowest

    @property
    def piece(self) -> int:
        """Return the number of columns in each piece of a row; see `tiles`."""
        return min(self.columns, THREADS_PER_ROW * self.vector)


def pools_in_use(tables: Collection[Table], several: int) -> int:
    """Return NARROW or WIDE if all rows are in the first or the last pool, and else `several`."""
    used = {tier for table in tables for tier, pool in enumerate(table.pools) if len(pool)}
    last = len(next(iter(tables)).pools) - 1
    return WIDE.value if used <= {last} else NARROW.value if used == {0} else several
