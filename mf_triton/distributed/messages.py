"""The format of the messages in which workers send each other rows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mf_triton.ops.tables import Packed, Table

# In int32 words. The header, the rows' data and a whole message are multiples of this, so that a
# GPU can move the data 16 bytes at a time. The header holds the length of `steps`, and then the
# number of rows in each tier.
ALIGNMENT = 4


class Message(NamedTuple):
    """A flat buffer of int32 words, and views of the parts of that buffer."""

    words: Tensor
    rows: Tensor  # global row numbers
    steps: Tensor  # the number of steps that each row took; empty in an owner's reply
    packed: Packed  # the rows bit for bit, or their changes in fp32

    @classmethod
    def read(cls, words: Tensor, table: Table) -> "Message":
        """Parse received words into views, without copying. `table` gives the rows' formats."""
        steps, *counts = words[: 1 + len(table.pools)].tolist()
        return cls._viewing(words, table, steps, counts)

    @classmethod
    def blank(cls, rows: Tensor, steps: Tensor, table: Table, counts: Sequence[int]) -> "Message":
        """Return a message with room for `counts` rows in each tier. The caller fills `packed`."""
        words = rows.new_empty(sum(_sizes(table, len(steps), counts)), dtype=torch.int32)
        words[:ALIGNMENT] = words[-ALIGNMENT:] = 0
        words[: 1 + len(counts)] = torch.tensor([len(steps), *counts])
        message = cls._viewing(words, table, len(steps), counts)
        message.rows.copy_(rows)
        message.steps.copy_(steps)
        return message

    @classmethod
    def of(cls, rows: Tensor, steps: Tensor, table: Table, slots: Tensor) -> "Message":
        """Return a message of the table's rows at `slots`, whose global numbers are `rows`."""
        counts = table.row_tiers.index_select(0, slots).bincount(minlength=len(table.pools))
        message = cls.blank(rows, steps, table, counts.tolist())
        table.pack(slots, message.packed)
        return message

    @classmethod
    def _viewing(cls, words: Tensor, table: Table, steps: int, counts: Sequence[int]) -> "Message":
        """Split words into a message's views, for `steps` step counts and `counts` rows by tier."""
        _, *parts, rows, taken, _ = words.split(_sizes(table, steps, counts))
        pools = [
            part.view(pool.dtype).view(-1, pool.shape[1])
            for part, pool in zip(parts, table.pools, strict=False)
        ]
        columns = [part.view(torch.float32) for part in parts[len(pools) :]]
        return cls(words, rows, taken, Packed(pools, columns))


def _sizes(table: Table, steps: int, counts: Sequence[int]) -> list[int]:
    """Return the size in words of each part of a message.

    The parts are the header, each tier's rows, each column, the row numbers, the steps and padding.
    """
    sizes = [count * table.row_bytes(tier) // 4 for tier, count in enumerate(counts)]
    sizes += [sum(counts)] * (len(table.columns) + 1) + [steps]
    return [ALIGNMENT, *sizes, -sum(sizes) % ALIGNMENT]
