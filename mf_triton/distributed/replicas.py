"""The shared rows of one side: a worker's copies, and an owner's originals."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mf_triton.distributed.messages import Message
from mf_triton.distributed.shards import ABSENT, Ownership
from mf_triton.kernels.changes import Term, add, subtract
from mf_triton.storage.tables import Table


class _Slots:
    """Finds where each of some ascending rows stands among them."""

    def __init__(self, rows: Tensor) -> None:
        self._slots = rows.new_zeros(int(rows[-1]) + 1 if len(rows) else 0, dtype=torch.int32)
        self._slots[rows] = torch.arange(len(rows), device=rows.device).int()

    def __call__(self, rows: Tensor) -> Tensor:
        return self._slots.index_select(0, rows).long()


class Originals:
    """The shared rows that this worker owns, stored as the workers store them."""

    def __init__(self, table: Table, side: Ownership, rank: int) -> None:
        self._local = local = (side.shared & (side.owners == rank)).nonzero()[:, 0]
        self.rows, self.copies = side.held[local], side.copies
        self.table, self.slots = table.subset(local), _Slots(self.rows)

    def renew(self, table: Table) -> None:
        """From this worker's own copies."""
        self.table.unpack(self.slots(self.rows), table.pack(self._local))

    def held_by(self, worker: int) -> Tensor:
        return self.copies[worker] != ABSENT

    def pack(self, slots: Tensor) -> Tensor:
        return Message.of(self.rows.index_select(0, slots), slots[:0], self.table, slots).words


class Copies:
    """This worker's shared rows, when they equal their originals whenever a span starts.

    An owner can then work out the changes itself, so a row travels in as few bits as it is stored.
    """

    def __init__(self, table: Table, side: Ownership, workers: int) -> None:
        self.table, self._workers = table, workers
        self._local = side.shared.nonzero()[:, 0]
        self._rows, self._owners = side.held[self._local], side.owners[self._local]
        self._slots = _Slots(self._rows)

    def progress(self, steps: Tensor) -> list[Message]:
        """For each owner, the rows that took steps."""
        return [
            Message.of(rows, taken, self.table, local)
            for _, rows, local, taken in self._touched(steps)
        ]

    def receive(self, message: Message) -> None:
        """Take an owner's rows."""
        self.table.unpack(self._local.index_select(0, self._slots(message.rows)), message.packed)

    def _touched(self, steps: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """For each owner: the slots that took steps, their rows, local rows and steps."""
        steps = steps.index_select(0, self._local)
        for owner in range(self._workers):
            slots = ((steps > 0) & (self._owners == owner)).nonzero()[:, 0]
            yield slots, *(x.index_select(0, slots) for x in (self._rows, self._local, steps))


class DriftingCopies(Copies):
    """Copies whose originals move on without them.

    Attributes:
        base: what they were when they were last received or rebased.
    """

    def __init__(self, table: Table, side: Ownership, workers: int) -> None:
        super().__init__(table, side, workers)
        self.base = table.subset(self._local)

    def progress(self, steps: Tensor) -> list[Message]:
        """For each owner, how the rows that took steps differ from their base."""
        messages, lower_tiers = [], [0] * (len(self.table.pools) - 1)
        for slots, rows, local, taken in self._touched(steps):
            messages.append(Message.blank(rows, taken, self.table, [*lower_tiers, len(rows)]))
            subtract(self.table, local, self.base, slots, messages[-1].packed)
        return messages

    def receive(self, message: Message) -> None:
        super().receive(message)
        self.base.unpack(self._slots(message.rows), message.packed)

    def catch_up(
        self, received: Message | None, unseen: Message | None, random: torch.Generator
    ) -> None:
        """Take an owner's rows, and put back on them the changes that it had not yet seen.

        Those changes then count as given, since this worker trains on before they return.
        """
        stale = torch.zeros(len(self._rows), dtype=torch.bool, device=self.table.device)
        if received:
            super().receive(received)
            stale[self._slots(received.rows)] = True
        if unseen:
            slots = self._slots(unseen.rows)
            if received:
                add(
                    self.table,
                    [Term(self._local[slots], unseen.packed, stale[slots].float())],
                    random,
                )
            stale[slots] = True
        slots = stale.nonzero()[:, 0]
        self.base.unpack(slots, self.table.pack(self._local[slots]))
