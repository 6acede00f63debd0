"""A tile of rows is (pieces, lanes, columns of a piece), and a lane's figure (1, lanes, 1).

Triton spreads threads along the last axis first. With rows cut into pieces, eight threads share a
row where a whole warp would, so a warp does each scalar operation for four lanes at once and a
row's sum takes three shuffles. A piece is still whole 32-byte sectors, read in one instruction.
"""

import triton
import triton.language as tl


@triton.jit
def columns(V: tl.constexpr) -> tl.tensor:
    """Each tile position's column, as (pieces, 1, columns of a piece)."""
    # Capping the vector gives 16-bit and fp32 tiles one layout, or they meet in shared memory.
    vector: tl.constexpr = V.vector
    within = tl.max_contiguous(tl.arange(0, V.piece), vector)
    return tl.arange(0, V.columns // V.piece)[:, None, None] * V.piece + within[None, None, :]


@triton.jit
def by_lane(flat: tl.tensor) -> tl.tensor:
    return flat[None, :, None]


@triton.jit
def row_sum(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tile, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def row_max(tile: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(tile, 0, keep_dims=True), 2, keep_dims=True)
