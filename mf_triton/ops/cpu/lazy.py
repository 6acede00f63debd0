"""The fp32 arithmetic that defers a user's weight decay until the end of the run.

After n steps a lane holds p / keep^n, where keep = 1 - lr reg. That takes a step from six
multiplications a value to three. The powers come from a table, as a division would stall the step.
"""

from typing import NamedTuple

import numpy as np

from mf_triton.ops.cpu.aliases import Float, Floats, Key, Kind, Position, Rule
from mf_triton.ops.cpu.rows import Row, held
from mf_triton.ops.cpu.sgd import (
    PlainRule,
    Rates,
    backward,
    gradients,
    stepped,
    unscaled,
    user_row,
)
from mf_triton.ops.cpu.vectors import Vector

LARGEST_DECAY = 0.5  # the limit on lr * reg; above it, 1 / keep^n could overflow within a run
SCALE, NEXT_SCALE, PULL_P, PULL_Q = range(4)


class Lazy(NamedTuple):
    keep: np.float32  # 1 - lr * reg for an item's row, whose decay is not deferred
    powers: Floats  # (run length, 4) fp32: SCALE, NEXT_SCALE, PULL_P and PULL_Q for each step


class LazyRule(NamedTuple):
    """The coefficients of one step, whose update is p += pull_p q and q = keep q + pull_q p.

    The true user row is the held p times `scale` before the step, and times `next_scale` after it.
    """

    e: Float
    reg: Float
    keep: Float
    scale: Float
    next_scale: Float
    pull_p: Float
    pull_q: Float


def lazy(user_lr: float, item_lr: float, reg: float, run_length: int) -> Lazy:
    """Build the lazy arithmetic, with its coefficients for each step of a run."""
    keep = 1 - user_lr * reg
    scales = keep ** np.arange(run_length)
    columns = scales, scales * keep, user_lr / (scales * keep), item_lr * scales
    return Lazy(np.float32(1 - item_lr * reg), np.stack(columns, axis=1, dtype=np.float32))


@user_row.register(Lazy)
def _user_row(arithmetic: Kind, storage: Row, spare: Floats) -> Row:
    return held(storage, spare)  # Other arithmetics have no registers to spare for the row.


@backward.register(Lazy)
def _backward(
    arithmetic: Kind, p: Row, q: Row, e: Float, reg: Float, nth: Position, key: Key, totals: Floats
) -> Rule:
    powers = arithmetic.powers[nth]
    pulls = e * powers[PULL_P], e * powers[PULL_Q]
    return LazyRule(e, reg, arithmetic.keep, powers[SCALE], powers[NEXT_SCALE], *pulls)


@gradients.register(LazyRule)
def _gradients(rule: Rule, p: Vector, q: Vector) -> tuple[Vector, Vector]:
    return gradients(PlainRule(rule.e, rule.reg), rule.scale * p, q)


@stepped.register(LazyRule)
def _stepped(rule: Rule, p: Vector, q: Vector, lr: Rates) -> tuple[Vector, Vector]:
    return p + rule.pull_p * q, rule.keep * q + rule.pull_q * p


@unscaled.register(LazyRule)
def _unscaled(rule: Rule, value: Vector) -> Vector:
    return rule.next_scale * value
