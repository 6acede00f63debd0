"""Taking changes from a table and adding them to one.

PyTorch does each in several passes over memory. A GPU has the bandwidth for that, but on a CPU
those passes slow every sync, so it has kernels that make one.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_triton.cpu.changes import add_kernel, subtract_kernel
from mf_triton.cpu.index import addresses_in
from mf_triton.precision.tables import FactorTable, Stored


class Term(NamedTuple):
    """Values for distinct rows of a table, and what each is multiplied by."""

    rows: Tensor
    values: Stored  # all in fp32, or else each in the format of its row
    weights: Tensor  # (rows,) fp32


def _is_compiled(table: FactorTable) -> bool:
    return table.device.type == "cpu"


def subtract(
    table: FactorTable, rows: Tensor, base: FactorTable, slots: Tensor, change: Stored
) -> None:
    """Write some rows of a table, less those at the slots of a base, into `change` in fp32."""
    if _is_compiled(table):
        subtract_kernel(table.width, int(table.precision.format))(
            _addresses(table, rows),
            _addresses(base, slots),
            addresses_in(change, ~np.arange(len(rows))),
        )
    else:
        change.wide[:, : table.factors] = (table.read(rows) - base.read(slots))[:, :-1]
        change.wide[:, table.factors :] = 0
    torch.sub(table.biases[rows], base.biases[slots], out=change.biases)


def add(
    table: FactorTable, terms: list[Term], random: torch.Generator, *, moved: bool = False
) -> Tensor:
    """Add the terms to their rows, rounding each row once. Returns a mask of those rows.

    The terms' values are changes or, if `moved`, what the rows have become elsewhere.
    """
    changed = torch.zeros(len(table), dtype=torch.bool, device=table.device)
    biases = table.biases.clone()  # Every term is measured from the old ones.
    for rows, values, weights in terms:
        changed.index_fill_(0, rows, True)
        change = values.biases - table.biases.index_select(0, rows) if moved else values.biases
        biases.index_add_(0, rows, weights * change)
    rows, places = changed.nonzero()[:, 0], changed.cumsum(0) - 1
    terms = [term._replace(rows=places.index_select(0, term.rows)) for term in terms]
    (_add_compiled if _is_compiled(table) else _add_in_torch)(table, rows, terms, random, moved)
    table.biases.copy_(biases)
    return changed


def _addresses(table: FactorTable, rows: Tensor) -> Any:
    return addresses_in(table, table.places.index_select(0, rows).numpy())


def _in_16_bits(values: Stored, narrow: Tensor) -> Tensor:
    """Which of a term's values have 16 bits, given which of its rows do. Changes never have."""
    return narrow if len(values.narrow) else torch.zeros_like(narrow)


def _add_in_torch(
    table: FactorTable, rows: Tensor, terms: list[Term], random: torch.Generator, moved: bool
) -> None:
    sums, narrow = table.read(rows), table.is_narrow(rows)
    origins = sums.clone() if moved else None
    for chosen, values, weights in terms:
        short = _in_16_bits(values, narrow[chosen])
        change = values.wide.new_empty(len(chosen), table.width)
        change[short], change[~short] = values.narrow.float(), values.wide
        change = change[:, : table.factors]
        if origins is not None:
            change -= origins[chosen, :-1]
        sums[:, :-1].index_add_(0, chosen, change * weights[:, None])
    table.write(rows, sums, random)


def _add_compiled(
    table: FactorTable, rows: Tensor, terms: list[Term], random: torch.Generator, moved: bool
) -> None:
    sources, narrow = np.zeros((len(rows), len(terms)), np.int64), table.is_narrow(rows)
    weights = np.zeros(sources.shape, np.float32)
    for n, term in enumerate(terms):
        short = _in_16_bits(term.values, narrow.index_select(0, term.rows)).numpy()
        places = np.where(short, short.cumsum() - 1, ~((~short).cumsum() - 1))
        sources[term.rows.numpy(), n] = addresses_in(term.values, places)
        weights[term.rows.numpy(), n] = term.weights.numpy()
    add_kernel(table.width, int(table.precision.format), int(table.precision.stochastic))(
        *(_addresses(table, rows), sources, weights, moved),
        np.uint32(torch.randint(2**32, (), generator=random).item()),
        np.zeros((2, table.width), np.float32),
    )
