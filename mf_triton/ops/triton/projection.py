"""Multiply a narrow matrix by the 0/1 matrix of user-item pairs, and then by its transpose."""

import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from mf_triton.ops.split import Split
from mf_triton.ops.transfers import download, upload
from mf_triton.ops.triton.launch import launch_options

ITEMS_AT_ONCE = tl.constexpr(32)


def project(
    split: Split, basis: NDArray, user_rows: NDArray, device: torch.device
) -> tuple[NDArray, NDArray]:
    """Project the users onto a basis of the items, and the result back onto the items.

    Returns two arrays. The first is fp16 and indexed by user row: the sum of the basis rows of each
    user's items. The second is fp32 and indexed by item code: the sum of the first over each item's
    users. In both sums, each term is divided by the square root of its user's number of items.
    """
    matrix, rows, offsets = (upload(x, device) for x in (basis, user_rows, split.offsets))
    users = matrix.new_empty(len(rows), matrix.shape[1], dtype=torch.float16)
    sums = torch.zeros_like(matrix)
    for batch, ratings in split.batches():
        items, first = upload(split.items[ratings], device), int(ratings.start)
        arguments = offsets, batch.start, items, first, matrix, rows, users, sums
        if batch.stop > batch.start:
            projection_kernel[(batch.stop - batch.start,)](
                *arguments, matrix.shape[1], **launch_options(1)
            )
    return download(users).numpy(), sums.cpu().numpy()


@triton.jit(do_not_specialize=["first_user", "first_pair"])
def projection_kernel(
    offsets: tl.tensor,
    first_user: tl.int32,
    items: tl.tensor,
    first_pair: tl.int64,
    basis: tl.tensor,
    user_rows: tl.tensor,
    users: tl.tensor,
    sums: tl.tensor,
    RANK: tl.constexpr,
) -> None:
    """Project one user of a batch.

    Args:
        offsets: (all users + 1,) int64: where each user's pairs start, among all pairs.
        items: int32, those of the batch's pairs, which start at `first_pair`.
        basis, sums: (items, RANK) fp32. The second is added to.
        user_rows: (all users,) int32: the row of `users` that each is written to.
        users: (all users, RANK) fp16.
    """
    user = first_user + tl.program_id(0)
    start, end = tl.load(offsets + user) - first_pair, tl.load(offsets + user + 1) - first_pair
    within, columns = tl.arange(0, ITEMS_AT_ONCE)[:, None], tl.arange(0, RANK)[None, :]
    scale = tl.rsqrt((end - start).to(tl.float32))
    parts, at = tl.zeros([ITEMS_AT_ONCE, RANK], tl.float32), start
    while at < end:
        item = tl.load(items + at + within, at + within < end, 0).to(tl.int64)
        parts += tl.load(basis + item * RANK + columns, at + within < end, 0.0)
        at += ITEMS_AT_ONCE
    own = scale * tl.sum(parts, 0, keep_dims=True)
    tl.store(users + tl.load(user_rows + user).to(tl.int64) * RANK + columns, own.to(tl.float16))
    at = start
    while at < end:
        item = tl.load(items + at + within, at + within < end, 0).to(tl.int64)
        tl.atomic_add(sums + item * RANK + columns, scale * own, at + within < end, sem="relaxed")
        at += ITEMS_AT_ONCE
