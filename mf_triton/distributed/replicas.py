"""The shared rows of one side: a worker's copies, an owner's originals, and their messages.

Messages are flat int32, and name rows by their numbers among all rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mf_triton.distributed.arithmetic import Term, add, subtract
from mf_triton.distributed.shards import ABSENT
from mf_triton.precision.tables import FactorTable, Stored


class Changes(NamedTuple):
    """A message, and views of its parts."""

    message: Tensor
    rows: Tensor
    steps: Tensor
    change: Tensor  # (rows, factors + 1) fp32, the bias last

    @classmethod
    def unpack(cls, message: Tensor, factors: int) -> "Changes":
        n = len(message) // (factors + 3)
        rows, steps, change = message.split([n, n, n * (factors + 1)])
        return cls(message, rows, steps, change.view(torch.float32).view(n, factors + 1))

    @classmethod
    def blank(cls, rows: Tensor, steps: Tensor, factors: int) -> "Changes":
        """A message whose `change` is still to be written."""
        changes = cls.unpack(rows.new_empty(len(rows) * (factors + 3), dtype=torch.int32), factors)
        changes.rows.copy_(rows)
        changes.steps.copy_(steps)
        return changes


def pack_rows(rows: Tensor, stored: Stored) -> Tensor:
    """Rows as they are stored: their count, their 16-bit count, their numbers, and their bits."""
    parts = (part.flatten().view(torch.int32) for part in stored)
    return torch.cat([rows.new_tensor([len(rows), len(stored.narrow)]).int(), rows.int(), *parts])


def unpack_rows(message: Tensor, table: FactorTable) -> tuple[Tensor, Stored]:
    (n, narrow), width = message[:2].tolist(), table.width
    rows, biases, narrow_bits, wide_bits = message[2:].split(
        [n, n, narrow * width // 2, (n - narrow) * width]
    )
    return rows.long(), Stored(
        biases.view(torch.float32),
        narrow_bits.view(table.narrow.dtype).view(-1, width),
        wide_bits.view(torch.float32).view(-1, width),
    )


class _Slots:
    """Finds where each of some ascending rows stands among them."""

    def __init__(self, rows: Tensor) -> None:
        self._slots = rows.new_zeros(int(rows[-1]) + 1 if len(rows) else 0, dtype=torch.int32)
        self._slots[rows] = torch.arange(len(rows), device=rows.device).int()

    def __call__(self, rows: Tensor) -> Tensor:
        return self._slots.index_select(0, rows).long()


class Originals:
    """The shared rows that this worker owns, stored as the workers store them."""

    def __init__(self, table: FactorTable, side: dict[str, Tensor], rank: int) -> None:
        local = (side["shared"] & (side["owners"] == rank)).nonzero()[:, 0]
        self.rows, self.copies = side["held"][local], side["copies"]
        self.table, self.slots = table.subset(local), _Slots(self.rows)

    def held_by(self, worker: int) -> Tensor:
        return self.copies[worker] != ABSENT

    def pack(self, slots: Tensor) -> Tensor:
        return pack_rows(self.rows[slots], self.table.extract(slots))


class Copies:
    """This worker's shared rows.

    Attributes:
        base: what they were when they were last received or rebased.
    """

    def __init__(self, table: FactorTable, side: dict[str, Tensor], workers: int) -> None:
        self.table, self._workers = table, workers
        self._local = side["shared"].nonzero()[:, 0]
        self._rows, self._owners = side["held"][self._local], side["owners"][self._local]
        self.base, self._slots = table.subset(self._local), _Slots(self._rows)

    def changes(self, steps: Tensor) -> list[Changes]:
        """For each owner, how the rows that took steps differ from their base."""
        steps, found = steps[self._local], []
        for owner in range(self._workers):
            slots = ((steps > 0) & (self._owners == owner)).nonzero()[:, 0]
            found.append(Changes.blank(self._rows[slots], steps[slots], self.table.factors))
            subtract(self.table, self._local[slots], self.base, slots, found[-1].change)
        return found

    def rebase(self, rows: Tensor) -> None:
        """Count these rows' changes as given, for a worker that trains on before they return."""
        slots = self._slots(rows)
        self.base.insert(slots, self.table.extract(self._local[slots]))

    def receive(self, message: Tensor) -> Tensor:
        """Take an owner's rows. Returns their slots."""
        rows, stored = unpack_rows(message, self.table)
        slots = self._slots(rows)
        self.table.insert(self._local[slots], stored)
        self.base.insert(slots, stored)
        return slots

    def restore(self, received: Tensor, unseen: Changes, random: torch.Generator) -> None:
        """Put back on the slots just received the changes that their owner had not yet seen."""
        arrived = torch.zeros(len(self._rows), device=received.device).index_fill_(0, received, 1)
        slots = self._slots(unseen.rows)
        add(self.table, [Term(self._local[slots], unseen.change, arrived[slots])], random)
