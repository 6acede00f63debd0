"""Gathering, ranking and merging rows of which each worker has a share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from mf_triton.data.peers import Peers, inverse_permutation
from mf_triton.errors import UserError

SAMPLED_KEYS = 256  # the most keys that each worker contributes to choosing a sort's key ranges


@dataclass(frozen=True)
class Collectives(Peers):
    """Implements `Peers` for several workers, all of which must make the same calls.

    Attributes:
        all_to_all_objects: takes a function `make`, sends `make(rank)` to each worker, and returns
            the values that each worker sent to this one.
    """

    rank: int
    size: int
    all_to_all_objects: Callable[[Callable[[int], Any]], list[Any]]
    is_alone = False

    def gather(self, value: Any) -> list[Any]:
        return self.all_to_all_objects(lambda _: value)

    def scatter(self, values: list[Any]) -> list[Any]:
        """Send each worker its value, and receive one from each."""
        return self.all_to_all_objects(values.__getitem__)

    def broadcast(self, value: Any) -> Any:
        """Return the first worker's value on every worker."""
        return self.gather(None if self.rank else value)[0]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run a block on each worker. If any raise `UserError`, all raise the lowest rank's."""
        failure = None
        try:
            yield
        except UserError as error:
            failure = error
        if found := next(filter(None, self.gather(failure)), None):
            raise found

    def ranks(self, keys: np.ndarray, ties: np.ndarray | None = None) -> np.ndarray:
        """Return each key's position in the sorted order of all workers' keys, by a sample sort.

        `keys`, `ties` and the result are (n,) arrays. Equal keys are ordered by `ties` if it is
        given, and otherwise keep their order.
        """
        kind = self.range_of(len(keys))[1]
        order = np.argsort(keys, kind="stable") if (keys[1:] < keys[:-1]).any() else slice(None)
        columns = [column[order] for column in (ties, keys) if column is not None]
        sample = columns[-1][:: len(keys) // SAMPLED_KEYS + 1].copy()
        if not len(sample := np.sort(np.concatenate(self.gather(sample)))):
            return np.zeros(0, kind)
        bounds = sample[np.arange(1, self.size) * len(sample) // self.size]
        cuts = np.searchsorted(columns[-1], bounds)
        ends = np.cumsum(self.scatter(np.diff([0, *cuts, len(keys)]).tolist()))
        columns = [np.concatenate(self.scatter(np.split(column, cuts))) for column in columns]
        found = inverse_permutation(np.lexsort(columns), kind)
        del columns
        found += self.range_of(len(found))[0]
        ranks: Any = np.empty(len(keys), kind)
        ranks[order] = np.concatenate(self.scatter(np.split(found, ends)))
        return ranks

    def range_of(self, count: int) -> tuple[int, type]:
        """Return where this worker's `count` rows start, when all workers' are numbered by rank.

        Also return an integer type that is wide enough to number them all.
        """
        counts = self.gather(count)
        return sum(counts[: self.rank]), np.int32 if sum(counts) < 2**31 else np.int64

    def in_order(
        self, keys: Any, marks: Any, rows: Callable[[slice], dict[str, Any]]
    ) -> Iterator[pa.Table]:
        """Yield all workers' rows in key order, a piece at a time, on the first worker only.

        `keys` is this worker's (n,) ascending keys, and `rows` returns the columns of a slice of
        its rows. `marks` indexes `keys`: a new piece starts at each marked key of any worker. Every
        worker must run the iterator to its end.
        """
        bounds = np.unique(np.concatenate(self.gather(keys[marks])))
        for ends in pairwise([*np.searchsorted(keys, bounds), len(keys)]):
            own = pa.table(rows(slice(*ends)) | {"key": keys[slice(*ends)]})
            found = self.scatter([own, *[None] * self.size])
            if self.rank == 0:
                yield pa.concat_tables(found).sort_by("key").combine_chunks()
