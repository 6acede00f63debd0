"""Random numbers for compiled code, from a one-word state (SplitMix64) that the caller owns."""

import numpy as np

from mf_triton.compiled import inner


@inner
def draw(state: np.ndarray) -> np.uint64:
    """Return 64 random bits and advance `state`, which is a (1,) uint64 array."""
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = (state[0] ^ (state[0] >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inner
def draw_below(bound: int, state: np.ndarray) -> np.int64:
    """Return a random integer from 0 to `bound` - 1. The bound may be at most 2^32."""
    return np.int64(((draw(state) >> np.uint64(32)) * np.uint64(bound)) >> np.uint64(32))


@inner
def shuffle(values: np.ndarray, state: np.ndarray) -> None:
    """Shuffle a one-dimensional array in place (Fisher-Yates)."""
    for last in range(len(values) - 1, 0, -1):
        other = draw_below(last + 1, state)
        values[last], values[other] = values[other], values[last]
