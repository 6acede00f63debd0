"""Renumbering rows by how often they are rated, and cutting them into groups."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """One side's rows: all of them, or those that one worker holds."""

    of_code: Tensor  # int32: the row here of each id code
    counts: Tensor  # each row's training ratings here
    ends: list[int]  # of the groups, among all rows
    held: Tensor | None = None  # each row's number among all rows, ascending; None if all are here

    def local_ends(self) -> list[int]:
        if self.held is None:
            return self.ends
        return torch.searchsorted(self.held, self.held.new_tensor(self.ends)).tolist()

    def find(self, rows: Any) -> tuple[Any, Tensor]:
        """Of some numbers among all rows: the positions of those that are here, and their rows."""
        wanted = torch.tensor(rows, device=self.counts.device).long()
        if self.held is None:
            return slice(None), wanted
        here = torch.searchsorted(self.held, wanted)
        found = (torch.searchsorted(self.held, wanted, right=True) > here).nonzero()[:, 0]
        return found.cpu().numpy(), here[found]


def sort_by_count(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Each id's row when rows ascend by count (int32), and the counts in that order."""
    ascending, order = torch.sort(counts, stable=True)
    rows = torch.empty_like(order, dtype=torch.int32)
    rows[order] = torch.arange(len(order), dtype=torch.int32, device=order.device)
    return rows, ascending


def group_ends(counts: Tensor, groups: int) -> list[int]:
    """The row after each group's last, for `counts` in any order.

    A group closes once it holds rows / groups. Rows with equal counts stay together, so there
    may be fewer groups than were asked for.
    """
    rows = len(counts)
    least = -(-rows // groups)
    ends = [0]
    for end in torch.unique(counts, return_counts=True)[1].cumsum(0).tolist():
        if end - ends[-1] >= least or end == rows:
            ends.append(end)
    return ends[1:]
