"""The evaluation kernel, which reads rows in place, in their stored formats."""

from collections.abc import Callable
from functools import cache

import numpy as np

from mf_triton.ops.cpu.aliases import Address, Float, Floats, Ints, Records
from mf_triton.ops.cpu.jit import SOURCE_HASH, kernel
from mf_triton.ops.cpu.prefetch import prefetch_part, prefetch_record, prefetch_rest
from mf_triton.ops.cpu.rows import Row, either_pool, storage_of, zeros
from mf_triton.ops.cpu.vectors import pin, total

AHEAD = 8  # A row is prefetched this many pairs before its use, and its record twice as many.


@either_pool
def _with_item(
    storage: Row, q: Row, p: Row, coming: tuple[Address, Address]
) -> tuple[Float, Float]:
    """Compute the result of `_products`, now that both rows' formats are known."""
    products = squares = zeros(p)
    for c in range(len(p)):
        products, squares = products + p[c] * q[c], squares + (p[c] * p[c] + q[c] * q[c])
        pin(products)
        pin(squares)
        prefetch_part(storage, coming[0], c)
        prefetch_part(storage, coming[1], c)
    prefetch_rest(storage, coming[0])
    prefetch_rest(storage, coming[1])
    return total(products), total(squares)


@either_pool
def _products(
    storage: Row, p: Row, item_address: Address, coming: tuple[Address, Address]
) -> tuple[Float, Float]:
    """Return p.q and |p|^2 + |q|^2, while prefetching the rows at the two `coming` addresses."""
    return _with_item(storage, item_address, p, coming)


@cache
def evaluate_kernel(width: int, format: int) -> Callable[..., int]:
    """Return the evaluation kernel for a row width and format."""
    source_hash = SOURCE_HASH

    def evaluate(
        pairs: tuple[Ints, Ints, Floats, Float, Float],
        users: Records,
        items: Records,
        sums: Floats,
    ) -> int:
        """Set sums[0] to the pairs' squared error, and sums[1] to their rows' squared norms.

        `pairs` has (n,) user indices, item indices and ratings, and then the bounds that
        predictions are clipped to. The indices point into the records `users` and `items`.
        """
        storage = storage_of(width, format, 0)
        user_rows, item_rows, values, low, high = pairs
        errors = norms = 0.0
        for at in range(len(values)):
            far, near = min(at + 2 * AHEAD, len(values) - 1), min(at + AHEAD, len(values) - 1)
            prefetch_record(users[user_rows[far]])
            prefetch_record(items[item_rows[far]])
            coming = users[user_rows[near]].address, items[item_rows[near]].address
            user, item = users[user_rows[at]], items[item_rows[at]]
            product, norm = _products(storage, user.address, item.address, coming)
            score = product + user.bias + item.bias
            if np.isfinite(score):  # Clipping must not hide a divergence.
                score = min(max(score, low), high)
            errors += np.float64(values[at] - score) ** 2
            norms += norm
        sums[0], sums[1] = errors, norms
        return source_hash

    return kernel(evaluate)
