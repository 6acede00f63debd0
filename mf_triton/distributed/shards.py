"""Cutting a problem into each worker's part, and working out who holds and who owns each row."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numba import njit

from mf_triton.data.dataset import HeldOut
from mf_triton.data.ordering import offsets_of
from mf_triton.distributed.partition import partition
from mf_triton.precision.policies import SIDES
from mf_triton.tensor_files import Arrays
from mf_triton.training.problem import Calibration, Problem, Rows

ABSENT = -1  # in place of a count of ratings: the worker does not hold the row


@dataclass
class Shard:
    """One worker's part, as arrays that can be sent. Its id codes are its rows.

    For each side there are:
        held: the number among all rows of each row here, ascending.
        counts: each row's training ratings here.
        owners: the worker that owns each row.
        shared: whether each row is also elsewhere.
        copies: for the shared rows owned here, each worker's ratings of them, or ABSENT.
    """

    arrays: Arrays
    ends: dict[str, list[int]]
    parts: list[str]
    calibration: Calibration

    def side(self, name: str, device: torch.device) -> dict[str, torch.Tensor]:
        keys = ("held", "counts", "owners", "shared", "copies")
        return {key: torch.from_numpy(self.arrays[f"{name}.{key}"]).to(device) for key in keys}

    def problem(self, device: torch.device) -> Problem:
        def rows(name: str) -> Rows:
            side = self.side(name, device)
            own = torch.arange(len(side["held"]), dtype=torch.int32, device=device)
            return Rows(own, side["counts"], self.ends[name], side["held"])

        arrays = self.arrays
        held_out = {
            part: HeldOut(*(arrays[f"{part}.{name}"] for name in HeldOut._fields))
            for part in self.parts
        }
        offsets = offsets_of(arrays["user.counts"])
        return Problem(
            rows("user"),
            rows("item"),
            offsets,
            arrays["items"],
            arrays["values"],
            held_out,
            self.calibration,
        )


class Division:
    """A whole problem, dealt to workers."""

    def __init__(self, problem: Problem, kind: str, workers: int) -> None:
        self._problem = problem
        self._rows = {
            "user": problem.users.of_code.cpu().numpy(),
            "item": problem.items.of_code.cpu().numpy(),
        }
        self._homes = partition(
            problem.offsets, problem.item_codes, len(self._rows["item"]), kind, workers
        )
        self._source = problem.offsets, problem.item_codes, problem.values, self._homes
        counted = _count(self._source, self._rows["user"], self._rows["item"], workers)
        counts = dict(zip(SIDES, counted, strict=True))
        self._counts = {side: np.where(x > 0, x, np.int32(ABSENT)) for side, x in counts.items()}
        self._owners = {side: _choose_owners(x > 0) for side, x in counts.items()}
        self._held_out = {name: self._place(part, kind) for name, part in problem.held_out.items()}
        self.loads = counts["user"].sum(axis=1).tolist()

    def replication(self) -> dict[str, float]:
        """The mean number of copies of a row, on each side and in all."""
        copies = {side: (counts != ABSENT).sum(axis=0) for side, counts in self._counts.items()}
        return {
            side: float(x.mean())
            for side, x in (copies | {"all": np.concatenate(list(copies.values()))}).items()
        }

    def shard(self, worker: int) -> Shard:
        arrays: Arrays = {}
        local = {}
        for side, counts in self._counts.items():
            held = np.flatnonzero(counts[worker] != ABSENT)
            owners, shared = self._owners[side][held], (counts[:, held] != ABSENT).sum(axis=0) > 1
            found = {
                "held": held,
                "counts": counts[worker, held].astype(np.int64),
                "owners": owners,
                "shared": shared,
            }
            found["copies"] = np.ascontiguousarray(counts[:, held[shared & (owners == worker)]])
            arrays |= {f"{side}.{key}": value for key, value in found.items()}
            local[side] = np.full(counts.shape[1] + 1, -1, np.int32)  # the last is for unknown ids
            local[side][held] = np.arange(len(held))
        starts = offsets_of(arrays["user.counts"])[local["user"][self._rows["user"]]]
        item_codes = local["item"][self._rows["item"]]
        arrays["items"], arrays["values"] = _extract(
            self._source, worker, starts, item_codes, self.loads[worker]
        )
        for name, (part, homes) in self._held_out.items():
            users, items, values = part.select(homes == worker)
            arrays |= {
                f"{name}.users": local["user"][users],
                f"{name}.items": local["item"][items],
                f"{name}.values": values,
            }
        ends = {"user": self._problem.users.ends, "item": self._problem.items.ends}
        return Shard(arrays, ends, list(self._held_out), self._problem.calibration)

    def _place(self, part: HeldOut, kind: str) -> tuple[HeldOut, Any]:
        """Give each held-out pair, as rows, to the owner of one; who then holds the other too."""
        rows = {
            side: np.append(self._rows[side], -1)[codes]
            for side, codes in zip(SIDES, (part.users, part.items), strict=True)
        }
        homes = np.zeros(len(part.values), np.int64)
        for side in (
            SIDES if kind == "by_item" else SIDES[::-1]
        ):  # The side that is kept whole decides.
            homes = np.where(rows[side] >= 0, self._owners[side][rows[side]], homes)
        for side, counts in self._counts.items():
            needed = homes[rows[side] >= 0], rows[side][rows[side] >= 0]
            counts[needed] = np.maximum(counts[needed], 0)
        return HeldOut(rows["user"], rows["item"], part.values), homes


def _choose_owners(trains: Any) -> Any:
    """For (workers, rows): one of each row's workers, taken in turn to spread the merging."""
    turns = np.arange(trains.shape[1]) % trains.sum(axis=0)
    return (trains.cumsum(axis=0, dtype=np.int16) > turns).argmax(axis=0)


@njit(nogil=True, cache=True)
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


@njit(nogil=True, cache=True)
def _extract(source: Any, worker: int, starts: Any, item_codes: Any, load: int) -> Any:
    offsets, items, values, homes = source
    own_items, own_values = np.empty(load, np.int32), np.empty(load, np.float32)
    for user, to in enumerate(starts):
        for at in range(offsets[user], offsets[user + 1]):
            if homes[at] == worker:
                own_items[to], own_values[to] = item_codes[items[at]], values[at]
                to += 1
    return own_items, own_values
