"""Moves ratings between the workers that read them.

Each user's ratings first go to one worker. At the end, the first worker collects all of them.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mf_triton.compiled import compiled
from mf_triton.data.dataset import Dataset
from mf_triton.data.ratings import Ratings
from mf_triton.distributed.collectives import Collectives
from mf_triton.machine import trim_memory
from mf_triton.model.ids import TEXT, alike, encode, pack_ids
from mf_triton.ops.grouping import offsets_of
from mf_triton.ops.split import HeldOut
from mf_triton.pieces import Spool

PIECE = 2**19  # the number of ratings that a worker sends to the first worker at a time


def spread(
    ratings: Ratings, other: np.ndarray | None, peers: Collectives
) -> tuple[Ratings, np.ndarray | None]:
    """Redistribute the ratings that the workers read, so that each user's are on one worker.

    Return this worker's ratings and the matching entries of `other`, which is an array with a value
    for each rating, or None. The ratings' order and the items' codes are those that a single reader
    would produce.
    """
    item_codes, item_ids = _merged(peers.gather(ratings.item_ids))
    start, kind = peers.range_of(len(ratings))
    homes = np.empty(len(ratings.user_ids), np.uint8)
    for first in range(0, len(homes), PIECE):
        text, ends = pack_ids("", ratings.user_ids[first : first + PIECE].cast(TEXT)).values()
        _hash(text.copy(), ends, peers.size, homes[first:])
    of_rating = homes[ratings.users]

    def share(worker: int) -> tuple[pa.Array, dict[str, Any]]:
        at, own = np.flatnonzero(of_rating == worker), homes == worker
        columns = {"values": ratings.values, "times": ratings.times, "other": other}
        return ratings.user_ids.filter(own), {
            "users": (own.cumsum(dtype=np.int32) - 1)[ratings.users[at]],
            "items": item_codes[peers.rank][ratings.items[at]],
            "positions": (start + at).astype(kind),
            **{name: column[at] for name, column in columns.items() if column is not None},
        }

    ids, received = zip(*peers.all_to_all_objects(share), strict=True)
    trim_memory()
    user_codes, user_ids = _merged(list(ids))
    for codes, own in zip(user_codes, received, strict=True):
        own["users"] = codes[own["users"]]
    columns: Any = {
        name: np.concatenate([x.pop(name) for x in received]) for name in [*received[0]]
    }
    firsts = np.searchsorted(
        np.maximum.accumulate(columns["users"]), np.arange(len(user_ids), dtype=np.int32)
    )
    other, firsts = columns.pop("other", None), columns["positions"][firsts]
    return replace(ratings, **columns, user_ids=user_ids, item_ids=item_ids, firsts=firsts), other


def joined(
    own: Dataset,
    firsts: np.ndarray,
    positions: dict[str, Any],
    peers: Collectives,
    folder: Path | None,
) -> Dataset | None:
    """Merge the workers' data sets, each of which has some of the users, on the first worker.

    Return the whole data set there, kept on disk if there is a `folder`, and None on the other
    workers. `firsts` and each held-out part's `positions` are as in `Ratings`.
    """
    codes, spool, ids, counts = peers.ranks(firsts), Spool(folder), [], []

    def users(part: slice) -> dict[str, Any]:
        ends = own.offsets[part.start : part.stop + 1]
        lists = {
            name: pa.LargeListArray.from_arrays(ends - ends[0], column[ends[0] : ends[-1]])
            for name, column in (("items", own.items), ("values", own.values))
        }
        return lists | {"ids": pa.concat_arrays([own.user_ids[part]]), "counts": np.diff(ends)}

    marks = [x for x in own.cuts(-(-len(own.items) // PIECE)) if x < len(codes)]
    for table in peers.in_order(codes, marks, users):
        spool.append({x: table[x].chunk(0).flatten().to_numpy() for x in ("items", "values")})
        ids.append(table["ids"].chunk(0))
        counts.append(table["counts"].to_numpy())
    unknown: dict[str, list[pa.Array]] = {name: [] for name in own.unknown_ids}
    codes = np.append(codes, -1).astype(np.int32)
    for name, part in own.held_out.items():
        columns = part._replace(users=codes[part.users])._asdict()
        for side in ("users", "items"):
            at = pa.array((columns[side] < 0).cumsum() - 1, mask=columns[side] >= 0)
            columns[f"unknown_{side}"] = own.unknown_ids[f"{name}.{side}"].take(at)
        table = pa.table(columns)
        for piece in peers.in_order(positions[name], slice(0, None, PIECE), partial(_rows, table)):
            spool.append({f"{name}.{x}": piece[x].to_numpy() for x in HeldOut._fields})
            for side in ("users", "items"):
                unknown[f"{name}.{side}"].append(piece[f"unknown_{side}"].chunk(0).drop_null())
    if peers.rank:
        return None
    arrays = spool.finish()
    return replace(
        own,
        offsets=offsets_of(np.concatenate(counts)),
        items=arrays["items"],
        values=arrays["values"],
        held_out={x: HeldOut.unpack(x, arrays) for x in own.held_out},
        user_ids=pa.concat_arrays(ids),
        unknown_ids={name: pa.concat_arrays(parts) for name, parts in unknown.items()},
    )


def _rows(table: pa.Table, part: slice) -> dict[str, Any]:
    """Return copies of a slice of a table's columns. A view would be sent with the whole table."""
    rows = table.take(np.arange(part.start, part.stop))
    return dict(zip(rows.column_names, rows.columns, strict=True))


def _merged(lists: list[pa.Array]) -> tuple[list[np.ndarray], pa.Array]:
    """Return each list's codes among the distinct ids of all the lists, and those ids."""
    codes, ids = encode(pa.concat_arrays(alike(*lists)))
    return np.split(codes, np.cumsum([len(own) for own in lists])[:-1]), ids


@compiled
def _hash(text: np.ndarray, ends: np.ndarray, workers: int, homes: np.ndarray) -> None:
    """Write each id's worker to `homes` (uint8), chosen by the FNV-1a hash of the id's text.

    The bytes of id n are `text[ends[n] : ends[n + 1]]`.
    """
    for at in range(len(ends) - 1):
        bits = np.uint64(0xCBF29CE484222325)
        for byte in text[ends[at] : ends[at + 1]]:
            bits = (bits ^ np.uint64(byte)) * np.uint64(0x100000001B3)
        homes[at] = (bits >> np.uint64(16)) % np.uint64(workers)
