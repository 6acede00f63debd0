"""Reading the ids that a model is to forget. A mistake here deletes the wrong ones, or none."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from mf_triton.data.readers.columns import PAIR, by_name
from mf_triton.data.readers.tables import column_names, materialised
from mf_triton.data.readers.whole import read_list, read_table
from mf_triton.errors import UserError
from mf_triton.model.base import Model
from mf_triton.model.ids import TEXT, as_ids, find
from mf_triton.settings import ReadSettings

FIELDS = re.compile(r'[,;\t|]|^\{"')  # in a line of a table, or of JSON


def ids_to_forget(given: Any, side: str, model: Model, encoding: str = "utf-8") -> pa.Array:
    """Return a side's ids from one id, a column, a table, or the `Path` of a list or a table."""
    where = given if isinstance(given, Path) else f"The table of {side}s"
    given = _read(given, side, model, encoding) if isinstance(given, Path) else materialised(given)
    if (names := column_names(given)) is not None:
        found = _named_sides(list(map(str, names)), model)
        if side not in found and (found or len(names) > 1 or isinstance(given, Mapping)):
            raise UserError(
                f"{where} has no column of {side}s to forget; its columns are "
                f"{', '.join(map(str, names[:20]))}. If one of them has those, name it {side}."
            )
        given = given[names[found.get(side, 0)]]
    return as_ids(given, f"{side}s")


def _named_sides(names: Sequence[str], model: Model) -> dict[str, int]:
    """Return each side's place among the names, by the model's own name for it or a usual one."""
    user, item = (model.definition.get(f"{side}_column") for side in PAIR)
    found = by_name(names, ReadSettings(user_column=user, item_column=item))
    usual = {x: at for x, at in by_name(names, ReadSettings()).items() if at not in found.values()}
    return {side: at for side, at in (usual | found).items() if side in PAIR}


def _read(path: Path, side: str, model: Model, encoding: str) -> Any:
    """Return a file's list of ids, or its columns by name.

    Text is a list if any whole line is an id that the model knows, since ids may hold commas.
    """

    def are_known(ids: list[str]) -> list[bool]:
        return (find(pa.array(ids, TEXT), model.side(side).ids) >= 0).tolist()

    lines = read_list(path, None, encoding)
    if isinstance(lines, pa.Table):
        return lines
    if not any(are_known(lines)):
        if all(line.endswith((",", ";")) for line in lines):  # as a spreadsheet may leave them
            lines = [id for line in lines if (id := line.rstrip(",;"))]
        is_headed_list = _named_sides(lines[:1], model) and not FIELDS.search(lines[0])
        if not is_headed_list and any(map(FIELDS.search, lines)):
            return read_table(path, str(path), encoding, lambda id: are_known([id])[0])
    named = _named_sides(lines[:1], model)
    has_header = side in named or (named and not are_known(lines[:1])[0])
    return {lines[0]: lines[1:]} if has_header else lines
