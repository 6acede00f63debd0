"""What describes users or items, as the columns of a regression."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mf_triton.data.ids import find, pack_ids
from mf_triton.tensor_files import checksum

DEVIATIONS, TESTED_ROWS = 4, 2**15  # past chance, for a feature to be used; and on how many at most
HALF_TRUSTED = 50  # ratings


class Vocabulary(NamedTuple):
    """What the columns of the regression stand for.

    Attributes:
        terms: for each, the name of a table's column, and a category or the number of a knot.
        knots: by name, those of the numeric columns.
        spellings: for the same columns, how their numbers or dates are written.
    """

    terms: list[tuple[str, str]]
    knots: dict[str, list[float]]
    spellings: dict[str, str]


class Features(NamedTuple):
    """Each id's row of a sparse matrix, padded with zeros. A last row of zeros is for other ids."""

    ids: pa.Array
    columns: Any  # (ids + 1, entries) int16
    values: Any  # likewise, float16
    vocabulary: Vocabulary

    @property
    def width(self) -> int:
        return len(self.vocabulary.terms)

    @property
    def described(self) -> Any:
        """Which of the ids have any feature."""
        return self.values[:-1].any(axis=1)

    def of(self, ids: pa.Array) -> "Features":
        rows = np.append(find(ids, self.ids), -1)
        return Features(ids, self.columns[rows], self.values[rows], self.vocabulary)

    def dense(self, rows: Any) -> Any:
        columns, values = self.columns[rows], self.values[rows]
        block = np.zeros((len(columns), self.width + 1), np.float32)
        np.put_along_axis(block, np.where(values != 0, columns, self.width), values, axis=1)
        return block[:, :-1]

    def telling(self, rows: Any, weights: Any, *targets: Any) -> Any:
        """Which columns are from a feature that says more of any of the targets than chance would.

        Each target is (rows, d). For a useless column, the squared norm of its sum of centred
        targets is about the sum of their squared norms.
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

    def only(self, kept: Any) -> "Features":
        columns = np.maximum(np.cumsum(kept) - 1, 0).astype(np.int16)[self.columns]
        terms = [term for term, is_kept in zip(self.vocabulary.terms, kept, strict=True) if is_kept]
        vocabulary = self.vocabulary._replace(terms=terms)
        return Features(self.ids, columns, self.values * kept[self.columns], vocabulary)

    def fingerprint(self) -> str:
        return checksum("", pack_ids("ids", self.ids) | {"at": self.columns, "x": self.values})


def tested_rows(counts: Any) -> tuple[Any, Any]:
    """For `Features.telling`: the rows with the most ratings, and their weights."""
    rows = np.argsort(-counts, kind="stable")[:TESTED_ROWS]
    return rows, trust(counts[rows])


def trust(counts: Any) -> Any:
    """How well so many ratings tell a row, from 0 to 1."""
    return (counts / (counts + HALF_TRUSTED)).astype(np.float32)
