"""Tracks each group's tier, and grants the promotions that fit in the factors' byte limit."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from mf_triton.model.formats import Format, padded_width

Group = tuple[str, int]  # a side, and the group's index on that side


@dataclass
class Budget:
    """The size, traffic and tier of every group of the whole model. It is the same on all workers.

    Attributes:
        rows: by side, the number of rows in each group.
        ratings: by side, each group's mean number of ratings per row.
        writes: by side, how often an epoch writes an average row of each group.
        tiers: by side, each group's tier, as an index into `formats`.
        limit: the most bytes that the factors may take.
    """

    formats: tuple[Format, ...]
    factors: int
    rows: dict[str, list[int]]
    ratings: dict[str, list[float]]
    writes: dict[str, list[float]]
    tiers: dict[str, list[int]]
    limit: float = math.inf

    @property
    def width(self) -> int:
        return padded_width(self.factors)

    def format(self, group: Group) -> Format:
        return self.formats[self.tiers[group[0]][group[1]]]

    def groups(self) -> list[Group]:
        return [(side, n) for side, rows in self.rows.items() for n in range(len(rows))]

    def spent(self) -> int:
        """Return the bytes that the factors take in their current tiers."""
        return sum(
            self.rows[x][n] * self.format((x, n)).row_bytes(self.width) for x, n in self.groups()
        )

    def cost(self, group: Group) -> int:
        """Return the bytes that promoting a group by one tier would add."""
        side, n = group
        now, then = (x.row_bytes(self.width) for x in self.formats[self.tiers[side][n] :][:2])
        return self.rows[side][n] * (then - now)

    def grant(self, needs: dict[Group, float], share: float = 1.0) -> dict[str, list[int]]:
        """Promote the most deserving groups in `needs`, spending at most `share` of the bytes left.

        Groups are taken in order of need x ratings / extra bytes, highest first. Return the
        promoted groups of each side.
        """

        def worth(group: Group) -> float:
            ratings = self.ratings[group[0]][group[1]] * self.rows[group[0]][group[1]]
            return needs[group] * ratings / self.cost(group)

        return self.grant_in_order(sorted(needs, key=worth, reverse=True), share)

    def grant_in_order(self, groups: Iterable[Group], share: float = 1.0) -> dict[str, list[int]]:
        """Promote, in the order given, each group that still fits in `share` of the bytes left.

        Return the promoted groups of each side, sorted. Only `tiers` changes: the caller moves the
        rows.
        """
        left = share * (self.limit - self.spent())
        granted: dict[str, list[int]] = {side: [] for side in self.rows}
        for side, n in groups:
            if (cost := self.cost((side, n))) <= left:
                left -= cost
                self.tiers[side][n] += 1
                granted[side].append(n)
        return {side: sorted(groups) for side, groups in granted.items()}
