"""The formats that rows are stored in, and how values are rounded to them."""

from dataclasses import dataclass
from enum import IntEnum

ROW_MULTIPLE = 8  # Rows are padded with zeros to this, so that they load as whole vectors.
NOISE_PERIOD = 8  # Columns this far apart share their rounding noise: one register holds it.
NOISE_STRIDE = 0x9E3779B9  # 2^32 / golden ratio, which spreads a row's noise evenly.
INT8_TOP = 127  # An int8 row's scale is its largest magnitude over this.
SCALE_BYTES = 4  # In a pool, an int8 row is followed by its scale in fp32.


class Format(IntEnum):
    """Files record these numbers."""

    FP32 = 0
    FP16 = 1
    BF16 = 2
    INT8 = 3

    @property
    def bits(self) -> int:
        return {Format.FP32: 32, Format.INT8: 8}.get(self, 16)

    def row_bytes(self, width: int) -> int:
        return width * self.bits // 8 + SCALE_BYTES * (self == Format.INT8)


@dataclass(frozen=True)
class Precision:
    """A narrow format, for the rows or else for the arithmetic, and the rounding to 16 bits.

    Training always rounds int8 rows stochastically.
    """

    format: Format = Format.FP16
    stochastic: bool = False

    @classmethod
    def parse(cls, name: str) -> "Precision":
        return cls(Format[name[:4].upper()], name.endswith("_sr"))

    @property
    def tiers(self) -> tuple[Format, ...]:
        """The formats that a group of rows climbs through. The last is always fp32."""
        return self.format, *[Format.FP16] * (self.format == Format.INT8), Format.FP32


def padded_width(factors: int) -> int:
    return -(-factors // ROW_MULTIPLE) * ROW_MULTIPLE
