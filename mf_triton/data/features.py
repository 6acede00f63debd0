"""Tables that describe users or items, as the columns of a regression."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mf_triton.data.ids import TEXT, as_column, as_ids, encode, find, lengths, pack_ids
from mf_triton.data.readers.columns import by_name
from mf_triton.data.readers.numbers import as_times
from mf_triton.data.readers.tables import column_names, materialised, parquet_table
from mf_triton.data.sources import Source, existing
from mf_triton.errors import UserError, warn
from mf_triton.settings import ReadSettings
from mf_triton.tensor_files import checksum

MOST_COLUMNS, MOST_OF_A_ROW = 512, 64  # of the regression; the commonest are kept
KNOTS = 8  # A number is shared between the two nearest of so many quantiles.
DEVIATIONS, TESTED_ROWS = 4, 2**15  # past chance, for a feature to be used; and on how many at most
HALF_TRUSTED = 50  # ratings
MISSING = pa.array(["", "NA", "N/A", "NaN", "nan", "null", "NULL", "None"], TEXT)
Entries = tuple[Any, Any, Any]  # rows of the table, columns from 0, and values


class Features(NamedTuple):
    """Each id's row of a sparse matrix, padded with zeros. A last row of zeros is for other ids."""

    ids: pa.Array
    columns: Any  # (ids + 1, entries) int16
    values: Any  # likewise, float16
    origins: Any  # for each column of the matrix, the column of the table that it is from

    @property
    def width(self) -> int:
        return len(self.origins)

    def of(self, ids: pa.Array) -> "Features":
        rows = np.append(find(ids, self.ids), -1)
        return Features(ids, self.columns[rows], self.values[rows], self.origins)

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
        for target in targets:
            target = target - np.average(target, 0, weights)
            spread = (target.T * weights**2) @ target
            freedom = np.trace(spread) ** 2 / (np.square(spread).sum() + 1e-30)
            expected = np.square(x).T @ np.square(target).sum(1)
            excess = np.where(
                expected > 0, np.square(x.T @ target).sum(1) / (expected + 1e-30) - 1, 0
            )
            sums, sizes = np.bincount(self.origins, excess), np.bincount(self.origins)
            found |= (sums * freedom**0.5 > DEVIATIONS * (2 * sizes) ** 0.5)[self.origins]
        return found

    def only(self, kept: Any) -> "Features":
        columns = np.maximum(np.cumsum(kept) - 1, 0).astype(np.int16)[self.columns]
        return Features(self.ids, columns, self.values * kept[self.columns], self.origins[kept])

    def fingerprint(self) -> str:
        return checksum("", pack_ids("ids", self.ids) | {"at": self.columns, "x": self.values})


def read_features(source: Any, side: str, known: pa.Array, encoding: str = "utf-8") -> Features:
    """From a file or a table with a column of ids. `known` are those that have ratings."""
    is_file = isinstance(source, str | Path)
    where = source if is_file else f"{side}_features"
    table = _read(Source(existing(source)), encoding) if is_file else materialised(source)
    if hasattr(table, "iloc") and table.index.name is not None and table.index.name not in table:
        table = table.reset_index()
    names = column_names(table) or []
    if len(set(names)) < max(len(names), 2):
        raise UserError(f"{where} must have ids and features, in columns with different names.")
    key = names.pop(by_name(list(map(str, names)), ReadSettings()).get(side, 0))
    written = as_ids(table[key], f"{side} ids")
    written = pc.utf8_trim_whitespace(written) if written.type == TEXT else written
    named = lengths(written.cast(TEXT)) > 0
    owners, ids = encode(written.filter(named))
    if not (is_known := find(ids, known) >= 0).any():
        raise UserError(f"No {side} in the column {key} of {where} has a rating. Is it the ids?")

    parts, origins = [], np.zeros(0, int)
    for name in names:
        column = as_column(table[name], f"feature {name}")
        if len(column) != len(named):
            raise UserError(f"The columns of {where} must be equally long.")
        rows, columns, values = _entries(column.filter(named), f"{name} in {where}")
        parts.append((owners[rows], len(origins) + columns, values))
        origins = np.append(origins, np.full(columns.max(initial=-1) + 1, len(parts)))
    features = _commonest(ids, is_known, origins, *map(np.concatenate, zip(*parts, strict=True)))
    if not features.width:
        warn(f"No feature in {where} is shared by two {side}s with ratings, so none can help.")
    return features


def _read(source: Source, encoding: str) -> pa.Table:
    """Text stays as it was written. The delimiter is the one that the header has most of."""
    if source.is_parquet():
        return parquet_table(source.path)
    try:
        with source.open(encoding) as stream:
            data = stream.read().lstrip("\n").encode()
        header = data.partition(b"\n")[0]
        parsing = pyarrow.csv.ParseOptions(
            delimiter=max(",\t;|", key=header.decode().count), newlines_in_values=True
        )
        names = pyarrow.csv.read_csv(pa.py_buffer(header + b"\n"), None, parsing).column_names
        as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT))
        return pyarrow.csv.read_csv(pa.py_buffer(data), None, parsing, as_text)
    except pa.ArrowException as error:
        raise UserError(f"{source} cannot be read as a table with a header: {error}") from error


def _entries(column: pa.Array, what: str) -> Entries:
    """A column of numbers or dates is numeric. Any other has categories, perhaps several a row."""
    try:
        if not hasattr(column, "flatten"):
            text = pc.utf8_trim_whitespace(column.cast(TEXT))
            rows = np.flatnonzero(~pc.is_in(text.fill_null(""), MISSING).to_numpy(False))
            if len(rows) and np.isfinite(numbers := as_times(text.take(rows))).all():
                return _between_knots(rows, numbers)
            column = pc.split_pattern(text, "|")
        labels = pc.utf8_trim_whitespace(pc.list_flatten(column).cast(TEXT))
    except pa.ArrowException as error:
        raise UserError(f"{what} must be numbers, text or lists, not {column.type}.") from error
    given = lengths(labels) > 0
    rows = pc.list_parent_indices(column).to_numpy()[given]
    return rows, encode(labels.filter(given))[0], np.ones(len(rows))


def _between_knots(rows: Any, numbers: Any) -> Entries:
    """So a number's effect is piecewise linear, whatever its scale and its outliers."""
    knots = np.unique(numbers)
    if len(knots) > KNOTS:
        knots = np.unique(np.quantile(numbers, np.linspace(0, 1, KNOTS)))
    below, share = np.divmod(np.interp(numbers, knots, np.arange(len(knots))), 1)
    return np.tile(rows, 2), np.append(below, below + 1).astype(int), np.append(1 - share, share)


def _commonest(
    ids: pa.Array, is_known: Any, origins: Any, rows: Any, columns: Any, values: Any
) -> Features:
    """Without repeats, and with only the columns that rows with ratings share."""
    width = len(origins)
    firsts = np.unique((rows.astype(np.int64) * width + columns)[values > 0], return_index=True)[1]
    rows, columns, values = (x[values > 0][firsts] for x in (rows, columns, values))
    counts = np.bincount(columns[is_known[rows]], minlength=width)
    commonest = np.argsort(-counts, kind="stable")
    ranks = np.argsort(commonest)[columns]
    width = min(MOST_COLUMNS, int(np.count_nonzero(counts > 1)))
    order = np.lexsort((ranks, rows))
    rows, ranks, values = (x[order[ranks[order] < width]] for x in (rows, ranks, values))
    places = np.arange(len(rows)) - np.searchsorted(rows, rows)
    shape, kept = (
        (len(ids) + 1, min(MOST_OF_A_ROW, places.max(initial=-1) + 1)),
        places < MOST_OF_A_ROW,
    )
    features = Features(
        ids, np.zeros(shape, np.int16), np.zeros(shape, np.float16), origins[commonest[:width]]
    )
    features.columns[rows[kept], places[kept]] = ranks[kept]
    features.values[rows[kept], places[kept]] = values[kept]
    return features


def tested_rows(counts: Any) -> tuple[Any, Any]:
    """For `Features.telling`: the rows with the most ratings, and their weights."""
    rows = np.argsort(-counts, kind="stable")[:TESTED_ROWS]
    return rows, trust(counts[rows])


def trust(counts: Any) -> Any:
    """How well so many ratings tell a row, from 0 to 1."""
    return (counts / (counts + HALF_TRUSTED)).astype(np.float32)
