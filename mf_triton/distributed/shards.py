"""Cutting the ratings into shards, and working out who holds and who owns each row."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_triton.compiled import compiled
from mf_triton.distributed.partition import partition
from mf_triton.model.formats import SIDES
from mf_triton.ops.grouping import offsets_of
from mf_triton.ops.groups import Rows
from mf_triton.ops.split import HeldOut, Split
from mf_triton.pieces import Arrays, Spool
from mf_triton.training.shards import TrainingShard

ABSENT = -1  # in place of a count of ratings: the worker does not hold the row


class Ownership(NamedTuple):
    """Says who owns, and who else holds, each of the rows that one worker holds on one side."""

    held: Tensor  # each row's global number, ascending
    owners: Tensor  # the worker that owns each row
    shared: Tensor  # whether another worker also holds each row
    # (workers, shared rows owned here): each worker's number of ratings of each row, or ABSENT.
    copies: Tensor


class Holding(NamedTuple):
    """The ids of one side that one worker holds."""

    codes: (
        np.ndarray
    )  # (ids,) int32 global codes, ascending; an id's position here is its local code
    counts: np.ndarray  # (ids,) int32: the worker's number of training ratings of each id


class Outline(NamedTuple):
    """Everything that a worker is sent before its ratings. The shard has no ratings yet."""

    shard: TrainingShard
    sides: dict[str, Ownership]
    codes: Arrays  # by side, the worker's `Holding.codes`

    def filled(
        self, pieces: Iterable[Arrays], device: torch.device, folder: Path | None
    ) -> tuple[TrainingShard, dict[str, Ownership]]:
        """Return the complete shard, and each side's ownership, with their tensors on `device`.

        `pieces` are this worker's ratings from `Partitioning.deal`. Their ids are converted to
        local codes, and they are kept on disk if there is a `folder`.
        """
        shard, spool, own = self.shard, Spool(folder), {}
        for side, codes in self.codes.items():
            own[f"{side}s"] = np.full(shard.rows[side].ends[-1] + 1, -1, np.int32)  # keeps -1 as -1
            own[f"{side}s"][codes] = np.arange(len(codes))
        for piece in pieces:
            for name, array in piece.items():
                column = name.rpartition(".")[2]
                spool.append({name: own[column][array] if column in own else array})
        arrays = spool.finish()
        held_out = {
            name: HeldOut.unpack(name, arrays)
            for name in ("valid", "test")
            if f"{name}.values" in arrays
        }
        ratings = Split(shard.ratings.offsets, arrays["items"], arrays["values"], held_out)
        sides = {side: Ownership(*(x.to(device) for x in own)) for side, own in self.sides.items()}
        rows = {
            side: Rows(of_code.to(device), counts.to(device), ends, sides[side].held)
            for side, (of_code, counts, ends, _) in shard.rows.items()
        }
        chances = None if shard.chances is None else shard.chances.to(device)
        return replace(shard, ratings=ratings, rows=rows, chances=chances), sides


class Partitioning:
    """Assigns all the ratings to workers. It passes over them twice, and keeps no copy of them."""

    def __init__(self, whole: TrainingShard, kind: str, workers: int) -> None:
        self._whole, self._kind, self._workers = whole, kind, workers
        self._rows = {side: rows.of_code.cpu().numpy() for side, rows in whole.rows.items()}
        self._holdings = self._count()
        self._owners = {x: _choose_owners(self._holdings[x], self._rows[x]) for x in SIDES}
        self._hold_for_evaluation()
        # The greedy cut puts similar items on the same worker, so negatives drawn from only those
        # would be a biased sample. Every worker then holds all the items.
        self._draws_all = whole.chances is not None and kind == "greedy"
        for worker in range(workers) if self._draws_all else ():
            self._hold("item", worker, np.arange(len(self._rows["item"])))
        self._copies = {x: _copies(self._holdings[x], len(self._rows[x])) for x in SIDES}
        self.loads = [int(holding.counts.sum()) for holding in self._holdings["user"]]

    def replication(self) -> dict[str, float]:
        """Return the mean number of copies of a row, for each side and under "all" for both."""
        copies = self._copies | {"all": np.concatenate([*self._copies.values()])}
        return {side: float(x.mean()) for side, x in copies.items()}

    def outline(self, worker: int) -> Outline:
        """Return a worker's rows, their ownership, and the rest of its shard except the ratings."""
        whole, rows, sides = self._whole, {}, {}
        for side, holdings in self._holdings.items():
            codes, counts = holdings[worker]
            by_row = np.argsort(self._rows[side][codes])
            codes, of_code = codes[by_row], np.argsort(by_row).astype(np.int32)
            owners, shared = self._owners[side][codes], self._copies[side][codes] > 1
            merged = codes[shared & (owners == worker)]
            copies = np.stack([_counts_of(holding, merged) for holding in holdings])
            held = self._rows[side][codes].astype(np.int64)
            sides[side] = Ownership(*map(torch.from_numpy, (held, owners, shared, copies)))
            own = torch.from_numpy(counts[by_row]).long()
            rows[side] = Rows(torch.from_numpy(of_code), own, whole.rows[side].ends)
        chances = None if whole.chances is None else whole.chances.cpu()
        if chances is not None and not self._draws_all:
            # Split an item's chance of being drawn among the workers in proportion to its pairs.
            each = chances / whole.rows["item"].counts.cpu()
            chances = each[sides["item"].held] * rows["item"].counts
        predictors = {
            side: x.take(sides[side].held.numpy()) for side, x in whole.predictors.items()
        }
        offsets = offsets_of(self._holdings["user"][worker].counts)
        ratings = Split(offsets, np.zeros(0, np.int32), np.zeros(0, np.float32), {})
        shard = TrainingShard(
            ratings, rows, whole.loss, chances, whole.sample, predictors, whole.basis
        )
        own_codes = {side: holdings[worker].codes for side, holdings in self._holdings.items()}
        return Outline(
            replace(shard, sample=None, basis=None) if worker else shard, sides, own_codes
        )

    def deal(self) -> Iterator[list[Arrays]]:
        """Yield the training and then the held-out ratings in batches, split by worker."""
        ratings = self._whole.ratings
        for _, batch, homes in self._homes():
            yield self._by_home(
                {"items": ratings.items[batch], "values": ratings.values[batch]}, homes
            )
        for name, part in ratings.held_out.items():
            for pairs in part.batches():
                yield self._by_home(pairs.pack(name), self._judges(pairs))

    def _by_home(self, columns: Arrays, homes: np.ndarray) -> list[Arrays]:
        """Split columns into a piece for each worker. `homes` is each entry's uint8 worker."""
        ends = np.bincount(homes, minlength=self._workers).cumsum()
        parts = np.split(np.argsort(homes, kind="stable"), ends[:-1])
        return [{name: column[part] for name, column in columns.items()} for part in parts]

    def _homes(self) -> Iterator[tuple[slice, slice, np.ndarray]]:
        """Return the batches of training ratings, with each rating's worker from `partition`."""
        item_counts = self._whole.rows["item"].counts.cpu().numpy()[self._rows["item"]]
        return partition(self._whole.ratings, item_counts, self._kind, self._workers)

    def _count(self) -> dict[str, list[Holding]]:
        """Return, by side, the ids that each worker trains and its number of ratings of each."""
        ratings, found = self._whole.ratings, []
        by_item = np.zeros((self._workers, len(self._rows["item"])), np.int32)
        for users, batch, homes in self._homes():
            by_user = np.zeros((self._workers, users.stop - users.start), np.int32)
            _count(ratings.offsets[users.start :], ratings.items[batch], homes, by_user, by_item)
            found.append([_holding(counts, users.start) for counts in by_user])
        joined = [
            Holding(*map(np.concatenate, zip(*own, strict=True)))
            for own in zip(*found, strict=True)
        ]
        return {"user": joined, "item": [_holding(counts, 0) for counts in by_item]}

    def _judges(self, pairs: HeldOut) -> np.ndarray:
        """Return the worker that evaluates each held-out pair, as (pairs,) uint8.

        That is the owner of the pair's item under `by_item`, and otherwise the owner of its user.
        If that id is unknown it is the owner of the other id, and if both are, the first worker.
        """
        homes = np.zeros(len(pairs.values), np.uint8)
        codes = {"user": pairs.users, "item": pairs.items}
        for side in SIDES if self._kind == "by_item" else SIDES[::-1]:
            homes = np.where(codes[side] >= 0, self._owners[side][codes[side]], homes)
        return homes

    def _hold_for_evaluation(self) -> None:
        """Make each worker also hold the rows of the held-out pairs that it evaluates."""
        for pairs in (x for part in self._whole.ratings.held_out.values() for x in part.batches()):
            homes = self._judges(pairs)
            for side, codes in (("user", pairs.users), ("item", pairs.items)):
                away = (codes >= 0) & (self._owners[side][codes] != homes)
                for worker, own in enumerate(self._by_home({side: codes[away]}, homes[away])):
                    self._hold(side, worker, np.unique(own[side]))

    def _hold(self, side: str, worker: int, codes: np.ndarray) -> None:
        """Add any missing ids to a worker's holding, with no ratings. `codes` must ascend."""
        held = self._holdings[side][worker]
        added = codes[_counts_of(held, codes) == ABSENT]
        at = np.searchsorted(held.codes, added)
        grown = np.insert(held.codes, at, added), np.insert(held.counts, at, 0)
        self._holdings[side][worker] = Holding(*grown)


def _holding(counts: np.ndarray, first: int) -> Holding:
    """Return the holding of the ids with nonzero `counts`, which start at the code `first`."""
    present = np.flatnonzero(counts)
    return Holding((first + present).astype(np.int32), counts[present])


def _counts_of(holding: Holding, codes: np.ndarray) -> np.ndarray:
    """Return a holding's number of ratings of each of `codes`, or ABSENT where it lacks one."""
    at = np.searchsorted(holding.codes, codes)
    is_held = np.append(holding.codes, np.int32(-1))[at] == codes
    return np.append(holding.counts, np.int32(ABSENT))[np.where(is_held, at, -1)]


def _copies(holdings: list[Holding], size: int) -> np.ndarray:
    """Return the number of workers that hold each of `size` ids, as (size,) uint8."""
    copies = np.zeros(size, np.uint8)
    for codes, _ in holdings:
        copies[codes] += 1
    return copies


def _choose_owners(holdings: list[Holding], rows: np.ndarray) -> np.ndarray:
    """Return each id's owner, as (ids,) uint8. `rows` is each id's global row number.

    The owner is one of the workers that train the id. The choice rotates with the row number, to
    spread the work of merging.
    """
    owners, waiting = np.zeros(len(rows), np.uint8), rows % _copies(holdings, len(rows))
    for worker, (codes, _) in enumerate(holdings):
        owners[codes[waiting[codes] == 0]] = worker
        waiting[codes] -= 1
    return owners


@compiled
def _count(
    offsets: np.ndarray,
    items: np.ndarray,
    homes: np.ndarray,
    by_user: np.ndarray,
    by_item: np.ndarray,
) -> None:
    """Add a batch's ratings to each worker's counts by user and by item, in place.

    `offsets` starts at the batch's first user. `items` and `homes` give each rating's item and
    worker. `by_user` is (workers, users in the batch) int32, and `by_item` is (workers, items).
    """
    for user in range(by_user.shape[1]):
        for at in range(offsets[user] - offsets[0], offsets[user + 1] - offsets[0]):
            by_user[homes[at], user] += 1
            by_item[homes[at], items[at]] += 1
