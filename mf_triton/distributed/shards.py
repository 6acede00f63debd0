"""Cutting the ratings into shards, and working out who holds and who owns each row."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_triton.compiled import compiled
from mf_triton.data.dataset import HeldOut, Split
from mf_triton.data.ordering import offsets_of
from mf_triton.distributed.partition import partition
from mf_triton.kernels.contract import Shard
from mf_triton.storage.groups import Rows
from mf_triton.storage.tables import SIDES

ABSENT = -1  # in place of a count of ratings: the worker does not hold the row


class Ownership(NamedTuple):
    """Of the rows that one worker holds on one side."""

    held: Tensor  # the number among all rows of each, ascending
    owners: Tensor  # the worker that owns each
    shared: Tensor  # whether each is also elsewhere
    copies: Tensor  # (workers, shared rows owned here): each one's ratings of them, or ABSENT


Part = tuple[Shard, dict[str, Ownership]]  # one worker's, whose id codes are its rows


def to_device(part: Part, device: torch.device) -> Part:
    shard, sides = part
    sides = {side: Ownership(*(x.to(device) for x in tensors)) for side, tensors in sides.items()}
    rows = {
        side: Rows(of_code.to(device), counts.to(device), ends, sides[side].held)
        for side, (of_code, counts, ends, _) in shard.rows.items()
    }
    chances = None if shard.chances is None else shard.chances.to(device)
    return replace(shard, rows=rows, chances=chances), sides


class Partitioning:
    """All the ratings, assigned to workers."""

    def __init__(self, whole: Shard, kind: str, workers: int) -> None:
        self._whole, ratings = whole, whole.ratings
        self._rows = {side: rows.of_code.cpu().numpy() for side, rows in whole.rows.items()}
        homes = partition(ratings.offsets, ratings.items, len(self._rows["item"]), kind, workers)
        self._source = ratings.offsets, ratings.items, ratings.values, homes
        counted = _count(self._source, self._rows["user"], self._rows["item"], workers)
        counts = dict(zip(SIDES, counted, strict=True))
        self._counts = {side: np.where(x > 0, x, np.int32(ABSENT)) for side, x in counts.items()}
        self._owners = {side: _choose_owners(x > 0) for side, x in counts.items()}
        self._held_out = {name: self._place(part, kind) for name, part in ratings.held_out.items()}
        self.loads = counts["user"].sum(axis=1).tolist()

    def replication(self) -> dict[str, float]:
        """The mean number of copies of a row, on each side and in all."""
        copies = {side: (counts != ABSENT).sum(axis=0) for side, counts in self._counts.items()}
        return {
            side: float(x.mean())
            for side, x in (copies | {"all": np.concatenate(list(copies.values()))}).items()
        }

    def part(self, worker: int) -> Part:
        rows, sides, local = {}, {}, {}
        for side, counts in self._counts.items():
            held = np.flatnonzero(counts[worker] != ABSENT)
            owners, shared = self._owners[side][held], (counts[:, held] != ABSENT).sum(axis=0) > 1
            copies = np.ascontiguousarray(counts[:, held[shared & (owners == worker)]])
            sides[side] = Ownership(*map(torch.from_numpy, (held, owners, shared, copies)))
            own = torch.from_numpy(counts[worker, held]).long()
            rows[side] = Rows(torch.arange(len(held)).int(), own, self._whole.rows[side].ends)
            local[side] = np.full(counts.shape[1] + 1, -1, np.int32)  # the last is for unknown ids
            local[side][held] = np.arange(len(held))
        offsets = offsets_of(rows["user"].counts.numpy())
        starts, codes = (
            offsets[local["user"][self._rows["user"]]],
            local["item"][self._rows["item"]],
        )
        items, values = _extract(self._source, worker, starts, codes, self.loads[worker])
        ratings = Split(offsets, items, values, {})
        for name, (part, homes) in self._held_out.items():
            users, items, values = part.select(homes == worker)
            ratings.held_out[name] = HeldOut(local["user"][users], local["item"][items], values)
        whole, chances = self._whole, None
        if whole.chances is not None:  # A row's draws are shared out as its pairs are.
            each = whole.chances.cpu() / whole.rows["item"].counts.cpu()
            chances = each[sides["item"].held] * rows["item"].counts
        predictors = {
            side: x.take(sides[side].held.numpy()) for side, x in whole.predictors.items()
        }
        shard = Shard(ratings, rows, whole.loss, chances, whole.sample, predictors, whole.basis)
        return replace(shard, sample=None, basis=None) if worker else shard, sides

    def _place(self, part: HeldOut, kind: str) -> tuple[HeldOut, Any]:
        """Give each held-out pair, as rows, to the owner of one; who then holds the other too."""
        rows = {
            side: np.append(self._rows[side], -1)[codes]
            for side, codes in zip(SIDES, (part.users, part.items), strict=True)
        }
        homes = np.zeros(len(part.values), np.int64)
        for side in SIDES if kind == "by_item" else SIDES[::-1]:  # The side kept whole decides.
            homes = np.where(rows[side] >= 0, self._owners[side][rows[side]], homes)
        for side, counts in self._counts.items():
            needed = homes[rows[side] >= 0], rows[side][rows[side] >= 0]
            counts[needed] = np.maximum(counts[needed], 0)
        return HeldOut(rows["user"], rows["item"], part.values), homes


def _choose_owners(trains: Any) -> Any:
    """For (workers, rows): one of each row's workers, taken in turn to spread the merging."""
    nth = np.arange(trains.shape[1]) % trains.sum(axis=0)
    return (trains.cumsum(axis=0, dtype=np.int16) > nth).argmax(axis=0)


@compiled
def _count(source: Any, user_rows: Any, item_rows: Any, workers: int) -> Any:
    """Each worker's ratings of each user row, and of each item row."""
    offsets, items, _, homes = source
    by_user, by_item = (
        np.zeros((workers, len(user_rows)), np.int32),
        np.zeros((workers, len(item_rows)), np.int32),
    )
    for user, row in enumerate(user_rows):
        for at in range(offsets[user], offsets[user + 1]):
            by_user[homes[at], row] += 1
            by_item[homes[at], item_rows[items[at]]] += 1
    return by_user, by_item


@compiled
def _extract(source: Any, worker: int, starts: Any, item_codes: Any, load: int) -> Any:
    offsets, items, values, homes = source
    own_items, own_values = np.empty(load, np.int32), np.empty(load, np.float32)
    for user, to in enumerate(starts):
        for at in range(offsets[user], offsets[user + 1]):
            if homes[at] == worker:
                own_items[to], own_values[to] = item_codes[items[at]], values[at]
                to += 1
    return own_items, own_values
