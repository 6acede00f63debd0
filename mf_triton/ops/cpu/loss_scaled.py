"""The arithmetic of `mpt`: 16-bit operands and results, with a loss scale."""

from typing import NamedTuple

import numpy as np

from mf_triton.model.formats import Format
from mf_triton.ops.contract import OVERFLOWS
from mf_triton.ops.cpu.aliases import Float, Floats, Key, Kind, Position, Rule
from mf_triton.ops.cpu.jit import by_kind, inlined
from mf_triton.ops.cpu.rows import Row, rounded, zeros
from mf_triton.ops.cpu.sgd import backward, forward, gradients
from mf_triton.ops.cpu.vectors import Vector, highest, magnitude, maximum, total

FP16, BF16 = int(Format.FP16), int(Format.BF16)
SURELY_FINITE = np.float32(60000)  # below fp16's largest number by more than rounding can add


class InFp16(NamedTuple):
    scale: np.float32


class InBf16(NamedTuple):
    scale: np.float32


class ScaledRule(NamedTuple):
    """The inputs of a 16-bit update: the error and the weight decay, both times the loss scale."""

    arithmetic: Kind
    overflowed: np.bool_  # if so, e and reg are unscaled, and the step is taken in fp32
    e: Vector
    reg: Vector


@by_kind
def half(arithmetic: Kind, vector: Vector) -> Vector:
    """Round a vector to the arithmetic's 16-bit format, and return it as fp32."""
    return rounded(vector, FP16)


@half.register(InBf16)
def _half_bf16(arithmetic: Kind, vector: Vector) -> Vector:
    return rounded(vector, BF16)


@forward.register(InFp16)
@forward.register(InBf16)
def _forward(
    arithmetic: Kind, p: Row, q: Row, products: Vector, r: Float, key: Key, totals: Floats
) -> tuple[Float, Vector, Kind]:
    halves = zero = zeros(p)
    for c in range(len(p)):
        halves = halves + half(arithmetic, half(arithmetic, p[c]) * half(arithmetic, q[c]))
    return (
        highest(half(arithmetic, zero + r) - half(arithmetic, zero + total(halves))),
        zero,
        arithmetic,
    )


@inlined
def _scaled_gradients(rule: Rule, p: Vector, q: Vector) -> tuple[Vector, Vector]:
    """Return both gradients times the loss scale, computed in 16 bits."""
    kind = rule.arithmetic
    p, q = half(kind, p), half(kind, q)
    g_p = half(kind, rule.e * q - half(kind, rule.reg * p))
    g_q = half(kind, rule.e * p - half(kind, rule.reg * q))
    return g_p, g_q


@backward.register(InFp16)
@backward.register(InBf16)
def _backward(
    arithmetic: Kind, p: Row, q: Row, e: Float, reg: Float, nth: Position, key: Key, totals: Floats
) -> Rule:
    """Return the 16-bit rule or, if its gradients would overflow, count that and use fp32."""
    largest = zero = zeros(p)
    scaled_e = half(arithmetic, zero + arithmetic.scale * e)
    scaled_reg = half(arithmetic, zero + arithmetic.scale * reg)
    rule = ScaledRule(arithmetic, np.bool_(False), scaled_e, scaled_reg)
    for c in range(len(p)):
        largest = maximum(largest, maximum(magnitude(p[c]), magnitude(q[c])))
    if highest((magnitude(scaled_e) + scaled_reg + 1) * (largest + 1)) < SURELY_FINITE:
        return rule
    poison = zero  # stays zero unless it meets an infinity or a NaN
    for c in range(len(p)):
        g_p, g_q = _scaled_gradients(rule, p[c], q[c])
        poison = poison + zero * g_p + zero * g_q
    if total(poison) == 0:
        return rule
    totals[OVERFLOWS] += 1
    return ScaledRule(arithmetic, np.bool_(True), zero + e, zero + reg)


@gradients.register(ScaledRule)
def _gradients(rule: Rule, p: Vector, q: Vector) -> tuple[Vector, Vector]:
    if rule.overflowed:
        return rule.e * q - rule.reg * p, rule.e * p - rule.reg * q
    g_p, g_q = _scaled_gradients(rule, p, q)
    inverse = np.float32(1) / rule.arithmetic.scale
    return g_p * inverse, g_q * inverse
