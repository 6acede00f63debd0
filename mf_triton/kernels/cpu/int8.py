"""Rows of int8 with a scale. A kernel opens one into a spare fp32 row, and closes it afterwards.

A new scale needs the whole new row, so it could not be written in the pass that computes it. For a
storage without such rows, nothing here is compiled.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mf_triton.kernels.cpu.aliases import (
    Address,
    Builder,
    Context,
    Key,
    Lowering,
    Signature,
    Value,
    Values,
)
from mf_triton.kernels.cpu.jit import called, specialised
from mf_triton.kernels.cpu.rows import BYTES, I64, NARROW, TINY, Row, put, zeros
from mf_triton.kernels.cpu.vectors import (
    F32,
    I32,
    Vector,
    broadcast,
    constant,
    highest,
    magnitude,
    maximum,
)
from mf_triton.storage.formats import INT8_TOP, NOISE_STRIDE

I8 = ir.IntType(8)
FRACTION_BITS = 16  # of a value on its way to being rounded
# A little under the top, so that rounding errors cannot take the largest value past it.
SCALED_TOP = np.float32(INT8_TOP * 2**FRACTION_BITS - 2)
TO_SCALE = np.float32(2**FRACTION_BITS) / SCALED_TOP


def _pointer(builder: Builder, address: Value, index: Value, lanes: int) -> Value:
    start = builder.sub(address, I64(NARROW + BYTES))
    return builder.gep(builder.inttoptr(start, ir.VectorType(I8, lanes).as_pointer()), [index])


@intrinsic
def _scale(_: Context, row: Row, address: types.Type) -> Lowering:
    """A pointer to the scale of the int8 row at an address, which is as wide as `row`."""

    def lower(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        return builder.bitcast(_pointer(builder, args[1], I64(row.width), 1), F32.as_pointer())

    return types.CPointer(types.float32)(row, types.int64), lower


@intrinsic
def _load(_: Context, row: Row, address: types.Type, index: types.Type) -> Lowering:
    def lower(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        stored = builder.load(_pointer(builder, args[1], args[2], row.vector.lanes), align=1)
        return builder.sitofp(stored, ir.VectorType(F32, row.vector.lanes))

    return row.vector(row, types.int64, types.int64), lower


@intrinsic
def _store(
    _: Context, address: types.Type, index: types.Type, vector: Vector, key: types.Type
) -> Lowering:
    """Add noise to values with FRACTION_BITS, and cut those off."""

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
        builder.store(stored, _pointer(builder, address, at, lanes), align=1)

    return types.void(types.int64, types.int64, vector, types.uint32), lower


@intrinsic
def _address(_: Context, row: Row) -> Lowering:
    return types.int64(row), lambda _, __, ___, args: args[0]


@called
def _widen(address: Address, values: Row) -> None:
    scale = _scale(values, address)[0]
    for c in range(len(values)):
        put(values, c, scale * _load(values, address, c), 0)


@called
def _narrow(values: Row, address: Address, key: Key) -> None:
    sizes = zeros(values)
    for c in range(len(values)):
        sizes = maximum(sizes, magnitude(values[c]))
    largest = highest(sizes)
    _scale(values, address)[0] = largest * TO_SCALE
    factor = SCALED_TOP / max(largest, TINY)
    for c in range(len(values)):
        _store(address, c, factor * values[c], key)


def _with_int8(otherwise: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    return lambda function: specialised(lambda storage: function if storage.has_int8 else otherwise)


@_with_int8(lambda storage, address, spare: address)
def opened(storage: Row, address: Address, spare: Row) -> Address:
    """The address of a row that has at least 16 bits: this one, or a copy in the spare row."""
    if address & BYTES:
        _widen(address, spare)
        return _address(spare)
    return address


@_with_int8(lambda storage, address, spare: address)
def staged(storage: Row, address: Address, spare: Row) -> Address:
    """The same without making the copy: where a row's new values are to be put."""
    return _address(spare) if address & BYTES else address


@_with_int8(lambda storage, address, spare, key: None)
def close(storage: Row, address: Address, spare: Row, key: Key) -> None:
    """If the row is int8, round the spare row into it, stochastically."""
    if address & BYTES:
        _narrow(spare, address, key)
