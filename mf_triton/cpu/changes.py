"""The kernels of a distributed exchange, which take and add changes in one pass over the rows.

All rows are given by address.
"""

from functools import cache
from typing import Any

import numpy as np

from mf_triton.cpu.jit import SOURCE_HASH, inlined, kernel
from mf_triton.cpu.rows import either_pool, mix, put, storage_of, wide


@inlined
def _copy(source: Any, target: Any, key: Any) -> None:
    for c in range(len(source)):
        put(target, c, source[c], key)


@either_pool
def _load(storage: Any, row: Any, values: Any) -> None:
    _copy(row, values, 0)


@either_pool
def _store(storage: Any, row: Any, values: Any, key: Any) -> None:
    _copy(values, row, key)


@either_pool
def _take_away(storage: Any, row: Any, values: Any) -> None:
    for c in range(len(row)):
        put(values, c, values[c] - row[c], 0)


@either_pool
def _add_term(storage: Any, term: Any, weight: Any, origin: Any, values: Any) -> None:
    for c in range(len(term)):
        put(values, c, values[c] + weight * (term[c] - origin[c]), 0)


@cache
def subtract_kernel(width: int, format: int) -> Any:
    source_hash = SOURCE_HASH

    def subtract(rows: Any, bases: Any, changes: Any) -> int:
        storage = storage_of(width, format, 0)
        for at in range(len(rows)):
            _load(storage, rows[at], wide(storage, changes[at]))
            _take_away(storage, bases[at], wide(storage, changes[at]))
        return source_hash

    return kernel(subtract)


@cache
def add_kernel(width: int, format: int, stochastic: int) -> Any:
    source_hash = SOURCE_HASH

    def add(rows: Any, terms: Any, weights: Any, moved: bool, key: Any, spare: Any) -> int:
        """Add `weights[row, n]` times `terms[row, n]`, unless its address is 0.

        A `moved` term counts by its difference from the row. `spare` is two rows of zeros.
        """
        storage = storage_of(width, format, stochastic)
        values, origin = wide(storage, spare[0].ctypes.data), wide(storage, spare[1].ctypes.data)
        for at in range(len(rows)):
            _load(storage, rows[at], values)
            if moved:
                _load(storage, rows[at], origin)
            for n in range(terms.shape[1]):
                if terms[at, n]:
                    _add_term(storage, terms[at, n], weights[at, n], origin, values)
            _store(storage, rows[at], values, mix(key, np.uint32(at)))
        return source_hash

    return kernel(add)
