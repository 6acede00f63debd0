"""Write int8 rows. A row's scale depends on all its new values, so they go to an fp32 row first.

`output(row, spare)` returns the row to write the new values to. `opened(row, spare)` returns that
row already filled with the old values. `close(row, new, key)` rounds the new values into the stored
row. A row of any other format is written directly: it is its own output, and `close` does nothing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mf_triton.model.formats import INT8_TOP, NOISE_STRIDE
from mf_triton.ops.cpu.aliases import (
    Builder,
    Context,
    Key,
    Lowering,
    Signature,
    Values,
)
from mf_triton.ops.cpu.jit import inlined, specialised
from mf_triton.ops.cpu.rows import BYTES, I8, TINY, Row, put, zeros
from mf_triton.ops.cpu.vectors import (
    I32,
    Vector,
    broadcast,
    constant,
    highest,
    magnitude,
    maximum,
)

FRACTION_BITS = 16  # the fractional bits of a fixed-point value, before it is rounded to int8
# This is a little under the int8 limit, so that rounding errors cannot take the largest value past
# it.
SCALED_TOP = np.float32(INT8_TOP * 2**FRACTION_BITS - 2)
TO_SCALE = np.float32(2**FRACTION_BITS) / SCALED_TOP


@intrinsic
def _scale(_: Context, row: Row) -> Lowering:
    """Return a pointer to an int8 row's scale."""
    return types.CPointer(types.float32)(row), lambda _, b, __, args: row.scale(b, args[0])


@intrinsic
def _store(_: Context, row: Row, index: types.Type, vector: Vector, key: types.Type) -> Lowering:
    """Round a vector, scaled by 2^FRACTION_BITS, stochastically to int8, and store it."""

    def lower(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        (address, at, values, key), lanes = args, vector.lanes
        first = builder.mul(builder.trunc(at, I32), I32(lanes * NOISE_STRIDE % 2**32))
        strides = ir.VectorType(I32, lanes)([n * NOISE_STRIDE % 2**32 for n in range(lanes)])
        noise = builder.add(
            broadcast(builder, key, lanes), builder.add(broadcast(builder, first, lanes), strides)
        )
        fraction = builder.lshr(noise, constant(I32, lanes, 32 - FRACTION_BITS))
        noisy = builder.add(builder.fptosi(values, noise.type), fraction)
        whole = builder.ashr(noisy, constant(I32, lanes, FRACTION_BITS))
        stored = builder.trunc(whole, ir.VectorType(I8, lanes))
        builder.store(stored, row.pointer(builder, address, at), align=1)

    return types.void(row, types.int64, vector, types.uint32), lower


def _round(row: Row, values: Row, key: Key) -> None:
    """Store fp32 values in an int8 row, with a new scale that fits the largest of them."""
    sizes = zeros(values)
    for c in range(len(values)):
        sizes = maximum(sizes, magnitude(values[c]))
    largest = highest(sizes)
    _scale(row)[0] = largest * TO_SCALE
    factor = SCALED_TOP / max(largest, TINY)
    for c in range(len(values)):
        _store(row, c, factor * values[c], key)


@inlined
def copy(source: Row, target: Row, key: Key) -> None:
    """Copy a row, rounding it to the target's format, which must not be int8."""
    for c in range(len(source)):
        put(target, c, source[c], key)


def _widened(row: Row, spare: Row) -> Row:
    copy(row, spare, 0)
    return spare


def _for_int8(function: Callable[..., Any], otherwise: Callable[..., Any]) -> Any:
    """Return a function that compiles to `function` for an int8 row, and else to `otherwise`."""
    return specialised(lambda row: function if row.tag == BYTES else otherwise)


output = _for_int8(lambda row, spare: spare, lambda row, spare: row)
opened = _for_int8(_widened, lambda row, spare: row)
close = _for_int8(_round, lambda row, new, key: None)
