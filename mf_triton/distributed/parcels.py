"""The message in which rows travel."""

from typing import NamedTuple

import torch
from torch import Tensor

from mf_triton.precision.tables import FactorTable, Stored


class Parcel(NamedTuple):
    """A flat int32 message, and views of its parts."""

    message: Tensor
    rows: Tensor  # their numbers among all rows
    steps: Tensor  # that each took; empty in an owner's reply
    stored: Stored  # the rows bit for bit, or their changes in fp32

    @classmethod
    def unpack(cls, message: Tensor, table: FactorTable) -> "Parcel":
        (n, counted, narrow), width = message[:3].tolist(), table.width
        rows, steps, biases, narrow_bits, wide_bits = message[3:].split(
            [n, counted, n, narrow * width // 2, (n - narrow) * width]
        )
        stored = Stored(
            biases.view(torch.float32),
            narrow_bits.view(table.narrow.dtype).view(-1, width),
            wide_bits.view(torch.float32).view(-1, width),
        )
        return cls(message, rows, steps, stored)

    @classmethod
    def blank(cls, rows: Tensor, steps: Tensor, table: FactorTable, narrow: int = 0) -> "Parcel":
        """A parcel whose `stored`, with so many 16-bit rows, is still to be written."""
        n = len(rows)
        size = 3 + 2 * n + len(steps) + (2 * n - narrow) * table.width // 2
        message = rows.new_empty(size, dtype=torch.int32)
        message[:3] = torch.tensor([n, len(steps), narrow])
        parcel = cls.unpack(message, table)
        parcel.rows.copy_(rows)
        parcel.steps.copy_(steps)
        return parcel

    @classmethod
    def pack(cls, rows: Tensor, steps: Tensor, table: FactorTable, slots: Tensor) -> "Parcel":
        """A parcel of the table's rows at some slots."""
        parcel = cls.blank(rows, steps, table, int(table.is_narrow(slots).sum()))
        table.extract(slots, parcel.stored)
        return parcel
