"""One worker's share of the parameter server: a thread that applies pushes and answers them."""

import threading
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mf_triton.distributed.messages import Message
from mf_triton.distributed.replicas import Originals
from mf_triton.distributed.world import World
from mf_triton.model.formats import SIDES
from mf_triton.ops.changes import Term, add
from mf_triton.ops.optimisers import damping, progress
from mf_triton.ops.transfers import select_device

SERVER_THREAD = "parameter-server"
_REQUEST, _PUSHED, _REPLY, _PULLED = range(1, 5)  # message tags
_GOODBYE = -1  # sent in place of a side, to say that a client has finished


@dataclass(frozen=True)
class Push:
    """One worker's changes to the rows that one owner has on one side."""

    side: str
    words: Tensor  # the words of a `Message` of changes, on the CPU
    pace: float  # the constant of the damping, from `Step.pace`
    factor: float  # the warm-up's multiplier of the changes


class Server:
    """Applies pushed changes to the rows that this worker owns, and replies with the new rows.

    `periods` is (workers,): how many times in an epoch each worker's copies are renewed.
    """

    def __init__(
        self, world: World, group: Any, originals: dict[str, Originals], periods: Tensor
    ) -> None:
        self._world, self._group, self._originals, self._periods = world, group, originals, periods
        self._lock = threading.Lock()
        self._random = torch.Generator().manual_seed(world.rank)
        self._applied = dict.fromkeys(originals, 0)
        self._dampings: dict[str, tuple[float, Tensor]] = {}  # by side, for the latest pace
        self._seen = {side: [0] * world.size for side in originals}
        self._thread = threading.Thread(target=self._serve, name=SERVER_THREAD, daemon=True)
        self._thread.start()

    def exchange(self, owner: int, push: Push) -> Tensor:
        """Push changes to an owner's server, and return the updated rows as message words."""
        if owner == self._world.rank:
            return self._apply(owner, push)
        header = [SIDES.index(push.side), len(push.words), push.pace, push.factor]
        size = torch.zeros(1, dtype=torch.int64)
        with self._world.timing("network"):
            dist.send(torch.tensor(header, dtype=torch.float64), owner, self._group, _REQUEST)
            dist.send(push.words, owner, self._group, _PUSHED)
            dist.recv(size, owner, self._group, _REPLY)
            pulled = torch.empty(int(size), dtype=torch.int32, pin_memory=self._periods.is_cuda)
            dist.recv(pulled, owner, self._group, _PULLED)
        self._world.count(bytes=4 * (len(push.words) + len(pulled)))
        return pulled

    def close(self) -> None:
        """Tell the other servers that this worker has finished, and wait until all workers have."""
        for worker in set(range(self._world.size)) - {self._world.rank}:
            dist.send(
                torch.full((4,), _GOODBYE, dtype=torch.float64), worker, self._group, _REQUEST
            )
        self._thread.join()

    def _serve(self) -> None:
        """Answer the other workers' pushes until each has said goodbye."""
        select_device(self._periods.device)
        header, clients = torch.zeros(4, dtype=torch.float64), self._world.size - 1
        while clients:
            worker = dist.recv(header, None, self._group, _REQUEST)
            side, size, pace, factor = header.tolist()
            if side == _GOODBYE:
                clients -= 1
                continue
            words = torch.empty(int(size), dtype=torch.int32)
            dist.recv(words, worker, self._group, _PUSHED)
            pulled = self._apply(worker, Push(SIDES[int(side)], words, pace, factor))
            dist.send(torch.tensor([len(pulled)]), worker, self._group, _REPLY)
            dist.send(pulled, worker, self._group, _PULLED)

    def _apply(self, worker: int, push: Push) -> Tensor:
        """Add a worker's damped changes to the originals. Return those rows as message words."""
        originals = self._originals[push.side]
        changes = Message.read(push.words.to(originals.table.device), originals.table)
        slots = originals.slots(changes.rows)
        scale = push.factor * self._damping(push.side, push.pace).index_select(0, slots)
        with self._lock:
            add(originals.table, [Term(slots, changes.packed, scale)], self._random)
            self._world.count(
                pulls=1, missed=self._applied[push.side] - self._seen[push.side][worker]
            )
            self._applied[push.side] += 1
            self._seen[push.side][worker] = self._applied[push.side]
            return originals.pack(slots).cpu()

    def _damping(self, side: str, pace: float) -> Tensor:
        """Return the damping factor for each of a side's originals.

        The other workers' actual steps are not known, so this uses the number that each is expected
        to take between two syncs.
        """
        if (known := self._dampings.get(side)) is None or known[0] != pace:
            expected = self._originals[side].copies.clamp(min=0) / self._periods[:, None]
            known = pace, damping(expected.sum(0), progress(expected, pace).sum(0), pace)
            self._dampings[side] = known
        return known[1]
