"""What all distributed modes have in common: shards, sums over workers, and whole tables."""

from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from mf_triton.distributed.arithmetic import add
from mf_triton.distributed.parcels import Parcel
from mf_triton.distributed.replicas import Copies, Originals
from mf_triton.distributed.shards import Division, Shard
from mf_triton.distributed.team import Team
from mf_triton.machine import peak_memory, resident_memory
from mf_triton.precision.policies import SIDES
from mf_triton.precision.tables import FactorTable
from mf_triton.settings import DistributedSettings
from mf_triton.training.backends import Backend
from mf_triton.training.exchange import Exchange
from mf_triton.training.problem import Problem

Held = TypeVar("Held", bound=Copies)


class Sharded(Exchange, Generic[Held]):
    copies_class: type[Held]

    def __init__(self, team: Team, settings: DistributedSettings, device: torch.device) -> None:
        self.team, self.settings, self.device = team, settings, device
        self.rank, self.workers = team.rank, team.size
        self.random = torch.Generator(device)

    def share(self, problem: Problem | None) -> Problem:
        division = (
            None if problem is None else Division(problem, self.settings.partition, self.workers)
        )
        self.loads, self.replication = self.broadcast(
            division and (division.loads, division.replication())
        )
        if division is None:
            shard = _receive_shard()
        else:
            for worker in range(1, self.workers):
                _send_shard(division.shard(worker), worker)
            shard = division.shard(0)
        self.rms, self._ends = shard.calibration.rms, shard.ends
        self._sides = {side: shard.side(side, self.device) for side in SIDES}
        self.spans = self.count_spans()
        return shard.problem(self.device)

    def count_spans(self) -> int:
        return self.settings.syncs_per_epoch

    def attach(self, tables: dict[str, FactorTable], backend: Backend) -> None:
        self.backend = backend
        shared = [side for side in SIDES if self.replication[side] > 1]  # Other rows never travel.
        self.copies = {
            side: self.copies_class(tables[side], self._sides[side], self.workers)
            for side in shared
        }
        self.originals = {
            side: Originals(tables[side], self._sides[side], self.rank) for side in shared
        }
        self.publish_all()  # Workers on different devices draw different starting values.
        self.team.take_tally()

    def compile(self) -> None:
        for side, copies in self.copies.items():
            copies.progress(torch.zeros(len(copies.table), dtype=torch.int32, device=self.device))
            add(self.originals[side].table, [], self.random)

    def publish(self, side: str, changed: torch.Tensor) -> None:
        """All workers together: send the originals in a mask to every worker with a copy."""
        originals = self.originals[side]
        messages = [
            originals.pack((changed & originals.held_by(w)).nonzero()[:, 0])
            for w in range(self.workers)
        ]
        for message in self.team.swap(messages):
            self.copies[side].receive(Parcel.unpack(message, originals.table))

    def publish_all(self) -> None:
        for side, originals in self.originals.items():
            self.publish(side, torch.ones_like(originals.rows, dtype=torch.bool))

    def promote(self, side: str, groups: list[int]) -> None:
        """No push can be on its way: workers meet in `figures` before the next epoch starts."""
        if side in self.originals:
            self.originals[side].table.promote(groups)

    def broadcast(self, value: Any) -> Any:
        return self.team.broadcast(value)

    def total(self, values: NDArray[Any]) -> NDArray[Any]:
        return self.team.total(torch.from_numpy(values)).numpy()

    def figures(self, seconds: dict[str, float]) -> dict[str, float]:
        own = self.team.take_tally()
        names = ("syncs", "bytes", "missed", "pulls", "waiting", "network", "copying")
        sums = dict(
            zip(
                names,
                self.total(np.array([own[name] for name in names], float)).tolist(),
                strict=True,
            )
        )
        busy = self.team.each(seconds["update"] + seconds.get("exchange", 0))
        figures = {"syncs": sums["syncs"] / self.workers, "bytes": sums["bytes"]}
        figures["staleness"] = sums["missed"] / max(sums["pulls"], 1)
        figures |= {f"seconds_{name}": sums[name] / self.workers for name in names[-3:]}
        figures["ratings_per_second"] = sum(self.loads) / max(busy)
        for worker, (load, spent) in enumerate(zip(self.loads, busy, strict=True)):
            figures[f"ratings_per_second/{worker:03d}"] = load / spent
        return {f"exchange/{name}": value for name, value in figures.items()}

    def summary(self) -> dict[str, Any]:
        return {
            "mode": self.settings.mode,
            "workers": self.workers,
            "ratings": self.loads,
            "balance": max(self.loads) * self.workers / sum(self.loads),
            "replication_factor": self.replication["all"],
            "resident_bytes": self.team.each(resident_memory()),
            "peak_bytes": self.team.each(peak_memory()),
        }

    def gather(self, side: str, table: FactorTable) -> NDArray[np.float32]:
        held, owners = self._sides[side]["held"], self._sides[side]["owners"]
        rows, values = (
            held[owners == self.rank].cpu(),
            table.read((owners == self.rank).nonzero()[:, 0]).cpu(),
        )
        if self.rank != 0:
            _send(rows, 0)
            _send(values, 0)
            return np.empty(0, np.float32)
        whole = torch.empty(self._ends[side][-1], table.factors + 1)
        whole[rows] = values
        for worker in range(1, self.workers):
            rows = _receive(worker)
            whole[rows] = _receive(worker)
        return whole.numpy()

    def scatter(self, side: str, table: FactorTable, values: NDArray[np.float32]) -> None:
        held = self._sides[side]["held"].cpu()
        if self.rank == 0:
            for worker in range(1, self.workers):
                _send(torch.from_numpy(values[_receive(worker).numpy()]), worker)
            super().scatter(side, table, values[held.numpy()])
        else:
            _send(held, 0)
            super().scatter(side, table, _receive(0).numpy())

    def close(self) -> None:
        self.team.close()


def _send(tensor: torch.Tensor, worker: int) -> None:
    dist.send_object_list([(tensor.shape, tensor.dtype)], worker)
    dist.send(tensor.contiguous(), worker)


def _receive(worker: int) -> torch.Tensor:
    shape, dtype = _receive_object(worker)
    tensor = torch.empty(shape, dtype=dtype)
    dist.recv(tensor, worker)
    return tensor


def _receive_object(worker: int) -> Any:
    box: list[Any] = [None]
    dist.recv_object_list(box, worker)
    return box[0]


def _send_shard(shard: Shard, worker: int) -> None:
    dist.send_object_list([(replace(shard, arrays={}), list(shard.arrays))], worker)
    for array in shard.arrays.values():
        _send(torch.from_numpy(array), worker)


def _receive_shard() -> Shard:
    shard, names = _receive_object(0)
    return replace(shard, arrays={name: _receive(0).numpy() for name in names})
