"""fp32 arithmetic that leaves a user's decay until the run ends.

After n steps a lane holds p / keep^n, where keep = 1 - lr reg. That takes a step from six
multiplications a value to three. The powers come from a table, as a division would stall the step.
"""

from typing import Any, NamedTuple

import numpy as np

from mf_triton.cpu.arithmetic import Fp32Rule, backward, gradients, stepped, unscaled

LARGEST_DECAY = 0.5  # lr reg; with more, 1 / keep^n could overflow within a run
SCALE, NEXT_SCALE, PULL_P, PULL_Q = range(4)


class Lazy(NamedTuple):
    keep: np.float32
    powers: Any  # (run length, 4) fp32


class LazyRule(NamedTuple):
    e: Any
    reg: Any
    keep: Any
    scale: Any
    next_scale: Any
    pull_p: Any
    pull_q: Any


def lazy(lr: float, reg: float, run_length: int) -> Lazy:
    keep = 1 - lr * reg
    scales = keep ** np.arange(run_length)
    columns = scales, scales * keep, lr / (scales * keep), lr * scales
    return Lazy(np.float32(keep), np.stack(columns, axis=1, dtype=np.float32))


@backward.register(Lazy)
def _backward(
    arithmetic: Any, p: Any, q: Any, e: Any, reg: Any, nth: Any, key: Any, totals: Any
) -> Any:
    powers = arithmetic.powers[nth]
    pulls = e * powers[PULL_P], e * powers[PULL_Q]
    return LazyRule(e, reg, arithmetic.keep, powers[SCALE], powers[NEXT_SCALE], *pulls)


@gradients.register(LazyRule)
def _gradients(rule: Any, p: Any, q: Any) -> Any:
    return gradients(Fp32Rule(rule.e, rule.reg), rule.scale * p, q)


@stepped.register(LazyRule)
def _stepped(rule: Any, p: Any, q: Any, lr: Any) -> Any:
    return p + rule.pull_p * q, rule.keep * q + rule.pull_q * p


@unscaled.register(LazyRule)
def _unscaled(rule: Any, held: Any) -> Any:
    return rule.next_scale * held
