"""Synthetic ratings: a planted low-rank model with biases, noise and long-tailed popularity."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from mf_triton.compiled import compiled
from mf_triton.data.ratings import Ratings
from mf_triton.machine import require_memory, usable_cores
from mf_triton.ops.cpu.shuffle import draw, draw_below
from mf_triton.ops.grouping import offsets_of

RANK = 15  # with its bias, an item fills one cache line
# The mean and four standard deviations, in stars, near what fitted MovieLens models show.
MEAN, USER_BIAS, ITEM_BIAS, TASTE, NOISE = 3.55, 0.4, 0.45, 0.55, 0.75
USER_SPREAD = 1.1  # the standard deviation of the logarithm of a user's number of ratings
HEAD, TAIL = 0.015, 1.5  # popularity is (rank + HEAD * items) ^ -TAIL
# After this many draws in a row of items that a user already has, items are drawn uniformly.
PATIENT_DRAWS = 8
TICKETS_PER_ITEM = 64  # mean entries for an item in the table from which items are drawn
PIECES = 64  # ranges of users, each with its own seed, so the number of threads changes nothing
BYTES_TO_SPLIT = 24  # bytes per rating, for the ratings and the data set made from them


@dataclass(frozen=True)
class Shape:
    """The size and the rating scale of a synthetic data set."""

    users: int
    items: int
    ratings: int
    low: float = 0.5  # ratings go from here to 5 stars
    step: float = 0.5
    percent: bool = False  # write 1 to 5 stars as 0 to 100


SHAPES = {
    "synthetic": Shape(6_000, 4_000, 1_000_000),
    "synthetic_ml10m": Shape(69_878, 10_677, 10_000_054),
    "synthetic_netflix": Shape(480_189, 17_770, 100_480_507, low=1, step=1),
    "synthetic_yahoo": Shape(1_000_990, 624_961, 256_804_235, low=1, step=0.04, percent=True),
}


def generate(shape: Shape) -> Ratings:
    """Generate ratings with no repeated pair, the same at every call. Ids are integers from 0."""
    what = f"{shape.ratings:,} synthetic ratings"
    require_memory(shape.ratings * BYTES_TO_SPLIT, what, "Choose a smaller data set.")
    random = np.random.default_rng(2021)
    counts = _user_counts(shape, random)
    offsets = offsets_of(counts)
    weights = (np.arange(shape.items) + HEAD * shape.items) ** -TAIL
    shares = np.ceil(weights / weights.sum() * shape.items * TICKETS_PER_ITEM).astype(np.int64)
    tickets = np.repeat(random.permutation(shape.items).astype(np.int32), shares)
    planted = _planted(shape.users, USER_BIAS, random), _planted(shape.items, ITEM_BIAS, random)
    items, values = np.empty(shape.ratings, np.int32), np.empty(shape.ratings, np.float32)
    pieces = list(pairwise(np.linspace(0, shape.users, PIECES + 1).astype(np.int64)))
    scale = float(shape.low), float(shape.step), shape.percent

    def fill(piece: int) -> None:
        state = np.random.SeedSequence(piece).generate_state(1, np.uint64)
        _rate(*pieces[piece], offsets, tickets, planted, scale, state, items, values)

    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(fill, range(PIECES)))
    users = np.repeat(np.arange(shape.users, dtype=np.int32), counts)
    return Ratings(
        users, items, values, pa.array(np.arange(shape.users)), pa.array(np.arange(shape.items))
    )


def _user_counts(shape: Shape, random: np.random.Generator) -> np.ndarray:
    """Draw each user's number of ratings from a long-tailed distribution, as (users,) int64.

    Each count is at least 1 and at most half the items, and they add up to `shape.ratings`.
    """
    weights, most = random.lognormal(0, USER_SPREAD, shape.users), shape.items // 2
    counts = np.ones(shape.users, np.int64)
    while missing := shape.ratings - counts.sum():
        open_weights = weights * (counts < most)
        counts = np.minimum(
            counts + random.multinomial(missing, open_weights / open_weights.sum()), most
        )
    return counts


def _planted(rows: int, bias: float, random: np.random.Generator) -> np.ndarray:
    """Draw one side's true factors and biases, as a (rows, RANK + 1) float32 array.

    The factors fall in strength, and are scaled so that the dot product of a user and an item has
    the standard deviation `TASTE`. The last column is the bias, with the standard deviation `bias`.
    """
    strength = 1 / np.arange(1, RANK + 1) ** 0.5
    deviations = np.append(np.sqrt(strength / np.linalg.norm(strength) * TASTE), bias)
    return (random.standard_normal((rows, RANK + 1)) * deviations).astype(np.float32)


@compiled
def _rate(
    first: int,
    end: int,
    offsets: np.ndarray,
    tickets: np.ndarray,
    planted: np.ndarray,
    scale: np.ndarray,
    state: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
) -> None:
    """Fill in `items` and `values` for the users from `first` to `end` - 1.

    Args:
        offsets: (users + 1,) int64, where each user's ratings start.
        tickets: int32 items, each repeated in proportion to its popularity.
        planted: the users' and the items' arrays from `_planted`.
        scale: the `low`, `step` and `percent` of the `Shape`.
        state: (1,) uint64, the random state.
        items, values: (ratings,) int32 and float32, the output.
    """
    (p, q), (low, step, percent) = planted, scale
    last_user = np.full(len(q), -1, np.int32)
    for user in range(first, end):
        for at in range(offsets[user], offsets[user + 1]):
            item, draws = tickets[draw_below(len(tickets), state)], 1
            while last_user[item] == user:
                draws += 1
                patient = draws <= PATIENT_DRAWS
                item = (
                    tickets[draw_below(len(tickets), state)]
                    if patient
                    else draw_below(len(q), state)
                )
            last_user[item], items[at] = user, item
        for at in range(offsets[user], offsets[user + 1]):
            stars = MEAN + p[user, RANK] + q[items[at], RANK] + NOISE * _bell(draw(state))
            for column in range(RANK):
                stars += p[user, column] * q[items[at], column]
            stars = min(max(np.rint(stars / step) * step, low), 5.0)
            values[at] = np.rint((stars - 1) * 25) if percent else stars


@compiled
def _bell(bits: np.uint64) -> float:
    """Turn 64 random bits into nearly normal noise, with mean 0 and standard deviation 1.

    The noise is the sum of four uniform 16-bit numbers, centred and scaled.
    """
    total = 0.0
    for shift in range(0, 64, 16):
        total += (bits >> np.uint64(shift)) & np.uint64(0xFFFF)
    return (total / 65535 - 2) * 3**0.5
