"""The evaluation kernel, which reads the pools where they are."""

from functools import cache
from typing import Any

import numpy as np

from mf_triton.cpu.jit import SOURCE_HASH, kernel
from mf_triton.cpu.prefetch import prefetch_part, prefetch_record, prefetch_rest
from mf_triton.cpu.rows import either_pool, storage_of, zeros
from mf_triton.cpu.vectors import pin, total

AHEAD = 8  # pairs between the prefetch of a record, that of its row, and their use


@either_pool
def _with_item(storage: Any, q: Any, p: Any, coming: Any) -> Any:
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
def _products(storage: Any, p: Any, item_address: Any, coming: Any) -> Any:
    """p.q, and |p|^2 + |q|^2, while the rows at two coming addresses are fetched."""
    return _with_item(storage, item_address, p, coming)


@cache
def evaluate_kernel(width: int, format: int) -> Any:
    source_hash = SOURCE_HASH

    def evaluate(pairs: Any, bounds: Any, users: Any, items: Any, sums: Any) -> int:
        """Add the pairs' squared errors to sums[0], and their rows' squared norms to sums[1]."""
        storage = storage_of(width, format, 0)
        user_rows, item_rows, values = pairs
        fallback, low, high = bounds
        errors = norms = 0.0
        for at in range(len(values)):
            far, near = min(at + 2 * AHEAD, len(values) - 1), min(at + AHEAD, len(values) - 1)
            prefetch_record(users[max(user_rows[far], 0)])
            prefetch_record(items[max(item_rows[far], 0)])
            coming = users[max(user_rows[near], 0)].address, items[max(item_rows[near], 0)].address
            user, item = user_rows[at], item_rows[at]
            prediction = fallback
            if user >= 0 and item >= 0:
                prediction, norm = _products(
                    storage, users[user].address, items[item].address, coming
                )
                norms += norm
            if user >= 0:
                prediction += users[user].bias
            if item >= 0:
                prediction += items[item].bias
            if np.isfinite(prediction):  # Clipping must not hide a divergence.
                prediction = min(max(prediction, low), high)
            errors += np.float64(values[at] - prediction) ** 2
        sums[0], sums[1] = errors, norms
        return source_hash

    return kernel(evaluate)
