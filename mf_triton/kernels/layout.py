"""Ratings laid out for the GPU, on the GPU: chunks of `lanes` runs of one fixed length."""

from typing import NamedTuple

import torch
from torch import Tensor

from mf_triton.precision.step import Workload

MOST_PADDING = 0.15


class Runs(NamedTuple):
    users: Tensor  # (chunks, lanes) int32 rows
    items: Tensor  # (chunks, run length, lanes) int32 rows, -1 for padding
    ratings: Tensor  # the same shape, fp32, as trained


def choose_run_length(user_counts: Tensor, longest: int) -> int:
    """The longest runs that need little padding."""
    allowed = (1 + MOST_PADDING) * int(user_counts.sum())
    lengths = range(longest, 0, -1)
    return next(n for n in lengths if int(_runs_of(user_counts, n).sum()) * n <= allowed)


def lay_out(work: Workload, run_length: int, lanes: int, random: torch.Generator) -> Runs:
    device, ratings = work.user_rows.device, len(work.values)
    offsets = torch.tensor(work.offsets, device=device)
    owners = torch.repeat_interleave(offsets.diff())

    # Sorting by user, with random low bits, shuffles each user's ratings in place.
    ties = torch.randint(2**31, (ratings,), generator=random, device=device)
    source = torch.argsort(owners << 31 | ties)
    rank = torch.arange(ratings, device=device) - offsets[owners]

    user_runs = _runs_of(offsets.diff(), run_length)
    shuffled = torch.randperm(int(user_runs.sum()), generator=random, device=device)
    run = shuffled[(user_runs.cumsum(0) - user_runs)[owners] + rank // run_length]
    slots = (run // lanes * run_length + rank % run_length) * lanes + run % lanes

    chunks = -(-len(shuffled) // lanes)
    runs = Runs(
        users=torch.zeros((chunks, lanes), dtype=torch.int32, device=device),
        items=torch.full((chunks, run_length, lanes), -1, dtype=torch.int32, device=device),
        ratings=torch.zeros((chunks, run_length, lanes), device=device),
    )
    values = torch.tensor(work.values, device=device)[source].double()
    runs.users.view(-1)[shuffled] = work.user_rows.repeat_interleave(user_runs)
    runs.items.view(-1)[slots] = work.item_rows[torch.tensor(work.items, device=device)[source]]
    runs.ratings.view(-1)[slots] = ((values - work.scale.offset) / work.scale.unit).float()
    return runs


def _runs_of(counts: Tensor, run_length: int) -> Tensor:
    return (counts + run_length - 1) // run_length
