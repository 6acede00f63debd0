"""The CPU kernels behind `ops.changes`, which make one pass where PyTorch makes several."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from mf_triton.ops.changes import Term
from mf_triton.ops.cpu.aliases import Float, Floats, Ints, Key
from mf_triton.ops.cpu.index import addresses_in, addresses_of
from mf_triton.ops.cpu.int8 import close, copy, output
from mf_triton.ops.cpu.jit import SOURCE_HASH, kernel
from mf_triton.ops.cpu.rows import Row, either_pool, mix, normalise, put, storage_of, wide
from mf_triton.ops.tables import Packed, Table


def subtract_rows(table: Table, rows: Tensor, base: Table, slots: Tensor, change: Tensor) -> None:
    """Write the factors `table[rows] - base[slots]` into `change`, (rows, width) fp32."""
    changes = addresses_in([change], np.zeros(len(rows), int), np.arange(len(rows)))
    subtract = _subtract_kernel(table.width, int(table.precision.format))
    subtract(addresses_of(table, rows.numpy()), addresses_of(base, slots.numpy()), changes)


def add_rows(table: Table, rows: Tensor, terms: list[Term], key: int, moved: bool) -> None:
    """Add the weighted terms to the factors of `rows`, as `ops.changes.add` describes.

    Each term's own `rows` are positions in `rows`.
    """
    sources, row_tiers = np.zeros((len(rows), len(terms)), np.int64), table.row_tiers[rows]
    weights, spare = np.zeros(sources.shape, np.float32), np.zeros((2, table.width), np.float32)
    for n, term in enumerate(terms):
        tiers, pools = term.tiers(row_tiers).numpy(), term.values.pools
        indices = np.empty(len(tiers), int)
        for tier, pool in enumerate(pools):
            indices[tiers == tier] = np.arange(len(pool))
        sources[term.rows.numpy(), n] = addresses_in(pools, tiers, indices)
        weights[term.rows.numpy(), n] = term.weights.numpy()
    add = _add_kernel(table.width, int(table.precision.format), int(table.precision.stochastic))
    add(
        addresses_of(table, rows.numpy()),
        sources,
        weights,
        moved,
        table.normalised,
        np.uint32(key),
        spare,
    )


def add_to_rows(table: Table, rows: Tensor, change: Tensor, key: int) -> None:
    """Add `change`, (rows, width) fp32, to distinct rows. `key` seeds any rounding noise."""
    values = Packed([pool[:0] for pool in table.pools[:-1]] + [change], [])
    term = Term(torch.arange(len(rows)), values, change.new_ones(len(rows)))
    add_rows(table, rows, [term], key, False)


@either_pool
def load_row(storage: Row, row: Row, values: Row) -> None:
    copy(row, values, 0)


@either_pool
def store_row(storage: Row, row: Row, values: Row, key: Key) -> None:
    copy(values, output(row, values), key)
    close(row, values, key)


@either_pool
def _take_away(storage: Row, row: Row, values: Row) -> None:
    for c in range(len(row)):
        put(values, c, values[c] - row[c], 0)


@either_pool
def _add_term(storage: Row, term: Row, weight: Float, origin: Row, values: Row) -> None:
    for c in range(len(term)):
        put(values, c, values[c] + weight * (term[c] - origin[c]), 0)


@cache
def _subtract_kernel(width: int, format: int) -> Callable[..., int]:
    source_hash = SOURCE_HASH

    def subtract(rows: Ints, bases: Ints, changes: Ints) -> int:
        """Set each change to its row minus its base. Each argument is (rows,) addresses."""
        storage = storage_of(width, format, 0)
        for at in range(len(rows)):
            load_row(storage, rows[at], wide(storage, changes[at]))
            _take_away(storage, bases[at], wide(storage, changes[at]))
        return source_hash

    return kernel(subtract)


@cache
def _add_kernel(width: int, format: int, stochastic: int) -> Callable[..., int]:
    source_hash = SOURCE_HASH

    def add(
        rows: Ints, terms: Ints, weights: Floats, moved: bool, unit: bool, key: Key, spare: Floats
    ) -> int:
        """Add a weighted sum of terms to each row.

        `rows` is (rows,) addresses. `terms` is (rows, terms) addresses, with 0 for a missing term,
        and `weights` has the same shape. If `moved`, what is added is each term's difference from
        the row. If `unit`, each result is normalised. `spare` is two fp32 rows of zeros.
        """
        storage = storage_of(width, format, stochastic)
        values, origin = wide(storage, spare[0].ctypes.data), wide(storage, spare[1].ctypes.data)
        for at in range(len(rows)):
            load_row(storage, rows[at], values)
            if moved:
                copy(values, origin, 0)
            for n in range(terms.shape[1]):
                if terms[at, n]:
                    _add_term(storage, terms[at, n], weights[at, n], origin, values)
            if unit:
                normalise(values, values)
            store_row(storage, rows[at], values, mix(key, np.uint32(at)))
        return source_hash

    return kernel(add)
