"""Number formats and arithmetics: the compile-time choices that both back ends share."""

from dataclasses import dataclass
from enum import IntEnum

ROW_MULTIPLE = 8  # Rows are padded with zeros to this, so that they load as whole vectors.
NOISE_PERIOD = 8  # Columns this far apart share their rounding noise: one register holds it.
NOISE_STRIDE = 0x9E3779B9  # 2^32 / golden ratio, which spreads a row's noise evenly.


class Format(IntEnum):
    FP32 = 0
    FP16 = 1
    BF16 = 2


@dataclass(frozen=True)
class Precision:
    """A 16-bit format, and how values are rounded."""

    format: Format = Format.FP16
    stochastic: bool = False

    @classmethod
    def parse(cls, name: str) -> "Precision":
        return cls(Format[name[:4].upper()], name.endswith("_sr"))


@dataclass(frozen=True)
class Plain:
    """The step in fp32."""


@dataclass(frozen=True)
class LossScaled:
    """The step in a 16-bit format, with the gradients scaled up while they are in it."""

    format: Format
    scale: float


@dataclass(frozen=True)
class FixedPoint:
    """The step on a grid of `bits` bits, fitted afresh to every row."""

    bits: int
    stochastic: bool


@dataclass(frozen=True)
class Adaptive:
    """The step on grids of 8 or 16 bits, which each lane refits at intervals of its own."""

    stochastic: bool
    tolerance: float  # 8 bits are enough while `diff` is at most this
    momentum: float  # the newest value's weight in the moving range
    patience: float  # the numerator of the interval between checks
    eager_share: float  # every step is a check in this leading share of the epoch


Arithmetic = Plain | LossScaled | FixedPoint | Adaptive

FINEST_SCALE = 2.0**60  # of a fixed-point grid, so that the product of two stays finite
# The interval of an adaptive quantiser: patience / max(DIFF_WEIGHT diff^2, drift) - LEAD.
DIFF_WEIGHT, INTERVAL_LEAD, LONGEST_INTERVAL = 100.0, 2.0, 1024.0


def padded_width(factors: int) -> int:
    return -(-factors // ROW_MULTIPLE) * ROW_MULTIPLE
