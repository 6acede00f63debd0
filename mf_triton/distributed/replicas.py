"""The shared rows of one side: a worker's copies, an owner's originals, and their messages.

Messages are flat int32, and name rows by their numbers among all rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mf_triton.distributed.shards import ABSENT
from mf_triton.precision.tables import FactorTable


class Changes(NamedTuple):
    rows: Tensor
    steps: Tensor
    change: Tensor  # (rows, factors + 1) fp32, the bias last

    def pack(self) -> Tensor:
        return torch.cat(
            [self.rows.int(), self.steps.int(), self.change.view(torch.int32).flatten()]
        )

    @classmethod
    def unpack(cls, message: Tensor, factors: int) -> "Changes":
        n = len(message) // (factors + 3)
        return cls(
            message[:n].long(),
            message[n : 2 * n],
            message[2 * n :].view(torch.float32).view(n, factors + 1),
        )


class Originals:
    """The shared rows that this worker owns, stored as the workers store them."""

    def __init__(self, table: FactorTable, side: dict[str, Tensor], rank: int) -> None:
        local = (side["shared"] & (side["owners"] == rank)).nonzero()[:, 0]
        self.rows, self.copies = side["held"][local], side["copies"]
        ends = torch.searchsorted(local, local.new_tensor(table.ends)).tolist()
        self.table = FactorTable(ends, table.promoted, table.factors, table.precision, table.device)
        self.table.write(torch.arange(len(local), device=table.device), table.read(local))

    def slots(self, rows: Tensor) -> Tensor:
        return torch.searchsorted(self.rows, rows)

    def held_by(self, worker: int) -> Tensor:
        return self.copies[worker] != ABSENT

    def add(self, slots: Tensor, change: Tensor, random: torch.Generator) -> None:
        """Add changes to distinct rows, rounding once."""
        self.table.write(slots, self.table.read(slots).add_(change), random)

    def pack(self, slots: Tensor) -> Tensor:
        """Rows as they are stored: their count, numbers, biases, 16-bit rows and fp32 rows."""
        table, places = self.table, self.table.places[slots]
        stored = (
            table.narrow.index_select(0, places[places >= 0]),
            table.wide.index_select(0, ~places[places < 0]),
        )
        parts = (x.flatten().view(torch.int32) for x in (table.biases[slots], *stored))
        return torch.cat([places.new_tensor([len(slots)]), self.rows[slots].int(), *parts])


class Copies:
    """This worker's shared rows, and what they were when their changes were last taken."""

    def __init__(self, table: FactorTable, side: dict[str, Tensor], workers: int) -> None:
        self.table, self._workers = table, workers
        self._local = side["shared"].nonzero()[:, 0]
        self._rows, self._owners = side["held"][self._local], side["owners"][self._local]
        self._base = table.read(self._local)

    def take_changes(self, steps: Tensor) -> list[Changes]:
        """For each owner, what has changed in the rows that took steps. Each is given once."""
        steps, taken = steps[self._local], []
        for owner in range(self._workers):
            slots = ((steps > 0) & (self._owners == owner)).nonzero()[:, 0]
            now = self.table.read(self._local[slots])
            taken.append(
                Changes(self._rows[slots], steps[slots], now - self._base.index_select(0, slots))
            )
            self._base.index_copy_(0, slots, now)
        return taken

    def receive(self, message: Tensor, unseen: Changes | None = None) -> None:
        """Take an owner's rows, and put back on them any changes that it had not yet seen."""
        table, n = self.table, int(message[0])
        rows = message[1 : 1 + n].long()
        slots = torch.searchsorted(self._rows, rows)
        local = self._local[slots]
        places = table.places[local]
        narrow, wide = places[places >= 0].long(), ~places[places < 0].long()
        _, biases, narrow_bits, wide_bits = message.split(
            [1 + n, n, len(narrow) * table.width // 2, len(wide) * table.width]
        )
        table.biases[local] = biases.view(torch.float32)
        table.narrow.index_copy_(
            0, narrow, narrow_bits.view(table.narrow.dtype).view(-1, table.width)
        )
        table.wide.index_copy_(0, wide, wide_bits.view(torch.float32).view(-1, table.width))
        if unseen is not None:
            both = torch.isin(unseen.rows, rows)
            again = self._local[torch.searchsorted(self._rows, unseen.rows[both])]
            table.write(again, table.read(again).add_(unseen.change[both]))
        self._base.index_copy_(0, slots, table.read(local))
