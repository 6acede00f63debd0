"""A SIMD vector type for Numba, so that kernels write `e * q - reg * p` and get vector code.

LLVM splits a vector over as many registers as the processor needs. Scalars are broadcast.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from mf_triton.ops.cpu.aliases import Builder, Context, Lowering, Signature, Value, Values

F32, I32 = ir.FloatType(), ir.IntType(32)


class Vector(types.Type):
    def __init__(self, lanes: int, dtype: types.Type = types.float32) -> None:
        self.lanes, self.dtype = lanes, dtype
        super().__init__(f"Vector({lanes}, {dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def target_features(context: Context) -> list[str]:
    """Return the features of the processor that Numba compiles for, such as "+avx"."""
    return context.codegen().magic_tuple()[2].split(",")


def constant(element: ir.Type, lanes: int, value: float) -> ir.Constant:
    """Return a constant vector with the same value in every lane."""
    return ir.Constant(ir.VectorType(element, lanes), [value] * lanes)


def pick(builder: Builder, value: Value, lanes: Sequence[int], second: Value = None) -> Value:
    """Emit a shuffle that selects the given lanes of a vector, or of two laid end to end."""
    mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
    return builder.shuffle_vector(value, second or value, mask)


def broadcast(builder: Builder, scalar: Value, lanes: int) -> Value:
    single = builder.insert_element(constant(scalar.type, 1, 0), scalar, I32(0))
    return pick(builder, single, [0] * lanes)


def call(builder: Builder, name: str, result: ir.Type, *args: Value) -> Value:
    """Call an LLVM intrinsic."""
    signature = ir.FunctionType(result, [argument.type for argument in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def unary(builder: Builder, name: str, value: Value) -> Value:
    """Emit a call of a one-argument LLVM intrinsic, such as `floor`, on an fp32 vector."""
    return call(builder, f"llvm.{name}.v{value.type.count}f32", value.type, value)


def larger(builder: Builder, a: Value, b: Value) -> Value:
    """Emit the elementwise maximum, which is `b` wherever either value is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _smaller(builder: Builder, a: Value, b: Value) -> Value:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _arithmetic(name: str) -> Callable[..., Value]:
    """Return an emitter of the named LLVM operation, for int32 or floating-point vectors."""

    def emit(builder: Builder, a: Value, b: Value) -> Value:
        if a.type.element == I32:
            return getattr(builder, name)(a, b)
        return getattr(builder, "f" + name)(a, b, flags=["contract"])  # allows fused multiply-add

    return emit


def _elementwise(function: Any, emit: Callable[..., Value]) -> Any:
    """Define the binary `function` in Numba for two vectors, or for a vector and a scalar."""

    @type_callable(function)
    def result_type(context: Context) -> Any:
        return lambda a, b: next((x for x in (a, b) if isinstance(x, Vector)), None)

    @lower_builtin(function, Vector, Vector)
    @lower_builtin(function, Vector, types.Number)
    @lower_builtin(function, types.Number, Vector)
    def lower(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        vector = signature.return_type

        def operand(value: Value, kind: types.Type) -> Value:
            if kind == vector:
                return value
            return broadcast(
                builder, context.cast(builder, value, kind, vector.dtype), vector.lanes
            )

        return emit(builder, *map(operand, args, signature.args))

    return function


def _narrowed(builder: Builder, emit: Callable[..., Value], value: Value, lanes: int) -> Value:
    """Combine a vector's two halves with `emit`, repeatedly, until `lanes` lanes are left."""
    while (half := value.type.count // 2) >= lanes:
        halves = range(half), range(half, 2 * half)
        value = emit(builder, *(pick(builder, value, part) for part in halves))
    return value


def _reduction(emit: Callable[..., Value]) -> Any:
    """Return an intrinsic that reduces a vector to a scalar with `emit`."""

    def reduce(_: Context, vector: Vector) -> Lowering:
        def lower(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
            return builder.extract_element(_narrowed(builder, emit, args[0], 1), I32(0))

        return vector.dtype(vector), lower

    return intrinsic(reduce)


_elementwise(operator.add, _arithmetic("add"))
_elementwise(operator.sub, _arithmetic("sub"))
_elementwise(operator.mul, _arithmetic("mul"))
_elementwise(operator.truediv, _arithmetic("div"))
maximum = _elementwise(lambda a, b: None, larger)
minimum = _elementwise(lambda a, b: None, _smaller)
total = _reduction(_arithmetic("add"))
highest = _reduction(larger)


@intrinsic
def partial_sums(_: Context, vector: Vector) -> Lowering:
    """Reduce a vector to four lanes that have the same total."""

    def lower(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        return _narrowed(builder, _arithmetic("add"), args[0], 4)

    return Vector(4)(vector), lower


@intrinsic
def floor(_: Context, vector: Vector) -> Lowering:
    return vector(vector), lambda context, builder, _, args: unary(builder, "floor", args[0])


@intrinsic
def magnitude(_: Context, vector: Vector) -> Lowering:
    return vector(vector), lambda context, builder, _, args: unary(builder, "fabs", args[0])


@intrinsic
def pin(_: Context, vector: Vector) -> Lowering:
    """Force a vector to be computed at this point in the code.

    Otherwise LLVM may defer a sum until it is used, and spill every term to memory until then.
    """

    def lower(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        features = target_features(context)
        if "+avx" in features:  # Naming a part of each register is enough.
            for at in range(0, vector.lanes, 16 if "+avx512f" in features else 8):
                part = pick(builder, args[0], range(at, at + 8))
                builder.asm(
                    ir.FunctionType(ir.VoidType(), [part.type]),
                    "",
                    "v" if "+avx512vl" in features else "x",
                    [part],
                    True,
                )

    return types.void(vector), lower


@intrinsic
def here(_: Context, value: types.Type) -> Lowering:
    """Return the value unchanged, through a barrier that fixes its place in the code.

    LLVM can neither finish computing it later nor use it sooner. The value is a number, or a vector
    of up to 8 lanes.
    """

    def lower(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        if "+avx" not in target_features(context):
            return args[0]
        kind = args[0].type
        return builder.asm(ir.FunctionType(kind, [kind]), "", "=x,0", args, True)

    return value(value), lower
