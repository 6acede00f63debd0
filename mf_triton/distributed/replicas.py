"""The rows of one side that several workers hold.

Each such row has one owner, which keeps its original, and every worker that holds the row trains a
copy. A slot is a row's index among a worker's originals, or among its copies.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from mf_triton.distributed.messages import Message
from mf_triton.distributed.shards import ABSENT, Ownership
from mf_triton.ops.changes import Term, add, subtract
from mf_triton.ops.tables import Table


class _Slots:
    """Maps global row numbers to their positions in an ascending list of rows."""

    def __init__(self, rows: Tensor) -> None:
        self._slots = rows.new_zeros(int(rows[-1]) + 1 if len(rows) else 0, dtype=torch.int32)
        self._slots[rows] = torch.arange(len(rows), device=rows.device).int()

    def __call__(self, rows: Tensor) -> Tensor:
        return self._slots.index_select(0, rows).long()


class Originals:
    """The master values of the shared rows that this worker owns, in the copies' own formats."""

    def __init__(self, table: Table, side: Ownership, rank: int) -> None:
        self._local = local = (side.shared & (side.owners == rank)).nonzero()[:, 0]
        self.rows, self.copies = side.held[local], side.copies
        self.table, self.slots = table.subset(local), _Slots(self.rows)

    def renew(self, table: Table) -> None:
        """Overwrite the originals with this worker's own copies of them in `table`."""
        self.table.unpack(self.slots(self.rows), table.pack(self._local))

    def held_by(self, worker: int) -> Tensor:
        """Return a mask of the originals of which `worker` has a copy."""
        return self.copies[worker] != ABSENT

    def pack(self, slots: Tensor) -> Tensor:
        """Return the words of a message that holds the originals at `slots`."""
        return Message.of(self.rows.index_select(0, slots), slots[:0], self.table, slots).words


class Copies:
    """This worker's copies of shared rows, where they equal the originals at each span's start.

    An owner can then work out the changes itself, so rows are sent in their stored formats.
    """

    def __init__(self, table: Table, side: Ownership, workers: int) -> None:
        self.table, self._workers = table, workers
        self._local = side.shared.nonzero()[:, 0]
        self._rows, self._owners = side.held[self._local], side.owners[self._local]
        self._slots = _Slots(self._rows)

    def progress(self, steps: Tensor) -> list[Message]:
        """Return a message for each owner, with its rows that took steps here.

        `steps` is the number of steps that each local row took.
        """
        return [
            Message.of(rows, taken, self.table, local)
            for _, rows, local, taken in self._touched(steps)
        ]

    def receive(self, message: Message) -> None:
        """Overwrite the local copies with the rows in an owner's message."""
        self.table.unpack(self._local.index_select(0, self._slots(message.rows)), message.packed)

    def _touched(self, steps: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Yield, by owner, the slots, global rows, local rows and steps of the updated rows."""
        steps = steps.index_select(0, self._local)
        for owner in range(self._workers):
            slots = ((steps > 0) & (self._owners == owner)).nonzero()[:, 0]
            yield slots, *(x.index_select(0, slots) for x in (self._rows, self._local, steps))


class DriftingCopies(Copies):
    """Copies whose originals other workers may change at any time, so only changes can be sent."""

    def __init__(self, table: Table, side: Ownership, workers: int) -> None:
        super().__init__(table, side, workers)
        self.base = table.subset(self._local)

    def progress(self, steps: Tensor) -> list[Message]:
        """Return a message for each owner, with the fp32 change from `base` of each updated row."""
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
        """Write the rows `received` from an owner, and add back the changes it has not yet seen.

        The `unseen` changes are about to be sent, and this worker trains on before the reply comes.
        So `base` is moved to include them, and they are not sent twice.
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
