"""Tiles of rows. A tile's axes are its lanes, the pieces of a row, and the columns of a piece.

Triton spreads threads along the last axis first. With rows cut into pieces, eight threads share a
row where a whole warp would, so a warp does each scalar operation for four lanes at once and a
row's sum takes three shuffles. A piece is still whole 32-byte sectors, read in one instruction.
A per-lane scalar has the same three axes, with two of length 1.
"""

import triton
import triton.language as tl

# The lanes must be the axis that Triton fills second, which it changed after version 3.6.
LANE_AXIS = tl.constexpr(0 if triton.__version__.startswith("3.6.") else 1)
PIECE_AXIS = tl.constexpr(1 - LANE_AXIS.value)


@triton.jit
def columns(V: tl.constexpr) -> tl.tensor:
    """Return the column of each position in a tile, shaped to broadcast over the lanes."""
    # Capping the vector gives 16-bit and fp32 tiles one layout, or they meet in shared memory.
    vector: tl.constexpr = V.vector
    if V.matrix:
        return tl.max_contiguous(tl.arange(0, V.columns), vector)[None, :]
    else:
        within = tl.max_contiguous(tl.arange(0, V.piece), vector)
        pieces = tl.expand_dims(tl.arange(0, V.columns // V.piece)[:, None], LANE_AXIS)
        return pieces * V.piece + within[None, None, :]


@triton.jit
def by_lane(flat: tl.tensor) -> tl.tensor:
    """Reshape a flat tensor with one value for each lane to a tile's three axes."""
    return tl.expand_dims(flat[:, None], PIECE_AXIS)


@triton.jit
def pick(flat: tl.tensor, first: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Give each lane one consecutive entry of `flat`, from `first`. In a warp it is a shuffle."""
    return by_lane(tl.gather(flat, first + tl.arange(0, V.lanes), 0))


@triton.jit
def lane_zeros(V: tl.constexpr) -> tl.tensor:
    return tl.zeros_like(by_lane(tl.arange(0, V.lanes))).to(tl.float32)


@triton.jit
def row_sum(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tile, PIECE_AXIS, keep_dims=True), 2, keep_dims=True)


@triton.jit
def row_max(tile: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(tile, PIECE_AXIS, keep_dims=True), 2, keep_dims=True)


@triton.jit
def inside(mask: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return the mask without the columns that lie past the rows' width."""
    if V.width < V.columns:
        return mask & (columns(V) < V.width)
    else:
        return mask


@triton.jit
def in_first_thread(pointers: tl.tensor, live: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Spread each lane's address over the threads of its row, with a mask that picks the first.

    Written as one value a lane, a store gets a layout of its own, and the compiler reaches that
    through shared memory or by doing the step's scalar work a second time.
    """
    threads = tl.arange(0, V.piece // V.vector)[None, None, :]
    return pointers + threads, live & (threads == 0)
