"""The kinds of arithmetic for an SGD step. The `precision` setting gives format and rounding."""

from typing import NamedTuple

# The largest scale of a fixed-point grid. The product of two such scales stays finite.
FINEST_SCALE = 2.0**60
# The number of steps between an adaptive quantiser's checks is patience / max(DIFF_WEIGHT diff^2,
# drift) - INTERVAL_LEAD, and at most LONGEST_INTERVAL.
DIFF_WEIGHT, INTERVAL_LEAD, LONGEST_INTERVAL = 100.0, 2.0, 1024.0


class Plain(NamedTuple):
    """Computes the step in fp32."""

    unused: float = 0.0  # A kernel cannot be passed an empty tuple.


class LossScaled(NamedTuple):
    """Computes the step in a 16-bit format, with gradients multiplied by `scale` while in it."""

    scale: float


class FixedPoint(NamedTuple):
    """Computes the step on a fixed-point grid that is fitted afresh to every row."""

    limit: float  # 2^(bits - 1)


class Adaptive(NamedTuple):
    """Computes the step on grids of 8 or 16 bits, which each lane refits at its own intervals."""

    tolerance: float  # 8 bits are enough while the quantisation error `diff` is at most this
    momentum: float  # the newest value's weight in the moving range
    patience: float  # the numerator of the interval between checks
    eager_share: float  # every step is a check in this leading share of the epoch


Arithmetic = Plain | LossScaled | FixedPoint | Adaptive
