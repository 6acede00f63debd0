"""Read and write rows of int8, each of which is followed by its fp32 scale.

A change to a row also changes its scale, so it is written by a plain store, not an atomic add.
"""

import triton
import triton.language as tl

from mf_triton.model import formats
from mf_triton.ops.triton.rounding import bits_of, noise
from mf_triton.ops.triton.tiles import columns, in_first_thread, inside, row_max
from mf_triton.ops.triton.variant import NARROW, WIDE

FIRST_PLACE = tl.constexpr(2**29)  # the first int8 row's place, if other pools have rows too
TOP, SCALE_BYTES = tl.constexpr(formats.INT8_TOP), tl.constexpr(formats.SCALE_BYTES)
ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding this leaves the nearest integer in the low bits.


@triton.jit
def is_int8(places: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return places >= (0 if V.pools == NARROW else FIRST_PLACE)


@triton.jit
def _pointers(pool: tl.tensor, places: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Return pointers to the rows' values, and to their scales."""
    starts = pool + (places & (FIRST_PLACE - 1)).to(tl.int64) * (V.width + SCALE_BYTES)
    return starts + columns(V), (starts + V.width).to(tl.pointer_type(tl.float32))


@triton.jit
def load_int8(pool: tl.tensor, places: tl.tensor, live: tl.tensor, V: tl.constexpr) -> tl.tensor:
    values, scales = _pointers(pool, places, V)
    live = live & is_int8(places, V)
    stored = tl.load(values, inside(live, V), 0, cache_modifier=".cg")
    return stored.to(tl.float32) * tl.load(scales, live, 0.0, cache_modifier=".cg")


@triton.jit
def store_int8(
    pool: tl.tensor,
    places: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    keys: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Round the live lanes' int8 rows stochastically, and store them with their new scales.

    A concurrent reader may see the new values with the old scale, which is close to the new one.
    """
    values, scales = _pointers(pool, places, V)
    live = live & is_int8(places, V)
    largest = tl.max(tl.abs(rows), 1, keep_dims=True) if V.matrix else row_max(tl.abs(rows))
    nudges = (noise(keys, V) >> 19).to(tl.float32) * (1.0 / 8192) + (0.5 / 8192 - 0.5)
    rounded = (rows * (TOP / tl.maximum(largest, 1e-30)) + nudges) + ROUNDER
    tl.store(values, bits_of(rounded).to(tl.int8), inside(live, V))
    if not V.matrix:
        scales, live = in_first_thread(scales, live, V)
    tl.store(scales, largest * (1.0 / TOP), live)


@triton.jit
def unless_int8(
    damped: tl.tensor, places: tl.tensor, V: tl.constexpr, undamped: tl.float32 = 1.0
) -> tl.tensor:
    """Return the factor for a row's change: `damped`, or `undamped` if the row is int8.

    Rows of int8 are written by stores, which do not add up and so need no damping.
    """
    if V.int8 and V.pools != WIDE:
        return tl.where(is_int8(places, V), undamped, damped)
    else:
        return damped
