"""Parquet, data frames, sparse matrices and arrays."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mf_triton.data.ids import as_column
from mf_triton.data.ratings import Ratings
from mf_triton.data.readers.collector import Collector
from mf_triton.data.readers.columns import by_name, by_number, by_position, from_header
from mf_triton.errors import UserError, warn

BATCH = 2**21  # rows
MOST_COLUMNS = 4  # without names: user, item, rating, time


@contextmanager
def _parquet_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}") from error


def parquet_table(path: Path) -> pa.Table:
    import pyarrow.parquet as pq

    with _parquet_errors(path):
        table = pq.read_table(path, page_checksum_verification=True)
        table.validate(full=True)
        return table.rename_columns(table.column_names)  # Names are decoded only when asked for.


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
    """The name of each role's column. Columns that are merely numbered go by position."""
    if names and all(str(name) == str(at) for at, name in enumerate(names)):
        columns = by_position(collector, len(names), where, counted=counted)
    else:
        columns = from_header([str(name) for name in names], collector, where)
    return {role: names[at] for role, at in columns.items()}


def materialised(data: Any) -> Any:
    """Polars' frames, lazy or not, as Arrow's. Anything else stays as it is."""
    if type(data).__name__ == "LazyFrame":
        data = data.collect()
    return data.to_arrow() if hasattr(data, "to_arrow") and not isinstance(data, Ratings) else data


def column_names(data: Any) -> list[Any] | None:
    """Of a table or a mapping."""
    names = data if isinstance(data, Mapping) else getattr(data, "column_names", None)
    names = data.columns if hasattr(type(data), "columns") and names is None else names
    return None if names is None else list(names)


def _is_rows(data: Any, needed: int) -> bool:
    """A list holds rows, and a tuple columns; but a database cursor gives a tuple of tuples."""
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


def read_object(data: Any, collector: Collector) -> None:
    """A tuple of columns, or anything that holds rows or named columns."""
    data = data.to_arrow() if isinstance(data, Ratings) else materialised(data)
    if hasattr(data, "tocoo"):
        entries = data.tocoo()
        kept = (entries.data != 0) | (data.format not in ("bsr", "dia"))  # whose zeros are padding
        data = entries.row[kept], entries.col[kept], entries.data[kept]
    elif isinstance(data, np.ndarray) and data.ndim == 2:
        data = tuple(data.T)
    elif _is_rows(data, len(collector.required)):
        if len({len(row) for row in data}) > 1 or (data and len(data[0]) > MOST_COLUMNS):
            raise UserError(
                "A list must hold rows of user, item and rating. Pass columns as a tuple."
            )
        data = tuple(map(list, zip(*data, strict=True))) or ([], [], [])
    if isinstance(data, tuple):
        data = dict(enumerate(data))

    names = column_names(data)
    if names is None:
        raise UserError(
            f"Cannot read ratings from a {type(data).__name__}. Pass a path, a data frame, "
            "a sparse matrix, or arrays of users, items and ratings."
        )
    is_pivoted = hasattr(data, "iloc") and data.columns.name is not None
    is_wide = len(names) > MOST_COLUMNS and not by_number(collector.settings)
    if (is_pivoted or is_wide) and not by_name(list(map(str, names)), collector.settings):
        raise UserError(
            f"The data has {len(names):,} columns with no usual name, so it is not rows of user, "
            "item and rating. Name them, or pass a users x items matrix as a SciPy sparse matrix."
        )
    chosen = _choose(list(names), collector, "The data", counted=True)
    columns = {role: as_column(data[name], f"{role}s") for role, name in chosen.items()}
    if len({len(column) for column in columns.values()}) > 1:
        sizes = ", ".join(f"{len(column):,} {role}s" for role, column in columns.items())
        raise UserError(f"The columns must be equally long, but there are {sizes}.")
    collector.add(collector.check(columns, lambda row: f"The data, at position {row}"))
