"""The formats that rows are stored in, and how values are rounded to them."""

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
    """A 16-bit format and a rounding, for the rows or else for the arithmetic."""

    format: Format = Format.FP16
    stochastic: bool = False

    @classmethod
    def parse(cls, name: str) -> "Precision":
        return cls(Format[name[:4].upper()], name.endswith("_sr"))

    @property
    def tiers(self) -> tuple[Format, ...]:
        """The formats that a group of rows climbs through. The last is always fp32."""
        return self.format, Format.FP32


def padded_width(factors: int) -> int:
    return -(-factors // ROW_MULTIPLE) * ROW_MULTIPLE
