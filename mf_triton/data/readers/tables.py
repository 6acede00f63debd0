"""Reading ratings from Parquet, data frames, sparse matrices and arrays."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mf_triton.data.ratings import Ratings
from mf_triton.data.readers.collector import Checked, Collector
from mf_triton.data.readers.columns import RATED, by_name, by_number, by_position, from_header
from mf_triton.errors import UserError, warn
from mf_triton.machine import ahead_in_threads
from mf_triton.model.ids import as_column

BATCH = 2**19  # rows
SAMPLED = 1000  # rows
MOST_COLUMNS = 4  # in data without column names: user, item, rating and time
SMALL_RATING = 10  # A matrix of ratings seldom has a larger value, but a column of ids soon does.


@contextmanager
def _parquet_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}") from error


def parquet_table(path: Path) -> pa.Table:
    """Read and validate a whole Parquet file or folder."""
    import pyarrow.parquet as pq

    with _parquet_errors(path):
        table = pq.read_table(path, page_checksum_verification=True)
        table.validate(full=True)
        # Arrow decodes names only when asked for them, so ask here, where an error is caught.
        return table.rename_columns(table.column_names)


def read_parquet(path: Path, collector: Collector) -> None:
    import pyarrow.parquet as pq

    with _parquet_errors(path), pq.ParquetFile(path, page_checksum_verification=True) as file:
        names, first = _choose(file.schema_arrow.names, collector, path), 1
        for batch in file.iter_batches(BATCH, columns=list(names.values())):
            columns = {role: as_column(batch[name], name) for role, name in names.items()}
            collector.add(collector.check(columns, partial(_place, path, first)))
            first += len(batch)


def _place(part: Path, first: int, row: int) -> str:
    return f"{part}, row {first + row}"


def _choose(
    names: list[Any], collector: Collector, where: object, *, counted: bool = False
) -> dict[str, Any]:
    """Return the name of each role's column. Columns named 0, 1, 2... are assigned by position.

    `counted` is passed to `by_position`.
    """
    if collector.settings.layout == "sequences":
        raise UserError(
            f"dataset.layout=sequences is for text files. {where} needs a row an event."
        )
    if names and all(str(name) == str(at) for at, name in enumerate(names)):
        columns = by_position(collector, len(names), where, counted=counted)
    else:
        columns = from_header([str(name) for name in names], collector, where)
    return {role: names[at] for role, at in columns.items()}


def materialised(data: Any) -> Any:
    """Convert a Polars frame, lazy or not, or anything else with `to_arrow`, to Arrow.

    `Ratings` and all other objects are returned unchanged.
    """
    if type(data).__name__ == "LazyFrame":
        data = data.collect()
    return data.to_arrow() if hasattr(data, "to_arrow") and not isinstance(data, Ratings) else data


def column_names(data: Any) -> list[Any] | None:
    """Return the column names of a table or a mapping, or None for any other object."""
    names = data if isinstance(data, Mapping) else getattr(data, "column_names", None)
    names = data.columns if hasattr(type(data), "columns") and names is None else names
    return None if names is None else list(names)


def _is_rows(data: Any, needed: int) -> bool:
    """Return whether a list or a tuple of sequences holds rows, as opposed to columns.

    A list holds rows and a tuple holds columns, but a database cursor gives its rows as a tuple of
    tuples. That case is judged by its shape and types. `needed` is the number of required columns.
    """
    if not isinstance(data, list | tuple) or not all(isinstance(x, tuple | list) for x in data):
        return False
    if isinstance(data, list) or len(data) > MOST_COLUMNS:
        return True
    if not data or not all(isinstance(x, tuple) and needed <= len(x) <= MOST_COLUMNS for x in data):
        return False
    is_mixed = any(len({isinstance(value, str) for value in x}) > 1 for x in data)
    if is_mixed or len(data) < needed or len(data[0]) == needed < len(data):
        return True
    if len(data[0]) == needed or len(data) > needed:
        warn("A tuple of tuples was read as columns. If it holds rows, pass it as a list.")
    return False


def named_columns(data: Any) -> Any:
    """Convert data to a form whose columns can be looked up by name.

    A list of rows becomes a dict of columns, a pandas frame's index becomes columns if it has
    labels, and a Polars frame becomes an Arrow table. Anything else is returned unchanged.
    """
    data = materialised(data)
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        levels = set(data.index.names)
        has_labels = levels != {None} or type(data.index).__name__ != "RangeIndex"
        return data.reset_index() if has_labels and not levels & set(data.columns) else data
    if isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data):
        names = dict.fromkeys(name for row in data for name in row)
        return {name: [row.get(name) for row in data] for name in names}
    if isinstance(data, list) and data and all(isinstance(row, tuple | list) for row in data):
        if len({len(row) for row in data}) > 1:
            raise UserError("The rows of a list must be equally long. Pass columns as a tuple.")
        fields = getattr(data[0], "_fields", range(len(data[0])))
        return dict(zip(fields, map(list, zip(*data, strict=True)), strict=True))
    return data


def _is_pivoted(data: Any) -> bool:
    """Return whether a data frame's axis of columns has a name, as it does after a pivot."""
    return getattr(getattr(data, "columns", None), "name", None) is not None


def _refuse_a_matrix(cells: Any) -> None:
    """Raise an error if a 2-D array looks like a users x items matrix, not rows of ratings.

    It does if its numbers are all as small as ratings, and it has over three columns or would
    repeat many pairs if it were read as rows.
    """
    if cells.dtype.kind not in "iuf" or len(cells) < 2 or cells.shape[1] < len(RATED):
        return
    if not np.abs(np.nan_to_num(cells[:: len(cells) // SAMPLED + 1])).max() <= SMALL_RATING:
        return
    if cells.shape[1] > len(RATED) or 4 * len(np.unique(cells[:, :2], axis=0)) < 3 * len(cells):
        raise UserError(
            f"The data looks like a {len(cells):,} x {cells.shape[1]} matrix of users and items. "
            "Pass such a matrix as scipy.sparse.coo_array(matrix), which leaves out its zeros. "
            "If it is rows of user, item and rating, pass its columns as a tuple."
        )


def read_object(data: Any, collector: Collector) -> Ratings:
    """Read ratings from a sparse matrix, a tuple of columns, rows, or named columns."""
    data = data.to_arrow() if isinstance(data, Ratings) else materialised(data)
    if hasattr(data, "tocoo"):
        entries = data.tocoo()
        kept = (entries.data != 0) | (data.format not in ("bsr", "dia"))  # These pad with zeros.
        data = entries.row[kept], entries.col[kept], entries.data[kept]
    elif isinstance(data, np.ndarray) and data.ndim == 2:
        if data.shape[1] <= MOST_COLUMNS:
            _refuse_a_matrix(data)
        data = tuple(data.T)
    elif _is_rows(data, len(collector.required)):
        if len({len(row) for row in data}) > 1 or (data and len(data[0]) > MOST_COLUMNS):
            raise UserError(
                "A list must hold rows of user, item and rating. Pass columns as a tuple."
            )
        if data and isinstance(data[0], list):
            with suppress(TypeError):
                _refuse_a_matrix(np.array([[x + 0.0 for x in row] for row in data[:SAMPLED]]))
        data = tuple(map(list, zip(*data, strict=True))) or ([], [], [])
    elif not hasattr(data, "iloc") or (any(data.index.names) and not _is_pivoted(data)):
        data = named_columns(data)
    if isinstance(data, tuple):
        data = dict(enumerate(data))

    names = column_names(data)
    if names is None:
        raise UserError(
            f"Cannot read ratings from a {type(data).__name__}. Pass a path, a data frame, "
            "a sparse matrix, or arrays of users, items and ratings."
        )
    is_wide = len(names) > MOST_COLUMNS and not by_number(collector.settings)
    if (_is_pivoted(data) or is_wide) and not by_name(list(map(str, names)), collector.settings):
        raise UserError(
            f"The data has {len(names):,} columns with no usual name, so it is not rows of user, "
            "item and rating. Name them, or pass a users x items matrix as a SciPy sparse matrix."
        )
    if hasattr(data, "iloc") and names == list(range(len(names))):
        _refuse_a_matrix(data.to_numpy())
    # Columns are cached because `read` may run twice, and an iterator can be read only once.
    column_of = cache(lambda name, role: as_column(data[name], f"{role}s"))

    def read(collector: Collector) -> Ratings:
        chosen = _choose(list(names), collector, "The data", counted=True)
        columns = {role: column_of(name, role) for role, name in chosen.items()}
        if len({len(column) for column in columns.values()}) > 1:
            sizes = ", ".join(f"{len(column):,} {role}s" for role, column in columns.items())
            raise UserError(f"The columns must be equally long, but there are {sizes}.")

        def check(first: int) -> Checked:
            batch = {role: column[first : first + BATCH] for role, column in columns.items()}
            return collector.check(batch, lambda row: f"The data, at position {first + row}")

        collector.expect(len(columns["user"]), columns)
        firsts = range(0, len(columns["user"]), BATCH)
        for checked in (ahead_in_threads if len(firsts) > 1 else map)(check, firsts):
            collector.add(checked)
        return collector.finish("The data")

    return collector.run(read)
