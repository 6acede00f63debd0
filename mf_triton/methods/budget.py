"""Which tier each group is in, and which may climb within the bytes that the factors may take."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from mf_triton.storage.formats import Format, padded_width

Group = tuple[str, int]  # a side and a number


@dataclass
class Budget:
    """For the whole model, so every worker has the same.

    Attributes:
        rows, ratings, writes: by side, for each group: its rows, and for an average one of them
            its ratings and how often an epoch writes it.
        tiers: likewise, as positions in `formats`.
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
        return sum(
            self.rows[x][n] * self.format((x, n)).row_bytes(self.width) for x, n in self.groups()
        )

    def cost(self, group: Group) -> int:
        """The bytes that promoting it would add."""
        side, n = group
        now, then = (x.row_bytes(self.width) for x in self.formats[self.tiers[side][n] :][:2])
        return self.rows[side][n] * (then - now)

    def grant(self, needs: dict[Group, float], share: float = 1.0) -> dict[str, list[int]]:
        """Promote those that a share of the bytes left can pay for, and say which they are.

        First come those with the most need, times their ratings, for each byte.
        """

        def worth(group: Group) -> float:
            ratings = self.ratings[group[0]][group[1]] * self.rows[group[0]][group[1]]
            return needs[group] * ratings / self.cost(group)

        return self.grant_in_order(sorted(needs, key=worth, reverse=True), share)

    def grant_in_order(self, groups: Iterable[Group], share: float = 1.0) -> dict[str, list[int]]:
        left = share * (self.limit - self.spent())
        granted: dict[str, list[int]] = {side: [] for side in self.rows}
        for side, n in groups:
            if (cost := self.cost((side, n))) <= left:
                left -= cost
                self.tiers[side][n] += 1
                granted[side].append(n)
        return {side: sorted(groups) for side, groups in granted.items()}
