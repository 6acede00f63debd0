"""JSON Lines: one object a line."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from mf_triton.data.ids import TEXT
from mf_triton.data.readers.collector import Collector
from mf_triton.data.readers.columns import from_header
from mf_triton.data.readers.text import Source, line_blocks, lines_of, place_in
from mf_triton.errors import UserError

# Numbers stay as they were written, so that long ids keep every digit.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode


def read_json_lines(source: Source, collector: Collector) -> None:
    keys: dict[str, str] = {}
    with source.open(collector.settings.encoding) as stream:
        for text, first in line_blocks(stream, source):
            lines, numbers = lines_of(text, first, source)
            objects = [_parse(line) for line in lines.to_pylist()]
            keys = keys or _keys(objects, source, collector)
            columns = {
                role: pa.array([_text(x, key) for x in objects], TEXT) for role, key in keys.items()
            }
            broken = np.array([x is None for x in objects], bool)
            collector.add(
                columns, place_in(source, numbers), (broken, lambda row: "it is not a JSON object")
            )


def _parse(line: str) -> dict[str, Any] | None:
    try:
        parsed = _decode(line)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def _text(parsed: dict[str, Any] | None, key: str) -> str | None:
    value = parsed.get(key) if parsed else None
    return value if isinstance(value, str) else None


def _keys(objects: list[Any], source: Source, collector: Collector) -> dict[str, str]:
    names = list({key: None for parsed in objects[:100] if parsed for key in parsed})
    if not names or objects[0] is None:
        raise UserError(f"{source} is not JSON Lines: its first line is not a whole JSON object.")
    columns = from_header(names, collector, source)
    return {role: names[at] for role, at in columns.items() if role in collector.roles}
