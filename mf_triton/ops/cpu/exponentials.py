"""Powers of two and logarithms of whole vectors, for which LLVM would call libm lane by lane."""

import math

from llvmlite import ir
from numba.extending import intrinsic

from mf_triton.ops.cpu.aliases import Builder, Context, Lowering, Signature, Value, Values
from mf_triton.ops.cpu.jit import inlined
from mf_triton.ops.cpu.vectors import I32, Vector, constant, floor

FRACTION_BITS, EXPONENT_BIAS = 23, 127
LN2 = math.log(2)


@intrinsic
def _two_to_the(_: Context, whole: Vector) -> Lowering:
    """Return 2^n for whole numbers n, by writing them into the exponent bits."""

    def lower(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        powers = builder.fptosi(args[0], ir.VectorType(I32, whole.lanes))
        biased = builder.add(powers, constant(I32, whole.lanes, EXPONENT_BIAS))
        bits = builder.shl(biased, constant(I32, whole.lanes, FRACTION_BITS))
        return builder.bitcast(bits, args[0].type)

    return whole(whole), lower


@intrinsic
def _exponent(_: Context, positive: Vector) -> Lowering:
    """Return floor(log2(x)) for positive numbers x, by reading their exponent bits."""

    def lower(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        bits = builder.bitcast(args[0], ir.VectorType(I32, positive.lanes))
        biased = builder.lshr(bits, constant(I32, positive.lanes, FRACTION_BITS))
        powers = builder.sub(biased, constant(I32, positive.lanes, EXPONENT_BIAS))
        return builder.sitofp(powers, args[0].type)

    return positive(positive), lower


@inlined
def exp2(x: Vector) -> Vector:
    """Return 2^x for |x| < 126, with a relative error within 2e-7.

    It uses Taylor's series about the nearest integer.
    """
    whole = floor(x + 0.5)
    y = (x - whole) * LN2
    series = 1 + y * (1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24 + y * (1 / 120 + y * (1 / 720))))))
    return _two_to_the(whole) * series


@inlined
def log(x: Vector) -> Vector:
    """Return the natural logarithm of positive numbers to within 1e-7, by the series of artanh."""
    whole = _exponent(x * math.sqrt(2))
    near_one = x * _two_to_the(0 - whole)
    z = (near_one - 1) / (near_one + 1)
    return whole * LN2 + z * (2 + z * z * (2 / 3 + z * z * (2 / 5 + z * z * (2 / 7))))
