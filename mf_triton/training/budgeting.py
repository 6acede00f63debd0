"""Measures the groups for a policy: their sizes, their traffic and their rounding noise."""

import math

import numpy as np
import torch
from torch import Tensor

from mf_triton.errors import UserError
from mf_triton.model.formats import Format
from mf_triton.ops.contract import Sums
from mf_triton.ops.groups import Rows
from mf_triton.ops.optimisers import Optimiser
from mf_triton.ops.tables import Table, scales_of
from mf_triton.ops.transfers import upload
from mf_triton.training.exchange import Exchange
from mf_triton.training.kind import Kind
from mf_triton.training.methods.budget import Budget
from mf_triton.training.methods.definitions import DEFINITIONS

# The budget of int8 rows and of `method.rule=busiest` if none is given, as a multiple of the least
# size. At k = 128 that is 0.32 of the size in fp32 from int8, and 0.62 from 16 bits.
HEADROOM = 1.24
ROUNDING_VARIANCE = 1 / 6  # of stochastic rounding, in squared steps of the format


def plan_budget(sides: dict[str, Rows], kind: Kind, exchange: Exchange, cold_rows: int) -> Budget:
    """Return the initial budget, with every group in the method's first tier.

    Room is reserved in that tier for `cold_rows`, the rows of ids that have no training ratings.
    Raise `UserError` if `method.budget_bytes` is too small even for that.
    """
    settings = kind.settings
    method, limit = DEFINITIONS[settings.method.name], settings.method.budget_bytes
    formats = method.precision(settings.precision).tiers
    budget = Budget(formats, settings.train.factors, {}, {}, {}, {})
    for side, rows in sides.items():
        sizes, writes = np.diff([0, *rows.ends]), _writes(side, rows, kind.run_length)
        budget.rows[side] = sizes.tolist()
        budget.ratings[side] = (exchange.all_reduce(_by_group(rows.counts, rows)) / sizes).tolist()
        budget.writes[side] = (exchange.all_reduce(_by_group(writes, rows)) / sizes).tolist()
        budget.tiers[side] = [method.first_tier % len(formats)] * len(sizes)
    first = method.first_format(settings.precision)
    reserved = cold_rows * first.row_bytes(budget.width)
    least = budget.spent() + reserved
    needs_budget = formats[0] == Format.INT8 or settings.method.rule == "busiest"
    usual = HEADROOM if needs_budget and limit is None else math.inf
    budget.limit = (settings.method.headroom or usual) * budget.spent()
    if limit is not None and limit < least:
        name = (
            first.name.lower()
            + f", with {cold_rows:,} rows for ids that have only features or held-out rows"
            * bool(cold_rows)
        )
        raise UserError(
            f"method.budget_bytes={limit:.0f} is less than the {least} that the factors take in "
            f"{name}. Raise it, lower train.factors, or choose a narrower precision."
        )
    if limit is not None:
        budget.limit = min(budget.limit, limit - reserved)
    return budget


def rounding_noise(side: str, rows: Rows, table: Table, by: Optimiser, run_length: int) -> Sums:
    """Return this worker's part of `Statistics.rounding` for one side, as (groups,) float64."""
    spacings = torch.zeros(len(table), device=table.device)
    spacings[table.row_tiers == 0] = scales_of(table.pools[0])[:, 0]
    each = table.factors * ROUNDING_VARIANCE * (spacings / by.rates(side, table.columns)).square()
    return _by_group(each * _writes(side, rows, run_length), rows)


def _writes(side: str, rows: Rows, run_length: int) -> Tensor:
    """Estimate how often an epoch writes each row. A run of ratings writes its user only once."""
    return -(-rows.counts // run_length) if side == "user" else rows.counts


def _by_group(values: Tensor, rows: Rows) -> Sums:
    """Sum one value for each local row into one for each group, as (groups,) float64."""
    bounds = upload([0, *rows.local_ends()], values.device)
    return torch.segment_reduce(values.double(), "sum", offsets=bounds).cpu().numpy()
