"""The formats that rows are stored in, and how values are rounded to them."""

from dataclasses import dataclass
from enum import IntEnum

SIDES = ("user", "item")
ROW_MULTIPLE = 8  # Rows are zero-padded to a multiple of this, so they load as whole vectors.
NOISE_PERIOD = 8  # Columns this far apart share their rounding noise: one register holds it.
NOISE_STRIDE = 0x9E3779B9  # 2^32 / golden ratio, which spreads a row's noise evenly.
INT8_TOP = 127  # An int8 row's scale is its largest magnitude divided by this.
SCALE_BYTES = 4  # In a pool, an int8 row is followed by its scale in fp32.
MOST_FACTORS = MOST_GROUPS = 1024  # of a row, and of a table
COLDEST = 0.03  # the lowest temperature; below it the softmax's terms could overflow fp32


class Format(IntEnum):
    """A number format for rows. Saved files record these values, so they must not change."""

    FP32 = 0
    FP16 = 1
    BF16 = 2
    INT8 = 3

    @property
    def bits(self) -> int:
        return {Format.FP32: 32, Format.INT8: 8}.get(self, 16)

    def row_bytes(self, width: int) -> int:
        """Return the bytes that one row takes in a pool, including an int8 row's scale."""
        return width * self.bits // 8 + SCALE_BYTES * (self == Format.INT8)


@dataclass(frozen=True)
class Precision:
    """A narrow number format, and whether values are rounded to 16 bits stochastically.

    The method decides whether the format applies to the stored rows or to the arithmetic. Training
    always rounds int8 rows stochastically.
    """

    format: Format = Format.FP16
    stochastic: bool = False

    @classmethod
    def parse(cls, name: str) -> "Precision":
        """Parse a `precision` setting, such as "fp16", "bf16_sr" or "int8"."""
        return cls(Format[name[:4].upper()], name.endswith("_sr"))

    @property
    def tiers(self) -> tuple[Format, ...]:
        """Return the formats that a group is promoted through, in order. The last is fp32."""
        return self.format, *[Format.FP16] * (self.format == Format.INT8), Format.FP32


def padded_width(factors: int) -> int:
    """Return the number of factors, rounded up to a multiple of `ROW_MULTIPLE`."""
    return -(-factors // ROW_MULTIPLE) * ROW_MULTIPLE
