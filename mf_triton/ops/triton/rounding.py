"""Rounding fp32 tiles to the 16-bit formats, to nearest or stochastically."""

import triton
import triton.language as tl

from mf_triton.model import formats
from mf_triton.ops.triton.tiles import columns
from mf_triton.ops.triton.variant import INTERPRETED

EXPONENT = tl.constexpr(0x7F800000)
NOISE_PERIOD = tl.constexpr(formats.NOISE_PERIOD)
NOISE_STRIDE = tl.constexpr(formats.NOISE_STRIDE)


@triton.jit
def bits_of(values: tl.tensor) -> tl.tensor:
    return values.to(tl.uint32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def mix(key: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Hash a key and a position to 32 well-mixed bits, exactly as `cpu.rows.mix` does."""
    bits = (key ^ position).to(tl.uint32) * 0x85EBCA6B
    bits = (bits ^ (bits >> 15)) * 0xC2B2AE35
    return bits ^ (bits >> 13)


@triton.jit
def noise(keys: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return uniform random bits for a tile, from one key for each lane."""
    return keys + (columns(V) % NOISE_PERIOD).to(tl.uint32) * NOISE_STRIDE


@triton.jit
def uniform(bits: tl.tensor) -> tl.tensor:
    """Convert bits to fractions in [0, 1) with 13 bits, so adding one to an fp16 value is exact."""
    return (bits >> 19).to(tl.float32) * (1.0 / 8192)


@triton.jit
def widen(stored: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Convert values of the variant's 16-bit format to fp32."""
    if V.bf16:
        return float_of(stored.to(tl.uint16, bitcast=True).to(tl.uint32) << 16)
    else:
        return stored.to(tl.float32)


@triton.jit
def narrow(values: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Round fp32 values to the nearest in the variant's 16-bit format."""
    if not V.bf16:
        return values.to(tl.float16)
    elif INTERPRETED:  # The interpreter's own conversion to bf16 truncates.
        bits = bits_of(values)
        top = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return top.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(tl.bfloat16)


@triton.jit
def nearest(values: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Round values to the nearest in the 16-bit format, and return them as fp32."""
    return widen(narrow(values, V), V)


@triton.jit
def stochastic(values: tl.tensor, keys: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Round each value at random to a 16-bit neighbour, without bias, and return it as fp32."""
    if V.bf16:  # bf16 is truncated fp32, so add noise and truncate.
        return float_of((bits_of(values) + (noise(keys, V) >> 16)) >> 16 << 16)
    else:
        # fp16 has 2^10 steps to each power of two, and none finer than those above 2^-14.
        spacing = tl.maximum(bits_of(values) & EXPONENT, (127 - 14) << 23) - (10 << 23)
        inverse = float_of((254 << 23) - spacing)
        return tl.floor(values * inverse + uniform(noise(keys, V))) * float_of(spacing)
