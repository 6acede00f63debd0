"""What the pattern of who rated what says of each row, in a few numbers.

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
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_triton.data.dataset import Split
from mf_triton.kernels.cpu.projection import projection_kernel

RANK, SPARE_RANK = 32, 8
ROWS_TO_A_RANK = 3  # on the smaller side; with fewer, a regression would only repeat the rows
SAMPLED_PAIRS, SAMPLED_PER_ITEM = 2**18, 8  # The SVD is of a sample of users with about so many.
FEWEST_SAMPLED, BATCH = 2**11, 2**16  # users
LINE = 16  # columns: a cache line of each row, which one thread takes
_GLOBAL_STATE = RLock()


@contextmanager
def repeatably() -> Iterator[None]:
    """With PyTorch on one thread, since its sums' last bits depend on how many it has."""
    with _GLOBAL_STATE:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


@contextmanager
def one_thread_each(threads: int) -> Iterator[ThreadPoolExecutor]:
    """A pool whose threads use PyTorch `repeatably`."""
    limit = partial(torch.set_num_threads, 1)
    with repeatably(), ThreadPoolExecutor(threads, initializer=limit) as pool:
        yield pool


class Patterns(NamedTuple):
    users: Any  # (users, rank) float16, by row
    items: Any  # likewise, by id code
    basis: Any  # (items, rank) fp32: a user's pattern is the sum of their items' over sqrt(c_u)


def find_patterns(
    split: Split, item_counts: Any, user_rows: Any, threads: int, device: torch.device | None = None
) -> Patterns:
    """The same for every seed, so that a resumed run finds them again.

    The pass over all the pairs is made by a Triton kernel on a device, or else on the CPU.
    """
    users, scales = len(split.offsets) - 1, item_counts.astype(np.float32)[:, None] ** -0.25
    rank = min(RANK, min(users, len(item_counts)) // ROWS_TO_A_RANK)
    basis = scales * _right_vectors(split, scales[:, 0], rank)
    if device is None:
        own, sums = _project_on_cpu(split, basis, user_rows, threads)
    else:
        from mf_triton.kernels.triton.projection import project

        own, sums = project(split, basis, user_rows, device)
    items = np.multiply(sums, scales**2, sums)  # from all the users, and not only the sample
    items /= np.maximum(np.abs(items).max(axis=0), 1e-30)
    return Patterns(own[:, :rank], items[:, :rank].astype(np.float16), basis[:, :rank])


def _project_on_cpu(split: Split, basis: Any, user_rows: Any, threads: int) -> tuple[Any, Any]:
    """Each user's pattern, by row, and the sum of each item's users' patterns over sqrt(c_u)."""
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


def _right_vectors(split: Split, scales: Any, rank: int) -> Any:
    """V, with zeros up to RANK columns."""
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
    """V as `torch.svd_lowrank` finds it, which transposes the matrix anew for each product."""
    is_wide, transposed = matrix.shape[0] < matrix.shape[1], matrix.t().to_sparse_csr()
    tall, wide = (transposed, matrix) if is_wide else (matrix, transposed)
    basis = torch.randn(tall.shape[1], rank, generator=torch.Generator().manual_seed(0))
    for factor in (tall, wide, tall, wide, tall):
        basis = torch.linalg.qr(factor @ basis).Q
    left, _, right = torch.linalg.svd(wide @ basis, full_matrices=False)
    return basis @ right.T if is_wide else left
