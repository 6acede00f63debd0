"""The arithmetics that a step can be taken in. `precision` gives their format and rounding."""

from typing import NamedTuple

FINEST_SCALE = 2.0**60  # of a fixed-point grid, so that the product of two stays finite
# The interval of an adaptive quantiser: patience / max(DIFF_WEIGHT diff^2, drift) - LEAD.
DIFF_WEIGHT, INTERVAL_LEAD, LONGEST_INTERVAL = 100.0, 2.0, 1024.0


class Plain(NamedTuple):
    """The step in fp32."""

    unused: float = 0.0  # A kernel cannot be passed an empty tuple.


class LossScaled(NamedTuple):
    """The step in a 16-bit format, with the gradients scaled up while they are in it."""

    scale: float


class FixedPoint(NamedTuple):
    """The step on a grid that is fitted afresh to every row."""

    limit: float  # 2^(bits - 1)


class Adaptive(NamedTuple):
    """The step on grids of 8 or 16 bits, which each lane refits at intervals of its own."""

    tolerance: float  # 8 bits are enough while `diff` is at most this
    momentum: float  # the newest value's weight in the moving range
    patience: float  # the numerator of the interval between checks
    eager_share: float  # every step is a check in this leading share of the epoch


Arithmetic = Plain | LossScaled | FixedPoint | Adaptive
