"""LLVM code that converts vectors between fp32 and the 16-bit formats, held as int16."""

from llvmlite import ir

from mf_triton.model.formats import Format
from mf_triton.ops.cpu.aliases import Builder, Context, Value
from mf_triton.ops.cpu.vectors import (
    F32,
    I32,
    call,
    constant,
    larger,
    pick,
    target_features,
    unary,
)

I16, F16 = ir.IntType(16), ir.HalfType()
EXPONENT, SIGN = 0x7F800000, 0x80000000
FP16_MIN_NORMAL = 2.0**-14
FP16_SPACING = 2.0**-10  # between neighbours in 1..2
FP16_FINEST = FP16_MIN_NORMAL * FP16_SPACING  # between subnormals
FP16_DROPPED_BITS = 13
FP16_REBIAS = (127 - 15) << 23  # the difference of the exponent biases, in place
FP16_INFINITY = 0x7C00
TO_NEAREST, DOWNWARDS = I32(0), I32(1)  # F16C's rounding modes


class Converter:
    """Emits conversions of vectors of `lanes` values for the processor that Numba targets."""

    def __init__(self, context: Context, builder: Builder, lanes: int) -> None:
        triple = context.codegen().magic_tuple()[0]
        self.f16c = "+f16c" in target_features(context)
        self.avx512 = "+avx512f" in target_features(context)
        # Elsewhere LLVM would call a conversion routine that Numba does not link.
        self.native_fp16 = self.f16c or triple.startswith(("aarch64", "arm64"))
        self.b, self.lanes = builder, lanes

    def widen(self, bits: Value, format: Format) -> Value:
        """Convert the int16 bit patterns of a 16-bit format to fp32."""
        b = self.b
        if format == Format.BF16:
            return self._floats(b.shl(b.zext(bits, self._of(I32)), self._int(16)))
        if self.native_fp16:
            return b.fpext(b.bitcast(bits, self._of(F16)), self._of(F32))
        return self._fp16_from_integers(b.zext(bits, self._of(I32)))

    def nearest(self, value: Value, format: Format) -> Value:
        """Round fp32 values to the nearest of a 16-bit format, ties to even, as int16 bits."""
        b = self.b
        if format == Format.BF16:
            return b.trunc(self._shift_to_even(self._bits(value), 16), self._of(I16))
        if self.f16c:
            return self._fp16_by_f16c(value, TO_NEAREST)
        if self.native_fp16:
            return b.bitcast(b.fptrunc(value, self._of(F16)), self._of(I16))
        return b.trunc(self._fp16_with_integers(value), self._of(I16))

    def stochastic(self, value: Value, format: Format, noise: Value) -> Value:
        """Round fp32 values stochastically to a 16-bit format, as int16 bits.

        The chance of rounding up is the value's share of the way from its lower neighbour to its
        upper one. `noise` is uniform int32.
        """
        b = self.b
        if format == Format.BF16:  # bf16 is truncated fp32, so add noise and truncate.
            noisy = b.add(self._bits(value), b.lshr(noise, self._int(16)))
            return b.trunc(b.lshr(noisy, self._int(16)), self._of(I16))
        if self.f16c:
            # Adding noise and truncating rounds every normal number. A subnormal still has too many
            # bits, so it is rounded again with other bits of the noise. Two unbiased roundings in a
            # row are unbiased.
            noisy = b.add(self._bits(value), b.lshr(noise, self._int(32 - FP16_DROPPED_BITS)))
            cut = self._floats(b.and_(noisy, self._int(-(2**FP16_DROPPED_BITS))))
            nudge = self.uniform(b.shl(noise, self._int(FP16_DROPPED_BITS)), FP16_FINEST)
            return self._fp16_by_f16c(b.fadd(cut, nudge), DOWNWARDS)
        power = self._floats(b.and_(self._bits(value), self._int(EXPONENT)))
        spacing = larger(b, b.fmul(power, self._float(FP16_SPACING)), self._float(FP16_FINEST))
        steps = unary(b, "floor", b.fadd(b.fdiv(value, spacing), self.uniform(noise)))
        return self.nearest(b.fmul(steps, spacing), format)

    def uniform(self, noise: Value, top: float = 1.0) -> Value:
        """Convert noise to numbers in [0, top), where `top` is a power of two.

        The numbers have only 13 bits, so that sums with them are exact.
        """
        b = self.b
        fraction = b.and_(b.lshr(noise, self._int(9)), self._int(0x7FFC00))
        return b.fsub(self._floats(b.or_(fraction, self._bits(self._float(top)))), self._float(top))

    def _fp16_by_f16c(self, value: Value, rounding: Value) -> Value:
        """Convert fp32 to fp16 bits with the x86 instruction, in the given rounding mode."""
        if self.lanes == 16 and self.avx512:
            spare = constant(I16, 16, 0), I16(-1)  # an unused fill value, and a mask of all lanes
            name, arguments = "llvm.x86.avx512.mask.vcvtps2ph.512", (value, rounding, *spare)
            parts = [call(self.b, name, self._of(I16), *arguments)]
        else:
            eights = (pick(self.b, value, range(at, at + 8)) for at in range(0, self.lanes, 8))
            name, eight = "llvm.x86.vcvtps2ph.256", ir.VectorType(I16, 8)
            parts = [call(self.b, name, eight, x, rounding) for x in eights]
        # Force the result into a register: converting straight to memory takes twice as long on AMD
        # Zen.
        parts = [
            self.b.asm(ir.FunctionType(x.type, [x.type]), "", "=x,0", [x], False) for x in parts
        ]
        return pick(self.b, parts[0], range(self.lanes), parts[-1])

    def _fp16_from_integers(self, half: Value) -> Value:
        """Convert fp16 bits, held in int32, to fp32 without fp16 instructions."""
        b = self.b
        size = b.and_(half, self._int(0x7FFF))
        bits = b.add(b.shl(size, self._int(FP16_DROPPED_BITS)), self._int(FP16_REBIAS))
        subnormal = b.fmul(b.sitofp(size, self._of(F32)), self._float(2.0**-24))
        bits = b.select(self._below(size, 0x400), self._bits(subnormal), bits)
        bits = b.select(self._below(size, FP16_INFINITY), bits, b.or_(bits, self._int(EXPONENT)))
        return self._floats(b.or_(bits, b.and_(b.shl(half, self._int(16)), self._int(SIGN))))

    def _fp16_with_integers(self, value: Value) -> Value:
        """Round fp32 to the nearest fp16 bits, held in int32, without fp16 instructions."""
        b = self.b
        size = unary(b, "fabs", value)
        bits = self._bits(size)
        half = self._shift_to_even(b.sub(bits, self._int(FP16_REBIAS)), FP16_DROPPED_BITS)
        half = b.select(self._below(half, FP16_INFINITY), half, self._int(FP16_INFINITY))
        # Above 0.5 fp32 has the spacing of fp16's subnormals, so the addition rounds for us.
        subnormal = b.and_(self._bits(b.fadd(size, self._float(0.5))), self._int(0x7FF))
        half = b.select(b.fcmp_ordered("<", size, self._float(FP16_MIN_NORMAL)), subnormal, half)
        half = b.select(self._below(bits, EXPONENT + 1), half, self._int(0x7E00))  # NaN
        return b.or_(half, b.lshr(b.and_(self._bits(value), self._int(SIGN)), self._int(16)))

    def _shift_to_even(self, bits: Value, shift: int) -> Value:
        """Shift integers right, rounding to nearest with ties to even."""
        b = self.b
        odd = b.and_(b.lshr(bits, self._int(shift)), self._int(1))
        return b.lshr(b.add(b.add(bits, self._int(2 ** (shift - 1) - 1)), odd), self._int(shift))

    def _below(self, bits: Value, bound: int) -> Value:
        return self.b.icmp_unsigned("<", bits, self._int(bound))

    def _of(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType(element, self.lanes)

    def _int(self, value: int) -> ir.Constant:
        return constant(I32, self.lanes, value)

    def _float(self, value: float) -> ir.Constant:
        return constant(F32, self.lanes, value)

    def _bits(self, value: Value) -> Value:
        return self.b.bitcast(value, self._of(I32))

    def _floats(self, bits: Value) -> Value:
        return self.b.bitcast(bits, self._of(F32))
