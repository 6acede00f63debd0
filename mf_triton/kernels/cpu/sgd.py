"""The step, for a rating r of the user row p and the item row q. `pipeline` is the loop around it.

Functions marked `by_kind` are written here for fp32, and another arithmetic registers its own.
p and q are whole rows where they are typed `Row`, and otherwise one vector of each.
"""

from typing import NamedTuple

import numpy as np

from mf_triton.kernels.cpu.aliases import Float, Floats, Key, Kind, Position, Record, Rule
from mf_triton.kernels.cpu.jit import by_kind, inlined
from mf_triton.kernels.cpu.rows import Row, put, wide, zeros
from mf_triton.kernels.cpu.vectors import Vector, here, pin, total


class Terms(NamedTuple):
    """An error whose last additions are still to be done."""

    r_less_biases: Float  # r - (b_u + b_i)
    scale: Float
    products: Vector  # which add up to p.q / scale
    arithmetic: Kind  # as `forward` left it


class Rates(NamedTuple):
    user: Float
    item: Float


class PlainRule(NamedTuple):
    e: Float
    reg: Float


@inlined
def error(terms: Terms) -> Float:
    p_dot_q = terms.scale * total(here(terms.products))
    e = terms.r_less_biases - p_dot_q
    return here(e)


@by_kind
def gradients(rule: Rule, p: Vector, q: Vector) -> tuple[Vector, Vector]:
    e, reg = rule
    g_p = e * q - reg * p
    g_q = e * p - reg * q
    return g_p, g_q


@by_kind
def stepped(rule: Rule, p: Vector, q: Vector, lr: Rates) -> tuple[Vector, Vector]:
    g_p, g_q = gradients(rule, p, q)
    return p + lr.user * g_p, q + lr.item * g_q


@inlined
def step_biases(user: Record, item: Record, e: Float, lr: Rates, reg: Float) -> None:
    user.bias = (np.float32(1) - lr.user * reg) * user.bias + lr.user * e
    item.bias = (np.float32(1) - lr.item * reg) * item.bias + lr.item * e


@by_kind
def forward(
    arithmetic: Kind, p: Row, q: Row, products: Vector, r: Float, key: Key, totals: Floats
) -> tuple[Float, Vector, Kind]:
    """r - p.q, as a number and a vector whose total is to be taken from it.

    Last comes the arithmetic, with whatever `backward` can use again. `products` add up to p.q in
    fp32. `totals` is where to count, as in `contract.TOTALS`.
    """
    return r, products, arithmetic


@by_kind
def backward(
    arithmetic: Kind, p: Row, q: Row, e: Float, reg: Float, nth: Position, key: Key, totals: Floats
) -> Rule:
    """Prepare the backward pass of a run's nth step: the rule that each vector then follows."""
    return PlainRule(e, reg)


@by_kind
def user_row(arithmetic: Kind, storage: Row, spare: Floats) -> Row:
    """Where a user's row stays, in fp32, during a run."""
    return wide(storage, spare.ctypes.data)


@by_kind
def unscaled(rule: Rule, value: Vector) -> Vector:
    """The true value of the user's row, or of a product with it, from what `stepped` gave."""
    return value


@inlined
def gather_statistics(rule: Rule, p: Row, q: Row, user_sums: Floats, item_sums: Floats) -> None:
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
