"""The tables that training starts from."""

import numpy as np
import torch

from mf_triton.machine import require_memory
from mf_triton.precision.formats import Precision, padded_width
from mf_triton.precision.methods import DEFINITIONS
from mf_triton.precision.tables import STRETCH, FactorTable
from mf_triton.settings import Settings
from mf_triton.training.problem import Problem, Rows

# A rating's share of the layout, at its peak while that is built.
CPU_BYTES_PER_RATING, CPU_BYTES_PER_RUN, GPU_BYTES_PER_RATING = 8, 26, 26
GPU_BYTES_PER_ROW = 64  # its bias twice, its place, its count, and where its runs start
BYTES_PER_HELD_OUT = 12


def derive_seed(*parts: int) -> int:
    """31 bits that are independent for each different list of parts."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0] >> 1)


def check_memory(problem: Problem, settings: Settings, device: torch.device) -> None:
    """Refuse at once a model that cannot fit, as opposed to being killed later."""
    train, users, items = settings.train, len(problem.users.counts), len(problem.items.counts)
    ratings, in_fp32 = len(problem.values), (users + items) * padded_width(train.factors) * 4
    pools = in_fp32 // 2 if DEFINITIONS[settings.method.name].narrow else in_fp32
    what = (
        f"{users:,} users and {items:,} items with {train.factors} factors, on {ratings:,} ratings,"
    )
    remedy = "Lower train.factors, or train on more machines."
    needed = 2 * in_fp32  # the finished model, and the copy that it is put in order from
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        held_out = sum(len(part.values) for part in problem.held_out.values())
        on_gpu = pools + gpu_bytes(ratings, users + items) + held_out * BYTES_PER_HELD_OUT
        require_memory(on_gpu, f"On the GPU, {what}", remedy, free)
    else:
        needed += pools + ratings * (CPU_BYTES_PER_RATING + CPU_BYTES_PER_RUN // train.run_length)
    require_memory(needed, what, remedy)


def gpu_bytes(ratings: int, rows: int) -> int:
    """The most that the Triton back end holds beside the tables, which is while it is set up."""
    return ratings * GPU_BYTES_PER_RATING + rows * GPU_BYTES_PER_ROW


def empty_table(rows: Rows, settings: Settings) -> FactorTable:
    promoted = [not DEFINITIONS[settings.method.name].narrow] * len(rows.ends)
    precision = Precision.parse(settings.precision)
    return FactorTable(
        rows.local_ends(), promoted, settings.train.factors, precision, rows.counts.device
    )


def randomise(table: FactorTable, rows: Rows, settings: Settings, seed: int) -> None:
    """Draw the factors. A row's values depend on its number alone, so all its copies agree."""
    train, device = settings.train, table.device
    held = torch.arange(len(table), device=device) if rows.held is None else rows.held
    random, stretch = torch.Generator(device).manual_seed(seed), STRETCH // table.width
    for first in range(0, rows.ends[-1], stretch):
        values = torch.empty(min(stretch, rows.ends[-1] - first), train.factors + 1, device=device)
        if train.init == "normal":
            values.normal_(0, train.init_scale, generator=random)
        else:
            values.uniform_(-train.init_scale, train.init_scale, generator=random)
        values[:, -1] = 0
        here = ((held >= first) & (held < first + stretch)).nonzero()[:, 0]
        table.write(here, values[held[here] - first])
