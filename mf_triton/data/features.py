"""The features of users or items, as a sparse matrix for a regression."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mf_triton.model.ids import find, pack_ids
from mf_triton.model.sides import Vocabulary
from mf_triton.model.tensor_files import checksum

# A feature is used if it beats chance by DEVIATIONS standard deviations, in a test on at most
# TESTED_ROWS users or items.
DEVIATIONS, TESTED_ROWS = 4, 2**15
HALF_TRUSTED = 50  # the number of ratings at which `trust` is 0.5


class Features(NamedTuple):
    """A sparse matrix with a row for each id, stored as column indices and values.

    Rows are padded with zeros to one length. An extra last row of zeros stands for any unknown id,
    so the position -1 selects it.
    """

    ids: pa.Array
    columns: np.ndarray  # (ids + 1, entries) int16
    values: np.ndarray  # (ids + 1, entries) float16
    vocabulary: Vocabulary

    @property
    def width(self) -> int:
        return len(self.vocabulary.terms)

    @property
    def described(self) -> np.ndarray:
        """Return an (ids,) mask of the ids that have any feature."""
        return np.any(self.values[:-1], axis=1)

    def of(self, ids: pa.Array) -> "Features":
        """Return the features of `ids`, in their order. An unknown id gets a row of zeros."""
        rows = np.append(find(ids, self.ids), -1)
        return Features(ids, self.columns[rows], self.values[rows], self.vocabulary)

    def dense(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the selected rows as a dense (rows, width) float32 matrix."""
        columns, values = self.columns[rows], self.values[rows]
        block = np.zeros((len(columns), self.width + 1), np.float32)
        np.put_along_axis(block, np.where(values != 0, columns, self.width), values, axis=1)
        return block[:, :-1]

    def telling(self, rows: np.ndarray, weights: np.ndarray, *targets: np.ndarray) -> np.ndarray:
        """Return a (width,) mask of the columns whose feature predicts a target beyond chance.

        A feature is a column of the original table, and its terms pass or fail together. `rows`
        selects the rows to test on, `weights` is (rows,), and each target is (rows, d).

        For a useless column, the squared norm of its sum of centred targets is about the sum of
        their squared norms. The test measures the excess over that.
        """
        x, found = self.dense(rows) * weights[:, None], np.zeros(self.width, bool)
        origins = np.unique([name for name, _ in self.vocabulary.terms], return_inverse=True)[1]
        for target in targets:
            target = target - np.average(target, 0, weights)
            spread = (target.T * weights**2) @ target
            freedom = np.trace(spread) ** 2 / (np.square(spread).sum() + 1e-30)
            expected = np.square(x).T @ np.square(target).sum(1)
            excess = np.where(
                expected > 0, np.square(x.T @ target).sum(1) / (expected + 1e-30) - 1, 0
            )
            sums, sizes = np.bincount(origins, excess), np.bincount(origins)
            found |= (sums * freedom**0.5 > DEVIATIONS * (2 * sizes) ** 0.5)[origins]
        return found

    def only(self, kept: np.ndarray) -> "Features":
        """Return the features with only the columns in the (width,) mask `kept`, renumbered."""
        columns = np.maximum(np.cumsum(kept) - 1, 0).astype(np.int16)[self.columns]
        terms = [term for term, is_kept in zip(self.vocabulary.terms, kept, strict=True) if is_kept]
        vocabulary = self.vocabulary._replace(terms=terms)
        return Features(self.ids, columns, self.values * kept[self.columns], vocabulary)

    def fingerprint(self) -> str:
        """Return a checksum of the ids and the matrix."""
        return checksum("", pack_ids("ids", self.ids) | {"at": self.columns, "x": self.values})


def tested_rows(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows on which `Features.telling` should test, and their weights.

    They are the `TESTED_ROWS` rows with the most ratings. `counts` has each row's number.
    """
    rows = np.argsort(-counts, kind="stable")[:TESTED_ROWS]
    return rows, trust(counts[rows])


def trust(counts: np.ndarray) -> np.ndarray:
    """Return a float32 weight from 0 to 1 for each row, which grows with its number of ratings.

    The more ratings a user or an item has, the better they determine its factors.
    """
    return (counts / (counts + HALF_TRUSTED)).astype(np.float32)
