"""Parquet, data frames, sparse matrices and arrays."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mf_triton.data.ids import as_column
from mf_triton.data.readers.collector import Collector
from mf_triton.data.readers.columns import by_position, from_header
from mf_triton.errors import TRY_RANKING, UserError

BATCH = 2**21  # rows


def read_parquet(path: Path, collector: Collector) -> None:
    """A file, or a folder of parts in the order of their names."""
    import pyarrow.parquet as pq

    for part in _parts(path):
        try:
            with pq.ParquetFile(part) as file:
                names, first = _choose(file.schema_arrow.names, collector, part), 1
                for batch in file.iter_batches(BATCH, columns=list(names.values())):
                    columns = {role: as_column(batch[name], name) for role, name in names.items()}
                    collector.add(columns, partial(_place, part, first))
                    first += len(batch)
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{part} cannot be read as Parquet: {error}") from error


def _place(part: Path, first: int, row: int) -> str:
    return f"{part}, row {first + row}"


def _parts(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.rglob("*") if file.is_file())
    # Spark and its kin leave markers and checksums whose names start with _ or a dot.
    return [
        file for file in files if not any(name[0] in "_." for name in file.relative_to(path).parts)
    ]


def _choose(
    names: list[Any], collector: Collector, where: object, *, counted: bool = False
) -> dict[str, Any]:
    """The name of each role's column. Columns that are merely numbered go by position.

    With `counted`, a third such column is the count wherever it is not wanted as the rating.
    """
    if all(str(name) == str(at) for at, name in enumerate(names)):
        columns = by_position(collector.settings)
        if counted and "rating" not in collector.roles:
            columns.setdefault("count", columns["rating"])
        for role in collector.required:
            if not 0 <= columns.get(role, -1) < len(names):
                advice = f" {TRY_RANKING}" * (role == "rating")
                raise UserError(
                    f"{where} has {len(names)} columns, so it has no {role} column.{advice}"
                )
    else:
        columns = from_header(
            [str(name) for name in names], collector.settings, collector.required, where
        )
    return {
        role: names[at]
        for role, at in columns.items()
        if role in collector.roles and at < len(names)
    }


def read_object(data: Any, collector: Collector) -> None:
    """A tuple of columns, or anything that holds rows or named columns."""
    if hasattr(data, "tocoo"):
        entries = data.tocoo()
        data = entries.row, entries.col, entries.data
    elif hasattr(data, "to_arrow"):
        data = data.to_arrow()
    elif isinstance(data, np.ndarray) and data.ndim == 2:
        if data.shape[1] > 4:
            raise UserError(
                f"An array of shape {data.shape} is not rows of user, item and rating. "
                "Pass a users x items matrix as a SciPy sparse matrix."
            )
        data = tuple(data.T)
    elif isinstance(data, list) and all(isinstance(row, tuple | list) for row in data):
        if len({len(row) for row in data}) > 1 or (data and len(data[0]) > 4):
            raise UserError(
                "A list must hold rows of user, item and rating. Pass columns as a tuple."
            )
        data = tuple(map(list, zip(*data, strict=True))) or ([], [], [])
    if isinstance(data, tuple):
        data = dict(enumerate(data))

    names = (
        data
        if isinstance(data, Mapping)
        else getattr(data, "column_names", getattr(data, "columns", None))
    )
    if names is None:
        raise UserError(
            f"Cannot read ratings from a {type(data).__name__}. Pass a path, a data frame, "
            "a sparse matrix, or arrays of users, items and ratings."
        )
    chosen = _choose(list(names), collector, "The data", counted=True)
    columns = {role: as_column(data[name], f"{role}s") for role, name in chosen.items()}
    if len({len(column) for column in columns.values()}) > 1:
        sizes = ", ".join(f"{len(column):,} {role}s" for role, column in columns.items())
        raise UserError(f"The columns must be equally long, but there are {sizes}.")
    collector.add(columns, lambda row: f"The data, at position {row}")
