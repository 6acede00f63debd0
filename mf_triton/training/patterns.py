"""Computes each row's pattern: a short embedding of who rated what, which the prior regresses on.

With A the 0/1 matrix of pairs and c a row's count, U S V' is a truncated SVD of
diag(c_u^-0.5) A diag(c_i^-0.25). A user's pattern is their row of U S, and an item's is its row of
diag(c_i^-0.25) V S.
"""

import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import RLock
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_triton.ops.cpu.projection import projection_kernel
from mf_triton.ops.split import Split

RANK, SPARE_RANK = 32, 8
# The smaller side needs this many rows for each dimension of a pattern. With fewer, a regression on
# the patterns would only reproduce the rows.
ROWS_TO_A_RANK = 3
# The SVD uses a sample of users with about SAMPLED_PAIRS pairs, or SAMPLED_PER_ITEM for each item
# if that is more.
SAMPLED_PAIRS, SAMPLED_PER_ITEM = 2**18, 8
FEWEST_SAMPLED, BATCH = 2**11, 2**16  # Both are numbers of users.
LINE = 16  # the columns that one thread takes, which fill one cache line of each row
_GLOBAL_STATE = RLock()


@contextmanager
def repeatably() -> Iterator[None]:
    """Run PyTorch on one thread, since the last bits of its sums depend on the thread count."""
    with _GLOBAL_STATE:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


@contextmanager
def one_thread_each(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool whose threads each run PyTorch on one thread, as in `repeatably`."""
    limit = partial(torch.set_num_threads, 1)
    with repeatably(), ThreadPoolExecutor(threads, initializer=limit) as pool:
        yield pool


class Patterns(NamedTuple):
    """Both sides' patterns, and the basis from which a user's pattern is computed."""

    users: np.ndarray  # (users, rank) float16, by row
    items: np.ndarray  # (items, rank) float16, by id code
    # (items, rank) fp32. A user's pattern is the sum of their items' rows, divided by sqrt(c_u).
    basis: np.ndarray


def find_patterns(
    split: Split,
    item_counts: np.ndarray,
    user_rows: np.ndarray,
    threads: int,
    device: torch.device | None = None,
) -> Patterns:
    """Compute the patterns. They do not depend on the seed, so a resumed run gets the same ones.

    `item_counts` is (items,) integers, and `user_rows` is (users,) int32, the row of each user
    code. The pass over all the pairs runs in a Triton kernel on `device`, or on the CPU if that is
    None.
    """
    users, scales = len(split.offsets) - 1, item_counts.astype(np.float32)[:, None] ** -0.25
    rank = min(RANK, min(users, len(item_counts)) // ROWS_TO_A_RANK)
    basis = scales * _right_vectors(split, scales[:, 0], rank)
    if device is None:
        own, sums = _project_on_cpu(split, basis, user_rows, threads)
    else:
        from mf_triton.ops.triton.projection import project

        own, sums = project(split, basis, user_rows, device)
    items = np.multiply(sums, scales**2, sums)  # The sums cover all users, not only the sample.
    items /= np.maximum(np.abs(items).max(axis=0), 1e-30)
    return Patterns(own[:, :rank], items[:, :rank].astype(np.float16), basis[:, :rank])


def _project_on_cpu(
    split: Split, basis: np.ndarray, user_rows: np.ndarray, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """Project every user's items onto `basis`, which is (items, RANK) fp32.

    Return each user's pattern by row, as (users, RANK) float16, and for each item the sum over its
    users of pattern / sqrt(c_u), as (items, RANK) fp32.
    """
    own, sums = np.empty((len(user_rows), RANK), np.float16), np.empty_like(basis)

    def project(first_column: int) -> None:
        columns = slice(first_column, first_column + LINE)
        # PyTorch aligns its arrays to cache lines.
        part, total = torch.tensor(basis[:, columns]).contiguous(), torch.zeros(len(basis), LINE)
        for batch, _ in split.batches():
            for first in range(batch.start, batch.stop, BATCH):
                offsets = split.offsets[first : min(first + BATCH, batch.stop) + 1]
                block = torch.empty(len(offsets) - 1, LINE)
                arrays = (x.numpy() for x in (part, block, total))
                projection_kernel(LINE)(offsets, split.items, *arrays)
                own[user_rows[first:][: len(block)], columns] = block.half().numpy()
        sums[:, columns] = total.numpy()

    with one_thread_each(threads) as pool:
        list(pool.map(project, range(0, RANK, LINE)))
    return own, sums


def _right_vectors(split: Split, scales: np.ndarray, rank: int) -> np.ndarray:
    """Return V, from a sample of users, as (items, RANK) fp32 with zeros after `rank` columns.

    `scales` is (items,) fp32, each item's c_i^-0.25.
    """
    vectors, counts = np.zeros((len(scales), RANK), np.float32), np.diff(split.offsets)
    if not rank:
        return vectors
    share = max(SAMPLED_PAIRS, SAMPLED_PER_ITEM * len(scales)) / len(split.items)
    size = min(len(counts), max(round(share * len(counts)), FEWEST_SAMPLED))
    users = np.sort(np.random.default_rng(0).choice(len(counts), size, replace=False))
    sample = split.of_users(users)
    counts, offsets = counts[users], sample.offsets
    values = (counts.astype(np.float32) ** -0.5).repeat(counts) * scales[sample.items]
    starts, items, values = map(torch.tensor, (offsets.astype(np.int32), sample.items, values))
    with repeatably(), warnings.catch_warnings(action="ignore"):
        matrix = torch.sparse_csr_tensor(starts, items, values, (size, len(scales)))
        found = _randomised_svd(matrix, min(rank + SPARE_RANK, *matrix.shape))[:, :rank].numpy()
    vectors[:, :rank] = found * np.sign(np.sum(found**3, axis=0))  # Libraries differ in the signs.
    return vectors


def _randomised_svd(matrix: Tensor, rank: int) -> Tensor:
    """Return the right singular vectors V of a sparse matrix, by `torch.svd_lowrank`'s algorithm.

    That function transposes the matrix anew for each product, whereas this one does so once.
    """
    is_wide, transposed = matrix.shape[0] < matrix.shape[1], matrix.t().to_sparse_csr()
    tall, wide = (transposed, matrix) if is_wide else (matrix, transposed)
    basis = torch.randn(tall.shape[1], rank, generator=torch.Generator().manual_seed(0))
    for factor in (tall, wide, tall, wide, tall):
        basis = torch.linalg.qr(factor @ basis).Q
    left, _, right = torch.linalg.svd(wide @ basis, full_matrices=False)
    return basis @ right.T if is_wide else left
