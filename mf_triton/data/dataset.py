"""A data set ready to train on: training ratings grouped by user, and the held-out parts."""

import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mf_triton.data.features import Features, read_features
from mf_triton.data.ids import alike, find
from mf_triton.data.ordering import count, group_by, locate_pairs, offsets_of, order_by
from mf_triton.data.ratings import Ratings
from mf_triton.errors import TRY_RANKING, UserError

BATCH = 2**22  # values at a time, where a whole copy in float64 would be large
OUTLYING = 10  # times the range of the middle 98% of the ratings, beyond its ends


class HeldOut(NamedTuple):
    """Ratings with the training set's codes; -1 marks an id that it lacks."""

    users: NDArray[np.int32]
    items: NDArray[np.int32]
    values: NDArray[np.float32]

    def select(self, which: Any) -> "HeldOut":
        return HeldOut(self.users[which], self.items[which], self.values[which])

    @property
    def seen(self) -> NDArray[np.bool_]:
        return (self.users >= 0) & (self.items >= 0)


@dataclass
class Metadata:
    """What is known of a data set without another pass over it."""

    mean: float
    deviation: float
    low: float
    high: float
    fingerprint: str  # of all the parts' codes and values
    duplicates: int = 0
    skipped: int = 0
    implicit: bool = False  # whether the values are counts of events
    outlier: str = ""  # a sentence about one, if there is one
    note: str = ""  # as in `Ratings`
    warnings: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Split:
    """Training ratings grouped by user, and the held-out parts. Ids are codes from 0."""

    offsets: NDArray[np.int64]  # user u has ratings offsets[u] to offsets[u + 1]
    items: NDArray[np.int32]
    values: NDArray[np.float32]
    held_out: dict[str, HeldOut]  # "valid" and "test", where they have ratings

    def triples(self) -> HeldOut:
        """The training ratings as three columns."""
        users = np.arange(len(self.offsets) - 1, dtype=np.int32).repeat(np.diff(self.offsets))
        return HeldOut(users, self.items, self.values)


@dataclass(eq=False)
class Dataset(Split):
    user_ids: pa.Array  # only those with a training rating
    item_ids: pa.Array
    metadata: Metadata
    unknown_ids: dict[str, pa.Array]  # by "test.users" and the like: the id of each -1, in order
    features: dict[str, Features] = field(default_factory=dict)  # of the sides that have them

    @property
    def ids(self) -> dict[str, pa.Array]:
        return {"user": self.user_ids, "item": self.item_ids}

    def describe(self, sources: dict[str, Any], encoding: str = "utf-8") -> None:
        """Read the features of the sides that have a source."""
        for side, source in sources.items():
            if source is not None:
                self.features[side] = read_features(source, side, self.ids[side], encoding)

    def as_table(self, name: str) -> pa.Table:
        """A held-out part with its ids as they were written."""
        part, columns = self.held_out[name], {}
        sides = ("user", part.users, self.user_ids), ("item", part.items, self.item_ids)
        for side, codes, known in sides:
            ids = pa.concat_arrays(alike(known, self.unknown_ids[f"{name}.{side}s"]))
            columns[side] = ids.take(
                np.where(codes < 0, len(known) + (codes < 0).cumsum() - 1, codes)
            )
        return pa.table(columns | {"count" if self.metadata.implicit else "rating": part.values})

    def sizes(self) -> dict[str, int]:
        sizes = {
            "train": len(self.values),
            "users": len(self.user_ids),
            "items": len(self.item_ids),
        }
        for name in ("valid", "test"):
            seen = self.held_out[name].seen if name in self.held_out else np.zeros(0, bool)
            sizes |= {name: len(seen), f"unseen_{name}": int(np.count_nonzero(~seen))}
        return sizes | {"duplicates": self.metadata.duplicates, "skipped": self.metadata.skipped}


def assemble(
    ratings: Ratings, training: NDArray[np.bool_] | None = None, **parts: Ratings | None
) -> Dataset:
    """A data set of the ratings in a mask (or all of them), and held-out parts by name."""
    training = np.ones(len(ratings), bool) if training is None else training
    user_counts = count(ratings.users, len(ratings.user_ids), training)
    item_counts = count(ratings.items, len(ratings.item_ids), training)
    starts = offsets_of(user_counts)
    if starts[-1] == 0:
        raise UserError(
            f"The split leaves none of the {len(ratings):,} ratings to train on. "
            "Lower dataset.test_fraction or dataset.valid_fraction."
        )
    with ThreadPoolExecutor(2) as pool:
        by_user = partial(group_by, ratings.users, starts, chosen=training)
        items, values = pool.map(by_user, (ratings.items, ratings.values))
    if not item_counts.all():
        item_codes = (np.cumsum(item_counts > 0) - 1).astype(np.int32)
        for at in range(0, len(items), BATCH):
            items[at : at + BATCH] = item_codes[items[at : at + BATCH]]
    offsets = offsets_of(user_counts[user_counts > 0])
    user_ids, item_ids = (
        ratings.user_ids.filter(user_counts > 0),
        ratings.item_ids.filter(item_counts > 0),
    )
    held_out, unknown_ids = {}, {}
    for name, part in parts.items():
        if part is not None and len(part):
            codes = (
                find(part.user_ids, user_ids)[part.users],
                find(part.item_ids, item_ids)[part.items],
            )
            held_out[name] = HeldOut(*codes, part.values)
            unknown_ids[f"{name}.users"] = part.user_ids.take(part.users[codes[0] < 0])
            unknown_ids[f"{name}.items"] = part.item_ids.take(part.items[codes[1] < 0])
    metadata = _measure(values, [offsets, items, *(x for part in held_out.values() for x in part)])
    metadata.duplicates, metadata.skipped = ratings.duplicates, ratings.skipped
    metadata.implicit, metadata.note = ratings.implicit, ratings.note
    if not ratings.implicit and (outlier := _outlier(values, metadata)):
        metadata.outlier = outlier
        metadata.warnings.append(outlier)
    dataset = Dataset(offsets, items, values, held_out, user_ids, item_ids, metadata, unknown_ids)
    for name, part in parts.items():
        if part is not None and len(part):
            metadata.warnings += _doubts(dataset, name, part.user_ids is ratings.user_ids)
    if metadata.low == metadata.high and len(values) > 1 and not ratings.implicit:
        metadata.warnings.append(
            f"Every rating is {metadata.low:g}, so there is nothing to predict. {TRY_RANKING}"
        )
    return dataset


def _measure(values: NDArray[np.float32], others: list[NDArray[Any]]) -> Metadata:
    mean = float(values.mean(dtype=np.float64))
    batches = (values[at : at + BATCH].astype(np.float64) for at in range(0, len(values), BATCH))
    deviation = (sum(float(np.square(x - mean).sum()) for x in batches) / len(values)) ** 0.5
    checksum = 0
    for array in (values, *others):
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return Metadata(mean, deviation, float(values.min()), float(values.max()), f"{checksum:08x}")


def _outlier(values: NDArray[np.float32], metadata: Metadata) -> str:
    sample = np.sort(values[:: len(values) // 100_000 + 1])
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


def _doubts(dataset: Dataset, name: str, is_split_off: bool) -> list[str]:
    """What suggests that a held-out part does not belong with the training set."""
    part, doubts = dataset.held_out[name], []
    seen = part.seen
    if seen.mean() < 0.5:
        cause = "Check that both sets write ids and order columns alike."
        if is_split_off:
            side = "users" if (part.users < 0).sum() >= (part.items < 0).sum() else "items"
            cause = (
                f"The split leaves many {side} with nothing before or outside it, so the {name} "
                "says little of the model. dataset.split=last keeps every user in training."
            )
        doubts.append(
            f"{np.count_nonzero(~seen):,} of {len(seen):,} {name} ratings have a user or item that "
            f"is unknown in training. {cause}"
        )
    wanted = order_by(part.users[seen], len(dataset.user_ids))
    found = locate_pairs(
        dataset.offsets, dataset.items, len(dataset.item_ids), wanted, part.items[seen]
    )
    if leaked := np.count_nonzero(found >= 0):
        effect = f"flatters the {name} RMSE"
        if dataset.metadata.implicit:
            effect = "makes them misses, since a list leaves out a user's training items"
        doubts.append(f"{leaked:,} {name} pairs are also in training, which {effect}.")
    return doubts
