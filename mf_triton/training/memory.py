"""Whether a run fits in memory, and in how many sections its ratings must be streamed."""

import math
from typing import NamedTuple

import torch

from mf_triton.machine import available_memory, require_memory, usable_cores
from mf_triton.ops.tables import GPU_BATCH
from mf_triton.ops.transfers import pinned_bytes
from mf_triton.ops.triton.layout import MOST_PADDING, choose_run_length
from mf_triton.pieces import PIECE
from mf_triton.training.kind import Kind
from mf_triton.training.methods.budget import Budget
from mf_triton.training.methods.definitions import DEFINITIONS
from mf_triton.training.shards import TrainingShard

# The bytes that the back end's layout of the ratings takes at its peak, which is while it is built.
CPU_BYTES_PER_RATING, CPU_BYTES_PER_RUN, GPU_BYTES_PER_RATING = 8, 26, 26
CPU_BYTES_PER_PAIR = 16  # under a ranking loss
BYTES_PER_ROW = 64  # two copies of a row's bias, its place, its count, and where its runs start
BYTES_PER_HELD_OUT = 12
BYTES_TO_JUDGE = 128  # for each held-out rating of a batch, with what the allocator keeps
GPU_WORKSPACE = 16 * GPU_BATCH  # bytes: a few fp32 batches of rows, for the prior and for scoring
# A section should have enough ratings to keep each thread busy, and to outweigh the work that every
# section does once for each row.
SECTION_PER_THREAD, SECTION_PER_ROW, GPU_SECTION = 2**22, 4, 2**25
FEWEST_SECTIONS, SHORTEST_SECTION, SECTIONS_HELD = 8, 2**20, 3
REMEDY = "Lower train.factors, try precision=int8, or train on more machines."


class _Need(NamedTuple):
    """The memory that a run needs and has, in bytes, on the device that holds the model."""

    model: int  # the model's size at the start
    growth: int  # the most that promotions and early stopping's copy can add
    per_rating: float
    held_out: int
    free: int


def plan_sections(shard: TrainingShard, kind: Kind, budget: Budget, *, spools: bool) -> int:
    """Return the number of sections to stream the ratings in, or 1 if they stay in memory.

    A run that cannot fit is refused with an error, rather than being killed later. `spools` says
    that the finished model is written to disk, and so needs no memory.
    """
    settings = kind.settings
    train, ratings = settings.train, len(shard.ratings.values)
    users, items = (len(rows.counts) for rows in shard.rows.values())
    what = (
        f"{users:,} users and {items:,} items with {train.factors} factors, on {ratings:,} ratings,"
    )
    on_gpu = shard.rows["user"].counts.is_cuda
    need, where = _need(shard, kind, budget), f"On the GPU, {what}" if on_gpu else what
    if on_gpu and not spools:
        require_memory(need.model, what, REMEDY)
    elif not spools:
        need = need._replace(model=2 * need.model)
    whole = int(need.model + need.held_out + ratings * need.per_rating)
    streams = train.stream
    if streams is None:
        streams = whole + need.growth > need.free and ratings > SHORTEST_SECTION
    if not streams:
        remedy = REMEDY if train.stream is None else "Leave out train.stream=false."
        require_memory(whole, where, remedy, need.free)
        return 1
    threads, each = usable_cores(settings.threads), SECTIONS_HELD * need.per_rating
    size = GPU_SECTION if on_gpu else max(threads, 2) * SECTION_PER_THREAD
    size = min(max(size, SECTION_PER_ROW * (users + items)), -(-ratings // FEWEST_SECTIONS))
    judged = 0 if on_gpu else min(need.held_out // BYTES_PER_HELD_OUT, PIECE)
    fixed = need.model + judged * BYTES_TO_JUDGE
    while size > SHORTEST_SECTION and fixed + size * each > need.free:
        size //= 2
    require_memory(int(fixed + size * each), where, REMEDY, need.free)
    sections = max(1, -(-ratings // max(size, 1)))
    if on_gpu:
        length = choose_run_length(shard.rows["user"].counts, kind.run_length)
        require_memory(streamed_bytes(ratings, sections, length), what, "Train on more machines.")
    return sections


def streamed_bytes(ratings: int, sections: int, run_length: int) -> int:
    """Return the host memory needed to stream ratings to a GPU.

    Each section is kept in three pinned buffers: its users, its items and its ratings.
    """
    padded = math.ceil((1 + MOST_PADDING) * ratings / sections)
    return sections * (pinned_bytes(4 * padded // run_length) + 2 * pinned_bytes(4 * padded))


def _need(shard: TrainingShard, kind: Kind, budget: Budget) -> _Need:
    """Estimate the memory that training on this shard needs, and find how much is free."""
    settings = kind.settings
    train, rows = settings.train, sum(len(rows.counts) for rows in shard.rows.values())
    pools = budget.spent() * rows // sum(map(sum, budget.rows.values()))
    model = pools + rows * BYTES_PER_ROW
    # A promotion holds a table twice for a moment, and may double it.
    growth = 2 * pools * DEFINITIONS[settings.method.name].policy.promotes
    held_out = BYTES_PER_HELD_OUT * sum(len(x.values) for x in shard.ratings.held_out.values())
    if (device := shard.rows["user"].counts.device).type == "cuda":
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        return _Need(model, growth, GPU_BYTES_PER_RATING, held_out, max(free - GPU_WORKSPACE, 0))
    growth += pools * bool(train.patience)
    # An earlier job's layout is either used again or freed.
    free = available_memory() + _bytes_in(shard.ratings.derived.get("layout"))
    return _Need(model, growth, kind.cpu_bytes_per_rating, held_out, free)


def _bytes_in(value: object) -> int:
    """Return the bytes of the arrays in nested tuples and lists."""
    if isinstance(value, tuple | list):
        return sum(map(_bytes_in, value))
    return getattr(value, "nbytes", 0)
