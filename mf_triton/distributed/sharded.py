"""What all distributed modes have in common: shards, sums over workers, and whole tables."""

from collections.abc import Iterator
from itertools import starmap
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from mf_triton.data.peers import ALONE
from mf_triton.distributed.messages import Message
from mf_triton.distributed.reading import Workers
from mf_triton.distributed.replicas import Copies, Originals
from mf_triton.distributed.shards import Outline, Partitioning
from mf_triton.distributed.world import World
from mf_triton.machine import available_memory, peak_memory, resident_memory, trim_memory
from mf_triton.model.formats import SIDES
from mf_triton.model.matrices import Matrix, Piece, Snapshot
from mf_triton.ops.changes import add
from mf_triton.ops.contract import Sums
from mf_triton.ops.tables import Table
from mf_triton.pieces import Arrays
from mf_triton.settings import DistributedSettings
from mf_triton.training.checkpoint_parts import new_place, write_parts
from mf_triton.training.checkpoints import side_of, write_checkpoint
from mf_triton.training.exchange import Exchange
from mf_triton.training.shards import TrainingShard

Held = TypeVar("Held", bound=Copies)
# A shard stays in memory only if this many bytes are free for each of its ratings. That allows for
# the shard, its layout, and other workers on the same machine.
ROOM_PER_RATING = 64
CHECKPOINT_PIECE, PUBLISHED_AT_ONCE = 2**22, 2**23  # Both count factor values.


class Sharded(Exchange, Generic[Held]):
    """The base of the distributed exchanges. Each worker trains on its own shard of the ratings."""

    copies_class: type[Held]

    def __init__(self, world: World, settings: DistributedSettings, device: torch.device) -> None:
        self.world, self.settings, self.device = world, settings, device
        self.rank, self.workers = world.rank, world.size
        readers = Workers(world.rank, world.size, lambda make: world.all_to_all_objects(make))
        self.peers = readers if world.size > 1 else ALONE
        self.random = torch.Generator()

    def share(self, whole: TrainingShard | None, scratch: Path | None = None) -> TrainingShard:
        parts = Partitioning(whole, self.settings.partition, self.workers) if whole else None
        self.loads, self.replication = self.broadcast(parts and (parts.loads, parts.replication()))
        for worker in range(1, self.workers) if parts else ():
            self.world.send(parts and parts.outline(worker), worker)
        trim_memory()
        outline: Outline = parts.outline(0) if parts else self.world.receive(0)
        is_large = self.loads[self.rank] * ROOM_PER_RATING > available_memory()
        shard, self._sides = outline.filled(
            self._dealt(parts), self.device, scratch if is_large else None
        )
        self._rows = shard.rows
        self.shared = [side for side in SIDES if self.replication[side] > 1]
        self.spans = self.count_spans()
        return shard

    def _dealt(self, parts: Partitioning | None) -> Iterator[Arrays]:
        """Yield this worker's pieces of the ratings. The first worker sends the others theirs."""
        if parts is None:
            yield from iter(lambda: self.world.receive(0), None)
            return
        for pieces in parts.deal():
            for worker in range(1, self.workers):
                self.world.send(pieces[worker], worker)
            yield pieces[0]
        for worker in range(1, self.workers):
            self.world.send(None, worker)

    def count_spans(self) -> int:
        """Return the number of spans in this worker's epoch."""
        return self.settings.syncs_per_epoch

    def attach(self, tables: dict[str, Table]) -> None:
        self.copies = {
            side: self.copies_class(tables[side], self._sides[side], self.workers)
            for side in self.shared
        }
        self.originals = {
            side: Originals(tables[side], self._sides[side], self.rank) for side in self.shared
        }
        self.publish_all()  # Workers on different devices draw different starting values.
        self.world.take_counts()

    def compile(self) -> None:
        for side, copies in self.copies.items():
            copies.progress(torch.zeros(len(copies.table), dtype=torch.int32, device=self.device))
            add(self.originals[side].table, [], self.random)

    def publish(self, side: str, changed: torch.Tensor) -> None:
        """Send the originals in the mask `changed` to every worker that has a copy of them.

        All workers must make this call together.
        """
        originals = self.originals[side]
        wanted = [(changed & originals.held_by(w)).nonzero()[:, 0] for w in range(self.workers)]
        rounds = -(-self._rows[side].ends[-1] * originals.table.width // PUBLISHED_AT_ONCE)
        for parts in zip(*(slots.tensor_split(rounds) for slots in wanted), strict=True):
            for words in self.world.all_to_all([originals.pack(slots) for slots in parts]):
                self.copies[side].receive(Message.read(words, originals.table))

    def publish_all(self) -> None:
        for side, originals in self.originals.items():
            self.publish(side, torch.ones_like(originals.rows, dtype=torch.bool))

    def reconcile(self) -> None:
        for side, originals in self.originals.items():
            originals.renew(self.copies[side].table)
        self.publish_all()

    def promote(self, side: str, groups: list[int]) -> None:
        """Promote the originals of these groups.

        No push can be in flight, since the workers meet in `metrics` before the next epoch starts.
        """
        if side in self.originals:
            self.originals[side].table.promote(groups)

    def broadcast(self, value: Any) -> Any:
        return self.world.broadcast(value)

    def all_reduce(self, values: Sums) -> Sums:
        return self.world.all_reduce(torch.from_numpy(values)).numpy()

    def metrics(self, seconds: dict[str, float]) -> dict[str, float]:
        own = self.world.take_counts()
        names = ("syncs", "bytes", "missed", "pulls", "waiting", "network", "copying")
        totals = self.all_reduce(np.array([own[name] for name in names], float))
        sums = dict(zip(names, totals.tolist(), strict=True))
        busy = self.world.all_gather(seconds["update"] + seconds.get("exchange", 0))
        metrics = {"syncs": sums["syncs"] / self.workers, "bytes": sums["bytes"]}
        metrics["staleness"] = sums["missed"] / max(sums["pulls"], 1)
        metrics |= {f"seconds_{name}": sums[name] / self.workers for name in names[-3:]}
        metrics["ratings_per_second"] = sum(self.loads) / max(busy)
        for worker, (load, spent) in enumerate(zip(self.loads, busy, strict=True)):
            metrics[f"ratings_per_second/{worker:03d}"] = load / spent
        return {f"exchange/{name}": value for name, value in metrics.items()}

    def summary(self) -> dict[str, Any]:
        return {
            "mode": self.settings.mode,
            "workers": self.workers,
            "ratings": self.loads,
            "balance": max(self.loads) * self.workers / sum(self.loads),
            "replication_factor": self.replication["all"],
            "resident_bytes": self.world.all_gather(resident_memory()),
            "peak_bytes": self.world.all_gather(peak_memory()),
        }

    def gather(self, side: str, table: Table, wanted: np.ndarray | None = None) -> Snapshot | None:
        rows = self._rows[side]
        found, here = rows.find(np.arange(rows.ends[-1]) if wanted is None else wanted)
        owned = (self._sides[side].owners[here] == self.rank).cpu()
        own = found[owned.numpy()], table.snapshot(here.to(table.device)[owned])
        if self.rank != 0:
            self.world.send(own, 0)
            return None
        places, parts = zip(own, *map(self.world.receive, range(1, self.workers)), strict=True)
        factors, columns = zip(*parts, strict=True)
        whole = Snapshot(Matrix.joined(factors), np.concatenate(columns))
        del own, parts, factors
        return whole.take(np.argsort(np.concatenate(places)))

    def checkpoint(self, folder: Path, header: dict[str, Any], tables: dict[str, Table]) -> None:
        """Save the tables, each worker writing the rows that it owns.

        If the workers do not share the folder, the first worker gathers and writes all the rows.
        """
        place = self.broadcast(new_place(folder) if self.rank == 0 else None)
        together = all(self.world.all_gather(place.is_dir()))
        wanted = []
        for name, table in tables.items():
            held, owners = (x.cpu().numpy() for x in self._sides[side_of(name)][:2])
            total, size = self._rows[side_of(name)].ends[-1], CHECKPOINT_PIECE // table.width
            rows = held[owners == self.rank] if together else range(total)
            wanted += [(name, rows[first : first + size]) for first in range(0, len(rows), size)]

        def piece(name: str, numbers: Any) -> Any:
            side, table, rows = side_of(name), tables[name], np.asarray(numbers)
            if together:
                return Piece(
                    name, rows, table.snapshot(self._rows[side].find(rows)[1].to(table.device))
                )
            return (values := self.gather(side, table, rows)) and Piece(name, rows, values)

        pieces = starmap(piece, wanted)
        if together or self.rank == 0:
            parts = write_parts(place, self.rank, len(wanted), pieces, together=together)
        else:
            list(pieces)
        if self.rank == 0:
            write_checkpoint(folder, header, {}, parts)

    def close(self) -> None:
        self.world.close()
