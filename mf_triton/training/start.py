"""The tables that training starts from."""

import numpy as np
import torch

from mf_triton.ops.groups import Rows
from mf_triton.ops.tables import Table
from mf_triton.settings import TrainSettings
from mf_triton.training.kind import Kind
from mf_triton.training.methods.definitions import DEFINITIONS


def derive_seed(*parts: int) -> int:
    """Return a 31-bit seed that is independent for each different list of parts."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0] >> 1)


def blank_table(rows: Rows, tiers: list[int], kind: Kind) -> Table:
    """Return a zeroed table for one side's local rows, with its groups in the given tiers."""
    settings, device = kind.settings, rows.counts.device
    precision = DEFINITIONS[settings.method.name].precision(settings.precision)
    k = settings.train.factors
    return Table(rows.local_ends(), tiers, k, precision, device, kind.columns, kind.normalised)


def randomise(table: Table, rows: Rows, train: TrainSettings, seed: int) -> None:
    """Fill a table with random factors, and set its columns to 0.

    A row's factors depend on the seed and its global number, and not on which rows a worker holds,
    so all its copies agree.
    """
    device = table.device
    random, batch = torch.Generator(device).manual_seed(seed), table.batch_rows
    for first in range(0, rows.ends[-1], batch):
        shape = min(batch, rows.ends[-1] - first), train.factors + len(table.columns)
        values = torch.empty(shape, device=device)
        if train.init == "normal":
            values.normal_(0, train.init_scale, generator=random)
        else:
            values.uniform_(-train.init_scale, train.init_scale, generator=random)
        values[:, train.factors :] = 0
        if table.normalised:
            values = torch.nn.functional.normalize(values)
        if rows.held is None:
            table.write(torch.arange(first, first + len(values), device=device), values)
        else:
            bounds = torch.searchsorted(rows.held, rows.held.new_tensor([first, first + batch]))
            here = torch.arange(*bounds.tolist(), device=device)
            table.write(here, values[rows.held[here] - first])
