"""The tables that training starts from."""

import numpy as np
import torch

from mf_triton.kernels.contract import Shard
from mf_triton.machine import require_memory
from mf_triton.methods.budget import Budget
from mf_triton.methods.definitions import DEFINITIONS
from mf_triton.objective.optimisers import Adagrad, Sgd
from mf_triton.settings import Settings
from mf_triton.storage.groups import Rows
from mf_triton.storage.matrices import BATCH
from mf_triton.storage.tables import Table

# A rating's share of the layout, at its peak while that is built.
CPU_BYTES_PER_RATING, CPU_BYTES_PER_RUN, GPU_BYTES_PER_RATING = 8, 26, 26
CPU_BYTES_PER_PAIR = 16  # under a ranking loss
GPU_BYTES_PER_ROW = 64  # its bias twice, its place, its count, and where its runs start
BYTES_PER_HELD_OUT = 12


def derive_seed(*parts: int) -> int:
    """31 bits that are independent for each different list of parts."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0] >> 1)


def check_memory(shard: Shard, settings: Settings, budget: Budget) -> None:
    """Refuse at once a model that cannot fit, as opposed to being killed later."""
    train, ratings = settings.train, len(shard.ratings.values)
    users, items = (len(rows.counts) for rows in shard.rows.values())
    pools = budget.spent() * (users + items) // sum(map(sum, budget.rows.values()))
    what = (
        f"{users:,} users and {items:,} items with {train.factors} factors, on {ratings:,} ratings,"
    )
    remedy = "Lower train.factors, try precision=int8, or train on more machines."
    needed = pools  # the finished model, which is put in the order of its ids
    if (device := shard.rows["user"].counts.device).type == "cuda":
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        held_out = sum(len(part.values) for part in shard.ratings.held_out.values())
        on_gpu = pools + gpu_bytes(ratings, users + items) + held_out * BYTES_PER_HELD_OUT
        needed += pools  # as it comes from the GPU
        require_memory(on_gpu, f"On the GPU, {what}", remedy, free)
    elif train.ranks:
        needed += pools + ratings * CPU_BYTES_PER_PAIR
    else:
        needed += pools + ratings * (CPU_BYTES_PER_RATING + CPU_BYTES_PER_RUN // train.run_length)
    require_memory(needed, what, remedy)


def gpu_bytes(ratings: int, rows: int) -> int:
    """The most that the Triton back end holds beside the tables, which is while it is set up."""
    return ratings * GPU_BYTES_PER_RATING + rows * GPU_BYTES_PER_ROW


def random_table(rows: Rows, tiers: list[int], settings: Settings, seed: int) -> Table:
    """A row's factors depend on its number alone, so all its copies agree. Columns start at 0."""
    train, method, device = settings.train, DEFINITIONS[settings.method.name], rows.counts.device
    precision, columns = (
        method.precision(settings.precision),
        (Adagrad if train.ranks else Sgd).columns,
    )
    table = Table(rows.local_ends(), tiers, train.factors, precision, device, columns, train.ranks)
    held = torch.arange(len(table), device=device) if rows.held is None else rows.held
    random, batch = torch.Generator(device).manual_seed(seed), BATCH // table.width
    for first in range(0, rows.ends[-1], batch):
        shape = min(batch, rows.ends[-1] - first), train.factors + len(columns)
        values = torch.empty(shape, device=device)
        if train.init == "normal":
            values.normal_(0, train.init_scale, generator=random)
        else:
            values.uniform_(-train.init_scale, train.init_scale, generator=random)
        values[:, train.factors :] = 0
        if table.normalised:
            values = torch.nn.functional.normalize(values)
        here = torch.arange(
            *torch.searchsorted(held, held.new_tensor([first, first + batch])).tolist(),
            device=device,
        )
        table.write(here, values[held[here] - first])
    return table
