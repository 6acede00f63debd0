"""Questions about all the rows of a data set, asked by code that may hold only a share of them.

This base class answers for a lone reader, which holds every row. `distributed.reading` has the
answers for several, which must then all make the same calls.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np


class Peers:
    is_alone = True

    def gather(self, value: Any) -> list[Any]:
        """Return each share's value."""
        return [value]

    def sum(self, value: Any) -> Any:
        return sum(self.gather(value))

    @contextmanager
    def together(self) -> Iterator[None]:
        """Surround work on one share, so that a fault in any share is raised for all."""
        yield

    def ranks(self, keys: Any, ties: Any = None) -> Any:
        """Return each key's place among all. Equal keys go by their `ties`, or as they stand."""
        return inverse_permutation(np.argsort(keys, kind="stable"), np.int32)

    def own_files(self, files: list[Path]) -> list[Path]:
        """Return those of a folder's files that are read here."""
        return files

    def by_user(self, ratings: Any, other: Any) -> tuple[Any, Any]:
        """Regroup `Ratings`, and another column or None, so that each user is in one share."""
        return ratings, other

    def joined(self, own: Any, firsts: Any, positions: dict[str, Any], folder: Path | None) -> Any:
        """Return the whole `Dataset` in the first share's place, and None in any other's."""
        return own

    def readers_of(self, request: Any, notes: list[str]) -> "Peers":
        """Return those that will read the folder of a `Request`, and add any warning to `notes`."""
        return self

    def dismiss(self) -> None:
        """Tell the other readers that nothing more will be read."""

    def help_load(self) -> None:
        """Read a share of whatever the first reader asks for, until it dismisses this one."""


def inverse_permutation(order: Any, kind: type) -> Any:
    places: Any = np.empty(len(order), kind)
    places[order] = np.arange(len(order), dtype=np.int32)
    return places


ALONE = Peers()
