"""Renumbering rows by how often they are rated, and cutting them into groups."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """The numbering and grouping of one side's rows: all of them, or those that one worker holds.

    A global row number counts over the whole model, and a local one over the rows held here.
    """

    of_code: Tensor  # int32: the local row of each id code
    counts: Tensor  # each local row's number of training ratings on this worker
    ends: list[int]  # the global row after each group's last
    held: Tensor | None = None  # each local row's global number, ascending; None if all are here

    def local_ends(self) -> list[int]:
        """Return the local row after each group's last."""
        if self.held is None:
            return self.ends
        return torch.searchsorted(self.held, self.held.new_tensor(self.ends)).tolist()

    def find(self, rows: Any) -> tuple[Any, Tensor]:
        """Look up an integer array of global row numbers.

        Return an index into `rows` (an array or a slice) that selects those held here, and their
        local row numbers.
        """
        wanted = torch.tensor(rows, device=self.counts.device).long()
        if self.held is None:
            return slice(None), wanted
        here = torch.searchsorted(self.held, wanted)
        found = (torch.searchsorted(self.held, wanted, right=True) > here).nonzero()[:, 0]
        return found.cpu().numpy(), here[found]


def sort_by_count(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Number the ids by ascending count. Return each id's row (int32) and the sorted counts."""
    ascending, order = torch.sort(counts, stable=True)
    rows = torch.empty_like(order, dtype=torch.int32)
    rows[order] = torch.arange(len(order), dtype=torch.int32, device=order.device)
    return rows, ascending


def group_ends(counts: Tensor, groups: int) -> list[int]:
    """Cut rows sorted by count into groups, and return the row after each group's last.

    `counts` may be in any order. A group closes once it holds rows / groups. Rows with equal counts
    stay together, so there may be fewer groups than were asked for.
    """
    rows = len(counts)
    least = -(-rows // groups)
    ends = [0]
    for end in torch.unique(counts, return_counts=True)[1].cumsum(0).tolist():
        if end - ends[-1] >= least or end == rows:
            ends.append(end)
    return ends[1:]
