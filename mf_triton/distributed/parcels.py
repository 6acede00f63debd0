"""The message in which rows travel."""

from typing import NamedTuple

import torch
from torch import Tensor

from mf_triton.precision.tables import FactorTable, Stored

# Words. The header, the rows' bits and a whole message are multiples of this, so that a GPU can
# move the bits 16 bytes at a time.
ALIGNMENT = 4


class Parcel(NamedTuple):
    """A flat int32 message, and views of its parts."""

    message: Tensor
    rows: Tensor  # their numbers among all rows
    steps: Tensor  # that each took; empty in an owner's reply
    stored: Stored  # the rows bit for bit, or their changes in fp32

    @classmethod
    def unpack(cls, message: Tensor, table: FactorTable) -> "Parcel":
        return cls._viewing(message, table, *message[:3].tolist())

    @classmethod
    def blank(cls, rows: Tensor, steps: Tensor, table: FactorTable, narrow: int = 0) -> "Parcel":
        """A parcel whose `stored`, with so many 16-bit rows, is still to be written."""
        counts = len(rows), len(steps), narrow
        message = rows.new_empty(sum(_sizes(table, *counts)), dtype=torch.int32)
        message[-ALIGNMENT:] = 0
        message[:ALIGNMENT] = torch.tensor([*counts, 0])
        parcel = cls._viewing(message, table, *counts)
        parcel.rows.copy_(rows)
        parcel.steps.copy_(steps)
        return parcel

    @classmethod
    def pack(cls, rows: Tensor, steps: Tensor, table: FactorTable, slots: Tensor) -> "Parcel":
        """A parcel of the table's rows at some slots."""
        parcel = cls.blank(rows, steps, table, int(table.is_narrow(slots).sum()))
        table.extract(slots, parcel.stored)
        return parcel

    @classmethod
    def _viewing(cls, message: Tensor, table: FactorTable, *counts: int) -> "Parcel":
        _, narrow, wide, biases, rows, steps, _ = message.split(_sizes(table, *counts))
        stored = Stored(
            biases.view(torch.float32),
            narrow.view(table.narrow.dtype).view(-1, table.width),
            wide.view(torch.float32).view(-1, table.width),
        )
        return cls(message, rows, steps, stored)


def _sizes(table: FactorTable, rows: int, steps: int, narrow: int) -> list[int]:
    """In words: header, 16-bit rows, fp32 rows, biases, row numbers, steps and padding."""
    bits = narrow * table.width // 2, (rows - narrow) * table.width
    return [ALIGNMENT, *bits, rows, rows, steps, -(2 * rows + steps) % ALIGNMENT]
