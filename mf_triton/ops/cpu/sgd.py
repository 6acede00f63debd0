"""The SGD step for a rating r, with user row p and item row q. `pipeline` is the loop around it.

Functions marked `by_kind` are written here for fp32, and another arithmetic registers its own.
p and q are whole rows where they are typed `Row`, and otherwise one vector of each.
"""

from typing import NamedTuple

import numpy as np

from mf_triton.ops.cpu.aliases import Float, Floats, Key, Kind, Position, Record, Rule
from mf_triton.ops.cpu.jit import by_kind, inlined
from mf_triton.ops.cpu.rows import Row, put, wide, zeros
from mf_triton.ops.cpu.vectors import Vector, here, pin, total


class Terms(NamedTuple):
    """The terms of a prediction error, which `error` adds up later to avoid stalling the core."""

    r_less_biases: Float  # r - (b_u + b_i)
    scale: Float
    products: Vector  # partial sums, whose total is p.q / scale
    arithmetic: Kind  # as `forward` left it


class Rates(NamedTuple):
    """The learning rate of each side."""

    user: Float
    item: Float


class PlainRule(NamedTuple):
    """The inputs of an fp32 update: the prediction error and the weight decay."""

    e: Float
    reg: Float


@inlined
def error(terms: Terms) -> Float:
    """Add up the terms, and return the error r - (p.q + b_u + b_i)."""
    p_dot_q = terms.scale * total(here(terms.products))
    e = terms.r_less_biases - p_dot_q
    return here(e)


@by_kind
def gradients(rule: Rule, p: Vector, q: Vector) -> tuple[Vector, Vector]:
    """Return the descent directions (the negative gradients) for one vector of p and of q."""
    e, reg = rule
    g_p = e * q - reg * p
    g_q = e * p - reg * q
    return g_p, g_q


@by_kind
def stepped(rule: Rule, p: Vector, q: Vector, lr: Rates) -> tuple[Vector, Vector]:
    """Return one vector of p and one of q after the update."""
    g_p, g_q = gradients(rule, p, q)
    return p + lr.user * g_p, q + lr.item * g_q


@inlined
def step_biases(user: Record, item: Record, e: Float, lr: Rates, reg: Float) -> None:
    """Take an SGD step on the user's and the item's bias, in place."""
    user.bias = (np.float32(1) - lr.user * reg) * user.bias + lr.user * e
    item.bias = (np.float32(1) - lr.item * reg) * item.bias + lr.item * e


@by_kind
def forward(
    arithmetic: Kind, p: Row, q: Row, products: Vector, r: Float, key: Key, totals: Floats
) -> tuple[Float, Vector, Kind]:
    """Run the forward pass, and return (a number, a vector, the arithmetic).

    The number minus the vector's total is r - p.q. The returned arithmetic carries whatever
    `backward` can reuse. The argument `products` adds up to p.q in fp32, and `totals` has the
    counters that `contract.TOTALS` names.
    """
    return r, products, arithmetic


@by_kind
def backward(
    arithmetic: Kind, p: Row, q: Row, e: Float, reg: Float, nth: Position, key: Key, totals: Floats
) -> Rule:
    """Return the rule by which `gradients` and `stepped` treat each vector in a run's nth step."""
    return PlainRule(e, reg)


@by_kind
def user_row(arithmetic: Kind, storage: Row, spare: Floats) -> Row:
    """Return the fp32 working row that holds a user's factors during a run."""
    return wide(storage, spare.ctypes.data)


@by_kind
def unscaled(rule: Rule, value: Vector) -> Vector:
    """Return the true value of a user vector from `stepped`, or of a product with one.

    Only the lazy arithmetic holds the user's row scaled, so the default changes nothing.
    """
    return value


@inlined
def gather_statistics(rule: Rule, p: Row, q: Row, user_sums: Floats, item_sums: Floats) -> None:
    """Add a step's gradients to its user's and its item's group sums, each (width + 1,) fp32.

    The last entry of each sum accumulates the gradients' squared norms.
    """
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
