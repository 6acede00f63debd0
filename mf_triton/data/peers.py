"""The workers that read one data set together. Every one must make the same calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from mf_triton.errors import UserError

SAMPLED_KEYS = 256  # from each worker, to share out the ranking


@dataclass(frozen=True)
class Peers:
    """`swap` sends each worker what a function makes for it, and returns what each sent here."""

    rank: int = 0
    size: int = 1
    swap: Callable[[Callable[[int], Any]], list[Any]] = lambda make: [make(0)]

    def gather(self, value: Any) -> list[Any]:
        return self.swap(lambda _: value)

    def scatter(self, values: list[Any]) -> list[Any]:
        """Send each worker its value, and receive one from each."""
        return self.swap(values.__getitem__)

    def first(self, value: Any) -> Any:
        """The first worker's value."""
        return self.gather(None if self.rank else value)[0]

    def sum(self, value: Any) -> Any:
        return sum(self.gather(value))

    @contextmanager
    def together(self) -> Iterator[None]:
        """After work that each does alone, all raise the error of the first that has one."""
        failure = None
        try:
            yield
        except UserError as error:
            failure = error
        for found in filter(None, self.gather(failure)):
            raise found

    def ranks(self, keys: Any, ties: Any = None) -> Any:
        """Each key's place among everyone's. Equal keys go by their `ties`, or as they stand."""
        order = np.argsort(keys, kind="stable")
        if self.size == 1:
            return _inverse(order)
        keys, ties = keys[order], None if ties is None else ties[order]
        sample = np.sort(np.concatenate(self.gather(keys[:: len(keys) // SAMPLED_KEYS + 1].copy())))
        if not len(sample):
            return order
        cuts = np.searchsorted(keys, sample[np.arange(1, self.size) * len(sample) // self.size])
        received = [self.scatter(np.split(x, cuts)) for x in (ties, keys) if x is not None]
        sizes = [len(part) for part in received[0]]
        del keys, ties
        found = _inverse(np.lexsort([np.concatenate(x) for x in received])).astype(np.int64)
        del received
        found += sum(self.gather(len(found))[: self.rank])
        ranks = np.empty(len(order), np.int64)
        ranks[order] = np.concatenate(self.scatter(np.split(found, np.cumsum(sizes))))
        return ranks

    def in_order(
        self, keys: Any, marks: Any, rows: Callable[[slice], dict[str, Any]]
    ) -> Iterator[pa.Table]:
        """On the first worker, everyone's rows in the order of their keys, a piece at a time.

        Each worker's keys ascend, and no piece goes past one of its `marks` among them.
        """
        bounds = np.unique(np.concatenate(self.gather(keys[marks])))
        for ends in pairwise([*np.searchsorted(keys, bounds), len(keys)]):
            own = pa.table(rows(slice(*ends)) | {"key": keys[slice(*ends)]})
            found = self.scatter([own, *[None] * self.size])
            if self.rank == 0:
                yield pa.concat_tables(found).sort_by("key").combine_chunks()


def _inverse(order: Any) -> Any:
    places = np.empty(len(order), np.int32)
    places[order] = np.arange(len(order), dtype=np.int32)
    return places


ALONE = Peers()
