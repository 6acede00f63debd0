"""The message in which rows travel."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mf_triton.storage.tables import Packed, Table

# Words. The header, the rows' bits and a whole message are multiples of this, so that a GPU can
# move the bits 16 bytes at a time. The header counts the steps, then the rows in each tier.
ALIGNMENT = 4


class Message(NamedTuple):
    """Flat int32 words, and views of their parts."""

    words: Tensor
    rows: Tensor  # their numbers among all rows
    steps: Tensor  # that each took; empty in an owner's reply
    packed: Packed  # the rows bit for bit, or their changes in fp32

    @classmethod
    def read(cls, words: Tensor, table: Table) -> "Message":
        steps, *counts = words[: 1 + len(table.pools)].tolist()
        return cls._viewing(words, table, steps, counts)

    @classmethod
    def blank(cls, rows: Tensor, steps: Tensor, table: Table, counts: Sequence[int]) -> "Message":
        """A message whose `packed`, with so many rows in each tier, is still to be written."""
        words = rows.new_empty(sum(_sizes(table, len(steps), counts)), dtype=torch.int32)
        words[:ALIGNMENT] = words[-ALIGNMENT:] = 0
        words[: 1 + len(counts)] = torch.tensor([len(steps), *counts])
        message = cls._viewing(words, table, len(steps), counts)
        message.rows.copy_(rows)
        message.steps.copy_(steps)
        return message

    @classmethod
    def of(cls, rows: Tensor, steps: Tensor, table: Table, slots: Tensor) -> "Message":
        """A message of the table's rows at some slots."""
        counts = table.row_tiers.index_select(0, slots).bincount(minlength=len(table.pools))
        message = cls.blank(rows, steps, table, counts.tolist())
        table.pack(slots, message.packed)
        return message

    @classmethod
    def _viewing(cls, words: Tensor, table: Table, steps: int, counts: Sequence[int]) -> "Message":
        _, *parts, rows, taken, _ = words.split(_sizes(table, steps, counts))
        pools = [
            part.view(pool.dtype).view(-1, pool.shape[1])
            for part, pool in zip(parts, table.pools, strict=False)
        ]
        columns = [part.view(torch.float32) for part in parts[len(pools) :]]
        return cls(words, rows, taken, Packed(pools, columns))


def _sizes(table: Table, steps: int, counts: Sequence[int]) -> list[int]:
    """In words: header, each tier's rows, each column, row numbers, steps and padding."""
    sizes = [count * table.row_bytes(tier) // 4 for tier, count in enumerate(counts)]
    sizes += [sum(counts)] * (len(table.columns) + 1) + [steps]
    return [ALIGNMENT, *sizes, -sum(sizes) % ALIGNMENT]
