"""The evaluation kernel, which reads the pools where they are."""

from functools import cache
from typing import Any

import numpy as np

from mf_triton.cpu.jit import SOURCE_HASH, kernel
from mf_triton.cpu.prefetch import prefetch
from mf_triton.cpu.rows import dot, either_pool, storage_of

AHEAD = 8  # pairs between a prefetch and its use


@either_pool
def _with_item(storage: Any, q: Any, p: Any) -> Any:
    return dot(p, q), dot(p, p) + dot(q, q)


@either_pool
def _products(storage: Any, p: Any, item_address: Any) -> Any:
    """p.q, and |p|^2 + |q|^2."""
    return _with_item(storage, item_address, p)


@cache
def evaluate_kernel(width: int, format: int) -> Any:
    source_hash = SOURCE_HASH

    def evaluate(pairs: Any, bounds: Any, users: Any, items: Any, sums: Any) -> int:
        """Add the pairs' squared errors to sums[0], and their rows' squared norms to sums[1]."""
        storage = storage_of(width, format, 0)
        (user_addresses, user_biases), (item_addresses, item_biases) = users, items
        user_rows, item_rows, values = pairs
        fallback, low, high = bounds
        errors = norms = 0.0
        for at in range(len(values)):
            ahead = min(at + AHEAD, len(values) - 1)
            prefetch(storage, user_addresses[max(user_rows[ahead], 0)])
            prefetch(storage, item_addresses[max(item_rows[ahead], 0)])
            user, item = user_rows[at], item_rows[at]
            prediction = fallback
            if user >= 0 and item >= 0:
                prediction, norm = _products(storage, user_addresses[user], item_addresses[item])
                norms += norm
            if user >= 0:
                prediction += user_biases[user]
            if item >= 0:
                prediction += item_biases[item]
            if np.isfinite(prediction):  # Clipping must not hide a divergence.
                prediction = min(max(prediction, low), high)
            errors += np.float64(values[at] - prediction) ** 2
        sums[0], sums[1] = errors, norms
        return source_hash

    return kernel(evaluate)
