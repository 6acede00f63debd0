"""Lay out the ratings for the GPU, on the GPU, and choose the order in which an epoch takes them.

A tile is one run for each lane, all padded to one length. A chunk is a few tiles.
"""

import math
import random
from typing import NamedTuple

import torch
from torch import Tensor

from mf_triton.ops.contract import Shard
from mf_triton.ops.transfers import upload

MOST_PADDING = 0.15
# Shuffling and placing take about 80 bytes for each rating in hand, so they go a part at a time.
PARTS, SMALLEST_PART = 16, 2**12


class Layout(NamedTuple):
    users: Tensor  # (chunks, tiles, lanes) int32 rows, -1 for padding
    items: Tensor  # (chunks, tiles, run length, lanes) int32 rows, -1 for padding
    ratings: Tensor  # the same shape as `items`, fp32, on the training scale


class Order(NamedTuple):
    """An epoch's shuffle: its nth chunk is (n * stride + shift) % chunks.

    Each chunk is a random draw of runs already, so any stride that visits them all will do, and
    the kernel can work the order out where a permutation would have to be sorted and read.
    """

    chunks: int
    stride: int
    shift: int

    @classmethod
    def draw(cls, chunks: int, key: int) -> "Order":
        """Draw a random order from a key. The stride is coprime to the number of chunks."""
        source, modulus = random.Random(key), max(chunks, 1)
        while math.gcd(stride := source.randrange(modulus), modulus) != 1:
            pass
        return cls(modulus, stride, source.randrange(modulus))

    def of(self, part: slice, device: torch.device) -> Tensor:
        """Return the numbers of the chunks in a slice of the epoch's order."""
        nth = torch.arange(part.start, part.stop, device=device)
        return (nth * self.stride + self.shift) % self.chunks


def choose_run_length(user_counts: Tensor, longest: int) -> int:
    """Return the longest run length, up to `longest`, that pads by at most `MOST_PADDING`."""
    allowed = (1 + MOST_PADDING) * int(user_counts.sum())
    lengths = range(longest, 0, -1)
    return next(n for n in lengths if int(_runs_of(user_counts, n).sum()) * n <= allowed)


def lay_out(shard: Shard, tiles: int, run_length: int, lanes: int, seed: int) -> Layout:
    """Shuffle each user's ratings, cut them into runs, and place the runs at random in chunks."""
    split, loss = shard.ratings, shard.loss
    user_rows, item_rows = (rows.of_code for rows in shard.rows.values())
    device, ratings = user_rows.device, len(split.values)
    source = torch.Generator(device).manual_seed(seed)
    offsets = upload(split.offsets.astype("int32"), device)
    user_runs = _runs_of(offsets.diff(), run_length)
    places = _permutation(int(user_runs.sum()), source)
    first_run = user_runs.cumsum(0, dtype=torch.int32).sub_(user_runs)
    del user_runs

    chunks = -(-len(places) // (tiles * lanes))
    shape = chunks, tiles, run_length, lanes
    layout = Layout(
        users=torch.full((chunks, tiles, lanes), -1, dtype=torch.int32, device=device),
        items=torch.full(shape, -1, dtype=torch.int32, device=device),
        ratings=torch.zeros(shape, device=device),
    )

    def place(first: int, end: int) -> None:
        at = torch.arange(first, end, dtype=torch.int32, device=device)
        owners = torch.searchsorted(offsets, at, right=True) - 1
        # Sorting by user, with random low bits, shuffles each user's ratings in place.
        ties = torch.randint(2**31, at.shape, generator=source, device=device)
        shuffled = torch.argsort(owners << 31 | ties)
        rank = at - offsets[owners]
        run = places[first_run[owners] + rank // run_length].long()
        slots = (run // lanes * run_length + rank % run_length) * lanes + run % lanes
        items, values = (
            upload(column[first:end], device)[shuffled] for column in (split.items, split.values)
        )
        layout.users.view(-1)[run] = user_rows[owners]
        layout.items.view(-1)[slots] = item_rows[items]
        layout.ratings.view(-1)[slots] = loss.as_trained(values.double()).float()

    part = max(-(-ratings // PARTS), SMALLEST_PART)
    for first in range(0, ratings, part):
        place(first, min(first + part, ratings))
    return layout


def _permutation(count: int, source: torch.Generator) -> Tensor:
    """Return a random int32 permutation, made of PARTS interleaved parts shuffled separately."""
    values = torch.arange(count, dtype=torch.int32, device=source.device)
    for first in range(PARTS):
        part = values[first::PARTS]
        part.copy_(part[torch.randperm(len(part), generator=source, device=source.device)])
    return values


def _runs_of(counts: Tensor, run_length: int) -> Tensor:
    """Return how many runs each count of ratings needs."""
    return (counts + run_length - 1) // run_length
