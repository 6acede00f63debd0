"""Exporting a model as Parquet tables, as vectors for an index, or in LIBMF's format."""

from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ..files import replacing
from .base import Model
from .ids import TEXT
from .lists import Positions
from .timelines import Timelines

# LIBMF has a line for every number up to the largest id. With more gaps, the ids are renumbered.
MOST_LIBMF_GAPS = 10_000_000


def as_table(model: Model, name: str) -> pa.Table:
    """Return the ids, biases and factors of the "user" or "item" side, in the ratings' units.

    A score is the offset, plus both biases, plus the inner product of the factors. The offset, the
    mean and the clipping range are in the schema's metadata.
    """
    side = model.side(name)
    factors, biases = _in_units(model, name)
    lists = pa.FixedSizeListArray.from_arrays(factors.ravel(), model.k)
    metadata = {key: repr(getattr(model, key)) for key in ("offset", "mean", "low", "high")}
    return pa.table({name: side.ids, "bias": biases, "factors": lists}, metadata=metadata)


def item_vectors(model: Model) -> pa.Table:
    """Return a table of item and vector: the factors, and then the bias.

    For a model of ratings there follows a 1, by which each user's own bias is multiplied.
    """
    factors, biases = _in_units(model, "item")
    ones = [np.ones_like(biases) for _ in model.vector_ends(np.zeros(0, int))]
    return pa.table({"item": model.items.ids, "vector": _vectors(factors, biases, *ones)})


def user_vectors(
    model: Model, ids: pa.Array, users: Positions, history: Timelines | None = None
) -> pa.Table:
    """Return a table of user and vector, whose inner product with an item's vector is its score.

    `users` are the positions of the `ids` in the model, or -1.
    """
    factors = model.queries(users, history) * np.float32(model.unit**0.5)
    return pa.table(
        {"user": ids, "vector": _vectors(factors, np.ones(len(users)), *model.vector_ends(users))}
    )


def _vectors(factors: np.ndarray, *columns: np.ndarray) -> pa.Array:
    """Return the rows of `factors`, each followed by its entries in `columns`, as fp32 lists."""
    rows = np.column_stack([factors, *(column.astype(np.float32) for column in columns)])
    return pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])


def export_parquet(model: Model, folder: Path) -> list[Path]:
    """Write the factors and biases of each side in the folder, and return the files' paths."""
    return _write_tables(folder, as_table(model, "user"), as_table(model, "item"))


def export_vectors(model: Model, folder: Path) -> list[Path]:
    """Write the vectors of each side in the folder, and return the files' paths."""
    users = user_vectors(model, model.users.ids, np.arange(len(model.users.ids)))
    return _write_tables(folder, users, item_vectors(model))


def _write_tables(folder: Path, users: pa.Table, items: pa.Table) -> list[Path]:
    """Write `users.parquet` and `items.parquet` in the folder, and return their paths."""
    import pyarrow.parquet as pq

    tables = {folder / "users.parquet": users, folder / "items.parquet": items}
    with ExitStack() as stack:  # Neither file is moved into place until both are written.
        for path, table in tables.items():
            pq.write_table(table, stack.enter_context(replacing(path)))
    return list(tables)


def _in_units(model: Model, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a side's (ids, k) factors and (ids,) biases, scaled to the ratings' units.

    A user's factors are their query, which for a next-pick model includes their recent taste.
    """
    side = model.side(name)
    rows = model.queries(np.arange(len(side.ids))) if name == "user" else side.factors[:]
    return rows * np.float32(model.unit**0.5), side.biases * np.float32(model.unit)


def export_libmf(model: Model, path: Path) -> list[Path]:
    """Write the model in LIBMF's text format, and return the paths of the files written.

    LIBMF predicts p.q alone, so the biases become two more factors. If a side's ids cannot serve as
    row numbers, they are renumbered, and a CSV file beside the model maps ids to numbers.
    """
    (p, b_u), (q, b_i) = _in_units(model, "user"), _in_units(model, "item")
    rows = {
        "p": np.column_stack([p, model.offset + b_u, np.ones(len(p), np.float32)]),
        "q": np.column_stack([q, np.ones(len(q), np.float32), b_i]),
    }
    written, numbers = [path], {}
    with ExitStack() as stack:
        for letter, name, ids in (("p", "user", model.users.ids), ("q", "item", model.items.ids)):
            own = _own_numbers(ids)
            numbers[letter] = np.arange(len(ids)) if own is None else own
            if own is None:
                written.append(Path(f"{path}.{name}s.csv"))
                table = pa.table({name: ids, "index": numbers[letter]})
                pyarrow.csv.write_csv(table, stack.enter_context(replacing(written[-1])))
        with stack.enter_context(replacing(path)).open("w") as file:
            file.write(
                f"f 0\nm {numbers['p'].max() + 1}\nn {numbers['q'].max() + 1}\n"
                f"k {model.k + 2}\nb {model.mean:.9g}\n"
            )
            for letter in "pq":
                _write_rows(file, letter, numbers[letter], rows[letter])
    return written


def _own_numbers(ids: pa.Array) -> np.ndarray | None:
    """Return the ids as an int64 array, or None if they cannot serve as LIBMF's row numbers.

    Each must be a plain integer of at most nine digits: `7`, but not `007` or `-7`. Together they
    may leave no more than `MOST_LIBMF_GAPS` numbers unused.
    """
    if not pc.all(pc.match_substring_regex(ids.cast(TEXT), r"^(0|[1-9][0-9]{0,8})$")).as_py():
        return None
    numbers = ids.cast(pa.int64()).to_numpy()
    return numbers if numbers.max() - len(numbers) < MOST_LIBMF_GAPS else None


def _write_rows(file: TextIO, letter: str, numbers: np.ndarray, rows: np.ndarray) -> None:
    """Write a LIBMF line for every number up to the largest, with zeros for the unused ones.

    `rows` is (ids, k + 2), and `numbers` has the LIBMF number of each row.
    """
    row_of = np.full(numbers.max() + 1, -1)
    row_of[numbers] = np.arange(len(numbers))
    seen, unseen = "T" + " %.9g" * rows.shape[1], "F" + " 0" * rows.shape[1]
    for number, row in enumerate(row_of):
        file.write(f"{letter}{number} {seen % tuple(rows[row].tolist()) if row >= 0 else unseen}\n")


FORMATS = {"parquet": export_parquet, "vectors": export_vectors, "libmf": export_libmf}
