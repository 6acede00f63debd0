"""The arithmetic of `mpt`: 16-bit operands and results, with a loss scale."""

import triton
import triton.language as tl

from mf_triton.ops.triton.rounding import nearest
from mf_triton.ops.triton.tiles import row_sum


@triton.jit
def loss_scaled(
    p: tl.tensor,
    q: tl.tensor,
    r: tl.tensor,
    bias: tl.tensor,
    reg: tl.tensor,
    scale: tl.tensor,
    V: tl.constexpr,
) -> tl.tuple:
    """Return e, g_p and g_q in the arithmetic of `mpt`, and whether the step overflowed.

    The gradients of a step that overflowed are computed in fp32 instead.
    """
    x, y = nearest(p, V), nearest(q, V)
    e = nearest(r, V) - nearest(row_sum(nearest(x * y, V)), V) - bias
    big_e, big_reg = nearest(scale * e, V), nearest(tl.zeros_like(e) + scale * reg, V)
    g_p = nearest(big_e * y - nearest(big_reg * x, V), V)
    g_q = nearest(big_e * x - nearest(big_reg * y, V), V)
    overflowed = row_sum(g_p * 0.0 + g_q * 0.0) != 0.0  # an infinity makes this NaN
    g_p = tl.where(overflowed, e * q - reg * p, g_p * (1.0 / scale))
    g_q = tl.where(overflowed, e * p - reg * q, g_q * (1.0 / scale))
    return e, g_p, g_q, overflowed
