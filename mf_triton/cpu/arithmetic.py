"""The operations that an arithmetic supplies to the SGD kernel, and their fp32 forms.

An arithmetic is a named tuple, and its class picks the code at compile time. `totals` is the
hand's `Tally.totals`, and `key` the step's rounding noise.
"""

from typing import Any, NamedTuple

from mf_triton.cpu.jit import by_kind, inlined
from mf_triton.cpu.rows import put, wide, zeros
from mf_triton.cpu.vectors import pin, total


class Fp32(NamedTuple):
    unused: int = 0  # Numba cannot pass an empty named tuple


class Fp32Rule(NamedTuple):
    e: Any
    reg: Any


@by_kind
def residual(
    arithmetic: Any, p: Any, q: Any, products: Any, rating: Any, key: Any, totals: Any
) -> Any:
    """The forward pass, rating - p.q, as a number and a vector whose total is to be taken from it.

    `products` add up to p.q in fp32.
    """
    return rating, products


@by_kind
def backward(
    arithmetic: Any, p: Any, q: Any, e: Any, reg: Any, nth: Any, key: Any, totals: Any
) -> Any:
    """Prepare the backward pass of a run's nth step: the rule that each vector then follows."""
    return Fp32Rule(e, reg)


@by_kind
def gradients(rule: Any, p: Any, q: Any) -> Any:
    """g_p and g_q for one vector of each row."""
    return rule.e * q - rule.reg * p, rule.e * p - rule.reg * q


@by_kind
def stepped(rule: Any, p: Any, q: Any, lr: Any) -> Any:
    """One vector of each row after the step."""
    g_p, g_q = gradients(rule, p, q)
    return p + lr * g_p, q + lr * g_q


@by_kind
def unscaled(rule: Any, held: Any) -> Any:
    """The true value of the user's row, or of a product with it, from what `stepped` gave."""
    return held


@inlined
def gather_statistics(rule: Any, p: Any, q: Any, user_sums: Any, item_sums: Any) -> None:
    """Add a step's gradients, and last their squared norms, to its two groups' sums."""
    s_p, s_q = wide(p, user_sums.ctypes.data), wide(p, item_sums.ctypes.data)
    n_p = n_q = zeros(p)
    for c in range(len(p)):
        g_p, g_q = gradients(rule, p[c], q[c])
        put(s_p, c, s_p[c] + g_p, 0)
        put(s_q, c, s_q[c] + g_q, 0)
        n_p, n_q = n_p + g_p * g_p, n_q + g_q * g_q
        pin(n_p)
        pin(n_q)
    user_sums[-1] += total(n_p)
    item_sums[-1] += total(n_q)
