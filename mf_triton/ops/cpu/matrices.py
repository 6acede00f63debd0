"""Vector access to, and multiplication of, small fp32 matrices that stay in a core's cache."""

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

from mf_triton.ops.cpu.aliases import (
    Builder,
    Context,
    Floats,
    Lowering,
    Signature,
    Value,
    Values,
)
from mf_triton.ops.cpu.jit import inlined
from mf_triton.ops.cpu.vectors import F32, Vector, constant

# A product is summed for ROWS x WIDEST results at a time, which fill half the vector registers.
ROWS = 4
WIDEST = 64 if not config.CPU_NAME and llvm.get_host_cpu_features().get("avx512f") else 16
DEPTH = 64  # terms summed at a time, so that their part of the right-hand matrix stays in L1
MARGIN = 16  # unused columns; rows a power of two apart would crowd into a few sets of the cache


def _pointer(
    context: Context, builder: Builder, kind: types.Array, args: Values, lanes: int
) -> Value:
    matrix = context.make_array(kind)(context, builder, args[0])
    first = cgutils.get_item_pointer(context, builder, kind, matrix, args[1:3])
    return builder.bitcast(first, ir.VectorType(F32, lanes).as_pointer())


@intrinsic(prefer_literal=True)
def zeros_of(_: Context, lanes: types.Type) -> Lowering:
    """Return a vector of zeros. `lanes` must be a compile-time constant."""
    return Vector(lanes.literal_value)(lanes), lambda *_: constant(F32, lanes.literal_value, 0.0)


@intrinsic
def lanes_of(_: Context, vector: Vector) -> Lowering:
    return types.int64(vector), lambda *_: ir.IntType(64)(vector.lanes)


@intrinsic
def load(_: Context, matrix: types.Array, i: types.Type, j: types.Type, like: Vector) -> Lowering:
    """Load the vector that starts at matrix[i, j], with as many lanes as `like`."""

    def lower(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        return builder.load(_pointer(context, builder, matrix, args, like.lanes), align=4)

    return like(matrix, types.int64, types.int64, like), lower


@intrinsic
def store(
    _: Context, matrix: types.Array, i: types.Type, j: types.Type, vector: Vector
) -> Lowering:
    """Store a vector, starting at matrix[i, j]."""

    def lower(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        builder.store(args[3], _pointer(context, builder, matrix, args, vector.lanes), align=4)

    return types.void(matrix, types.int64, types.int64, vector), lower


@inlined
def multiply(a: Floats, b: Floats, out: Floats, shape: tuple[int, int, int], zero: Vector) -> None:
    """Compute out = a @ b, where `shape` is (rows, terms, columns).

    The rows are rounded up to a multiple of ROWS, and the columns to whole vectors of the size of
    `zero`. Each result is summed in the order of its terms, so the vectors' size does not change
    it.
    """
    rows, terms, columns = shape
    for first in range(0, terms, DEPTH):
        for j in range(0, columns, lanes_of(zero)):
            for i in range(0, rows, ROWS):
                s0 = s1 = s2 = s3 = zero
                if first:
                    s0, s1 = load(out, i, j, zero), load(out, i + 1, j, zero)
                    s2, s3 = load(out, i + 2, j, zero), load(out, i + 3, j, zero)
                for n in range(np.uint64(first), np.uint64(min(first + DEPTH, terms))):
                    right = load(b, n, j, zero)
                    s0 = s0 + a[np.uint64(i), n] * right
                    s1 = s1 + a[np.uint64(i + 1), n] * right
                    s2 = s2 + a[np.uint64(i + 2), n] * right
                    s3 = s3 + a[np.uint64(i + 3), n] * right
                store(out, i, j, s0)
                store(out, i + 1, j, s1)
                store(out, i + 2, j, s2)
                store(out, i + 3, j, s3)
