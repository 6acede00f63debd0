"""Operations over all the rows of a data set, for code that may hold only a share of them.

The base class here serves a lone reader, which holds every row. `distributed.reading` implements
the same operations for several readers, which must then all make the same calls.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np


class Peers:
    """The readers that load one data set together. This base class is a lone reader."""

    is_alone = True

    def gather(self, value: Any) -> list[Any]:
        """Return a list of the `value` that each share passed."""
        return [value]

    def sum(self, value: Any) -> Any:
        """Return the sum over all shares of a number or an array."""
        return sum(self.gather(value))

    @contextmanager
    def together(self) -> Iterator[None]:
        """Surround work on one share, so that an error in any share is raised in all of them."""
        yield

    def ranks(self, keys: np.ndarray, ties: np.ndarray | None = None) -> np.ndarray:
        """Return each key's position in the sorted order of all the shares' keys.

        `keys`, `ties` and the result are (n,) arrays. Equal keys are ordered by `ties`; a lone
        reader ignores that and keeps them in their given order.
        """
        return inverse_permutation(np.argsort(keys, kind="stable"), np.int32)

    def own_files(self, files: list[Path]) -> list[Path]:
        """Return the files of a folder that this reader is to read."""
        return files

    def by_user(self, ratings: Any, other: np.ndarray | None) -> tuple[Any, np.ndarray | None]:
        """Redistribute `Ratings` so that all of a user's rows are in one share.

        `other` is None, or an array with a value for each rating, which moves with the rows. Return
        this share's new ratings and its new `other`.
        """
        return ratings, other

    def joined(
        self, own: Any, firsts: np.ndarray, positions: dict[str, Any], folder: Path | None
    ) -> Any:
        """Join the shares' `Dataset`s. The first reader gets the result, and the others None.

        `firsts` and `positions` restore the order of the source: they give the position among all
        the rows of each user's first rating and, by the part's name, of each held-out rating.
        `folder` is where the joined arrays may be kept on disk.
        """
        return own

    def readers_of(self, request: Any, notes: list[str]) -> "Peers":
        """Return the readers that will read a `Request`'s folder; add any warning to `notes`."""
        return self

    def dismiss(self) -> None:
        """Tell the other readers that nothing more will be read."""

    def help_load(self) -> None:
        """Read a share of each data set that the first reader requests, until dismissed."""


def inverse_permutation(order: np.ndarray, kind: type) -> np.ndarray:
    """Return the position of each index in the permutation `order`, with the dtype `kind`."""
    places: Any = np.empty(len(order), kind)
    places[order] = np.arange(len(order), dtype=np.int32)
    return places


ALONE = Peers()
