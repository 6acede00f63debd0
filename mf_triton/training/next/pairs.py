"""The pairs that a next-pick model trains on: each user's items, and what followed each item."""

import numpy as np
from scipy import sparse

from mf_triton.model.timelines import Timelines, votes_of

# An item's context row is paired with the next WINDOW events of the same user. The first has a
# weight of 1, and each further one FADE times as much as the one before.
WINDOW, FADE = 5, 0.6
# Context pairs are thinned to this many for each pair of a user, but not below FEWEST_PAIRS.
CONTEXT_PAIRS, FEWEST_PAIRS = 5, 2**16


def training_pairs(events: Timelines, items: int, seed: int) -> sparse.csr_array:
    """Return the (users + items, items) weights: a row for each user, then each item's context."""
    own, contexts = pairs_of(events, np.arange(len(events.items)), items)
    contexts = _thinned(contexts, max(CONTEXT_PAIRS * own.nnz, FEWEST_PAIRS), seed)
    return sparse.vstack([own, contexts], "csr", np.float32)


def pairs_of(
    events: Timelines, chosen: np.ndarray, items: int
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Return the summed weights of the chosen events: by user, and by each item that they followed.

    A visit's events are in an order that is as good as random, so their pairs are a fair sample.
    """
    owners, picked = events.offsets.searchsorted(chosen, "right") - 1, events.items[chosen]
    own = sparse.csr_array((events.counts[chosen], (owners, picked)), (events.users, items))
    strengths = np.log2(1 + events.counts[chosen]) * votes_of(events.lengths)[owners]
    contexts = sparse.csr_array((items, items), dtype=np.float32)
    for gap in range(1, WINDOW + 1):
        follows = chosen - gap >= events.offsets[owners]
        weights = (strengths[follows] * FADE ** (gap - 1)).astype(np.float32)
        cells = events.items[chosen[follows] - gap], picked[follows]
        contexts += sparse.csr_array((weights, cells), contexts.shape)
    return own, contexts


def _thinned(pairs: sparse.csr_array, most: float, seed: int) -> sparse.csr_array:
    """Keep at most `most` of the pairs, in place, such that each one's expected weight is the same.

    This is priority sampling: heavy pairs are all kept, and a light one that is drawn stands for
    those that are not.
    """
    if (dropped := pairs.nnz - int(most)) > 0:
        priorities = pairs.data / (1 - np.random.default_rng(seed).random(pairs.nnz, np.float32))
        threshold = np.partition(priorities, dropped - 1)[dropped - 1]
        pairs.data = np.maximum(pairs.data, threshold) * (priorities > threshold)
        pairs.eliminate_zeros()
    return pairs
