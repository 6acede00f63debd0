"""The best items for each query, on a caller's own tensors."""

import torch
from torch import Tensor

from mf_triton.errors import UserError, check_number
from mf_triton.ops.checks import NUMBERS, check_device, check_finite, check_indices, check_tensor
from mf_triton.ops.devices import kernels_on
from mf_triton.ops.mixed import MixedTable, Stored, current


def top_k(
    queries: Tensor | MixedTable,
    items: Tensor | MixedTable,
    k: int,
    bias: Tensor | None = None,
    exclude: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the (queries, k) fp32 scores and int64 indices of each query's best items, in order.

    A score is the inner product of two rows, plus the item's `bias`. Ties go to the earlier item.
    `exclude` is a sparse (queries, items) tensor, whose stored entries are left out unless they are
    False. A list that runs out of items ends with scores of -inf and indices of -1.
    """
    asked, offered = Stored.of("queries", queries).table(), Stored.of("items", items).table()
    device = offered.device
    check_device("queries", asked.device, device)
    if asked.factors != offered.factors:
        raise UserError(f"A query has {asked.factors} values, and an item {offered.factors}.")
    check_number("k", k, 1, len(offered), whole=True)
    if bias is None:
        bias = torch.zeros(len(offered), device=device)
    check_tensor("bias", bias, NUMBERS, (len(offered),), device)
    bias = bias.detach().float().contiguous()
    check_finite("bias", bias.clamp(min=0))  # An item with -inf is left out of every list.
    for name, table in (("queries", asked), ("items", offered)):
        if not table.is_finite():
            raise UserError(f"{name} has values that are infinite or NaN.")
    owners, excluded = _pairs(exclude, (len(asked), len(offered)), device)
    if not len(asked):
        return bias.new_empty(0, k), excluded.new_empty(0, k)
    offsets = torch.searchsorted(owners, torch.arange(len(asked) + 1, device=device))
    with current(device):
        return kernels_on(device, "scorer").top_k(asked, offered, bias, int(k), offsets, excluded)


def _pairs(exclude: Tensor | None, shape: tuple[int, int], device: torch.device) -> list[Tensor]:
    """Return the queries and the items of the excluded pairs, sorted by query."""
    if exclude is None:
        return [torch.zeros(0, dtype=torch.int64, device=device)] * 2
    if not isinstance(exclude, Tensor) or exclude.layout == torch.strided:
        raise UserError("exclude must be a sparse tensor. A mask becomes one by to_sparse().")
    if exclude.shape != shape or exclude.dense_dim():
        raise UserError(f"exclude has the shape {tuple(exclude.shape)}, and must have {shape}.")
    check_device("exclude", exclude.device, device)
    entries = exclude.detach().to_sparse_coo()
    pairs = entries._indices().long()  # as they are stored, since summing would hide a wrong one
    if entries.dtype == torch.bool:
        pairs = pairs[:, entries._values()]
    for indices, size in zip(pairs, shape, strict=True):
        check_indices("exclude", indices, size)
    owners, order = pairs[0].sort()
    return [owners, pairs[1][order]]
