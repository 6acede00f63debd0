"""A data set ready to train on: its ratings, the ids that their codes stand for, and features."""

from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mf_triton.data.features import Features
from mf_triton.data.ratings import Ratings
from mf_triton.model.ids import alike, appended, find
from mf_triton.model.timelines import Timelines
from mf_triton.ops.split import HeldOut, Split


@dataclass
class Metadata:
    """Statistics and notes about a data set, kept so that they need no further pass over it."""

    mean: float
    deviation: float
    low: float
    high: float
    duplicates: int = 0
    skipped: int = 0
    implicit: bool = False  # whether the values are counts of events
    fingerprint: str = ""  # a checksum, set when a run loads the data set
    outlier: str = ""  # a warning about an extreme rating, if there is one
    # The next three are copied from `Ratings`, with `columns` as text.
    note: str = ""
    columns: str = ""
    definition: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    leaks: list[str] = field(default_factory=list)  # those warnings that make a score unfair
    # The last two are for events that are judged on later ones.
    horizon: str = ""  # "period" or "event", if the data set has timelines
    has_repeats: bool = False  # whether users come back to the same items


@dataclass(eq=False)
class Dataset(Split):
    """A `Split` with the ids that its codes stand for, its metadata and any features."""

    user_ids: pa.Array  # only those with a training rating
    item_ids: pa.Array
    metadata: Metadata
    # The original id of each held-out code of -1, in order, under keys such as "test.users".
    unknown_ids: dict[str, pa.Array]
    features: dict[str, Features] = field(default_factory=dict)  # under "user" or "item", if given
    timelines: Timelines | None = None  # the training events, if their order is to be modelled
    held_events: dict[str, Ratings] = field(default_factory=dict)  # and then each held-out part's
    # Other events, when they are split by time, have these two for their baselines: every pair of
    # the test period, including repeats, and each item's recent popularity.
    later: HeldOut | None = None
    trend: NDArray[np.float32] | None = None

    @property
    def parts(self) -> dict[str, HeldOut]:
        """Return the held-out parts by name, together with any "later" one."""
        return self.held_out | ({"later": self.later} if self.later else {})

    @property
    def ids(self) -> dict[str, pa.Array]:
        return {"user": self.user_ids, "item": self.item_ids}

    def cold_rows(self) -> int:
        """Return the number of users and items that have features but no training rating."""
        cold = (
            x.described & (find(x.ids, self.ids[side]) < 0) for side, x in self.features.items()
        )
        return sum(map(np.count_nonzero, cold))

    def held_out_strangers(self, side: str) -> pa.Array:
        """Return the id of each held-out code of -1 on a side, for one part after another."""
        return reduce(appended, (self.unknown_ids[f"{name}.{side}s"] for name in self.held_out))

    def new_held_out_ids(self, side: str) -> int:
        """Return the number of a side's held-out ids that have no training rating or features."""
        ids = self.held_out_strangers(side).unique()
        if features := self.features.get(side):
            ids = ids.filter(~np.append(features.described, False)[find(ids, features.ids)])
        return len(ids)

    def as_table(self, name: str) -> pa.Table:
        """Return a held-out part as a table, with the original ids in place of codes."""
        part, columns = self.parts[name], {}
        sides = ("user", part.users, self.user_ids), ("item", part.items, self.item_ids)
        for side, codes, known in sides:
            ids = pa.concat_arrays(alike(known, self.unknown_ids[f"{name}.{side}s"]))
            columns[side] = ids.take(
                np.where(codes < 0, len(known) + (codes < 0).cumsum() - 1, codes)
            )
        return pa.table(columns | {"count" if self.metadata.implicit else "rating": part.values})

    def sizes(self) -> dict[str, int]:
        """Return the numbers of users, items, ratings in each part, duplicates and skipped rows.

        "unseen_valid" and "unseen_test" count the ratings whose user or item is not in training.
        """
        sizes = {
            "train": len(self.values),
            "users": len(self.user_ids),
            "items": len(self.item_ids),
        }
        for name in ("valid", "test"):
            sizes[name] = sizes[f"unseen_{name}"] = 0
            for batch in self.held_out[name].batches() if name in self.held_out else ():
                sizes[name] += len(batch.values)
                sizes[f"unseen_{name}"] += int(np.count_nonzero(~batch.seen))
        return sizes | {"duplicates": self.metadata.duplicates, "skipped": self.metadata.skipped}
