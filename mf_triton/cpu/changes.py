"""The kernels of a distributed exchange, which take and add changes in one pass over the rows.

A change is a row of fp32 factors, without padding, and then a bias.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mf_triton.cpu.jit import SOURCE_HASH, kernel
from mf_triton.cpu.rows import copy, either_pool, mix, storage_of, wide


@intrinsic
def _floats_at(_: Any, address: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(types.int64), lower


@either_pool
def _load(storage: Any, row: Any, values: Any) -> None:
    copy(row, wide(storage, values.ctypes.data), 0)


@either_pool
def _store(storage: Any, row: Any, values: Any, key: Any) -> None:
    copy(wide(storage, values.ctypes.data), row, key)


@cache
def subtract_kernel(width: int, format: int) -> Any:
    source_hash = SOURCE_HASH

    def subtract(rows: Any, bases: Any, biases: Any, changes: Any, spare: Any) -> int:
        """Fill `changes` from the addresses of rows and bases, and the changes of the biases."""
        storage, (new, old) = storage_of(width, format, 0), (spare[0], spare[1])
        for at in range(len(rows)):
            _load(storage, rows[at], new)
            _load(storage, bases[at], old)
            change = changes[at]
            for c in range(len(change) - 1):
                change[c] = new[c] - old[c]
            change[-1] = biases[at]
        return source_hash

    return kernel(subtract)


@cache
def add_kernel(width: int, format: int, stochastic: int) -> Any:
    source_hash = SOURCE_HASH

    def add(
        rows: Any, biases: Any, changes: Any, weights: Any, factors: int, key: Any, spare: Any
    ) -> int:
        """Add `weights[row, n]` times the change at `changes[row, n]`, unless that address is 0."""
        storage = storage_of(width, format, stochastic)
        for at in range(len(rows)):
            _load(storage, rows[at], spare)
            for n in range(changes.shape[1]):
                if changes[at, n]:
                    change, weight = _floats_at(changes[at, n]), weights[at, n]
                    for c in range(factors):
                        spare[c] += weight * change[c]
                    biases[at] += weight * change[factors]
            _store(storage, rows[at], spare, mix(key, np.uint32(at)))
        return source_hash

    return kernel(add)
