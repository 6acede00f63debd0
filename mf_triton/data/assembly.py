"""Building a data set from ratings: grouping by user, computing statistics, and warning."""

import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mf_triton.data.dataset import Dataset, Metadata
from mf_triton.data.ordering import (
    any_repeat,
    items_by_user,
    locate_pairs,
    order_by,
    settle_repeats,
)
from mf_triton.data.peers import ALONE, Peers
from mf_triton.data.ratings import Ratings
from mf_triton.errors import TRY_RANKING, UserError
from mf_triton.machine import in_threads
from mf_triton.model.ids import find
from mf_triton.ops.grouping import count, group_columns, offsets_of
from mf_triton.ops.split import BATCH, HeldOut
from mf_triton.pieces import pieces, release

IN_CACHE = 2**17  # values converted to float64 at a time, so that they stay in the CPU's cache
# An outlier lies beyond the middle 98% of the ratings by over this many times their range.
OUTLYING = 10


class RepeatsFound(Exception):
    """Ratings that were not checked for repeated pairs have some. Use `Ratings.settled`."""


def assemble(
    ratings: Ratings, training: NDArray[np.bool_] | None = None, **parts: Ratings | None
) -> Dataset:
    """Build a data set that trains on the ratings in the mask `training`, or on all if it is None.

    `parts` gives the held-out ratings by name, such as `valid` and `test`.
    """
    dataset = assemble_together(ratings, training, parts, ALONE, None)
    assert dataset
    return dataset


def assemble_together(
    ratings: Ratings,
    training: NDArray[np.bool_] | None,
    given: dict[str, Ratings | None],
    peers: Peers,
    folder: Path | None,
    unchecked: Collection[str] = (),
) -> Dataset | None:
    """Build a data set as `assemble` does, from ratings that may be divided into shares by user.

    `given` holds the held-out parts. The first reader gets the whole data set, and the others get
    None. Shares are joined on disk in `folder`, if it is given. The parts named in `unchecked` are
    later events, among which new users and pairs from training are expected.
    """
    parts = {name: x for name, x in given.items() if x is not None and peers.sum(len(x))}
    if ratings.implicit:  # An item is relevant once, however often it was picked.
        parts = {name: settle_repeats(x, "last", peers) for name, x in parts.items()}
    item_counts = peers.sum(count(ratings.items, len(ratings.item_ids), training))
    if not item_counts.any():
        raise UserError(
            f"The split leaves none of the {peers.sum(len(ratings)):,} ratings to train on. "
            "Lower dataset.test_fraction or dataset.valid_fraction."
        )
    columns = [ratings.items, ratings.values]
    user_counts, (items, values) = group_columns(
        ratings.users, len(ratings.user_ids), columns, training
    )
    split_off = [x for x in parts.values() if x.user_ids is ratings.user_ids]
    if ratings.settled and any_repeat(
        [(offsets_of(user_counts), items), *map(items_by_user, split_off)], len(item_counts)
    ):
        raise RepeatsFound
    if not item_counts.all():
        item_codes = (np.cumsum(item_counts > 0) - 1).astype(np.int32)
        for part in pieces(items):
            items[part] = item_codes[items[part]]
    metadata = Metadata(0, 0, 0, 0, ratings.duplicates, ratings.skipped, ratings.implicit)
    ids = ratings.user_ids.filter(user_counts > 0), ratings.item_ids.filter(item_counts > 0)
    own = Dataset(offsets_of(user_counts[user_counts > 0]), items, values, {}, *ids, metadata, {})
    messages = []
    for name, held in parts.items():
        codes = find(held.user_ids, ids[0])[held.users], find(held.item_ids, ids[1])[held.items]
        own.held_out[name] = HeldOut(*codes, held.values)
        own.unknown_ids[f"{name}.users"] = held.user_ids.take(held.users[codes[0] < 0])
        own.unknown_ids[f"{name}.items"] = held.item_ids.take(held.items[codes[1] < 0])
        is_split_off = held.user_ids is ratings.user_ids
        if name not in unchecked:
            messages += _unknown_ids(own, name, is_split_off, peers)
            leaks = [] if is_split_off and ratings.settled else _leaks(own, name, peers)
            messages += leaks
            metadata.leaks += leaks
        elif name != "later" and not is_split_off and (codes[1] < 0).mean() > 1 / 2:
            messages += _unknown_ids(own, name, is_split_off, peers)
    dataset: Dataset | None = own
    if ratings.firsts is not None:
        positions = {name: held.positions for name, held in parts.items()}
        dataset = peers.joined(own, ratings.firsts[user_counts > 0], positions, folder)
    if dataset is None:
        return None
    _measure(dataset)
    metadata.note, metadata.columns = ratings.note, str(ratings.columns)
    metadata.definition = ratings.definition
    metadata.outlier = "" if ratings.implicit else _outlier(dataset.values, metadata)
    metadata.warnings += [*filter(None, [metadata.outlier]), *messages]
    if metadata.low == metadata.high and len(dataset.values) > 1 and not ratings.implicit:
        metadata.warnings.append(
            f"Every rating is {metadata.low:g}, so there is nothing to predict. {TRY_RANKING}"
        )
    return dataset


def _measure(dataset: Dataset) -> None:
    """Store the training ratings' range, mean and standard deviation in the metadata."""
    values, metadata = dataset.values, dataset.metadata

    def of_batches(function: Callable[[Any], Any]) -> list[Any]:
        """Apply a function to each batch of ratings, in threads, and return the results."""

        def then_release(first: int) -> Any:
            found = function(batch := values[first : first + BATCH])
            release(batch)
            return found

        return in_threads(then_release, range(0, len(values), BATCH))

    def squares(batch: Any) -> float:
        parts = np.array_split(batch, -(-len(batch) // IN_CACHE))
        return sum(float(np.square(x.astype(np.float64) - metadata.mean).sum()) for x in parts)

    found = of_batches(lambda x: (x.sum(dtype=np.float64), x.min(), x.max()))
    sums, lows, highs = zip(*found, strict=True)
    metadata.low, metadata.high = float(min(lows)), float(max(highs))
    metadata.mean = float(sum(sums)) / len(values)
    metadata.deviation = (sum(of_batches(squares)) / len(values)) ** 0.5


def fingerprint(dataset: Dataset) -> str:
    """Return a checksum of all the parts' codes and values, so a resumed run can check its data."""
    checksum, held_out = 0, (x for part in dataset.held_out.values() for x in part)
    events = dataset.timelines.pack("").values() if dataset.timelines else ()
    for array in (dataset.values, dataset.offsets, dataset.items, *held_out, *events):
        for part in pieces(array, size=BATCH):
            checksum = zlib.crc32(np.ascontiguousarray(array[part]).data, checksum)
    return f"{checksum:08x}"


def _outlier(values: NDArray[np.float32], metadata: Metadata) -> str:
    """Return a warning if the highest or lowest rating is far from the rest, and otherwise ""."""
    step = len(values) // 100_000 + 1
    parts = pieces(values, size=step * -(-BATCH // step))
    sample = np.sort(np.concatenate([values[part][::step].copy() for part in parts]))
    trimmed = max(1, len(sample) // 100)
    if len(sample) < 10 * trimmed:
        return ""
    low, high = sample[trimmed], sample[-1 - trimmed]
    for bound, extreme in (("max", metadata.high), ("min", metadata.low)):
        if max(extreme - high, low - extreme) > OUTLYING * (high - low) > 0:
            return (
                f"A rating of {extreme:g} lies far outside the usual {low:g} to {high:g}. If it is "
                f"a mistake, leave it out with dataset.{bound}_rating and dataset.bad_rows=skip."
            )
    return ""


def _unknown_ids(dataset: Dataset, name: str, is_split_off: bool, peers: Peers) -> list[str]:
    """Return a warning if a held-out part is mostly of unknown ids.

    `is_split_off` says that the part was split from the same source as the training set, and was
    not supplied separately, which changes the advice.
    """
    part, messages = dataset.held_out[name], []
    seen = part.seen
    counts = len(seen), *map(np.count_nonzero, (~seen, part.users < 0, part.items < 0))
    total, unseen, users, items = peers.sum(np.array(counts))
    if unseen > total / 2:
        cause = "Check that both sets write ids and order columns alike."
        if is_split_off:
            side = "users" if users >= items else "items"
            cause = (
                f"The split leaves many {side} with nothing before or outside it, so the {name} "
                "says little of the model. dataset.split=last keeps every user in training."
            )
        messages.append(
            f"{unseen:,} of {total:,} {name} ratings have a user or item that "
            f"is unknown in training. {cause}"
        )
    return messages


def _leaks(dataset: Dataset, name: str, peers: Peers) -> list[str]:
    """Return a warning if a held-out part shares pairs with training."""
    part, messages = dataset.held_out[name], []
    seen = part.seen
    wanted = order_by(part.users[seen], len(dataset.user_ids))
    found = locate_pairs(
        dataset.offsets, dataset.items, len(dataset.item_ids), wanted, part.items[seen]
    )
    if leaked := peers.sum(np.count_nonzero(found >= 0)):
        effect = f"flatters the {name} RMSE"
        if dataset.metadata.implicit:
            effect = "makes them misses, since a list leaves out a user's training items"
        messages.append(f"{leaked:,} {name} pairs are also in training, which {effect}.")
    return messages
