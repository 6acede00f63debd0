"""Reading whole tables, such as features and filters, from the same formats as ratings."""

import csv
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa

from mf_triton.data.parts import parts_of
from mf_triton.data.readers.columns import by_name
from mf_triton.data.readers.delimited import Block, blocks_of, rows_of
from mf_triton.data.readers.dialect import BLANKS, is_json, opening_lines
from mf_triton.data.readers.table_dialect import table_dialect
from mf_triton.data.readers.tables import column_names, named_columns, parquet_table
from mf_triton.data.sources import Source, existing, line_blocks
from mf_triton.errors import UserError
from mf_triton.machine import ahead_in_threads
from mf_triton.model.ids import TEXT, as_column
from mf_triton.settings import ReadSettings


def read_table(
    source: Any, what: str, encoding: str, is_id: Callable[[str], bool]
) -> dict[str, pa.Array]:
    """Return every column of a file, a folder or an object, by name. Text is not converted.

    `what` names the source in messages. `is_id` recognises some of the ids in the table, which
    helps to tell a first row of data from a header.
    """
    if isinstance(source, str | Path):
        what, parts = str(source), parts_of(existing(source))
        tables = [_read_file(Source(part), encoding, is_id) for part in parts]
        if len({tuple(table) for table in tables}) != 1:
            raise UserError(f"The parts of {what} must have the same columns.")
        return {x: pa.concat_arrays([table[x] for table in tables]) for x in tables[0]}
    table = named_columns(source)
    if (names := column_names(table)) is None:
        raise UserError(f"{what} must be a path, a data frame, rows, or a mapping of columns.")
    return _as_columns(table, names, what)


def read_list(path: Path, role: str | None, encoding: str = "utf-8") -> list[str] | pa.Table:
    """Return a Parquet file as a table, or a text file's ids, one a line.

    A first line that is a usual name for the ids of `role` is left out.
    """
    source = Source(existing(path))
    if source.is_parquet():
        return parquet_table(source.path)
    blocks = (data.decode().split("\n") for data, _ in line_blocks(source, encoding))
    lines = [line for block in blocks for line in (x.strip(BLANKS) for x in block) if line]
    quoted = (next(csv.reader([x])) if x[0] == x[-1] == '"' else [x] for x in lines)
    ids = [fields[0] if len(fields) == 1 else x for fields, x in zip(quoted, lines, strict=True)]
    return ids[role in by_name(ids[:1], ReadSettings()) :]


def _read_file(source: Source, encoding: str, is_id: Callable[[str], bool]) -> dict[str, pa.Array]:
    """Return every column of one Parquet, JSON Lines or delimited file, by name."""
    if source.is_parquet():
        table = parquet_table(source.path)
        return _as_columns(table, table.column_names, source)
    head = opening_lines(source, encoding)
    if is_json(head):
        table = named_columns(_json_objects(source, encoding))
        return _as_columns(table, list(table), source)
    dialect = table_dialect(head, source, is_id)

    def checked_columns(block: Block) -> dict[str, pa.Array]:
        rows = rows_of(block, source, dialect)
        misshapen, describe = rows.misshapen(dialect)
        if misshapen.any():
            row = int(misshapen.argmax())
            raise UserError(f"{source.line(rows.lines, row)} cannot be read: {describe(row)}.")
        return rows.columns

    blocks = list(ahead_in_threads(checked_columns, blocks_of(source, dialect, encoding)))
    nothing = pa.array([], TEXT)
    return {
        x: pa.concat_arrays([nothing, *(block[x] for block in blocks)]) for x in dialect.columns
    }


def _json_objects(source: Source, encoding: str) -> list[dict[str, Any]]:
    objects = []
    for data, numbers in line_blocks(source, encoding):
        for number, line in zip(numbers, data.split(b"\n"), strict=False):
            try:
                objects += [dict(json.loads(line))] if line.strip() else []
            except (ValueError, TypeError, RecursionError):
                raise UserError(f"{source}, line {number}: it is not a JSON object.") from None
    return objects


def _as_columns(table: Any, names: list[Any], where: object) -> dict[str, pa.Array]:
    """Convert a table's columns to Arrow arrays, and check their names and lengths."""
    if len(set(map(str, names))) < len(names):
        raise UserError(f"The columns of {where} must have different names.")
    columns = {str(name): as_column(table[name], f"values of {name}") for name in names}
    if len({len(column) for column in columns.values()}) > 1:
        raise UserError(f"The columns of {where} must be equally long.")
    return columns
