"""The arithmetic of `mpt`: 16-bit operands and results, with a loss scale."""

from typing import Any, NamedTuple

import numpy as np

from mf_triton.cpu.arithmetic import backward, gradients, residual
from mf_triton.cpu.jit import by_kind, inlined
from mf_triton.cpu.rows import rounded, zeros
from mf_triton.cpu.vectors import highest, magnitude, maximum, total
from mf_triton.precision.formats import Format
from mf_triton.precision.step import OVERFLOWS

FP16, BF16 = int(Format.FP16), int(Format.BF16)
SURELY_FINITE = np.float32(60000)  # below fp16's largest number by more than rounding can add


class InFp16(NamedTuple):
    scale: np.float32


class InBf16(NamedTuple):
    scale: np.float32


class ScaledRule(NamedTuple):
    arithmetic: Any
    overflowed: Any  # then e and reg are as given, and the step is taken in fp32
    e: Any
    reg: Any


@by_kind
def half(arithmetic: Any, vector: Any) -> Any:
    return rounded(vector, FP16)


@half.register(InBf16)
def _half_bf16(arithmetic: Any, vector: Any) -> Any:
    return rounded(vector, BF16)


@residual.register(InFp16)
@residual.register(InBf16)
def _residual(
    arithmetic: Any, p: Any, q: Any, products: Any, rating: Any, key: Any, totals: Any
) -> Any:
    halves = zero = zeros(p)
    for c in range(len(p)):
        halves = halves + half(arithmetic, half(arithmetic, p[c]) * half(arithmetic, q[c]))
    return highest(half(arithmetic, zero + rating) - half(arithmetic, zero + total(halves))), zero


@inlined
def _scaled_gradients(rule: Any, p: Any, q: Any) -> Any:
    kind = rule.arithmetic
    p, q = half(kind, p), half(kind, q)
    g_p = half(kind, rule.e * q - half(kind, rule.reg * p))
    g_q = half(kind, rule.e * p - half(kind, rule.reg * q))
    return g_p, g_q


@backward.register(InFp16)
@backward.register(InBf16)
def _backward(
    arithmetic: Any, p: Any, q: Any, e: Any, reg: Any, nth: Any, key: Any, totals: Any
) -> Any:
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
def _gradients(rule: Any, p: Any, q: Any) -> Any:
    if rule.overflowed:
        return rule.e * q - rule.reg * p, rule.e * p - rule.reg * q
    g_p, g_q = _scaled_gradients(rule, p, q)
    inverse = np.float32(1) / rule.arithmetic.scale
    return g_p * inverse, g_q * inverse
