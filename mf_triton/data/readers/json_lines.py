"""JSON Lines: one object a line."""

import json
import re
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from mf_triton.data.readers.collector import Collector
from mf_triton.data.readers.columns import by_name, from_header
from mf_triton.data.sources import Source, line_blocks
from mf_triton.errors import MissingColumnError, UserError
from mf_triton.model.ids import TEXT

BROKEN = "it is not a JSON object with text or a number for each column"


def read_json_lines(head: list[str], source: Source, collector: Collector) -> None:
    """Read a JSON Lines file into the collector. The keys in its first lines act as the header."""
    objects = [line for line in head if line.strip()]
    if not _keys(objects[0]):
        raise UserError(f"{source} is not JSON Lines: its first line is not a whole JSON object.")
    names = list(dict.fromkeys(key for line in objects for key in _keys(line)))
    nested = [key for key, x in json.loads(objects[0]).items() if isinstance(x, list | dict)]
    try:
        keys = {role: names[at] for role, at in from_header(names, collector, source).items()}
    except MissingColumnError as error:
        if not nested:
            raise
        used = {names[at] for at in by_name(names, collector.settings).values()}
        if {*names} <= {*nested, *used}:  # No other column is left to name.
            raise _nested(source, nested[0]) from None
        raise type(error)(f"{error} {_nested(source, nested[0])}", error.role) from None
    for key in nested:
        if key in (keys["user"], keys["item"]):
            raise _nested(source, key)
    schema = pa.schema(dict.fromkeys(keys.values(), TEXT))
    written = (json.dumps(key, ensure_ascii=x) for key in schema.names for x in (False, True))
    number = rf"((?:{'|'.join(map(re.escape, written))})\s*:\s*)(-?(?:\d[-+.\deE]*|NaN|Infinity))"
    for data, numbers in line_blocks(source, collector.settings.encoding):
        # Numbers are read as the text that they were written in, so long ids keep every digit.
        text = pc.replace_substring_regex([data.decode()], number, r'\1"\2"')[0].as_py()
        lines = {n: x for n, x in zip(numbers, text.split("\n"), strict=False) if x.strip()}
        if lines:
            table, broken = _parse(list(lines.values()), schema)
            columns = {role: table[key].combine_chunks() for role, key in keys.items()}
            place = partial(source.line, list(lines))
            collector.add(collector.check(columns, place, (broken, lambda _: BROKEN)))


def _nested(source: Source, key: str) -> UserError:
    return UserError(
        f"{source} has more fields inside {key}, which are not read. Give each event a line of its "
        "own with plain values, as pandas' json_normalize does."
    )


def _keys(line: str) -> list[str]:
    """Return the printable keys of the JSON object on a line, or [] if the line is not one."""
    try:
        return list(filter(str.isprintable, dict.keys(json.loads(line))))
    except (ValueError, RecursionError, TypeError):
        return []


def _parse(lines: list[str], schema: pa.Schema) -> tuple[pa.Table, np.ndarray]:
    """Return a table with a row for each line, and a mask of the broken lines, whose rows are null.

    Arrow refuses a whole block for one broken line, so they are found by bisection.
    """
    if all(line.lstrip().startswith("{") for line in lines):
        data = "\n".join(lines).encode()
        reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        parsing = pyarrow.json.ParseOptions(
            explicit_schema=schema, unexpected_field_behavior="ignore"
        )
        with suppress(pa.ArrowInvalid):
            table = pyarrow.json.read_json(pa.py_buffer(data), reading, parsing)
            if len(table) == len(lines):
                return table, np.zeros(len(lines), bool)
    if not (half := len(lines) // 2):
        return pa.Table.from_pylist([{}], schema), np.ones(1, bool)
    tables, broken = zip(_parse(lines[:half], schema), _parse(lines[half:], schema), strict=True)
    return pa.concat_tables(tables), np.concatenate(broken)
