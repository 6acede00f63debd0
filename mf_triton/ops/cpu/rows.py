"""Row access. A `Row` is an address whose width, format and rounding are part of its type.

`row[c]` loads its c-th vector as fp32, `len(row)` counts its vectors, and `put` stores one.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from mf_triton.model.formats import NOISE_PERIOD, NOISE_STRIDE, Format
from mf_triton.ops.cpu.aliases import (
    Address,
    Builder,
    Context,
    Float,
    Key,
    Lowering,
    Position,
    Signature,
    Value,
    Values,
)
from mf_triton.ops.cpu.jit import inlined
from mf_triton.ops.cpu.rounding import Converter
from mf_triton.ops.cpu.vectors import (
    F32,
    I32,
    Vector,
    broadcast,
    constant,
    target_features,
    total,
)

FP32 = int(Format.FP32)
NARROW, BYTES = 1, 2  # tags that are added to the address of a 16-bit row and of an 8-bit row
TINY = np.float32(1e-30)  # prevents a division by zero when a row is all zeros
I8, I64 = ir.IntType(8), ir.IntType(64)
HELD_REGISTERS = 8  # the most registers that one row may occupy, of the 32 in AVX-512


class Row(types.Type):
    """The Numba type of a row. Its run-time value is only the row's int64 address."""

    def __init__(self, width: int, format: int, stochastic: int) -> None:
        self.width, self.format, self.stochastic = width, Format(format), bool(stochastic)
        self.size = self.format.row_bytes(width)
        self.tag = {32: 0, 16: NARROW, 8: BYTES}[self.format.bits]
        self.vector = Vector(8 if width % 16 else 16)
        super().__init__(f"Row({width}, {self.format.name}, {self.stochastic})")

    def pointer(self, builder: Builder, address: Value, index: Value) -> Value:
        """Emit a pointer to the row's vector at `index`, in its stored format."""
        element = F32 if self.format == FP32 else ir.IntType(self.format.bits)
        stored = ir.VectorType(element, self.vector.lanes)
        return builder.gep(builder.inttoptr(address, stored.as_pointer()), [index])

    def scale(self, builder: Builder, address: Value) -> Value:
        """Emit a pointer to the fp32 scale that follows an int8 row's values."""
        return builder.inttoptr(builder.add(address, I64(self.width)), F32.as_pointer())


@register_model(Row)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, row: Row) -> None:
        super().__init__(manager, row, I64)


@intrinsic(prefer_literal=True)
def storage_of(
    _: Context, width: types.Type, format: types.Type, stochastic: types.Type
) -> Lowering:
    """Return a null row, whose type carries these constants to the functions that receive it.

    The format is the precision's, or FP32 if no row is narrower.
    """
    row = Row(width.literal_value, format.literal_value, stochastic.literal_value)
    return row(width, format, stochastic), lambda *_: I64(0)


def _tier(row_of: Callable[[Row], Row]) -> tuple[Any, Any]:
    """Build two intrinsics for a tier narrower than fp32, whose row type is `row_of(storage)`.

    The first tests whether a tagged address is in the tier. The second returns the row at one that
    is.
    """

    def holds(_: Context, storage: Row, address: types.Type) -> Lowering:
        def lower(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
            tag = builder.and_(args[1], I64(row_of(storage).tag))
            return builder.icmp_unsigned("!=", tag, I64(0))

        return types.boolean(storage, types.int64), lower

    def row_at(_: Context, storage: Row, address: types.Type) -> Lowering:
        row = row_of(storage)
        return row(storage, types.int64), lambda _, b, __, args: b.sub(args[1], I64(row.tag))

    return intrinsic(holds), intrinsic(row_at)


is_narrow, narrow = _tier(lambda storage: storage)
# Only int8 has a tier between itself and fp32.
_is_between, _between = _tier(
    lambda x: Row(x.width, Format.FP16, x.stochastic) if x.tag == BYTES else Row(x.width, FP32, 0)
)


@intrinsic
def wide(_: Context, storage: Row, address: types.Type) -> Lowering:
    """Return the fp32 row at an address."""
    return Row(storage.width, FP32, False)(storage, types.int64), lambda _, b, __, args: args[1]


def either_pool(function: Callable[..., Any]) -> Any:
    """Let `function(storage, row, ...)` be called with a tagged address in place of the row.

    The function is compiled for each format that the row may have, and the tag chooses at run time.
    """
    typed = inlined(function)

    def dispatch(storage: Row, address: Address, *rest: Any) -> Any:
        if is_narrow(storage, address):
            return typed(storage, narrow(storage, address), *rest)
        if _is_between(storage, address):
            return typed(storage, _between(storage, address), *rest)
        return typed(storage, wide(storage, address), *rest)

    return inlined(dispatch)


@intrinsic
def size_of(_: Context, row: Row) -> Lowering:
    """Return the size of a row in bytes."""
    return types.int64(row), lambda *_: I64(row.size)


@type_callable(len)
def _type_len(context: Context) -> Any:
    return lambda row: types.int64 if isinstance(row, Row) else None


@lower_builtin(len, Row)
def _lower_len(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
    return I64(signature.args[0].width // signature.args[0].vector.lanes)


@type_callable(operator.getitem)
def _type_load(context: Context) -> Any:
    return lambda row, index: row.vector if isinstance(row, Row) else None


@lower_builtin(operator.getitem, Row, types.Integer)
def _lower_load(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
    row = signature.args[0]
    stored = builder.load(row.pointer(builder, *args), align=1)
    if row.format == FP32:
        return stored
    if row.format == Format.INT8:
        scale = broadcast(builder, builder.load(row.scale(builder, args[0])), row.vector.lanes)
        return builder.fmul(scale, builder.sitofp(stored, scale.type))
    return Converter(context, builder, row.vector.lanes).widen(stored, row.format)


def _noise(builder: Builder, key: Value, lanes: int) -> Value:
    """Emit a vector of 32-bit rounding noise, spread over the lanes from one key."""
    strides = [lane % NOISE_PERIOD * NOISE_STRIDE % 2**32 for lane in range(lanes)]
    return builder.add(broadcast(builder, key, lanes), ir.VectorType(I32, lanes)(strides))


@intrinsic
def put(_: Context, row: Row, index: types.Type, vector: Vector, key: types.Type) -> Lowering:
    """Store a vector at `index` of a row, rounding it to the row's format.

    Only stochastic rounding uses the key. Rows of int8 are written by `int8.py` instead.
    """
    assert row.format != Format.INT8

    def lower(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        address, at, value, bits = args
        convert = Converter(context, builder, vector.lanes)
        if row.stochastic:
            value = convert.stochastic(value, row.format, _noise(builder, bits, vector.lanes))
        elif row.format != FP32:
            value = convert.nearest(value, row.format)
        builder.store(value, row.pointer(builder, address, at), align=2)

    return types.void(row, types.int64, vector, types.uint32), lower


@intrinsic
def zeros(_: Context, row: Row) -> Lowering:
    """Return a vector of zeros with as many lanes as the row's vectors."""
    return row.vector(row), lambda *_: constant(F32, row.vector.lanes, 0.0)


@intrinsic
def uniform(_: Context, row: Row, key: types.Type) -> Lowering:
    """Return the rounding noise for a key, as a vector of fractions in [0, 1)."""

    def lower(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        lanes = row.vector.lanes
        return Converter(context, builder, lanes).uniform(_noise(builder, args[1], lanes))

    return row.vector(row, types.uint32), lower


@intrinsic(prefer_literal=True)
def rounded(_: Context, vector: Vector, format: types.Type) -> Lowering:
    """Round a vector to the nearest values of a constant 16-bit format, and return it as fp32."""
    target = Format(format.literal_value)

    def lower(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        convert = Converter(context, builder, vector.lanes)
        return convert.widen(convert.nearest(args[0], target), target)

    return vector(vector, format), lower


@inlined
def mix(key: Key, position: Position) -> Key:
    """Hash a key and a position to 32 well-mixed bits, exactly as `triton.rounding.mix` does."""
    bits = np.uint32(np.uint32(key ^ position) * np.uint32(0x85EBCA6B))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(15))) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ (bits >> np.uint32(13)))


@intrinsic
def held(_: Context, storage: Row, spare: types.Type) -> Lowering:
    """Return an fp32 working row: in registers if the processor has enough, or else in `spare`."""

    def lower(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        lanes = storage.vector.lanes
        if storage.width // lanes <= HELD_REGISTERS and "+avx512f" in target_features(context):
            row = ir.ArrayType(ir.VectorType(F32, lanes), storage.width // lanes)
            return builder.ptrtoint(cgutils.alloca_once(builder, row), I64)
        return builder.ptrtoint(context.make_array(spare)(context, builder, args[1]).data, I64)

    return Row(storage.width, FP32, False)(storage, spare), lower


@inlined
def dot(a: Row, b: Row) -> Float:
    products = zeros(a)
    for c in range(len(a)):
        products = products + a[c] * b[c]
    return total(products)


@inlined
def normalise(row: Row, unit: Row) -> None:
    """Write `row`, scaled to unit length, into `unit`."""
    scale = np.float32(1) / np.sqrt(dot(row, row) + TINY)
    for c in range(len(row)):
        put(unit, c, scale * row[c], 0)
