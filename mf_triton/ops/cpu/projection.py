"""Multiply a narrow matrix by the 0/1 matrix of user-item pairs, and then by its transpose."""

from collections.abc import Callable
from functools import cache

import numpy as np

from mf_triton.ops.cpu.aliases import Float, Floats, Ints
from mf_triton.ops.cpu.jit import SOURCE_HASH, inlined, kernel
from mf_triton.ops.cpu.rows import FP32, Row, held, put, storage_of, wide, zeros


@inlined
def _add(total: Row, scale: Float, row: Row) -> None:
    for c in range(len(row)):
        put(total, c, total[c] + scale * row[c], 0)


@cache
def projection_kernel(width: int) -> Callable[..., int]:
    """Return the projection kernel for a basis with `width` columns."""
    source_hash = SOURCE_HASH

    def project(offsets: Ints, items: Ints, basis: Floats, users: Floats, sums: Floats) -> int:
        """Project each user onto the basis, and add the result to each of the user's items.

        A row of `users` is set to the sum of the `basis` rows of that user's items. It is then
        added to those items' rows of `sums`. Both steps divide by the square root of the user's
        number of items.
        """
        storage = storage_of(width, FP32, 0)
        for user in range(len(users)):
            own, row = items[offsets[user] : offsets[user + 1]], held(storage, users[user])
            for c in range(len(row)):
                put(row, c, zeros(row), 0)
            scale = np.float32(1 / np.sqrt(len(own)))
            for item in own:
                _add(row, scale, wide(storage, basis[np.uint32(item)].ctypes.data))
            for item in own:
                _add(wide(storage, sums[np.uint32(item)].ctypes.data), scale, row)
            for c in range(len(row)):
                put(wide(storage, users[user].ctypes.data), c, row[c], 0)
        return source_hash

    return kernel(project)
